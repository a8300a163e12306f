"""Fine-tunes a language model on a text file, on any number of ranks. Run it again to resume."""

import argparse
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import shardline

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("text", type=Path)
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
parser.add_argument("--tokens", type=int, default=1024)
parser.add_argument("--steps", type=int, default=5)
parser.add_argument("--profile", action="store_true")
args = parser.parse_args()

tokenizer = AutoTokenizer.from_pretrained(args.model)
ids = torch.tensor(tokenizer(args.text.read_text(), verbose=False).input_ids)
windows = ids.unfold(0, args.tokens, args.tokens)

model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32).train()
optimizer = torch.optim.AdamW(model.parameters(), 2e-5)
engine = shardline.ShardedEngine(model, optimizer, stage=2, precision="bf16")
world = engine.world

progress = {"step": 0, "windows": 0}
if Path("checkpoint/manifest.json").exists():
    progress = engine.load("checkpoint")


def train_until(last_step: int) -> None:
    while progress["step"] < last_step:
        batch = windows[(progress["windows"] + world.rank) % len(windows)][None]
        loss = engine(input_ids=batch, labels=batch).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        progress["step"] += 1
        progress["windows"] += world.size
        if world.rank == 0:
            print(f"step {progress['step']} loss {loss.item():.3f}")


if args.profile:
    train_until(args.steps - 3)
    with engine.profile() as profile:
        train_until(args.steps)
    if world.rank == 0:
        print(profile.summary())
        profile.write_html("profile.html")
else:
    train_until(args.steps)

engine.save("checkpoint", extra=progress)
engine.export("tuned", max_shard_size="5GB")
if world.rank == 0:
    tokenizer.save_pretrained("tuned")
