"""What training scripts do to gradients, optimizer state and weights, against one process."""

import copy
import io
import warnings

import pytest
import torch
from torch import nn

import shardline
from support import adamw, assert_same_weights, batch, ending_in, mlp, on_ranks, squared, train, wrap

pytestmark = pytest.mark.parametrize("stage", [1, 2, 3])


def assert_loop_matches(stage, step, make=adamw, model=mlp):
    """`step(model, optimizer, backward, index)` is the body of a plain loop. What it returns is compared."""
    world, runs = shardline.init(), []
    start = model()
    for sharded in (True, False):
        net = copy.deepcopy(start).to(world.device)
        optimizer, seen = make(net), []
        forward = shardline.ShardedEngine(net, optimizer, stage, bucket_bytes=1024) if sharded else net
        ranks = [world.rank] if sharded else range(world.size)
        for index in range(5):

            def backward(scale=lambda loss: loss, index=index, forward=forward, ranks=ranks):
                for rank in ranks:
                    scale(squared(lambda x: forward(x.to(world.device)), rank, index) / len(ranks)).backward()

            seen.append(step(net, optimizer, backward, index))
            optimizer.zero_grad()
        runs.append((net, seen))
    assert_same_weights(runs[0][0], runs[1][0])
    torch.testing.assert_close(runs[0][1], runs[1][1], atol=2e-5, rtol=1e-4, check_device=False)


def before_step(habit):
    def step(model, optimizer, backward, index):
        backward()
        seen = habit(model)
        optimizer.step()
        return seen

    return step


def after_step(habit):
    def step(model, optimizer, backward, index):
        backward()
        optimizer.step()
        return habit(model, optimizer) if index in (1, 2) else None

    return step


@on_ranks(2)
def test_gradients_are_read_clipped_and_edited(stage):
    warnings.simplefilter("error", UserWarning)

    def centralise(model):
        model[0].weight.grad -= model[0].weight.grad.mean(1, keepdim=True)

    def mask(model):
        model[2].weight.grad.data[:, ::2] = 0

    for habit in (
        lambda m: nn.utils.clip_grad_norm_(m.parameters(), 0.1),
        lambda m: nn.utils.clip_grad_norm_(m.parameters(), 0.01, "inf", foreach=True),
        lambda m: nn.utils.clip_grad_norm_(m[0].parameters(), 0.1, 3),
        lambda m: nn.utils.clip_grad_value_(m.parameters(), 0.01),
        lambda m: torch.cat([p.grad.flatten() for p in m.parameters()]),
        lambda m: [bool(p.grad.isfinite().all()) for p in m.parameters()],
        lambda m: m[0].bias.grad.tolist(),
        centralise,
        mask,
    ):
        assert_loop_matches(stage, before_step(habit))


@on_ranks(2)
def test_a_grad_scaler_unscales_skips_and_backs_off(stage):
    for fused in (False, True):
        for clips in (False, True):
            scalers = {}

            def step(model, optimizer, backward, index, scalers=scalers, clips=clips):
                scaler = scalers.setdefault(model, torch.amp.GradScaler(shardline.init().device.type))
                backward(lambda loss: scaler.scale(loss) * (torch.inf if index == 2 else 1))
                if clips:
                    scaler.unscale_(optimizer)
                    nn.utils.clip_grad_norm_(model.parameters(), 0.1)
                scaler.step(optimizer)
                scaler.update()
                return scaler.get_scale()

            assert_loop_matches(stage, step, lambda m, fused=fused: adamw(m, fused=fused))


@on_ranks(2)
def test_state_is_read_cleared_replaced_and_edited(stage):
    def replace(model, optimizer):
        state = optimizer.state[model[0].weight]
        state["exp_avg"] = torch.ones_like(model[0].weight) / 100
        state["step"].fill_(7)
        state["mine"] = 3

    def rewind(model, optimizer):
        saved = copy.deepcopy(optimizer.state_dict())
        optimizer.state.clear()
        optimizer.load_state_dict(saved)
        return copy.deepcopy(saved["state"])

    for make in (adamw, lambda m: torch.optim.RAdam(m.parameters(), 1e-2, eps=1e-2)):
        for habit in (
            lambda m, o: o.state.clear(),
            lambda m, o: o.state.pop(m[2].bias) and None,
            lambda m, o: setattr(o, "state", type(o.state)(dict)),
            lambda m, o: [state["exp_avg"].mul_(0.5).abs().mean() for state in o.state.values()],
            replace,
            rewind,
        ):
            assert_loop_matches(stage, after_step(habit), make)


@on_ranks(2)
def test_a_state_dict_from_16_bits_is_what_a_plain_optimizer_loads(stage):
    engine = wrap(mlp(), stage=stage, precision="bf16")
    train(engine, range(2))
    file = io.BytesIO()
    torch.save({"model": engine.master_weights(), "optimizer": engine.optimizer.state_dict()}, file)
    saved = torch.load(io.BytesIO(file.getvalue()))
    plain = mlp()
    plain.load_state_dict(saved["model"])
    optimizer = adamw(plain)
    optimizer.load_state_dict(saved["optimizer"])
    assert all(state["step"] == 2 for state in optimizer.state.values())
    moment = engine.optimizer.state[engine.module[0].weight]["exp_avg"]
    assert torch.equal(optimizer.state[plain[0].weight]["exp_avg"], moment.cpu()) and moment.any()


