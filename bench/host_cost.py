"""The host's cost of a step against plain PyTorch, on a Llama whose tensors are tiny.

Run it under torchrun.
"""

from typing import Any

import torch
from torch import nn

import shardline
from llama import Llama
from loops import Rival, race
from rivals import adamw


def stepper(options: dict[str, Any] | None) -> Rival:
    model, batch = Llama(32, 16, 64), torch.randint(64, (1, 5))
    optimizer = adamw(model)
    engine = (
        None if options is None else shardline.ShardedEngine(model, optimizer, max_grad_norm=1, **options)
    )

    def step() -> None:
        if engine is None:
            model(batch).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
        else:
            engine.backward(engine(batch))
            engine.step()

    return lambda: None, step


if __name__ == "__main__":
    shardline.init(devices="cpu")
    rivals = {"stage 2": {}, "stage 3 through the cache": {"stage": 3, "cache_bytes": "1MB"}, "plain": None}
    race("a step", {name: stepper(options) for name, options in rivals.items()}, 100)
