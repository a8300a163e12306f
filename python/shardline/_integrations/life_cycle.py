"""The life of a model that is handed to a framework. An integration only says when each step is due."""

import contextlib
import dataclasses
import enum
import functools
import itertools
import os
import warnings
import weakref
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from .. import _core
from .._base.torch_internals import ignore_in_ddp, ignored_by_ddp, pre_hooks_of
from .._checkpoints import load_weights
from .._engine import ShardedEngine, hold
from .._engine.filling import source_list
from .._engine.options import ignored_paths, name_or_none
from .._world import init

# The attribute of a model that says which `weights` it has had. It travels with the model's values, to a copy
# or to a spawned process.
_SOURCE = "_shardline_weights"
# The options that wait for an optimizer. A cast before that would lose the master weights' low bits.
_FOR_TRAINING = ("precision", "rule")


class State(enum.Enum):
    #: As the program built it: on meta, or with each rank's own values, and without `weights`.
    EMPTY = enum.auto()
    #: On the device, partitioned in stage 3, with the values that it starts from.
    FILLED = enum.auto()
    #: An engine has taken it, and its values are those of the run.
    TRAINING = enum.auto()


@dataclasses.dataclass
class _Life:
    state: State = State.EMPTY
    #: Who fills it if it is called while empty, or has filled it.
    filler: "LifeCycle | None" = None
    #: While it is filled, if it is partitioned or packed: what caches and counts its weights.
    holder: _core.Engine | None = None
    #: While it is filled: the names of its tensors that are each rank's own.
    local: Sequence[str] = ()


_lives: "weakref.WeakKeyDictionary[nn.Module, _Life]" = weakref.WeakKeyDictionary()


def _life(model: nn.Module) -> _Life:
    return _lives.setdefault(model, _Life())


def _tensors(model: nn.Module) -> Iterator[torch.Tensor]:
    return itertools.chain(model.parameters(), model.buffers())


def _is_on_meta(model: nn.Module) -> bool:
    return any(tensor.is_meta for tensor in _tensors(model))


def is_trainable(model: nn.Module) -> bool:
    return any(parameter.requires_grad for parameter in model.parameters())


def is_candidate(model: nn.Module) -> bool:
    """For `weights`, where models arrive in any order. A frozen one that has values is a companion."""
    return is_trainable(model) or _is_on_meta(model)


def is_placed(model: nn.Module) -> bool:
    return _life(model).state is not State.EMPTY


