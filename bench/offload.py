"""Offload on one SIMULATED card behind a SIMULATED PCIe link, with the engine's real schedule and bytes.

A layer sleeps for as long as the card would compute, and a copy for as long as the link would take. Both are
slowed alike, so that this machine's own work does not count.
"""

import time
from typing import Any

import torch
from torch import Tensor, nn

import shardline
from link import simulate_link

SLOWER = 500
FLOPS, LINK_BYTES = 100e12 / SLOWER, 25e9 / SLOWER
LAYERS, WIDTH = 48, 256
SMALL = {"state_bits": 8, "gradient_bits": 16}
SETTINGS: dict[str, tuple[bool, dict[str, Any]]] = {
    "adapters": (False, {"offload": "all"}),
    "adapters on NF4": (False, {"offload": "all", "quantize": "nf4"}),
    "every weight": (True, {"offload": "all"}),
    "every weight, small state": (True, {"offload": "all", **SMALL}),
    "every weight, only state offloaded": (True, {"offload": "optimizer"}),
    "every weight, only small state offloaded": (True, {"offload": "optimizer", **SMALL}),
}


class Work(torch.autograd.Function):
    """Takes the time of a linear layer, whose backward makes a second product if the weight trains."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, tokens: int) -> Tensor:
        ctx.weight, ctx.seconds = weight, 2 * tokens * weight.numel() / FLOPS
        busy(weight, ctx.seconds)
        return x.clone()

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, Tensor | None, None]:
        trains = ctx.weight.requires_grad
        busy(ctx.weight, ctx.seconds * (1 + trains))
        return gradients[0], torch.ones_like(ctx.weight) if trains else None, None


def busy(weight: Tensor, seconds: float) -> None:
    weight[0].sum()
    time.sleep(seconds)


class Model(nn.Module):
    def __init__(self, trains: bool) -> None:
        super().__init__()
        self.adapter = nn.Parameter(torch.ones(8))
        self.layers = nn.ModuleList(nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(LAYERS))
        self.layers.requires_grad_(trains)

    def forward(self, tokens: int) -> Tensor:
        x: Tensor = self.adapter
        for layer in self.layers:
            x = Work.apply(x, layer.weight, tokens)
        return x.sum()


def measure(trains: bool, options: dict[str, Any]) -> None:
    model = Model(trains)
    optimizer = torch.optim.AdamW(each for each in model.parameters() if each.requires_grad)
    layer_bytes = int(WIDTH**2 * (0.5625 if "quantize" in options else 2))
    sizes: dict[str, Any] = {"bucket_bytes": layer_bytes, "cache_bytes": 4 * layer_bytes}
    engine = shardline.ShardedEngine(model, optimizer, 3, "bf16", **sizes, **options)

    def step(tokens: int, micro_batches: int = 1) -> Any:
        with engine.profile() as profile:
            for _ in range(micro_batches):
                engine.backward(engine(tokens))
            engine.step()
        return profile.summary()

    for _ in range(2):
        step(1)
    for tokens in (512, 1024, 2048, 3072, 4096, 6144, 8192) if options["offload"] == "all" else ():
        one, two = step(tokens), step(tokens, 2)
        # What a second micro-batch adds is forward and backward alone.
        copying, waiting = two.copy_ms - one.copy_ms, max(two.exposed_ms - one.exposed_ms, 0)
        hidden = 1 - waiting / copying
        print(f"  {tokens} tokens a micro-batch: {hidden:.0%} of its copies hidden", flush=True)
        if hidden >= 0.9:
            break
    for micro_batches in (1, 2, 3, 4, 6, 8, 12, 16) if trains else ():
        summary = step(8192, micro_batches)
        share = summary.exposed_ms / summary.step_ms
        print(f"  {8192 * micro_batches} tokens a step: {share:.0%} of it waits", flush=True)
        if micro_batches == 1:
            print(*(f"    {advice}" for advice in summary.advice), sep="\n")
        if share <= 0.1:
            break


if __name__ == "__main__":
    shardline.init(devices="cpu")
    simulate_link(0, 1 / LINK_BYTES)
    for name, setting in SETTINGS.items():
        print(name)
        measure(*setting)
