"""By default a step's gathers go on under the next forward. No way to a weight's bytes may see old values."""

import contextlib
import copy
import ctypes
import io
import multiprocessing.pool
import os
import pickle
import signal
import threading
import time
import zipfile

import numpy
import pytest
import safetensors.torch
import torch
from torch import nn
from torch.jit._script import script
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils._python_dispatch import TorchDispatchMode

import shardline
from support import batch, free_port, on_ranks

pytestmark = pytest.mark.skipif(not shardline._core.SEES_POINTERS, reason="this torch waits in step()")
SIDE = 16


class Late(TorchDispatchMode):
    """Calls `hold` at the update's first copy, which comes after the ranks have agreed on the step."""

    def __init__(self, hold):
        super().__init__()
        self.holds = [hold]

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator is torch.ops.aten.copy_.default and self.holds:
            self.holds.pop()()
        return operator(*args, **(kwargs or {}))


def small_engine(kind=nn.Linear, **options):
    model = kind(SIDE, SIDE, bias=False)
    return shardline.ShardedEngine(model, torch.optim.SGD(model.parameters(), 0.1), **options)


def step(engine, hold=lambda: time.sleep(0.02)):
    """Rank 0's gather cannot end while rank 1 is in `hold`."""
    engine.backward(engine(batch(engine.world.rank, 0)).square().mean())
    with Late(hold) if engine.world.rank == 1 else contextlib.nullcontext():
        engine.step()


def at(address):
    return torch.tensor((ctypes.c_float * SIDE**2).from_address(address)[:])


def unseen(tensor):
    return at(torch._C.TensorBase.const_data_ptr(tensor))


def saved(save, load):
    save(file := io.BytesIO())
    return load(io.BytesIO(file.getvalue()))


def on(storage):
    return torch.empty(0).set_(storage).clone()


def in_a_child(weight):
    reader, writer = os.pipe()
    if (child := os.fork()) == 0:
        os.write(writer, unseen(weight).numpy().tobytes())
        os._exit(0)
    os.waitpid(child, 0)
    return torch.frombuffer(bytearray(os.read(reader, weight.nbytes)), dtype=torch.float32)


def in_torchscripts_file(module):
    with zipfile.ZipFile(io.BytesIO(module.save_to_buffer())) as file:
        return torch.frombuffer(bytearray(file.read("archive/data/0")), dtype=torch.float32)


def in_a_thread(weight):
    with multiprocessing.pool.ThreadPool(1) as pool:
        return pool.apply(weight.clone)


