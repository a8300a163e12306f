"""Models that bitsandbytes or torchao have quantised."""

import copy

import bitsandbytes
import pytest
import torch
import transformers
from bitsandbytes.nn.parametrize import replace_parameter_4bit
from safetensors.torch import load_file, save_file
from torch import nn
from torchao.quantization import Int8WeightOnlyConfig, quantize_
from torchao.quantization.quantize_.workflows.nf4.nf4_tensor import to_nf4

import shardline
import test_trainer
from support import adamw, assert_same_weights, batch, on_ranks, plain_step, train, wrap
from test_quantize import with_lora

WIDTH = 512


def four_bits(**options):
    layer = bitsandbytes.nn.Linear4bit(WIDTH, WIDTH, False, torch.float32, quant_type="nf4", **options)
    return layer.to("cpu")


def linear(change):
    change(layer := nn.Linear(WIDTH, WIDTH, False).requires_grad_(False))
    return layer


class Nf4Linear(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(to_nf4(torch.randn(WIDTH, WIDTH) / 32), False)

    def forward(self, x):
        return x @ self.weight.get_original_weight().to(x.dtype).T


LAYERS = {
    "4 bits": four_bits,
    "4 bits in floats": lambda: four_bits(quant_storage=torch.float16, compress_statistics=False),
    "4 bits, parametrized": lambda: linear(lambda layer: replace_parameter_4bit(layer, "weight", True)),
    "8 bits": lambda: bitsandbytes.nn.Linear8bitLt(WIDTH, WIDTH, False, False).to("cpu"),
    "torchao int8": lambda: linear(lambda layer: quantize_(layer, Int8WeightOnlyConfig())),
    "torchao nf4": Nf4Linear,
}


def model_with(kind, seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(16, WIDTH), LAYERS[kind](), nn.Tanh(), nn.Linear(WIDTH, 16))


def assert_same_outputs(actual, expected, tolerance=1e-5):
    torch.testing.assert_close(actual(batch(0, 9)).float(), expected(batch(0, 9)), atol=tolerance, rtol=0)


@pytest.mark.parametrize("kind", LAYERS)
@on_ranks(2)
def test_it_gets_rank_zeros_values_is_partitioned_trains_and_resumes(tmp_path, kind):
    tolerance = 1e-3 if kind == "8 bits" else 1e-5  # which rounds its inputs
    engine = wrap(model_with(kind, shardline.init().rank), stage=3, bucket_bytes=1 << 16)
    optimizer = adamw(plain := model_with(kind))
    train(engine, range(2))
    for step in range(2):
        plain_step(plain, optimizer, step)
    assert_same_outputs(engine, plain, tolerance)
    assert engine.memory().parameters < 60_000 + WIDTH**2 * (0.52 if "8" in kind else 0.29)

    engine.save(tmp_path / "run")
    engine.export(tmp_path / "model.safetensors")
    (resumed := wrap(model_with(kind, 5))).load(tmp_path / "run")
    shardline.load_weights(loaded := model_with(kind, 6), tmp_path / "model.safetensors")
    for other in (
        resumed,
        loaded,
        wrap(model_with(kind, 7), stage=3, weights=tmp_path / "model.safetensors"),
    ):
        assert_same_outputs(other, engine, 0)


@pytest.mark.parametrize("kind", ["4 bits", "4 bits in floats", "8 bits"])
@on_ranks(2)
def test_bytes_and_scales_are_never_cast_and_all_are_exported(tmp_path, kind):
    engine = wrap(model := model_with(kind), stage=3, precision="bf16")
    assert_same_outputs(engine.eval(), plain := model_with(kind), 3e-2)
    engine.export(tmp_path / "model.safetensors")
    for state in (load_file(tmp_path / "model.safetensors"), engine.master_weights(), model.state_dict()):
        assert state.keys() == plain.state_dict().keys()
        for name, value in plain[1].state_dict(prefix="1.").items():
            assert state[name].flatten().view(torch.uint8).equal(value.flatten().view(torch.uint8)), name


@pytest.mark.parametrize("kind", ["4 bits", "8 bits", "torchao int8"])
@on_ranks(2)
def test_floats_for_a_quantised_layer_are_refused_with_the_way_to_load_them(tmp_path, kind):
    floats = model_with("4 bits")
    floats[1] = nn.Linear(WIDTH, WIDTH, False)
    shardline.init().run_once(lambda: save_file(floats.state_dict(), tmp_path / "model.safetensors"))
    with pytest.raises(shardline.Error, match=r"model.1.weight is quantised in another form.*quantize="):
        wrap(model_with(kind), weights=tmp_path)
    floats[1] = bitsandbytes.nn.Linear4bit(WIDTH, WIDTH, device="meta")
    with pytest.raises(ValueError, match=r"model.1.weight is on meta.*quantize="):
        wrap(floats, weights=tmp_path)


@on_ranks(2)
def test_what_stage_3_leaves_whole_is_named(recwarn):
    model = model_with("4 bits")
    model[1].register_buffer("qweight", torch.zeros(1 << 20, dtype=torch.int32))
    engine = wrap(model, stage=3)
    assert sum("leaves 1.qweight (4.2 MB) whole" in str(each.message) for each in recwarn) == (
        engine.world.rank == 0
    )


@pytest.mark.parametrize("library", ["bitsandbytes", "torchao"])
@on_ranks(2)
def test_a_qlora_script_matches_its_ddp_and_resumes(tmp_path, library):
    shardline.init().run_once(lambda: test_trainer.llama().save_pretrained(tmp_path / "base"))
    config = transformers.TorchAoConfig(Int8WeightOnlyConfig())
    if library == "bitsandbytes":
        config = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_storage=torch.bfloat16)

    def trained(kind, name, **options):
        base = transformers.AutoModelForCausalLM.from_pretrained(
            tmp_path / "base", quantization_config=copy.copy(config), device_map="cpu"
        )
        model = test_trainer.trained(kind, tmp_path / name, with_lora(base), **options).model
        return nn.ParameterList(each for each in model.parameters() if each.requires_grad)

    # DDP cannot broadcast torchao's weights.
    expected = trained(test_trainer.ours(stage=1) if library == "torchao" else transformers.Trainer, "ddp")
    assert_same_weights(trained(test_trainer.ours(stage=3), "ours"), expected)
    assert_same_weights(trained(test_trainer.ours(), "b", resume=tmp_path / "ours/checkpoint-2"), expected)
