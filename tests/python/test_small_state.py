"""state_bits=8 and gradient_bits=16 from Python, and other libraries' 8-bit optimizers."""

import copy
import gc

import bitsandbytes
import pytest
import torch
from torch import nn
from torchao.optim import AdamW8bit
from transformers import Trainer

import shardline
from support import BUILD, ROOT, adamw, assert_matches_one_process, mlp, on_ranks, run, squared, train, wrap
from test_trainer import assert_same_run, llama, ours, trained

pytestmark = pytest.mark.cards

SMALL = {"state_bits": 8, "gradient_bits": 16}


@on_ranks(2)
def test_the_stock_state_dict_resumes_exactly_and_a_plain_optimizer_loads_it():
    first = wrap(mlp(), **SMALL, stage=3, offload="all")
    train(first, range(2))
    saved, plain = first.optimizer.state_dict(), mlp()
    plain.load_state_dict(first.module.state_dict())
    (optimizer := adamw(plain)).load_state_dict(saved)
    assert saved["state"][0]["exp_avg"].dtype == torch.float32 and saved["state"][0]["exp_avg_sq"].all()
    second = shardline.ShardedEngine(plain, optimizer, **SMALL)
    for engine in (first, second):
        train(engine, range(2, 5))
    torch.testing.assert_close(first.master_weights(), second.master_weights(), atol=0, rtol=0)


@on_ranks(2)
def test_state_is_edited_in_place_and_stays_small_when_its_engine_is_dropped():
    engine = wrap(model := mlp(), **SMALL, precision="bf16")
    train(engine, range(2))
    optimizer, state = engine.optimizer, engine.optimizer.state[model[0].weight]
    expected = optimizer.state_dict()["state"]
    state["exp_avg"].mul_(0.5)
    state["exp_avg_sq"][3] = 0
    expected[0]["exp_avg"].mul_(0.5)
    expected[0]["exp_avg_sq"][3] = 0
    torch.testing.assert_close(optimizer.state_dict()["state"], expected, atol=0, rtol=0)
    del engine
    gc.collect()
    wide = shardline.ShardedEngine(model, optimizer, precision="bf16")
    torch.testing.assert_close(wide.optimizer.state_dict()["state"], expected, atol=0, rtol=0)


@pytest.mark.parametrize("rule", ["fused", "by slice", "by tensor"])
@on_ranks(2)
def test_narrow_gradients_are_read_clipped_and_edited_under_every_rule(rule):
    start, seen = mlp(), []
    for bits in (32, 16):
        engine = wrap(model := copy.deepcopy(start), gradient_bits=bits, rule=rule)
        for micro in range(2):
            squared(engine, engine.world.rank, micro).backward()
            norm = nn.utils.clip_grad_norm_(model.parameters(), 0.123)
        model[0].weight.grad.clamp_(-0.004, 0.004)
        model[2].bias.grad[1] = 0.25
        gradients = [each.grad.clone() for each in model.parameters()]
        engine.optimizer.step()
        seen.append((norm, gradients, engine.master_weights()))
    torch.testing.assert_close(*seen, atol=1e-4, rtol=1e-2)


def pinned_engine(scale):
    """tests/data/version5 is this with a scale of 1, saved on two ranks with its state beside it as extra."""
    model = nn.Sequential(nn.Linear(16, 13), nn.Linear(13, 16))
    for parameter in model.parameters():
        parameter.data = torch.arange(parameter.numel()).sin().view_as(parameter) * scale / 4
    return wrap(model, **SMALL, precision="bf16")


@pytest.mark.both
@on_ranks(3)
def test_a_pinned_checkpoint_of_small_state_still_has_its_values():
    engine = pinned_engine(3)
    expected = engine.load(ROOT / "tests/data/version5")
    values = {"weights": engine.master_weights(), "state": engine.optimizer.state_dict()["state"]}
    torch.testing.assert_close(values, expected, atol=0, rtol=0)


def test_plan_counts_seven_bytes():
    flags = [
        "--params=7B",
        "--precision=bf16",
        "--stage=3",
        "--state-bits=8",
        "--gradient-bits=16",
        "--memory=80GB",
    ]
    output = run(BUILD / "bin/shardline", "plan", *flags).stdout
    assert (
        "49.9 GB" in output
        and 'yes, with stage=3, precision="bf16", state_bits=8, gradient_bits=16' in output
    )


@pytest.mark.cpu
@pytest.mark.parametrize("kind", [bitsandbytes.optim.AdamW8bit, AdamW8bit], ids=["bitsandbytes", "torchao"])
@on_ranks(2)
def test_other_libraries_keep_their_own_result_with_partitioned_state(kind):
    torch.compiler.set_stance("force_eager")

    def model():
        return nn.Sequential(nn.Linear(16, 512), nn.Tanh(), nn.Linear(512, 16))

    def optimizer(model):
        return kind(model.parameters(), 1e-3, eps=1e-2)

    engines = []
    assert_matches_one_process(
        model(), optimizer=optimizer, prepare=lambda engine: engines.append(engine) or engine
    )
    assert 0 < engines[0].memory().optimizer < 4 * 16 * 512
    with pytest.raises(ValueError, match=r"state_bits=8.*AdamW8bit.*Use torch's"):
        shardline.ShardedEngine(net := model(), optimizer(net), state_bits=8)


@pytest.mark.cpu
@on_ranks(2)
def test_trainers_adamw_8bit_matches_its_ddp_and_resumes(tmp_path):
    def trained_with(kind, folder, **options):
        return trained(
            kind, tmp_path / folder, llama(vocabulary=256, head_dim=64), optim="adamw_8bit", **options
        )

    expected = trained_with(Trainer, "ddp")
    assert_same_run(trained_with(ours(stage=3), "a"), expected, 1e-3)
    assert_same_run(trained_with(ours(), "b", resume=str(tmp_path / "a/checkpoint-2")), expected, 1e-3)
    with pytest.raises(ValueError, match=r"state_bits=8.*adamw_torch"):
        trained_with(ours(state_bits=8), "c")
