"""Weights that bitsandbytes or torchao have quantised. The engine holds their bytes and scales as tensors."""

import json
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from .._base.torch_internals import children_of, inner_tensors, parameters_of, rebuild_subclass

Parts = dict[str, Tensor]


def _is_of_bitsandbytes(value: object) -> bool:
    return any(each.__module__.startswith("bitsandbytes.") for each in type(value).__mro__)


def _is_subclass(tensor: Tensor | None) -> bool:
    """Torch's own, such as DTensor, are no quantised weights."""
    return (
        hasattr(tensor, "__tensor_flatten__")
        and not tensor.requires_grad  # type: ignore[union-attr]
        and not type(tensor).__module__.startswith("torch.")
    )


def _flattened(name: str, tensor: Tensor) -> Iterator[tuple[str, Tensor]]:
    if not hasattr(tensor, "__tensor_flatten__"):
        yield name, tensor
        return
    for part, inner in inner_tensors(tensor).items():
        yield from _flattened(f"{name}.{part}", inner)


def _four_bit_state(module: nn.Module) -> tuple[str, Any] | None:
    """The parameter's name in the module, and bitsandbytes' QuantState for it."""
    if isinstance(module, nn.utils.parametrize.ParametrizationList):
        name, holder = "original", next(iter(children_of(module).values()), None)
    elif _is_of_bitsandbytes(module):
        name, holder = "weight", parameters_of(module).get("weight")
    else:
        return None
    state = getattr(holder, "quant_state", None)
    return (name, state) if _is_of_bitsandbytes(state) else None


def _eight_bit_scales(module: Any) -> Tensor | None:
    """The first forward moves them from the weight to the layer."""
    if not _is_of_bitsandbytes(module) or getattr(module, "weight", None) is None:
        return None
    scales = (getattr(each, "SCB", None) for each in (module.weight, vars(module).get("state")))
    return (
        next((each for each in scales if each is not None), None)
        if module.weight.dtype == torch.int8
        else None
    )


def parts_of(module: nn.Module) -> Parts:
    """The tensors that hold the module's own quantised weights, named as bitsandbytes saves them."""
    own, parts = parameters_of(module), {}
    if four_bit := _four_bit_state(module):
        name, state = four_bit
        parts = {name: own[name], f"{name}.absmax": state.absmax, f"{name}.quant_map": state.code}
        if state.nested:
            parts[f"{name}.nested_absmax"] = state.state2.absmax
            parts[f"{name}.nested_quant_map"] = state.state2.code
    elif (scales := _eight_bit_scales(module)) is not None:
        parts = {"weight": own["weight"], "SCB": scales}
    for name, tensor in own.items():
        if _is_subclass(tensor):
            parts.update(_flattened(name, tensor))
    return parts


def are_plain(parameters: Iterable[Tensor | None]) -> bool:
    """A quick look. If it says so, none of them is quantised."""
    return all(
        each is None or (type(each) is nn.Parameter and each.dtype != torch.uint8) for each in parameters
    )


def is_plain(module: nn.Module) -> bool:
    return are_plain(parameters_of(module).values())


def tensors_of(module: nn.Module) -> tuple[Parts, Parts]:
    """The module's parameters with each quantised one taken apart, and what else those need on the device."""
    own = {n: t for n, t in parameters_of(module).items() if t is not None and not _is_subclass(t)}
    four_bit = _four_bit_state(module)
    offset = {f"{four_bit[0]}.offset": four_bit[1].offset} if four_bit and four_bit[1].nested else {}
    return own | parts_of(module), offset


def quantised_names(module: nn.Module) -> list[str]:
    """Of the module's own parameters."""
    parts = parts_of(module)
    return [name for name, tensor in parameters_of(module).items() if name in parts or _is_subclass(tensor)]


class _FourBitDescription(nn.Module):
    """What bitsandbytes saves beside a 4-bit weight's tensors. It travels as a module's extra state."""

    def __init__(self, state: Any) -> None:
        super().__init__()
        self._state = state
        self.key = f"quant_state.bitsandbytes__{state.quant_type}"

    def get_extra_state(self) -> Any:
        return self._state.as_dict(packed=True)[self.key]

    def set_extra_state(self, state: Tensor) -> None:
        if self._state.nested:
            self._state.offset.fill_(json.loads(bytes(state.tolist()))["nested_offset"])


class _EightBitDescription(nn.Module):
    """Zero stands for rows, the only layout that bitsandbytes still has."""

    def get_extra_state(self) -> Tensor:
        return torch.tensor(0, dtype=torch.uint8)

    def set_extra_state(self, state: Tensor) -> None:
        pass


def descriptions_of(module: nn.Module) -> dict[str, nn.Module]:
    if four_bit := _four_bit_state(module):
        description = _FourBitDescription(four_bit[1])
        return {f"{four_bit[0]}.{description.key}": description}
    return {} if _eight_bit_scales(module) is None else {"weight_format": _EightBitDescription()}


def before_wrapping(prefix: str, module: Any, device: torch.device) -> None:
    for name, tensor in parameters_of(module).items():
        # bitsandbytes quantises a weight at its first move.
        is_due = not getattr(tensor, "bnb_quantized", True) or (
            not getattr(tensor, "has_fp16_weights", True) and tensor.is_floating_point()
        )
        if (is_due or name in quantised_names(module)) and tensor.is_meta:
            raise ValueError(_cannot_fill(f"model.{prefix}{name} is on meta"))
        if is_due:
            home = tensor.device
            module.to(device).to(home)
    if four_bit := _four_bit_state(module):
        # Evaluation on some CPUs would replace the weight by a whole copy, in another layout and with rounded
        # scales. Saving a state dict undoes such a layout.
        if vars(module).get("support_avx512bf16_for_cpu"):
            module.support_avx512bf16_for_cpu = False
            module.state_dict()
        for state in filter(None, (four_bit[1], four_bit[1].nested and four_bit[1].state2)):
            state.code = state.code.clone()  # layers, and the library itself, may share one table


def after_wrapping(module: Any, device: torch.device) -> None:
    """Brings along what refers to the tensors that the engine has moved."""
    for tensor in parameters_of(module).values():
        if _is_subclass(tensor) and tensor.device != device:
            rebuild_subclass(tensor)
    if _eight_bit_scales(module) is not None:
        for holder in (module.weight, vars(module).get("state")):
            if getattr(holder, "CB", None) is not None:
                holder.CB = module.weight.data


def _cannot_fill(problem: str) -> str:
    return (
        f"{problem}, and only its own library can quantise values for it. Load the model with "
        'from_pretrained, or build it from ordinary layers and pass quantize="nf4" or quantize="int8".'
    )


def refusal_of(name: str, own: Tensor, stored: Tensor) -> str | None:
    """For a file's tensor that would replace a quantised weight."""
    if not _is_subclass(own) and (stored.shape, stored.dtype) == (own.shape, own.dtype):
        return None
    return _cannot_fill(f"model.{name} is quantised in another form than in these files")
