"""`optimizer.state` as the engine reads and fills it.

The engine sees an entry as a row: the parameter, its step count, JSON of all that is no large
tensor, and the large tensors by name. It partitions those, and shows stand-ins in their place.
"""

import array
import json
import operator
from collections import deque
from typing import Any

import torch
from torch import Tensor
from torch.optim import SGD, Optimizer

from .. import _core
from .trial import Verdict

StateRow = tuple[Tensor, int, str, dict[str, Tensor]]
Entry = dict[Any, Any]

_DEEPEST = 8


class StandIn(Tensor):
    """Copying or pickling a tensor reads its memory without an operator, so these gather it first."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return self.clone()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.clone().__reduce_ex__(protocol)


class Unavailable:
    """Stands for an object in the state that only the rank which updates the parameter has."""

    def __init__(self, kind: str) -> None:
        self.kind = kind


class ShownState:
    def __init__(self, optimizer: Optimizer) -> None:
        self._optimizer = optimizer
        #: For each parameter, the dict that is shown, and what the engine has put into it.
        self._shown: dict[Tensor, tuple[Entry, Entry]] = {}

    def read(self) -> list[StateRow]:
        entries = (
            (p, self._managed(p, held)) for p, held in self._optimizer.state.items() if isinstance(p, Tensor)
        )
        return [self.encode(p, entry) for p, entry in entries if entry]

    def show(self, row: StateRow) -> None:
        parameter, _, _, slots = row
        for tensor in slots.values():
            tensor.__class__ = StandIn
        entry = self.decode(row)
        held = self._optimizer.state.get(parameter, {})
        for key in self._managed(parameter, held).keys() - entry.keys():
            del held[key]
        held.update(entry)
        self._shown[parameter] = (held, entry)
        if held:
            self._optimizer.state[parameter] = held
        else:
            self._optimizer.state.pop(parameter, None)

    def _managed(self, parameter: Tensor, held: Entry) -> Entry:
        """`held` without the keys that the user keeps there for themselves."""
        raise NotImplementedError

    def encode(self, parameter: Tensor, entry: Entry) -> StateRow:
        raise NotImplementedError

    def decode(self, row: StateRow) -> Entry:
        raise NotImplementedError

    def may_be_edited(self) -> bool:
        return True

    def show_steps(self, parameters: list[Tensor], steps: list[int]) -> None:
        """The count is among the values, unless the rule is fused."""

    def require_portable(self) -> None:
        """Raises Error if the state holds an object that cannot leave its rank."""


class FusedState(ShownState):
    """Adam's and SGD's. It is checked and counted up in every step, so neither runs an operator."""

    def __init__(self, optimizer: Optimizer) -> None:
        super().__init__(optimizer)
        self._keys = ("momentum_buffer",) if isinstance(optimizer, SGD) else ("step", "exp_avg", "exp_avg_sq")
        #: By the parameter's id: the memory of the "step" tensor, then the count that was written there.
        self._counts: dict[int, array.array[float]] = {}

    def _managed(self, parameter: Tensor, held: Entry) -> Entry:
        return {key: held[key] for key in self._keys if held.get(key) is not None}

    def encode(self, parameter: Tensor, entry: Entry) -> StateRow:
        slots = {key: torch.as_tensor(value) for key, value in entry.items() if key != "step"}
        return parameter, int(entry.get("step", 0)) if "step" in self._keys else -1, "", slots

    def decode(self, row: StateRow) -> Entry:
        _, steps, _, slots = row
        return (
            {"step": torch.tensor(float(steps), device="cpu"), **slots}
            if slots and "step" in self._keys
            else dict(slots)
        )

    def show(self, row: StateRow) -> None:
        super().show(row)
        held, entry = self._shown[row[0]]
        self._counts.pop(id(row[0]), None)
        if "step" in entry:
            count = self._counts[id(row[0])] = array.array("f", [row[1], row[1]])
            held["step"] = entry["step"] = torch.frombuffer(count, dtype=torch.float32, count=1).squeeze()

    def show_steps(self, parameters: list[Tensor], steps: list[int]) -> None:
        for parameter, step in zip(parameters, steps, strict=True):
            if count := self._counts.get(id(parameter)):
                count[0] = count[1] = step

    def may_be_edited(self) -> bool:
        state = self._optimizer.state
        return (
            len(state) != len(self._shown)
            or not all(map(operator.is_, state, self._shown))
            or any(now != written for now, written in self._counts.values())
            or not all(
                held is shown
                and len(held) >= len(entry) > 0
                and all(map(operator.is_, held.values(), entry.values()))
                for held, (shown, entry) in zip(state.values(), self._shown.values(), strict=True)
            )
        )


class UserState(ShownState):
    """That of any other class: numbers, text and tensors, in any nesting of containers."""

    def __init__(self, optimizer: Optimizer, verdict: Verdict, device: torch.device) -> None:
        super().__init__(optimizer)
        self._verdict = verdict
        self._device = device

    def _managed(self, parameter: Tensor, held: Entry) -> Entry:
        shown, entry = self._shown.get(parameter, (None, {}))
        known = {key: value for key, value in held.items() if key in self._verdict.keys or key in entry}
        # A dict that was loaded may have keys that the class makes only after many steps.
        return held if known and held is not shown else known

    def encode(self, parameter: Tensor, entry: Entry) -> StateRow:
        slots: dict[str, Tensor] = {}

        def visit(value: object, path: str, depth: int) -> object:
            if isinstance(value, Tensor):
                if value.dim() == 0 and not (self._verdict.by_slice and path in self._verdict.slots):
                    return {"scalar": [str(value.dtype).removeprefix("torch."), value.item(), value.is_cpu]}
                slots[path] = value
                return {"slot": path}
            if value is None or isinstance(value, (bool, int, float, str)):
                return value
            prefix = f"{path}." if path else ""
            if (
                isinstance(value, dict)
                and depth < _DEEPEST
                and all(isinstance(key, (str, int)) for key in value)
            ):
                return {
                    "dict": [[key, visit(part, f"{prefix}{key}", depth + 1)] for key, part in value.items()]
                }
            if isinstance(value, (list, tuple, deque)) and depth < _DEEPEST:
                parts = [visit(part, f"{prefix}{index}", depth + 1) for index, part in enumerate(value)]
                if isinstance(value, deque):
                    return {"deque": [parts, value.maxlen]}
                return {"list" if isinstance(value, list) else "tuple": parts}
            return {"object": value.kind if isinstance(value, Unavailable) else type(value).__name__}

        values = json.dumps(visit(entry, "", 0)) if entry else ""
        step = entry.get("step")
        counts = isinstance(step, (int, float)) or (isinstance(step, Tensor) and step.dim() == 0)
        return parameter, int(entry["step"]) if counts else 0, values, slots

    def decode(self, row: StateRow, local: Entry | None = None) -> Entry:
        """An object that cannot travel is taken from `local`, the entry that this one replaces."""
        _, steps, values, slots = row
        if not values:  # none, or as LibTorch's optimizers keep it
            return {"step": torch.tensor(float(steps), device="cpu"), **slots} if slots else {}

        def visit(node: Any) -> Any:
            if not isinstance(node, dict):
                return node
            ((kind, content),) = node.items()
            if kind == "slot":
                return slots[content]
            if kind == "scalar":
                dtype, value, on_cpu = content
                return torch.tensor(value, dtype=vars(torch)[dtype], device="cpu" if on_cpu else self._device)
            if kind == "dict":
                return {key: visit(part) for key, part in content}
            if kind == "deque":
                return deque(map(visit, content[0]), content[1])
            if kind in ("list", "tuple"):
                return (list if kind == "list" else tuple)(map(visit, content))
            return Unavailable(content)

        entry = visit(json.loads(values))
        return {
            key: (local or {}).get(key, value) if isinstance(value, Unavailable) else value
            for key, value in entry.items()
        }

    def require_portable(self) -> None:
        for _, entry in self._shown.values():
            for value in torch.utils._pytree.tree_leaves(entry):
                if isinstance(value, Unavailable):
                    raise _core.Error(
                        f"the state of {type(self._optimizer).__name__} holds a {value.kind}, which "
                        "cannot leave its rank. Keep tensors, numbers and containers of them in the state, "
                        "or export the weights alone."
                    )
