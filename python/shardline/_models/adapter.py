"""What the engine asks of a Python model."""

import dataclasses
import gc
import itertools
import json
import operator
import random
import sys
import types
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .._base.torch_internals import WRAPPERS, buffers_of, children_of, parameters_of, transient_buffers
from . import quantised

Named = list[tuple[str, Tensor, bool]]

_BOOKKEEPING = frozenset(vars(nn.Module()))
_DEEPEST = 32


class Loose(NamedTuple):
    """A tensor that the model holds, but `.to()` would miss."""

    path: str
    tensor: Tensor
    holder: str
    fix: str
    is_parameter: bool


def walk(module: nn.Module, prefix: str = "") -> Iterator[tuple[str, nn.Module]]:
    yield prefix, module
    for name, child in children_of(module).items():
        if child is not None:
            yield from walk(child, prefix if name in WRAPPERS else f"{prefix}{name}.")


def overrides(module: nn.Module, method: str) -> bool:
    return getattr(type(module), method) is not getattr(nn.Module, method)


def _parts(value: object) -> tuple[str, Iterator[tuple[str, object]]] | None:
    """What kind of container `value` is, and its parts with the text that leads to each."""
    if isinstance(value, Mapping):
        keyed = value.items()
        return "dict", ((f'["{key}"]' if isinstance(key, str) else f"[{key!r}]", part) for key, part in keyed)
    if isinstance(value, (list, tuple, set, frozenset, deque)):
        return "list", ((f"[{index}]", part) for index, part in enumerate(value))
    if isinstance(value, nn.Module):
        members = {**_attributes(value), **children_of(value), **parameters_of(value), **buffers_of(value)}
        return "attribute", ((f".{name}", part) for name, part in members.items())
    if isinstance(value, types.SimpleNamespace) or (
        dataclasses.is_dataclass(value) and not isinstance(value, type)
    ):
        return "attribute", ((f".{name}", part) for name, part in getattr(value, "__dict__", {}).items())
    return None


def _attributes(module: nn.Module) -> dict[str, object]:
    return {name: value for name, value in vars(module).items() if name not in _BOOKKEEPING}


def _loose(path: str, tensor: Tensor, holder: str, in_module: bool) -> Loose:
    trainable = isinstance(tensor, nn.Parameter) or tensor.requires_grad
    if holder != "attribute" and (in_module or trainable):
        fix = f"Hold it in nn.{'Module' if in_module else 'Parameter'}{holder.capitalize()}"
    elif in_module:
        fix = "Make it a submodule"
    else:
        fix = "Make it an nn.Parameter" if trainable else "Register it with register_buffer"
    return Loose(path, tensor, f"a plain {holder}", fix, isinstance(tensor, nn.Parameter))


def _entries(table_of: Callable[[nn.Module], dict[str, Any]], modules: list[nn.Module]) -> list[Any]:
    entries = itertools.chain.from_iterable(map(operator.methodcaller("values"), map(table_of, modules)))
    return [entry for entry in entries if entry is not None]


def _parameters_and_needs(module: nn.Module) -> tuple[dict[str, Any], dict[str, Any]]:
    return (parameters_of(module), {}) if quantised.is_plain(module) else quantised.tensors_of(module)


