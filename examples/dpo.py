"""Trains every weight of a chat model on preferences, through TRL's DPOTrainer."""

import argparse

import torch
from datasets import load_dataset
from transformers import AutoModelForCausalLM, AutoTokenizer
from trl import DPOConfig, DPOTrainer

from shardline.transformers import sharded

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("data", help="a JSON Lines file with prompt, chosen and rejected")
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--output", default="preferred")
parser.add_argument("--steps", type=int, default=20)
args = parser.parse_args()

on_gpu = torch.cuda.is_available()
config = DPOConfig(
    args.output,
    max_steps=args.steps,
    per_device_train_batch_size=1,
    learning_rate=5e-6,
    logging_steps=5,
    bf16=on_gpu,
    use_cpu=not on_gpu,
)
dtype = torch.bfloat16 if on_gpu else torch.float32

trainer = sharded(DPOTrainer, stage=3)(
    AutoModelForCausalLM.from_pretrained(args.model, dtype=dtype),
    ref_model=AutoModelForCausalLM.from_pretrained(args.model, dtype=dtype).requires_grad_(False),
    args=config,
    train_dataset=load_dataset("json", data_files=args.data, split="train"),
    processing_class=AutoTokenizer.from_pretrained(args.model),
)
trainer.train()
trainer.save_model()
