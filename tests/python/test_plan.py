"""shardline.plan() and `shardline plan --model`, with no card."""

import copy
import functools
import json
import random
import re
import threading
import warnings
from pathlib import Path

import peft
import pytest
import torch
import transformers
from torch import nn

import shardline
from support import BUILD, on_ranks, run
from workloads import KINDS, built, dense, experts, on_text

ROWS, WIDTH = 4096, 64
ACTIVATION = 4 * ROWS * WIDTH


def tower(depth=8):
    return nn.Sequential(
        *(
            nn.Sequential(nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH))
            for _ in range(depth)
        )
    )


def summed(model):
    return model(torch.randn(ROWS, WIDTH)).float().sum()


def test_activations_are_what_autograd_keeps():
    plan = shardline.plan(tower(), summed)
    # Each block keeps its input and two tensors of four times that size. Backward adds the gradient of one.
    assert plan.activations == pytest.approx((8 * 9 + 4) * ACTIVATION, rel=0.02)
    assert plan.peak == plan.weights + plan.gradients + plan.state + plan.scratch + plan.activations
    assert list(plan.modules)[:1] == ["*.*"] and plan.fits is None
    assert shardline.plan(tower(), summed, precision="bf16").activations < 0.52 * plan.activations


@pytest.mark.parametrize("kind", ["dense", "encoder-decoder", "unet"])
def test_nothing_changes_and_meta_gives_the_same(kind):
    model, loss = built(kind, lora=True).eval(), KINDS[kind][1]
    model.register_buffer("calls", torch.zeros(()))
    counter, scale = torch.zeros(()), torch.ones((), requires_grad=True)

    def counting(model):
        model.calls += 1
        counter.add_(random.random())
        return loss(model) * scale

    def everything():
        own = [(dict(vars(each)).keys(), each.training, len(each._forward_hooks)) for each in model.modules()]
        tensors = [(id(each), each.grad, each.requires_grad) for each in (*model.parameters(), scale)]
        return (
            own,
            tensors,
            torch.get_rng_state().tolist(),
            random.getstate(),
            model.calls.item(),
            counter.item(),
        )

    before, weights = everything(), copy.deepcopy(model.state_dict())
    plan = shardline.plan(model, counting, 2, "2GB")
    assert everything() == before
    torch.testing.assert_close(model.state_dict(), weights, atol=0, rtol=0)
    assert shardline.plan(model.to("meta"), counting, 2, "2 GB").activations == plan.activations


