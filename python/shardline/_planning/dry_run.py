"""One forward and backward on fake tensors, after which the models are as they were."""

import collections
import contextlib
import dataclasses
import functools
import re
import traceback
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from .._models.adapter import walk
from .._models.batch import map_tensors
from .._models.conventions import is_diffusers, is_transformers, outermost
from .card import as_on_a_card
from .fake import FakeRun, Luck
from .forms import UnpredictableError
from .ledger import Ledger
from .restoring import faked, forget, host_random_state

Loss = Callable[[Any], Tensor]

_LOSS, _BACKWARD = "the loss and the batch", "backward"
_SWITCHES = (
    "activation_checkpointing_enable",
    "gradient_checkpointing_enable",
    "enable_gradient_checkpointing",
)


class Checkpointing(NamedTuple):
    """A way to turn activation checkpointing on."""

    code: str
    apply: Callable[[], object]


@dataclasses.dataclass(frozen=True)
class Activations:
    peak: int
    flops: float
    modules: dict[str, int]  #: What each holds at the peak, the largest first. A star stands for any index.
    logits: int  #: Of the peak.
    recomputes: bool
    assumptions: tuple[str, ...]


def checkpointing_of(model: nn.Module) -> Checkpointing | None:
    """The library's own switch, or else a checkpoint around each block of the largest list."""

    def path(prefix: str) -> str:
        return f"model.get_submodule({prefix[:-1]!r})" if prefix else "model"

    for prefix, part in outermost(model, is_transformers, is_diffusers):
        switch = next(each for each in _SWITCHES if hasattr(part, each))
        # PEFT passes the call on.
        return Checkpointing(
            f"{path('' if hasattr(model, switch) else prefix)}.{switch}()", getattr(part, switch)
        )
    lists = [
        (prefix, each)
        for prefix, each in walk(model)
        if isinstance(each, (nn.ModuleList, nn.Sequential)) and len(each) > 1
    ]
    if not lists:
        return None
    prefix, blocks = max(lists, key=lambda entry: sum(each.numel() for each in entry[1].parameters()))

    def apply() -> None:
        for block in blocks:
            block.forward = functools.partial(checkpoint, block.forward, use_reentrant=False)

    code = (
        "from functools import partial\nfrom torch.utils.checkpoint import checkpoint\n"
        f"for block in {path(prefix)}:\n    block.forward = partial(checkpoint, block.forward, "
        "use_reentrant=False)"
    )
    return Checkpointing(code, apply)


class _Owners:
    """Puts new storages down to the module that is running."""

    def __init__(self, ledger: Ledger, model: nn.Module) -> None:
        self._ledger, self._outer = ledger, list[str]()
        self.recomputes = False
        for name, module in model.named_modules():
            owner = re.sub(r"(?<![^.])\d+(?![^.])", "*", name) or _LOSS
            module.register_forward_pre_hook(functools.partial(self._enter, owner))
            module.register_forward_hook(self._leave, always_call=True)

    def _enter(self, owner: str, *_: object) -> None:
        self.recomputes |= self._ledger.owner == _BACKWARD
        self._outer.append(self._ledger.owner)
        self._ledger.owner = owner

    def _leave(self, *_: object) -> None:
        self._ledger.owner = self._outer.pop()


def is_evaluating(model: nn.Module) -> bool:
    """As from_pretrained leaves a model, also under an adapter."""
    parts = [model, *(part for _, part in outermost(model, is_transformers, is_diffusers))]
    return any(not part.training and any(each.requires_grad for each in part.parameters()) for part in parts)


def _place(dtype: torch.dtype, _: nn.Module, args: Any, kwargs: Any) -> Any:
    return map_tensors(
        (args, kwargs), lambda tensor, _: tensor.to(dtype) if tensor.is_floating_point() else tensor
    )


