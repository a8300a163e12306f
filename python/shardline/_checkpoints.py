"""Saving, loading and exporting."""

from os import PathLike
from typing import Any

from torch import nn

from . import _core, _extra
from ._model import ModelAdapter


class CheckpointCalls:
    """These are ShardedEngine's."""

    _core: _core.Engine

    def save(self, folder: str | PathLike[str], extra: object = None) -> None:
        """Collective. Replaces the checkpoint in `folder` atomically. Rank 0's `extra` is kept."""
        try:
            text, refusal = _extra.dumps(extra), ""
        except TypeError as error:
            text, refusal = "", str(error)
        _core.save(self._core, folder, text, refusal)

    def load(self, folder: str | PathLike[str]) -> Any:
        """Collective. Returns what was saved as `extra`."""
        return _extra.loads(_core.load(self._core, folder))

    def export(self, file: str | PathLike[str]) -> None:
        """Collective. Writes the model as one ordinary .safetensors file."""
        _core.export_weights(self._core, file)


def load_weights(model: nn.Module, source: str | PathLike[str]) -> None:
    """Copies the weights of a .safetensors file or a checkpoint folder into `model`.

    Local, and needs no engine. Nothing changes unless every name and shape fits.
    """
    _core.load_weights(ModelAdapter(model), source)
