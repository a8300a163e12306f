"""Close races, which fresh processes would drown in noise, and overlap under compiled code.

Run it under torchrun. The rivals take turns, step by step, in the same processes.
"""

import functools
import statistics
import time
from collections.abc import Callable

import torch
import torch.distributed as dist
from torch import nn

import shardline
from link import simulate_link
from peers import CONTEXT, VOCABULARY, Gpt
from rivals import adamw, wrap

#: What comes before the timed part, and the timed part.
Rival = tuple[Callable[[], object], Callable[[], object]]


def race(title: str, rivals: dict[str, Rival], turns: int) -> None:
    """Prints the median over the turns of each rival's time against the last one's."""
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
    *others, last = times
    for name in others if dist.get_rank() == 0 else ():
        ratio = statistics.median(
            ours / theirs for ours, theirs in zip(times[name], times[last], strict=True)
        )
        print(f"{title}, {name} against {last}: {ratio:.3f} of {statistics.median(times[last]):.0f} ms")


def steps_of(names: list[str], tokens: int) -> dict[str, Rival]:
    batch = torch.randint(VOCABULARY, (tokens // CONTEXT, CONTEXT + 1))
    steps = {name: wrap(name, Gpt(), torch.float32, torch.device("cpu")) for name in names}
    return {name: (lambda: None, functools.partial(step, batch)) for name, step in steps.items()}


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


def hidden_on_a_simulated_link(compiled: bool) -> None:
    """By default, on a link where a step's communication takes as long as its backward."""
    batch, weights, seconds_per_byte = torch.randn(192, 256), [], 0.0
    for on_link in (False, True):
        torch.manual_seed(0)
        model = nn.Sequential(*(nn.Sequential(nn.Linear(256, 256), nn.Tanh()) for _ in range(48)))
        for layer in model if compiled else ():
            layer.compile()  # a graph of the whole model would hand over all gradients at its end
        simulate_link(seconds_per_byte)
        engine = shardline.ShardedEngine(model, adamw(model), bucket_bytes="512KiB")
        backwards, shares = [], []
        for _ in range(9):
            with engine.profile() as profile:
                for _ in range(8):
                    loss = engine(batch).square().mean()
                    start = time.perf_counter()
                    engine.backward(loss)
                    backwards.append(time.perf_counter() - start)
                    engine.step()
            shares.append(profile.summary().overlap)
        weights.append(engine.master_weights())
        if not on_link:
            dist.broadcast(backward := torch.tensor(statistics.median(backwards)), 0)
            seconds_per_byte = backward.item() / 2 / sum(parameter.nbytes for parameter in model.parameters())
    simulate_link()
    torch.testing.assert_close(weights[0], weights[1], atol=0, rtol=0)
    if dist.get_rank() == 0:
        print(f"hidden, {'compiled' if compiled else 'eager'}: {statistics.median(shares):.0%}")


def main() -> None:
    shardline.init(devices="cpu")
    for tokens, turns in ((64, 25), (512, 9)):
        race(f"{tokens} tokens", steps_of(["shardline-1", "shardline-2", "alone"], tokens), turns)
        race(f"{tokens} tokens", steps_of(["shardline-2-gloo", "ddp"], tokens), turns)
    race("a step", {"clip_grad_norm_": clipped_step(True), "max_grad_norm": clipped_step(False)}, 25)
    race("Muon's step()", {"shardline": muon_step(True), "DDP": muon_step(False)}, 9)
    for compiled in (False, True):
        hidden_on_a_simulated_link(compiled)


if __name__ == "__main__":
    main()
