"""What a step asks of the driver, for a model of 300 tensors and one of 3,000, on two stand-in cards.

The counts are for one rank, and are what two more steps add to a run.
"""

import itertools
import os
import re
import subprocess
import sys

import torch
from torch import nn

import shardline

KINDS = ("kernels", "copies", "collectives", "calls on events", "allocations", "waits of the host")
ENGINES = ("none", "2", "3")
TENSORS = (300, 3000)
BUCKETS = 8


def train(stage: str, tensors: int, steps: int) -> None:
    device = shardline.init().device
    model = nn.Sequential(*(nn.Linear(32, 32) for _ in range(tensors // 2))).to(device)
    batch = torch.randn(4, 32).to(device)
    if stage != "none":
        bucket_bytes = sum(each.nbytes for each in model.parameters()) // BUCKETS
        optimizer = torch.optim.AdamW(model.parameters())
        engine = shardline.ShardedEngine(
            model, optimizer, int(stage), max_grad_norm=1, bucket_bytes=bucket_bytes
        )
    for _ in range(steps):
        model(batch).sum().backward()
        model.zero_grad() if stage == "none" else engine.step()


def counts(stage: str, tensors: int, steps: int) -> list[int]:
    cards = [f"{os.environ['SHARDLINE_BUILD']}/with-cards", "--report"]
    torchrun = ["torchrun", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
    command = [*cards, *torchrun, __file__, stage, str(tensors), str(steps)]
    report = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    return [int(re.findall(rf"(\d+) {kind}", report)[-1]) for kind in KINDS]


def main() -> None:
    print("stage", "tensors", *KINDS, sep=" | ")
    for stage, tensors in itertools.product(ENGINES, TENSORS):
        short, long = (counts(stage, tensors, steps) for steps in (4, 6))
        print(
            stage, tensors, *((b - a) // 4 for a, b in zip(short, long, strict=True)), sep=" | ", flush=True
        )


if __name__ == "__main__":
    train(sys.argv[1], *map(int, sys.argv[2:])) if sys.argv[1:] else main()
