"""Weights alone, against the libraries that write and read them for everyone else."""

import json
import re

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn
from transformers import AutoModelForCausalLM, GPT2Config, GPT2LMHeadModel

import shardline
from support import BUILD, Counting, assert_same_weights, mlp, on_ranks, run, train, wrap

SHARDLINE = BUILD / "bin/shardline"


def tied_gpt():
    return GPT2LMHeadModel(GPT2Config(n_layer=2, n_embd=32, n_head=2, vocab_size=2000, n_positions=16))


def counted(source):
    return int(re.search(r"parameters +(\d+)", run(SHARDLINE, "inspect", source).stdout)[1])


@on_ranks(1)
def test_what_save_pretrained_writes_is_loaded_and_counted(tmp_path):
    model = tied_gpt()
    model.save_pretrained(tmp_path / "split", max_shard_size="100KB")
    model.transformer.save_pretrained(tmp_path / "base")
    with_mask = model.state_dict() | {"transformer.h.0.attn.bias": torch.ones(1)}  # as on the hub
    save_file({f"_orig_mod.{name}": t.clone() for name, t in with_mask.items()}, tmp_path / "compiled")
    index = tmp_path / "split/model.safetensors.index.json"
    index.write_text(index.read_text(), encoding="utf-8-sig", newline="\r\n")
    for source in ("split", "base", "compiled"):
        other = tied_gpt()
        assert shardline.load_weights(other, tmp_path / source) == ([], [])
        assert_same_weights(other, model, 0)
    shardline.load_weights(other.transformer, index)
    assert counted(next(index.parent.glob("model-00002*"))) == model.num_parameters()

    layers = mlp()
    assert shardline.load_weights(layers, tmp_path / "base", strict=False) == tuple(
        layers.load_state_dict(
            dict(sorted(load_file(tmp_path / "base/model.safetensors").items())), strict=False
        )
    )


@on_ranks(2)
def test_from_pretrained_reads_an_export_that_replaced_any_earlier_form(tmp_path):
    world = shardline.init()
    world.run_once(lambda: tied_gpt().save_pretrained(tmp_path, max_shard_size="100KB"))
    for size in (None, "50KB", 100_000):
        engine = wrap(model := tied_gpt(), precision="bf16")
        engine.export(tmp_path, size)
        assert_same_weights(AutoModelForCausalLM.from_pretrained(tmp_path), model, 0)
        index = tmp_path / "model.safetensors.index.json"
        parts = set(json.loads(index.read_text())["weight_map"].values()) if size else {"model.safetensors"}
        assert {file.name for file in tmp_path.glob("*.safetensors")} == parts
        world.barrier()
    world.run_once(lambda: torch.testing.assert_close(counted(tmp_path), model.num_parameters()))


@on_ranks(1)
def test_every_narrow_dtype_agrees_with_the_safetensors_library(tmp_path):
    def holder(first):
        model = mlp()
        for name in ("float8_e4m3fnuz", "float8_e5m2fnuz", "float8_e8m0fnu", "float4_e2m1fn_x2"):
            raw = torch.arange(first, first + 6, dtype=torch.uint8).view(2, 3)
            model.register_buffer(name, raw.view(getattr(torch, name)))
        return model

    def raw(tensors):
        return {name: tensor.view(torch.uint8).tolist() for name, tensor in tensors.items()}

    save_file(theirs := holder(1).state_dict(), tmp_path / "theirs.safetensors")
    shardline.load_weights(model := holder(9), tmp_path / "theirs.safetensors")
    assert raw(model.state_dict()) == raw(theirs)
    run(SHARDLINE, "export", tmp_path / "theirs.safetensors", tmp_path / "ours.safetensors")
    assert raw(load_file(tmp_path / "ours.safetensors")) == raw(theirs)


@on_ranks(2)
def test_modules_extra_state_comes_back_from_a_checkpoint_and_an_export(tmp_path):
    def model(start):
        return nn.Sequential(
            Counting(torch.full((2,), start)), Counting({"n": start, "t": torch.tensor(start)})
        )

    def assert_restored(actual):
        torch.testing.assert_close([layer.state for layer in actual], [layer.state for layer in model(7)])

    engine = wrap(model(7))
    train(engine, [0])
    engine.save(tmp_path / "saved")
    engine.export(tmp_path / "model.safetensors")
    wrap(resumed := model(0)).load(tmp_path / "saved")
    assert_restored(resumed)
    for source in ("saved", "model.safetensors"):
        shardline.load_weights(plain := model(0), tmp_path / source)
        assert_restored(plain)
    assert load_file(tmp_path / "model.safetensors")["0._extra_state"].tolist() == [7, 7]

    stateless = wrap(nn.Sequential(nn.Linear(16, 16), nn.Linear(16, 16)))
    with pytest.raises(shardline.CheckpointError, match=r"no 0\._extra_state"):
        stateless.load(tmp_path / "saved")
    stateless.save(tmp_path / "saved")
    with pytest.warns(UserWarning, match=r"no 0\._extra_state and 1 more"):
        engine.load(tmp_path / "saved")


@pytest.mark.parametrize(
    ("options", "answer"),
    [
        ("--params=1B --memory=80GB", r'yes, with stage=1, precision="fp32"'),
        ("--params=7B --memory=80GB --ranks=8 --reserve=30GB", r'yes, with stage=2, precision="fp32"'),
        ("--params=7B --memory=80GB --ranks=8 --reserve=50GB", r'yes, with stage=3, precision="fp32"'),
        ("--params=7B --memory=40GB --precision=bf16", r"no\. .*\nIt fits on 3 ranks with stage=3"),
        ("--params=7B --memory=40GB --precision=bf16 --host-memory=256GB", r'yes, .*offload="all"'),
        ("--params=7B --memory=24GB --trainable=0.5%", r'yes, with stage=1, precision="bf16"'),
        ("--params=400B --memory=80GB --ranks=64", r"no\. .*\nMore ranks do not help"),
    ],
)
def test_plan_answers_whether_a_model_fits(options, answer):
    assert re.search(r"Will it fit\? " + answer, run(SHARDLINE, "plan", *options.split()).stdout)
