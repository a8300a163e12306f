"""What an operator makes of arguments of given shapes, from its kernel for the meta device."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.flop_counter import flop_registry

from .._base.torch_internals import pytree, takes_a_device

#: Why a tensor has no values.
NO_VALUES = "a tensor that depends on the weights, is on meta, or is too large to compute"


class UnpredictableError(ValueError):
    """The run needs something that shapes do not give."""


class Form(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype


class Argument(NamedTuple):
    position: int  #: Among the tensors.
    form: Form


class Outcome(NamedTuple):
    result: Any  #: With a Form for each new tensor, and an Argument for each one that the operator was given.
    is_view: bool
    size: int
    flops: float


def form_of(tensor: Tensor) -> Form:
    return Form(tuple(tensor.shape), tensor.stride(), tensor.dtype)


def mapped(value: Any, kinds: Any, change: Callable[[Any], Any]) -> Any:
    """Lists become tuples, so that arguments can be keys. It is many times faster than a pytree's map."""
    if isinstance(value, kinds):
        return change(value)
    return (
        tuple([mapped(each, kinds, change) for each in value]) if isinstance(value, (list, tuple)) else value
    )


def reads_values(func: Any) -> bool:
    """Indexing does so only with a mask, which never gets here."""
    tags = (torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output)
    return func is not torch.ops.aten.index.Tensor and any(tag in func.tags for tag in tags)


def key_of(func: Any, args: Any, kwargs: dict[str, Any]) -> object:
    def part(value: object) -> object:
        return form_of(value) if isinstance(value, Tensor) else (type(value), value)  # since 1 == 1.0 == True

    return func, mapped((args, tuple(kwargs.items())), (Tensor, int, float), part)


def outcome_of(func: Any, args: Any, kwargs: dict[str, Any]) -> Outcome:
    if reads_values(func) and not kwargs.get("output_size"):
        reader = "item() or a condition" if "scalar" in func.__name__ else func.overloadpacket.__name__
        raise UnpredictableError(f"{reader} reads {NO_VALUES}")
    metas: list[Tensor] = []

    def on_meta(tensor: Tensor) -> Tensor:
        metas.append(torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta"))
        return metas[-1]

    args = mapped(args, Tensor, on_meta)
    kwargs = {name: mapped(value, Tensor, on_meta) for name, value in kwargs.items()}
    if "device" in kwargs or (not metas and takes_a_device(func)):
        kwargs["device"] = torch.device("meta")
    try:
        result = (_grouped_product if func.__name__ == "_grouped_mm.default" else func)(*args, **kwargs)
    except RuntimeError as error:
        if isinstance(error, NotImplementedError) or "meta" in str(error).lower():
            raise UnpredictableError(f"{func} does not run on shapes alone") from None
        raise
    outputs = [each for each in pytree.tree_leaves(result) if isinstance(each, Tensor)]
    if any(each.layout != torch.strided for each in outputs):
        raise UnpredictableError("it makes a sparse tensor")
    given = {id(each): position for position, each in enumerate(metas)}
    is_view = (torch.Tag.inplace_view in func.tags and "resize" not in func.__name__) or any(
        id(each) not in given and each.untyped_storage() is meta.untyped_storage()
        for each in outputs
        for meta in metas
    )
    forms = mapped(
        result,
        Tensor,
        lambda each: Argument(given[id(each)], form_of(each)) if id(each) in given else form_of(each),
    )
    count = flop_registry.get(func.overloadpacket)
    return Outcome(
        list(forms) if isinstance(result, list) else forms,
        is_view,
        sum(each.nbytes for each in outputs),
        count(*args, **kwargs, out_val=result) if count else 0,
    )


def _grouped_product(a: Tensor, b: Tensor, offs: Tensor | None = None, *_: object, **__: object) -> Tensor:
    """Torch's meta kernel takes only bf16."""
    groups = () if a.dim() != b.dim() else (len(a if offs is None else offs),)
    return a.new_empty(*groups, a.shape[-2], b.shape[-1])
