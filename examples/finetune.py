"""Fine-tunes a Transformers language model on a text file.

torchrun --nproc-per-node 2 examples/finetune.py notes.txt --export tuned
"""

import argparse
import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset
from tqdm import tqdm
from transformers import AutoModelForCausalLM, AutoTokenizer

import shardline

LARGEST_TEXT = 100 << 20


def positive(typed: str) -> int:
    if int(typed) < 1:
        raise ValueError(typed)
    return int(typed)


def read_text(path: Path) -> str:
    try:
        if path.stat().st_size > LARGEST_TEXT:
            raise SystemExit(f"{path} is over this example's limit of 100 MiB.")
        data = path.read_bytes()
        return data.decode("utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise SystemExit(f"{path} cannot be read as UTF-8 text: {error}") from None


def batches(windows: Tensor, size: int) -> Iterator[Tensor]:
    dataset = TensorDataset(windows)
    sampler: DistributedSampler[tuple[Tensor, ...]] = DistributedSampler(dataset, drop_last=True)
    for epoch in itertools.count():
        sampler.set_epoch(epoch)
        for (ids,) in DataLoader(dataset, size, sampler=sampler, drop_last=True):
            yield ids


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--steps", type=positive, default=100)
    parser.add_argument("--batch", type=positive, default=8, help="windows in a step, over all ranks")
    parser.add_argument("--context", type=positive, default=128)
    parser.add_argument("--lr", type=float, default=5e-5)
    parser.add_argument("--precision", choices=["fp32", "bf16", "fp16"], default="fp32")
    parser.add_argument("--export", type=Path, help="a folder that from_pretrained can load")
    parser.add_argument(
        "--checkpoint", type=Path, help="a folder to save in when preempted, and to resume from"
    )
    options = parser.parse_args()
    text = read_text(options.text)

    world = shardline.init()
    if options.batch % world.size:
        raise SystemExit(f"--batch must be a multiple of the {world.size} ranks.")

    def load() -> tuple[Any, Any]:
        return AutoTokenizer.from_pretrained(options.model), AutoModelForCausalLM.from_pretrained(
            options.model
        )

    # One rank of each node downloads, and the others then find it in the cache.
    tokenizer, model = world.run_once(load, per_node=True) or load()
    ids = torch.tensor(tokenizer(text, verbose=False).input_ids)
    if len(ids) < options.batch * options.context:
        raise SystemExit(
            f"{options.text} has {len(ids)} tokens, and one step needs {options.batch * options.context}."
        )
    model.eval()  # no dropout, so that the loss does not depend on the number of ranks

    optimizer = torch.optim.AdamW(model.parameters(), options.lr)
    engine = shardline.ShardedEngine(model, optimizer, precision=options.precision, max_grad_norm=1.0)
    done = 0
    if options.checkpoint and world.any((options.checkpoint / "manifest.json").exists()):
        done = engine.load(options.checkpoint)["step"]
    data = batches(ids.unfold(0, options.context, options.context), options.batch // world.size)
    bar = tqdm(range(done + 1, options.steps + 1), disable=True if world.rank else None)
    for step, batch in zip(bar, itertools.islice(data, done, None), strict=False):
        loss = engine(input_ids=batch, labels=batch).loss
        engine.backward(loss)
        engine.step()

        mean = loss.detach().float() / world.size
        torch.distributed.all_reduce(mean)
        bar.set_postfix(loss=f"{mean.item():.4f}")
        if world.rank == 0 and bar.disable:  # not on a terminal
            print(f"step {step} loss {mean.item():.5f}", flush=True)
        if options.checkpoint and engine.save_if_preempted(options.checkpoint, {"step": step}):
            if world.rank == 0:
                print(f"stopped and saved at step {step}; the same command goes on from there")
            return

    if options.export:
        engine.export(options.export / "model.safetensors")
        world.run_once(lambda: [part.save_pretrained(options.export) for part in (model.config, tokenizer)])


if __name__ == "__main__":
    main()
