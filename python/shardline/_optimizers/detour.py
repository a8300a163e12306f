"""Diverts an optimizer class's step(), and finds the one that the class defines."""

import contextlib
import functools
import inspect
from collections import OrderedDict
from collections.abc import Callable, Iterator
from types import CellType
from typing import Any

from torch.optim import Optimizer

from .._base.torch_internals import cell_beneath_hooks, hook_tables

#: The attribute of an optimizer that holds its Takeover.
TAKEOVER = "_shardline_takeover"

_DIVERTED = "_shardline_own_step"


def _definer(optimizer: Optimizer) -> Any:
    return next(kind for kind in type(optimizer).__mro__ if "step" in vars(kind))


def _step_cell(optimizer: Optimizer) -> CellType | None:
    """Torch leaves a step() unwrapped that was made with functools.wraps of another, which looks wrapped."""
    kind = _definer(optimizer)
    if not kind.__module__.startswith("torch."):
        return cell_beneath_hooks(kind.step)
    return cell_beneath_hooks(inspect.unwrap(kind.step, stop=cell_beneath_hooks))


def can_take_over(optimizer: Optimizer) -> bool:
    return bool(hasattr(optimizer, "__dict__") and hook_tables(optimizer))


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
    attributes |= {name: OrderedDict() for name in hook_tables(optimizer)}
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
