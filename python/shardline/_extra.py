"""Python values as JSON, and back with their types. Decoding runs no code from the text."""

import base64
import json
import math
from collections import Counter, OrderedDict
from collections.abc import Callable, Mapping
from pathlib import Path, PurePath
from typing import Any

import torch

_TAG = "__type__"
_DEEPEST = 20


def _tagged(kind: str, value: object) -> dict[str, object]:
    return {_TAG: kind, "value": value}


def _base64(data: bytes) -> str:
    return base64.b64encode(data).decode()


def encode(value: object, path: str = "extra", depth: int = 0) -> object:
    """Raises TypeError, with the path to the part that cannot be stored."""
    if depth > _DEEPEST:
        raise TypeError(f"{path} is nested deeper than the limit of {_DEEPEST}.")
    if type(value).__module__ == "numpy" and getattr(value, "shape", None) == ():
        value = value.item()  # type: ignore[attr-defined]
    if isinstance(value, float) and not math.isfinite(value):
        return _tagged("float", repr(value))
    if value is None or isinstance(value, (bool, int, float, str)):
        return value
    if isinstance(value, (list, tuple, set)):
        parts = [encode(part, f"{path}[{index}]", depth + 1) for index, part in enumerate(value)]
        return (
            parts if isinstance(value, list) else _tagged("set" if isinstance(value, set) else "tuple", parts)
        )
    if isinstance(value, Mapping):
        pairs = [
            [encode(key, path, depth + 1), encode(part, f"{path}[{key!r}]", depth + 1)]
            for key, part in value.items()
        ]
        if type(value) in (Counter, OrderedDict):
            return _tagged(type(value).__name__, pairs)
        plain = all(isinstance(key, str) and key != _TAG for key in value)
        return {key: part for key, part in pairs} if plain else _tagged("dict", pairs)
    if isinstance(value, bytes):
        return _tagged("bytes", _base64(value))
    if isinstance(value, PurePath):
        return _tagged("path", str(value))
    if isinstance(value, torch.Tensor) and value.layout == torch.strided:
        data = value.detach().cpu().contiguous().view(-1).view(torch.uint8)
        return _tagged(
            "tensor",
            [str(value.dtype).removeprefix("torch."), list(value.shape), _base64(bytes(data.tolist()))],
        )
    raise TypeError(
        f"{path} is a {type(value).__name__}, which a checkpoint cannot hold. "
        "Use numbers, text, bytes, paths, tensors, and containers of them."
    )


def _tensor(value: list[Any]) -> torch.Tensor:
    name, shape, data = value
    dtype = vars(torch).get(name)
    if not isinstance(dtype, torch.dtype):
        raise ValueError(f"the dtype {name!r} is unknown")
    return torch.tensor(list(base64.b64decode(data)), dtype=torch.uint8).view(dtype).reshape(shape)


_DECODERS: dict[str, Callable[[Any], object]] = {
    "float": float,
    "tuple": tuple,
    "set": set,
    "dict": dict,
    "OrderedDict": OrderedDict,
    "Counter": lambda pairs: Counter(dict(pairs)),
    "bytes": base64.b64decode,
    "path": Path,
    "tensor": _tensor,
}


def decode(value: object) -> Any:
    if isinstance(value, list):
        return [decode(part) for part in value]
    if not isinstance(value, dict):
        return value
    if value.keys() == {_TAG, "value"} and value[_TAG] in _DECODERS:
        return _DECODERS[value[_TAG]](decode(value["value"]))
    return {key: decode(part) for key, part in value.items()}


def dumps(value: object) -> str:
    return json.dumps(encode(value))


def loads(text: str) -> Any:
    return decode(json.loads(text))
