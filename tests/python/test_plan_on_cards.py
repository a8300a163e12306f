"""plan() beside torch's CUDA allocator. With -s, the first test prints its ratios."""

import os

import pytest
import torch
from torch import nn

import shardline
from support import ON_GPU, on_ranks
from workloads import KINDS, built, experts, on_text, predicted_over_real

pytestmark = [pytest.mark.cards, pytest.mark.skipif(not ON_GPU, reason="needs a CUDA allocator")]

WAYS = [(False, False), (True, True), *([(False, True), (True, False)] * bool(os.environ.get("FULL")))]


@pytest.mark.parametrize(("checkpointing", "lora"), WAYS)
@pytest.mark.parametrize("kind", KINDS)
@on_ranks(2)
def test_the_peak_is_predicted_within_a_tenth(kind, checkpointing, lora):
    for options in ({}, {"stage": 3, "precision": "bf16"}):
        ratio = predicted_over_real(built(kind, checkpointing, lora), KINDS[kind][1], **options)
        print(f"{kind} {checkpointing=} {lora=} {options} {ratio:.3f}")
        assert ratio == pytest.approx(1, abs=0.1)


@on_ranks(1)
def test_experts_in_a_loop_are_bounded():
    assert 0.97 < predicted_over_real(experts(experts_implementation="eager"), on_text) < 1.1


@on_ranks(1)
def test_autocast_is_predicted_as_cuda_runs_it():
    def loss(model):
        with torch.autocast("cuda", torch.bfloat16):
            return KINDS["unet"][1](model)

    assert predicted_over_real(built("unet"), loss) == pytest.approx(1, abs=0.05)


@pytest.mark.parametrize(
    ("optimizer", "options"),
    [
        (torch.optim.AdamW, {}),
        (torch.optim.AdamW, {"stage": 3, "offload": "all"}),
        (torch.optim.AdamW, {"stage": 3, "precision": "bf16", "state_bits": 8, "gradient_bits": 16}),
        (torch.optim.SGD, {"stage": 1}),
        (torch.optim.RMSprop, {}),
        (torch.optim.Adafactor, {"precision": "bf16"}),
    ],
)
@on_ranks(2)
def test_a_model_that_outweighs_its_batch_is_predicted_too(optimizer, options):
    model = nn.Sequential(*(nn.Linear(512, 512) for _ in range(32)))
    ratio = predicted_over_real(
        model, lambda model: model(torch.ones(64, 512)).float().sum(), optimizer, **options
    )
    print(f"{optimizer.__name__} {options} {ratio:.3f}")
    assert 0.95 < ratio < 1.1


@pytest.mark.parametrize("kind", ["dense", "vision"])
@on_ranks(2)
def test_the_advice_trains_in_the_memory_that_it_was_given(kind):
    model, loss = built(kind), KINDS[kind][1]
    # Stand-in cards need nothing for CUDA, but the allocator's segments are large beside these models.
    memory = shardline.plan(model, loss, 2).activations // 2 + 40_000_000
    plan = shardline.plan(model, loss, 2, memory, allowance="40MB")
    assert not plan.fits and "checkpointing" in plan.advice
    names = {"shardline": shardline, "model": model, "optimizer": torch.optim.AdamW(model.parameters())}
    exec(plan.advice, names)
    torch.cuda.set_per_process_memory_fraction(memory / torch.cuda.mem_get_info()[1])
    for _ in range(2):
        names["engine"].backward(loss(names["engine"]))
        assert names["engine"].step().applied
