"""The ways to a weight's bytes that pass neither an operator nor torch's callback on pointers.

While a step's gathers go on under the next forward, each of them has to wait first.
"""

import functools
import os
from collections.abc import Callable
from typing import Any

import torch

from .. import _core
from .._base.torch_internals import before_compiling, has_compiled, script_module_class


def guard() -> None:
    """After an engine has been made."""
    _install()
    if has_compiled():
        _core.expect_unseen_code()


def _precede(owner: type, name: str, first: Callable[[Any], None]) -> None:
    plain = getattr(owner, name)

    @functools.wraps(plain)
    def method(self: Any, *args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_dynamo_compiling():
            first(self)
        return plain(self, *args, **kwargs)

    setattr(owner, name, method)


def _wait(_: object) -> None:
    _core.wait_for_gathers()


@functools.cache
def _install() -> None:
    _precede(torch.Tensor, "untyped_storage", _wait)
    _precede(torch.Tensor, "const_data_ptr", _core.before_const_pointer)
    _precede(script_module_class, "save", _wait)
    _precede(script_module_class, "save_to_buffer", _wait)
    _precede(torch.cuda.CUDAGraph, "capture_begin", lambda _: _core.expect_unseen_code())
    # Before Dynamo looks at the parameters, or it would compile again when they lose the hook's key.
    before_compiling(lambda _: _core.expect_unseen_code())
    os.register_at_fork(before=_core.wait_for_gathers)
