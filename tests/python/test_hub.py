"""`weights=` against from_pretrained, for the forms in which the hub's libraries store a model."""

import copy
import json
import re
import time
import warnings
from unittest import mock

import accelerate
import diffusers
import huggingface_hub
import peft
import pytest
import torch
import transformers
from safetensors.torch import save_file
from torch import nn

import architectures
import shardline
from support import BUILD, adamw, assert_same_weights, ending_in, mlp, on_ranks, run, wrap
from test_accelerate import accelerator
from test_life_cycle import on_meta
from test_trainer import ROWS, llama, ours, trained


def once(work):
    shardline.init().run_once(work)


def adapted(base, **options):
    settings = {"r": 2, "target_modules": ["v_proj"], "modules_to_save": ["norm"], "init_lora_weights": False}
    return peft.get_peft_model(base, peft.LoraConfig(**settings | options))


def planned(source):
    return run(BUILD / "bin/shardline", "plan", "--params", source, check=False)


def counted(source):
    return int(re.search(r"parameters +(\d+)", run(BUILD / "bin/shardline", "inspect", source).stdout)[1])


@on_ranks(1)
def test_renamed_merged_split_and_computed_tensors_are_those_of_from_pretrained():
    for model_type in ("gpt_neox", "qwen3_moe", "vit", "gemma3", "marian", "nomic_bert", "t5"):
        assert architectures.compare(model_type), model_type


@on_ranks(2)
def test_a_model_inside_a_wrapper_is_filled_unless_there_are_two(tmp_path):
    once(lambda: llama(7).save_pretrained(tmp_path))
    wrap(task := nn.ModuleDict({"net": on_meta(llama)}), stage=3, weights=tmp_path)
    assert_same_weights(task.net, llama(7), 0)
    with pytest.raises(shardline.CheckpointError, match=r"fits two parts.* student\..* teacher\."):
        wrap(nn.ModuleDict({"student": llama(), "teacher": llama()}), weights=tmp_path)


@on_ranks(2)
def test_ties_follow_the_files_and_the_optimizer_follows_the_ties(tmp_path):
    untied = llama(7)
    untied.lm_head.weight = nn.Parameter(torch.randn(64, 32))
    once(lambda: (llama(7).save_pretrained(tmp_path / "tied"), untied.save_pretrained(tmp_path / "untied")))
    with accelerate.init_empty_weights():
        loose = llama()
    for model, folder in ((loose, "tied"), (on_meta(llama), "untied"), (llama(), "untied")):
        expected = transformers.LlamaForCausalLM.from_pretrained(tmp_path / folder)
        optimizers = [torch.optim.SGD(each.named_parameters(), 1) for each in (model, expected)]
        with warnings.catch_warnings(record=True) as caught:
            engine = shardline.ShardedEngine(model, optimizers[0], 3, weights=tmp_path / folder, init=True)
        assert ["lm_head.weight" in str(each.message) for each in caught] == [True] * (folder == "untied")
        for forward, optimizer in zip((engine, expected), optimizers, strict=True):
            forward(input_ids=ROWS[:2], labels=ROWS[:2]).loss.backward()
            optimizer.step()
        assert_same_weights(model, expected)
        assert optimizers[0].param_groups[0]["param_names"] == optimizers[1].param_groups[0]["param_names"]


@on_ranks(1)
def test_an_optimizer_that_comes_later_follows_the_ties_and_the_last_source_decides_them(tmp_path):
    untied = llama(7)
    untied.lm_head.weight = nn.Parameter(torch.randn(64, 32))
    llama(8).save_pretrained(tmp_path / "tied"), untied.save_pretrained(tmp_path / "untied")
    with accelerate.init_empty_weights():
        loose = llama()
    for model, folder in ((loose, "tied"), (llama(), "untied")):
        optimizer, made = adamw(model), accelerator({"stage": 3, "weights": tmp_path / folder})
        made.prepare(model), made.prepare(optimizer)
        assert list(map(id, optimizer.param_groups[0]["params"])) == list(map(id, model.parameters()))
    torch.save(llama(7).state_dict(), tmp_path / "both.bin")
    wrap(model := on_meta(llama), weights=[tmp_path / "both.bin", tmp_path / "tied"])
    assert_same_weights(model, llama(8), 0)


