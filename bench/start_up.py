"""Wrapping a model on meta with `weights=`, against one process that reads the same file.

Run it under torchrun. The file is in the page cache, so this is the case in which reading is cheapest.
"""

import ctypes
import functools
import gc
import os
import tempfile
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from torch import nn

import shardline
from loops import Rival, race

LAYERS, WIDTH = 64, 2048


def build() -> nn.Module:
    with torch.device("meta"):
        return nn.Sequential(
            *(nn.Linear(WIDTH, WIDTH, bias=False, dtype=torch.bfloat16) for _ in range(LAYERS))
        )


def main() -> None:
    world = shardline.init(devices="cpu")
    file = Path(tempfile.gettempdir(), f"shardline-bench-{os.getppid()}.safetensors")
    world.run_once(
        lambda: save_file(
            {k: torch.randn_like(v, device="cpu") for k, v in build().state_dict().items()}, file
        )
    )
    kept: list[Any] = []

    def forget() -> None:
        """As in a new process, every page that a rival uses is new."""
        kept.clear()
        gc.collect()
        ctypes.CDLL(None).malloc_trim(0)

    def read() -> None:
        if world.rank == 0:  # load_file() only maps the file
            kept.append({name: tensor.clone() for name, tensor in load_file(file).items()})

    def wrap(stage: int, trains: bool) -> None:
        model = build()
        optimizer = torch.optim.AdamW(model.parameters()) if trains else None
        kept.append(shardline.ShardedEngine(model, optimizer, stage, "bf16", weights=file))

    rivals: dict[str, Rival] = {
        f"stage {stage}, {'with AdamW' if trains else 'frozen'}": (
            forget,
            functools.partial(wrap, stage, trains),
        )
        for trains in (False, True)
        for stage in (2, 3)
    }
    race("loading", rivals | {"one process": (forget, read)}, 7)
    world.run_once(file.unlink)


if __name__ == "__main__":
    main()
