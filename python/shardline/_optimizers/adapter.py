"""What the engine asks of a torch.optim optimizer."""

import contextlib
import inspect
import json
import warnings
from typing import Any

import torch
from torch import Tensor
from torch.optim import SGD, Adam, Optimizer

from .. import _core
from .._base import values
from .local import LocalOptimizer, LocalTensors, elementwise_attributes
from .state import FusedState, ShownState, StateRow, UserState
from .trial import TRIAL_STEPS, Untried, Verdict, conditions, refusal, try_closure, try_out

# These describe the group's members or PyTorch's implementation, not the update.
_NOT_SETTINGS = frozenset({"params", "param_names", "fused", "foreach", "capturable"})
# Entries of `optimizer.state` that belong to no parameter travel with the first group's settings.
_SHARED_STATE = "__state__"


def _can_fuse(optimizer: Optimizer) -> bool:
    """Whether its update is the stock one of Adam, AdamW or SGD, as in a subclass that only sets options."""
    stock = next((kind for kind in (Adam, SGD) if isinstance(optimizer, kind)), None)
    return (
        stock is not None
        and all(
            inspect.unwrap(getattr(type(optimizer), method)) is inspect.unwrap(getattr(stock, method))
            for method in ("step", "_init_group")
        )
        and not any(group.get("amsgrad") for group in optimizer.param_groups)
    )


