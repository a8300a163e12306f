import concurrent.futures
import contextlib
import copy
import gc
import json
import warnings
import weakref
from datetime import timedelta

import pytest
import torch
from torch import nn
from torch._dynamo.utils import counters
from torch.utils.checkpoint import checkpoint

import shardline
from support import (
    adamw,
    assert_matches_one_process,
    assert_same_weights,
    batch,
    ending_in,
    mlp,
    on_ranks,
    plain_step,
    squared,
    train,
    wrap,
)

pytestmark = pytest.mark.cards

both_stages = pytest.mark.parametrize("stage", [1, 2])


@both_stages
@on_ranks(2)
def test_a_ddp_loop_with_a_scheduler_and_no_sync_keeps_working(stage):
    warnings.simplefilter("error", UserWarning)
    model = mlp()
    reference = copy.deepcopy(model)
    optimizers = [adamw(model), adamw(reference)]
    schedulers = [
        torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.05, total_steps=9) for optimizer in optimizers
    ]
    engine = shardline.ShardedEngine(model, optimizers[0], stage, bucket_bytes=1024)
    for step in range(4):
        squared(engine, 9, 9).backward()
        (model if step % 2 else optimizers[0]).zero_grad(set_to_none=step < 2)
        for micro in (0, 1):
            with contextlib.nullcontext() if micro else engine.no_sync():
                squared(engine, engine.world.rank, 2 * step + micro).backward()
        optimizers[0].step()
        plain_step(
            reference, optimizers[1], step, lambda m, r, s: squared(m, r, 2 * s) + squared(m, r, 2 * s + 1)
        )
        for scheduler in schedulers:
            scheduler.step()
    assert_same_weights(model, reference)


@on_ranks(2)
def test_optimizer_options_match_one_process():
    for optimizer in (
        lambda m: adamw(m, maximize=True, fused=True),
        lambda m: torch.optim.Adam(m.parameters(), torch.tensor(1e-2), eps=1e-2, weight_decay=0.1),
        lambda m: torch.optim.Adam(
            m.parameters(), 1e-2, eps=1e-2, weight_decay=0.1, decoupled_weight_decay=True
        ),
        lambda m: torch.optim.SGD(
            m.parameters(), 0.1, momentum=0.9, dampening=0.3, maximize=True, foreach=True
        ),
    ):
        assert_matches_one_process(mlp(), optimizer=optimizer)


@on_ranks(2)
def test_optimizer_state_is_adopted_before_or_after_wrapping_and_closures_run():
    reference = mlp()
    reference_optimizer = adamw(reference)
    plain_step(reference, reference_optimizer, 0)
    engines = []
    for early in (True, False):
        model = copy.deepcopy(reference)
        optimizer = adamw(model)
        engine = None if early else shardline.ShardedEngine(model, optimizer)
        optimizer.load_state_dict(copy.deepcopy(reference_optimizer.state_dict()))
        engines.append(engine or shardline.ShardedEngine(model, optimizer))
    plain_step(reference, reference_optimizer, 1)
    for engine in engines:
        assert engine.optimizer.step(lambda e=engine: squared(e, e.world.rank, 1).backward() or 7) == 7
        assert_same_weights(engine.module, reference)


@on_ranks(1)
def test_bad_arguments_are_refused_by_name():
    model = mlp()
    for optimizer, options, phrase in (
        (torch.optim.LBFGS(model.parameters()), {}, "LBFGS"),
        (adamw(model), {"ignore": [nn.Tanh()]}, "engine.ignore"),
        (adamw(model), {"precision": "fp8"}, "fp32, bf16 or fp16"),
        (adamw(model), {"stage": 1.5}, "stage"),
        (adamw(model), {"timeout": 0}, "timeout"),
    ):
        with pytest.raises(ValueError, match=phrase):
            shardline.ShardedEngine(model, optimizer, **options)


@on_ranks(1)
def test_options_are_taken_as_people_write_them():
    for precision in ("BF16", "bfloat16", torch.bfloat16):
        model = mlp()
        wrap(model, precision=precision, timeout=timedelta(minutes=1), ignore=None, bucket_bytes="64MB")
        assert model[0].weight.dtype == torch.bfloat16
    with pytest.warns(UserWarning, match='"25MB"'):
        wrap(mlp(), bucket_bytes=25)


class Recomputed(nn.Module):
    def __init__(self, reentrant):
        super().__init__()
        self.layers, self.reentrant = nn.ModuleList(nn.Linear(16, 16) for _ in range(3)), reentrant

    def forward(self, x):
        x = x.detach().requires_grad_()
        for index in (0, 1, 2, 1):
            x = checkpoint(self.layers[index], x, use_reentrant=self.reentrant).tanh()
        return x


@both_stages
@on_ranks(2)
def test_checkpointing_with_a_shared_layer_matches_with_either_linear(stage):
    for reentrant in (True, False):
        assert_matches_one_process(Recomputed(reentrant), stage=stage)
        assert_matches_one_process(Recomputed(reentrant), stage=stage, prepare=shardline.switch_linear)


@on_ranks(1)
def test_the_users_gradient_hooks_still_see_real_gradients():
    model, seen = shardline.switch_linear(mlp()), []
    reference = copy.deepcopy(model)
    engine = wrap(model, bucket_bytes=1 << 20)
    model[0].weight.register_hook(lambda gradient: seen.append(gradient.cpu()))
    model[2].weight.register_post_accumulate_grad_hook(lambda weight: seen.append(weight.grad.cpu()))
    train(engine, [0])
    squared(reference, 0, 0).backward()
    torch.testing.assert_close(seen, [reference[2].weight.grad, reference[0].weight.grad])


