"""Races shardline and its peers on a Llama-shaped model in bf16, on all cards of this host, offline.

It prints each engine's tokens a second, share of peak FLOPs, peak memory and exposed time, and then the
largest model that each trains, with and without offload. Without a card it runs on two CPU ranks.
"""

import argparse
import importlib.util
import os
import resource
import statistics
import time

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn import functional

from rivals import RIVALS, measured, report, wrap

RACED = ["shardline-2", "shardline-3", "shardline-3-offload", "ddp", "fsdp2", "fsdp2-3", "fsdp2-3-offload"]
GROWN = ["ddp", "fsdp2-3", "shardline-3", "fsdp2-3-offload", "shardline-3-offload"]
#: Dense bf16, from the data sheets, by a part of the card's name. The first that matches counts.
PEAK_TFLOPS = {"H100 PCIe": 756, "H100 NVL": 835, "H200 NVL": 835, "H100": 989, "H200": 989, "A100": 312}
#: What an offloading engine keeps in host memory for each parameter, with room for the rest of the system.
HOST_BYTES = 20
WARM_UP = 3


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.heads, hidden = max(1, width // 128), 11 * width // 4
        self.before_attention, self.before_mlp = nn.RMSNorm(width), nn.RMSNorm(width)
        self.qkv, self.out = nn.Linear(width, 3 * width, False), nn.Linear(width, width, False)
        self.gate_and_up, self.down = nn.Linear(width, 2 * hidden, False), nn.Linear(hidden, width, False)

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        def rotated(t: Tensor) -> Tensor:
            first, second = t.chunk(2, -1)
            return torch.cat([first * cos - second * sin, second * cos + first * sin], -1).to(t.dtype)

        q, k, v = self.qkv(self.before_attention(x)).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        attended = functional.scaled_dot_product_attention(rotated(q), rotated(k), v, is_causal=True)
        x = x + self.out(attended.transpose(1, 2).flatten(2))
        gate, up = self.gate_and_up(self.before_mlp(x)).chunk(2, -1)
        result: Tensor = x + self.down(functional.silu(gate) * up)
        return result


class Llama(nn.Module):
    def __init__(self, layers: int, width: int, vocabulary: int) -> None:
        super().__init__()
        self.head_width = width // max(1, width // 128)
        self.embed = nn.Embedding(vocabulary, width)
        self.layers = nn.ModuleList(Block(width) for _ in range(layers))
        self.norm, self.head = nn.RMSNorm(width), nn.Linear(width, vocabulary, False)

    def forward(self, window: Tensor) -> Tensor:
        x = self.embed(window[:, :-1])
        rates = 1e4 ** -(torch.arange(0, self.head_width, 2, device=x.device) / self.head_width)
        angles = torch.arange(x.shape[1], device=x.device).outer(rates)
        cos, sin = angles.cos().to(x.dtype), angles.sin().to(x.dtype)
        for layer in self.layers:
            x = layer(x, cos, sin)
        return functional.cross_entropy(
            self.head(self.norm(x)).float().flatten(0, 1), window[:, 1:].flatten()
        )


def on_meta(layers: int, width: int, vocabulary: int) -> tuple[Llama, int]:
    with torch.device("meta"):
        model = Llama(layers, width, vocabulary)
    return model, sum(parameter.numel() for parameter in model.parameters())


def measure(options: argparse.Namespace) -> None:
    on_gpu = torch.cuda.is_available()
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if on_gpu else torch.device("cpu")
    if on_gpu:
        torch.cuda.set_device(device)
    dist.init_process_group("cpu:gloo,cuda:nccl" if on_gpu else "gloo")
    model, _ = on_meta(options.layers, options.width, options.vocabulary)
    step = wrap(options.measure, model, torch.bfloat16, device)
    batch = torch.randint(options.vocabulary, (options.batch, options.context + 1), device=device)
    times = []
    for _ in range(options.warm_up + options.steps):
        start = time.perf_counter()
        step(batch)
        if on_gpu:
            torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    if on_gpu:  # as the driver sees it, with what CUDA, NCCL and torch's allocator keep
        free, total = torch.cuda.mem_get_info()
    peak = total - free if on_gpu else 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    report(statistics.median(times[options.warm_up :]), peak)


def race(options: argparse.Namespace, ranks: int, on_cpu: bool) -> None:
    model, count = on_meta(options.layers, options.width, options.vocabulary)
    card = "the CPU" if on_cpu else torch.cuda.get_device_name()
    peak = options.peak_tflops or next((rate for part, rate in PEAK_TFLOPS.items() if part in card), None)
    # Six operations for each weight but the embedding's, and causal attention's two products.
    flops = 6 * (count - model.embed.weight.numel()) + 6 * options.layers * options.width * options.context
    tokens = options.batch * options.context
    print(f"{count / 1e9:.3f} B parameters in bf16, on {ranks} x {card}, with {tokens} tokens each\n")
    print(f"{'engine':22}{'tokens/s':>10}{'of peak':>9}{'memory':>10}{'exposed':>12}")
    limit = 0.0
    for name in ["alone", *options.engines]:
        try:
            seconds, memory = measured(["--measure", name], ranks, on_cpu)
        except RuntimeError as error:
            if name == "alone" or not ran_out_of_memory(error):
                raise
            print(f"{name:22}out of memory")
            continue
        limit = limit or seconds
        share = f"{flops * tokens / seconds / 1e12 / peak:.1%}" if peak else "-"
        rate, exposed = ranks * tokens / seconds, 1e3 * (seconds - limit)
        print(f"{name:22}{rate:10.0f}{share:>9}{memory / 1e9:7.1f} GB{exposed:9.1f} ms", flush=True)
    print("\nExposed time is what a step takes beyond `alone`, which does not communicate.")
    if not peak:
        print("Pass --peak-tflops for the share of peak FLOPs.")


def ran_out_of_memory(error: RuntimeError) -> bool:
    """As torch, cuBLAS and shardline say it, or torchrun when a control group's limit has ended a rank."""
    phrases = ("out of memory", "alloc_failed", "host memory", "sigkill")
    return any(phrase in str(error).lower() for phrase in phrases)


def largest(name: str, options: argparse.Namespace, ranks: int, on_cpu: bool) -> str:
    """Doubles and then bisects the number of layers, to within 5%, with one short sequence on each rank."""
    width = 2 * options.width
    host_memory = os.sysconf("SC_PAGESIZE") * os.sysconf("SC_PHYS_PAGES")

    def trains(layers: int) -> bool:
        # The kernel would end some process rather than refuse the memory.
        if (
            RIVALS[name][1].offload
            and HOST_BYTES * on_meta(layers, width, options.vocabulary)[1] > host_memory
        ):
            return False
        shape = {"layers": layers, "width": width, "batch": 1, "context": min(options.context, 256)}
        try:
            sized = [f"--{key}={value}" for key, value in shape.items()]
            measured(["--measure", name, "--warm-up=1", "--steps=1", *sized], ranks, on_cpu)
        except RuntimeError as error:
            if not ran_out_of_memory(error):
                raise
            return False
        return True

    fits, too_many = 0, min(8, options.most_layers)
    while fits < options.most_layers and trains(too_many):
        fits, too_many = too_many, min(2 * too_many, options.most_layers)
    while too_many - fits > max(1, fits // 20):
        middle = (fits + too_many) // 2
        fits, too_many = (middle, too_many) if trains(middle) else (fits, middle)
    size = f"{on_meta(fits, width, options.vocabulary)[1] / 1e9:.3f} B" if fits else "none"
    return f"{size}{' or more' if fits == options.most_layers else ''}"


def main() -> None:
    installed = ["deepspeed-2", "deepspeed-3"] if importlib.util.find_spec("deepspeed") else []
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--engines", nargs="*", choices=list(RIVALS), default=RACED + installed)
    parser.add_argument(
        "--largest", nargs="*", choices=list(RIVALS), default=GROWN, help="whose limit to find"
    )
    sizes = {"layers": 18, "width": 2048, "vocabulary": 32000, "context": 2048, "batch": 4}
    for name, default in (sizes | {"steps": 10, "warm-up": WARM_UP, "most-layers": 1024}).items():
        parser.add_argument(f"--{name}", type=int, default=default, help="default %(default)s")
    parser.add_argument("--peak-tflops", type=float, help="of one card, dense, in bf16")
    parser.add_argument("--measure", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.measure:
        return measure(options)
    on_cpu = not torch.cuda.is_available()
    ranks = 2 if on_cpu else torch.cuda.device_count()
    race(options, ranks, on_cpu)
    for name in options.largest:
        print(f"largest model, {name}: {largest(name, options, ranks, on_cpu)}", flush=True)


if __name__ == "__main__":
    main()
