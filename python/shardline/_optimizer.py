"""What the engine asks of a torch.optim optimizer, and how its step() becomes the engine's."""

import contextlib
import json
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim import SGD, Adam, AdamW, Optimizer

from . import _core, _extra

# These describe the group's members or PyTorch's implementation, not the update.
_NOT_SETTINGS = frozenset({"params", "param_names", "fused", "foreach", "capturable"})


class OptimizerAdapter:
    def __init__(self, optimizer: Optimizer) -> None:
        self._optimizer = optimizer

    def groups(self) -> list[tuple[_core.Hyper, list[Tensor]]]:
        if type(self._optimizer) not in (Adam, AdamW, SGD):
            kind = type(self._optimizer)
            raise ValueError(
                f"{kind.__module__}.{kind.__name__} is not supported. Use torch.optim's Adam, AdamW or SGD."
            )
        return [(self._hyper(group), group["params"]) for group in self._optimizer.param_groups]

    def _hyper(self, group: dict[str, Any]) -> _core.Hyper:
        for option in ("amsgrad", "differentiable"):
            if group.get(option):
                raise ValueError(f"{option}=True is not supported. Turn it off.")
        lr, decay, maximize = float(group["lr"]), float(group["weight_decay"]), bool(group["maximize"])
        if isinstance(self._optimizer, SGD):
            momentum, dampening = float(group["momentum"]), float(group["dampening"])
            return _core.Hyper(
                lr,
                decay,
                momentum=momentum,
                dampening=dampening,
                nesterov=bool(group["nesterov"]),
                maximize=maximize,
            )
        beta1, beta2 = map(float, group["betas"])
        decoupled = bool(group["decoupled_weight_decay"])
        return _core.Hyper(
            lr, decay, beta1, beta2, float(group["eps"]), adam=True, decoupled=decoupled, maximize=maximize
        )

    def state(self) -> list[tuple[Tensor, int, Tensor | None, Tensor | None]]:
        return [
            (
                parameter,
                int(held.get("step", 1)),
                held.get("exp_avg", held.get("momentum_buffer")),
                held.get("exp_avg_sq"),
            )
            for parameter, held in self._optimizer.state.items()
            if held
        ]

    def clear_state(self) -> None:
        self._optimizer.state.clear()

    def settings(self) -> str:
        groups: list[dict[str, object]] = []
        for group in self._optimizer.param_groups:
            groups.append({})
            for key in filter(lambda key: isinstance(key, str) and key not in _NOT_SETTINGS, group):
                # A user's own entry may be any object. It is no input of the update.
                with contextlib.suppress(TypeError):
                    groups[-1][key] = _extra.encode(_as_numbers(group[key]))
        return json.dumps(groups)

    def set_settings(self, text: str, dry_run: bool) -> None:
        for group, saved in zip(self._optimizer.param_groups, json.loads(text), strict=True):
            settings = {key: _extra.decode(value) for key, value in saved.items() if key not in _NOT_SETTINGS}
            self._hyper(group | settings)
            for key, value in () if dry_run else settings.items():
                present = group.get(key)
                if isinstance(present, Tensor) and present.numel() == 1:
                    present.fill_(value)
                else:
                    group[key] = tuple(value) if isinstance(present, tuple) else value


def _as_numbers(value: object) -> object:
    """A tensor learning rate as a float and betas as a list, which is how C++ reads them."""
    if isinstance(value, Tensor) and value.numel() == 1:
        return value.item()
    return [_as_numbers(part) for part in value] if isinstance(value, tuple) else value


class StepHook:
    """Runs the engine's step inside `optimizer.step()`, so that schedulers and hooks see a step.

    The engine clears every `p.grad`, so the stock code that follows finds nothing to do.
    """

    def __init__(self, optimizer: Optimizer, step: Callable[[], None]) -> None:
        for earlier in list(optimizer._optimizer_step_pre_hooks.values()):
            if isinstance(earlier, StepHook):
                earlier.remove()
        self._step = weakref.WeakMethod(step)
        self._handles = (
            optimizer.register_step_pre_hook(self),
            optimizer.register_state_dict_pre_hook(self._refuse_state_dict),
        )

    def remove(self) -> None:
        for handle in self._handles:
            handle.remove()

    def __call__(
        self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[tuple[Any, ...], dict[str, Any]]:
        if (step := self._step()) is None:
            raise _core.Error(
                "This optimizer's ShardedEngine was dropped, and its state with it. "
                "Keep a reference to the engine, or make a new optimizer."
            )
        closure = args[1] if len(args) > 1 else kwargs.get("closure")
        with torch.enable_grad():
            loss = None if closure is None else closure()
        step()
        return args[:1], {"closure": lambda: loss}

    @staticmethod
    def _refuse_state_dict(optimizer: Optimizer) -> None:
        raise _core.Error(
            "optimizer.state_dict() would be empty: the state is partitioned across the ranks. "
            "Use engine.save(folder) and engine.load(folder)."
        )
