"""quantize=, and models without an optimizer. The differential test has it with each framework."""

import copy
import io
import warnings

import bitsandbytes
import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from torch import nn
from torch.utils.checkpoint import checkpoint
from trl.models.activation_offloading import get_act_offloading_ctx_manager

import shardline
import test_accelerate
import test_trainer
from support import ON_GPU, adamw, assert_same_weights, batch, nf4, on_ranks, plain_step, squared, train, wrap

pytestmark = pytest.mark.cards

IDS = torch.arange(24).view(2, 12)
SIZES = {"vocab_size": 128, "hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2}
HEADS = {"num_attention_heads": 2, "num_key_value_heads": 2}


def tower():
    torch.manual_seed(0)
    layers = [nn.Linear(64, 64).requires_grad_(False) for _ in range(3)]
    return nn.Sequential(nn.Linear(16, 64), *layers, nn.Tanh(), nn.Linear(64, 16))


def rounded(model, names):
    for name in names:
        model.get_parameter(name).data = nf4(model.get_parameter(name))
    return model


def with_lora(base):
    torch.manual_seed(1)
    return peft.get_peft_model(
        base, peft.LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False)
    )


def tune(model, **options):
    engine = wrap(model, bucket_bytes=1 << 14, quantize="nf4", **options)
    for _ in range(2):
        engine.backward(engine(input_ids=IDS, labels=IDS).loss)
        engine.step()
    return engine


@pytest.mark.cpu
@pytest.mark.parametrize("family", ["llama", "gpt2"])
@on_ranks(2)
def test_an_adapter_trained_here_gives_the_same_outputs_on_the_base_of_bitsandbytes(tmp_path, family):
    config = transformers.AutoConfig.for_model(family, **SIZES, **HEADS, initializer_range=0.1)
    base = transformers.AutoModelForCausalLM.from_config(config)
    shardline.init().run_once(lambda: base.save_pretrained(tmp_path))
    engine = tune(model := with_lora(base).eval(), stage=3)
    four_bits = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    theirs = with_lora(
        transformers.AutoModelForCausalLM.from_pretrained(tmp_path, quantization_config=four_bits)
    )
    peft.set_peft_model_state_dict(theirs, peft.get_peft_model_state_dict(model))
    layers = {
        name: each for name, each in theirs.named_modules() if isinstance(each, bitsandbytes.nn.Linear4bit)
    }
    assert engine.quantized == [f"{name}.weight" for name in layers]
    for layer in layers.values():
        layer.support_avx512bf16_for_cpu = False  # which would compute in 16 bits
    torch.testing.assert_close(engine(IDS).logits, theirs.eval()(IDS).logits, atol=1e-4, rtol=0)


@on_ranks(2)
def test_experts_are_packed_from_a_folder_and_merged_and_exported_unrounded(tmp_path):
    config = transformers.MixtralConfig(**SIZES, **HEADS, num_local_experts=4)
    shardline.init().run_once(lambda: transformers.MixtralForCausalLM(config).save_pretrained(tmp_path / "a"))
    with torch.device("meta"):
        base = transformers.MixtralForCausalLM(config)
    base.set_experts_implementation("eager")
    model = peft.get_peft_model(base, peft.LoraConfig(r=2, target_modules=["q_proj"]))
    engine = tune(model, stage=3, weights=tmp_path / "a", init=True, unquantized="o_proj")
    kinds = {
        name.replace(".base_layer", "").removesuffix(".weight").split(".")[-1] for name in engine.quantized
    }
    assert kinds == {"q_proj", "k_proj", "v_proj", "gate_up_proj", "down_proj"}
    before = engine(IDS).logits.cpu()
    with pytest.warns(match="q_proj.base_layer.weight is no longer packed"):
        merged = model.merge_and_unload()
        assert len(engine.quantized) == 8
    merged.save_pretrained(folder := tmp_path / "merged")
    engine.world.barrier()
    torch.testing.assert_close(transformers.MixtralForCausalLM.from_pretrained(folder)(IDS).logits, before)


@on_ranks(1)
def test_convolutions_and_other_layouts_are_packed():
    layers = nn.Conv2d(16, 32, 3), nn.ConvTranspose2d(32, 16, 3), nn.Conv2d(16, 16, 17, padding=8, groups=16)
    model = nn.Sequential(*layers).to(memory_format=torch.channels_last)
    plain = copy.deepcopy(model)
    engine = shardline.ShardedEngine(model, None, 3, quantize=" INT8 ")
    assert engine.quantized == ["0.weight", "1.weight"]
    assert_same_weights(model, plain, 4e-4)
    plain.load_state_dict(model.state_dict())
    images = batch(0, 0, (2, 16, 8, 8))
    torch.testing.assert_close(engine(images), plain(images), check_device=False)