class LifeCycle:
    """Takes models from empty through filled to training, with the options of one framework's line."""

    def __init__(self, options: Mapping[str, Any]) -> None:
        self._options = options
        self.keeps_local = options.get("rank_local") not in (None, (), [])
        self._packs = name_or_none(options.get("quantize")) != "none"
        #: Whether a model takes less room once it is filled.
        self.shrinks = options.get("stage") == 3 or self._packs
        #: Whether the framework must leave models alone, since they may not fit the device whole, or have
        #: layers that it would give rank 0's values.
        self.places = self.shrinks or self.keeps_local or bool(options.get("weights") or options.get("init"))
        self.restart()

    def restart(self) -> None:
        """The next model counts as the first, which is the one that gets `weights`."""
        self.weights = self._options.get("weights")

    def receive(self, model: nn.Module, device: torch.device) -> None:
        """In place of the framework's move to the device. It covers a call that comes before all else."""
        if (life := _life(model)).state is State.EMPTY:
            life.filler = self
            model.register_forward_pre_hook(functools.partial(_place_once, device))

    def lacks_values(self, model: nn.Module) -> bool:
        return self.places and (self._weights_for([model]) is not None or _is_on_meta(model))

    def fill(self, model: nn.Module, ddp: Mapping[str, Any], companion: bool = False, **more: Any) -> None:
        """Collective. Before a model is used without an engine. A `companion` does not count as the first."""
        life = _life(model)
        with self._starting([model], companion) as weights:
            if life.state is not State.TRAINING:
                options = {name: value for name, value in self._options.items() if name not in _FOR_TRAINING}
                options["ignore"] = ignored_paths(model, options.get("ignore"), of_others=True)
                options["rank_local"] = local = _local_names(model, self._options.get("rank_local"))
                options["unquantized"] = _with_matches(model, options.get("unquantized"))
                life.holder = None
                holder = hold(model, **_with_ddp_options(options, ddp, model) | {"weights": weights} | more)
                _lives[model] = _Life(State.FILLED, self, holder if self.shrinks else None, local)
            elif weights is not None:
                for source in source_list(weights):
                    load_weights(model, source, strict=False)

    def restore(self, model: nn.Module, ddp: Mapping[str, Any]) -> None:
        """Collective. Before a checkpoint is loaded, which needs memory, and must come after `weights`.

        It must come after packing too: values that were saved in 16 bits would be rounded again.
        """
        if self.lacks_values(model) or (self._packs and not is_placed(model)):
            self.fill(model, ddp, precision=self._options.get("precision", "fp32"))

    def train(
        self,
        models: Sequence[nn.Module],
        optimizers: Sequence[Optimizer],
        ddp: Mapping[str, Any],
        **more: Any,
    ) -> ShardedEngine:
        """Collective. The models share the engine."""
        whole = models[0] if len(models) == 1 else nn.ModuleList(models)
        with self._starting(models) as weights:
            for model in models:
                _life(model).holder = None  # so that its blocks are freed as the new ones are filled
            options = _with_ddp_options(self._options, ddp, whole) | {"weights": weights} | more
            engine = ShardedEngine(whole, optimizers, **options)
        engine._companions = self._holders
        _lives.update({model: _Life(State.TRAINING) for model in models})
        return engine

    def _holders(self) -> list[_core.Engine]:
        return [life.holder for life in _lives.values() if life.filler is self and life.holder is not None]

    def mark(self, model: nn.Module) -> None:
        """The model has values that come from `weights`, or from training that started there."""
        if self.weights is not None:
            vars(model)[_SOURCE], self.weights = self._source_name(), None

    def _weights_for(self, models: Sequence[nn.Module]) -> Any:
        had = {vars(module).get(_SOURCE) for model in models for module in model.modules()}
        return None if self._source_name() in had else self.weights

    def _source_name(self) -> str:
        return "\n".join(
            os.path.abspath(each) if os.path.exists(each) else str(each) for each in source_list(self.weights)
        )

    @contextlib.contextmanager
    def _starting(self, models: Sequence[nn.Module], companion: bool = False) -> Iterator[Any]:
        """Yields the `weights` that are due. They stay due if the block fails."""
        is_new = all(_life(model).state is State.EMPTY and _SOURCE not in vars(model) for model in models)
        if is_new and not companion and self.weights is None and self._options.get("weights"):
            warnings.warn(
                f"weights= went to the first model, so this {type(models[0]).__name__} does not get them.",
                stacklevel=2,
            )
        with torch.inference_mode(False):
            yield None if companion else self._weights_for(models)
            for model in models:
                _remove_hooks(model)
                # Only what the engine ignores can be elsewhere. A move would replace a subclass's parts.
                if self.places and any(tensor.device != init().device for tensor in _tensors(model)):
                    model.to(init().device)
        if not companion:
            self.mark(models[0])


def make_whole(model: nn.Module) -> None:
    """For a filled model that turns out to train without an engine."""
    life = _life(model)
    for parameter in model.parameters():
        if life.holder is not None and parameter.requires_grad:
            parameter.data = parameter.detach().clone()
    life.holder = None
    if life.local:
        ignore_in_ddp(model, life.local)


def _local_names(model: nn.Module, rank_local: Any) -> list[str]:
    """The line's paths may be meant for another of its models."""
    paths = ignored_paths(model, rank_local, of_others=True)
    tensors = [*model.named_parameters(remove_duplicate=False), *model.named_buffers(remove_duplicate=False)]
    return [name for name, _ in tensors if _core.is_under(name, paths)]


def _with_matches(model: nn.Module, unquantized: Any) -> list[str]:
    """These paths too."""
    names = [name for name, _ in model.named_parameters(remove_duplicate=False)]
    return [path for path in ignored_paths(model, unquantized, True) if _core.names_matching(names, path)]


def _with_ddp_options(options: Mapping[str, Any], ddp: Mapping[str, Any], model: nn.Module) -> dict[str, Any]:
    """Of DDP's options, only those that keep tensors local change what is trained."""
    local = list(ignored_by_ddp(model))
    if False in (ddp.get("broadcast_buffers"), ddp.get("forward_sync_buffers")):
        local += [name for name, _ in model.named_buffers(remove_duplicate=False)]
    return {**options, "ignore": ignored_paths(model, options.get("ignore")) + local}


def _remove_hooks(model: nn.Module) -> None:
    """It finds them by looking, so that a copy or a pickle of the model behaves alike."""
    hooks = pre_hooks_of(model)
    for key in [key for key, hook in hooks.items() if getattr(hook, "func", None) is _place_once]:
        del hooks[key]


@torch.compiler.disable  # type: ignore[untyped-decorator, unused-ignore]
def _place_once(device: torch.device, model: nn.Module, args: object) -> None:
    """An empty model is called, perhaps on one rank alone. So it goes to the device whole, if it can."""
    if (life_cycle := _life(model).filler) and life_cycle.lacks_values(model):
        life_cycle.fill(model, {})
    else:
        _remove_hooks(model)
        model.to(device)
