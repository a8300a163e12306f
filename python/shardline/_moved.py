"""Finds modules by the names that they had in version 0.1, under which pickles hold our classes."""

import importlib
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType

_MOVED = {
    "_extra": "_base.values",
    "_linear": "_models.linear",
    "_state": "_optimizers.state",
    "_frameworks": "_integrations.life_cycle",
    "_prepared": "_integrations.prepared",
    "_registry": "_integrations.lightning.registry",
    "_lightning_files": "_integrations.lightning.files",
}


class MovedModules:
    """An entry of `sys.meta_path`."""

    def find_spec(self, name: str, path: object, target: object = None) -> ModuleSpec | None:
        package, _, module = name.partition(".")
        return ModuleSpec(name, self) if package == __package__ and module in _MOVED else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        now = _MOVED[module.__name__.partition(".")[2]]
        sys.modules[module.__name__] = importlib.import_module(f".{now}", __package__)
