"""ShardedEngine, which joins a model, its optimizers and the world."""

from .engine import ShardedEngine, _call, _Guarded, _report, estimate, hold

__all__ = ["ShardedEngine", "_Guarded", "_call", "_report", "estimate", "hold"]
