"""Trains a small network with Muon for its hidden matrices, and AdamW for the rest.

torchrun --nproc-per-node 2 examples/muon.py
"""

import argparse

import torch
from torch import nn

import shardline


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=200)
    steps = parser.parse_args().steps

    torch.manual_seed(0)
    teacher = nn.Sequential(nn.Linear(16, 64), nn.Tanh(), nn.Linear(64, 4)).requires_grad_(False)
    hidden = [nn.Sequential(nn.Linear(64, 64), nn.GELU()) for _ in range(4)]
    model = nn.Sequential(nn.Linear(16, 64), *hidden, nn.Linear(64, 4))

    matrices = [p for layer in hidden for p in layer.parameters() if p.dim() == 2]
    others = [p for p in model.parameters() if all(p is not matrix for matrix in matrices)]
    optimizers = [torch.optim.Muon(matrices, 0.02), torch.optim.AdamW(others, 3e-3)]
    engine = shardline.ShardedEngine(model, optimizers, max_grad_norm=1.0)
    schedulers = [torch.optim.lr_scheduler.CosineAnnealingLR(each, steps) for each in optimizers]
    if engine.world.rank == 0:
        print("rules:", engine.rules)

    torch.manual_seed(1 + engine.world.rank)
    for step in range(steps):
        inputs = torch.randn(64, 16)
        loss = nn.functional.mse_loss(engine(inputs), engine.place(teacher(inputs)))
        engine.backward(loss)
        engine.step()
        for scheduler in schedulers:
            scheduler.step()
        if engine.world.rank == 0 and (step % 20 == 0 or step == steps - 1):
            print(f"step {step} loss {loss.item():.5f}")


if __name__ == "__main__":
    main()
