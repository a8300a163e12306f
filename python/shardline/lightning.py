"""`Trainer(strategy=ShardlineStrategy(stage=2))` for `lightning.pytorch`. Needs the `lightning` extra."""

from ._integrations.frameworks import importing, watched
from ._integrations.lightning.registry import register
from ._integrations.lightning.strategy import Sharding, require_internals

with importing("lightning"):
    from lightning.pytorch.strategies import DDPStrategy

__all__ = ["ShardlineStrategy"]

require_internals("lightning", "lightning.pytorch")


class ShardlineStrategy(Sharding, DDPStrategy):
    """Lightning's DDPStrategy, with a ShardedEngine in DDP's place. It takes the engine's options too.

    With `gather_optimizer_state`, a checkpoint is the one file that it would be under DDP.
    """

    barrier = watched(DDPStrategy.barrier)
    broadcast = watched(DDPStrategy.broadcast)
    reduce = watched(DDPStrategy.reduce)
    all_gather = watched(DDPStrategy.all_gather)  # type: ignore[arg-type]


register()
