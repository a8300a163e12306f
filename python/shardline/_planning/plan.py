"""Weighs a model's settings, and says which to use."""

import contextlib
import inspect
import textwrap
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from .. import _core
from .._base.arguments import byte_count, whole_number
from .._base.torch_internals import pytree
from .._engine import ShardedEngine
from .._engine.options import engine_options, rule_names
from .._models.adapter import walk
from .._models.quantised import is_plain, parts_of
from .._models.sources import WrappedModel
from .._optimizers.table import BY_SLICE, BY_TENSOR, FUSED
from .dry_run import Activations, Checkpointing, Loss, checkpointing_of, dry_run, is_evaluating

#: Each kind's rule, and the fp32 numbers for each weight in its state and in its step's temporaries.
_OPTIMIZERS = {
    **dict.fromkeys(("adamw", "adam"), (FUSED, 2.0, 0)),
    "sgd": (FUSED, 0.0, 0),
    "momentum": (FUSED, 1.0, 0),
    "rmsprop": (BY_SLICE, 1.0, 1),
    "adagrad": (BY_SLICE, 1.0, 2),
    "adadelta": (BY_SLICE, 2.0, 2),
    **dict.fromkeys(("adamax", "nadam", "radam"), (BY_SLICE, 2.0, 1)),
    "amsgrad": (BY_SLICE, 3.0, 1),
    "adafactor": (BY_TENSOR, 0.0, 1),
    **dict.fromkeys(("muon", "lion"), (BY_TENSOR, 1.0, 1)),
    **dict.fromkeys(("adamw8bit", "adam8bit"), (BY_TENSOR, 0.51, 1)),
}
_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}
#: The engine reads these itself, so `engine_options` does not take them.
_NOT_CORE_OPTIONS = ("weights", "init", "rule")
_SEARCHED = (
    "stage",
    "precision",
    "offload",
    "quantize",
    "state_bits",
    "gradient_bits",
    "bucket_bytes",
    "cache_bytes",
)
_NAMED_MODULES = 4


def size(count: float) -> str:
    return _core.bytes_text(count)


def _optimizer_kind(optimizer: Any) -> tuple[str, float, int]:
    if isinstance(optimizer, (list, tuple)):  # the costliest stands for all
        kinds = [_optimizer_kind(each) for each in optimizer]
        return (
            min(rule for rule, _, _ in kinds),
            max(kind[1] for kind in kinds),
            max(kind[2] for kind in kinds),
        )
    given = (
        optimizer
        if isinstance(optimizer, str)
        else optimizer.__name__
        if isinstance(optimizer, type)
        else type(optimizer).__name__
    )
    name = given.strip().lower()
    # As in Trainer's optim="adamw_torch_fused".
    for word in ("_", "-", "torch", "fused", "paged", "bnb", "32bit"):
        name = name.replace(word, "")
    for group in optimizer.param_groups if isinstance(optimizer, Optimizer) else ():
        name = (
            "amsgrad" if group.get("amsgrad") else "momentum" if name == "sgd" and group["momentum"] else name
        )
    if name not in _OPTIMIZERS:
        raise ValueError(
            f"The state of the optimizer {given!r} is not known. Name the one that is most like it: "
            f"{', '.join(_OPTIMIZERS)}."
        )
    return _OPTIMIZERS[name]


@contextlib.contextmanager
def _frozen(models: Sequence[nn.Module], trained: nn.Module) -> Iterator[None]:
    with contextlib.ExitStack() as thaw:
        for parameter in {each for model in models for each in model.parameters() if each.requires_grad} - {
            *trained.parameters()
        }:
            thaw.callback(parameter.requires_grad_(False).requires_grad_)
        yield


