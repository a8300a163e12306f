"""What all the framework integrations share: requirements, options and watched collectives."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator, Mapping
from datetime import timedelta
from typing import Any, ParamSpec, TypeVar

from torch import nn

from .. import _core
from .._base.arguments import number
from .._engine import ShardedEngine
from .._world import World

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

#: The frameworks' own default. Their rank 0 keeps the others waiting while it prepares data or writes files.
TIMEOUT = timedelta(minutes=30)

ENGINE_OPTIONS = frozenset(list(inspect.signature(ShardedEngine).parameters)[2:])


@contextlib.contextmanager
def importing(*packages: str) -> Iterator[None]:
    try:
        yield
    except ImportError as error:
        raise ImportError(
            f"This part of shardline needs {' and '.join(packages)} ({error}). "
            f"Run: pip install --upgrade {' '.join(packages)}"
        ) from error


def take_engine_options(
    given: dict[str, Any], belong_elsewhere: Mapping[str, str], timeout: float | timedelta = TIMEOUT
) -> dict[str, Any]:
    """Removes the engine's options from `given`. `belong_elsewhere` has those that the framework sets."""
    for name, advice in belong_elsewhere.items():
        if name in given:
            raise ValueError(f"{name} is the framework's to set. Pass {advice} instead.")
    if isinstance(given.get("rank_local"), Iterator):
        raise TypeError("rank_local is read more than once here, so pass a list and not a generator.")
    options = {name: given.pop(name) for name in list(given) if name in ENGINE_OPTIONS}
    chosen = options.get("timeout")
    return options | {"timeout": number("timeout", timeout if chosen is None else chosen)}


def require_ddp_options(given: Mapping[str, Any]) -> None:
    """DDP's options are accepted, so that a program need not drop them."""
    if unknown := sorted(given.keys() - inspect.signature(nn.parallel.DistributedDataParallel).parameters):
        raise TypeError(f"{unknown[0]} is no option. The engine's are {', '.join(sorted(ENGINE_OPTIONS))}.")


@contextlib.contextmanager
def meeting_at(place: str) -> Iterator[None]:
    """Adds the framework's words to the error for ranks that are at different places."""
    try:
        yield
    except _core.RankError as error:
        if "same calls" not in str(error):
            raise
        raise _core.RankError(
            f"{error}\nThis rank was at {place}. The usual causes are data loaders of different lengths, "
            "and a collective call that only some ranks make."
        ) from None


def meet(world: World | None, timeout: float, place: str) -> None:
    """Precedes a framework's collective, which is not watched, so that a rank that never comes is named."""
    if world is not None:
        with meeting_at(place):
            world._core.barrier(timeout)


def watched(method: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """A framework's collective method, for a subclass that has `_meet(place)`."""

    @functools.wraps(method)
    def call(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        # A collective of some of the ranks is no meeting of all.
        given = signature.bind(*args, **kwargs).arguments
        if given.get("group") is None:
            given["self"]._meet(f"{method.__qualname__}()")
        return method(*args, **kwargs)

    signature = inspect.signature(method)
    return call
