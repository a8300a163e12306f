"""The process's place in the job."""

import atexit
import functools
import os
import sys
import traceback
from collections.abc import Callable, Sequence
from types import TracebackType
from typing import TypeVar

import torch
import torch.distributed as dist

from . import _core

T = TypeVar("T")


class World:
    """Rank, size and device. Get it from `init()`."""

    def __init__(self, core: _core.World) -> None:
        self._core = core

    @property
    def rank(self) -> int:
        return self._core.rank

    @property
    def size(self) -> int:
        return self._core.size

    @property
    def local_rank(self) -> int:
        return self._core.local_rank

    @property
    def device(self) -> torch.device:
        return self._core.device

    def barrier(self) -> None:
        """Returns once every rank has called it."""
        self._core.barrier(None)

    def any(self, flag: bool) -> bool:
        """Collective. Whether `flag` is set on any rank, so that all can stop at the same step."""
        return self._core.any(bool(flag), None)

    def run_once(self, work: Callable[[], T], per_node: bool = False, timeout: float = 3600) -> T | None:
        """Runs `work` on the first rank of the job, or of each node, while the others wait.

        Returns its result there, and None elsewhere. If it raises, the others raise RankError.
        """
        results: list[T] = []
        self._core.run_once(lambda: results.append(work()), per_node, timeout)
        return results[0] if results else None

    def fail(self, cause: str) -> None:
        """Stops every rank, for an error that the program catches and cannot go on from."""
        self._core.fail(cause.encode(errors="backslashreplace").decode())

    def __repr__(self) -> str:
        return (
            f"World(rank={self.rank}, size={self.size}, local_rank={self.local_rank}, device='{self.device}')"
        )


def init(
    devices: str | torch.device | Sequence[int | str] | None = None,
    share_devices: bool = False,
    timeout: float | None = None,
) -> World:
    """Joins the other ranks under any launcher, and makes this rank's device current.

    `devices` is "cpu", or GPUs in the order of local ranks, such as "1,2,3" or [1, 2, 3].
    Reuses torch.distributed if it has been started, and starts it otherwise. Later calls return
    the same world.
    """
    if devices is None or isinstance(devices, (str, torch.device)):
        listed = str(devices or "")
    elif isinstance(devices, Sequence):
        listed = ",".join(map(str, devices))
    else:
        raise TypeError(f'devices must be "cpu" or a list such as [1, 2, 3], not {devices!r}')
    group = None
    if dist.is_initialized():
        group = (dist.distributed_c10d._get_default_store(), dist.get_rank(), dist.get_world_size())
    core = _core.join(listed, share_devices, timeout or 0, group)
    if core.device.type == "cuda":
        torch.cuda.set_device(core.device)
    return _first_world(core)


_worlds: dict[int, World] = {}


def _first_world(core: _core.World) -> World:
    if (world := _worlds.get(os.getpid())) is None:
        world = _worlds[os.getpid()] = World(core)
        sys.excepthook = functools.partial(_report_exception, world, os.getpid(), sys.excepthook)
        if not dist.is_initialized():
            _start_torch_distributed(core)
    return world


def _start_torch_distributed(core: _core.World) -> None:
    nccl = core.device.type == "cuda" and not core.shares_devices
    store = dist.PrefixStore("torch", core.store)
    dist.init_process_group(
        "cpu:gloo,cuda:nccl" if nccl else "gloo", store=store, rank=core.rank, world_size=core.size
    )

    @atexit.register
    def stop() -> None:
        if dist.is_initialized() and not core.failed:
            dist.destroy_process_group()


def _report_exception(
    world: World,
    pid: int,
    previous: Callable[..., object],
    kind: type[BaseException],
    error: BaseException,
    trace: TracebackType | None,
) -> None:
    # At a prompt, or in a forked worker, an exception does not end the rank.
    if pid == os.getpid() and not hasattr(sys, "ps1"):
        world.fail(describe(error))
    previous(kind, error, trace)


def describe(error: BaseException) -> str:
    """The exception as a traceback's last lines show it."""
    return "".join(traceback.format_exception_only(error)).strip().encode(errors="backslashreplace").decode()
