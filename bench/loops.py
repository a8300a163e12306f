"""What a plain PyTorch loop costs on the engine: stock clipping, and Muon beside DDP's.

Run it under torchrun. The rivals take turns, step by step, in the same processes.
"""

import statistics
import time
from collections.abc import Callable

import torch
import torch.distributed as dist
from torch import nn

import shardline
from peers import CONTEXT, VOCABULARY, Gpt, adamw

#: What comes before the timed part, and the timed part.
Rival = tuple[Callable[[], object], Callable[[], object]]


def race(title: str, rivals: dict[str, Rival], turns: int) -> None:
    """Prints the median over the turns of the first rival's time against the second's."""
    times: dict[str, list[float]] = {name: [] for name in rivals}
    for turn in range(2 + turns):
        for name in sorted(rivals, reverse=turn % 2 == 0):
            prepare, work = rivals[name]
            prepare()
            dist.barrier()
            start = time.perf_counter()
            work()
            slowest = torch.tensor(1e3 * (time.perf_counter() - start))
            dist.all_reduce(slowest, dist.ReduceOp.MAX)
            times[name] += [slowest.item()] if turn >= 2 else []
    ratio = statistics.median(ours / theirs for ours, theirs in zip(*times.values(), strict=True))
    figures = ", ".join(f"{name} {statistics.median(ms):.0f} ms" for name, ms in times.items())
    if dist.get_rank() == 0:
        print(f"{title}: {figures}; ratio {ratio:.3f}")


def clipped_step(stock: bool) -> Rival:
    model, batch = Gpt(), torch.randint(VOCABULARY, (1, CONTEXT + 1))
    optimizer = adamw(model)
    engine = shardline.ShardedEngine(model, optimizer, max_grad_norm=None if stock else 1.0)

    def step() -> None:
        engine(batch).backward()
        if stock:
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()

    return lambda: None, step


def muon_step(sharded: bool) -> Rival:
    model = nn.Sequential(*(nn.Linear(256, 256, bias=False) for _ in range(8)))
    optimizer = torch.optim.Muon(model.parameters())
    wrapped = (
        shardline.ShardedEngine(model, optimizer) if sharded else nn.parallel.DistributedDataParallel(model)
    )

    def backward() -> None:
        optimizer.zero_grad()
        wrapped(torch.randn(8, 256)).square().mean().backward()

    return backward, optimizer.step


def main() -> None:
    shardline.init(devices="cpu")
    race("a step", {"clip_grad_norm_": clipped_step(True), "max_grad_norm": clipped_step(False)}, 25)
    race("Muon's step()", {"shardline": muon_step(True), "DDP": muon_step(False)}, 9)


if __name__ == "__main__":
    main()
