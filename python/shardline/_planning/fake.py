"""Runs operators for their shapes alone, and records the life of every storage.

A fake tensor here is an ordinary CPU tensor on address space that is never touched. Torch's own fake tensors would
make Transformers take the run for tracing, and build masks that a real step does not. Small tensors that do not
depend on the weights, such as positions and masks, are computed for real.
"""

import contextlib
import dataclasses
import math
import mmap
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.flop_counter import flop_registry

from .._base.torch_internals import (
    TorchDispatchMode,
    log_softmax_operator,
    pytree,
    takes_a_device,
    written_arguments,
)

aten = torch.ops.aten

_MOST_FLOATS, _MOST_INTEGERS = 1 << 17, 1 << 24  # elements that are computed for real
_GRANULE = 512  # to which torch's CUDA allocator rounds
_NO_RESERVE = 0x4000  # Linux's MAP_NORESERVE
_CHOOSERS = (aten.topk.default, aten.argmax.default, aten.max.dim)
_READS_VALUES = {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output}


class UnpredictableError(ValueError):
    """The run needs something that shapes do not give."""


@dataclasses.dataclass
class Life:
    """Of one storage. Times count the storages made so far."""

    size: int
    shape: torch.Size
    owner: str
    born: int
    died: float = math.inf
    known: bool = False  #: It has its real values.
    ours: bool = True  #: It was made in this run, and so may be written.