class OptimizerAdapter:
    def __init__(self, optimizer: Optimizer, device: torch.device) -> None:
        self._optimizer = optimizer
        self._device = device
        self._fused = _can_fuse(optimizer)
        self._verdict: Verdict | None = None
        self._tried: set[object] = set()
        self._takes_closures = self._fused
        self._steps_since_trial = 0
        self._shown: ShownState = FusedState(optimizer)
        self._local: LocalOptimizer | None = None
        #: What the user passed to the `step()` that is in progress, but for the closure.
        self.arguments: tuple[tuple[Any, ...], dict[str, Any]] = ((), {})

    def name(self) -> str:
        if not self._fused:
            return type(self._optimizer).__name__
        if isinstance(self._optimizer, SGD):
            return "SGD"
        return "AdamW" if self._optimizer.param_groups[0]["decoupled_weight_decay"] else "Adam"

    def rule(self) -> _core.Rule:
        if not isinstance(self._optimizer, Optimizer):
            kind = type(self._optimizer).__name__
            raise ValueError(f"optimizer must be a torch.optim.Optimizer or a list of them, not {kind}")
        if self._fused:
            return _core.Rule.fused
        now = conditions(self._optimizer)
        if self._verdict is None:
            self._verdict = try_out(self._optimizer, self._device)
            # The class may come to read a mask only after more steps than the trial takes.
            if any(elementwise_attributes(p) for _, parameters in self.groups() for p in parameters):
                self._verdict.by_slice, self._verdict.slots = False, set()
            self._shown = UserState(self._optimizer, self._verdict, self._device)
            self._local = LocalOptimizer(self._optimizer)
        elif now not in self._tried:
            self._try_again(self._verdict)
        self._tried.add(now)
        return _core.Rule.by_slice if self._verdict.by_slice else _core.Rule.by_tensor

    def _try_again(self, standing: Verdict) -> None:
        try:
            verdict = try_out(self._optimizer, self._device)
        except Untried as error:
            if standing.by_slice:
                raise
            # A copy gets no state of other shapes, and some classes make theirs only in the first step.
            warnings.warn(
                f"A setting of {self.name()} changed, and a copy could not be tried with it "
                f"({error.reason}). If its update of a tensor now depends on other tensors, "
                "the weights will differ from one process's.",
                stacklevel=2,
            )
            return
        if standing.by_slice and not verdict.by_slice:
            raise refusal(
                self._optimizer,
                "a new group or a changed setting needs whole tensors, and its state is in slices",
                "Wrap the model again.",
            )
        standing.keys.update(verdict.keys)
        standing.slots.update(verdict.slots)
        self._steps_since_trial, self._takes_closures = 0, False

    def allow_closure(self) -> None:
        self.rule()
        if not self._takes_closures:
            try_closure(self._optimizer, self._device)
            self._takes_closures = True

    def membership(self) -> int:
        return abs(hash(tuple([id(p) for group in self._optimizer.param_groups for p in group["params"]])))

    def groups(self) -> list[tuple[_core.Hyper, list[Tensor]]]:
        return [(self._hyper(group), group["params"]) for group in self._optimizer.param_groups]

    def _hyper(self, group: dict[str, Any]) -> _core.Hyper:
        if group.get("differentiable"):
            raise ValueError("differentiable=True is not supported. Turn it off.")
        hyper = _core.Hyper()
        hyper.lr = float(group.get("lr") or 0)
        if not self._fused:
            return hyper
        if group.get("amsgrad"):
            raise ValueError("amsgrad was turned on after wrapping. Set it from the start.")
        hyper.weight_decay, hyper.maximize = float(group["weight_decay"]), bool(group["maximize"])
        if isinstance(self._optimizer, SGD):
            hyper.momentum, hyper.dampening = float(group["momentum"]), float(group["dampening"])
            hyper.nesterov = bool(group["nesterov"])
        else:
            hyper.algorithm = (
                _core.Algorithm.adamw if group["decoupled_weight_decay"] else _core.Algorithm.adam
            )
            hyper.beta1, hyper.beta2 = map(float, group["betas"])
            hyper.eps = float(group["eps"])
        return hyper

    def settings(self) -> str:
        groups = [dict(group) for group in self._optimizer.param_groups]
        if shared := self._shared_state():
            groups[0][_SHARED_STATE] = {
                key: value for key, value in shared.items() if _can_store({key: value})
            }
        encoded: list[dict[str, object]] = []
        for group in groups:
            encoded.append({})
            for key in filter(lambda key: isinstance(key, str) and key not in _NOT_SETTINGS, group):
                # A user's own entry may be any object. It is no input of the update.
                with contextlib.suppress(TypeError):
                    encoded[-1][key] = values.encode(_as_numbers(group[key]))
        return json.dumps(encoded)

    def _shared_state(self) -> dict[Any, Any]:
        entries = () if self._fused else self._optimizer.state.items()
        return {key: value for key, value in entries if not isinstance(key, Tensor)}

    def set_settings(self, text: str, dry_run: bool) -> None:
        filled: dict[int, object] = {}
        for group, saved in zip(self._optimizer.param_groups, json.loads(text), strict=True):
            settings = {key: values.decode(value) for key, value in saved.items() if key not in _NOT_SETTINGS}
            shared = settings.pop(_SHARED_STATE, {})
            self._hyper(group | settings)
            if dry_run:
                continue
            self._optimizer.state.update(shared)
            for key, value in settings.items():
                present = group.get(key)
                if not isinstance(present, Tensor) or present.numel() != 1:
                    group[key] = tuple(value) if isinstance(present, tuple) else value
                elif filled.setdefault(id(present), value) == value:
                    present.fill_(value)
                else:  # groups that share the tensor here had values of their own in the saved run
                    group[key] = torch.full_like(present, value)

    def state(self) -> list[StateRow]:
        return self._shown.read()

    def state_may_be_edited(self) -> bool:
        return self._shown.may_be_edited()

    def show_state(self, rows: list[StateRow]) -> None:
        for row in rows:
            self._shown.show(row)

    def show_steps(self, parameters: list[Tensor], steps: list[int]) -> None:
        self._shown.show_steps(parameters, steps)

    def entry_of(self, row: StateRow) -> dict[str, Any]:
        """What a plain optimizer would hold for the parameter."""
        return self._shown.decode(row)

    def _user_class(self) -> tuple[LocalOptimizer, UserState]:
        assert self._local is not None and isinstance(self._shown, UserState), (
            "the fused rule runs no class of the user's"
        )
        return self._local, self._shown

    def step_local(self, tensors: list[LocalTensors]) -> list[tuple[Tensor, StateRow]]:
        local, shown = self._user_class()
        weights = local.step(tensors, *self.arguments)
        self._steps_since_trial += 1
        if self._steps_since_trial < TRIAL_STEPS:  # the trial saw the class make these changes itself
            self._tried.add(conditions(self._optimizer))
        return [(weight, shown.encode(p, local.dense_state(p))) for p, weight in weights.items()]

    def set_local_state(self, row: StateRow) -> None:
        local, shown = self._user_class()
        local.state[row[0]] = shown.decode(row, local.state.get(row[0]))

    def require_portable_state(self) -> None:
        self._shown.require_portable()
        for key, value in self._shared_state().items():
            if not _can_store({key: value}):
                warnings.warn(
                    f"optimizer.state[{key!r}] is a {type(value).__name__}, which a save leaves out.",
                    stacklevel=2,
                )


def _can_store(value: object) -> bool:
    try:
        values.encode(value)
    except TypeError:
        return False
    return True


def _as_numbers(value: object) -> object:
    """A tensor learning rate as a float and betas as a list, which is how C++ reads them."""
    if isinstance(value, Tensor) and value.numel() == 1:
        return value.item()
    return [_as_numbers(part) for part in value] if isinstance(value, tuple) else value
