"""Jobs that torchrun starts more than once on the same store."""

import contextlib
import os
import subprocess
import sys

import torch

from support import adamw, free_port, mlp, squared

STEPS = 6
SCRIPT = f"""
import os, pathlib, signal, sys, torch, shardline
from support import mlp, train, wrap

folder = pathlib.Path(sys.argv[1])
torch.manual_seed(0)
engine = wrap(mlp(), timeout=60)
done = engine.load(folder / "saved") if engine.world.any((folder / "saved").exists()) else 0
sys.stdout.write(f"starting at step {{done}}\\n")  # in one piece, since both ranks write to one file
for step in range(done, {STEPS}):
    train(engine, [step])
    torch.distributed.barrier()
    if (step, done, engine.world.rank) == (3, 0, 1):
        os.kill(os.getpid(), signal.SIGKILL)
    if step == 1:
        engine.save(folder / "saved", step + 1)
torch.save(engine.module.state_dict(), folder / f"final{{engine.world.rank}}.pt")
"""


def test_two_agents_restart_a_killed_worker_and_end_with_the_weights_of_an_unbroken_run(tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT)
    agent = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--max-restarts=3"]
    agent += ["--rdzv-backend=c10d", f"--rdzv-endpoint=127.0.0.1:{free_port()}", "--local-addr=127.0.0.1"]
    path = os.pathsep.join([os.path.dirname(__file__), os.environ.get("PYTHONPATH", "")])
    with contextlib.ExitStack() as stack, (tmp_path / "log").open("w") as log:
        agents = []
        for _ in range(2):
            command = [*agent, tmp_path / "train.py", tmp_path]
            agents.append(
                subprocess.Popen(command, env=os.environ | {"PYTHONPATH": path}, stdout=log, stderr=log)
            )
            stack.callback(agents[-1].wait)
            stack.callback(agents[-1].terminate)
        statuses = [process.wait(300) for process in agents]
    output = (tmp_path / "log").read_text()
    assert statuses == [0, 0] and "starting at step 2" in output, output

    torch.manual_seed(0)
    optimizer = adamw(model := mlp())
    for step in range(STEPS):
        sum(squared(model, rank, step) / 2 for rank in range(2)).backward()
        optimizer.step()
        optimizer.zero_grad()
    for rank in range(2):
        final = torch.load(tmp_path / f"final{rank}.pt", map_location="cpu")
        torch.testing.assert_close(final, model.state_dict(), atol=2e-5, rtol=0)
