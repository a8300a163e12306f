"""Makes `strategy="shardline"` known to those of Lightning's packages that have been imported."""

import functools
import importlib
import sys
from typing import Any

# For each of our modules, where the framework keeps its registry.
_REGISTRIES = {
    "lightning": ("lightning.pytorch.strategies", "StrategyRegistry"),
    "pytorch_lightning": ("pytorch_lightning.strategies", "StrategyRegistry"),
    "fabric": ("lightning.fabric.strategies", "STRATEGY_REGISTRY"),
}


def _strategy(module: str) -> Any:
    return importlib.import_module(f"shardline.{module}").ShardlineStrategy()


def register() -> None:
    for module, (theirs, name) in _REGISTRIES.items():
        if (registry := getattr(sys.modules.get(theirs), name, None)) is not None:
            registry.register(
                "shardline", functools.partial(_strategy, module), "ZeRO stage 2", override=True
            )
