"""`Fabric(strategy=ShardlineStrategy(stage=2))`. Needs the `lightning` extra."""

import inspect
from typing import Any

from torch import nn
from torch.optim import Optimizer

from ._base.versions import self_test, uses
from ._engine import ShardedEngine
from ._integrations.frameworks import importing, watched
from ._integrations.life_cycle import is_candidate
from ._integrations.lightning.ranks import Ranks
from ._integrations.lightning.registry import register
from ._integrations.prepared import Prepared, PreparedModel

with importing("lightning"):
    from lightning.fabric.strategies import DDPStrategy

__all__ = ["ShardlineStrategy"]

self_test(
    "lightning",
    uses(DDPStrategy.__module__, "_setup_distributed", "_set_world_ranks", "_ddp_kwargs")
    | {
        "Fabric sets up a scheduler too, as it does from 2.6 on": lambda: (
            "scheduler" in inspect.signature(DDPStrategy.setup_module_and_optimizers).parameters
        )
    },
)


class ShardlineStrategy(Ranks, DDPStrategy):
    """Fabric's DDPStrategy, with a ShardedEngine in DDP's place. It takes the engine's options too."""

    def __init__(self, stage: int = 2, **options: Any) -> None:
        self._take_options(options := {"stage": stage, **options}, {"precision": "precision to Fabric"})
        super().__init__(**options)
        self._prepared: Prepared | None = None

    @property
    def engine(self) -> ShardedEngine | None:
        """The engine of the model and optimizer that were set up last."""
        return None if self._prepared is None else self._prepared.engine

    def _setup_distributed(self) -> None:
        self._set_world_ranks()
        self._join(super()._setup_distributed)
        self._prepared = self._prepared or Prepared(self._life_cycle)

    def module_to_device(self, module: nn.Module) -> None:
        if self._life_cycle.shrinks or (self._life_cycle.places and is_candidate(module)):
            self._life_cycle.receive(module, self.root_device)
        else:
            super().module_to_device(module)

    def _add(self, models: list[PreparedModel], optimizers: list[Optimizer]) -> None:
        assert self._prepared is not None, "Fabric has made sure of launch()"
        self._prepared.add(models, optimizers)

    def setup_module_and_optimizers(
        self, module: nn.Module, optimizers: list[Optimizer], scheduler: Any = None
    ) -> tuple[nn.Module, list[Optimizer], Any]:
        self._add([model := PreparedModel(module, self._ddp_kwargs)], optimizers)
        return model, optimizers, scheduler

    def setup_module(self, module: nn.Module) -> PreparedModel:
        self._add([model := PreparedModel(module, self._ddp_kwargs)], [])
        return model

    def setup_optimizer(self, optimizer: Optimizer) -> Optimizer:
        self._add([], [optimizer])
        return optimizer

    barrier = watched(DDPStrategy.barrier)
    broadcast = watched(DDPStrategy.broadcast)
    all_reduce = watched(DDPStrategy.all_reduce)
    all_gather = watched(DDPStrategy.all_gather)  # type: ignore[arg-type]


register()
