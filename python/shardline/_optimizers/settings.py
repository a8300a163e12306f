"""What an optimizer keeps apart from its parameters' state, as JSON for other ranks and for checkpoints."""

import contextlib
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from .._base import values
from .._base.torch_internals import MARKS_OF_USE
from .detour import detached

Settings = dict[str, Any]

# These describe the group's members or PyTorch's implementation, not the update.
_NOT_SETTINGS = frozenset({"params", "param_names", "fused", "foreach", "capturable"})
# A schedule moves the first through zero, and torch sets the others as an optimizer is used.
_NOT_SWITCHES = frozenset({"lr", *MARKS_OF_USE, "grad_scale"})
#: Among the first group's settings: the entries of `optimizer.state` that belong to no parameter.
SHARED_STATE = "__state__"
#: There too: what the class's own state_dict() adds.
ADDITIONS = "__state_dict__"


def parameters_of(optimizer: Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def shared_state(optimizer: Optimizer) -> dict[Any, Any]:
    return {key: value for key, value in optimizer.state.items() if not isinstance(key, Tensor)}


def switches(entries: Mapping[str, Any]) -> tuple[object, ...]:
    """The settings that may choose another way through a step: flags, names, and which numbers are zero."""
    return tuple(
        (key, value if isinstance(value, str) else bool(value))
        for key, value in entries.items()
        if key not in _NOT_SWITCHES and isinstance(value, (int, float, str, type(None)))
    )


def _is_local(value: object, parameters: set[int]) -> bool:
    if isinstance(value, (list, tuple, set, frozenset, dict)):
        return any(
            _is_local(part, parameters) for part in (value.items() if isinstance(value, dict) else value)
        )
    return (value if type(value) is int else id(value)) in parameters


def _encoded(entries: Mapping[Any, Any], parameters: set[int]) -> Settings:
    """Without what only this process can use: the user's own objects, parameters, and their ids."""
    kept = {}
    for key, value in entries.items():
        with contextlib.suppress(TypeError):
            if not _is_local(value, parameters):
                kept[key] = values.encode(value)
    return kept


def _as_numbers(value: object) -> object:
    """A tensor learning rate as a float and betas as a list, which is how C++ reads them."""
    if isinstance(value, Tensor) and value.numel() == 1:
        return value.item()
    return [_as_numbers(part) for part in value] if isinstance(value, tuple) else value


def read(optimizer: Optimizer) -> list[Settings]:
    """One for each group."""
    parameters = set(map(id, parameters_of(optimizer)))
    groups = [
        {key: _as_numbers(v) for key, v in group.items() if isinstance(key, str) and key not in _NOT_SETTINGS}
        for group in optimizer.param_groups
    ]
    shared = shared_state(optimizer)
    if kept := _encoded(shared, parameters):
        groups[0][SHARED_STATE] = {key: shared[key] for key in kept}
    return [_encoded(group, parameters) for group in groups]


def decoded(saved: Settings) -> Settings:
    return {key: values.decode(value) for key, value in saved.items() if key not in _NOT_SETTINGS}


def write(optimizer: Optimizer, groups: Mapping[int, Settings]) -> None:
    """Tensors and tuples stay what they are."""
    filled: dict[int, object] = {}
    for index, saved in groups.items():
        group, settings = optimizer.param_groups[index], decoded(saved)
        if added := settings.pop(ADDITIONS, None):
            _load_additions(optimizer, added)
        optimizer.state.update(settings.pop(SHARED_STATE, {}))
        for key, value in settings.items():
            present = group.get(key)
            if not isinstance(present, Tensor) or present.numel() != 1:
                group[key] = tuple(value) if isinstance(present, tuple) else value
            elif filled.setdefault(id(present), value) == value:
                present.fill_(value)
            else:  # groups that share the tensor here had values of their own in the saved run
                group[key] = torch.full_like(present, value)


@contextlib.contextmanager
def _stateless(optimizer: Optimizer) -> Iterator[None]:
    groups = [dict(group) for group in optimizer.param_groups]
    with detached(optimizer, state=defaultdict(dict, shared_state(optimizer)), param_groups=groups):
        yield


def additions(optimizer: Optimizer) -> Settings:
    """The class's own state_dict(), if it has one, without the parameters' state and the groups' settings."""
    if type(optimizer).state_dict is Optimizer.state_dict:
        return {}
    with _stateless(optimizer):
        own = dict(optimizer.state_dict())
    if "param_groups" in own:
        own["param_groups"] = [
            {key: value for key, value in packed.items() if key not in group}
            for packed, group in zip(own["param_groups"], optimizer.param_groups, strict=True)
        ]
    return {ADDITIONS: values.encode(own, "state_dict()")}


def _load_additions(optimizer: Optimizer, own: dict[str, Any]) -> None:
    with _stateless(optimizer):
        if "param_groups" in own:
            stock = Optimizer.state_dict(optimizer)["param_groups"]
            own["param_groups"] = [
                group | more for group, more in zip(stock, own["param_groups"], strict=True)
            ]
        optimizer.load_state_dict(own)
