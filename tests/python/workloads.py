"""Small models of five kinds, with batches that outweigh them."""

import diffusers
import peft
import torch
import transformers

import shardline

LAYERS = {"hidden_size": 128, "intermediate_size": 384, "num_hidden_layers": 4, "num_attention_heads": 4}


def on_text(model):
    ids = torch.ones(8, 256, dtype=torch.long)
    return model(input_ids=ids, labels=ids, use_cache=False).loss


def on_images(model):
    return model(pixel_values=torch.zeros(16, 3, 96, 96), labels=torch.zeros(16, dtype=torch.long)).loss


def on_noise(model):
    return model(torch.zeros(4, 4, 32, 32), 3, torch.zeros(4, 8, 32)).sample.float().square().mean()


def dense():
    return transformers.LlamaForCausalLM(
        transformers.LlamaConfig(vocab_size=512, num_key_value_heads=2, **LAYERS)
    )


def experts(**more):
    sizes = {
        "moe_intermediate_size": 96,
        "num_experts": 8,
        "num_experts_per_tok": 2,
        "num_key_value_heads": 4,
    }
    return transformers.Qwen3MoeForCausalLM(
        transformers.Qwen3MoeConfig(vocab_size=512, **sizes, **LAYERS, **more)
    )


def encoder_decoder():
    config = transformers.T5Config(
        vocab_size=512, d_model=128, d_kv=32, d_ff=256, num_layers=2, num_heads=4, decoder_start_token_id=0
    )
    return transformers.T5ForConditionalGeneration(config)


def vision():
    return transformers.ViTForImageClassification(
        transformers.ViTConfig(image_size=96, patch_size=8, **LAYERS)
    )


def unet():
    blocks = {
        "down_block_types": ("CrossAttnDownBlock2D", "DownBlock2D"),
        "up_block_types": ("UpBlock2D", "CrossAttnUpBlock2D"),
    }
    return diffusers.UNet2DConditionModel(
        32,
        block_out_channels=(32, 64),
        layers_per_block=1,
        cross_attention_dim=32,
        attention_head_dim=2,
        **blocks,
    )


#: Each kind's model, its loss, and the layers that get adapters.
KINDS = {
    "dense": (dense, on_text, ["q_proj", "v_proj", "up_proj"]),
    "experts": (experts, on_text, ["q_proj", "v_proj"]),
    "encoder-decoder": (encoder_decoder, on_text, ["q", "v"]),
    "vision": (vision, on_images, "all-linear"),
    "unet": (unet, on_noise, ["to_q", "to_v"]),
}


def built(kind, checkpointing=False, lora=False):
    model = KINDS[kind][0]()
    if checkpointing:
        (model.enable_gradient_checkpointing if kind == "unet" else model.activation_checkpointing_enable)()
    return peft.get_peft_model(model, peft.LoraConfig(target_modules=KINDS[kind][2])) if lora else model


def predicted_over_real(model, loss, optimizer=torch.optim.AdamW, **options):
    """Of the peak in torch's allocator, over two steps."""
    plan = shardline.plan(model, loss, shardline.init().size, optimizer=optimizer, **options)
    before = torch.cuda.memory_allocated()
    engine = shardline.ShardedEngine(model, optimizer(model.parameters()), audit_steps=0, **options)
    torch.cuda.reset_peak_memory_stats()
    for _ in range(2):
        engine.backward(loss(engine))
        engine.step()
    # Shards that other cards can map are outside the allocator.
    mapped = plan.weights if options.get("stage") == 3 and engine.world.size > 1 else 0
    return (plan.peak - mapped) / (torch.cuda.max_memory_allocated() - before)
