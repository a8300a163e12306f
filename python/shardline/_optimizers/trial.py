"""Finds out whether an optimizer class couples tensors, by stepping copies of it on tiny values."""

import contextlib
import random
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from .. import _core
from .._base.torch_internals import TorchDispatchMode
from . import settings
from .local import LocalOptimizer
from .shadows import Shadows, generators_of, small_shape, twin_of, without_trace
from .state import StateRow, UserState, unavailable_in

TRIAL_STEPS = 24
# Clipping and trust ratios act only on gradients that are large or small enough.
_GRADIENT_SIZES = (1.0, 1e-3, 100.0, 1.0, 0.03)
_MOST_KINDS = 8
_RANKS = 3

Weights = dict[Tensor, Tensor]


class Finding(Exception):
    """Why the class would not give one process's result."""


class Untried(Exception):
    """Why a copy could not step even undivided."""


class Communicates(BaseException):
    """It passes through a class that guards its collectives with `except Exception`."""


class _NoCollectives(TorchDispatchMode):
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if "c10d" in func.namespace:
            raise Communicates
        return func(*args, **(kwargs or {}))


class Trial:
    """A few parameters of each kind get gradients: on one rank, and then divided among several."""

    def __init__(
        self, optimizer: Optimizer, device: torch.device, by_slice: bool, ended: dict[Tensor, StateRow]
    ) -> None:
        """`ended` has the tiny state with which earlier trials ended, and gets this one's."""
        self._optimizer, self._device, self._by_slice = optimizer, device, by_slice
        self._shapes = {p: small_shape(p) for p in settings.parameters_of(optimizer)}
        kinds = defaultdict(list)
        trainable = any(p.requires_grad for p in self._shapes)
        for group in optimizer.param_groups:
            for p in (p for p in group["params"] if p.numel() and p.requires_grad == trainable):
                kinds[settings.switches(group), p.dim(), tuple(vars(p))].append(p)
        #: The rank of each parameter that gets gradients. The last rank has one, so its other groups idle.
        self._owners: dict[Tensor, int] = {}
        for alike in list(kinds.values())[:_MOST_KINDS]:
            self._owners |= {p: at % 2 for at, p in enumerate(dict.fromkeys(alike[:2] + alike[-1:]))}
        self._owners |= dict.fromkeys(list(self._owners)[-1:], _RANKS - 1)
        # State of other shapes cannot be cut down. A copy goes on from an earlier trial's, or makes its own.
        self._rows, self._ended = {}, ended
        for row in UserState(optimizer, device).read():
            fits = all(slot.shape == row[0].shape for slot in row[3].values())
            if fits or row[0] in self._ended:
                self._rows[row[0]] = row if fits else self._ended[row[0]]
        self.shortens_groups = self.draws = False
        self.unsaved = ""  #: Why a save would fail, or would be wrong.

    def judge(self) -> None:
        """Raises Finding, Untried or Communicates. Otherwise the attributes say how to run the class."""
        try:
            self._compare()
        except (Finding, Untried) as first:
            self.shortens_groups = True
            try:
                self._compare()
            except (Finding, Untried) as second:
                self.shortens_groups = isinstance(first, Untried) and isinstance(second, Finding)
                both = Finding(f"{second}, and it fails where a gradient is None ({first})")
                raise (both if self.shortens_groups else first) from None

    def only_calls_its_closure(self) -> bool:
        """Whether step(closure) is the same as closure() and then step()."""
        losses = iter(torch.arange(3.0, 4 + TRIAL_STEPS, device=self._device))
        with contextlib.suppress(Exception):
            with_closure = self._run(1, closure=lambda: next(losses))
            return len(list(losses)) == 1 and self._agree(self._run(1), with_closure)
        return False

    def _compare(self) -> None:
        try:
            whole = self._run(1)
        except Exception as error:
            raise Untried(f"{type(error).__name__}: {error}") from None
        others = "elements" if self._by_slice else "tensors"
        try:
            divided = self._run(_RANKS)
        except _core.Error as error:
            raise Finding(str(error).partition(". Use")[0]) from None
        except Exception as error:
            raise Finding(f"its step fails without the {others} of other ranks ({error})") from None
        if self._agree(whole, self._drawn(0)) or not all(w.isfinite().all() for w in whole.values()):
            raise Untried("its weights did not move, or did not stay finite")
        if self.draws:  # the ranks drew in another order
            divided = {p: w for p, w in self._run(1, disturbance=7).items() if self._owners.get(p) == 0}
        if self._agree(whole, divided):
            return
        if not self._agree(whole, self._run(1)):
            raise Untried("it gave other weights the second time")
        raise Finding(f"its update depends on other {others}, which other ranks hold")

    def _drawn(self, seed: int) -> Weights:
        generator = torch.Generator().manual_seed(seed)
        drawn = {p: torch.randn(self._shapes[p], generator=generator, device="cpu") for p in self._owners}
        return {p: values.to(self._device, torch.float32) / 2 for p, values in drawn.items()}

    def _agree(self, these: Weights, those: Weights) -> bool:
        start = self._drawn(0)
        rows = ((these[p], those[p], start.get(p, 0)) for p in these.keys() & those.keys() if p.numel())
        return all((a - b).abs().max() <= 1e-6 + 1e-4 * (a - first).abs().max() for a, b, first in rows)

    def _part(self, values: Tensor, rank: int, ranks: int) -> Tensor:
        """A view of a rank's slice. That of the last rank is empty."""
        bounds = [(values.numel() + 2) // 3, values.numel()]
        return values.view(-1).tensor_split(bounds)[rank] if ranks > 1 and self._by_slice else values

    def _twin(self, rank: int, ranks: int) -> LocalOptimizer:
        twin = twin_of(self._optimizer)
        for at, group in enumerate(twin.param_groups):  # a warm-up or a slight decay would hide a coupling
            if group.get("lr") is not None and group["lr"] < 1e-2:
                settings.write(twin, {at: {"lr": 1e-2}})
            if isinstance(decay := group.get("weight_decay"), float) and decay > 0:
                group["weight_decay"] = max(decay, 0.1)
        if callable(train := getattr(twin, "train", None)):  # schedule-free classes refuse to step before it
            train()
        local = LocalOptimizer(twin, codec := UserState(twin, self._device), self.shortens_groups)
        for p, steps, values, slots in self._rows.values():
            parts = {name: self._part(slot.contiguous(), rank, ranks) for name, slot in slots.items()}
            local.state[p] = codec.decode((p, steps, values, parts))
        return local

    def _run(self, ranks: int, disturbance: float = 1, **arguments: Any) -> Weights:
        """The weights after the steps, and rank 0's copies of any other weights that the class has used."""
        weights, modes = self._drawn(0), [Shadows(self._optimizer, self._device) for _ in range(ranks)]
        one = torch.ones((), dtype=torch.float32, device=self._device)
        lent = [(p, one.new_ones(shape)) for p, shape in self._shapes.items()]
        with without_trace(list(self._shapes), self._device):
            before = self._random_state()
            _core.lend(lent, lambda: self._train(weights, modes, disturbance, arguments))
            self.draws |= self._random_state() != before
        used = modes[0].seen.values()
        return weights | {p: copy for p, copy in used if p is not copy and isinstance(p, nn.Parameter)}

    def _random_state(self) -> object:
        return random.getstate(), [each.get_state().tolist() for each in generators_of(self._device)]

    def _train(self, weights: Weights, modes: list[Shadows], disturbance: float, arguments: Any) -> None:
        """As the engine would, with the ranks in turn."""
        ranks = len(modes)
        twins = [mode.run(self._twin, rank, ranks) for rank, mode in enumerate(modes)]
        rows = {p: row for p, row in self._rows.items() if p in self._owners}
        for step in range(TRIAL_STEPS):
            before, shown, notes = {p: weight.clone() for p, weight in weights.items()}, dict(rows), []
            gradients = self._drawn(1 + step)
            for at, (p, gradient) in enumerate(gradients.items()):
                size = _GRADIENT_SIZES[step % len(_GRADIENT_SIZES)] * (2 + at)
                gradient *= size * (disturbance if self._owners[p] else 1)
            for rank, (mode, twin) in enumerate(zip(modes, twins, strict=True)):
                by_tensor = ranks > 1 and not self._by_slice
                others = {p for p, owner in self._owners.items() if by_tensor and owner != rank}
                for p in self._owners:
                    if ranks > 1 or step == 0:  # one process keeps its memory, and the engine does not
                        p.grad, p.data = None, self._part(before[p], rank, ranks).clone()
                    p.grad = None if p in others else self._part(gradients[p], rank, ranks)
                own, foreign = [p for p in self._shapes if p not in others], others & shown.keys()
                with _NoCollectives() if step == 0 else contextlib.nullcontext():  # type: ignore[no-untyped-call, unused-ignore]
                    notes.append(mode.run(twin.step, own, [shown[p] for p in foreign], ((), arguments)))
                bare = others | (self._shapes.keys() - self._owners.keys())
                if not self.shortens_groups and any(p.grad is not None for p in bare):
                    raise ValueError("it makes up the gradients that are missing")
                for p in self._owners.keys() - others:
                    rows[p] = mode.run(twin.row_of, p)
                    self._part(weights[p], rank, ranks).copy_(p.detach())
            for mode, twin in zip(modes, twins, strict=True):
                mode.run(twin.follow, notes)
        self._ended |= rows if ranks == 1 else {}
        if kinds := unavailable_in(rows.values()):
            self.unsaved = f"its state holds a {kinds[0]}, which cannot be saved"
        saved = set()
        for mode, twin in zip(modes, twins, strict=True):
            with contextlib.suppress(Exception):  # wrapping warns of that
                saved.add(repr(mode.run(settings.additions, twin.optimizer)))
        if len(saved) > 1:
            self.unsaved = "its state_dict() adds values of single tensors, which belong in self.state"