class ModelAdapter:
    def __init__(self, model: nn.Module) -> None:
        self._model = model
        #: All modules, which stay the same for as long as their children do.
        self._modules = [model]
        self._children: list[nn.Module] = []
        self._optimizers: weakref.WeakSet[torch.optim.Optimizer] = weakref.WeakSet()

    def tensors(self) -> tuple[list[Tensor], list[Tensor]]:
        """Those of `named_tensors`, in its order. This runs twice a step, so it loops in C where it can."""
        children = _entries(children_of, self._modules)
        if len(children) != len(self._children) or not all(map(operator.is_, children, self._children)):
            self._modules = [module for _, module in walk(self._model)]
            self._children = _entries(children_of, self._modules)
        parameters, buffers = _entries(parameters_of, self._modules), _entries(buffers_of, self._modules)
        if quantised.are_plain(parameters):
            return parameters, buffers
        parameters, buffers = [], []
        for module in self._modules:
            own, needed = _parameters_and_needs(module)
            parameters += own.values()
            buffers += [*needed.values(), *buffers_of(module).values()]
        return [t for t in parameters if t is not None], [t for t in buffers if t is not None]

    def named_tensors(self) -> tuple[Named, Named]:
        parameters: Named = []
        buffers: Named = []
        for prefix, module in walk(self._model):
            transient = transient_buffers(module)
            own, needed = _parameters_and_needs(module)
            parameters += [(prefix + n, t, True) for n, t in own.items() if t is not None]
            buffers += [(prefix + n, t, False) for n, t in needed.items()]
            buffers += [
                (prefix + n, t, n not in transient) for n, t in buffers_of(module).items() if t is not None
            ]
        for name, tensor, _ in parameters + buffers:
            if nn.parameter.is_lazy(tensor):
                raise ValueError(f"{name} is lazy and has no shape yet. Run one forward before wrapping.")
        return parameters, buffers

    def paths_of(self, part: object) -> list[str]:
        """Of a submodule, a parameter or a buffer."""
        modules = [
            prefix.removesuffix(".") for prefix, module in walk(self._model) if module is part and prefix
        ]
        return modules or [
            name for kind in self.named_tensors() for name, tensor, _ in kind if tensor is part
        ]

    def with_extra_state(self) -> dict[str, nn.Module]:
        """The modules that get or set an extra state, by its key in the state dict."""
        return self.descriptions() | {
            prefix + "_extra_state": module
            for prefix, module in walk(self._model)
            if overrides(module, "get_extra_state") or overrides(module, "set_extra_state")
        }

    def descriptions(self) -> dict[str, nn.Module]:
        """Those among them that stand for quantised weights."""
        modules = walk(self._model)
        return {
            prefix + key: each
            for prefix, module in modules
            for key, each in quantised.descriptions_of(module).items()
        }

    def quantised_parts(self) -> list[str]:
        return [prefix + name for prefix, module in walk(self._model) for name in quantised.parts_of(module)]

    def loose(self) -> list[Loose]:
        modules = list(walk(self._model))
        seen = {id(module) for _, module in modules} | {id(t) for kind in self.tensors() for t in kind}
        found: list[Loose] = []

        def visit(value: object, path: str, holder: str, in_module: bool, depth: int) -> None:
            if isinstance(value, (str, int, float)) or id(value) in seen or depth > _DEEPEST:
                return
            if isinstance(value, Tensor):
                found.append(_loose(path, value, holder, in_module))
            elif (container := _parts(value)) is not None:
                seen.add(id(value))
                kind, parts = container
                in_module = in_module or isinstance(value, nn.Module)
                for step, part in parts:
                    # The outermost container is the one to replace.
                    visit(part, path + step, kind if depth == 0 else holder, in_module, depth + 1)

        for prefix, module in modules:
            for name, value in _attributes(module).items():
                visit(value, prefix + name, "attribute", False, 0)
        return found

    def claim(self, leaf: Tensor) -> tuple[bool, bool]:
        """Whether any optimizer of this process holds `leaf`, and whether it is a Parameter."""

        def optimized() -> bool:
            return any(
                p is leaf
                for o in self._optimizers
                for g in getattr(o, "param_groups", ())
                for p in g["params"]
            )

        if not optimized():
            # Nothing but the collector knows of all optimizers. It is slow, so they are remembered.
            self._optimizers.update(o for o in gc.get_objects() if issubclass(type(o), torch.optim.Optimizer))
        return optimized(), isinstance(leaf, nn.Parameter)

    def random_state(self) -> str:
        state: dict[str, object] = {"python": random.getstate()}
        if numpy := sys.modules.get("numpy"):
            state["numpy"] = numpy.random.get_state(legacy=False)
        return json.dumps(state, default=lambda array: array.tolist())

    def set_random_state(self, text: str) -> None:
        state = json.loads(text)
        version, words, gauss = state["python"]
        random.setstate((version, tuple(words), gauss))
        if "numpy" in state and (numpy := sys.modules.get("numpy")):
            numpy.random.set_state(state["numpy"])
