"""Accelerate and Fabric, each beside its own DDP."""

import copy
import gc
import os
import pickle
import sys
import time
import weakref

import accelerate
import lightning
import pytest
import torch
from accelerate.local_sgd import LocalSGD
from torch import nn
from torch.utils.data import DataLoader

import shardline
from shardline.accelerate import Accelerator
from shardline.fabric import ShardlineStrategy
from support import (
    ACCELERATOR,
    ON_GPU,
    adamw,
    assert_same_weights,
    batch,
    ending_in,
    free_port,
    mlp,
    on_ranks,
    run,
    squared,
)

pytestmark = pytest.mark.cards


def accelerator(sharded, **options):
    accelerate.state.AcceleratorState._reset_state()
    if sharded is None:
        return accelerate.Accelerator(cpu=not ON_GPU, **options)
    return Accelerator(cpu=not ON_GPU, bucket_bytes=1024, **sharded, **options)


def own_mlp(seed=0):
    torch.manual_seed(seed + shardline.init().rank)
    return mlp()


def loop(accelerator, first=0, last=8, load=None, save=None):
    optimizer = adamw(net := own_mlp())
    data = DataLoader(batch(0, 0, (64, 16)), 4)
    schedule = torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.5)
    model, optimizer, data, schedule = accelerator.prepare(net, optimizer, data, schedule)
    assert accelerator.unwrap_model(model) is model.module is net
    if load:
        accelerator.load_state(load)
    for inputs in list(data)[first:last]:
        with accelerator.accumulate(model):
            accelerator.backward((model(inputs) - 0.5).square().mean())
            if accelerator.sync_gradients:
                accelerator.clip_grad_norm_(model.parameters(), 0.05)
            optimizer.step()
            schedule.step()
            optimizer.zero_grad()
    if save:
        accelerator.save_state(save)
        accelerator.wait_for_everyone()
    return net


@pytest.mark.both
@on_ranks(2)
def test_accelerates_loop_matches_its_ddp():
    for precision, tolerance in (("no", 2e-6), ("bf16", 1e-3)):
        given = {"gradient_accumulation_steps": 2, "mixed_precision": precision}
        expected = loop(accelerator(None, **given))
        for stage in (1, 2, 3):
            assert_same_weights(loop(accelerator({"stage": stage}, **given)), expected, tolerance)


@on_ranks(2)
def test_accelerates_loss_scaler_skips_the_steps_that_it_skips_under_ddp():
    def scaled(sharded):
        # Accelerate makes a scaler only on a GPU. This one overflows at first.
        each = accelerator(sharded, gradient_accumulation_steps=2)
        each.state._mixed_precision, each.native_amp = "fp16", True
        each.scaler = torch.amp.GradScaler("cpu", 2.0**24, backoff_factor=2.0**-10)
        return loop(each), each.scaler.get_scale()

    (actual, scale), (expected, expected_scale) = scaled({}), scaled(None)
    assert scale == expected_scale < 2.0**24
    assert_same_weights(actual, expected, 2e-4)


@on_ranks(2)
def test_state_moves_between_shardline_and_ddp(tmp_path):
    whole = loop(accelerator(None))
    for index, (saver, loader) in enumerate(
        [({}, {"stage": 1}), (None, {}), ({"gather_optimizer_state": True}, None)]
    ):
        loop(accelerator(saver), last=4, save=tmp_path / str(index))
        assert_same_weights(loop(accelerator(loader), first=4, load=tmp_path / str(index)), whole, 2e-6)
    with pytest.raises(KeyError):
        loop(accelerator(None), load=tmp_path / "0")
    narrow = {"precision": "bf16"}
    loop(accelerator(narrow), last=4, save=tmp_path / "bf16")
    assert_same_weights(
        loop(accelerator(narrow), first=4, load=tmp_path / "bf16"), loop(accelerator(narrow)), 0
    )


@pytest.mark.parametrize("optimizers", ["one", "two", "unprepared"])
@on_ranks(2)
def test_models_and_optimizers_may_be_prepared_in_any_grouping(optimizers, recwarn):
    def job(accelerator):
        nets = nn.Sequential(own_mlp(), own_mlp(5))
        first = accelerator.prepare(nets[0])
        average = copy.deepcopy(first)
        stepping = [adamw(nets)] if optimizers == "one" else [adamw(net) for net in nets]
        if optimizers != "unprepared":
            stepping = [accelerator.prepare(each) for each in stepping]
        second = accelerator.prepare_model(nets[1])
        for step in range(3):
            accelerator.backward(squared(lambda x: second(first(x)), accelerator.process_index, step))
            for each in stepping:
                each.step()
                each.zero_grad()
        return nn.ModuleList([nets, average])

    assert_same_weights(job(sharding := accelerator({})), job(accelerator(None)))
    assert any("trains under DDP" in str(each.message) for each in recwarn) == (optimizers == "unprepared")
    assert optimizers != "one" or len(sharding.engine.module) == 2


@pytest.mark.cpu
@on_ranks(1)
def test_a_single_process_gets_its_own_model_back():
    del os.environ["LOCAL_RANK"]
    alone = accelerator({})
    model, optimizer = alone.prepare(net := mlp(), adamw(net))
    reference_optimizer = adamw(reference := copy.deepcopy(net))
    for each, stepping in ((model, optimizer), (reference, reference_optimizer)):
        alone.backward(squared(each, 0, 0))
        stepping.step()
    assert model is net is alone.engine.module
    assert_same_weights(net, reference)


