"""The process's place in the job."""

import os
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import TypeVar

import torch
import torch.distributed as dist

from .. import _core
from .._base.torch_internals import default_store
from . import reporting, torch_group

T = TypeVar("T")


class World:
    """Rank, size and device. Get it from `init()`."""

    def __init__(self, core: _core.World) -> None:
        self._core = core

    @property
    def rank(self) -> int:
        """This process's number in the job, from 0."""
        return self._core.rank

    @property
    def size(self) -> int:
        """The number of ranks in the job."""
        return self._core.size

    @property
    def local_rank(self) -> int:
        """This process's number on its host, from 0."""
        return self._core.local_rank

    @property
    def device(self) -> torch.device:
        """The GPU or CPU that this rank computes on."""
        return self._core.device

    def barrier(self, timeout: float | timedelta | None = None) -> None:
        """Collective. Returns once every rank has called it.

        The default timeout is that of the engine that ran last, or of `init()` before there is one.
        """
        self._core.barrier(None if timeout is None else seconds(timeout))

    def any(self, flag: bool, timeout: float | timedelta | None = None) -> bool:
        """Collective. Whether `flag` is set on any rank, so that all can stop at the same step."""
        return self._core.any(bool(flag), None if timeout is None else seconds(timeout))

    def run_once(
        self, work: Callable[[], T], per_node: bool = False, timeout: float | timedelta = 3600
    ) -> T | None:
        """Collective. Runs `work` on the first rank of the job, or of each node, while the others wait.

        Returns its result there, and None elsewhere. If it raises, the others raise RankError.
        """
        results: list[T] = []
        self._core.run_once(lambda: results.append(work()), bool(per_node), seconds(timeout))
        return results[0] if results else None

    def fail(self, cause: str) -> None:
        """Stops every rank, for an error that the program catches and cannot go on from.

        An exception that nobody catches does this by itself.
        """
        self._core.fail(reporting.printable(str(cause)))

    def __repr__(self) -> str:
        return (
            f"World(rank={self.rank}, size={self.size}, local_rank={self.local_rank}, device='{self.device}')"
        )


def init(
    devices: str | torch.device | Sequence[int | str] | None = None,
    share_devices: bool = False,
    timeout: float | timedelta | None = None,
) -> World:
    """Joins the other ranks under any launcher, and makes this rank's device current.

    Reuses torch.distributed if it has been started, and starts it otherwise. Later calls return
    the same world. `ShardedEngine` calls it if you have not.

    Args:
        devices: "cpu", or GPUs in the order of local ranks, such as "1,2,3" or [1, 2, 3]. See
            docs/placement.md#devices.
        share_devices: Lets several ranks use one GPU.
        timeout: Seconds to wait for all ranks to arrive. The default is `SHARDLINE_TIMEOUT`, or 300.
    """
    if devices is None or isinstance(devices, (str, torch.device)):
        listed = str(devices or "")
    elif isinstance(devices, Sequence):
        listed = ",".join(map(str, devices))
    else:
        raise TypeError(f'devices must be "cpu" or a list such as [1, 2, 3], not {devices!r}')
    group = None
    if dist.is_initialized():
        group = (default_store(), dist.get_rank(), dist.get_world_size())
    core = _core.join(listed, bool(share_devices), seconds(timeout or 0), group)
    if core.device.type == "cuda":
        torch.cuda.set_device(core.device)
    return _first_world(core)


_worlds: dict[int, World] = {}


def _first_world(core: _core.World) -> World:
    if (world := _worlds.get(os.getpid())) is None:
        world = _worlds[os.getpid()] = World(core)
        reporting.install(core)
        if dist.is_initialized():
            torch_group.warn_of_late_import(core)
        else:
            torch_group.start(core)
    return world


def joined_device() -> torch.device | None:
    """None in a process that has not called init()."""
    return _worlds[os.getpid()].device if os.getpid() in _worlds else None


def ignore_preemption(worker_id: int = 0) -> None:
    """A DataLoader's `worker_init_fn`. Launchers signal the workers too, and they must outlive the save."""
    _core.ignore_preemption()


def seconds(timeout: float | timedelta) -> float:
    try:
        return timeout.total_seconds() if isinstance(timeout, timedelta) else float(timeout)
    except (TypeError, ValueError):
        raise ValueError(f"timeout must be a number of seconds or a timedelta, not {timeout!r}") from None
