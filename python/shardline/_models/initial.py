"""A model's first values from its initialisers, which run on one module at a time."""

import contextlib
import functools
import warnings
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .._base.torch_internals import INITIALIZERS, buffers_of, children_of, parameters_of
from .adapter import walk
from .conventions import PEFT_COPIES, declared_ties, is_transformers, like, skeleton

Init = Callable[[nn.Module], object]
_Path = tuple[nn.Module, ...]
# The other ways to start a LoRA, such as PiSSA, need the base weights, and change them.
_PLAIN_LORA = (True, False, "gaussian")


class _Slot(NamedTuple):
    """Where a module holds a tensor."""

    path: _Path
    table: dict[str, Any]
    key: str
    tensor: Tensor
    #: Transformers ties it after the initialisers have run, so they never see the tied values here.
    follows: bool


def _tensors(module: nn.Module) -> dict[str, Tensor]:
    return {key: t for key, t in (parameters_of(module) | buffers_of(module)).items() if t is not None}


def _is_lora(module: nn.Module) -> bool:
    return type(module).__module__.startswith("peft.tuners.lora.")


def _adapter_configs(path: _Path) -> dict[str, Any]:
    return next((vars(each)["peft_config"] for each in path if "peft_config" in vars(each)), {})


def _require_known_adapter(path: _Path, name: str) -> None:
    """Most of PEFT's methods set their first values in their constructors, which cannot be repeated."""
    methods = [getattr(config, "init_lora_weights", True) for config in _adapter_configs(path).values()]
    unusual = next((each for each in methods if each not in _PLAIN_LORA), None)
    for layer in path:
        for part in set(getattr(layer, "adapter_layer_names", ())).intersection(name.split(".")):
            is_lora = _is_lora(layer) and part.endswith(("_A", "_B"))
            if part not in PEFT_COPIES and (unusual or not is_lora):
                raise ValueError(
                    f"model.{name} is on meta, and of PEFT's adapters init can fill only plain LoRA"
                    f"{f', not {unusual}' if unusual and is_lora else ''}. "
                    "Load the base model with from_pretrained, and add this adapter to that."
                )


def _own_initializers(path: _Path) -> Iterator[Callable[[], object]]:
    """What building the last of these modules, each inside the one before, would have run on it."""
    module: Any = path[-1]
    for name in INITIALIZERS:
        if callable(reset := getattr(module, name, None)):
            yield reset
    if type(module).__module__.startswith("timm.models.") and hasattr(module, "init_weights"):
        yield module.init_weights
    pretrained: Any = next(filter(is_transformers, reversed(path)), None)
    is_adapter = any(hasattr(each, "adapter_layer_names") for each in path[:-1])
    if pretrained is not None and (not is_adapter or children_of(path[-2]).get("base_layer") is module):
        yield functools.partial(pretrained._init_weights, module)
    if _is_lora(module) and (reset_lora := getattr(module, "reset_lora_parameters", None)):
        # Its second matrix must start at zero.
        for adapter, config in _adapter_configs(path).items():
            if config.init_lora_weights in _PLAIN_LORA:
                yield functools.partial(reset_lora, adapter, config.init_lora_weights)


