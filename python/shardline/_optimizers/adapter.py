"""What the engine asks of a torch.optim optimizer."""

import json
import warnings
from typing import Any

import torch
from torch import Tensor
from torch.optim import SGD, Optimizer

from .. import _core
from . import settings
from .detour import can_take_over
from .local import Arguments, LocalOptimizer
from .state import FusedState, ShownState, StateRow, UserState, unavailable_in
from .table import BY_SLICE, BY_TENSOR, FUSED, look_up
from .trial import TRIAL_STEPS, Communicates, Finding, Trial, Untried


class OptimizerAdapter:
    def __init__(self, optimizer: Optimizer, device: torch.device, rule: str | None) -> None:
        """`device` is where the class would run, and `rule` is the user's choice."""
        self._optimizer, self._device, self._asked = optimizer, device, rule
        self._known = look_up(optimizer) if isinstance(optimizer, Optimizer) else None
        self._rule = rule or (self._known.rules[0] if self._known and self._known.rules else BY_TENSOR)
        self._fused = self._rule == FUSED
        self._codec = UserState(optimizer, device, self._known)
        self._shown: ShownState = FusedState(optimizer) if self._fused else self._codec
        self._local = LocalOptimizer(optimizer, self._codec, shortens_groups=False)
        self._accepted = self._takes_closures = self._warned_of_gaps = False
        self._tiny_state: dict[Tensor, StateRow] = {}
        self._tried: set[object] = set()
        self._steps_since_trial = 0
        #: Of the `step()` that is in progress.
        self.arguments: Arguments = ((), {})

    def name(self) -> str:
        """The same under every rule, so that a checkpoint loads under another."""
        if not self._known or FUSED not in self._known.rules:
            return type(self._optimizer).__name__
        if isinstance(self._optimizer, SGD):
            return "SGD"
        return "AdamW" if self._optimizer.param_groups[0]["decoupled_weight_decay"] else "Adam"

    def _refusal(self, reason: str, fix: str) -> ValueError:
        kind = type(self._optimizer)
        return ValueError(f"{kind.__module__}.{kind.__name__} cannot be partitioned: {reason}. {fix}")

    def rule(self) -> str:
        if not self._accepted:
            self._accept()
            self._accepted = True
        return self._rule

    def _accept(self) -> None:
        optimizer = self._optimizer
        if not isinstance(optimizer, Optimizer):
            kind = type(optimizer).__name__
            raise ValueError(f"optimizer must be a torch.optim.Optimizer or a list of them, not {kind}")
        if not can_take_over(optimizer) or (
            not self._known and any(isinstance(value, Optimizer) for value in vars(optimizer).values())
        ):
            fix = "Give the engine the inner one, and go on calling step() on this one."
            raise self._refusal("it wraps another optimizer", fix)
        if self._known and self._known.needs:
            raise self._refusal(f"it needs {self._known.needs}", "Use another class.")
        if self._rule not in (rules := self._known.rules if self._known else (BY_SLICE, BY_TENSOR)):
            choices = " or ".join(map(repr, rules))
            raise ValueError(f"rule must be {choices} for {type(optimizer).__name__}, not {self._rule!r}")
        # The engine refuses a parameter that is no plain tensor, by its name.
        if not self._known and all(map(_is_plain, settings.parameters_of(optimizer))):
            self._try()
        self.saved_settings()

    def _conditions(self) -> object:
        """A trial's result holds until this changes."""
        return settings.switches(vars(self._optimizer)), *(
            (
                settings.switches(group),
                frozenset((p.dim(), p.requires_grad, settings.switches(vars(p))) for p in group["params"]),
            )
            for group in self._optimizer.param_groups
        )

    def _object(self, reason: str, refuses: bool) -> None:
        if refuses and self._asked is None:
            fix = f"Use another class, or overrule this with rule={BY_TENSOR!r}."
            raise self._refusal(reason, fix) from None
        warnings.warn(f"{self.name()} runs {self._rule}, though {reason}.", stacklevel=2)

    def _try(self) -> None:
        trial = Trial(self._optimizer, self._device, self._rule == BY_SLICE, self._tiny_state)
        try:
            trial.judge()
        except Communicates:
            reason = "its step communicates between the ranks itself"
            raise self._refusal(reason, "Use its version for one device.") from None
        except Untried as error:
            if "closure" in str(error).lower():
                raise self._refusal(f"it needs a closure ({error})", "Use another class.") from None
            trial.shortens_groups = self._local.shortens_groups
            warnings.warn(
                f"A copy of {self.name()} could not be tried on small tensors ({error}). If its update of a "
                "tensor depends on other tensors, the weights will differ from one process's.",
                stacklevel=2,
            )
        except Finding as finding:
            self._object(str(finding), refuses=True)
        if trial.unsaved:  # in the middle of a run, the weights can still be exported
            self._object(trial.unsaved, refuses=not self._accepted)
        if trial.draws and not self._accepted:
            warnings.warn(
                f"{self.name()} draws random numbers in its step. Each rank draws its own, "
                "so the weights follow one process's in distribution only.",
                stacklevel=2,
            )
        if self._rule == BY_SLICE:
            self._codec.slots |= {name for row in self._tiny_state.values() for name in row[3]}
        self._local.shortens_groups, self._takes_closures = trial.shortens_groups, False
        self._tried.add(self._conditions())
        self._steps_since_trial = 0

    def before_step(self) -> None:
        if not self._known and self._conditions() not in self._tried:
            self._try()
        if self._local.shortens_groups and not self._warned_of_gaps:
            trained = (p for p in settings.parameters_of(self._optimizer) if p.requires_grad)
            self._warned_of_gaps = len({p.grad is None for p in trained}) > 1
            if self._warned_of_gaps:
                warnings.warn(
                    f"{self.name()} expects a gradient for every parameter, and some have none. The step "
                    "leaves those out. Freeze the parameters that the loss does not use.",
                    stacklevel=2,
                )

    def allow_closure(self) -> None:
        """The engine calls a closure once, before the step. Raises ValueError if the class does more."""
        if self._known or (self._takes_closures and self._conditions() in self._tried):
            return
        if self._conditions() not in self._tried:
            self._try()
        trial = Trial(self._optimizer, self._device, False, self._tiny_state)
        trial.shortens_groups = self._local.shortens_groups
        self._takes_closures = trial.only_calls_its_closure()
        if not self._takes_closures:
            raise self._refusal(
                "its step does more with a closure than to call it once at the start",
                "Make those forward and backward passes in your loop, and call step() without a closure.",
            )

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
        return json.dumps(settings.read(self._optimizer))

    def saved_settings(self) -> str:
        groups = settings.read(self._optimizer)
        kept = settings.decoded(groups[0]).get(settings.SHARED_STATE, {})
        left_out = [f"state[{key!r}]" for key in settings.shared_state(self._optimizer) if key not in kept]
        try:
            groups[0] |= settings.additions(self._optimizer)
        except Exception as error:
            left_out.append(f"what state_dict() adds ({type(error).__name__}: {error})")
        if left_out:
            warnings.warn(f"A checkpoint of {self.name()} leaves out {' and '.join(left_out)}.", stacklevel=2)
        return json.dumps(groups)

    def set_settings(self, text: str, dry_run: bool) -> None:
        groups = json.loads(text)
        for group, saved in zip(self._optimizer.param_groups, groups, strict=True):
            self._hyper(group | settings.decoded(saved))
        if not dry_run:
            settings.write(self._optimizer, dict(enumerate(groups)))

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

    def step_local(self, own: list[Tensor]) -> tuple[list[StateRow], str]:
        kept, rows = set(own), {} if self._known else self._shown.rows
        note = self._local.step(own, [row for p, row in rows.items() if p not in kept], self.arguments)
        self._steps_since_trial += 1
        return [self._local.row_of(p) for p in own], note

    def follow(self, notes: list[str]) -> None:
        self._local.follow(notes)
        if not self._known and self._steps_since_trial < TRIAL_STEPS:  # the trial saw the class change so
            self._tried.add(self._conditions())

    def set_local_state(self, row: StateRow) -> None:
        self._local.state[row[0]] = self._codec.decode(row, self._local.state.get(row[0]))

    def require_portable_state(self) -> None:
        if kinds := unavailable_in(self._shown.rows.values()):
            raise _core.Error(
                f"the state of {self.name()} holds a {kinds[0]}, which cannot leave its rank. "
                "Keep tensors, numbers and containers of them in the state, or export the weights alone."
            )


def _is_plain(parameter: Tensor) -> bool:
    dispatched = type(parameter).__torch_dispatch__ is not Tensor.__torch_dispatch__
    return parameter.layout == torch.strided and not (
        dispatched or parameter.is_nested or parameter.is_quantized
    )