@on_ranks(2)
def test_a_state_dict_on_rank_0_alone_names_the_fix(stage):
    engine = wrap(mlp(), stage=stage)
    train(engine, [0])
    with ending_in(shardline.RankError, "on all ranks, and keep only the writing"):
        engine.optimizer.state_dict() if engine.world.rank == 0 else train(engine, [1])


@on_ranks(2)
def test_hooks_new_groups_and_swapped_weights(stage):
    def hooked(model, optimizer, backward, index):
        def halve(*_):
            model[0].weight.grad.mul_(0.5)

        with optimizer.register_step_pre_hook(halve):
            backward()
            optimizer.step()

    def grown(model, optimizer, backward, index):
        model[2].requires_grad_(index >= 2)
        if index == 2:
            optimizer.add_param_group({"params": model[2].parameters(), "lr": 0.03})
        backward()
        optimizer.step()

    def evaluate_an_average(model, optimizer):
        kept = [p.data for p in model.parameters()]
        for p in model.parameters():
            p.data = p.data / 2
        loss = squared(lambda x: model(x.to(kept[0].device)), 0, 0).detach()
        for p, data in zip(model.parameters(), kept, strict=True):
            p.data = data
        return loss

    assert_loop_matches(stage, hooked)
    assert_loop_matches(stage, grown, lambda m: adamw(m[0]))
    assert_loop_matches(stage, after_step(evaluate_an_average))


@on_ranks(2)
def test_what_cannot_match_one_process_warns_or_throws(stage):
    class Scaled(nn.Linear):
        def __init__(self):
            super().__init__(16, 16)
            self.register_buffer("mixer", torch.eye(16))

        def forward(self, x, timesteps=None):
            return super().forward(x) if timesteps is not None else super().forward(x) @ self.mixer

    engine = wrap(Scaled(), stage=stage, precision="bf16")
    with pytest.warns(UserWarning, match="timesteps"):
        engine(batch(0, 0), timesteps=torch.tensor([997.0, 998.0]))
    with pytest.raises(shardline.Error, match="mixer"):
        engine(batch(0, 0))

    model = mlp()
    engine = shardline.ShardedEngine(model, adamw(model[0]), stage, "bf16")
    with pytest.warns(UserWarning, match=r"2\.weight is trainable, but in no optimizer"):
        train(engine, [0])

    engine = wrap(mlp(), stage=stage)
    with pytest.warns(UserWarning, match="zero_grad"):
        for step in range(2):
            squared(engine, 0, step).backward()
            engine.optimizer.step()

    engine = wrap(nn.Embedding(8, 4, max_norm=0.5), stage=stage)
    engine.backward(engine(torch.tensor([engine.world.rank])).sum())
    with pytest.raises(shardline.RankError, match="max_norm"):
        engine.step()


@on_ranks(2)
def test_an_ignored_parameter_keeps_its_dtype_and_is_synchronised_with_a_warning(stage):
    model = mlp()
    nn.init.constant_(model[2].bias, shardline.init().rank)
    with pytest.warns(UserWarning, match=r"2\.bias differs"):
        wrap(model, stage=stage, precision="bf16", ignore=[model[2]])
    assert (model[0].bias.dtype, model[2].bias.dtype) == (torch.bfloat16, torch.float32)
    assert not model[2].bias.any()


@on_ranks(2)
def test_require_backward_grad_sync_saves_the_traffic_that_no_sync_does(stage):
    engine = wrap(mlp(), stage=stage)
    counts = []
    for required in (True, False):
        with torch.profiler.profile() as profile:
            for micro in range(3):
                engine.require_backward_grad_sync = required or micro == 2
                squared(engine, 0, micro).backward()
            engine.step()
        counts.append(sum(event.name == "shardline::reduce_scatter" for event in profile.events()))
    assert counts[0] == counts[1] * (3 if stage == 1 else 1) > 0


@on_ranks(2)
def test_tying_two_weights_after_wrapping_is_refused_and_a_clone_is_taken(stage):
    model = nn.Sequential(nn.Linear(16, 16), nn.Linear(16, 16))
    engine = wrap(model, stage=stage)
    model[0].weight.data = model[1].weight.data
    with pytest.raises(ValueError, match=r"0\.weight and 1\.weight are now .* same memory"):
        train(engine, [0])
    model[0].weight.data = model[1].weight.data.clone()
    assert engine.step().applied


@on_ranks(2)
def test_a_post_accumulate_hook_warns_when_it_cannot_see_the_sum(stage):
    warnings.simplefilter("error", UserWarning)
    model = mlp()
    engine = wrap(model, stage=stage)
    model[0].bias.register_post_accumulate_grad_hook(lambda _: None)
    train(engine, [0, 1])
    engine.backward(squared(engine, 0, 0))
    with pytest.warns(UserWarning, match=r"0\.bias has a post-accumulate hook"):
        engine.backward(squared(engine, 0, 1))