def fabric(strategy, **options):
    (made := lightning.Fabric(accelerator=ACCELERATOR, strategy=strategy, devices=2, **options)).launch()
    return made


def fabric_loop(fabric, folder, jointly=True):
    net = own_mlp()
    if jointly:
        model, optimizer = fabric.setup(net, adamw(net))
    else:
        model = fabric.setup_module(net)
        optimizer = fabric.setup_optimizers(adamw(model))
    for step in range(8):
        with fabric.no_backward_sync(model, enabled=step % 2 == 0):
            fabric.backward(squared(model, fabric.global_rank, step))
        if step % 2:
            fabric.clip_gradients(model, optimizer, max_norm=0.05)
            optimizer.step()
            optimizer.zero_grad()
        if step in (3, 5):
            (fabric.save if step == 3 else fabric.load)(
                folder / "saved", {"model": model, "optimizer": optimizer}
            )
    return net


@on_ranks(2)
def test_fabrics_loop_matches_its_ddp(tmp_path):
    for precision, tolerance in (("32-true", 2e-6), ("bf16-mixed", 1e-3), ("bf16-true", 1e-2)):
        expected = fabric_loop(fabric("ddp", precision=precision), tmp_path)
        for strategy, jointly in ((ShardlineStrategy(1, bucket_bytes=1024), True), ("shardline", False)):
            actual = fabric_loop(sharding := fabric(strategy, precision=precision), tmp_path, jointly)
            assert_same_weights(actual, expected, tolerance)
            assert isinstance(sharding.strategy, ShardlineStrategy)


def set_up(framework, net, **options):
    """The model, the optimizer, the engine, and one of the framework's collectives."""
    if framework == "fabric":
        made = fabric(ShardlineStrategy(**options))
        return *made.setup(net, adamw(net)), made.strategy.engine, made.barrier
    made = accelerator(options)
    return *made.prepare(net, adamw(net)), made.engine, made.wait_for_everyone


@pytest.mark.parametrize("framework", ["accelerate", "fabric"])
@on_ranks(2)
def test_the_profiler_the_guard_and_named_faults_work_through_it(framework):
    model, optimizer, engine, _ = set_up(framework, mlp())
    with engine.profile() as profile:
        squared(model, engine.world.rank, 0).backward()
        optimizer.step()
    assert profile.summary().steps == 1 and profile.summary().communication_ms > 0

    stray, net = nn.Linear(16, 16, device="meta"), mlp()
    net.register_forward_pre_hook(lambda _, inputs: stray(*inputs))
    model, _, engine, barrier = set_up(framework, net, timeout=2)
    with pytest.raises(shardline.PlacementError, match="is on meta, and reached aten::linear"):
        model(batch(0, 0))
    with ending_in(shardline.RankError, "rank 1 stalled"):
        time.sleep(4 * engine.world.rank)
        barrier()


@on_ranks(2)
def test_local_sgd_is_refused_before_it_steps():
    made = accelerator({})
    model, optimizer = made.prepare(net := mlp(), adamw(net))
    before = copy.deepcopy(net)
    with pytest.raises(shardline.Error, match="LocalSGD"), LocalSGD(made, model, 2):
        made.backward(squared(model, made.process_index, 0))
        optimizer.step()
    assert_same_weights(net, before, 0)


@on_ranks(2)
def test_an_accelerator_is_pickled_and_frees_its_engine():
    gc.disable()
    made = accelerator({"stage": 3})
    for passes_them in (True, False):
        net = mlp()
        model, optimizer = made.prepare(net, adamw(net))
        copied, engine = pickle.loads(pickle.dumps(made)), weakref.ref(made.engine)
        assert copied.engine is None and copied.gather(torch.ones(1, device=made.device)).tolist() == [1, 1]
        if passes_them:
            model, optimizer = made.free_memory(model, optimizer)
        else:
            del model, optimizer
            made.free_memory()
        assert engine() is None


@pytest.mark.cpu
@on_ranks(2)
def test_what_would_train_wrongly_is_refused():
    with pytest.raises(ValueError, match="started 2 ranks, but Accelerate sees 1"):
        Accelerator()
    accelerate.state.AcceleratorState._reset_state(True)
    with pytest.raises(ValueError, match='mixed_precision="fp16"'):
        accelerator({"precision": "fp16"})
    with pytest.raises(TypeError, match="stag is no option"):
        ShardlineStrategy(stag=1)


@pytest.mark.cpu
def test_it_trains_under_accelerate_launch(tmp_path):
    (tmp_path / "train.py").write_text("""
import torch
from shardline.accelerate import Accelerator

accelerator = Accelerator(cpu=True)
net = torch.nn.Linear(1, 1, bias=False)
torch.nn.init.zeros_(net.weight)
model, optimizer = accelerator.prepare(net, torch.optim.SGD(net.parameters(), 1))
accelerator.backward(model(torch.tensor([1.0 + accelerator.process_index])).sum())
optimizer.step()
accelerator.print(net.weight.item(), accelerator.engine.world.size)
""")
    launch = [sys.executable, "-m", "accelerate.commands.launch", "--multi_gpu", "--num_processes=2"]
    address = ["--main_process_ip=127.0.0.1", f"--main_process_port={free_port()}"]
    assert run(*launch, *address, tmp_path / "train.py").stdout.split()[-2:] == ["-1.5", "2"]
