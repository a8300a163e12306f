"""`optimizer.state` as the engine reads and fills it.

The engine sees an entry as a row: the parameter, its step count, JSON of all that is no large
tensor, and the large tensors by name. It partitions those, and shows stand-ins in their place.
"""

import array
import contextlib
import functools
import json
import operator
import sys
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.optim import SGD, Optimizer

from .._base import values as codec
from .._base.torch_internals import no_torch_function
from .table import Known

StateRow = tuple[Tensor, int, str, dict[str, Tensor]]
Entry = dict[Any, Any]

_DEEPEST = 8


class StandIn(Tensor):
    """Copying or pickling a tensor reads its memory without an operator, so these gather it first."""

    __torch_function__ = no_torch_function  # type: ignore[assignment]

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return self.clone()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.clone().__reduce_ex__(protocol)


class Unavailable:
    """Stands for an object in the state that only the rank which updates the parameter has."""

    def __init__(self, kind: str) -> None:
        self.kind = kind


def unavailable_in(rows: Iterable[StateRow]) -> list[str]:
    """The kinds of the objects in these entries that cannot leave their rank."""
    nodes: list[dict[str, Any]] = []
    for _, _, values, _ in rows:
        json.loads(values or "null", object_hook=nodes.append)
    return [node["object"] for node in nodes if "object" in node]


class ShownState:
    def __init__(self, optimizer: Optimizer) -> None:
        self._optimizer = optimizer
        #: For each parameter, the dict that is shown, and what the engine has put into it.
        self._shown: dict[Tensor, tuple[Entry, Entry]] = {}
        self.rows: dict[Tensor, StateRow] = {}  #: As they were last shown.

    def read(self) -> list[StateRow]:
        entries = (
            (p, self._managed(p, held)) for p, held in self._optimizer.state.items() if isinstance(p, Tensor)
        )
        return [self.encode(p, entry) for p, entry in entries if entry]

    def show(self, row: StateRow) -> None:
        parameter, _, _, slots = row
        for tensor in slots.values():
            tensor.__class__ = StandIn
        self.rows[parameter] = row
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
        slots = {
            key: v if isinstance(v, Tensor) else torch.tensor(v) for key, v in entry.items() if key != "step"
        }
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


class _EntryEncoder(codec.Encoder):
    """An entry, as the checkpoint's format spells it. Its large tensors become slots."""

    def __init__(self, slots: set[str], class_named: Callable[[str, str], Any]) -> None:
        super().__init__(inline=True)
        self._slots, self._class_named = slots, class_named

    def tagged(self, kind: str, value: object) -> object:
        return {kind: value}

    def path_to(self, path: str, key: object) -> str:
        return f"{path}.{key}" if path else f"{key}"

    def encode(self, value: Any, path: str, depth: int) -> object:
        if value is None or isinstance(value, (int, float, str)):
            return value
        if isinstance(value, Tensor) and not hasattr(value, "__tensor_flatten__"):
            if value.dim() == 0 and path not in self._slots and not isinstance(value, StandIn):
                number = 0 if value.is_meta else value.item()
                return {"scalar": [str(value.dtype).removeprefix("torch."), number, value.is_cpu]}
            while path in self.tensors:
                path += "'"
            self.tensors[path] = value
            return {"slot": path}
        name = [type(value).__module__, type(value).__qualname__]
        if depth >= _DEEPEST or isinstance(value, Unavailable):
            pass
        elif isinstance(value, dict) and not any(isinstance(key, Tensor) for key in value):
            return {"dict": self.pairs(value, path, depth)}
        elif isinstance(value, deque):
            return {"deque": [self.items(value, path, depth), value.maxlen]}
        elif isinstance(value, list):
            return {"list": self.items(value, path, depth)}
        elif self._class_named(*name) is type(value) and isinstance(value, Tensor):
            inner, context = value.__tensor_flatten__()  # type: ignore[attr-defined]
            fields = [{key: getattr(value, key) for key in inner}, context, value.shape, value.stride()]
            return {"subclass": [*name, self.items(fields, path, depth)]}
        elif self._class_named(*name) is type(value):
            return {"instance": [*name, self.encode(vars(value), path, depth + 1)]}
        elif not isinstance(value, (Tensor, Mapping)):
            with contextlib.suppress(TypeError):
                return super().encode(value, path, depth)
        return {"object": value.kind if isinstance(value, Unavailable) else type(value).__name__}


