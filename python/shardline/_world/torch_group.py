"""The torch.distributed group that `init()` starts, for the program's own collectives."""

import atexit
import os
import threading
import warnings
from concurrent.futures import Future, wait

import torch
import torch.distributed as dist

from .. import _core

# Loading the compiled part sets this variable, which NCCL reads only once, at the process's first collective.
_ORDER_IS_LATE = dist.is_initialized() and "NCCL_LAUNCH_ORDER_IMPLICIT" not in os.environ


def warn_of_late_import(core: _core.World) -> None:
    if _ORDER_IS_LATE and core.size > 1 and "nccl" in dist.get_backend_config():
        warnings.warn(
            "shardline was imported after torch.distributed had started NCCL, so the two may launch their "
            "collectives in different orders and deadlock. Import shardline first, or set "
            "NCCL_LAUNCH_ORDER_IMPLICIT=1.",
            stacklevel=2,
        )


def start(core: _core.World) -> None:
    """torch would wait half an hour for a rank that fails here, so it runs on a thread that we can leave."""
    # Gloo otherwise uses what the host's name resolves to, which on Ubuntu is a loopback address.
    if not os.environ.get("GLOO_SOCKET_IFNAME") and core.interface:
        os.environ["GLOO_SOCKET_IFNAME"] = core.interface
    started: Future[None] = Future()
    core.launching_init()
    threading.Thread(target=_start, args=(core, started), name="shardline-init", daemon=True).start()
    while not wait([started], 0.05).done:
        core.poll()
    if error := started.exception():
        core.blame(f"torch.distributed did not start: {error}\n{core.advice}".strip())
    atexit.register(_stop, core, os.getpid())


def _start(core: _core.World, started: "Future[None]") -> None:
    try:
        nccl = core.device.type == "cuda" and not core.shares_devices
        if nccl:
            torch.cuda.set_device(core.device)
        dist.init_process_group(
            "cpu:gloo,cuda:nccl" if nccl else "gloo",
            store=dist.PrefixStore("torch", core.store),
            rank=core.rank,
            world_size=core.size,
            device_id=core.device if nccl else None,  # torch's default is the GPU of LOCAL_RANK
        )
        started.set_result(None)
    except Exception as error:
        started.set_exception(error)


def _stop(core: _core.World, pid: int) -> None:
    if pid == os.getpid() and dist.is_initialized() and not core.failed:
        core.note_exiting()  # first, since NCCL's teardown can wait for the other ranks
        dist.destroy_process_group()
