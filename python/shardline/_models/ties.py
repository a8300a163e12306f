"""Ties a model of Transformers' as from_pretrained would, which depends on what its files hold."""

import weakref
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from .adapter import walk
from .conventions import base_names, declared_ties, is_transformers, like, outermost, persistent_tensors
from .files import Stored


class _Change(NamedTuple):
    name: str
    old: Tensor
    new: Tensor
    ties_it: bool


# A framework may get the optimizer after the model.
_unfollowed: "weakref.WeakKeyDictionary[nn.Module, list[_Change]]" = weakref.WeakKeyDictionary()


def ties_to_change(model: nn.Module, stored: Stored) -> dict[str, bool]:
    """For each declared tie that is not as the files have it, whether it must be made or undone."""
    own, changes = persistent_tensors(model), {}
    for follower, leader in declared_ties(model).items():
        pair = [stored[name] for name in (follower, leader) if name in stored and stored[name].readable]
        is_tied = own[follower] is own[leader]
        # Accelerate's init_empty_weights() undoes every tie.
        if pair and (is_tied or (own[follower].is_meta and own[leader].is_meta)):
            differ = len(pair) == 2 and not torch.equal(*(each.read().to(own[leader].dtype) for each in pair))
            if is_tied == differ:
                changes[follower] = not is_tied
    return changes


def change_ties(model: nn.Module, changes: Mapping[str, bool]) -> None:
    ties, modules, own = declared_ties(model), dict(walk(model)), persistent_tensors(model)
    for follower, ties_it in changes.items():
        old, leader = own[follower], own[ties[follower]]
        new = leader if ties_it else like(leader, leader.detach().clone())
        prefix = follower[: follower.rfind(".") + 1]
        setattr(modules[prefix], follower.removeprefix(prefix), new)
        _unfollowed.setdefault(modules[prefix], []).append(_Change(follower, old, new, ties_it))
    for prefix, part in outermost(model, is_transformers):
        for base, name in base_names(part).items():
            if changes.get(prefix + name) is False:
                del part.all_tied_weights_keys[base]


def follow_ties(model: nn.Module, optimizers: Sequence[Optimizer]) -> None:
    """Changes the model's first optimizers as if they had been made after its ties were changed."""
    groups = [group for optimizer in optimizers for group in optimizer.param_groups]
    for module in model.modules() if groups and _unfollowed else ():
        for name, old, new, ties_it in _unfollowed.pop(module, ()):
            if (group := _group_of(old, groups)) is None:
                continue
            if _group_of(new, groups) is None and (ties_it or new.requires_grad):
                _put(group, len(group["params"]), [new.requires_grad_(old.requires_grad)], [name])
            if ties_it:
                _put(group, [each is old for each in group["params"]].index(True), [], [])


def _group_of(tensor: Tensor, groups: list[dict[str, Any]]) -> dict[str, Any] | None:
    return next((group for group in groups if any(each is tensor for each in group["params"])), None)


def _put(group: dict[str, Any], index: int, parameters: list[Tensor], names: list[str]) -> None:
    group["params"][index : index + 1] = parameters
    group.get("param_names", [])[index : index + 1] = names
