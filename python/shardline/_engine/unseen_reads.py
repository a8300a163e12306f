"""The ways to a weight's bytes that pass neither an operator nor torch's callback on pointers.

While a step's gathers go on under the next forward, each of them has to wait first.
"""

import contextlib
import functools
import inspect
import os
from collections.abc import Callable, Iterator
from typing import Any

import torch

from .. import _core
from .._base.torch_internals import UNSEEN_READERS, around_torch_save, before_compiling, has_compiled


def guard() -> None:
    """Makes these reads wait. Call it for each new engine, which must learn of code compiled before it."""
    _install()
    # Before Dynamo looks at the parameters, or it would compile again when they lose the hook's key.
    before_compiling(_expect_unseen_code)
    if has_compiled():
        _core.expect_unseen_code()


@contextlib.contextmanager
def saving() -> Iterator[None]:
    """The addresses that this thread takes meanwhile are not kept, so they leave later gathers hidden."""
    _core.set_saving(True)
    try:
        yield
    finally:
        _core.set_saving(False)


def _precede(owner: type, name: str, first: Callable[[Any], None]) -> None:
    """`first` gets the first argument of each call."""
    plain = getattr(owner, name)

    @functools.wraps(plain)
    def method(*args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_dynamo_compiling():
            first(args[0] if args else None)
        return plain(*args, **kwargs)

    method.__module__, method.__qualname__ = owner.__module__, f"{owner.__qualname__}.{name}"  # for pickle
    is_static = isinstance(inspect.getattr_static(owner, name), staticmethod)
    setattr(owner, name, staticmethod(method) if is_static else method)


def _wait(_: object) -> None:
    _core.wait_for_gathers()


def _expect_unseen_code(_: object) -> None:
    _core.expect_unseen_code()


@functools.cache
def _install() -> None:
    for owner, name in UNSEEN_READERS:
        _precede(owner, name, _wait)
    _precede(torch.Tensor, "const_data_ptr", _core.before_const_pointer)
    _precede(torch.cuda.CUDAGraph, "capture_begin", _expect_unseen_code)
    around_torch_save(saving())
    os.register_at_fork(before=_core.wait_for_gathers)
