"""The torch.distributed group that `init()` starts, for the program's own collectives."""

import atexit
import os
import threading
from concurrent.futures import Future, wait

import torch
import torch.distributed as dist

from .. import _core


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
        core.blame(f"torch.distributed did not start: {error}")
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