@on_ranks(1)
def test_an_adapter_whose_values_depend_on_its_base_keeps_that_base(tmp_path):
    llama(7).save_pretrained(tmp_path)
    for options, cause in (({"init_lora_weights": "pissa"}, "pissa"), ({"use_dora": True}, "magnitude")):
        with pytest.raises(shardline.CheckpointError, match=rf"replace .*v_proj.*{cause}"):
            wrap(adapted(llama(), **options), weights=tmp_path)
    wrap(adapted(llama(7), use_dora=True), weights=tmp_path)


@on_ranks(1)
def test_prompts_trained_tokens_and_an_adapter_beside_its_base_are_read(tmp_path):
    prompt = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    tokens = peft.LoraConfig(r=2, target_modules=["v_proj"], trainable_token_indices=[3])
    for name, config in (("prompt", prompt), ("tokens", tokens)):
        llama(7).save_pretrained(tmp_path / name)
        tuned = peft.get_peft_model(llama(7), copy.deepcopy(config))
        for parameter in (each for each in tuned.parameters() if each.requires_grad):
            parameter.data.normal_()
        tuned.save_pretrained(tmp_path / name, save_embedding_layers=False)
        engine = wrap(peft.get_peft_model(llama(), config), weights=tmp_path / name)
        torch.testing.assert_close(engine(input_ids=ROWS[:8]).logits, tuned(input_ids=ROWS[:8]).logits)


@on_ranks(2)
def test_the_trainer_resumes_tensors_that_save_pretrained_has_converted(tmp_path):
    def experts(seed):
        torch.manual_seed(seed)
        sizes = {
            "hidden_size": 16,
            "intermediate_size": 8,
            "num_attention_heads": 2,
            "num_key_value_heads": 2,
        }
        config = transformers.MixtralConfig(vocab_size=64, num_hidden_layers=1, num_local_experts=2, **sizes)
        return transformers.MixtralForCausalLM(config)

    kind = ours(stage=3, gather_optimizer_state=True)
    whole = trained(kind, tmp_path, experts(0))
    resumed = trained(kind, tmp_path / "b", experts(1), resume=str(tmp_path / "checkpoint-2"))
    assert_same_weights(resumed.model, whole.model, 0)


@on_ranks(2)
def test_what_the_files_lack_is_random_only_on_request_and_is_named(tmp_path):
    once(lambda: llama().save_pretrained(tmp_path))
    model = on_meta(transformers.LlamaForSequenceClassification, llama().config)
    with pytest.raises(shardline.PlacementError, match=r"score\.weight is on meta.*\n.*only if it is new"):
        wrap(model, weights=tmp_path)
    with warnings.catch_warnings(record=True) as caught:
        engine = wrap(model, weights=tmp_path, init=True)
    assert any(re.search(r"new values .*: score\.weight\.", str(each.message)) for each in caught) == (
        engine.world.rank == 0
    )


@on_ranks(2)
def test_a_trained_adapter_comes_from_its_folder_with_or_without_its_base(tmp_path):
    base, adapter = tmp_path / "base", tmp_path / "adapter"
    once(lambda: llama(7).save_pretrained(base))
    torch.manual_seed(1)
    tuned = adapted(transformers.LlamaForCausalLM.from_pretrained(base), use_dora=True)
    tuned.get_base_model().model.norm.modules_to_save["default"].weight.data.normal_()
    once(lambda: tuned.save_pretrained(adapter))
    for weights in ([base, adapter], adapter, (str(base), adapter / "adapter_model.safetensors")):
        wrap(model := on_meta(lambda: adapted(llama(), use_dora=True)), stage=3, weights=weights)
        assert_same_weights(model, tuned, 0)
    shardline.load_weights(model := adapted(llama(7), use_dora=True), adapter, strict=False)
    assert_same_weights(model, tuned, 0)
    with pytest.raises(shardline.CheckpointError, match=r"trained with lora_alpha=8.* has 16"):
        wrap(adapted(llama(), use_dora=True, lora_alpha=16), weights=[base, adapter])
    with pytest.raises(shardline.CheckpointError, match=r"is an adapter for .*base"):
        wrap(llama(), weights=adapter)

    size = sum(each.numel() for each in tuned.parameters() if each.requires_grad)
    assert f"{100 * size / (size + llama().num_parameters()):.3g}% of them trained" in planned(adapter).stdout
    once(lambda: None)
    once(lambda: base.rename(tmp_path / "gone"))
    assert f"--trainable {size}" in planned(adapter).stderr