class Planner:
    """Holds the core's question, and the dry run behind each of its passes."""

    def __init__(
        self,
        model: nn.Module,
        ranks: int = 1,
        memory: int | str | None = None,
        host_memory: int | str | None = None,
        ranks_per_host: int = 8,
        optimizer: str | type | Optimizer = "adamw",
        reference: nn.Module | Sequence[nn.Module] = (),
        allowance: int | str | None = None,
        **options: Any,
    ) -> None:
        self.models = [model, *([reference] if isinstance(reference, nn.Module) else reference or ())]
        for each in self.models:
            if isinstance(each, ShardedEngine):
                raise TypeError(
                    "plan() takes a model before it is wrapped. Pass engine.module, and the engine's options."
                )
            if not isinstance(each, nn.Module):
                raise TypeError(f"model must be an nn.Module, not {type(each).__name__}")
            if name := next(
                (
                    prefix[:-1]
                    for prefix, module in walk(each)
                    if not is_plain(module) and any(parts_of(module))
                ),
                None,
            ):
                raise ValueError(
                    f"Another library has quantised {name}. Plan the ordinary model, on meta, with "
                    'quantize="nf4".'
                )
        if unknown := sorted(options.keys() - list(inspect.signature(ShardedEngine).parameters)[2:]):
            raise TypeError(f"{unknown[0]} is no option of plan() or of the engine.")
        rule, moments, temporaries = _optimizer_kind(optimizer)
        #: What the advice repeats, since the search leaves it alone.
        self.kept = {name: value for name, value in options.items() if name not in _SEARCHED}
        self.switches: list[str] = []  #: The code for what the model has had turned on for the plan.
        if isinstance(asked := options.get("rule"), str):
            rule = str(rule_names(asked, 1)[0])
        self._given = {name: value for name, value in options.items() if name not in _NOT_CORE_OPTIONS}
        self.options = engine_options(self.models[0], **self._given)
        if self.options.state_bits == 8 and rule != FUSED:
            raise ValueError(f"state_bits=8 needs Adam, AdamW or SGD, and this optimizer runs {rule}.")
        self.ranks = whole_number("ranks", ranks)
        self.ranks_per_host = whole_number("ranks_per_host", ranks_per_host)
        self.question = _core.FitQuestion(
            self.options, self.ranks, self.ranks_per_host, rule, moments, temporaries
        )
        self.question.memory, self.question.host_memory = (
            _capacity(*each) for each in (("memory", memory), ("host_memory", host_memory))
        )
        self.question.allowance = None if allowance is None else max(0, byte_count("allowance", allowance))
        self.passes: list[tuple[str, Checkpointing | None, Activations]] = []

    def _survey(self, precision: str) -> tuple[list[_core.ModelTensors], dict[Tensor, torch.dtype]]:
        own = engine_options(self.models[0], **self._given | {"precision": precision})
        of_companions = engine_options(self.models[0], precision=precision)
        surveys = [
            _core.survey(WrappedModel(each), of_companions if at else own)
            for at, each in enumerate(self.models)
        ]
        return [tensors for tensors, _ in surveys], {
            tensor: dtype for _, casts in surveys for tensor, dtype in casts
        }

    def run(
        self, loss: Loss, precision: str, checkpointing: Checkpointing | None
    ) -> tuple[list[_core.ModelTensors], Activations]:
        with _frozen(self.models[1:], self.models[0]):
            tensors, dtypes = self._survey(precision)
            return tensors, dry_run(self.models, loss, dtypes, _DTYPES.get(precision), checkpointing)

    def add_pass(self, loss: Loss, precision: str, checkpointing: Checkpointing | None = None) -> None:
        tensors, found = self.run(loss, precision, checkpointing)
        self.passes.append((precision, checkpointing, found))
        self.question.add_pass(
            tensors, precision, found.peak, found.flops, checkpointing.code if checkpointing else ""
        )

    def search(self, loss: Loss, tries_bf16: bool = True) -> None:
        self.add_pass(loss, own := self.options.precision)
        checkpointing = None if self.passes[0][2].recomputes else checkpointing_of(self.models[0])
        narrows = (
            tries_bf16
            and own == "fp32"
            and any(each.dtype == torch.float32 for each in self.models[0].parameters())
        )
        for precision, way in dict.fromkeys(
            [(own, checkpointing), *([("bf16", None), ("bf16", checkpointing)] * narrows)]
        ):
            # What the model cannot run is no candidate.
            with contextlib.suppress(Exception):
                if (precision, way) != (own, None):
                    self.add_pass(loss, precision, way)


def _capacity(name: str, value: int | str | None) -> int:
    if value is not None and (count := byte_count(name, value)) < 1000:
        raise ValueError(f'{name} is in bytes, or has its unit as "24GB" does, not {value!r}')
    return 0 if value is None else count


class Plan:
    """The bytes on each card at the peak of a step, under the given settings. Print it for advice.

    Attributes:
        weights: Bytes of weights.
        gradients: Bytes of gradients.
        state: Bytes of optimizer state, with the master weights.
        scratch: Bytes of the engine's buffers and cache.
        activations: Bytes that the forward and backward passes hold.
        peak: The sum of those five.
        allowance: What a card needs beyond `peak`.
        host: The most that a host's ranks hold together: what they offload, or the copies of a model that is
            built in host memory.
        modules: The activations at the peak, by the module that made them.
        fits: Whether `peak` and `allowance` fit in `memory`, or None without `memory`.
        advice: The code for the fastest settings that fit, or None.
    """

    def __init__(self, planner: Planner, more: Sequence[str] = ()) -> None:
        question = planner.question
        present, best, found = question.present(), question.best(), planner.passes[0][2]
        held = present.bytes
        self.weights, self.gradients, self.state, self.scratch = (
            held.weights,
            held.gradients,
            held.state,
            held.scratch,
        )
        self.activations, self.peak, self.allowance = held.activations, held.peak, held.allowance
        # Each rank builds the model before it wraps it.
        built = sum(each.nbytes for model in planner.models for each in model.parameters() if each.is_cpu)
        self.host = max(held.host, built * min(planner.ranks, planner.ranks_per_host))
        self.modules = found.modules
        self.fits = question.fits(present) if question.memory else None
        self.advice = _code_for(planner, best) if question.memory and question.fits(best) else None
        largest = ", ".join(
            f"{name} {size(each)}" for name, each in list(found.modules.items())[:_NAMED_MODULES]
        )
        paragraphs = [
            f"With {present.arguments}, "
            f"{'the card' if planner.ranks == 1 else f'each of {planner.ranks} cards'} needs "
            f"{size(held.needed)}: {held.text()}."
            + (f" The host needs {size(self.host)}." if self.host else ""),
            " ".join([f"The most activations are in: {largest}.", *found.assumptions]),
            "\n".join(question.bars()),
            *_verdict(planner, best, self.advice),
            *more,
            *_on_logits(planner.passes[best.pass_index][2]),
        ]
        self._text = "\n\n".join(
            each
            if "\n" in each or each.startswith(" ")
            else textwrap.fill(_printable(each), 110, break_on_hyphens=False)
            for each in paragraphs
        )

    def __repr__(self) -> str:
        return self._text


