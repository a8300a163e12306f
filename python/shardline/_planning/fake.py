"""Runs operators for their shapes alone.

A fake tensor here is an ordinary CPU tensor on address space that is never touched. Torch's own fake tensors
would make Transformers take the run for tracing, and build masks that a real step does not. Tensors that do
not depend on the weights, such as positions and masks, are computed for real while they are not too large.
"""

import enum
import math
import mmap
import warnings
from typing import Any

import torch
from torch import Tensor, nn

from .._base.torch_internals import TorchDispatchMode, log_softmax_operator, written_arguments
from .forms import (
    NO_VALUES,
    Argument,
    Form,
    Outcome,
    UnpredictableError,
    form_of,
    key_of,
    mapped,
    outcome_of,
    reads_values,
)
from .ledger import Ledger

aten = torch.ops.aten

# Bytes that are computed for real: always, in one tensor, and in all that are alive.
_ALWAYS_REAL, _LARGEST_REAL, _ALL_REAL = 1 << 20, 128 << 20, 512 << 20
_MANY_OPERATORS = 500_000
_NO_RESERVE = 0x4000  # Linux's MAP_NORESERVE
_CHOOSERS = (aten.topk.default, aten.argmax.default, aten.max.dim)
_DRAWS = (aten.rand, aten.uniform_, aten.bernoulli, aten.bernoulli_)


class Luck(enum.Enum):
    """Which experts the tokens choose, and how a draw of one number falls."""

    EVEN_AND_HIGH = enum.auto()
    FIRST_AND_LOW = enum.auto()
    LAST_AND_HIGH = enum.auto()


