"""Raises a PlacementError, since the model keeps a layer in a plain dict. --fix mends that."""

import argparse

import torch
from torch import nn

import shardline

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--fix", action="store_true")
args = parser.parse_args()


class Recommender(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        tables = {"user": nn.Embedding(100, 8)}
        self.lookup = nn.ModuleDict(tables) if args.fix else tables
        self.head = nn.Linear(8, 1)

    def forward(self, users: torch.Tensor) -> torch.Tensor:
        score: torch.Tensor = self.head(self.lookup["user"](users))
        return score


model = Recommender()
engine = shardline.ShardedEngine(model, torch.optim.AdamW(model.parameters()))
engine.backward(engine(torch.arange(4)).square().mean())
engine.step()
print("trained")