class Payload:
    def __init__(self, file):
        self.file = file

    def __reduce__(self):
        return self.file.touch, ()


@on_ranks(1)
def test_pickles_give_their_tensors_and_never_run(tmp_path):
    state = llama(7).state_dict()
    names = {name: f"pytorch_model-0000{1 + index % 2}-of-00002.bin" for index, name in enumerate(state)}
    for folder in ("one", "split"):
        (tmp_path / folder).mkdir()
    torch.save(state, tmp_path / "one/pytorch_model.bin")
    torch.save(state, tmp_path / "old.bin", _use_new_zipfile_serialization=False)
    for part in set(names.values()):
        torch.save({name: state[name] for name in names if names[name] == part}, tmp_path / "split" / part)
    (tmp_path / "split/pytorch_model.bin.index.json").write_text(
        json.dumps({"weight_map": names}), "utf-8-sig"
    )
    save_file(llama(8).model.state_dict(), tmp_path / "one/average.safetensors")
    torch.save({"epoch": 3, "state_dict": state}, tmp_path / "ddp.ckpt")
    wrap(llama(7)).export(tmp_path / "ours.bin")
    for source in ("one", "split", "ddp.ckpt", "ours.bin"):
        wrap(model := on_meta(llama), weights=tmp_path / source)
        assert_same_weights(model, llama(7), 0)

    torch.save(state | {"code": Payload(tmp_path / "ran")}, tmp_path / "code.bin")
    torch.save([1], tmp_path / "list.pt")
    torch.save({"text": "x" * (65 << 20)}, tmp_path / "large.pt")
    for source, cause in (
        ("code.bin", "could run code"),
        ("list.pt", "no state dict"),
        ("old.bin", "before 1.6"),
        ("large.pt", "64 MiB"),
    ):
        with pytest.raises(shardline.CheckpointError, match=cause):
            wrap(llama(), weights=tmp_path / source)
    assert not (tmp_path / "ran").exists()


def unet(seed=0):
    torch.manual_seed(seed)
    blocks = {"down_block_types": ["AttnDownBlock2D"], "up_block_types": ["UpBlock2D"]}
    return diffusers.UNet2DModel(8, block_out_channels=[8], norm_num_groups=4, layers_per_block=1, **blocks)


@on_ranks(1)
def test_a_diffusers_model_comes_from_its_folder_or_its_pipelines(tmp_path):
    diffusers.DDPMPipeline(unet(7), diffusers.DDPMScheduler()).save_pretrained(tmp_path)
    unet(8).save_pretrained(tmp_path / "unet", variant="fp16")
    older = {name.replace(".to_q.", ".query."): value for name, value in unet(7).state_dict().items()}
    save_file(older, tmp_path / "older.safetensors")
    for source in ("", "unet", "older.safetensors"):
        wrap(model := on_meta(unet), weights=tmp_path / source)
        assert_same_weights(model, unet(7), 0)
    with pytest.raises(shardline.CheckpointError, match=r"is a pipeline.*scheduler, unet"):
        wrap(mlp(), weights=tmp_path)


@on_ranks(2)
def test_a_hub_id_is_downloaded_by_one_rank_for_as_long_as_that_takes(tmp_path):
    once(lambda: llama(7).save_pretrained(tmp_path, max_shard_size="30kB"))
    asked = []

    def download(repository, file, subfolder):
        time.sleep(0 if asked else 2.5)
        asked.append(file)
        if repository != "some/llama":
            raise OSError("404")
        if not (tmp_path / file).exists():
            raise huggingface_hub.errors.LocalEntryNotFoundError(file)
        return tmp_path / file

    with mock.patch.object(huggingface_hub, "hf_hub_download", download):
        engine = wrap(model := on_meta(llama), weights="some/llama", timeout=1.5)
        assert_same_weights(model, llama(7), 0)
        parts = {file.name for file in tmp_path.glob("model*")} | {"model.safetensors"}
        assert set(asked) == (parts if engine.world.rank == 0 else set())
        for source, cause in (
            ("some/other", "missing here, and the hub"),
            ("./some/llama", "llama is missing.$"),
        ):
            with pytest.raises(shardline.CheckpointError, match=cause):
                wrap(llama(), weights=source)


