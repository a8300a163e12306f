"""Python values as JSON and tensors, and back with their types. Decoding runs no code from a file."""

import argparse
import base64
import datetime
import io
import json
import math
from collections import Counter, OrderedDict, deque
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path, PurePath
from typing import Any, NamedTuple

import torch
from torch import Tensor

_TAG = "__type__"
_DEEPEST = 20
_LONGEST_NAME = 200
_MOST_INLINE_BYTES = 1024


class Payload(NamedTuple):
    """JSON, and the tensors that it refers to by name. They are the value's own, not copies."""

    text: str
    tensors: dict[str, Tensor]


def _bytes_tensor(data: bytes) -> Tensor:
    return torch.frombuffer(bytearray(data), dtype=torch.uint8)


def _tensor_bytes(tensor: Tensor) -> bytes:
    data = bytearray(tensor.numel())
    if data:
        torch.frombuffer(data, dtype=torch.uint8).copy_(tensor)
    return bytes(data)


def _array_bytes(array: Any) -> bytes:
    import numpy

    numpy.save(file := io.BytesIO(), array, allow_pickle=False)
    return file.getvalue()


def _array(data: bytes) -> object:
    import numpy

    return numpy.load(io.BytesIO(data), allow_pickle=False)


def _dtype(name: str) -> torch.dtype:
    dtype = vars(torch).get(name)
    if not isinstance(dtype, torch.dtype):
        raise ValueError(f"the dtype {name!r} is unknown")
    return dtype


def _inline_tensor(value: list[Any]) -> Tensor:
    name, shape, data = value
    return torch.tensor(list(base64.b64decode(data)), dtype=torch.uint8).view(_dtype(name)).reshape(shape)


def _is_utf8(text: str) -> bool:
    """Python holds a file name that is not UTF-8 with lone surrogates, which JSON cannot."""
    return text.isascii() or text.encode(errors="replace").decode() == text


class _Kind(NamedTuple):
    """A type that JSON lacks: its tag, and how it becomes a simpler value and is made from one."""

    tag: str
    cls: type
    simplify: Callable[[Any], object]
    restore: Callable[[Any], object]


# The first that fits is taken, so a subclass comes before its base.
_KINDS = [
    _Kind("float", float, lambda number: repr(float(number)), float),
    _Kind("str", str, lambda s: s.encode(errors="surrogatepass"), lambda b: b.decode(errors="surrogatepass")),
    _Kind("complex", complex, lambda number: [number.real, number.imag], lambda parts: complex(*parts)),
    _Kind("Size", torch.Size, list, torch.Size),
    _Kind("tuple", tuple, list, tuple),
    _Kind("set", set, lambda items: sorted(items, key=repr), set),
    _Kind("frozenset", frozenset, lambda items: sorted(items, key=repr), frozenset),
    _Kind("deque", deque, lambda queue: [queue.maxlen, *queue], lambda parts: deque(parts[1:], parts[0])),
    _Kind("Namespace", argparse.Namespace, vars, lambda fields: argparse.Namespace(**fields)),
    _Kind("path", PurePath, str, Path),
    _Kind("bytearray", bytearray, bytes, lambda data: bytearray(memoryview(data))),
    _Kind("BytesIO", io.BytesIO, io.BytesIO.getvalue, io.BytesIO),
    _Kind("dtype", torch.dtype, lambda dtype: str(dtype).removeprefix("torch."), _dtype),
    _Kind("device", torch.device, str, torch.device),
    _Kind("datetime", datetime.datetime, datetime.datetime.isoformat, datetime.datetime.fromisoformat),
    _Kind("date", datetime.date, datetime.date.isoformat, datetime.date.fromisoformat),
    _Kind(
        "timedelta",
        datetime.timedelta,
        lambda span: [span.days, span.seconds, span.microseconds],
        lambda parts: datetime.timedelta(*parts),
    ),
]

DECODERS: dict[str, Callable[[Any], object]] = {
    **{kind.tag: kind.restore for kind in _KINDS},
    "dict": dict,
    "OrderedDict": OrderedDict,
    "Counter": lambda pairs: Counter(dict(pairs)),
    "bytes": base64.b64decode,
    "stored_bytes": _tensor_bytes,
    "ndarray": _array,
    "complex_tensor": torch.view_as_complex,
    "tensor": _inline_tensor,
}


