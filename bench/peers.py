"""Step time and peak memory of shardline and its peers on one GPT, on CPU ranks over loopback.

Every engine runs in fresh processes under torchrun, and they take turns within the run.
"""

import argparse
import importlib
import statistics
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn import functional

from chart import draw
from rivals import RIVALS, Step, measured, report, wrap

ENGINES = [name for name in RIVALS if not name.endswith("offload")]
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


def kilobytes(field: str) -> int:
    fields = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    return int(fields[field].split()[0])


def milliseconds(step: Step, batch: Tensor) -> float:
    start = time.perf_counter()
    step(batch)
    return 1e3 * (time.perf_counter() - start)


def measure(name: str, options: argparse.Namespace) -> None:
    dist.init_process_group("gloo")
    importlib.import_module("deepspeed" if "deepspeed" in name else "torch.distributed.fsdp")
    resting = kilobytes("VmRSS")
    model = Gpt()
    count = sum(parameter.numel() for parameter in model.parameters())
    built = kilobytes("VmHWM")
    step = wrap(
        name, model, torch.bfloat16 if options.precision == "bf16" else torch.float32, torch.device("cpu")
    )
    times, peaks = [], []
    for tokens in options.tokens:
        batch = torch.randint(VOCABULARY, (tokens // CONTEXT, CONTEXT + 1))
        times.append(statistics.median([milliseconds(step, batch) for _ in range(2 + options.steps)][2:]))
        # Pages that the ranks share are resident in each of them, and count once.
        peaks.append(max(built, kilobytes("VmHWM") - kilobytes("RssShmem") * (1 - 1 / dist.get_world_size())))
    report(*times, 1024 * (peaks[0] - resting) / count)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--engines", nargs="+", choices=ENGINES, default=ENGINES)
    parser.add_argument("--precision", choices=["fp32", "bf16"], default="fp32")
    parser.add_argument(
        "--tokens", type=int, nargs="+", default=[CONTEXT, 512], help="for each rank and step"
    )
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--steps", type=int, default=5)
    parser.add_argument("--rounds", type=int, default=2, help="each engine's best round counts")
    parser.add_argument("--chart", type=Path, help="an SVG file to draw the result in")
    parser.add_argument("--measure", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.measure:
        return measure(options.measure, options)
    rounds = [
        {name: measured(["--measure", name], options.ranks, on_cpu=True) for name in options.engines}
        for _ in range(options.rounds)
    ]
    best = {
        name: torch.tensor([results[name] for results in rounds]).amin(0).tolist() for name in options.engines
    }
    columns = {f"ms for a step of {tokens} tokens": 0 for tokens in options.tokens}
    columns["peak bytes per parameter"] = 1
    print(" " * 18, *columns, sep="  ")
    for name, figures in best.items():
        cells = zip(columns.items(), figures, strict=True)
        print(
            f"{name:18}", *(f"{figure:{len(title)}.{digits}f}" for (title, digits), figure in cells), sep="  "
        )
    if options.chart:
        options.chart.write_text(draw(columns, best))


if __name__ == "__main__":
    main()
