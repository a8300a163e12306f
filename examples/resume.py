"""Trains a small network, and saves when it ends or is preempted. Resumes on any number of ranks."""

import argparse
from pathlib import Path

import torch
from torch import nn

import shardline

BATCH = 24  # rows in a step, over all ranks

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--checkpoint", type=Path, default=Path("checkpoint"))
parser.add_argument("--steps", type=int, default=100)
args = parser.parse_args()

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(16, 64), nn.GELU(), nn.Linear(64, 1))
optimizer = torch.optim.AdamW(model.parameters(), 1e-2)
scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.99)
engine = shardline.ShardedEngine(model, optimizer, stage=3)
world = engine.world

step = 0
if world.any((args.checkpoint / "manifest.json").exists()):
    extra = engine.load(args.checkpoint)
    step = extra["step"]
    scheduler.load_state_dict(extra["scheduler"])
    if world.rank == 0:
        print(f"resumed at step {step} on {world.size} ranks")

while step < args.steps:
    # A step's rows depend on the step alone, so the number of ranks does not change the result.
    rows = torch.randn(BATCH, 16, generator=torch.Generator().manual_seed(step))
    mine = engine.place(rows[world.rank :: world.size])
    loss = nn.functional.mse_loss(engine(mine), mine.sum(1, keepdim=True))
    engine.backward(loss, weight=len(mine))
    engine.step()
    scheduler.step()
    step += 1

    extra = {"step": step, "scheduler": scheduler.state_dict()}
    if engine.save_if_preempted(args.checkpoint, extra):
        break
    if step % 1000 == 0 or step == args.steps:
        engine.save(args.checkpoint, extra)

if world.rank == 0:
    print(f"stopped at step {step} with output {model(torch.ones(16)).item():.4f}")
