"""Runs the user's optimizer class on tensors that are local to this rank."""

import contextlib
from collections import OrderedDict, defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils import _pytree

from .detour import TAKEOVER, own_step

#: A parameter, and the weight and gradient that stand for it here. Both are None if another rank updates it.
LocalTensors = tuple[Tensor, Tensor | None, Tensor | None]

_SMALL_SIZES = (5, 4, 3)


def small_shape(parameter: Tensor) -> list[int]:
    return [min(size, _SMALL_SIZES[min(index, 2)]) for index, size in enumerate(parameter.shape)]


def as_parameter(values: Tensor, like: Tensor) -> Tensor:
    """With the attributes by which some classes tell their parameters apart."""
    parameter = nn.Parameter(values)
    vars(parameter).update(vars(like))
    return parameter


def elementwise_attributes(parameter: Tensor) -> dict[str, Tensor]:
    """Those with a value for each element, such as a mask."""
    held = vars(parameter).items()
    return {name: t for name, t in held if isinstance(t, Tensor) and t.dim() and t.shape == parameter.shape}


def as_small_parameter(values: Tensor, like: Tensor) -> Tensor:
    parameter = as_parameter(values, like)
    for name, whole in elementwise_attributes(like).items():
        vars(parameter)[name] = whole[tuple(map(slice, values.shape))].detach().clone()
    return parameter


def is_bookkeeping(attribute: str) -> bool:
    """Whether the attribute comes from torch, a scheduler or the engine, and not from the class."""
    return attribute in ("param_groups", "state", "step", TAKEOVER) or attribute.endswith("_hooks")


def replaced(value: Any, by_id: dict[int, Tensor]) -> Any:
    """`value` with other tensors in place of some, and their ids in place of those tensors' ids."""
    if isinstance(value, Tensor):
        return by_id.get(id(value), value)
    if type(value) is int:
        return id(by_id[value]) if value in by_id else value
    if type(value) in (list, tuple, set, frozenset):
        parts = [replaced(part, by_id) for part in value]
        return value if all(new is old for new, old in zip(parts, value, strict=True)) else type(value)(parts)
    if type(value) is dict:
        pairs = replaced(items := list(value.items()), by_id)
        return value if pairs is items else dict(pairs)
    return value


def members_of(
    optimizer: Optimizer, group: dict[str, Any], chosen: Sequence[int], tensors: list[Tensor]
) -> dict[str, Any]:
    """The group's lists that run beside its parameters, such as "param_names", for only some of them."""
    count = len(group["params"])
    beside = (
        key
        for key, value in group.items()
        if type(value) is list and len(value) == count and key not in optimizer.defaults
    )
    return {key: [group[key][index] for index in chosen] for key in beside} | {"params": tensors}


@contextlib.contextmanager
def _temporarily(target: dict[str, Any], values: dict[str, Any]) -> Iterator[None]:
    kept = {key: target[key] for key in values}
    target.update(values)
    try:
        yield
    finally:
        target.update(kept)


class LocalOptimizer:
    """For the length of a step, the optimizer's groups and state are swapped for local ones.

    So whatever else the class keeps, in its groups or in itself, advances as it would in one process.
    """

    def __init__(self, optimizer: Optimizer, probes: Sequence[Any] = ()) -> None:
        """`probes` are context managers to enter around the class's own code."""
        self._optimizer = optimizer
        self._probes = probes
        self.state: dict[Tensor, dict[Any, Any]] = {}
        self._fillers: dict[int, tuple[Tensor, dict[Any, Any]]] = {}
        self._noise = torch.Generator().manual_seed(0)

    def step(
        self, tensors: list[LocalTensors], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> dict[Tensor, Tensor]:
        """Returns the new weight for each parameter that has one here."""
        local: dict[Tensor, Tensor] = {}
        for parameter, weight, gradient in tensors:
            if weight is not None:
                local[parameter] = as_parameter(weight, parameter)
                local[parameter].grad = gradient
        stepping = {parameter for parameter, _, _ in tensors}
        shared = {key: value for key, value in self._optimizer.state.items() if not isinstance(key, Tensor)}
        state: defaultdict[Any, Any] = defaultdict(dict, shared)
        state.update({tensor: self.state.setdefault(parameter, {}) for parameter, tensor in local.items()})

        with contextlib.ExitStack() as stack:
            for index, group in enumerate(self._optimizer.param_groups):
                chosen = [at for at, p in enumerate(group["params"]) if p in local]
                members = [local[group["params"][at]] for at in chosen]
                if not members and group["params"]:
                    at = next((at for at, p in enumerate(group["params"]) if p in stepping), None)
                    filler, state[filler] = self._filler(index, group["params"][at or 0], at is not None)
                    chosen, members = [at or 0], [filler]
                stack.enter_context(_temporarily(group, members_of(self._optimizer, group, chosen, members)))
            stack.enter_context(_temporarily(vars(self._optimizer), self._attributes(local, state)))
            for probe in self._probes:
                stack.enter_context(probe)
            own_step(self._optimizer)(self._optimizer, *args, **kwargs)

        self.state.update({parameter: state[tensor] for parameter, tensor in local.items()})
        self._optimizer.state.update(
            {key: value for key, value in state.items() if not isinstance(key, Tensor)}
        )
        return {parameter: tensor.detach() for parameter, tensor in local.items()}

    def dense_state(self, parameter: Tensor) -> dict[Any, Any]:
        """The engine reads and writes the state's memory, so no tensor in it may have gaps."""

        def has_gaps(value: object) -> bool:
            return isinstance(value, Tensor) and not (
                value.layout == torch.strided
                and (
                    value.is_contiguous() or torch._prims_common.is_non_overlapping_and_dense_or_false(value)
                )
            )

        entry = self.state[parameter]
        if any(map(has_gaps, _pytree.tree_leaves(entry))):
            entry.update(
                _pytree.tree_map_only(has_gaps, lambda tensor: tensor.to_dense().contiguous(), entry)
            )
        return entry

    def _attributes(self, local: dict[Tensor, Tensor], state: defaultdict[Any, Any]) -> dict[str, Any]:
        by_id = {id(parameter): tensor for parameter, tensor in local.items()}
        attributes: dict[str, Any] = {"state": state}
        for name, value in vars(self._optimizer).items():
            # A subclass's step may call the stock one, which would run the hooks and the engine's step again.
            if name.startswith("_optimizer_step_"):
                attributes[name] = OrderedDict()
            elif name == TAKEOVER or name in ("grad_scale", "found_inf"):
                attributes[name] = None
            elif not is_bookkeeping(name) and (mapped := replaced(value, by_id)) is not value:
                attributes[name] = mapped
        return attributes

    def _filler(self, group: int, like: Tensor, has_gradient: bool) -> tuple[Tensor, dict[Any, Any]]:
        """A small tensor for a group that has none on this rank, so that its counters still advance."""
        if group not in self._fillers:
            values = torch.randn(small_shape(like), generator=self._noise, device="cpu")
            self._fillers[group] = (
                as_small_parameter(
                    values.to(like.device, torch.promote_types(like.dtype, torch.float32)), like
                ),
                {},
            )
        filler, state = self._fillers[group]
        filler.grad = (
            torch.randn(filler.shape, generator=self._noise, device="cpu").to(filler)
            if has_gradient
            else None
        )
        return filler, state