def test_a_loss_written_for_a_card_needs_none():
    def loss(model):
        with torch.autocast("cuda", torch.bfloat16):
            first = torch.randn(ROWS // 2, WIDTH, device="cuda:1")
            return model(torch.cat([first, torch.randn(ROWS // 2, WIDTH).cuda().to(0).to("cuda")])).sum()

    assert shardline.plan(tower(), loss).activations < 0.55 * shardline.plan(tower(), summed).activations


def test_a_slice_of_a_data_set_counts_as_the_slice():
    data = torch.zeros(100 * ROWS, WIDTH)
    batch, expected = data[:ROWS], shardline.plan(tower(), summed).activations
    for loss in (lambda model: model(batch).sum(), lambda model: model(data[:ROWS]).sum()):
        assert shardline.plan(tower(), loss).activations == pytest.approx(expected, rel=0.02)


def test_other_threads_compute_as_before():
    results = []

    def beside():
        torch.manual_seed(0)
        with torch.autocast("cpu"):
            x = torch.ones(1, 2, 8, 8).bfloat16()
            results.append(nn.functional.scaled_dot_product_attention(x, x, x).exp())

    def loss(model):
        (thread := threading.Thread(target=beside)).start()
        thread.join()
        return summed(model)

    shardline.plan(tower(), loss, precision="bf16")
    beside()
    assert (
        all(each.dtype == torch.bfloat16 and each.equal(results[-1]) for each in results) and len(results) > 1
    )


@pytest.mark.parametrize(
    "read", [lambda x: x.sum().item(), lambda x: x.tolist(), lambda x: bool(x.any()), torch.unique]
)
def test_reading_values_of_the_weights_is_refused_at_its_line(read):
    def loss(model):
        read(output := model(torch.ones(2, WIDTH)).long())
        return output

    with pytest.raises(
        ValueError, match=r"cannot be predicted.*depends on the weights.*test_plan.py, line \d+"
    ):
        shardline.plan(tower(), loss)


def test_masks_and_routers_get_a_stated_bound():
    def masked(model):
        rows = model[0](torch.ones(ROWS, WIDTH))
        return model[1:](rows[rows[:, 0] > 0]).sum()

    plan = shardline.plan(tower(), masked)
    assert plan.activations >= shardline.plan(tower(), summed).activations
    assert "taken to keep everything" in " ".join(str(plan).split())
    looped = shardline.plan(experts(experts_implementation="eager"), on_text)
    assert "spread evenly" in " ".join(str(looped).split()) and "evenly" not in str(
        shardline.plan(experts(), on_text)
    )


@pytest.mark.parametrize(
    "keeps",
    [
        lambda: torch.rand([]) > 0.5,
        lambda: torch.rand([]) < 0.9,
        lambda: torch.empty(1).uniform_() > 0.5,
        lambda: torch.bernoulli(torch.tensor(0.5)),
    ],
)
def test_layers_that_a_draw_may_drop_are_counted(keeps):
    def loss(model):
        x = model[0](torch.ones(ROWS, WIDTH))
        for block in model[1:]:
            x = block(x) if keeps() else x
        return x.sum()

    assert shardline.plan(tower(), loss).activations == pytest.approx(
        shardline.plan(tower(), summed).activations, rel=0.01
    )


def test_fake_tensors_leave_caches_and_others_that_are_kept_are_named():
    kept = []

    @functools.lru_cache
    def table(size):
        return torch.ones(size, size)

    def loss(model):
        return model(torch.ones(2, WIDTH)).sum() + table(8192).sum() + model[0][0].weight.data.sum()

    def keeping(model):
        kept.append(output := model(torch.ones(2, WIDTH)))
        return output.sum()

    with warnings.catch_warnings():
        warnings.simplefilter("error")
        shardline.plan(tower(), loss)
    assert table.cache_info().currsize == 0
    with pytest.warns(UserWarning, match=r"kept \d+ fake tensor.*shape \[2, 64\]"):
        shardline.plan(tower(), keeping)
    assert kept[0].isnan().all()


def test_the_advice_trains_what_from_pretrained_gives_and_repeats_the_options():
    model = peft.get_peft_model(dense().eval(), peft.LoraConfig(target_modules=["q_proj"]))
    memory = shardline.plan(model, on_text).activations // 2 + 10_000_000
    advice = shardline.plan(
        model, on_text, 1, memory, allowance=0, max_grad_norm=0.5, weights=Path("a'b")
    ).advice
    assert advice.startswith("model.train()\nmodel.activation_checkpointing_enable()")
    assert advice.endswith(""", max_grad_norm=0.5, weights="a'b")""")


def test_options_count_and_bad_ones_are_named():
    with torch.device("meta"):
        model, reference = dense(), dense()
    planned = functools.partial(shardline.plan, model, on_text, 2, precision="bf16")
    adam = planned()
    assert planned(optimizer=torch.optim.SGD(model.parameters(), momentum=0.9)).state == pytest.approx(
        adam.state * 6 / 10
    )
    assert planned(state_bits=8).state == pytest.approx(adam.state * 3.125 / 10, rel=0.01)
    assert planned(reference=reference).weights == pytest.approx(2 * adam.weights, rel=0.01)
    assert (
        planned(reference=reference, quantize="nf4").weights < 1.5 * adam.weights
        and reference.lm_head.weight.requires_grad
    )
    assert planned(offload="optimizer").host == 2 * adam.state
    for options, message in (
        ({"memory": 24}, "24GB"),
        ({"optimizer": "shampoo"}, "'shampoo' is not known"),
        ({"optimizer": "muon", "state_bits": 8}, "state_bits=8"),
        ({"stage": 4}, "stage must be"),
        ({"stag": 3}, "stag is no option"),
    ):
        with pytest.raises((ValueError, TypeError), match=message):
            planned(**options)
    with pytest.raises(ValueError, match="must return a tensor of one element"):
        shardline.plan(tower(), lambda model: model(torch.ones(2, WIDTH)))


@on_ranks(1)
def test_the_advice_runs_as_it_is_printed():
    plan = shardline.plan(model := tower(), summed, memory=30 * ACTIVATION, allowance=0)
    assert (
        not plan.fits
        and "The result stays the same" in str(plan)
        and plan.advice.splitlines()[0] in str(plan)
    )
    names = {
        "model": model,
        "optimizer": torch.optim.AdamW(model.parameters()),
        "shardline": shardline,
        "torch": torch,
    }
    exec(plan.advice, names)
    assert shardline.plan(model, summed, memory=30 * ACTIVATION, allowance=0).fits
    names["engine"].backward(summed(names["engine"]))
    assert names["engine"].step().applied


def command(*flags, check=True):
    result = run(BUILD / "bin/shardline", "plan", *flags, check=check)
    return " ".join((result.stdout if check else result.stderr).split())


LLAMA = {
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
}


def test_the_command_reads_an_adapter_on_a_four_bit_base(tmp_path):
    config = transformers.LlamaConfig(**LLAMA, max_position_embeddings=1 << 17).to_dict()
    config["quantization_config"] = {"quant_method": "bitsandbytes", "load_in_4bit": True}
    (base := tmp_path / "the base").mkdir()
    (base / "config.json").write_text(json.dumps(config), encoding="utf-8-sig")
    peft.LoraConfig(
        r=8, target_modules=["q_proj"], base_model_name_or_path=str(base), inference_mode=True
    ).save_pretrained(tmp_path)
    output = command(
        "--model", tmp_path, "--tokens", "8k", "--memory", "24 GiB", "--ranks", "2", "--reference", base
    )
    assert "8.0 B parameters, of which 2.1 M are trained" in output and "1 x 8,192 tokens" in output
    assert (
        'quantize="nf4")' in output and "ShardedEngine(reference, None" in output and "chunked loss" in output
    )
    assert (
        8192 <= int(re.search(r"longest sequence that fits has ([\d,]+)", output)[1].replace(",", "")) < 16384
    )


def test_the_command_takes_a_hub_id_and_refuses_what_it_cannot_plan(tmp_path):
    assert "81.9 M parameters" in command("--model", "distilbert/distilgpt2", "--memory", "8G")
    (tmp_path / "config.json").write_text('{"model_type": "llama", "num_hidden_layers": 1000000}')
    assert "over the limit of 1024" in command("--model", tmp_path, check=False)
    assert "need --model" in command("--params", "7B", "--lora", "16", check=False)
    assert "8192 or 8k" in command("--model", tmp_path, "--tokens", "8,5k", check=False)


def test_the_command_finds_the_largest_model():
    sizes = [
        float(each) for each in re.findall(r"([\d.]+) B", command("--tokens", "512", "--memory", "12GB"))
    ]
    assert sizes == sorted(sizes) and 2 < sizes[-2] < 6 < sizes[-1] < 16
