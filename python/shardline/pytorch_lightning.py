"""`Trainer(strategy=ShardlineStrategy(stage=2))`. Needs the `pytorch-lightning` extra."""

from ._integrations.frameworks import importing, watched
from ._integrations.lightning.registry import register
from ._integrations.lightning.strategy import Sharding, require_internals

with importing("pytorch-lightning"):
    from pytorch_lightning.strategies import DDPStrategy

__all__ = ["ShardlineStrategy"]

require_internals("pytorch-lightning", "pytorch_lightning")


class ShardlineStrategy(Sharding, DDPStrategy):  # type: ignore[misc]
    """Lightning's DDPStrategy, with a ShardedEngine in DDP's place. It takes the engine's options too.

    With `gather_optimizer_state`, a checkpoint is the one file that it would be under DDP.
    """

    barrier = watched(DDPStrategy.barrier)
    broadcast = watched(DDPStrategy.broadcast)
    reduce = watched(DDPStrategy.reduce)
    all_gather = watched(DDPStrategy.all_gather)


register()