@pytest.mark.both
@pytest.mark.parametrize("stage", [2, 3])
@on_ranks(2)
def test_each_way_to_read_or_restore_a_weight_is_right_and_leaves_it_packed(tmp_path, stage):
    engine = wrap(model := tower(), stage=stage, quantize="nf4")
    plain, held = rounded(tower(), names := engine.quantized), engine.memory().parameters
    warnings.simplefilter("error")
    torch.save(model.state_dict(), stream := io.BytesIO())
    save_file(model.state_dict(), own := tmp_path / f"{engine.world.rank}.safetensors")
    engine.export(tmp_path / "export.safetensors")
    for state in (
        torch.load(io.BytesIO(stream.getvalue())),
        load_file(own),
        load_file(tmp_path / "export.safetensors"),
        copy.deepcopy(model).state_dict(),
        engine.master_weights(),
        {name: torch.tensor(value.tolist()) for name, value in model.state_dict().items()},
        {name: torch.tensor(value.cpu().numpy()) for name, value in model.state_dict().items()},
    ):
        torch.testing.assert_close(dict(state), dict(plain.state_dict()), atol=0, rtol=0, check_device=False)
    assert str(model[1].weight.data[:2].cpu()) == str(plain[1].weight.data[:2])
    model.load_state_dict(plain.state_dict())
    model[2].weight.data = model[2].weight.data.clone()
    train(engine, range(2))
    assert engine.quantized == names and engine.memory().parameters == held


@pytest.mark.parametrize("way", ["autocast", "checkpoint", "bf16"])
@on_ranks(2)
def test_backward_keeps_no_unpacked_weight(way):
    options = {"stage": 3, "precision": "bf16" if way == "bf16" else "fp32"}
    packed = wrap(tower(), quantize="nf4", **options)
    unpacked = wrap(rounded(tower(), packed.quantized), **options)
    saved = []

    def keep(tensor):
        saved.append(tensor)
        return tensor

    for engine in (unpacked, packed):
        saved.clear()
        inputs = engine.place(batch(engine.world.rank, 0))
        with (
            torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor),
            torch.autocast(inputs.device.type, torch.bfloat16, way == "autocast"),
        ):
            output = (
                checkpoint(engine.module, inputs, use_reentrant=False)
                if way == "checkpoint"
                else engine(inputs)
            )
        engine.backward(output.float().square().mean())
        engine.step()
    assert_same_weights(packed.module, unpacked.module, 0)
    weights = [each for each in saved if each.shape == (64, 64)]
    assert len(weights) == 3 * (way != "checkpoint")
    for weight in weights:
        with pytest.raises(RuntimeError, match="is packed"):
            weight.data_ptr()


@pytest.mark.cpu
@on_ranks(2)
def test_compiled_code_reads_the_rounded_values():
    engine = wrap(model := tower(), stage=3, quantize="nf4")
    plain = rounded(tower(), engine.quantized)
    torch.compiler.reset()
    optimizer, compiled = adamw(plain), torch.compile(lambda x: model(x) + model[1].weight[0, :16].cos())
    with pytest.warns(match="1.weight is no longer packed.*compiled kernel"):
        for step in range(2):
            engine.backward(squared(compiled, engine.world.rank, step))
            engine.step()
    for step in range(2):
        plain_step(lambda x: plain(x) + plain[1].weight[0, :16].cos(), optimizer, step)
    assert_same_weights(model, plain)
    assert engine.quantized == ["2.weight", "3.weight"]


@on_ranks(2)
def test_an_engine_without_an_optimizer_freezes_its_model_and_takes_in_edits():
    teacher = shardline.ShardedEngine(model := tower(), None, 3)
    held, plain = teacher.memory().parameters, tower()
    assert not teacher(batch(0, 0)).requires_grad
    for each in (*model.parameters(), *plain.parameters()):
        each.detach().mul_(0.5)
    teacher.step()
    assert teacher.memory().parameters == held
    assert_same_weights(model, plain, 0)
    with pytest.raises(ValueError, match=r"quantize.*nf4.*not .fp4"):
        shardline.ShardedEngine(plain, None, quantize="fp4")
    with pytest.raises(ValueError, match="unquantized has"):
        shardline.ShardedEngine(plain, None, quantize="nf4", unquantized="nothing")
    assert plain[0].weight.requires_grad


