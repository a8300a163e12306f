"""Fine-tunes every weight of a language model on one card, with its state in host memory."""

import argparse
from pathlib import Path

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

import shardline

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("text", type=Path)
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--output", default="tuned")
parser.add_argument("--tokens", type=int, default=2048)
parser.add_argument("--accumulate", type=int, default=4, help="micro-batches in a step")
parser.add_argument("--steps", type=int, default=20)
args = parser.parse_args()

tokenizer = AutoTokenizer.from_pretrained(args.model)
ids = torch.tensor(tokenizer(args.text.read_text(), verbose=False).input_ids)
windows = ids.unfold(0, args.tokens, args.tokens)

# On the meta device a model has shapes and no values. `weights=` fills it, one tensor at a time.
with torch.device("meta"):
    model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(args.model))
model.activation_checkpointing_enable()
engine = shardline.ShardedEngine(
    model,
    torch.optim.AdamW(model.parameters(), 1e-5),
    weights=args.model,
    stage=3,
    precision="bf16",
    offload="all",
    state_bits=8,
    gradient_bits=16,
    max_grad_norm=1.0,
)

for step in range(args.steps):
    for batch in windows[torch.randint(len(windows), (args.accumulate, 1))]:
        loss = engine(input_ids=batch, labels=batch, use_cache=False).loss
        engine.backward(loss / args.accumulate)
    engine.step()
    print(f"step {step + 1} loss {loss.item():.3f}")

print(engine.memory())
engine.export(args.output, max_shard_size="5GB")
tokenizer.save_pretrained(args.output)