@torch.library.custom_op("overlap_test::copy_like", mutates_args=())
def copy_like(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.clone()


#: Reads that begin at the parameter, after the step.
AFTER = {
    "an operator": lambda weight: weight + 0,
    "a view": lambda weight: weight.t().t().clone(),
    "data": lambda weight: weight.data.clone(),
    "another dtype": lambda weight: weight.view(torch.int32).clone().view(torch.float32),
    "a new parameter": lambda weight: nn.Parameter(weight).clone(),
    "a subclass": lambda weight: weight.as_subclass(type("Own", (torch.Tensor,), {})).clone(),
    "set_": lambda weight: torch.empty(0).set_(weight.detach()).clone(),
    "tolist": lambda weight: torch.tensor(weight.tolist()),
    "item": lambda weight: torch.tensor([each.item() for each in reversed(weight.view(-1).unbind())][::-1]),
    "numpy": lambda weight: torch.tensor(numpy.array(weight.detach().numpy())),
    "DLPack": lambda weight: torch.from_dlpack(weight.detach()).clone(),
    "data_ptr": lambda weight: at(weight.data_ptr()),
    "const_data_ptr": lambda weight: at(weight.const_data_ptr()),
    "deepcopy": lambda weight: copy.deepcopy(weight.detach()),
    "pickle": lambda weight: pickle.loads(pickle.dumps(weight)),
    "torch.save": lambda weight: saved(lambda file: torch.save(weight, file), torch.load),
    "safetensors": lambda weight: safetensors.torch.load(safetensors.torch.save({"w": weight.detach()}))["w"],
    "the storage": lambda weight: on(weight.untyped_storage()),
    "the storage's bytes": lambda weight: (
        torch.tensor(weight.untyped_storage().tolist()).byte().view(weight.dtype)
    ),
    "shared memory": lambda weight: unseen(weight.share_memory_()),
    "a read-only capsule": lambda weight: torch.from_dlpack(
        weight.data.__dlpack__(max_version=(1, 0), read_only=True)
    ).clone(),
    "a wrapper": lambda weight: (TwoTensor(weight.data, weight.data) * 1).a,
    "an operator's name": lambda weight: copy_like(weight.data),
    "a fork": in_a_child,
    "a thread": in_a_thread,
}
#: What is taken from the model before the step, and a read through that afterwards.
BEFORE = {
    "a view": (lambda model: model.weight.detach().view(-1), torch.clone),
    "a state dict": (nn.Module.state_dict, lambda state: copy.deepcopy(state)["weight"]),
    "an array": (lambda model: model.weight.detach().numpy(), torch.tensor),
    "DLPack": (lambda model: torch.from_dlpack(model.weight.detach()), torch.clone),
    "a storage": (lambda model: model.weight.untyped_storage(), on),
    "a tensor on it": (lambda model: torch.empty(0).set_(model.weight.untyped_storage()), torch.clone),
    "an address": (lambda model: model.weight.data_ptr(), at),
    "a const address": (lambda model: model.weight.const_data_ptr(), at),
    "an address after a write": (lambda model: model.weight.data.mul_(2).data_ptr(), at),
    "an address after a save": (lambda model: torch.save(model, io.BytesIO()) or model.weight.data_ptr(), at),
    "TorchScript": (script, in_torchscripts_file),
}


@on_ranks(2)
def test_every_way_to_a_weights_bytes_waits_for_its_gather():
    ways = {f"{name}, after": (lambda model: model.weight, read) for name, read in AFTER.items()} | BEFORE
    for name, (take, read) in ways.items():
        step(engine := small_engine(), lambda: None)
        taken = take(engine.module)
        step(engine)
        assert torch.equal(read(taken).view(-1), engine.master_weights()["weight"].view(-1)), name


class Extension(nn.Linear):
    """Reads its weight as a kernel would that is no operator, and takes only const pointers."""

    class Function(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, weight):
            ctx.save_for_backward(x)
            return x @ unseen(weight).view(SIDE, SIDE).t()

        @staticmethod
        def backward(ctx, gradient):
            return None, gradient.t() @ ctx.saved_tensors[0]

    def forward(self, x):
        return self.Function.apply(x, self.weight)


@on_ranks(2)
def test_a_kernel_that_is_no_operator_gets_new_weights_and_the_profile_says_why_step_waits():
    engine = small_engine(Extension)
    model = engine.module
    with engine.profile() as profile:
        for _ in range(2):
            with torch.no_grad():
                model.weight.norm()  # which is not the forward's read
            step(engine)
            assert torch.equal(unseen(model.weight), model.weight.detach().view(-1).clone())
    assert engine.world.rank == 1 or "weight is read by a kernel that is no operator" in str(
        profile.summary()
    )


@on_ranks(2)
def test_a_custom_operator_may_read_a_weight_that_is_not_its_operand():
    engine = small_engine(audit_steps=-1)
    weight = engine.module.weight

    @torch.library.custom_op("overlap_test::closure", mutates_args=())
    def closure(x: torch.Tensor) -> torch.Tensor:
        return weight.detach().clone()

    step(engine)
    engine.module.forward = closure
    assert torch.equal(engine(torch.ones(1)), engine.master_weights()["weight"])


def test_a_rank_that_multiprocessing_forked_finishes_its_gather_before_it_ends():
    def work(rank, port):
        os.environ.update(RANK=str(rank), WORLD_SIZE="2", MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
        model = nn.Linear(2048, 2048)
        work.engine = engine = shardline.ShardedEngine(model, torch.optim.SGD(model.parameters(), 0.1))
        engine.backward(model(torch.ones(2048)).sum())
        with Late(lambda: time.sleep(0.2)) if rank == 0 else contextlib.nullcontext():
            engine.step()
        assert rank == 1 or model.weight.isfinite().all()

    port = free_port()
    ranks = [multiprocessing.get_context("fork").Process(target=work, args=(rank, port)) for rank in range(2)]
    for each in ranks:
        each.start()
    assert [each.join() or each.exitcode for each in ranks] == [0, 0]


@on_ranks(2)
def test_a_signal_handler_may_read_a_weight_while_an_operator_waits_for_it():
    step(engine := small_engine())
    weight, seen = engine.module.weight, []
    step(engine, lambda: time.sleep(0.3))
    signal.signal(signal.SIGVTALRM, lambda *_: seen.append(copy.deepcopy(weight.detach())))
    threading.Timer(0.02, os.kill, [os.getpid(), signal.SIGVTALRM]).start()
    now = weight.clone()
    while not seen:
        time.sleep(0.01)
    assert torch.equal(seen[0], now)


@on_ranks(2)
def test_compiled_code_makes_step_wait_and_is_compiled_once():
    step(engine := small_engine(audit_steps=0))
    torch.compiler.reset()
    graphs = []
    engine.module.compile(backend=lambda graph, _: graphs.append(graph) or graph)
    for _ in range(3):
        step(engine)
        assert torch.equal(unseen(engine.module.weight), engine.master_weights()["weight"].view(-1))
    assert len(graphs) == 1


def test_the_gather_stays_hidden_after_what_keeps_no_pointer(tmp_path):
    has_read = multiprocessing.Semaphore(0)

    @on_ranks(2)
    def run():
        engine = small_engine()
        model = engine.module
        for event in (
            lambda: None,
            lambda: model.load_state_dict(copy.deepcopy(model.state_dict())),
            lambda: model.weight.data.clamp_(-1, 1),
            lambda: torch.save(model.state_dict(), io.BytesIO()),
            lambda: (engine.save(tmp_path / "saved"), engine.load(tmp_path / "saved")),
            lambda: engine.export(tmp_path / "model.safetensors"),
        ):
            event()
            step(engine, lambda: has_read.acquire(timeout=10))
            if engine.world.rank == 0:
                early = unseen(model.weight)
                has_read.release()
                assert not torch.equal(early, model.weight.detach().view(-1).clone())

    run()
