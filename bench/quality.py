"""Whether small state trains as well as 32-bit state: train_gpt from scratch, and a hub model's fine-tuning.

Both run in bf16 on three seeds. A seed gives both settings the same first weights and the same batches.
"""

import argparse
import copy
import re
import subprocess
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AutoModelForCausalLM, AutoTokenizer

import shardline
from chart import draw_curves

SETTINGS = {"32 bits": (32, 32), "small": (8, 16)}
SEEDS = (1, 2, 3)
CONTEXT, HELD_OUT, RARE, SPIKE = 64, 32, 2, 100

#: For each setting and seed, a loss at each step that it was taken at.
Curves = dict[str, list[dict[int, float]]]


class WideProducts(TorchDispatchMode):
    """Sums products in fp32, as a GPU does. A CPU without bf16 instructions is otherwise ten times slower."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call, unused-ignore]

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.overloadpacket in (torch.ops.aten.mm, torch.ops.aten.addmm, torch.ops.aten.bmm):
            return func(*(each.float() for each in args), **kwargs or {}).to(args[0].dtype)
        return func(*args, **kwargs or {})


def from_scratch(options: argparse.Namespace) -> Curves:
    curves: Curves = {name: [] for name in SETTINGS}
    for seed in SEEDS:
        for name, (state, gradient) in SETTINGS.items():
            flags = f"--precision=bf16 --seed={seed} --state-bits={state} --gradient-bits={gradient}".split()
            output = subprocess.check_output([options.train_gpt, f"--data={options.text}", *flags], text=True)
            curves[name].append(
                {int(at): float(loss) for at, loss in re.findall(r"step (\d+)/\d+  loss (\S+)", output)}
            )
            print(f"train_gpt, seed {seed}, {name}: held-out loss {output.split()[-1]}", flush=True)
    return curves


def token_losses(engine: shardline.ShardedEngine, windows: Tensor) -> Tensor:
    with WideProducts():
        logits = engine(input_ids=windows[:, :-1]).logits
    return nn.functional.cross_entropy(
        logits.flatten(0, 1).float(), windows[:, 1:].flatten(), reduction="none"
    )


def fine_tune(options: argparse.Namespace, lr: float, spikes: bool) -> Curves:
    """Nothing is clipped. The embedding is untied, so that a row has a gradient only when its token comes."""
    ids = AutoTokenizer.from_pretrained(options.model)(
        options.text.read_text(errors="replace"), verbose=False
    ).input_ids
    windows = torch.tensor(ids).unfold(0, CONTEXT + 1, CONTEXT + 1)
    windows = windows[torch.randperm(len(windows), generator=torch.Generator().manual_seed(0))]
    held_out, training = windows[:HELD_OUT], windows[HELD_OUT:]
    base: Any = AutoModelForCausalLM.from_pretrained(options.model, use_cache=False)
    base.lm_head.weight = nn.Parameter(base.lm_head.weight.detach().clone())
    embedding = next(
        name for name, each in base.named_parameters() if each is base.get_input_embeddings().weight
    )
    curves: Curves = {name: [] for name in SETTINGS}
    for seed in SEEDS:
        order = torch.randperm(len(training), generator=torch.Generator().manual_seed(seed))
        batches = training[order[: 2 * options.steps]].split(2)
        uses = torch.cat(batches)[:, :-1].flatten().bincount(minlength=base.config.vocab_size)
        rare, moved = (uses > 0) & (uses <= RARE), []
        for name, (state, gradient) in SETTINGS.items():
            model = copy.deepcopy(base)
            engine = shardline.ShardedEngine(
                model,
                torch.optim.AdamW(model.parameters(), lr),
                2,
                "bf16",
                audit_steps=0,
                state_bits=state,
                gradient_bits=gradient,
            )
            start, curve = engine.master_weights(), {}
            for step, batch in enumerate(batches, 1):
                loss = token_losses(engine, batch).mean() * (
                    SPIKE if spikes and step == options.steps // 4 else 1
                )
                with WideProducts():
                    loss.backward()  # type: ignore[no-untyped-call, unused-ignore]
                engine.step()
                if step == 1 or step % (options.steps // 4) == 0:
                    with torch.no_grad():
                        losses = torch.cat([token_losses(engine, part) for part in held_out.split(4)])
                    curve[step] = losses.mean().item()
            curves[name].append(curve)
            moved.append({key: value - start[key] for key, value in engine.master_weights().items()})
            after_rare = losses[rare[held_out[:, :-1].flatten()]].mean()
            print(
                f"lr {lr}, seed {seed}, {name}: held-out loss {curve[1]:.4f} -> {curve[step]:.4f}, and "
                f"{after_rare:.4f} after rare tokens",
                flush=True,
            )
        for what, part in (
            ("all weights", lambda each: torch.cat([value.flatten() for value in each.values()])),
            ("rare rows", lambda each, rare=rare: each[embedding][rare].flatten()),
        ):
            wide, small = (part(each).double() for each in moved)
            print(f"  {what} moved {small @ wide / (wide @ wide):.3f} as far along the same way", flush=True)
    return curves


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("--train-gpt", type=Path, default=Path("build/examples/train_gpt"))
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--steps", type=int, default=80, help="of fine-tuning")
    parser.add_argument("--chart", type=Path, help="an SVG file to draw the curves in")
    options = parser.parse_args()
    shardline.init(devices="cpu")
    panels = {
        "held-out loss: rate 5e-5, with a spike": fine_tune(options, 5e-5, True),
        "held-out loss: rate 1e-6": fine_tune(options, 1e-6, False),
        "train_gpt's training loss": from_scratch(options),
    }
    if options.chart:
        options.chart.write_text(draw_curves(panels))


if __name__ == "__main__":
    main()
