"""These need a real interpreter for each rank, since how it ends is what they test."""

import contextlib
import os
import signal
import subprocess
import sys
from unittest import mock

import pytest
import torch

import shardline
from support import BUILD, free_port, on_ranks, run

SCRIPT = """
import signal, sys, time, torch, shardline
signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job inherits "ignore"
model = torch.nn.Linear(4, 4)
engine = shardline.ShardedEngine(model, torch.optim.SGD(model.parameters(), 0.1))
for step in range(4):
    if step == 2:
        print("ready", flush=True)
        if engine.world.rank == 1:
            exec(sys.argv[1])
    engine(torch.ones(4)).sum().backward()
    engine.optimizer.step()
"""


@contextlib.contextmanager
def two_ranks(fault, on_rank_one=None):
    job = {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    ranks = [
        subprocess.Popen([sys.executable, "-c", SCRIPT, fault], env=os.environ | job | own, **pipes)
        for own in ({"RANK": "0"}, {"RANK": "1", **(on_rank_one or {})})
    ]
    try:
        yield ranks
    finally:
        for rank in ranks:
            rank.kill()
            rank.communicate()


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("raise OSError('the loader broke')", "rank 1 failed: OSError: the loader broke"),
        ("sys.exit()", "rank 1 exited with status 0"),
    ],
)
def test_a_plain_loop_gets_rank_error_with_the_cause(fault, cause):
    with two_ranks(fault) as ranks:
        assert f"shardline.RankError: RankError on rank 0: {cause}" in ranks[0].communicate(timeout=120)[1]
        assert ranks[0].returncode == 1


def test_a_rank_that_cannot_start_torch_distributed_is_named_with_its_cause():
    with two_ranks("", {"GLOO_SOCKET_IFNAME": "missing7"}) as ranks:
        error = ranks[0].communicate(timeout=120)[1]
        assert "RankError on rank 0: rank 1" in error and "missing7" in error and ranks[0].returncode == 1


@on_ranks(2)
def test_a_rank_in_the_programs_own_collective_is_named_with_its_line():
    world = shardline.init()
    if world.rank == 1:
        with contextlib.suppress(RuntimeError):  # once rank 0 has gone
            torch.distributed.all_reduce(torch.ones(1))
    else:
        with pytest.raises(shardline.RankError, match=r"Rank 1 was at .*\.py:\d+, in torch.*all_reduce"):
            world.barrier(timeout=3)
    os._exit(0)  # the job has failed, so there is no closing barrier


@on_ranks(1)
def test_torch_distributed_is_bound_to_the_ranks_gpu_and_interface():
    del os.environ["GLOO_SOCKET_IFNAME"]
    device, store = torch.device("cuda:2"), torch.distributed.HashStore()
    core = mock.Mock(device=device, shares_devices=False, store=store, interface="ib0")
    with mock.patch("torch.distributed.init_process_group") as start, mock.patch("torch.cuda.set_device"):
        shardline._world.torch_group.start(core)
    assert start.call_args.kwargs["device_id"] == device and os.environ["GLOO_SOCKET_IFNAME"] == "ib0"


def test_ctrl_c_ends_a_rank_that_waits():
    with two_ranks("time.sleep(500)") as ranks:
        assert [rank.stdout.readline() for rank in ranks] == ["ready\n"] * 2
        with pytest.raises(subprocess.TimeoutExpired):
            ranks[0].wait(1)
        ranks[0].send_signal(signal.SIGINT)
        assert "KeyboardInterrupt" in ranks[0].communicate(timeout=60)[1]


def test_another_torch_is_refused_with_the_command_that_mends_it():
    program = "import torch; torch.__version__ = '2.3.4'; import shardline"
    error = run(sys.executable, "-c", program, check=False, cwd=BUILD).stderr
    assert "ImportError" in error and "torch 2.3.4 is installed" in error and "--force-reinstall ." in error
