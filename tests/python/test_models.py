import copy
import re
import sys

import pytest
import torch
import transformers
from safetensors.torch import load_file

import shardline
from support import (
    ROOT,
    adamw,
    assert_matches_one_process,
    assert_same_weights,
    batch,
    on_ranks,
    run,
    seeded,
    torchrun,
    wrap,
)

GPT2, T5, MIXTRAL, RESNET = (
    transformers.GPT2LMHeadModel,
    transformers.T5ForConditionalGeneration,
    transformers.MixtralForCausalLM,
    transformers.ResNetForImageClassification,
)
TINY = {
    GPT2: {
        "n_embd": 16,
        "n_layer": 2,
        "n_head": 2,
        "n_positions": 16,
        "resid_pdrop": 0,
        "embd_pdrop": 0,
        "attn_pdrop": 0,
    },
    T5: {
        "d_model": 16,
        "d_kv": 8,
        "d_ff": 24,
        "num_layers": 2,
        "num_heads": 2,
        "dropout_rate": 0.0,
        "decoder_start_token_id": 0,
    },
    MIXTRAL: {
        "hidden_size": 16,
        "intermediate_size": 24,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "num_key_value_heads": 2,
        "num_local_experts": 8,
    },
}


def tiny(family):
    settings = {
        name: float(value) if name.endswith("drop") else value for name, value in TINY[family].items()
    }
    return family(
        family.config_class(vocab_size=50, bos_token_id=1, eos_token_id=1, use_cache=False, **settings)
    ).train()


def language_loss(forward, rank, step):
    ids = torch.randint(50, (1, 5), generator=seeded(rank, step))
    return forward(input_ids=ids, labels=ids).loss


@pytest.mark.parametrize("family", TINY)
@on_ranks(2)
def test_transformers_with_gradient_checkpointing_match_one_process(family):
    for stage, reentrant in ((1, False), (2, True), (2, False)):

        def prepare(engine, reentrant=reentrant):
            engine.module.gradient_checkpointing_enable({"use_reentrant": reentrant})
            return engine

        assert_matches_one_process(tiny(family), language_loss, prepare=prepare, stage=stage)


@on_ranks(2)
def test_a_resnet_matches_ddp_statistics_included():
    model = RESNET(
        transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8, 16], depths=[1, 1], num_labels=3)
    ).train()
    world = shardline.init()
    ddp = torch.nn.parallel.DistributedDataParallel(copy.deepcopy(model).to(world.device))
    optimizer, engine = adamw(ddp), wrap(model.to(memory_format=torch.channels_last))
    for step in range(4):
        inputs = engine.place(
            {"pixel_values": batch(world.rank, step, (3, 3, 16, 16)), "labels": torch.arange(3)}
        )
        ddp(**inputs).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        engine.backward(engine(**inputs).loss)
        engine.step()
    with torch.no_grad():
        ddp.eval()(**inputs)  # DDP sends rank 0's statistics only at the next forward
    assert_same_weights(model, ddp.module, 1e-4)


@on_ranks(2)
def test_an_export_with_tied_weights_loads_strictly_and_through_from_pretrained(tmp_path):
    model = tiny(GPT2)
    engine = wrap(model)
    engine.backward(language_loss(engine, engine.world.rank, 0))
    engine.step()
    engine.export(tmp_path / "model.safetensors")
    engine.world.run_once(lambda: model.config.save_pretrained(tmp_path))
    strict = tiny(GPT2)
    strict.load_state_dict(load_file(tmp_path / "model.safetensors"))
    for loaded in (strict, GPT2.from_pretrained(tmp_path)):
        assert_same_weights(loaded, model, 0)
        assert loaded.lm_head.weight is loaded.transformer.wte.weight


def test_the_finetuning_example_on_two_ranks_follows_one_process():
    example = [ROOT / "examples/finetune.py", ROOT / "LICENSE", "--steps=3", "--batch=2", "--context=16"]
    one, two = (
        [float(loss) for loss in re.findall(r"step \d+ loss (\S+)", run(*launcher, *example).stdout)]
        for launcher in ([sys.executable], torchrun(2))
    )
    assert len(one) == 3 and two == pytest.approx(one, abs=1e-3)