def _printable(text: str) -> str:
    return "".join(each if each.isprintable() else "?" for each in text)


def _code_for(planner: Planner, candidate: _core.Candidate) -> str:
    def written(name: str, value: object) -> str:
        value = getattr(planner.options, name) if name in ("ignore", "rank_local", "unquantized") else value
        plain = pytree.tree_map_only(Path, str, value)
        is_literal = all(
            each is None or isinstance(each, (str, int, float)) for each in pytree.tree_leaves(plain)
        )
        return f", {name}={repr(plain) if is_literal else name}"

    checkpointing, others = planner.passes[candidate.pass_index][1], len(planner.models) - 1
    return "\n".join(
        [
            *["model.train()"] * is_evaluating(planner.models[0]),
            *planner.switches,
            *([checkpointing.code] if checkpointing else []),
            "engine = shardline.ShardedEngine(model, optimizer, "
            f"{candidate.arguments}{''.join(written(*each) for each in planner.kept.items())})",
            *[f"reference = shardline.ShardedEngine(reference, None, {candidate.arguments})"] * (others == 1),
            *[
                f"reference = [shardline.ShardedEngine(each, None, {candidate.arguments}) for each in "
                "reference]"
            ]
            * (others > 1),
        ]
    )


def _verdict(planner: Planner, best: _core.Candidate, code: str | None) -> list[str]:
    question = planner.question
    if not question.memory:
        return ["Give the memory of a card to learn which of these to use."]
    if code is None:
        return [
            f"Will it fit? no. Even with {best.arguments}, a card needs {size(best.bytes.needed)}"
            + (f" and the host {size(best.bytes.host)}" if best.bytes.host else "")
            + f". Of that, {size(best.bytes.activations)} is activations. Try a smaller micro-batch, more "
            "ranks, or an adapter."
        ]
    result = (
        f"This changes the result: {question.changes(best)}." if best.rounds else "The result stays the same."
    )
    if planner.passes[best.pass_index][1] and any(
        getattr(each, "track_running_stats", False) for each in planner.models[0].modules()
    ):
        result = (
            result.removesuffix(".") + ", but checkpointing updates BatchNorm's running statistics twice."
        )
    host = f" The host needs {size(best.bytes.host)} for what is offloaded." if best.bytes.host else ""
    lines = [
        f"Will it fit? yes, in {size(best.bytes.needed)}. {result}{host} The fastest settings that fit:",
        textwrap.indent(code, "    "),
    ]
    rounding = next((each for each in question.candidates() if each.rounds and question.fits(each)), None)
    if rounding and not best.rounds:
        more = " and checkpointing" if planner.passes[rounding.pass_index][1] else ""
        lines.append(f"It would be faster with {rounding.arguments}{more}, but {question.changes(rounding)}.")
    return lines


def _on_logits(found: Activations) -> list[str]:
    if 2 * found.logits < found.peak:
        return []
    return [
        f"Logits are {size(found.logits)} of those {size(found.peak)} of activations. A chunked loss never "
        "holds them all: "
        "torch's F.linear_cross_entropy, or that of TRL's SFTTrainer."
    ]


def plan(
    model: nn.Module, loss: Loss, ranks: int = 1, memory: int | str | None = None, **options: Any
) -> Plan:
    """Predicts a step's peak on each card, and finds the fastest settings that fit in `memory`.

    It needs no card and no launcher. For the method and its limits, see docs/planning.md.

    Args:
        model: On any device, or on the meta device. It is left as it was.
        loss: Takes the model, and returns one micro-batch's loss. It runs on fake tensors.
        ranks: The number of cards.
        memory: One card's, in bytes or such as "24GB".
        host_memory: One host's. Without it, any amount may be offloaded.
        ranks_per_host: By default at most eight.
        optimizer: A name such as "adamw", "sgd" or "muon", a class, or an instance.
        reference: A frozen model, or a list of them, that `loss` uses and that will be a companion.
        allowance: Bytes for CUDA and NCCL, in place of the assumed ones.
        **options: Any of the engine's, as the settings to start from.
    """
    if not callable(loss):
        raise TypeError(
            f"loss must be a function that takes the model and returns its loss, not a {type(loss).__name__}"
        )
    planner = Planner(model, ranks, memory, **options)
    planner.search(loss)
    return Plan(planner)
