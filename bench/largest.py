"""Trains adapters on a 70 B Llama that is scaled down, on two stand-in cards that are scaled down alike.

All 80 layers stay. Widths, vocabulary and tokens shrink by --scale, so every large tensor shrinks by its
square. CUDA's pages of 2 MiB do not shrink, so a smaller model has less room to spare.
It starts itself under with-cards, which `make cards` builds.
"""

import argparse
import os
import sys
from pathlib import Path

import peft
import torch
import transformers

import shardline

#: Of a card's 24 GiB, CUDA's context and NCCL are taken to need the rest.
CARD_BYTES = 23 << 30
BUCKET_BYTES = 128 << 20


def train(scale: int, vocabulary: int, tokens: int) -> None:
    config = transformers.LlamaConfig(
        vocab_size=vocabulary // scale,
        hidden_size=8192 // scale,
        intermediate_size=28672 // scale,
        num_hidden_layers=80,
        num_attention_heads=64 // scale,
        num_key_value_heads=8 // scale,
        use_cache=False,
    )
    with torch.device("meta"):
        base = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
        count = base.num_parameters()
        base.activation_checkpointing_enable()
        model = peft.get_peft_model(base, peft.LoraConfig(r=16 // scale, target_modules=["q_proj", "v_proj"]))
    optimizer = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], 1e-3)
    engine = shardline.ShardedEngine(
        model.train(),
        optimizer,
        3,
        "bf16",
        1,
        BUCKET_BYTES // scale**2,
        timeout=3600,
        init=True,
        quantize="nf4",
    )
    ids = torch.randint(config.vocab_size, (1, tokens // scale))
    for step in range(2):
        engine.backward(loss := engine(input_ids=ids, labels=ids).loss)
        engine.step()
        if engine.world.rank == 0:
            print(f"step {step}: loss {loss.item():.3f}", flush=True)
    if engine.world.rank == 0:
        memory, free = engine.memory(), torch.cuda.mem_get_info()[0]
        print(
            f"{count / 1e9:.2f} B parameters on two cards of {CARD_BYTES / scale**2 / 1e9:.2f} GB. {memory}"
        )
        print(f"{free / 1e6:.0f} MB of a card are free.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scale", type=int, choices=[1, 2, 4], default=2)
    parser.add_argument("--vocabulary", type=int, default=32000, help="at full scale. Llama 3 has 128256")
    parser.add_argument("--tokens", type=int, default=512, help="on each card, at full scale")
    parser.add_argument("--with-cards", type=Path, default=Path("build/with-cards"))
    options = parser.parse_args()
    if "RANK" in os.environ:
        return train(options.scale, options.vocabulary, options.tokens)
    cards = [str(options.with_cards), "--report", f"--memory={CARD_BYTES // options.scale**2}"]
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    # The stand-in's kernels make large temporaries on the host, which would fragment glibc's heap.
    os.environ["MALLOC_MMAP_THRESHOLD_"] = str(128 << 10)
    os.execv(cards[0], [*cards, *launcher, "--nproc-per-node=2", "--", *sys.argv])


if __name__ == "__main__":
    main()