@pytest.mark.parametrize("overlap", ["auto", "full"])
@on_ranks(2)
def test_torch_compile_matches_one_process(overlap):
    graphs = []

    def counting(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    def compile_inside(engine):
        engine.module = torch.compile(engine.module, backend=counting, fullgraph=True)
        return engine

    for prepare in (compile_inside, lambda engine: torch.compile(engine, backend=counting)):
        graphs.clear()
        torch.compiler.reset()
        assert_matches_one_process(mlp(), prepare=prepare, overlap=overlap)
        assert 1 <= len(graphs) <= 2


@pytest.mark.cpu
@on_ranks(2)
def test_inductor_matches_one_process():
    torch._inductor.config.compile_threads = 1
    assert_matches_one_process(mlp(), prepare=torch.compile, overlap="full")
    assert torch._inductor.metrics.generated_kernel_count + counters["inductor"]["fxgraph_cache_hit"] > 0


@pytest.mark.cpu
@pytest.mark.skipif(not shardline._core.SEES_POINTERS, reason="this torch has no storage callback")
@on_ranks(1)
def test_inductors_kernels_set_off_the_storage_callback_that_full_overlap_rests_on():
    torch._inductor.config.compile_threads = 1
    compiled, values = torch.compile(torch.tanh), torch.ones(8, device=shardline.init().device)
    compiled(values)
    lazy = values._lazy_clone()  # copy-on-write is the same callback
    compiled(lazy)
    assert not torch._C._is_cow_tensor(lazy)


@on_ranks(2)
def test_an_lstm_that_flattens_its_parameters_matches_one_process():
    class Recurrent(nn.LSTM):
        def forward(self, x):
            self.flatten_parameters()
            return super().forward(x)[0]

    assert_matches_one_process(Recurrent(16, 24, 2))


@on_ranks(1)
def test_a_dropped_engine_is_freed_and_its_optimizer_says_so():
    model = mlp()
    model.owner = [wrap(model)]  # a cycle, as under Lightning
    train(model.owner[0], [0])
    collected = weakref.ref(model.owner[0])
    del model
    gc.collect()
    assert collected() is None

    engine = wrap(mlp())
    optimizer = engine.optimizer
    del engine
    with pytest.raises(shardline.Error, match="dropped"):
        optimizer.step()


@on_ranks(2)
def test_the_profile_reports_and_shows_in_torch_profiler(tmp_path):
    engine = wrap(mlp())
    with torch.profiler.profile() as theirs, engine.profile() as profile:
        train(engine, range(3))
        with pytest.raises(shardline.Error, match="has not ended"):
            profile.summary()
    assert {"shardline::reduce_scatter", "shardline::all_gather"} <= {event.name for event in theirs.events()}
    assert profile.summary().steps == 3 and "exposed" in str(profile.summary())
    profile.write_trace(tmp_path / "trace.json")
    assert {event["pid"] for event in json.loads((tmp_path / "trace.json").read_text())["traceEvents"]} == {
        0,
        1,
    }
    held = engine.memory()
    weights = sum(parameter.nbytes for parameter in engine.parameters())
    assert (held.parameters, held.gradients, held.optimizer) == pytest.approx(
        (weights, weights / 2, weights), rel=0.1
    )
    assert shardline.estimate(7.5e9, ranks=64, precision="bf16").parameters == pytest.approx(15e9, rel=1e-4)


@on_ranks(2)
def test_run_once_and_torch_distributed_are_ready():
    world = shardline.init()
    assert world.run_once(lambda: "fetched") == ("fetched" if world.rank == 0 else None)
    with pytest.raises(shardline.RankError if world.rank else ZeroDivisionError, match="division by zero"):
        world.run_once(lambda: 1 / 0)
    total = batch(0, 0) * (1 + world.rank)
    torch.distributed.all_reduce(total)
    torch.testing.assert_close(total, 3 * batch(0, 0))


@on_ranks(2)
def test_an_infinite_weight_stays_infinite_and_a_huge_option_is_refused_by_name():
    for options in ({}, {"precision": "bf16", "state_bits": 8}):
        model = nn.Sequential(mlp(), nn.Softmax(-1))
        model[0][2].bias.data[3] = -torch.inf
        train(wrap(model, **options), range(2))
        assert model[0][2].bias[3] == -torch.inf and model[0][0].weight.isfinite().all()
    with pytest.raises(ValueError, match=r"audit_steps=10+ is out of range"):
        wrap(mlp(), audit_steps=10**30)


@pytest.mark.cpu
@on_ranks(3)
def test_a_deep_copy_waits_for_the_gathers():
    engine = wrap(model := mlp(), overlap="full")
    state = model.state_dict()
    for step in range(20):
        train(engine, [step])
        torch.testing.assert_close(copy.deepcopy(state), engine.master_weights(), atol=0, rtol=0)


@pytest.mark.cpu
@on_ranks(2)
def test_two_engines_on_two_threads_end():
    def work(engine):
        with pytest.raises(shardline.RankError, match=r"another thread|another engine|same calls|same order"):
            for step in range(1000):
                train(engine, [step])

    with concurrent.futures.ThreadPoolExecutor() as pool:
        list(pool.map(work, [wrap(mlp(), timeout=5), wrap(mlp(), timeout=5)]))
    with ending_in(shardline.RankError, "rank"):
        shardline.init().barrier()