def _refusal(error: Exception) -> str:
    frames = traceback.extract_tb(error.__traceback__)
    libraries = tuple(
        str(folder) + "/" for folder in (Path(torch.__file__).parent, Path(__file__).parents[1])
    )
    frame = next((each for each in reversed(frames) if not each.filename.startswith(libraries)), frames[-1])
    return (
        f"The activations cannot be predicted from shapes, since {error}. That is at {frame.filename}, line "
        f"{frame.lineno}: "
        f"{frame.line}\nPlan with a loss that avoids it, or that uses the largest size that it can give."
    )


def dry_run(
    models: Sequence[nn.Module],
    loss: Loss,
    dtypes: Mapping[Tensor, torch.dtype],
    batch_dtype: torch.dtype | None,
    checkpointing: Checkpointing | None,
) -> Activations:
    """The first model is the one that trains. `dtypes` has those that wrapping gives the parameters."""

    def differentiate(run: FakeRun) -> Activations:
        model, before = models[0], host_random_state()
        if is_evaluating(model):
            model.train()
        if checkpointing:
            checkpointing.apply()
        owners = _Owners(run.ledger, model)
        for each in models if batch_dtype else ():
            each.register_forward_pre_hook(functools.partial(_place, batch_dtype), with_kwargs=True)  # type: ignore[arg-type]
        with torch.enable_grad(), as_on_a_card(run), run:
            run.ledger.owner = _LOSS
            value = loss(model)
            if not isinstance(value, Tensor) or value.numel() != 1 or not value.requires_grad:
                raise ValueError(
                    "loss(model) must return a tensor of one element that requires a gradient, not "
                    f"{_described(value)}."
                )
            run.ledger.owner = _BACKWARD
            value.backward()  # type: ignore[no-untyped-call, unused-ignore]
        return _summary(run, owners.recomputes, host_random_state()[: len(before)] != before)

    def attempt(run: FakeRun) -> Activations:
        try:
            with faked(run, models, dtypes):
                return differentiate(run)
        except (UnpredictableError, NotImplementedError) as error:
            refusal = _refusal(error)
        except Exception as error:
            traceback.clear_frames(error.__traceback__)  # they hold fake tensors
            raise
        finally:
            forget(run)
        raise ValueError(refusal)

    results = [attempt(first := FakeRun(Luck.EVEN_AND_HIGH))]
    for luck, matters in (
        (Luck.FIRST_AND_LOW, first.follows_choices or first.draws),
        (Luck.LAST_AND_HIGH, first.follows_choices),
    ):
        with contextlib.suppress(ValueError):  # such luck may leave nothing to train
            results += [attempt(FakeRun(luck))] if matters else []
    return max(results, key=lambda each: each.peak)


def _described(value: object) -> str:
    if not isinstance(value, Tensor):
        return f"a {type(value).__name__}"
    return (
        f"one of shape {list(value.shape)}"
        if value.numel() != 1
        else "one that depends on no trainable weight"
    )


def _summary(run: FakeRun, recomputes: bool, drew_on_the_host: bool) -> Activations:
    held: collections.Counter[str] = collections.Counter()
    logits, softmax = 0, run.largest_softmax
    for life in run.ledger.at_peak():
        held[life.owner] += life.size
        if softmax[-1] in life.shape and softmax.numel() / 2 < life.shape.numel() < 2 * softmax.numel():
            logits += life.size
    assumptions = [
        f"A mask in {owner} has no known values, and is taken to keep everything."
        for owner in sorted(run.bounded)
    ]
    if run.follows_choices:
        assumptions.append(
            "Shapes depend on what topk or argmax chooses, as in a router. This is the largest of three "
            "peaks: with the "
            "choices spread evenly, all on the first, and all on the last. If another choice costs more, so "
            "will the step."
        )
    if drew_on_the_host:
        assumptions.append(
            "The run drew random numbers in Python or NumPy. If they decide shapes or layers, this is one "
            "sample."
        )
    return Activations(
        run.ledger.peak, run.flops, dict(held.most_common()), logits, recomputes, tuple(assumptions)
    )
