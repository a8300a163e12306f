"""Fine-tunes a chat model with QLoRA, through TRL's SFTTrainer."""

import argparse

import torch
from datasets import load_dataset
from peft import LoraConfig, get_peft_model
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer
from trl import SFTConfig, SFTTrainer

from shardline.transformers import sharded

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("data", help="a JSON Lines file of conversations")
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--output", default="adapter")
parser.add_argument("--steps", type=int, default=20)
parser.add_argument("--resume", action="store_true", help="go on from the last checkpoint in --output")
args = parser.parse_args()

on_gpu = torch.cuda.is_available()
config = SFTConfig(
    args.output,
    max_steps=args.steps,
    per_device_train_batch_size=1,
    max_length=2048,
    learning_rate=2e-4,
    logging_steps=5,
    save_steps=100,
    bf16=on_gpu,
    use_cpu=not on_gpu,
)

# On the meta device a model has shapes and no values, so building it takes no memory.
with torch.device("meta"):
    base = AutoModelForCausalLM.from_config(
        AutoConfig.from_pretrained(args.model), dtype=torch.bfloat16 if on_gpu else torch.float32
    )
    model = get_peft_model(base, LoraConfig(r=16, target_modules="all-linear", task_type="CAUSAL_LM"))

trainer = sharded(SFTTrainer, stage=3, quantize="nf4", weights=args.model, init=True)(
    model,
    args=config,
    train_dataset=load_dataset("json", data_files=args.data, split="train"),
    processing_class=AutoTokenizer.from_pretrained(args.model),
)
trainer.train(resume_from_checkpoint=args.resume)
trainer.save_model()
