"""Engines for the models and optimizers that a program hands to Accelerate or Fabric, in any order."""

import contextlib
import warnings
import weakref
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from .._engine import ShardedEngine, _call, _Guarded
from .._models.batch import map_tensors
from .._world import joined_device
from .life_cycle import LifeCycle, is_candidate, is_trainable, make_whole

#: The attribute of an optimizer that keeps its engine alive.
_ENGINE = "_shardline_engine"


class PreparedModel(DistributedDataParallel):
    """Stands where the framework would put DDP, and runs the model under its engine's guard.

    Frameworks and programs unwrap a model if it is an instance of DDP. Nothing else of DDP is used.
    """

    engine: ShardedEngine | None

    def __init__(self, module: nn.Module, ddp_options: Mapping[str, Any], compiled: nn.Module | None = None):
        nn.Module.__init__(self)
        self.module = module
        self.training = module.training
        self._ddp_options = ddp_options
        self._sync = True
        # Through __dict__, so that none of these becomes a submodule.
        vars(self).update(_runner=module if compiled is None else compiled, engine=None, _replicated=None)

    def attach(self, engine: ShardedEngine) -> None:
        vars(self).update(engine=engine, _replicated=None)
        engine._stands_for_ddp = True

    @torch.compiler.disable(recursive=False)  # type: ignore[untyped-decorator, unused-ignore]
    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if self.engine is None:
            return _call(self._without_engine(), *_moved((args, kwargs)))
        with _Guarded(self.engine._core):
            args, kwargs = self.engine.place((args, kwargs))
            return _call(self._runner, args, kwargs)

    @torch.compiler.disable  # type: ignore[untyped-decorator, unused-ignore]
    def _without_engine(self) -> Any:
        """DDP averages the gradients even of a model whose optimizer the framework never sees."""
        if not torch.is_grad_enabled() or not is_trainable(self):
            return self._runner
        if self._replicated is None:
            warnings.warn(
                f"{type(self.module).__name__} is not sharded, and trains under DDP, because none of its "
                "parameters is in an optimizer that was prepared or set up. Add its optimizer, or freeze it.",
                stacklevel=2,
            )
            make_whole(self.module)
            vars(self)["_replicated"] = DistributedDataParallel(self._runner, **self._ddp_options)
        self._replicated.require_backward_grad_sync = self._sync
        return self._replicated

    @property  # type: ignore[override, unused-ignore]
    def require_backward_grad_sync(self) -> bool:
        return self._sync

    @require_backward_grad_sync.setter
    def require_backward_grad_sync(self, required: bool) -> None:
        self._sync = required
        if self.engine is not None:
            self.engine.require_backward_grad_sync = required

    @contextlib.contextmanager
    def syncing(self, required: bool) -> Iterator[None]:
        before, self.require_backward_grad_sync = self._sync, required
        try:
            yield
        finally:
            self.require_backward_grad_sync = before

    def no_sync(self) -> Any:
        return self.syncing(False)

    def join_hook(self, **kwargs: Any) -> Any:
        raise ValueError("shardline cannot join uneven inputs. Give every rank the same number of batches.")

    def register_comm_hook(self, state: object, hook: object) -> None:
        raise ValueError("shardline reduces the gradients itself. Remove DDP's communication hook.")

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            if name == "module" or name.startswith("_"):
                raise
            return getattr(self.module, name)

    def __getstate__(self) -> dict[str, Any]:
        """A copy, such as a moving average, has no engine."""
        return {**vars(self), "_runner": self.module, "engine": None, "_replicated": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        nn.Module.__setstate__(self, state)


@torch.compiler.disable  # type: ignore[untyped-decorator, unused-ignore]
def _moved(inputs: Any) -> Any:
    """DDP moves a model's inputs to its GPU."""
    device = joined_device()
    return (
        inputs
        if device is None or device.type == "cpu"
        else map_tensors(inputs, lambda tensor, _: tensor.to(device))
    )


def engine_of(optimizer: Optimizer) -> ShardedEngine | None:
    engine: ShardedEngine | None = vars(optimizer).get(_ENGINE)
    return engine


def release(optimizer: Optimizer) -> None:
    """The engine and its optimizer hold each other, so otherwise only the collector would free them."""
    vars(optimizer).pop(_ENGINE, None)


def _parameters(optimizer: Optimizer) -> set[Tensor]:
    return {parameter for group in optimizer.param_groups for parameter in group["params"]}


class Prepared:
    """Models and optimizers with parameters in common share an engine, which lives as long as they do."""

    def __init__(self, life_cycle: LifeCycle) -> None:
        self._life_cycle = life_cycle
        # Dicts keep the order, which must be the same on all ranks.
        self._models: weakref.WeakKeyDictionary[PreparedModel, None] = weakref.WeakKeyDictionary()
        self._optimizers: weakref.WeakKeyDictionary[Optimizer, None] = weakref.WeakKeyDictionary()
        self._newest: weakref.ref[ShardedEngine] | None = None
        self._companions: weakref.WeakSet[nn.Module] = weakref.WeakSet()

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy has no engines."""
        return Prepared, (self._life_cycle,)

    def accompany(self, model: nn.Module) -> None:
        """For a model that is only evaluated, such as a teacher, whose weights may still reach the loss."""
        self._companions.add(model)
        for engine in filter(None, map(engine_of, self._optimizers)):
            self._excuse_companions(engine)

    def _excuse_companions(self, engine: ShardedEngine) -> None:
        others = {parameter for model in self._companions for parameter in model.parameters()}
        for parameter in others - set(engine.parameters()):
            if parameter.requires_grad:
                engine.ignore(parameter)

    @property
    def engine(self) -> ShardedEngine | None:
        return None if self._newest is None else self._newest()

    def add(self, models: Sequence[PreparedModel], optimizers: Sequence[Optimizer]) -> None:
        """Collective."""
        taken = set().union(*map(_parameters, optimizers))
        for earlier in list(self._optimizers):
            if earlier not in optimizers and not taken.isdisjoint(_parameters(earlier)):
                del self._optimizers[earlier]
        self._models.update(dict.fromkeys(models))
        self._optimizers.update(dict.fromkeys(optimizers))
        arrived: list[PreparedModel | Optimizer] = [*models, *optimizers]
        for new in arrived:
            members, stepping = self._connected_to(new)
            if members and stepping:
                self._wrap(members, stepping)
            elif isinstance(new, PreparedModel):
                self._life_cycle.fill(new.module, new._ddp_options, companion=not is_candidate(new))

    def _connected_to(self, start: PreparedModel | Optimizer) -> tuple[list[PreparedModel], list[Optimizer]]:
        held: dict[PreparedModel | Optimizer, set[Tensor]] = {
            **{model: set(model.parameters()) for model in self._models},
            **{optimizer: _parameters(optimizer) for optimizer in self._optimizers},
        }
        trained = set().union(*(held[optimizer] for optimizer in self._optimizers))
        reached = held[start] & trained
        while True:
            members = [member for member, parameters in held.items() if not reached.isdisjoint(parameters)]
            before, reached = reached, reached.union(*(held[member] for member in members)) & trained
            if len(reached) == len(before):
                return (
                    [member for member in members if isinstance(member, PreparedModel)],
                    [member for member in members if isinstance(member, Optimizer)],
                )

    def _wrap(self, models: list[PreparedModel], optimizers: list[Optimizer]) -> None:
        modules = list(dict.fromkeys(model.module for model in models))
        engine = engine_of(optimizers[0])
        if (
            engine is None
            or engine.optimizers != optimizers
            or modules not in ([engine.module], list(engine.module.children()))
        ):
            engine = self._life_cycle.train(modules, optimizers, models[0]._ddp_options)
            self._excuse_companions(engine)
        for model in models:
            model.attach(engine)
        for optimizer in optimizers:
            setattr(optimizer, _ENGINE, engine)
        self._newest = weakref.ref(engine)
