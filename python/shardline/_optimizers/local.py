"""Runs the user's optimizer class for the parameters that this rank updates."""

import contextlib
import json
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from .. import _core
from .._base.torch_internals import is_dense, pytree
from . import settings
from .detour import detached, own_step, temporarily
from .state import Entry, StateRow, UserState

#: What the user passed to `step()`, but for the closure.
Arguments = tuple[tuple[Any, ...], dict[str, Any]]


class LocalOptimizer:
    """The engine has lent the parameters their local values and gradients. This swaps in the local state.

    So whatever else the class keeps, in its groups or in itself, advances as it would in one process.
    """

    def __init__(self, optimizer: Optimizer, codec: UserState, shortens_groups: bool) -> None:
        self.optimizer, self._codec = optimizer, codec
        self.state: dict[Tensor, Entry] = {}
        #: For a class that expects a gradient for every tensor: its groups hold only those that have one.
        self.shortens_groups = shortens_groups
        self._idle: list[int] = []

    def step(self, own: list[Tensor], others: Iterable[StateRow], arguments: Arguments) -> str:
        """Of `others` the class sees the numbers, and tensors without values. Returns follow()'s note."""
        optimizer = self.optimizer
        state: defaultdict[Any, Any] = defaultdict(dict, settings.shared_state(optimizer))
        for parameter, steps, values, slots in () if self.shortens_groups else others:
            blank = {name: torch.empty(t.shape, dtype=t.dtype, device="meta") for name, t in slots.items()}
            state[parameter] = self._codec.decode((parameter, steps, values, blank))
        state.update({parameter: self.state[parameter] for parameter in own if self.state.get(parameter)})
        groups = optimizer.param_groups
        places = [[at for at, p in enumerate(group["params"]) if p.grad is not None] for group in groups]
        self._idle = [index for index, chosen in enumerate(places) if not chosen]
        numbers = self._numbers()

        with contextlib.ExitStack() as stack:
            stack.enter_context(detached(optimizer, state=state, grad_scale=None, found_inf=None))
            if self.shortens_groups:
                active = [(group, chosen) for group, chosen in zip(groups, places, strict=True) if chosen]
                stack.enter_context(temporarily(vars(optimizer), param_groups=[group for group, _ in active]))
                for group, chosen in active:
                    stack.enter_context(temporarily(group, **self._members(group, chosen)))
            # With no gradient on this rank the class only counts, and may fail at the mean of nothing.
            with contextlib.nullcontext() if any(places) else contextlib.suppress(Exception):
                own_step(optimizer)(optimizer, *arguments[0], **arguments[1])
            self.state.update({parameter: optimizer.state.get(parameter, {}) for parameter in own})
            shared = settings.shared_state(optimizer)
        optimizer.state.update(shared)

        if self._codec.known or not any(places):
            return ""
        read = settings.read(optimizer)
        note = {settings.SHARED_STATE: {settings.SHARED_STATE: read[0].pop(settings.SHARED_STATE, {})}}
        note |= {str(index): group for index, group in enumerate(read) if places[index]}
        return json.dumps([note, dict(self._numbers().items() - numbers.items())], sort_keys=True)

    def follow(self, notes: list[str]) -> None:
        """Where this rank had nothing to update, it takes what the class has counted on the others."""
        optimizer = self.optimizer
        heard: dict[str, settings.Settings] = {}
        everywhere_idle = len(self._idle) == len(optimizer.param_groups)
        for note, numbers in map(json.loads, filter(None, notes)):
            vars(optimizer).update(numbers if everywhere_idle else {})
            for place, theirs in note.items():
                first = heard.setdefault(place, theirs)
                if keys := [key for key in first | theirs if first.get(key) != theirs.get(key)]:
                    name = f"param_groups[{place}][{keys[0]!r}]" if place.isdigit() else "its shared state"
                    raise _core.Error(
                        f"{type(optimizer).__name__} computes {name} from its tensors, "
                        "and each rank has only some of them. Use a class that updates each tensor by itself."
                    )
        settings.write(optimizer, {index: heard[str(index)] for index in self._idle if str(index) in heard})
        if everywhere_idle and heard:
            settings.write(optimizer, {0: heard[settings.SHARED_STATE]})

    def row_of(self, parameter: Tensor) -> StateRow:
        """The engine reads and writes the state's memory, so no tensor in it may have gaps."""

        def has_gaps(value: object) -> bool:
            return isinstance(value, Tensor) and not (
                value.layout == torch.strided and (value.is_contiguous() or is_dense(value))
            )

        entry = self.state[parameter]
        if any(map(has_gaps, pytree.tree_leaves(entry))):
            entry.update(pytree.tree_map_only(has_gaps, lambda tensor: tensor.to_dense().contiguous(), entry))
        return self._codec.encode(parameter, entry)

    def _numbers(self) -> dict[str, float]:
        return {
            name: value for name, value in vars(self.optimizer).items() if type(value) in (int, float, bool)
        }

    def _members(self, group: dict[str, Any], chosen: list[int]) -> dict[str, Any]:
        """The group's parameters, and the lists that run beside them such as "param_names", for only some."""
        return {
            key: [value[at] for at in chosen]
            for key, value in group.items()
            if type(value) is list
            and len(value) == len(group["params"])
            and key not in self.optimizer.defaults
        }