class FakeRun(TorchDispatchMode):
    def __init__(self, luck: Luck) -> None:
        super().__init__()  # type: ignore[no-untyped-call, unused-ignore]
        self.ledger = Ledger()
        self.flops = 0.0
        self.largest_softmax = torch.Size([0])
        self.follows_choices = False  #: Values were read after choices had been made up.
        self.draws = False
        self.bounded: set[str] = set()  #: The owners in which a mask was taken to keep everything.
        #: The gradients that trainable tensors outside the models had before.
        self.outside: dict[Tensor, Tensor | None] = {}
        self._luck, self._has_chosen, self._operators = luck, False, 0
        self._outcomes: dict[object, Outcome] = {}
        self._twins: dict[Tensor, Tensor] = {}
        self._spaces = [mmap.mmap(-1, _ALWAYS_REAL, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)]

    def twin_of(self, tensor: Tensor, dtype: torch.dtype, with_values: bool, ours: bool = True) -> Tensor:
        """Its bytes are not counted."""
        known = with_values and not tensor.is_meta and tensor.nbytes <= _LARGEST_REAL
        twin = (
            tensor.detach().to("cpu", dtype, copy=True)
            if known
            else self._fake(form_of(tensor)._replace(dtype=dtype))
        )
        self.ledger.note(twin, known, counted=False, ours=ours)
        return twin

    def require_values(self, tensor: Tensor, reader: str) -> None:
        if tensor.is_meta or ((life := self.ledger.find(tensor)) and not life.known):
            raise UnpredictableError(f"{reader} reads {NO_VALUES}")
        self.follows_choices |= self._has_chosen

    def poison(self) -> None:
        """Makes the start of every fake tensor NaN, for those that the program has kept."""
        for space in self._spaces:
            space[:_ALWAYS_REAL] = b"\xff" * _ALWAYS_REAL

    def _fake(self, form: Form) -> Tensor:
        shape, strides, dtype = form
        if 0 in shape:
            return torch.empty_strided(shape, strides, dtype=dtype, device="cpu")
        count = 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
        if count * dtype.itemsize > len(self._spaces[-1]):
            self._spaces.append(
                mmap.mmap(-1, 2 * count * dtype.itemsize, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _NO_RESERVE)
            )
        storage = torch.frombuffer(self._spaces[-1], dtype=dtype, count=count).untyped_storage()
        return torch.empty(0, dtype=dtype, device="cpu").set_(storage, 0, shape, strides)

    def _taken_in(self, tensor: Tensor) -> Tensor:
        """One from outside the run is never written."""
        if tensor.layout != torch.strided or tensor.is_nested:
            raise UnpredictableError("it uses a sparse or nested tensor")
        if tensor.is_cpu and self.ledger.find(tensor):
            return tensor
        if tensor.requires_grad and tensor not in self.outside:
            if not tensor.is_leaf:
                raise UnpredictableError("it uses a tensor that has a graph from before the run")
            self.outside[tensor], tensor.grad = tensor.grad, None
        if tensor.is_cpu:
            self.ledger.note(tensor, not tensor.requires_grad, counted=False, ours=False)
        elif tensor not in self._twins:
            self._twins[tensor] = self.twin_of(tensor, tensor.dtype, not tensor.requires_grad, ours=False)
        return self._twins.get(tensor, tensor)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.namespace in ("c10d", "_c10d_functional"):
            raise UnpredictableError("it communicates between ranks")
        if kind := next((each for each in types if each not in (Tensor, nn.Parameter)), None):
            raise UnpredictableError(f"it uses a {kind.__name__}, which is no plain tensor")
        self._operators += 1
        if self._operators % _MANY_OPERATORS == 0:
            warnings.warn(
                f"The dry run is still going, after {self._operators:,} operators. The model may loop over "
                "its tokens.",
                stacklevel=1,
            )
        if func is aten.lift_fresh.default:
            self.ledger.note(args[0], True)
        args = mapped(args, Tensor, self._taken_in)
        kwargs = {name: mapped(value, Tensor, self._taken_in) for name, value in (kwargs or {}).items()}
        kwargs |= {
            name: value
            for name, value in (("device", torch.device("cpu")), ("pin_memory", False))
            if name in kwargs
        }
        if func.is_view or func.overloadpacket is aten.set_:
            return func(*args, **kwargs)
        if func.overloadpacket in (aten.index, aten.nonzero, aten.masked_select):
            func, args = self._without_masks(func, args)
        tensors: list[Tensor] = []
        mapped((args, tuple(kwargs.values())), Tensor, tensors.append)
        written = [self.ledger.note(each) for each in written_arguments(func, args, kwargs)]
        known = all(self.ledger.note(each).known for each in tensors) and all(life.ours for life in written)
        if known and reads_values(func):
            self.follows_choices |= self._has_chosen
            return self._computed(func, args, kwargs)
        if (outcome := self._outcomes.get(key := key_of(func, args, kwargs))) is None:
            outcome = self._outcomes[key] = outcome_of(func, args, kwargs)
        self.flops += outcome.flops
        if func.overloadpacket is log_softmax_operator and args[0].numel() > self.largest_softmax.numel():
            self.largest_softmax = args[0].transpose(args[1], -1).shape
        room = max(_ALWAYS_REAL, min(_LARGEST_REAL, _ALL_REAL - self.ledger.real_bytes))
        if outcome.is_view or (known and outcome.size <= room):
            return self._computed(func, args, kwargs)
        for tensor in () if known else tensors:
            self.ledger.count_visitor(tensor)
        for life in written:
            life.known = False
        return self._made_up(func, args, kwargs, tensors, outcome)

    def _computed(self, func: Any, args: Any, kwargs: Any) -> Any:
        result = func(*args, **kwargs)
        if func.overloadpacket in _DRAWS and result.numel() == 1:  # it may decide whether a layer runs
            self.draws = True
            low, high = (
                (*args[1:3], *(0, 1)[len(args[1:3]) :]) if func.overloadpacket is aten.uniform_ else (0, 1)
            )
            margin = 0 if "bernoulli" in func.__name__ else (high - low) / 256
            result.fill_(low + margin if self._luck is Luck.FIRST_AND_LOW else high - margin)
        mapped(result, Tensor, lambda tensor: self.ledger.note(tensor, True))
        return result

    def _made_up(self, func: Any, args: Any, kwargs: Any, tensors: list[Tensor], outcome: Outcome) -> Any:
        def made(part: Form | Argument) -> Tensor:
            if isinstance(part, Argument):
                tensor = tensors[part.position]
                if form_of(tensor) != part.form:  # it is resized, as an empty `out` is
                    self.ledger.note(tensor.set_(self._fake(part.form).untyped_storage(), 0, *part.form[:2]))
                return tensor
            chooses = (
                func in _CHOOSERS and part.dtype == torch.long and 8 * math.prod(part.shape) <= _LARGEST_REAL
            )
            tensor = self._choices(func, args, kwargs, part.shape) if chooses else self._fake(part)
            self.ledger.note(tensor, chooses)
            return tensor

        result = mapped(outcome.result, (Form, Argument), made)
        return list(result) if isinstance(outcome.result, list) else result

    def _choices(self, func: Any, args: Any, kwargs: Any, shape: tuple[int, ...]) -> Tensor:
        """The indices that a router would pick."""
        self._has_chosen = True
        is_topk = func is aten.topk.default
        dim = (*args, kwargs.get("dim", -1 if is_topk else None))[1 + is_topk]
        among = args[0].numel() if dim is None else args[0].shape[dim]
        order = list(shape)
        if is_topk:
            order[dim], order[-1] = order[-1], order[dim]
        used = among if self._luck is Luck.EVEN_AND_HIGH else args[1] if is_topk else 1
        chosen = torch.arange(math.prod(shape), device="cpu").view(order) % max(1, used)
        chosen = among - 1 - chosen if self._luck is Luck.LAST_AND_HIGH else chosen
        return chosen.transpose(dim, -1).contiguous() if is_topk else chosen

    def _without_masks(self, func: Any, args: Any) -> tuple[Any, Any]:
        """An operator with the same result's form that reads no mask. One without values keeps everything."""

        def blank(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
            return self.twin_of(torch.empty(shape, device="meta"), dtype, False)

        def places(mask: Tensor) -> Tensor:
            if not self.ledger.note(mask).known:
                self.bounded.add(self.ledger.owner)
                return blank((mask.numel(), mask.dim()), torch.long)
            self.follows_choices |= self._has_chosen
            self.ledger.note(found := mask.nonzero(), True)
            return found

        def indices(index: Tensor | None) -> tuple[Tensor | None, ...]:
            is_mask = index is not None and index.dtype in (torch.bool, torch.uint8)
            return places(index).unbind(1) if index is not None and is_mask else (index,)

        if func is aten.nonzero.default:
            return aten.clone.default, (places(args[0]),)
        if func is aten.masked_select.default:
            values, mask = torch.broadcast_tensors(*args)
            return aten.index.Tensor, (values, indices(mask))
        return func, (args[0], sum(map(indices, args[1]), ())) if func is aten.index.Tensor else args
