"""Diverts an optimizer class's step(), and finds the one that the class defines."""

import contextlib
import functools
import inspect
from collections import OrderedDict
from collections.abc import Callable, Iterator
from types import CellType
from typing import Any

from torch.optim import Optimizer

#: The attribute of an optimizer that holds its Takeover.
TAKEOVER = "_shardline_takeover"

_HOOK_RUNNER = Optimizer.profile_hook_step(lambda: None).__code__
_DIVERTED = "_shardline_own_step"


def _definer(optimizer: Optimizer) -> Any:
    return next(kind for kind in type(optimizer).__mro__ if "step" in vars(kind))


def _runs_hooks(function: object) -> bool:
    return getattr(function, "__code__", None) is _HOOK_RUNNER


def _step_cell(optimizer: Optimizer) -> CellType | None:
    """Torch wraps each class's step() in a function that runs the hooks. This cell holds what that calls.

    It leaves out a step() that was made with functools.wraps of another, since that looks wrapped already.
    """
    kind = _definer(optimizer)
    runner = (
        inspect.unwrap(kind.step, stop=_runs_hooks) if kind.__module__.startswith("torch.") else kind.step
    )
    return runner.__closure__[_HOOK_RUNNER.co_freevars.index("func")] if _runs_hooks(runner) else None


def can_take_over(optimizer: Optimizer) -> bool:
    return hasattr(optimizer, "_optimizer_state_dict_pre_hooks")


def own_step(optimizer: Optimizer) -> Callable[..., Any]:
    """The step() that the optimizer's class defines, without hooks and without the engine."""
    if (cell := _step_cell(optimizer)) is None:
        return type(optimizer).step
    step: Callable[..., Any] = getattr(cell.cell_contents, _DIVERTED, cell.cell_contents)
    return step


@contextlib.contextmanager
def temporarily(target: dict[str, Any], /, **values: Any) -> Iterator[None]:
    """Replaces those of the entries that `target` has."""
    kept = {key: target[key] for key in values if key in target}
    target.update({key: values[key] for key in kept})
    try:
        yield
    finally:
        target.update(kept)


def detached(optimizer: Optimizer, **attributes: Any) -> contextlib.AbstractContextManager[None]:
    """With other attributes, and with no hooks and no engine for the stock methods that a subclass calls."""
    hooks = (name for name in vars(optimizer) if name.startswith("_optimizer_") and name.endswith("_hooks"))
    attributes |= {name: OrderedDict() for name in hooks}
    return temporarily(vars(optimizer), **attributes, **{TAKEOVER: None})


def divert(optimizer: Optimizer) -> None:
    """Sends the class's step() to the engine, for those of its optimizers that have one.

    Beneath the hooks is the one place that every way to the step passes: a scheduler's patch, a
    method that was bound earlier, and hooks that are registered before or after wrapping.
    """
    step = own_step(optimizer)
    if _step_cell(optimizer) is None:
        _definer(optimizer).step = Optimizer.profile_hook_step(step)
    for held in getattr(vars(optimizer).get("step"), "__closure__", None) or ():
        if held.cell_contents is step:  # a scheduler's patch, from before the line above
            held.cell_contents = type(optimizer).step
    cell = _step_cell(optimizer)
    if cell is None or cell.cell_contents is not step:
        return

    @functools.wraps(step)
    def diverted(self: Optimizer, *args: Any, **kwargs: Any) -> Any:
        takeover = getattr(self, TAKEOVER, None)
        return step(self, *args, **kwargs) if takeover is None else takeover.step(self, args, kwargs)

    setattr(diverted, _DIVERTED, step)
    cell.cell_contents = diverted
