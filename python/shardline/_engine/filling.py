"""Readies a model's sources of values, before the core wraps it."""

import json
import os
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from torch import nn
from torch.optim import Optimizer

from .. import _core, _world
from .._models import quantised
from .._models.adapter import walk
from .._models.initial import initializer_for
from .._models.sources import WrappedModel
from .._models.ties import change_ties, follow_ties, ties_to_change

# Rank 0 may have to download a large model while the others wait.
_SECONDS_TO_OPEN = 24 * 3600


def source_list(weights: Any) -> list[str | Path]:
    """Only text may be a hub id."""
    sources = [] if weights is None else list(weights) if isinstance(weights, (list, tuple)) else [weights]
    for source in sources if sources or weights is None else [weights]:
        if not isinstance(source, (str, os.PathLike)) or source == "":
            raise ValueError(
                "weights must be the path of a file or a folder, a hub id, or a list of those, not "
                f"{type(source).__name__} {source!r:.40}"
            )
    return [source if isinstance(source, str) else Path(source) for source in sources]


def prepare(
    model: nn.Module, optimizers: Sequence[Optimizer], options: _core.Options, weights: Any, init: object
) -> WrappedModel:
    """Collective. Completes `options`, and ties the model as its files say."""
    sources, world = source_list(weights), _world.init()
    options.weights, *options.more_weights = sources or [""]
    for prefix, module in walk(model):
        quantised.before_wrapping(prefix, module, world.device)
    adapter = WrappedModel(model, sources)
    timeout = options.timeout if options.timeout > 0 else _core.Options().timeout  # the core refuses it later
    if world._core.broadcast("ShardedEngine()", timeout, "opens" if sources else ""):
        changes = ties_to_change(model, adapter.open_all()) if world.rank == 0 else {}
        changes = json.loads(world._core.broadcast("ShardedEngine()", _SECONDS_TO_OPEN, json.dumps(changes)))
        change_ties(model, changes)
        if untied := [name for name, is_tied in changes.items() if not is_tied]:
            warnings.warn(
                f"weights has values of its own for {untied[0]}, so that is no longer tied, as after "
                "from_pretrained.",
                stacklevel=3,
            )
    follow_ties(model, optimizers)
    options.init = initializer_for(model, init, by_default=options.shards_weights and not sources)
    return adapter