class UserState(ShownState):
    """That of any other class: plain values and tensors, in containers and in objects of its own package."""

    def __init__(self, optimizer: Optimizer, device: torch.device, known: Known | None = None) -> None:
        """`device` is where the class runs."""
        super().__init__(optimizer)
        self._device = device
        self.known = known
        #: The tensors that are partitioned even for a parameter that is a single number.
        self.slots = set(known.slots if known else ())
        self._packages = {kind.__module__.partition(".")[0] for kind in type(optimizer).__mro__}
        self._packages -= {"torch", "builtins", "abc", "typing"}

    def _managed(self, parameter: Tensor, held: Entry) -> Entry:
        if self.known is None:
            return held
        keys = {*self.known.slots, *self.known.numbers, *self._shown.get(parameter, ({}, {}))[1]}
        return {key: value for key, value in held.items() if key in keys}

    def _class_named(self, module: str, name: str) -> Any:
        """Nothing is imported, and a file can name no class outside the optimizer's own packages."""
        holder = sys.modules.get(module) if module.partition(".")[0] in self._packages else None
        kind = functools.reduce(lambda outer, part: getattr(outer, part, None), name.split("."), holder)
        if (
            not isinstance(kind, type)
            or kind.__module__ != module
            or issubclass(kind, (Optimizer, torch.nn.Module))
        ):
            return None
        is_plain = kind.__new__ is object.__new__ and not hasattr(kind, "__slots__")
        return kind if is_plain or hasattr(kind, "__tensor_flatten__") else None

    def encode(self, parameter: Tensor, entry: Entry) -> StateRow:
        encoder = _EntryEncoder(self.slots, self._class_named)
        values = json.dumps(encoder.encode(entry, "", 0)) if entry else ""
        step = entry.get("step")
        counts = isinstance(step, (int, float)) or (type(step) is Tensor and step.dim() == 0)
        return parameter, int(entry["step"]) if counts else -1, values, encoder.tensors

    def decode(self, row: StateRow, local: Entry | None = None) -> Entry:
        """An object that cannot travel is taken from the entry that is shown, or else from `local`."""
        parameter, steps, values, slots = row
        if not values:  # none, or as the fused rule and LibTorch's optimizers keep it
            counts = slots and (self.known is None or "step" in self.known.numbers)
            return {"step": torch.tensor(float(steps), device="cpu"), **slots} if counts else dict(slots)

        def scalar(follows: bool, content: list[Any]) -> Tensor:
            dtype, value, on_cpu = content
            device = "cpu" if on_cpu and not follows else self._device
            return torch.tensor(value, dtype=vars(torch)[dtype], device=device)

        def instance(content: list[Any]) -> object:
            if (kind := self._class_named(*content[:2])) is None:
                return Unavailable(content[1])
            if issubclass(kind, Tensor):
                return kind.__tensor_unflatten__(*content[2])
            vars(made := object.__new__(kind)).update(content[2])
            return made

        decoders: dict[str, Any] = codec.DECODERS | {"slot": slots.__getitem__, "list": list}
        decoders["deque"] = lambda parts: deque(*parts)
        decoders |= {"instance": instance, "subclass": instance, "object": Unavailable}
        entry: Entry = {}
        for pair in json.loads(values)["dict"]:
            # The moments of a parameter that is a single number must be where the parameter is.
            decoders["scalar"] = functools.partial(scalar, parameter.dim() == 0 and pair[0] != "step")
            entry.update([codec.decode(pair, decoders, lambda node: next(iter(node.items())))])
        for key in [key for key, value in entry.items() if isinstance(value, Unavailable)]:
            found = (
                held.get(key, entry[key]) for held in (self._optimizer.state.get(parameter, {}), local or {})
            )
            entry[key] = next((each for each in found if not isinstance(each, Unavailable)), entry[key])
        return entry
