"""Copies of an optimizer that cannot reach the user's tensors, wherever the class has them from."""

import contextlib
import copy
import random
import warnings
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.overrides import TorchFunctionMode

from . import settings
from .detour import TAKEOVER
from .state import StandIn

Result = TypeVar("Result")

_SMALL_SIZES = (5, 4, 3)
_LARGEST_COPY = 1 << 20


def small_shape(tensor: Tensor) -> list[int]:
    return [min(size, _SMALL_SIZES[min(index, 2)]) for index, size in enumerate(tensor.shape)]


def _each(value: Any, change: Callable[[Tensor], Tensor]) -> Any:
    if not isinstance(value, (list, tuple)):
        return change(value) if isinstance(value, Tensor) else value
    parts = [_each(part, change) for part in value]
    return type(value)(parts) if type(value) in (list, tuple) else value


class Shadows(TorchFunctionMode):
    """Every call of torch gets a private copy in place of a tensor that was not made under this mode.

    The optimizer's parameters are left as they are, so the caller must lend them other values.
    """

    def __init__(self, optimizer: Optimizer, device: torch.device) -> None:
        super().__init__()
        parameters = settings.parameters_of(optimizer)
        self._dtypes, self._device = {p.shape: p.dtype for p in parameters}, device
        #: By id: each tensor that was seen, and what stands for it.
        self.seen = {id(p): (p, p) for p in parameters}

    def run(self, work: Callable[..., Result], *args: Any) -> Result:
        with self:
            return work(*args)

    def _adopt(self, tensor: Tensor) -> Tensor:
        return self.seen.setdefault(id(tensor), (tensor, tensor))[1]

    def _shadow(self, tensor: Tensor) -> Tensor:
        if id(tensor) not in self.seen:
            self.seen[id(tensor)] = (tensor, self._adopt(self._copy(tensor)))
        return self.seen[id(tensor)][1]

    def _copy(self, tensor: Any) -> Tensor:
        """One that has a parameter's shape, such as a mask, is cut down like the parameter."""
        if hasattr(tensor, "__tensor_flatten__"):
            names, context = tensor.__tensor_flatten__()
            inner = {name: self._shadow(getattr(tensor, name)) for name in names}
            return tensor.__tensor_unflatten__(inner, context, tensor.shape, tensor.stride())  # type: ignore[no-any-return]
        like_parameter = tensor.dim() > 0 and tensor.shape in self._dtypes
        shape = small_shape(tensor) if like_parameter or tensor.numel() > _LARGEST_COPY else tensor.shape
        dtype = torch.float32 if self._dtypes.get(tensor.shape) == tensor.dtype else tensor.dtype
        if tensor.is_meta or isinstance(tensor, StandIn):  # reading a stand-in takes all ranks
            return torch.full(shape, 0.1, device=self._device).to(dtype)
        part: Tensor = tensor.detach()[tuple(map(slice, shape))]
        return part.to(self._device if like_parameter else tensor.device, dtype, copy=True)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        named = {name: _each(value, self._shadow) for name, value in (kwargs or {}).items()}
        result = func(*_each(args, self._shadow), **named)
        _each(result, self._adopt)
        return result


def twin_of(optimizer: Optimizer) -> Optimizer:
    """A copy with the same parameter objects, and without their state or any hooks."""
    twin = object.__new__(type(optimizer))
    memo: dict[int, Any] = {id(p): p for p in settings.parameters_of(optimizer)} | {id(optimizer): twin}

    def copied(value: Any) -> Any:
        with contextlib.suppress(Exception):  # a lock, a process group or the like
            return value if isinstance(value, nn.Module) else copy.deepcopy(value, memo)
        return value

    for name, value in vars(optimizer).items():
        if name not in ("state", "param_groups", "step", TAKEOVER):
            vars(twin)[name] = OrderedDict() if name.endswith("_hooks") else copied(value)
    twin.state = defaultdict(dict, copied(settings.shared_state(optimizer)))
    twin.param_groups = [{key: copied(v) for key, v in group.items()} for group in optimizer.param_groups]
    return twin


def generators_of(device: torch.device) -> list[torch.Generator]:
    on_card = [torch.cuda.default_generators[device.index]] if device.type == "cuda" else []
    return [torch.default_generator, *on_card]


@contextlib.contextmanager
def without_trace(parameters: list[Tensor], device: torch.device) -> Iterator[None]:
    """Restores the random generators, and the attributes of the parameters. Nothing warns or is compiled."""
    states, python = {each: each.get_state() for each in generators_of(device)}, random.getstate()
    attributes = [(p, dict(vars(p)), p.requires_grad) for p in parameters]
    try:
        with warnings.catch_warnings(), torch.compiler.set_stance("force_eager"), torch.no_grad():
            warnings.simplefilter("ignore")
            yield
    finally:
        random.setstate(python)
        for generator, state in states.items():
            generator.set_state(state)
        for p, held, trainable in attributes:
            p.__dict__, p.requires_grad = held, trainable
