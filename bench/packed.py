"""Packed frozen weights on CPU ranks: the unpack kernel, and a LoRA step beside bitsandbytes and torchao."""

import argparse
import functools
import importlib
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

import shardline
from llama import Llama
from peers import kilobytes, milliseconds
from rivals import Step, engine_loop, measured, plain_loop, report

RIVALS = ["shardline-3", "shardline-3-nf4", "shardline-3-int8", "ddp-bitsandbytes", "fsdp2-torchao"]
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16}
LAYERS, WIDTH, VOCABULARY, CONTEXT = 12, 1024, 2048, 128


class Adapted(nn.Module):
    def __init__(self, base: nn.Linear) -> None:
        super().__init__()
        self.base: nn.Module = base
        self.down, self.up = nn.Linear(base.in_features, 16, False), nn.Linear(16, base.out_features, False)

    def forward(self, x: Tensor) -> Tensor:
        result: Tensor = self.base(x) + self.up(self.down(x))
        return result


def with_adapters(layers: int, width: int, vocabulary: int, dtype: torch.dtype) -> Llama:
    """On the meta device."""
    with torch.device("meta"):
        model = Llama(layers, width, vocabulary).requires_grad_(False)
        for block in model.layers:
            for name, layer in list(block.named_children()):
                if isinstance(layer, nn.Linear):
                    setattr(block, name, Adapted(layer))
    return model.to(dtype)


def on_engine(model: nn.Module, **options: Any) -> shardline.ShardedEngine:
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    return shardline.ShardedEngine(
        model, torch.optim.AdamW(trained, 1e-4), 3, max_grad_norm=1, init=True, **options
    )


def by_bitsandbytes(base: nn.Linear) -> nn.Module:
    library = importlib.import_module("bitsandbytes")
    layer = library.nn.Linear4bit(
        base.in_features, base.out_features, False, base.weight.dtype, device="meta"
    )
    layer.weight = library.nn.Params4bit(base.weight.data, compress_statistics=False, quant_type="nf4")
    quantised: nn.Module = layer.to("cpu")
    return quantised


class ByTorchao(nn.Module):
    def __init__(self, base: nn.Linear) -> None:
        super().__init__()
        library = importlib.import_module("torchao.quantization.quantize_.workflows.nf4.nf4_tensor")
        self.weight, self.linear = nn.Parameter(library.to_nf4(base.weight.data), False), library.linear_nf4

    def forward(self, x: Tensor) -> Tensor:
        result: Tensor = self.linear(x, self.weight)
        return result


def peer(name: str, model: Llama) -> Step:
    """Each layer is quantised as soon as it has values, so that no peer holds the unpacked model either."""
    quantised = by_bitsandbytes if name.endswith("bitsandbytes") else ByTorchao

    def fill(module: Any) -> None:
        if hasattr(module, "reset_parameters"):
            module.to_empty(device="cpu").reset_parameters()
        elif isinstance(module, Adapted):
            module.base = quantised(module.base)  # type: ignore[arg-type]

    model.apply(fill)
    if name.startswith("ddp"):
        return plain_loop(nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True), model)
    mesh = dist.init_device_mesh("cpu", (dist.get_world_size(),))
    for part in (*model.layers, model):
        importlib.import_module("torch.distributed.fsdp").fully_shard(part, mesh=mesh)
    return plain_loop(model, model)


def measure(name: str, options: argparse.Namespace) -> None:
    dist.init_process_group("gloo")
    for library in ("bitsandbytes", "torchao.quantization", "torch.distributed.fsdp"):
        importlib.import_module(library)
    resting = kilobytes("VmRSS")
    model = with_adapters(LAYERS, WIDTH, VOCABULARY, DTYPES[options.precision])
    quantize = name.removeprefix("shardline-3").lstrip("-") or None
    step = engine_loop(on_engine(model, quantize=quantize)) if "shardline" in name else peer(name, model)
    batch = torch.randint(VOCABULARY, (options.tokens // CONTEXT, CONTEXT + 1))
    median = statistics.median([milliseconds(step, batch) for _ in range(1 + options.steps)][1:])
    # Pages that the ranks share are resident in each of them, and count once.
    peak = kilobytes("VmHWM") - kilobytes("RssShmem") * (1 - 1 / dist.get_world_size())
    report(median, (peak - resting) * 1.024e-3)


def race_kernels(dtype: torch.dtype) -> None:
    library = importlib.import_module("bitsandbytes.functional")
    plain, out = torch.randn(4096, 4096).to(dtype), torch.empty(4096, 4096, dtype=dtype)
    works: dict[str, Callable[[], object]] = {
        "plain copy": functools.partial(out.copy_, plain),
        "bitsandbytes": functools.partial(
            library.dequantize_4bit, *library.quantize_4bit(plain, quant_type="nf4")
        ),
    }
    for quantize in ("nf4", "int8"):
        layer = nn.ParameterList([plain.clone()])
        shardline.ShardedEngine(layer, None, quantize=quantize)
        # This operator may read anywhere, so the whole weight is unpacked for it.
        works[quantize] = functools.partial(torch.as_strided_copy, layer[0], (1,), (1,))
    times: dict[str, list[float]] = {name: [] for name in works}
    for _ in range(15):
        for name, work in works.items():
            start = time.perf_counter()
            work()
            times[name].append(time.perf_counter() - start)
    print(
        "ms to unpack 16 M elements:",
        *(f"{name} {1e3 * statistics.median(each):.2f}," for name, each in times.items()),
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--engines", nargs="*", choices=RIVALS, default=RIVALS)
    parser.add_argument(
        "--precision", choices=list(DTYPES), default="fp32", help="bf16 needs a CPU that has it"
    )
    parser.add_argument("--tokens", type=int, default=512, help="for each rank and step")
    parser.add_argument("--steps", type=int, default=5)
    parser.add_argument("--rounds", type=int, default=2, help="each engine's best round counts")
    parser.add_argument("--measure", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.measure:
        return measure(options.measure, options)
    torch.set_num_threads(1)
    shardline.init(devices="cpu")
    race_kernels(DTYPES[options.precision])
    rounds = [
        [measured(["--measure", name], 2, on_cpu=True) for name in options.engines]
        for _ in range(options.rounds)
    ]
    for name, (time_ms, peak) in zip(options.engines, torch.tensor(rounds).amin(0).tolist(), strict=True):
        print(f"{name:18} {time_ms:6.0f} ms a step, {peak:5.0f} MB at the peak")


if __name__ == "__main__":
    main()
