"""One forward and backward on fake tensors, after which the models are as they were."""

import collections
import contextlib
import dataclasses
import functools
import random
import re
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from .._base.torch_internals import buffers_of, parameters_of
from .._models.adapter import walk
from .._models.batch import map_tensors
from .._models.conventions import is_diffusers, is_transformers, outermost
from .card import as_on_a_card
from .fake import FakeRun, UnpredictableError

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
        f"for block in {path(prefix)}:\n    block.forward = partial(checkpoint, block.forward, use_reentrant=False)"
    )
    return Checkpointing(code, apply)


@contextlib.contextmanager
def _faked(run: FakeRun, models: Sequence[nn.Module], dtypes: Mapping[Tensor, torch.dtype]) -> Iterator[None]:
    """Changes the models in place, so that closures and bound methods meet the fake tensors too."""
    modules = {module: dict(vars(module)) for model in models for module in model.modules()}
    configs = [
        (config, dict(vars(config)))
        for module in modules
        if is_transformers(module)
        for config in [module.config]
    ]
    twins: dict[Tensor, Tensor] = {}

    def twin_of(tensor: Tensor) -> Tensor:
        if tensor not in twins:
            is_weight = isinstance(tensor, nn.Parameter)
            twin = run.resident(tensor, dtypes.get(tensor, tensor.dtype), with_values=not is_weight)
            twins[tensor] = nn.Parameter(twin, tensor.requires_grad) if is_weight else twin
            if is_weight and tensor.requires_grad:  # the engine takes each gradient as it is finished
                twins[tensor].register_post_accumulate_grad_hook(lambda weight: setattr(weight, "grad", None))  # type: ignore[no-untyped-call, unused-ignore]
        return twins[tensor]

    try:
        for module, attributes in modules.items():
            vars(module).update(
                {
                    name: value.copy()
                    for name, value in attributes.items()
                    if type(value) in (dict, collections.OrderedDict, list, set)
                }
            )
            for table in (parameters_of(module), buffers_of(module)):
                table.update({name: twin_of(tensor) for name, tensor in table.items() if tensor is not None})
        yield
    finally:
        for owner, attributes in (*modules.items(), *configs):
            vars(owner).clear()
            vars(owner).update(attributes)
        for tensor, gradient in run.outside.items():
            tensor.grad = gradient


class _Owners:
    """Puts new storages down to the module that is running."""

    def __init__(self, run: FakeRun, model: nn.Module) -> None:
        self._run, self._outer = run, list[str]()
        self.recomputes = False
        for name, module in model.named_modules():
            owner = re.sub(r"(?<![^.])\d+(?![^.])", "*", name) or _LOSS
            module.register_forward_pre_hook(functools.partial(self._enter, owner))
            module.register_forward_hook(self._leave, always_call=True)

    def _enter(self, owner: str, *_: object) -> None:
        self.recomputes |= self._run.owner == _BACKWARD
        self._outer.append(self._run.owner)
        self._run.owner = owner

    def _leave(self, *_: object) -> None:
        self._run.owner = self._outer.pop()


def _place(dtype: torch.dtype, _: nn.Module, args: Any, kwargs: Any) -> Any:
    return map_tensors(
        (args, kwargs), lambda tensor, _: tensor.to(dtype) if tensor.is_floating_point() else tensor
    )


def _refusal(error: Exception) -> ValueError:
    frames = traceback.extract_tb(error.__traceback__)
    libraries = tuple(
        str(folder) + "/" for folder in (Path(torch.__file__).parent, Path(__file__).parents[1])
    )
    frame = next((each for each in reversed(frames) if not each.filename.startswith(libraries)), frames[-1])
    return ValueError(
        f"The activations cannot be predicted from shapes, since {error}. That is at {frame.filename}, line {frame.lineno}: "
        f"{frame.line}\nLeave that out of the loss that you plan with, or give it the largest size that it can have."
    )


def dry_run(
    models: Sequence[nn.Module],
    loss: Loss,
    dtypes: Mapping[Tensor, torch.dtype],
    batch_dtype: torch.dtype | None,
    checkpointing: Checkpointing | None = None,
    crowded: bool = False,
) -> Activations:
    """The first model is the one that trains. `dtypes` has those that wrapping gives the parameters."""
    run, model, state = FakeRun(crowded), models[0], random.getstate()
    with _faked(run, models, dtypes), torch.random.fork_rng(devices=[]), torch.enable_grad():
        if not any(each.training for each in model.modules()):  # as from_pretrained leaves it
            model.train()
        if checkpointing:
            checkpointing.apply()
        owners = _Owners(run, model)
        for each in models if batch_dtype else ():
            each.register_forward_pre_hook(functools.partial(_place, batch_dtype), with_kwargs=True)  # type: ignore[arg-type]
        try:
            with as_on_a_card(run), run:
                run.owner = _LOSS
                value = loss(model)
                if not isinstance(value, Tensor) or value.numel() != 1 or not value.requires_grad:
                    raise ValueError(
                        f"loss(model) must return a tensor of one element that requires a gradient, not {_described(value)}."
                    )
                run.owner = _BACKWARD
                value.backward()  # type: ignore[no-untyped-call, unused-ignore]
        except UnpredictableError as error:
            raise _refusal(error) from None
        finally:
            random.setstate(state)
    result = _summary(run, owners.recomputes)
    if crowded or not run.follows_choices:
        return result
    return max(
        result, dry_run(models, loss, dtypes, batch_dtype, checkpointing, True), key=lambda each: each.peak
    )


def _described(value: object) -> str:
    if not isinstance(value, Tensor):
        return f"a {type(value).__name__}"
    return (
        f"one of shape {list(value.shape)}"
        if value.numel() != 1
        else "one that depends on no trainable weight"
    )


def _summary(run: FakeRun, recomputes: bool) -> Activations:
    held: collections.Counter[str] = collections.Counter()
    logits, classes = 0, run.largest_softmax[-1]
    for life in run.lives[: run.peak_time + 1]:
        if life.died > run.peak_time and life.size:
            held[life.owner] += life.size
            logits += (
                life.size
                if classes in life.shape
                and 2 * life.shape.numel() > run.largest_softmax.numel()
                and life.shape.numel() < 2 * run.largest_softmax.numel()
                else 0
            )
    assumptions = [
        f"A mask in {owner} depends on the weights, and is taken to keep everything."
        for owner in sorted(run.bounded)
    ]
    if run.follows_choices:
        assumptions.append(
            "Shapes depend on what topk or argmax chooses, as in a router. This is the larger peak of two: with the choices spread evenly, and all alike."
        )
    return Activations(run.peak, run.flops, dict(held.most_common()), logits, recomputes, tuple(assumptions))