@on_ranks(1)
def test_a_quantised_folder_is_unpacked_or_refused_and_is_counted(tmp_path):
    llama(7).save_pretrained(tmp_path / "whole")
    for kind, nested in (("nf4", True), ("fp4", False)):
        config = transformers.BitsAndBytesConfig(
            load_in_4bit=True, bnb_4bit_quant_type=kind, bnb_4bit_use_double_quant=nested
        )
        packed = transformers.LlamaForCausalLM.from_pretrained(tmp_path / "whole", quantization_config=config)
        packed.save_pretrained(tmp_path / kind)
        with pytest.warns(UserWarning, match="4-bit weights"):
            wrap(model := on_meta(llama), weights=tmp_path / kind)
        assert_same_weights(model, packed.dequantize(torch.float32), 1e-8)
        assert counted(tmp_path / kind) == model.num_parameters()

    state = {name: value.clone() for name, value in llama().state_dict().items() if "lm_head" not in name}
    name = "model.layers.0.mlp.up_proj.weight"
    scaled = {name: state[name].to(torch.float8_e4m3fn), f"{name}_scale_inv": torch.ones(1, 1)}
    save_file(state | scaled, tmp_path / "fp8.safetensors")
    with pytest.raises(shardline.CheckpointError, match=r"is quantised.*up_proj\.weight_scale_inv"):
        wrap(llama(), weights=tmp_path / "fp8.safetensors")
    save_file(state | {"h.0.attn.bias": torch.ones(1, 1, 32, 32)}, tmp_path / "masks.safetensors")
    assert (
        counted(tmp_path / "fp8.safetensors")
        == counted(tmp_path / "masks.safetensors")
        == model.num_parameters()
    )


@on_ranks(1)
def test_fp16_leaves_in_fp32_what_from_pretrained_does(tmp_path):
    config = transformers.T5Config(vocab_size=64, d_model=16, d_kv=8, d_ff=16, num_layers=1, num_heads=2)
    transformers.T5EncoderModel(config).save_pretrained(tmp_path)
    expected = transformers.T5EncoderModel.from_pretrained(tmp_path, dtype=torch.float16)
    engine = wrap(on_meta(transformers.T5EncoderModel, config).eval(), weights=tmp_path, precision="fp16")
    assert {each.dtype for each in engine.parameters()} == {torch.float16, torch.float32}
    assert_same_weights(engine.module, expected, 0)
    assert engine(ROWS[:1]).last_hidden_state.equal(expected(ROWS[:1]).last_hidden_state)


@on_ranks(1)
def test_init_gives_a_tied_embedding_the_spread_that_it_has_in_memory():
    sizes = {"vocab_size": 128, "hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.ModernBertConfig(**sizes, intermediate_size=96, pad_token_id=0)
    wrap(model := on_meta(transformers.ModernBertForMaskedLM, config), init=True)
    expected = transformers.ModernBertForMaskedLM(config).get_input_embeddings().weight.std().item()
    assert model.get_input_embeddings().weight.std().item() == pytest.approx(expected, rel=0.05)


class Masked(nn.Module):
    """As timm's Swin block, it makes its buffer anew on the device of a layer."""

    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(4)
        self.reset_parameters()

    def reset_parameters(self):
        self.register_buffer("mask", torch.arange(4, device=self.norm.weight.device))


@on_ranks(1)
def test_init_runs_each_initialiser_a_few_times_and_names_what_it_cannot_repeat():
    calls = []
    wrap(on_meta(lambda: nn.Sequential(*(nn.Linear(1, 1) for _ in range(50)))), init=calls.append)
    assert len(calls) == 2 * 50
    wrap(model := on_meta(Masked), init=True)
    assert_same_weights(model, Masked(), 0)
    model = on_meta(lambda: adapted(llama()))
    model.peft_config["default"].init_lora_weights = "pissa"
    with ending_in(ValueError, r"lora_A.* only plain LoRA, not pissa"):
        wrap(model, init=True)
