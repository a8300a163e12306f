"""Runs tests in real processes, and compares training with one process of plain PyTorch."""

import contextlib
import copy
import functools
import gc
import os
import signal
import socket
import subprocess
import sys
import time
import traceback
from pathlib import Path

import pytest
import torch
from torch import nn

import shardline

ROOT = Path(__file__).parents[2]
BUILD = Path(os.environ.get("SHARDLINE_BUILD", ROOT / "build"))
ON_GPU = "SHARDLINE_TEST_GPU" in os.environ
ACCELERATOR = "cuda" if ON_GPU else "cpu"
# Frameworks ask for CUDA as they are imported. Unless NVML answers, no forked rank could use it.
os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"
os.environ.update({"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"})
os.environ.update({"SHARDLINE_SHARE_DEVICES": "1"} if ON_GPU else {"SHARDLINE_DEVICES": "cpu"})


def on_ranks(size, **joining):
    """The test's body runs in forked ranks, which spares each the seconds of importing torch."""

    def decorate(test):
        @functools.wraps(test)
        def run(*args, **kwargs):
            with socket.create_server(("127.0.0.1", 0)) as store:
                sys.stdout.flush()
                body = functools.partial(test, *args, **kwargs)
                children = [os.fork() or _be_rank(rank, size, store, body, joining) for rank in range(size)]
            statuses = [os.waitpid(child, 0)[1] for child in children]
            assert statuses == [0] * size, "a rank failed; its traceback is in the captured output"

        return run

    return decorate


def _be_rank(rank, size, store, body, joining):
    status = 1
    try:
        signal.alarm(600)
        gc.freeze()  # or each collection would copy the pages of all that the parent has imported
        torch.set_num_threads(1)
        torch.backends.cudnn.allow_tf32 = False
        place = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": size, "MASTER_PORT": store.getsockname()[1]}
        os.environ.update({name: str(value) for name, value in place.items()}, MASTER_ADDR="127.0.0.1")
        if rank == 0:
            os.environ["SHARDLINE_STORE_SOCKET"] = str(store.detach())
        store.close()
        world = shardline.init(**joining)
        torch.manual_seed(0)
        body()
        world.barrier()
        status = 0
    except BaseException:
        traceback.print_exc()
    finally:
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(status)


def run(*command, env=None, check=True, timeout=600, **options):
    result = subprocess.run(
        list(map(str, command)),
        env=os.environ | (env or {}),
        capture_output=True,
        text=True,
        timeout=timeout,
        **options,
    )
    assert not check or result.returncode == 0, result.stdout + result.stderr
    return result


def torchrun(ranks):
    return [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr=127.0.0.1",
        f"--nproc-per-node={ranks}",
    ]


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def mlp():
    return nn.Sequential(nn.Linear(16, 37), nn.Tanh(), nn.Linear(37, 16))


class Counting(nn.Linear):
    """A layer with extra state."""

    def __init__(self, state, width=16):
        super().__init__(width, width)
        self.state = state

    def get_extra_state(self):
        return self.state

    def set_extra_state(self, state):
        self.state = state


def nf4(weight):
    """The values that bitsandbytes gives it."""
    from bitsandbytes.functional import dequantize_4bit, quantize_4bit

    return dequantize_4bit(*quantize_4bit(weight.detach(), quant_type="nf4"))


def adamw(model, **options):
    """The large epsilon keeps Adam from hiding a gradient of the wrong scale."""
    return torch.optim.AdamW(model.parameters(), lr=1e-2, eps=1e-2, weight_decay=0.1, **options)


def seeded(rank, step):
    return torch.Generator().manual_seed(1 + rank + 100 * step)


def batch(rank, step, shape=(4, 16)):
    return torch.randn(shape, generator=seeded(rank, step))


def squared(forward, rank, step):
    return (forward(batch(rank, step)).float() - 0.5).square().mean()


def wrap(model, **options):
    return shardline.ShardedEngine(model, adamw(model), **{"bucket_bytes": 1024, **options})


def train(engine, steps):
    for step in steps:
        engine.backward(squared(engine, engine.world.rank, step))
        engine.step()


def plain_step(model, optimizer, step, loss=squared):
    size = shardline.init().size
    for rank in range(size):
        (loss(model, rank, step) / size).backward()
    optimizer.step()
    optimizer.zero_grad()


def assert_same_weights(actual, expected, tolerance=2e-5):
    torch.testing.assert_close(
        actual.state_dict(), expected.state_dict(), atol=tolerance, rtol=0, check_device=False
    )


def assert_matches_one_process(
    model, loss=squared, optimizer=adamw, prepare=lambda engine: engine, **options
):
    reference = copy.deepcopy(model)
    reference_optimizer = optimizer(reference)
    engine = shardline.ShardedEngine(model, optimizer(model), **{"bucket_bytes": 2048, **options})
    forward = prepare(engine)
    for step in range(4):
        engine.backward(loss(forward, engine.world.rank, step))
        assert engine.step().applied
        plain_step(reference, reference_optimizer, step, loss)
    assert_same_weights(model, reference)


@contextlib.contextmanager
def ending_in(kind, pattern):
    """For a fault that ends the job, after which the ranks cannot meet again."""
    with pytest.raises(kind, match=pattern):
        yield
    time.sleep(0.5)  # rank 0 holds the hub, which the other ranks have yet to hear
    os._exit(0)
