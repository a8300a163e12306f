"""Where a model's first values come from: its files, or its initialisers, run on one module at a time."""

import functools
import warnings
import zlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from .._base.torch_internals import INITIALIZERS, TABLES, buffers_of, children_of, parameters_of
from .adapter import ModelAdapter, walk
from .conventions import PEFT_COPIES, original_of, pretrained_initializer, renamer

Init = Callable[[nn.Module], object]


def _tables(module: nn.Module) -> tuple[dict[str, Any], dict[str, Any]]:
    return parameters_of(module), buffers_of(module)


def _like(tensor: Tensor, values: Tensor) -> Tensor:
    return nn.Parameter(values, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else values


def _skeleton(module: nn.Module, twins: dict[int, Any]) -> nn.Module:
    """A copy of the tree of modules, with every tensor on the meta device. Ties are kept."""
    if id(module) not in twins:
        twin = twins[id(module)] = object.__new__(type(module))
        vars(twin).update(vars(module))
        vars(twin)[TABLES[0]] = {
            name: None if child is None else _skeleton(child, twins)
            for name, child in children_of(module).items()
        }
        for kind, table in zip(TABLES[1:], _tables(module), strict=True):
            vars(twin)[kind] = {
                name: None
                if t is None
                else twins.setdefault(id(t), _like(t, torch.empty_like(t, device="meta")))
                for name, t in table.items()
            }
    skeleton: nn.Module = twins[id(module)]
    return skeleton


def _is_lora(module: nn.Module) -> bool:
    return type(module).__module__.startswith("peft.tuners.lora.")


def _require_known_adapter(modules: dict[str, nn.Module], name: str) -> None:
    """Most of PEFT's methods set their first values in their constructors, which cannot be repeated."""
    parts = name.split(".")
    for depth, part in enumerate(parts):
        layer = modules["".join(f"{outer}." for outer in parts[:depth])]
        is_plain_lora = _is_lora(layer) and part.endswith(("_A", "_B"))
        if part in getattr(layer, "adapter_layer_names", ()) and not (is_plain_lora or part in PEFT_COPIES):
            raise ValueError(
                f"model.{name} is on meta, and of PEFT's adapters init can fill only plain LoRA. "
                "Load the base model with from_pretrained, and add this adapter to that."
            )


def _own_initializers(path: list[nn.Module]) -> Iterator[Callable[[], object]]:
    """What building the last of these modules, each inside the one before, would have run on it."""
    module = path[-1]
    for name in INITIALIZERS:
        if callable(reset := getattr(module, name, None)):
            yield reset
    if initializers := list(filter(None, map(pretrained_initializer, path))):
        is_adapter = any(hasattr(each, "adapter_layer_names") for each in path[:-1])
        if not is_adapter or children_of(path[-2]).get("base_layer") is module:
            yield functools.partial(initializers[-1], module)
    if _is_lora(module) and (reset_lora := getattr(module, "reset_lora_parameters", None)):
        # Its second matrix must start at zero.
        configs: dict[str, Any] = next(
            (vars(each)["peft_config"] for each in path if "peft_config" in vars(each)), {}
        )
        for adapter, config in configs.items():
            yield functools.partial(reset_lora, adapter, config.init_lora_weights)


class Initializer:
    """Gives one module's tensors memory, and runs the initialisers of that module and of those around it.

    All other tensors are on the meta device meanwhile, where initialising them does nothing.
    """

    def __init__(self, model: nn.Module, then: Init | None, seed: int) -> None:
        self._root, self._then, self._seed = _skeleton(model, {}), then, seed
        self._modules = dict(walk(self._root))
        self._made: tuple[str | None, dict[str, Tensor]] = (None, {})

    def __call__(self, name: str, tensor: Tensor) -> None:
        prefix = name[: name.rfind(".") + 1]
        if prefix not in self._modules:
            return  # it is only in the optimizer, and the engine says that it got no values
        _require_known_adapter(self._modules, name)
        if self._made[0] != prefix:
            self._made = (None, {})
            self._made = (prefix, self._make(prefix, tensor.device))
        with torch.no_grad():
            tensor.copy_(self._made[1][name.removeprefix(prefix)])

    def _make(self, prefix: str, device: torch.device) -> dict[str, Tensor]:
        module = self._modules[prefix]
        real: dict[int, Tensor] = {}
        for tensor in (t for table in _tables(module) for t in table.values() if t is not None):
            values = torch.empty(tensor.shape, dtype=tensor.dtype, device=device)
            values.view(-1).view(torch.uint8).fill_(0xFF)  # by which the engine knows what was left unset
            real[id(tensor)] = _like(tensor, values)
        swapped: list[tuple[dict[str, Any], str, Tensor]] = []
        paths: list[list[nn.Module]] = []

        def visit(path: list[nn.Module]) -> bool:
            """Lists the modules that hold one of the tensors, at any depth, children first."""
            inside = [visit([*path, child]) for child in path[-1].children()]
            held = [
                (table, key, t) for table in _tables(path[-1]) for key, t in table.items() if id(t) in real
            ]
            swapped.extend(held)
            if held or any(inside):
                paths.append(path)
            return bool(held) or any(inside)

        visit([self._root])
        for table, key, tensor in swapped:
            table[key] = real[id(tensor)]
        try:
            self._run(paths, self._seed + zlib.crc32(prefix.encode()), device)
            return {key: t for table in _tables(module) for key, t in table.items()}
        finally:
            for table, key, tensor in swapped:
                table[key] = tensor

    def _run(self, paths: list[list[nn.Module]], seed: int, device: torch.device) -> None:
        on_gpu = device.type == "cuda"
        with torch.no_grad(), torch.random.fork_rng([device] if on_gpu else []):
            torch.default_generator.manual_seed(seed)
            if on_gpu:
                torch.cuda.default_generators[device.index].manual_seed(seed)
            for path in paths:
                for initialize in _own_initializers(path):
                    initialize()
            for path in paths if self._then else ():
                self._then(path[-1])  # type: ignore[misc]


def initializer_for(model: nn.Module, init: object, by_default: bool) -> Initializer | None:
    """From the engine's `init`. With `by_default`, a model that is wholly on meta need not pass that."""
    if not (init is None or isinstance(init, bool) or callable(init)):
        raise ValueError(f"init must be True or a function that takes a module, not {init!r}")
    if init is None and by_default and all(parameter.is_meta for parameter in model.parameters()):
        init = True
        warnings.warn(
            "The model is on the meta device and has no weights=, so it starts from each module's own "
            "initialiser. What its constructor did beyond that is not repeated. Pass init=True if this is "
            "intended, or as init the function that you give to model.apply().",
            stacklevel=3,
        )
    if not init:
        return None
    return Initializer(model, init if callable(init) else None, int(torch.randint(1 << 31, (), device="cpu")))


class WrappedModel(ModelAdapter):
    """Also answers what the engine asks while it fills the model from files."""

    original_of = staticmethod(original_of)

    @functools.cached_property
    def name_for(self) -> Callable[[str], str | None]:
        return renamer(self._model)

    @functools.cached_property
    def initialize(self) -> Initializer:
        return Initializer(self._model, None, 0)
