"""`shardline plan --model` and `--tokens`. The core has read the flags."""

import bisect
import functools
import json
import math
import sys
import traceback
import warnings
from collections.abc import Callable
from types import SimpleNamespace

import torch
import transformers
from torch import Tensor, nn

from .. import _core
from .dry_run import Loss, checkpointing_of
from .hub_model import HubModel, build, from_settings, lora_of_rank, with_adapter
from .plan import Plan, Planner

_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
_USUAL_TOKENS, _TOKEN_STEP, _MOST_TOKENS = 2048, 128, 1 << 20
_MOST_TRIES = 5
_LAYERS = range(2, 200)
_LEAST_WEIGHTS = 13 * 128**2  # of such a Llama, over the cube of its layers
#: Whether each has an adapter, its options, and the fewest bytes that a weight can take under any flags.
_JOBS: dict[str, tuple[bool, dict[str, object], float]] = {
    "every weight": (False, {}, 7),
    "every weight, with state_bits=8, gradient_bits=16": (False, {"state_bits": 8, "gradient_bits": 16}, 5),
    "LoRA": (True, {}, 0.5),
    'LoRA, with quantize="nf4"': (True, {"quantize": "nf4"}, 0.5),
}


def _count_text(count: int) -> str:
    return (
        f"{count / 1e9:.1f} B" if count >= 1e9 else f"{count / 1e6:.1f} M" if count >= 1e5 else f"{count:,}"
    )


def _planner(
    request: SimpleNamespace, built: HubModel, reference: HubModel | None = None, **more: object
) -> Planner:
    planner = Planner(
        built.model,
        request.ranks,
        request.memory or None,
        request.host_memory or None,
        request.ranks_per_host,
        request.optimizer,
        [reference.model] if reference else [],
        **request.options | {"stage": request.stage or 2, "offload": request.offload} | more,
    )
    planner.question.keeps_stage, planner.question.keeps_offload = bool(request.stage), bool(request.offload)
    return planner


def _turn_checkpointing_on(model: nn.Module) -> list[str]:
    """Returns the code for that."""
    if switch := checkpointing_of(model):
        switch.apply()
    return [switch.code] if switch else []


def _loss_for(built: HubModel, reference: HubModel | None, batch: int, tokens: int) -> Loss:
    def loss(_: object) -> Tensor:
        if reference:
            with torch.no_grad():
                reference.loss(batch, tokens)
        return built.loss(batch, tokens)

    return loss


