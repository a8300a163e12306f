"""Finds the tensors in a nested batch, and rebuilds it around their replacements."""

import copy
import dataclasses
from collections.abc import Callable, Mapping, MutableMapping
from types import SimpleNamespace
from typing import Any

from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from .._base.torch_internals import pytree

_DEEPEST = 64


def map_tensors(batch: Any, change: Callable[[Tensor, tuple[str, ...]], Tensor]) -> Any:
    """`change` gets each tensor and the names that lead to it.

    A container in which nothing changes is returned itself, so that the model can still fill it.
    """

    def visit(value: Any, path: tuple[str, ...], above: tuple[int, ...]) -> Any:
        if isinstance(value, Tensor):
            return change(value, path)
        if value is None or isinstance(value, (str, int, float)) or id(value) in above:
            return value
        if len(above) > _DEEPEST:
            raise ValueError(f"the batch is nested deeper than the limit of {_DEEPEST}")
        changed = {}
        for key, part in _parts(value):
            placed = visit(part, (*path, key) if isinstance(key, str) else path, (*above, id(value)))
            if placed is not part:
                changed[key] = placed
        return _rebuilt(value, changed) if changed else value

    return visit(batch, (), ())


def _registered(value: Any) -> pytree.NodeDef | None:
    """How torch takes the value apart, if its type is registered with pytree.

    Mappings and dataclasses are copied instead, since pytree would drop their other attributes.
    """
    if isinstance(value, (Mapping, list, tuple)) or dataclasses.is_dataclass(value):
        return None
    return pytree.SUPPORTED_NODES.get(type(value))


def _parts(value: Any) -> list[tuple[Any, Any]]:
    if node := _registered(value):
        if node.flatten_with_keys_fn is None:
            return list(enumerate(node.flatten_fn(value)[0]))
        named = node.flatten_with_keys_fn(value)[0]
        return [
            (getattr(key, "name", getattr(key, "key", index)), part)
            for index, (key, part) in enumerate(named)
        ]
    if isinstance(value, Mapping):
        return list(value.items())
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        # PyTorch wants a packed sequence's batch sizes on the CPU.
        stays = "batch_sizes" if isinstance(value, PackedSequence) else None
        return [(name, part) for name, part in zip(value._fields, value, strict=True) if name != stays]
    if isinstance(value, (list, tuple)):
        return list(enumerate(value))
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return [(field.name, getattr(value, field.name, None)) for field in dataclasses.fields(value)]
    return list(vars(value).items()) if isinstance(value, SimpleNamespace) else []


def _rebuilt(value: Any, changed: dict[Any, Any]) -> Any:
    if node := _registered(value):
        parts = [changed.get(key, part) for key, part in _parts(value)]
        return node.unflatten_fn(parts, node.flatten_fn(value)[1])
    if isinstance(value, tuple):
        if hasattr(value, "_replace"):
            return value._replace(**changed)
        return type(value)([changed.get(index, part) for index, part in enumerate(value)])
    if isinstance(value, Mapping) and not isinstance(value, MutableMapping):
        return type(value)({**value, **changed})  # type: ignore[call-arg]
    rebuilt = copy.copy(value)
    for key, part in changed.items():
        if isinstance(value, (list, Mapping)):
            rebuilt[key] = part
        else:
            object.__setattr__(rebuilt, key, part)  # also for a frozen dataclass
    return rebuilt