@pytest.mark.both
@pytest.mark.parametrize("framework", ["accelerate", "fabric"])
@on_ranks(2)
def test_a_framework_partitions_packs_and_counts_a_companion(framework):
    def wide():
        torch.manual_seed(1)
        return nn.Sequential(nn.Linear(16, 2048), nn.Linear(2048, 2048), nn.Linear(2048, 16))

    model, frozen, trainable = tower(), wide().requires_grad_(False), wide()
    if framework == "accelerate":
        line = shardline.accelerate.Accelerator(cpu=not ON_GPU, stage=3, quantize="nf4")
        line.prepare(model, adamw(model))
        alone = line.engine.memory().parameters
        companions = line.prepare(frozen), line.prepare_model(trainable, evaluation_mode=True)
    else:
        strategy = shardline.fabric.ShardlineStrategy(stage=3, quantize="nf4")
        fabric = test_accelerate.fabric(strategy)
        kept, line = fabric.setup(model, adamw(model)), strategy
        alone = line.engine.memory().parameters
        companions = fabric.setup(frozen), fabric.setup(trainable), kept
    inputs = batch(0, 0).to(shardline.init().device)
    with torch.no_grad():
        for companion, plain in zip(companions, (rounded(wide(), ["1.weight"]), wide()), strict=False):
            torch.testing.assert_close(companion(inputs), plain(batch(0, 0)), check_device=False)
    share = (line.engine.memory().parameters - alone) / (4 * 2048**2)
    assert 0.57 < share < (0.95 if ON_GPU else 0.62)


def llama():
    torch.manual_seed(0)
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**SIZES, **HEADS))


@pytest.mark.parametrize("gathers", [False, True])
@on_ranks(2)
def test_trainer_resumes_weights_that_it_saved_in_a_narrower_dtype(tmp_path, gathers):
    def trained(resume=None, quantize="nf4"):
        (model := llama()).model.layers[0].requires_grad_(False)
        kind = test_trainer.ours(precision="bf16", quantize=quantize, gather_optimizer_state=gathers)
        (trainer := test_trainer.trainer(kind, tmp_path, model)).train(resume)
        return trainer

    unbroken, resumed = trained(), trained(checkpoint := str(tmp_path / "checkpoint-2"))
    assert len(resumed.engine.quantized) == 7
    assert_same_weights(resumed.model.model.layers[0], unbroken.model.model.layers[0], 0)
    with pytest.warns(match="quantize=nf4") if gathers else pytest.raises(shardline.CheckpointError):
        trained(checkpoint, None)


@on_ranks(1)
def test_inactive_adapters_their_originals_and_routers_are_not_packed():
    config = peft.LoHaConfig(r=64, target_modules=["q_proj"], modules_to_save=["o_proj"])
    model = peft.get_peft_model(llama(), config)
    model.add_adapter("ref", config)
    model.gate = nn.Sequential(nn.Linear(128, 64)).requires_grad_(False)
    kinds = {name.split(".", 6)[-1].removesuffix(".weight") for name in wrap(model, quantize="nf4").quantized}
    assert kinds == {"q_proj.base_layer", "k_proj", "v_proj", "gate_proj", "up_proj", "down_proj"}


@pytest.mark.skipif(not ON_GPU, reason="needs a device beside the host")
@on_ranks(2)
def test_a_saved_state_dict_and_a_trip_to_the_host_leave_weights_packed():
    engine = wrap(model := tower(), quantize="nf4")
    torch.save(state := model.state_dict(), io.BytesIO())
    train(engine, [0])
    assert engine.memory().host == 0
    del state
    model[1].cpu()
    with pytest.warns(match="1.weight is no longer packed"):
        assert len(engine.quantized) == 2
    model[1].to(engine.world.device)
    assert len(engine.quantized) == 3


@pytest.mark.skipif(not ON_GPU, reason="needs a device beside the host")
@pytest.mark.parametrize(("stage", "quantize"), [(2, None), (3, None), (3, "nf4")])
@on_ranks(2)
def test_the_activation_offloading_of_trl_leaves_weights_alone(tmp_path, stage, quantize):
    class Offloading(transformers.Trainer):
        """As TRL's own trainers, whose losses need Triton."""

        def training_step(self, *args):
            with self.maybe_activation_offload_context:
                return super().training_step(*args)

        def compute_loss(self, *args, **kwargs):
            loss = super().compute_loss(*args, **kwargs)
            offloaded = [
                each[0].shape for each in self.maybe_activation_offload_context.tracker.values() if each[1]
            ]
            assert offloaded and (64, 128) not in offloaded and self.engine.memory().host == 0
            return loss

    kind = test_trainer.ours(Offloading, stage=stage, quantize=quantize)
    trainer = test_trainer.trainer(kind, tmp_path, with_lora(llama()), max_steps=2, bf16=quantize is not None)
    trainer.maybe_activation_offload_context = get_act_offloading_ctx_manager(trainer.model)
    trainer.train()
