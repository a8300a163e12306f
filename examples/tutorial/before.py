"""Fine-tunes a language model on a text file, in plain PyTorch. It runs out of memory on a 24 GB card."""

import argparse
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("text", type=Path)
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
parser.add_argument("--tokens", type=int, default=1024)
parser.add_argument("--steps", type=int, default=5)
args = parser.parse_args()

tokenizer = AutoTokenizer.from_pretrained(args.model)
ids = torch.tensor(tokenizer(args.text.read_text(), verbose=False).input_ids)
windows = ids.unfold(0, args.tokens, args.tokens)

device = "cuda" if torch.cuda.is_available() else "cpu"
model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32).train().to(device)
optimizer = torch.optim.AdamW(model.parameters(), 2e-5)

for step in range(args.steps):
    batch = windows[step % len(windows)][None].to(device)
    loss = model(input_ids=batch, labels=batch).loss
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    print(f"step {step + 1} loss {loss.item():.3f}")