class Initializer:
    """Gives one module's tensors memory, and runs the initialisers of that module and of those around it.

    All other tensors are on the meta device meanwhile, where initialising them does nothing.
    """

    def __init__(self, model: nn.Module, then: Init | None, seed: int) -> None:
        root = skeleton(model)
        self._then, self._seed = then, seed
        self._modules, self._ties = dict(walk(root)), declared_ties(root)
        self._made: tuple[str | None, dict[str, Tensor]] = (None, {})
        self._paths: dict[nn.Module, _Path] = {root: (root,)}
        self._slots: dict[int, list[_Slot]] = defaultdict(list)
        for prefix, module in walk(root):
            path = self._paths[module]
            self._paths.update({child: (*path, child) for child in module.children()})
            for table in (parameters_of(module), buffers_of(module)):
                for key, tensor in table.items():
                    self._slots[id(tensor)].append(
                        _Slot(path, table, key, tensor, self._follows(prefix + key))
                    )

    def _follows(self, name: str) -> bool:
        return name in self._ties and self._tensor(name) is self._tensor(self._ties[name])

    def _tensor(self, name: str) -> Tensor:
        prefix = name[: name.rfind(".") + 1]
        return _tensors(self._modules[prefix])[name.removeprefix(prefix)]

    def __call__(self, name: str, tensor: Tensor) -> None:
        name = self._ties[name] if self._follows(name) else name
        prefix = name[: name.rfind(".") + 1]
        if (module := self._modules.get(prefix)) is None:
            return  # it is only in the optimizer, and the engine says that it got no values
        _require_known_adapter(self._paths[module], name)
        key, seed = name.removeprefix(prefix), self._seed + zlib.crc32(prefix.encode())
        try:
            if self._made[0] != prefix:
                self._made = (None, {})
                self._made = (prefix, self._make(module, [module], seed, tensor.device))
            if self._made[1][key].is_meta:  # it was made anew, on the device of a layer inside the module
                self._made = (prefix, self._make(module, list(module.modules()), seed, tensor.device))
            with torch.no_grad():
                tensor.copy_(self._made[1][key])
        except (RuntimeError, KeyError, AttributeError) as error:
            if isinstance(error, torch.OutOfMemoryError):
                raise
            raise ValueError(
                f"model.{name} is on meta, and its initialisers cannot run on one module alone ({error!r}). "
                "Give it real memory when you build the model."
            ) from error

    def _make(
        self, module: nn.Module, with_memory: list[nn.Module], seed: int, device: torch.device
    ) -> dict[str, Tensor]:
        real: dict[int, Tensor] = {}
        for tensor in (t for each in with_memory for t in _tensors(each).values()):
            values = torch.empty(tensor.shape, dtype=tensor.dtype, device=device)
            values.view(-1).view(torch.uint8).fill_(0xFF)  # by which the engine knows what was left unset
            real[id(tensor)] = like(tensor, values)
        slots = [slot for key in real for slot in self._slots[key]]
        paths = _children_first([slot.path for slot in slots], self._order)
        # An initialiser may replace any tensor of its module.
        tables = [table for path in paths for table in (parameters_of(path[-1]), buffers_of(path[-1]))]
        before = [dict(table) for table in tables]
        try:
            with torch.no_grad(), _seeded(seed, device):
                for slot in slots:
                    slot.table[slot.key] = slot.tensor if slot.follows else real[id(slot.tensor)]
                for path in paths:
                    for initialize in _own_initializers(path):
                        initialize()
                for slot in (slot for slot in slots if slot.follows):
                    slot.table[slot.key] = real[id(slot.tensor)]
                for path in paths if self._then else ():
                    self._then(path[-1])  # type: ignore[misc]
            return _tensors(module)
        finally:
            for table, entries in zip(tables, before, strict=True):
                table.update(entries)

    @functools.cached_property
    def _order(self) -> dict[nn.Module, int]:
        """That of Module.apply()."""
        order: dict[nn.Module, int] = {}
        nn.Module.apply(next(iter(self._paths)), lambda module: order.setdefault(module, len(order)))  # type: ignore[arg-type]
        return order


def _children_first(paths: list[_Path], order: dict[nn.Module, int]) -> list[_Path]:
    """These paths and those around them, once each."""
    around = {path[depth - 1]: path[:depth] for path in paths for depth in range(1, len(path) + 1)}
    return [around[module] for module in sorted(around, key=order.__getitem__)]


@contextlib.contextmanager
def _seeded(seed: int, device: torch.device) -> Iterator[None]:
    on_gpu = device.type == "cuda"
    with torch.random.fork_rng([device] if on_gpu else []):
        torch.default_generator.manual_seed(seed)
        if on_gpu:
            torch.cuda.default_generators[device.index].manual_seed(seed)
        yield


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
            stacklevel=4,
        )
    if not init:
        return None
    return Initializer(model, init if callable(init) else None, int(torch.randint(1 << 31, (), device="cpu")))