class _Form(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype


class _Outcome(NamedTuple):
    """What an operator does with arguments of given forms."""

    result: Any  #: With a _Form for each new tensor, and an _Argument for each one that it was given.
    is_view: bool
    is_small: bool
    flops: float


class _Argument(NamedTuple):
    position: int
    form: _Form


def _form_of(tensor: Tensor) -> _Form:
    return _Form(tuple(tensor.shape), tensor.stride(), tensor.dtype)


def is_small(tensor: Tensor) -> bool:
    return tensor.numel() <= (_MOST_FLOATS if tensor.is_floating_point() else _MOST_INTEGERS)


def _mapped(value: Any, kinds: Any, change: Callable[[Any], Any]) -> Any:
    """Lists become tuples, so that arguments can be keys. It is many times faster than a pytree's map."""
    if isinstance(value, kinds):
        return change(value)
    return (
        tuple([_mapped(each, kinds, change) for each in value]) if isinstance(value, (list, tuple)) else value
    )


class FakeRun(TorchDispatchMode):
    """With `crowded`, all tokens choose the same experts. Otherwise they spread evenly."""

    def __init__(self, crowded: bool = False) -> None:
        super().__init__()
        self.owner = ""  #: To whom new storages are put down.
        self.lives: list[Life] = []
        self.peak = self.peak_time = self._now = 0
        self.flops = 0.0
        self.largest_softmax = torch.Size([0])
        self.follows_choices = False  #: Values were read after choices had been made up.
        self.bounded: set[str] = set()  #: The owners in which a mask was taken to keep everything.
        #: The gradients that trainable tensors outside the models had before.
        self.outside: dict[Tensor, Tensor | None] = {}
        self._crowded, self._has_chosen = crowded, False
        self._living: dict[int, Life] = {}
        self._outcomes: dict[Any, _Outcome] = {}
        self._visitors: set[tuple[int, int, int]] = set()
        self._twins: dict[Tensor, Tensor] = {}
        self._space = mmap.mmap(-1, mmap.PAGESIZE)

    def fake(self, shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        if 0 in shape:
            return torch.empty_strided(shape, strides, dtype=dtype, device="cpu")
        count = 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
        if count * dtype.itemsize > len(self._space):
            flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _NO_RESERVE
            self._space = mmap.mmap(-1, 2 * count * dtype.itemsize, flags)
        storage = torch.frombuffer(self._space, dtype=dtype, count=count).untyped_storage()
        return torch.empty(0, dtype=dtype, device="cpu").set_(storage, 0, shape, strides)

    def resident(self, tensor: Tensor, dtype: torch.dtype, with_values: bool) -> Tensor:
        """A twin of a model's tensor, whose bytes the engine's plan counts."""
        twin = self._twin_of(tensor, dtype, with_values)
        self._note(twin, with_values and not tensor.is_meta and is_small(tensor), counted=False)
        return twin

    def require_values(self, tensor: Tensor, reader: str) -> None:
        life = self._living.get(id(tensor.untyped_storage()))
        if tensor.is_meta or (life and not life.known):
            raise UnpredictableError(
                f"{reader} reads a tensor whose values depend on the weights, or are on meta"
            )
        self.follows_choices |= self._has_chosen

    def _twin_of(self, tensor: Tensor, dtype: torch.dtype, with_values: bool) -> Tensor:
        if with_values and not tensor.is_meta and is_small(tensor):
            return tensor.detach().to("cpu", dtype, copy=True)
        return self.fake(tuple(tensor.shape), tensor.stride(), dtype)

    def _note(self, tensor: Tensor, known: bool, counted: bool = True, ours: bool = True) -> Life:
        storage = tensor.untyped_storage()
        if (life := self._living.get(id(storage))) is None:
            life = self._living[id(storage)] = self._born(storage.nbytes() * counted, tensor.shape)
            life.known, life.ours = known, ours
            weakref.finalize(storage, self._freed, id(storage))
        return life

    def _born(self, size: int, shape: torch.Size) -> Life:
        self.lives.append(life := Life(-(-size // _GRANULE) * _GRANULE, shape, self.owner, len(self.lives)))
        self._now += life.size
        if self._now > self.peak:
            self.peak, self.peak_time = self._now, life.born
        return life

    def _freed(self, key: int) -> None:
        life = self._living.pop(key)
        life.died = len(self.lives)
        self._now -= life.size

    def _taken_in(self, tensor: Tensor) -> Tensor:
        """One from outside the run is never written."""
        if tensor.layout != torch.strided or tensor.is_nested:
            raise UnpredictableError("it uses a sparse or nested tensor")
        if tensor.is_cpu and id(tensor.untyped_storage()) in self._living:
            return tensor
        if tensor.requires_grad and tensor not in self.outside:
            if not tensor.is_leaf:
                raise UnpredictableError("it uses a tensor that has a graph from before the run")
            self.outside[tensor], tensor.grad = tensor.grad, None
        if not tensor.is_cpu and tensor not in self._twins:
            self._twins[tensor] = self._twin_of(tensor, tensor.dtype, True)
        known = not tensor.requires_grad and (tensor.is_cpu or (not tensor.is_meta and is_small(tensor)))
        self._note(tensor := self._twins.get(tensor, tensor), known, counted=False, ours=False)
        return tensor

    def _count_visitors(self, tensors: list[Tensor]) -> None:
        """A tensor from outside may be a whole data set, so only a part that meets the model counts."""
        for tensor in tensors:
            part = (id(tensor.untyped_storage()), tensor.storage_offset(), tensor.numel())
            if not self._note(tensor, False).ours and part not in self._visitors:
                self._visitors.add(part)
                self._born(min(tensor.nbytes, tensor.untyped_storage().nbytes()), tensor.shape)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.namespace in ("c10d", "_c10d_functional"):
            raise UnpredictableError("it communicates between ranks")
        if kind := next((each for each in types if each is not Tensor), None):
            raise UnpredictableError(f"it uses a {kind.__name__}, which is no plain tensor")
        if func is aten.lift_fresh.default:
            self._note(args[0], True)
        tensors: list[Tensor] = []

        def take(tensor: Tensor) -> Tensor:
            tensors.append(self._taken_in(tensor))
            return tensors[-1]

        args = _mapped(args, Tensor, take)
        kwargs = {name: _mapped(value, Tensor, take) for name, value in (kwargs or {}).items()}
        kwargs |= {
            name: value
            for name, value in (("device", torch.device("cpu")), ("pin_memory", False))
            if name in kwargs
        }
        if func.is_view or func.overloadpacket is aten.set_:
            return func(*args, **kwargs)
        written = [self._note(each, False) for each in written_arguments(func, args, kwargs)]
        known = all(self._note(each, False).known for each in tensors) and all(life.ours for life in written)
        if known and _READS_VALUES.intersection(func.tags) and func is not aten.index.Tensor:
            self.follows_choices |= self._has_chosen
            return self._computed(func, args, kwargs)
        if func.overloadpacket in (aten.index, aten.nonzero, aten.masked_select):
            func, args = self._without_masks(func, args)
            known = known and all(
                self._note(each, False).known for each in pytree.tree_leaves(args) if isinstance(each, Tensor)
            )
            tensors = [each for each in pytree.tree_leaves(args) if isinstance(each, Tensor)]
        outcome = self._outcome(func, args, kwargs)
        if not known:
            self._count_visitors(tensors)
        self.flops += outcome.flops
        if func.overloadpacket is log_softmax_operator and args[0].numel() > self.largest_softmax.numel():
            self.largest_softmax = args[0].transpose(args[1], -1).shape
        if outcome.is_view or (known and outcome.is_small):
            return self._computed(func, args, kwargs)
        for life in written:
            life.known = False
        return self._made_up(func, args, kwargs, tensors, outcome)

    def _computed(self, func: Any, args: Any, kwargs: Any) -> Any:
        result = func(*args, **kwargs)
        if func.overloadpacket is aten.rand and result.numel() == 1:
            result.fill_(1 - 2**-10)  # a draw that may drop a layer keeps it
        _mapped(result, Tensor, lambda tensor: self._note(tensor, True))
        return result

    def _made_up(self, func: Any, args: Any, kwargs: Any, tensors: list[Tensor], outcome: _Outcome) -> Any:
        def made(part: _Form | _Argument) -> Tensor:
            if isinstance(part, _Argument):
                tensor = tensors[part.position]
                if _form_of(tensor) != part.form:  # it is resized, as an empty `out` is
                    self._note(tensor.set_(self.fake(*part.form)), False)
                return tensor
            chooses = (
                func in _CHOOSERS and part.dtype == torch.long and math.prod(part.shape) <= _MOST_INTEGERS
            )
            tensor = self._choices(func, args, kwargs, part.shape) if chooses else self.fake(*part)
            self._note(tensor, chooses)
            return tensor

        result = _mapped(outcome.result, (_Form, _Argument), made)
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
        turns = torch.arange(math.prod(shape), device="cpu").view(order)
        chosen = turns % max(1, (args[1] if is_topk else 1) if self._crowded else among)
        return chosen.transpose(dim, -1).contiguous() if is_topk else chosen

    def _without_masks(self, func: Any, args: Any) -> tuple[Any, Any]:
        """An operator with the same result's form that reads no mask. One without values keeps everything."""

        def kept(mask: Tensor) -> int:
            if self._note(mask, False).known:
                self.follows_choices |= self._has_chosen
                return int(mask.count_nonzero())
            self.bounded.add(self.owner)
            return mask.numel()

        def indices(index: Tensor | None) -> list[Tensor | None]:
            if index is None or index.dtype not in (torch.bool, torch.uint8):
                return [index]
            if is_known := self._note(index, False).known:
                kept(index)
            found = (
                index.nonzero()
                if is_known
                else self.fake((kept(index), index.dim()), (index.dim(), 1), torch.long)
            )
            self._note(found, is_known)
            return list(found.unbind(1))

        if func is aten.nonzero.default:
            return aten.empty_like.default, (self._blank((kept(args[0]), args[0].dim()), torch.long),)
        if func is aten.masked_select.default:
            values, mask = torch.broadcast_tensors(*args)
            return aten.empty_like.default, (self._blank((kept(mask),), values.dtype),)
        return func, (
            args[0],
            tuple(each for index in args[1] for each in indices(index)),
        ) if func is aten.index.Tensor else args

    def _blank(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        tensor = self.fake(shape, torch.empty(shape, device="meta").stride(), dtype)
        self._note(tensor, False, counted=False)
        return tensor

    def _outcome(self, func: Any, args: Any, kwargs: Any) -> _Outcome:
        # A number's type is part of the key, since 1 == 1.0 == True.
        key = (
            func,
            _mapped(
                (args, tuple(kwargs.items())),
                (Tensor, int, float),
                lambda each: _form_of(each) if isinstance(each, Tensor) else (type(each), each),
            ),
        )
        with contextlib.suppress(KeyError):
            return self._outcomes[key]
        metas: list[Tensor] = []

        def on_meta(tensor: Tensor) -> Tensor:
            metas.append(
                torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")
            )
            return metas[-1]

        args = _mapped(args, Tensor, on_meta)
        kwargs = {name: _mapped(value, Tensor, on_meta) for name, value in kwargs.items()}
        if "device" in kwargs or (not metas and takes_a_device(func)):
            kwargs["device"] = torch.device("meta")
        if (
            _READS_VALUES.intersection(func.tags)
            and func is not aten.index.Tensor
            and not kwargs.get("output_size")
        ):
            raise UnpredictableError(
                f"{func.__name__} reads a tensor whose values depend on the weights, or are on meta"
            )
        try:
            result = (
                _grouped_product(*args, **kwargs)
                if func.__name__ == "_grouped_mm.default"
                else func(*args, **kwargs)
            )
        except NotImplementedError:
            raise UnpredictableError(f"{func} has no kernel for the meta device") from None
        outputs = [each for each in pytree.tree_leaves(result) if isinstance(each, Tensor)]
        given = {id(each): position for position, each in enumerate(metas)}
        storages = [each.untyped_storage() for each in metas]
        is_view = (torch.Tag.inplace_view in func.tags and "resize" not in func.__name__) or any(
            id(each) not in given and any(each.untyped_storage() is storage for storage in storages)
            for each in outputs
        )
        count = flop_registry.get(func.overloadpacket)
        forms = _mapped(
            result,
            Tensor,
            lambda each: _Argument(given[id(each)], _form_of(each)) if id(each) in given else _form_of(each),
        )
        self._outcomes[key] = _Outcome(
            list(forms) if isinstance(result, list) else forms,
            is_view,
            all(map(is_small, outputs)),
            count(*args, **kwargs, out_val=result) if count else 0,
        )
        return self._outcomes[key]


def _grouped_product(a: Tensor, b: Tensor, offs: Tensor | None = None, *_: object, **__: object) -> Tensor:
    """Torch's meta kernel takes only bf16."""
    groups = () if a.dim() != b.dim() else (len(a if offs is None else offs),)
    return a.new_empty(*groups, a.shape[-2], b.shape[-1])
