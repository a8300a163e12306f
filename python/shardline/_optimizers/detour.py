"""Diverts an optimizer class's step(), and finds the one that the class defines."""

import functools
import inspect
from collections.abc import Callable
from types import CellType
from typing import Any

from torch.optim import Optimizer

#: The attribute of an optimizer that holds its Takeover.
TAKEOVER = "_shardline_takeover"

_HOOK_RUNNER = Optimizer.profile_hook_step(lambda: None).__code__
_DIVERTED = "_shardline_own_step"


def _step_cell(optimizer: Optimizer) -> CellType | None:
    """Torch wraps each class's step() in a function that runs the hooks. This cell holds what that calls."""
    runner = inspect.unwrap(
        type(optimizer).step, stop=lambda function: getattr(function, "__code__", None) is _HOOK_RUNNER
    )
    if getattr(runner, "__code__", None) is not _HOOK_RUNNER:
        return None
    cell: CellType = runner.__closure__[_HOOK_RUNNER.co_freevars.index("func")]
    return cell


def can_take_over(optimizer: Optimizer) -> bool:
    return _step_cell(optimizer) is not None and hasattr(optimizer, "_optimizer_state_dict_pre_hooks")


def own_step(optimizer: Optimizer) -> Callable[..., Any]:
    """The step() that the optimizer's class defines, without hooks and without the engine."""
    cell = _step_cell(optimizer)
    assert cell is not None, "can_take_over() was asked first"
    step: Callable[..., Any] = getattr(cell.cell_contents, _DIVERTED, cell.cell_contents)
    return step


def divert(optimizer: Optimizer) -> None:
    """Sends the class's step() to the engine, for those of its optimizers that have one.

    Beneath the hooks is the one place that every way to the step passes: a scheduler's patch, a
    method that was bound earlier, and hooks that are registered before or after wrapping.
    """
    cell, step = _step_cell(optimizer), own_step(optimizer)
    if cell is None or cell.cell_contents is not step:
        return

    @functools.wraps(step)
    def diverted(self: Optimizer, *args: Any, **kwargs: Any) -> Any:
        takeover = getattr(self, TAKEOVER, None)
        return step(self, *args, **kwargs) if takeover is None else takeover.step(self, args, kwargs)

    setattr(diverted, _DIVERTED, step)
    cell.cell_contents = diverted
