"""Small state on one CPU rank: its bytes, its update beside other 8-bit ones, and what accumulation loses."""

import importlib
import statistics
import time
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn

import shardline
from llama import Llama

SMALL: dict[str, Any] = {"state_bits": 8, "gradient_bits": 16}


def bytes_held() -> float:
    model = Llama(4, 1024, 8192)
    engine = shardline.ShardedEngine(model, torch.optim.AdamW(model.parameters()), 3, "bf16", **SMALL)
    engine.backward(torch.stack([each.sum() for each in model.parameters()]).sum())
    engine.step()
    held = engine.memory()
    return (held.total - held.scratch) / sum(each.numel() for each in model.parameters())


def stepper(make: Callable[[Iterable[Tensor]], Any], options: dict[str, Any] | None) -> Callable[[], float]:
    """Times the step of 16 matrices of a million elements in bf16. With `options` it is the engine's."""
    model = nn.ParameterList(torch.randn(16, 1024, 1024).bfloat16().unbind())
    for each in model:
        each.data = each.data.clone()
    optimizer = make(model.parameters())
    engine = None if options is None else shardline.ShardedEngine(model, optimizer, 2, "bf16", **options)

    def seconds() -> float:
        optimizer.zero_grad()
        torch.autograd.backward(list(model), list(torch.randn(16, 1024, 1024).bfloat16()))
        start = time.perf_counter()
        (engine or optimizer).step()
        return time.perf_counter() - start

    return seconds


def race_updates() -> None:
    rivals = {
        "shardline, small": stepper(torch.optim.AdamW, SMALL),
        "shardline, 32 bits": stepper(torch.optim.AdamW, {}),
        "torchao, compiled": stepper(importlib.import_module("torchao.optim").AdamW8bit, None),
        "bitsandbytes": stepper(importlib.import_module("bitsandbytes.optim").AdamW8bit, None),
    }
    turns = [[step() for step in rivals.values()] for _ in range(17)][2:]
    for index, name in enumerate(rivals):
        ratio = statistics.median(turn[index] / turn[0] for turn in turns)
        print(
            f"{name:20} {1e3 * statistics.median(turn[index] for turn in turns):7.1f} ms a step, "
            f"{ratio:5.2f} of the first"
        )


def accumulation_loss(passes: int, noise: float) -> None:
    """Each pass's gradient is one direction, plus noise of its own."""
    model = nn.ParameterList([torch.zeros(1 << 16)])
    engine = shardline.ShardedEngine(
        model, torch.optim.SGD(model.parameters(), 1), 2, "bf16", gradient_bits=16
    )
    terms = (torch.randn(1 << 16) + noise * torch.randn(passes, 1 << 16)).bfloat16()
    nearest, exact = torch.zeros_like(terms[0]), terms.double().sum(0)
    for term in terms:
        engine.backward((model[0] * term).sum())
        nearest += term
    engine.step()
    for name, total in (("shardline", -engine.master_weights()["0"]), ("to nearest", nearest)):
        error, length = (total - exact).norm() / exact.norm(), total.double() @ exact / (exact @ exact) - 1
        print(
            f"{passes:4} passes, noise {noise:2}, {name:10}: off by {error:6.2%}, and too long by "
            f"{length:+7.2%}"
        )


def main() -> None:
    torch.set_num_threads(1)
    torch.manual_seed(0)
    shardline.init(devices="cpu")
    print(f"{bytes_held():.3f} bytes for each parameter")
    race_updates()
    for passes in (64, 1024):
        for noise in (10, 0):
            accumulation_loss(passes, noise)


if __name__ == "__main__":
    main()