def _longest(planner: Planner, loss_for: Callable[[int], Loss], tokens: int, most: int) -> int:
    """The longest length that a dry run has shown to fit, under the advised settings. Zero if none does."""
    question, best = planner.question, planner.question.best()
    precision, checkpointing, found = planner.passes[best.pass_index]
    room = (
        bisect.bisect(
            range(question.memory),
            False,
            key=lambda each: not question.fits(question.with_activations(best, each)),
        )
        - 1
    )
    peaks, latest = {0: 0, tokens: found.peak}, [0, tokens]
    for _ in range(_MOST_TRIES if room > 0 else 0):
        a, b = latest[-2:]
        guess = b + (room - peaks[b]) * (b - a) / (peaks[b] - peaks[a]) if peaks[b] != peaks[a] else most
        too_long = min((each for each, peak in peaks.items() if peak > room), default=most + _TOKEN_STEP)
        length = min(int(min(guess, too_long - 1)) // _TOKEN_STEP * _TOKEN_STEP, most)
        if length in peaks or length < 0:
            break
        peaks[length] = planner.run(loss_for(length), precision, checkpointing)[1].peak
        latest.append(length)
    return max((each for each, peak in peaks.items() if peak <= room), default=0)


def _plan_model(request: SimpleNamespace) -> str:
    dtype = _DTYPES[request.options["precision"]]
    built = build(request.model, dtype, request.lora)
    reference = build(request.reference, dtype) if request.reference else None
    if request.options["quantize"] == "none":
        request.options["quantize"] = built.quantize
    count = sum(each.numel() for each in built.model.parameters())
    trained = sum(each.numel() for each in built.model.parameters() if each.requires_grad)
    if request.options["quantize"] and built.model is built.base and not reference:
        raise ValueError(
            "only frozen weights are packed, so a quantised model or --quantize needs --lora, such as "
            "--lora 16"
        )
    if request.tokens and not built.takes_tokens:
        raise ValueError(
            f"a {type(built.base).__name__} takes no tokens. Its images have the size in its config."
        )
    limits = [each.positions for each in (built, reference) if each and each.takes_tokens]
    positions = min((each for each in limits if each and each > 0), default=None)
    tokens = request.tokens or min(_USUAL_TOKENS, positions or _USUAL_TOKENS)
    if tokens > (positions or _MOST_TOKENS):
        raise ValueError(
            f"--tokens is {tokens}, and the limit is {positions or _MOST_TOKENS}"
            + ", the positions in the model's config" * bool(positions)
        )
    loss_for = functools.partial(_loss_for, built, reference, request.batch)
    planner = _planner(request, built, reference)
    planner.switches = _turn_checkpointing_on(built.model) if request.checkpointing else []
    planner.search(loss_for(tokens), tries_bf16=False)
    more = []
    if request.memory and built.takes_tokens:
        longest = _longest(planner, loss_for, tokens, positions or _MOST_TOKENS)
        more.append(
            f"With those settings, the longest sequence that fits has {longest:,} tokens"
            + ", which is all that the model takes" * (longest == positions)
            + "."
            if longest
            else "With those settings, no sequence fits."
        )
    batch = f"{request.batch} x {tokens:,} tokens" if built.takes_tokens else f"{request.batch} image(s)"
    batch += ", with no images" * (built.takes_tokens and hasattr(built.base.config, "vision_config"))
    share = f", of which {_count_text(trained)} are trained" * (trained < count)
    model = f"{type(built.base).__name__} has {_count_text(count)} parameters{share}"
    return f"{model}. A micro-batch is {batch}.\n\n{Plan(planner, more)}"


def _llama(layers: int, lora: int) -> HubModel:
    """At 32 layers it has the shape of Llama 3's 8 B."""
    width, heads = 128 * layers, 32 if layers <= 64 else 128
    sizes = {
        "num_hidden_layers": layers,
        "hidden_size": width,
        "intermediate_size": 448 * layers,
        "vocab_size": 128_256,
    }
    sizes |= {
        "num_attention_heads": heads,
        "num_key_value_heads": heads // 4,
        "head_dim": -(-width // heads // 8) * 8,
    }
    base = from_settings({"model_type": "llama"} | sizes, torch.bfloat16)
    _turn_checkpointing_on(base)
    return HubModel(with_adapter(base, lora_of_rank(lora)) if lora else base, base)


def _plan_largest(request: SimpleNamespace) -> str:
    if not request.memory:
        raise ValueError("--tokens needs --model, or --memory to find the largest model")
    request.offload = request.offload or ("" if request.host_memory else "none")
    lora = request.lora or 16

    @functools.cache
    def surveyed(layers: int, adapts: bool) -> tuple[HubModel, list[_core.ModelTensors], int]:
        built = _llama(layers, lora * adapts)
        tensors, found = _planner(request, built).run(
            _loss_for(built, None, request.batch, request.tokens), request.options["precision"], None
        )
        return built, tensors, found.peak

    def is_too_large(adapts: bool, options: dict[str, object], layers: int) -> bool:
        built, tensors, activations = surveyed(layers, adapts)
        question = _planner(request, built, None, **options).question
        question.add_pass(tensors, request.options["precision"], activations, 0, "")
        return not any(question.fits(each) for each in question.candidates() if not each.rounds)

    rows = [["what is trained", "largest model"]]
    for name, (adapts, options, least_bytes) in _JOBS.items():
        # Large models are slow to run, so the search ends where the model's state alone is too large.
        room = (
            request.ranks * (request.memory + request.host_memory)
            if request.host_memory or request.offload == "none"
            else math.inf
        )
        depths = [each for each in _LAYERS if _LEAST_WEIGHTS * each**3 * least_bytes < room]
        if fitting := depths[
            : bisect.bisect(depths, False, key=functools.partial(is_too_large, adapts, options))
        ]:
            weights = surveyed(fitting[-1], adapts)[0].model.named_parameters()
            count = sum(each.numel() for key, each in weights if "lora_" not in key)
        rows.append(
            [name, "over " * (fitting[-1] == _LAYERS[-1]) + _count_text(count) if fitting else "none"]
        )
    return (
        f"The largest Llama that fits on {request.ranks} card(s) of {_core.bytes_text(request.memory)}, with "
        f"{request.batch} x {request.tokens:,} tokens "
        f"on each and activation checkpointing:\n\n{_core.table_text(rows)}"
    )


def main(flags: str) -> int:
    request = SimpleNamespace(**json.loads(flags))
    warnings.filterwarnings("ignore", module="peft")
    transformers.logging.set_verbosity_error()
    try:
        print(_plan_model(request) if request.model else _plan_largest(request))
    except ImportError as error:
        print(
            f"shardline: this needs a package that is missing: {error}. Install it with pip.", file=sys.stderr
        )
        return 1
    except Exception as error:
        is_ours = (
            isinstance(error, (ValueError, _core.Error))
            and "shardline" in traceback.extract_tb(error.__traceback__)[-1].filename
        )
        theirs = (
            f"{request.model} could not be built or run from its config ({type(error).__name__}: {error}). "
            "In Python, give shardline.plan() the model and its loss."
        )
        print(f"shardline: {error if is_ours else theirs}", file=sys.stderr)
        return 2
    return 0
