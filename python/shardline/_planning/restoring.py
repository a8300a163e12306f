"""Puts fake tensors into models for a dry run, and leaves the program as it was."""

import collections
import contextlib
import copy
import functools
import gc
import random
import sys
import warnings
from collections.abc import Iterator, Mapping, Sequence

import torch
from torch import Tensor, nn

from .._base.torch_internals import buffers_of, parameters_of, pytree
from .._models.conventions import is_transformers
from .fake import FakeRun

_CACHE = type(functools.cache(int))


def host_random_state() -> list[object]:
    """Of Python and NumPy, whose draws the run cannot steer."""
    numpy = sys.modules.get("numpy")
    return [
        random.getstate(),
        *(
            [[each.tolist() if hasattr(each, "tolist") else each for each in numpy.random.get_state()]]
            if numpy
            else []
        ),
    ]


@contextlib.contextmanager
def faked(run: FakeRun, models: Sequence[nn.Module], dtypes: Mapping[Tensor, torch.dtype]) -> Iterator[None]:
    """Changes the models in place, so that closures and bound methods meet the fake tensors too."""
    modules = {module: dict(vars(module)) for model in models for module in model.modules()}
    configs = [(module.config, dict(vars(module.config))) for module in modules if is_transformers(module)]
    twins: dict[Tensor, Tensor] = {}

    def twin_of(tensor: Tensor) -> Tensor:
        if tensor not in twins:
            is_weight = isinstance(tensor, nn.Parameter)
            twin = run.twin_of(tensor, dtypes.get(tensor, tensor.dtype), with_values=not is_weight)
            twins[tensor] = nn.Parameter(twin, tensor.requires_grad) if is_weight else twin
            if is_weight and tensor.requires_grad:  # the engine takes each gradient as it is finished
                twins[tensor].register_post_accumulate_grad_hook(lambda weight: setattr(weight, "grad", None))  # type: ignore[no-untyped-call, unused-ignore]
        return twins[tensor]

    python_state, *numpy_state = host_random_state()
    try:
        for module, attributes in modules.items():
            containers = {
                name: value
                for name, value in attributes.items()
                if type(value).__module__ in ("builtins", "collections")
            }
            vars(module).update(
                {
                    name: copy.copy(value)
                    for name, value in containers.items()
                    if isinstance(value, (dict, list, set, collections.deque))
                }
            )
            for table in (parameters_of(module), buffers_of(module)):
                table.update({name: twin_of(tensor) for name, tensor in table.items() if tensor is not None})
        with torch.random.fork_rng(devices=[]):
            yield
    finally:
        for owner, attributes in (*modules.items(), *configs):
            vars(owner).clear()
            vars(owner).update(attributes)
        for tensor, gradient in run.outside.items():
            tensor.grad = gradient
        twins.clear()
        random.setstate(python_state)  # type: ignore[arg-type]
        for state in numpy_state:
            sys.modules["numpy"].random.set_state(tuple(state))  # type: ignore[arg-type]


def forget(run: FakeRun) -> None:
    """Empties the caches that hold the run's tensors, and warns of a fake one that is still kept."""

    def kept(fake_only: bool) -> list[str]:
        lives = [life for life in run.ledger.living.values() if life.size and not (fake_only and life.known)]
        return [
            f"one of shape {list(life.shape)} from {life.owner}" for life in lives if life.shape.numel() > 1
        ]

    def holds_ours(cache: object) -> bool:
        values = gc.get_referents(cache)
        tensors = (
            each
            for each in pytree.tree_leaves(values)
            if type(each) is Tensor and each.is_cpu and each.layout == torch.strided
        )
        return any((life := run.ledger.find(each)) and life.ours for each in tensors)

    if kept(False):
        gc.collect()
    for each in gc.get_objects() if kept(False) else ():
        if type(each) is _CACHE and holds_ours(each):
            each.cache_clear()
    if fakes := kept(True):
        run.poison()
        warnings.warn(
            f"The program has kept {len(fakes)} fake tensor(s) of the dry run outside the model, such as "
            f"{fakes[0]}. They hold NaN. "
            "Make whatever holds them again before you train, or plan in a process of its own.",
            stacklevel=1,
        )
