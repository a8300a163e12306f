"""Teaches a chat model to add, through TRL's GRPOTrainer."""

import argparse
import difflib

import torch
from datasets import Dataset
from transformers import AutoModelForCausalLM, AutoTokenizer
from trl import GRPOConfig, GRPOTrainer

from shardline.transformers import sharded

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--output", default="rewarded")
parser.add_argument("--steps", type=int, default=20)
args = parser.parse_args()

sums = [
    {"prompt": [{"role": "user", "content": f"What is {a} + {b}?"}], "answer": f"It is {a + b}."}
    for a in range(20)
    for b in range(20)
]


def likeness(completions: list[list[dict[str, str]]], answer: list[str], **_: object) -> list[float]:
    """The reward: from 0 for a reply with nothing of the answer, to 1 for the answer itself."""
    replies = [messages[0]["content"] for messages in completions]
    return [difflib.SequenceMatcher(None, *pair).ratio() for pair in zip(replies, answer, strict=True)]


on_gpu = torch.cuda.is_available()
config = GRPOConfig(
    args.output,
    max_steps=args.steps,
    per_device_train_batch_size=4,
    num_generations=4,
    max_completion_length=16,
    learning_rate=1e-5,
    logging_steps=5,
    bf16=on_gpu,
    use_cpu=not on_gpu,
)

trainer = sharded(GRPOTrainer, stage=3)(
    AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.bfloat16 if on_gpu else torch.float32),
    reward_funcs=likeness,
    args=config,
    train_dataset=Dataset.from_list(sums),
    processing_class=AutoTokenizer.from_pretrained(args.model),
)
trainer.train()
trainer.save_model()
