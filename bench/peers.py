"""Step time and peak memory of shardline and its peers on one GPT, on CPU ranks over loopback.

Every engine runs in fresh processes under torchrun, and they take turns within the run.
"""

import argparse
import importlib
import json
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn import functional

import shardline
from chart import draw

Step = Callable[[Tensor], None]
CONTEXT, VOCABULARY, WIDTH, LAYERS = 64, 2048, 640, 10


class Gpt(nn.Module):
    """52 M parameters."""

    def __init__(self) -> None:
        super().__init__()
        self.embed = nn.Embedding(VOCABULARY, WIDTH)
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(WIDTH, 10, 4 * WIDTH, 0.0, "gelu", batch_first=True, norm_first=True)
            for _ in range(LAYERS)
        )
        self.head = nn.Linear(WIDTH, VOCABULARY)

    def forward(self, window: Tensor) -> Tensor:
        hidden = self.embed(window[:, :-1])
        future = torch.ones(CONTEXT, CONTEXT, dtype=torch.bool).triu(1)
        for layer in self.layers:
            hidden = layer(hidden, future, is_causal=True)
        return functional.cross_entropy(self.head(hidden).float().mT, window[:, 1:])


def adamw(model: nn.Module) -> torch.optim.AdamW:
    return torch.optim.AdamW(model.parameters(), 1e-4, fused=True)


def plain_loop(forward: Callable[[Tensor], Tensor], model: nn.Module) -> Step:
    optimizer = adamw(model)

    def step(batch: Tensor) -> None:
        forward(batch).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()

    return step


def ddp(model: Gpt, dtype: torch.dtype, stage: int) -> Step:
    wrapped = nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
    return plain_loop(torch.autocast("cpu", torch.bfloat16, dtype != torch.float32)(wrapped), model)


def fsdp2(model: Gpt, dtype: torch.dtype, stage: int) -> Step:
    fsdp = importlib.import_module("torch.distributed.fsdp")
    mesh = dist.init_device_mesh("cpu", (dist.get_world_size(),))
    for part in (*model.layers, model):
        fsdp.fully_shard(
            part,
            mesh=mesh,
            reshard_after_forward=stage == 3 and part is not model,
            mp_policy=fsdp.MixedPrecisionPolicy(dtype),
        )
    return plain_loop(model, model)


def deepspeed(model: Gpt, dtype: torch.dtype, stage: int) -> Step:
    config = {
        "train_batch_size": dist.get_world_size(),
        "gradient_clipping": 1.0,
        "bf16": {"enabled": dtype == torch.bfloat16},
        "zero_optimization": {"stage": stage, "reduce_bucket_size": 8_000_000},
    }
    engine = importlib.import_module("deepspeed").initialize(
        model=model, optimizer=adamw(model), config=config
    )[0]

    def step(batch: Tensor) -> None:
        engine.backward(engine(batch))
        engine.step()

    return step


def ours(model: Gpt, dtype: torch.dtype, stage: int) -> Step:
    engine = shardline.ShardedEngine(
        model, adamw(model), stage, "fp32" if dtype == torch.float32 else "bf16", 1.0
    )

    def step(batch: Tensor) -> None:
        engine.backward(engine(batch))
        engine.step()

    return step


def ours_over_gloo(model: Gpt, dtype: torch.dtype, stage: int) -> Step:
    os.environ["SHARDLINE_TRANSPORT"] = "gloo"
    return ours(model, dtype, stage)


ENGINES: dict[str, tuple[Callable[[Gpt, torch.dtype, int], Step], int]] = {
    "shardline-2": (ours, 2),
    "shardline-1": (ours, 1),
    "shardline-3": (ours, 3),
    "shardline-2-gloo": (ours_over_gloo, 2),
    "ddp": (ddp, 0),
    "fsdp2": (fsdp2, 2),
    "fsdp2-3": (fsdp2, 3),
    "deepspeed-1": (deepspeed, 1),
    "deepspeed-2": (deepspeed, 2),
    "deepspeed-3": (deepspeed, 3),
}


def kilobytes(field: str) -> int:
    fields = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    return int(fields[field].split()[0])


def measure(name: str, options: argparse.Namespace) -> None:
    build, stage = ENGINES[name]
    dist.init_process_group("gloo")
    importlib.import_module("deepspeed" if build is deepspeed else "torch.distributed.fsdp")
    resting = kilobytes("VmRSS")
    model = Gpt()
    count = sum(parameter.numel() for parameter in model.parameters())
    built = kilobytes("VmHWM")
    step = build(model, torch.bfloat16 if options.precision == "bf16" else torch.float32, stage)
    batch = torch.randint(VOCABULARY, (options.tokens // CONTEXT, CONTEXT + 1))
    times = []
    for _ in range(2 + options.steps):
        start = time.perf_counter()
        step(batch)
        times.append(1e3 * (time.perf_counter() - start))
    # Pages that the ranks share are resident in each of them, and count once.
    peak = max(built, kilobytes("VmHWM") - kilobytes("RssShmem") * (1 - 1 / dist.get_world_size()))
    worst = torch.tensor([statistics.median(times[2:]), 1024 * (peak - resting) / count])
    dist.all_reduce(worst, dist.ReduceOp.MAX)
    if dist.get_rank() == 0:
        print("\nmeasured", json.dumps(worst.tolist()), flush=True)
    dist.destroy_process_group()


def run(name: str, ranks: int) -> tuple[float, float]:
    launcher = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr=127.0.0.1",
        f"--nproc-per-node={ranks}",
    ]
    on_cpu = {"CUDA_VISIBLE_DEVICES": "", "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    command = [*launcher, "--", *sys.argv, "--measure", name]
    result = subprocess.run(command, env=os.environ | on_cpu, capture_output=True, text=True, check=False)
    for line in result.stdout.splitlines():
        if line.startswith("measured "):
            milliseconds, peak = json.loads(line.removeprefix("measured "))
            return milliseconds, peak
    sys.exit(f"{name} failed:\n{result.stderr[-3000:]}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--engines", nargs="+", choices=list(ENGINES), default=list(ENGINES))
    parser.add_argument("--precision", choices=["fp32", "bf16"], default="fp32")
    parser.add_argument("--tokens", type=int, default=CONTEXT, help="for each rank and step")
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--steps", type=int, default=5)
    parser.add_argument("--rounds", type=int, default=2, help="each engine's best round counts")
    parser.add_argument("--chart", type=Path, help="an SVG file to draw the result in")
    parser.add_argument("--measure", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.measure:
        return measure(options.measure, options)
    rounds = [{name: run(name, options.ranks) for name in options.engines} for _ in range(options.rounds)]
    best = {name: min(results[name] for results in rounds) for name in options.engines}
    for name, (milliseconds, peak) in best.items():
        print(f"{name:18}{milliseconds:8.0f} ms{peak:7.1f} bytes per parameter")
    if options.chart:
        options.chart.write_text(draw(best))


if __name__ == "__main__":
    main()
