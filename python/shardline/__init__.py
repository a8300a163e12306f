"""ZeRO-style sharded training for any PyTorch model."""

import importlib as _importlib
import sys as _sys

import torch as _torch

from ._base.compatibility import explain_mismatch as _explain_mismatch
from ._build import VERSION as __version__

# The compiled part would otherwise fail on an undefined symbol, or crash.
if _problem := _explain_mismatch(_torch.__version__, _torch.version.cuda):
    raise ImportError(_problem)

from ._checkpoints import IncompatibleKeys, PendingSave, load_weights
from ._core import CheckpointError, Error, Memory, PlacementError, RankError, StepResult, Summary
from ._engine import ShardedEngine, estimate
from ._engine.profile import Profile
from ._integrations.lightning.registry import register as _register_strategies
from ._models.linear import Linear, switch_linear
from ._moved import MovedModules as _MovedModules
from ._planning import Plan, plan
from ._world import World, ignore_preemption, init

__all__ = [
    "CheckpointError",
    "Error",
    "IncompatibleKeys",
    "Linear",
    "Memory",
    "PendingSave",
    "PlacementError",
    "Plan",
    "Profile",
    "RankError",
    "ShardedEngine",
    "StepResult",
    "Summary",
    "World",
    "__version__",
    "estimate",
    "ignore_preemption",
    "init",
    "load_weights",
    "plan",
    "switch_linear",
]

for _name in __all__:
    if isinstance(_public := globals()[_name], type):
        _public.__module__ = __name__

_sys.meta_path.append(_MovedModules())
_register_strategies()


def __getattr__(name: str) -> object:
    """The integrations import their frameworks, so each is loaded when it is first named."""
    if name in ("accelerate", "fabric", "lightning", "pytorch_lightning", "transformers"):
        return _importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
