"""shardline and its peers behind one interface, and a way to measure each in fresh processes."""

import dataclasses
import importlib
import json
import os
import subprocess
import sys
from collections.abc import Callable
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from torch import Tensor, nn

import shardline

Step = Callable[[Tensor], None]


@dataclasses.dataclass(frozen=True)
class Setting:
    stage: int = 0
    offload: bool = False
    small: bool = False
    cached: bool = False
    dtype: torch.dtype = torch.float32
    device: torch.device = dataclasses.field(default_factory=lambda: torch.device("cpu"))


def adamw(model: nn.Module) -> torch.optim.AdamW:
    return torch.optim.AdamW(model.parameters(), 1e-4, fused=True)


def materialised(model: nn.Module, device: torch.device) -> nn.Module:
    """A model on the meta device gets memory and values, and any other is left as it is."""
    if next(model.parameters()).is_meta:
        for module in model.to_empty(device=device).modules():
            if reset := getattr(module, "reset_parameters", None):
                reset()
    return model


def plain_loop(forward: Callable[[Tensor], Tensor], model: nn.Module) -> Step:
    optimizer = adamw(model)

    def step(batch: Tensor) -> None:
        forward(batch).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()

    return step


def engine_loop(engine: Any) -> Step:
    def step(batch: Tensor) -> None:
        engine.backward(engine(batch))
        engine.step()

    return step


def alone(model: nn.Module, setting: Setting) -> Step:
    """No communication, and one rank's share of the update: the limit, and not a way to train."""
    materialised(model, setting.device).to(setting.dtype)
    count = sum(parameter.numel() for parameter in model.parameters()) // dist.get_world_size()
    share = nn.ParameterList([torch.zeros(count, device=setting.device)])
    share[0].grad = torch.full_like(share[0], 1e-3)
    optimizer = adamw(share)

    def step(batch: Tensor) -> None:
        model(batch).backward()
        optimizer.step()
        model.zero_grad()

    return step


def ddp(model: nn.Module, setting: Setting) -> Step:
    wrapped = nn.parallel.DistributedDataParallel(
        materialised(model, setting.device), gradient_as_bucket_view=True
    )
    mixed = torch.autocast(setting.device.type, torch.bfloat16, setting.dtype != torch.float32)
    return plain_loop(mixed(wrapped), model)


def fsdp2(model: nn.Module, setting: Setting) -> Step:
    fsdp = importlib.import_module("torch.distributed.fsdp")
    mesh = dist.init_device_mesh(setting.device.type, (dist.get_world_size(),))
    offloads = setting.offload and setting.device.type != "cpu"
    for part in (*model.get_submodule("layers").children(), model):
        fsdp.fully_shard(
            part,
            mesh=mesh,
            reshard_after_forward=setting.stage == 3 and part is not model,
            mp_policy=fsdp.MixedPrecisionPolicy(setting.dtype),
            offload_policy=fsdp.CPUOffloadPolicy() if offloads else fsdp.OffloadPolicy(),
        )
    return plain_loop(materialised(model, torch.device("cpu") if offloads else setting.device), model)


def deepspeed(model: nn.Module, setting: Setting) -> Step:
    on_cpu = setting.device.type == "cpu"
    config = {
        "train_batch_size": dist.get_world_size(),
        "gradient_clipping": 1.0,
        "bf16": {"enabled": setting.dtype == torch.bfloat16},
        "zero_optimization": {"stage": setting.stage}
        | ({"reduce_bucket_size": 8_000_000} if on_cpu else {"overlap_comm": True}),
    }
    optimizer = adamw(materialised(model, setting.device))
    return engine_loop(
        importlib.import_module("deepspeed").initialize(model=model, optimizer=optimizer, config=config)[0]
    )


def ours(model: nn.Module, setting: Setting) -> Step:
    precision = "fp32" if setting.dtype == torch.float32 else "bf16"
    return engine_loop(
        shardline.ShardedEngine(
            model,
            adamw(model),
            setting.stage,
            precision,
            1.0,
            offload="all" if setting.offload else None,
            # CPU ranks have a cache only if they ask for one. This is about the size that a GPU would get.
            cache_bytes=sum(each.numel() for each in model.parameters())
            * setting.dtype.itemsize
            // 8
            * setting.cached,
            init=True,
            state_bits=8 if setting.small else 32,
            gradient_bits=16 if setting.small else 32,
        )
    )


def ours_over_gloo(model: nn.Module, setting: Setting) -> Step:
    with mock.patch.dict(os.environ, SHARDLINE_TRANSPORT="gloo"):
        return ours(model, setting)


RIVALS: dict[str, tuple[Callable[[nn.Module, Setting], Step], Setting]] = {
    "alone": (alone, Setting()),
    "shardline-1": (ours, Setting(1)),
    "shardline-2": (ours, Setting(2)),
    "shardline-3": (ours, Setting(3)),
    "shardline-3-cached": (ours, Setting(3, cached=True)),
    "shardline-3-small": (ours, Setting(3, small=True)),
    "shardline-2-gloo": (ours_over_gloo, Setting(2)),
    "shardline-3-offload": (ours, Setting(3, True)),
    "ddp": (ddp, Setting()),
    "fsdp2": (fsdp2, Setting(2)),
    "fsdp2-3": (fsdp2, Setting(3)),
    "fsdp2-3-offload": (fsdp2, Setting(3, True)),
    "deepspeed-1": (deepspeed, Setting(1)),
    "deepspeed-2": (deepspeed, Setting(2)),
    "deepspeed-3": (deepspeed, Setting(3)),
}


def wrap(name: str, model: nn.Module, dtype: torch.dtype, device: torch.device) -> Step:
    build, setting = RIVALS[name]
    return build(model, dataclasses.replace(setting, dtype=dtype, device=device))


def report(*figures: float) -> None:
    """In a rank: hands the largest of each figure over the ranks to `measured`."""
    worst = torch.tensor(figures, dtype=torch.float64, device="cpu")
    dist.all_reduce(worst, dist.ReduceOp.MAX)
    if dist.get_rank() == 0:
        print("\nmeasured", json.dumps(worst.tolist()), flush=True)
    dist.destroy_process_group()


def measured(arguments: list[str], ranks: int, on_cpu: bool) -> list[float]:
    """Runs this program again under torchrun, with more arguments. Raises RuntimeError if a rank fails."""
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    variables = {"GLOO_SOCKET_IFNAME": "lo"}
    if on_cpu:
        variables |= {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}
    else:  # torchrun would leave one thread to a peer's update on the CPU
        variables["OMP_NUM_THREADS"] = str(max(1, len(os.sched_getaffinity(0)) // ranks))
    command = [*launcher, f"--nproc-per-node={ranks}", "--", *sys.argv, *arguments]
    result = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True, check=False)
    for line in result.stdout.splitlines():
        if line.startswith("measured "):
            figures: list[float] = json.loads(line.removeprefix("measured "))
            return figures
    raise RuntimeError(f"{' '.join(arguments)} failed:\n{result.stderr}")