class Encoder:
    """Walks a value. A subclass may add types, and spell tags and paths in its own way."""

    def __init__(self, inline: bool) -> None:
        self._inline = inline
        self.tensors: dict[str, Tensor] = {}

    def tagged(self, kind: str, value: object) -> object:
        return {_TAG: kind, "value": value}

    def path_to(self, path: str, key: object) -> str:
        return f"{path}[{key!r}]"

    def items(self, parts: Iterable[object], path: str, depth: int) -> list[object]:
        return [self.encode(part, self.path_to(path, index), depth + 1) for index, part in enumerate(parts)]

    def pairs(self, value: Mapping[Any, Any], path: str, depth: int) -> list[list[object]]:
        return [
            [self.encode(key, path, depth + 1), self.encode(part, self.path_to(path, key), depth + 1)]
            for key, part in value.items()
        ]

    def encode(self, value: Any, path: str, depth: int) -> object:
        if depth > _DEEPEST:
            raise TypeError(f"{path} is nested deeper than the limit of {_DEEPEST}.")
        if type(value).__module__ == "numpy" and getattr(value, "shape", None) == ():
            value = value.item()
        if (
            value is None
            or isinstance(value, int)
            or (isinstance(value, float) and math.isfinite(value))
            or (isinstance(value, str) and _is_utf8(value))
        ):
            return value
        if isinstance(value, list):
            return self.items(value, path, depth)
        if isinstance(value, Mapping):
            return self._mapping(value, path, depth)
        if isinstance(value, bytes):
            if self._inline or len(value) <= _MOST_INLINE_BYTES:
                return self.tagged("bytes", base64.b64encode(value).decode())
            return self.tagged("stored_bytes", self._tensor(_bytes_tensor(value), path))
        if isinstance(value, Tensor):
            return self._tensor(value.detach(), path)
        if type(value).__module__ == "numpy" and type(value).__name__ in ("ndarray", "memmap"):
            if value.dtype.hasobject:
                raise TypeError(f"{path} is an array of objects, which a checkpoint cannot hold. Use a list.")
            return self.tagged("ndarray", self.encode(_array_bytes(value), path, depth))
        for kind in _KINDS:
            if isinstance(value, kind.cls):
                simple = kind.simplify(value)
                encode: Any = self.items if isinstance(simple, list) else self.encode
                return self.tagged(kind.tag, encode(simple, path, depth))
        raise TypeError(
            f"{path} is a {type(value).__name__}, which a checkpoint cannot hold. "
            "Use numbers, text, bytes, paths, tensors, arrays, and containers of them."
        )

    def _mapping(self, value: Mapping[Any, Any], path: str, depth: int) -> object:
        pairs = self.pairs(value, path, depth)
        if type(value) in (Counter, OrderedDict):
            return self.tagged(type(value).__name__, pairs)
        plain = all(isinstance(key, str) and key != _TAG for key, _ in pairs)
        return {key: part for key, part in pairs} if plain else self.tagged("dict", pairs)

    def _tensor(self, tensor: Tensor, path: str) -> object:
        if tensor.layout != torch.strided or tensor.is_meta or tensor.is_nested or tensor.is_quantized:
            raise TypeError(f"{path} is no dense tensor with values, which a checkpoint needs. Convert it.")
        if tensor.is_complex():
            return self.tagged(
                "complex_tensor", self._tensor(torch.view_as_real(tensor.resolve_conj()), path)
            )
        if self._inline:
            data = _tensor_bytes(
                tensor.clone(memory_format=torch.contiguous_format).view(-1).view(torch.uint8)
            )
            dtype = str(tensor.dtype).removeprefix("torch.")
            return self.tagged("tensor", [dtype, list(tensor.shape), base64.b64encode(data).decode()])
        name = path[:_LONGEST_NAME]
        if name in self.tensors:
            name += f" {len(self.tensors)}"
        self.tensors[name] = tensor
        return self.tagged("stored_tensor", name)


def dumps(value: object, path: str = "extra") -> Payload:
    """Raises TypeError, with the path to the part that cannot be stored."""
    encoder = Encoder(inline=False)
    return Payload(json.dumps(encoder.encode(value, path, 0)), encoder.tensors)


def loads(text: str, tensors: Mapping[str, Tensor]) -> Any:
    return decode(json.loads(text), {**DECODERS, "stored_tensor": tensors.__getitem__})


def encode(value: object, path: str = "extra") -> object:
    """For small values: like `dumps`, but with any tensors inside the JSON."""
    return Encoder(inline=True).encode(value, path, 0)


def _untagged(node: dict[str, Any]) -> tuple[object, object]:
    return (node[_TAG], node["value"]) if node.keys() == {_TAG, "value"} else (None, None)


def decode(
    value: object,
    decoders: Mapping[str, Callable[[Any], object]] = DECODERS,
    untagged: Callable[[dict[str, Any]], tuple[object, object]] = _untagged,
) -> Any:
    """`untagged` undoes the encoder's `tagged`."""
    if isinstance(value, list):
        return [decode(part, decoders, untagged) for part in value]
    if not isinstance(value, dict):
        return value
    kind, content = untagged(value)
    if isinstance(kind, str) and kind in decoders:
        return decoders[kind](decode(content, decoders, untagged))
    return {key: decode(part, decoders, untagged) for key, part in value.items()}
