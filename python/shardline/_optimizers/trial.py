"""Finds out how an optimizer's update can be divided, by trying copies of it on tiny tensors."""

import contextlib
import copy
import dataclasses
import functools
import warnings
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree
from torch.utils._python_dispatch import TorchDispatchMode

from .detour import can_take_over, own_step
from .local import (
    LocalOptimizer,
    as_small_parameter,
    elementwise_attributes,
    is_bookkeeping,
    members_of,
    replaced,
    small_shape,
)

TRIAL_STEPS = 24
# Clipping and trust ratios act only on gradients that are large or small enough.
_GRADIENT_SIZES = (1.0, 1e-3, 100.0, 1.0, 0.03)
_MOST_GROUPS = 8
_MOST_KINDS = 16
# A schedule moves the first through zero, and torch sets the others as an optimizer is used.
_NOT_SWITCHES = frozenset({"lr", "_opt_called", "_warned_capturable_if_run_uncaptured", "grad_scale"})
_SIZE_QUERIES = frozenset({"shape", "size", "dim", "ndim", "ndimension", "numel", "nelement", "__len__"})


@dataclasses.dataclass
class Verdict:
    by_slice: bool
    keys: set[object]  #: That the class puts into a parameter's state.
    slots: set[str]  #: Those of them that hold a value for each element.


def refusal(optimizer: Optimizer, reason: str, fix: str) -> ValueError:
    kind = type(optimizer)
    return ValueError(f"{kind.__module__}.{kind.__name__} cannot be partitioned: {reason}. {fix}")


def _switches(settings: dict[str, Any]) -> str:
    """The settings that may choose another way through a step: flags, names, and which numbers are zero."""
    return repr(
        {
            key: bool(value) if isinstance(value, (int, float)) else value
            for key, value in settings.items()
            if key not in _NOT_SWITCHES and isinstance(value, (int, float, str, type(None)))
        }
    )


def _marks(parameter: Tensor) -> tuple[str, ...]:
    """What a class may tell a parameter by, apart from its shape."""
    return (_switches(vars(parameter)), *elementwise_attributes(parameter)) if vars(parameter) else ()


def conditions(optimizer: Optimizer) -> object:
    """All that a trial's result depends on. It holds until this changes."""
    groups = optimizer.param_groups
    return (
        _switches(vars(optimizer)),
        *map(_switches, groups),
        *(frozenset((p.dim(), _marks(p)) for p in group["params"]) for group in groups),
    )


def _samples(parameters: list[Tensor]) -> dict[object, int]:
    """The place of one parameter of each kind."""
    kinds = [(at, p) for at, p in enumerate(parameters) if p.numel()]
    marked: dict[object, int] = {(p.dim(), _marks(p)): at for at, p in kinds}
    if len(marked) <= _MOST_KINDS:
        return marked
    # Some attribute differs on every parameter, as a name does.
    return {(p.dim(), *elementwise_attributes(p)): at for at, p in kinds}


def _is_elementwise_state(held: dict[Any, Any], parameter: Tensor) -> bool:
    return all(
        value.shape in ((), parameter.shape)
        if isinstance(value, Tensor)
        else isinstance(value, (int, float, str, type(None)))
        for value in held.values()
    )


class Untried(ValueError):
    """The refusal of a class whose copy could not take the trial's steps."""

    def __init__(self, optimizer: Optimizer, reason: str, fix: str) -> None:
        super().__init__(*refusal(optimizer, reason, fix).args)
        self.reason = reason


class _Communicates(Exception):
    pass


class _OperatorProbe(TorchDispatchMode):
    """Notes whether anything is reduced to one number, and stops a collective before it starts."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call, unused-ignore]
        self.reduces = False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if "c10d" in func.namespace:
            raise _Communicates
        result = func(*args, **(kwargs or {}))
        if func.__name__.startswith(
            ("new_", "_foreach_mul", "_foreach_add")
        ):  # they may mix in single numbers
            return result
        first = _pytree.tree_leaves(args[:1])
        if any(isinstance(operand, Tensor) and operand.dim() > 0 for operand in first):
            results = _pytree.tree_leaves(result)
            self.reduces |= any(r.dim() == 0 if isinstance(r, Tensor) else r is not None for r in results)
        return result


class _SizeProbe(TorchFunctionMode):
    """Notes whether the class asks for a tensor's size, since it may treat large ones otherwise."""

    asks = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func.__self__ if func.__name__ == "__get__" else func, "__name__", "")
        self.asks |= name in _SIZE_QUERIES and args[0].dim() > 0
        return func(*args, **(kwargs or {}))


class _Trial:
    def __init__(self, optimizer: Optimizer, device: torch.device) -> None:
        self._optimizer, self._device = optimizer, device
        #: Each group that is tried, with the places of its parameters that are.
        self._groups: list[tuple[dict[str, Any], list[int]]] = []
        kinds: set[object] = set()
        for group in optimizer.param_groups:
            places = _samples(group["params"])
            kind = (_switches(group), frozenset(places))
            if places and kind not in kinds and len(kinds) < _MOST_GROUPS:
                kinds.add(kind)
                # Two of each, since a class may couple the tensors of one kind.
                self._groups.append((group, sorted(places.values()) * 2))
        #: The keys of the state that had a value for each element of a local tensor.
        self.slots: set[str] = set()
        self._originals = [group["params"][at] for group, places in self._groups for at in places]

    def _values(self, seed: int) -> list[Tensor]:
        generator = torch.Generator().manual_seed(seed)
        drawn = [
            torch.randn(small_shape(p), generator=generator, device="cpu", dtype=torch.float32)
            for p in self._originals
        ]
        return [values.to(self._device) for values in drawn]

    def start(self) -> list[Tensor]:
        return [values / 2 for values in self._values(0)]

    def gradients(self, step: int) -> list[Tensor]:
        size = _GRADIENT_SIZES[step % len(_GRADIENT_SIZES)]
        return [values * size * (1 + index) for index, values in enumerate(self._values(1 + step))]

    def twin(self) -> tuple[Optimizer, list[Tensor]]:
        """A copy of the optimizer on tiny parameters, which shares nothing that a step changes."""
        source = self._optimizer
        parameters = [
            as_small_parameter(values, like)
            for values, like in zip(self.start(), self._originals, strict=True)
        ]
        by_id = {id(original): tiny for original, tiny in zip(self._originals, parameters, strict=True)}
        twin = object.__new__(type(source))
        memo: dict[int, Any] = {id(p): p for group in source.param_groups for p in group["params"]}
        memo |= {id(source): twin} | {id(tiny): tiny for tiny in parameters}

        def copied(value: Any) -> Any:
            if isinstance(value, nn.Module):
                return value
            try:
                return copy.deepcopy(replaced(value, by_id), memo)
            except TypeError:  # a lock, a process group or the like
                return value

        for name, value in vars(source).items():
            if name.endswith("_hooks"):
                vars(twin)[name] = OrderedDict()
            elif not is_bookkeeping(name):
                vars(twin)[name] = copied(value)
        twin.state = defaultdict(
            dict, {k: copied(v) for k, v in source.state.items() if not isinstance(k, Tensor)}
        )
        twin.param_groups, rest = [], iter(parameters)
        for group, places in self._groups:
            members = members_of(source, group, places, [next(rest) for _ in places])
            twin.param_groups.append(
                {key: members[key] if key in members else copied(value) for key, value in group.items()}
            )
            if isinstance(rate := group.get("lr"), (int, float, Tensor)) and rate < 1e-2:
                twin.param_groups[-1]["lr"] = 1e-2  # a warm-up may start at zero
        for original, tiny in zip(self._originals, parameters, strict=True):
            self._crop_state(source.state.get(original, {}), original, twin.state[tiny], tiny)
        if callable(train := getattr(twin, "train", None)):  # schedule-free classes refuse to step before it
            train()
        return twin, parameters

    @staticmethod
    def _crop_state(held: dict[Any, Any], original: Tensor, into: dict[Any, Any], tiny: Tensor) -> None:
        """Some classes make their state in the constructor. A first step makes state of other shapes."""
        if not _is_elementwise_state(held, original):
            return
        for key, value in held.items():
            if not isinstance(value, Tensor):
                into[key] = value
            elif type(value) is not Tensor:  # a stand-in, which would take all ranks to read
                dtype = tiny.dtype if value.dtype == torch.float64 else value.dtype
                into[key] = torch.full_like(tiny, 0.1, dtype=dtype)
            else:
                cropped = value[tuple(map(slice, tiny.shape))].to(tiny) if value.dim() > 0 else value
                into[key] = cropped.detach().clone(memory_format=torch.contiguous_format)

    def whole(self, seed: int = 0, others: float = 1.0) -> tuple[list[Tensor], Optimizer]:
        """As one process would. `others` multiplies the gradients of every second tensor."""
        twin, parameters = self.twin()
        with self.seeded(seed):
            for step in range(TRIAL_STEPS):
                for index, (parameter, gradient) in enumerate(
                    zip(parameters, self.gradients(step), strict=True)
                ):
                    parameter.grad = gradient * (others if index % 2 else 1)
                with _OperatorProbe() if step == 0 else contextlib.nullcontext():
                    own_step(twin)(twin)
        return [parameter.detach() for parameter in parameters], twin

    def only_calls_its_closure(self) -> bool:
        """Whether step(closure) is the same as closure() and then step()."""
        twin, parameters = self.twin()
        calls = []

        def closure(step: int) -> Tensor:
            calls.append(step)
            for parameter, gradient in zip(parameters, self.gradients(step), strict=True):
                parameter.grad = gradient
            return torch.tensor(3.0 + step, device=self._device)

        with self.seeded(0):
            for step in range(TRIAL_STEPS):
                own_step(twin)(twin, closure=functools.partial(closure, step))
        return len(calls) == TRIAL_STEPS and self.agree(self.whole()[0], [p.detach() for p in parameters])

    def divided(
        self, ranks: int, part: Callable[[int, int, Tensor], Tensor | None], probes: tuple[Any, ...] = ()
    ) -> list[Tensor]:
        """As the engine would. `part` gives a view of what a rank has of a tensor with some index."""
        weights = self.start()
        for rank in range(ranks):
            twin, parameters = self.twin()
            local = LocalOptimizer(twin, probes if rank == 0 else ())
            mine = [part(rank, index, weight) for index, weight in enumerate(weights)]
            for index, parameter in enumerate(parameters):
                if mine[index] is not None:
                    local.state[parameter] = {
                        key: part(rank, index, value)
                        if isinstance(value, Tensor) and value.shape == parameter.shape and key != "step"
                        else value
                        for key, value in twin.state[parameter].items()
                    }
            for step in range(TRIAL_STEPS):
                rows = zip(parameters, mine, self.gradients(step), strict=True)
                tensors = [
                    (p, None if w is None else w.clone(), part(rank, i, g))
                    for i, (p, w, g) in enumerate(rows)
                ]
                updated = local.step(tensors, (), {})
                for parameter, weight in zip(parameters, mine, strict=True):
                    if weight is not None:
                        weight.copy_(updated[parameter])
            self.slots = {
                key
                for held in local.state.values()
                for key, v in held.items()
                if isinstance(v, Tensor) and v.dim() > 0
            }
        return weights

    def agree(self, these: list[Tensor], those: list[Tensor]) -> bool:
        rows = zip(these, those, self.start(), strict=True)
        return all(bool((a - b).abs().max() <= 1e-6 + 1e-4 * (a - start).abs().max()) for a, b, start in rows)

    @contextlib.contextmanager
    def seeded(self, seed: int) -> Iterator[None]:
        generators = [torch.default_generator]
        if self._device.type == "cuda":
            generators.append(torch.cuda.default_generators[self._device.index])
        states = [generator.get_state() for generator in generators]
        for generator in generators:
            generator.manual_seed(seed)
        try:
            yield
        finally:
            for generator, state in zip(generators, states, strict=True):
                generator.set_state(state)

    @contextlib.contextmanager
    def isolated(self) -> Iterator[None]:
        with warnings.catch_warnings(), torch.compiler.set_stance("force_eager"), self.seeded(0):
            warnings.simplefilter("ignore")
            yield

    def is_elementwise(self, expected: list[Tensor], twin: Optimizer) -> bool:
        def flat_part(rank: int, _: int, tensor: Tensor) -> Tensor:
            bounds = (
                0,
                (tensor.numel() + 2) // 3,
                tensor.numel(),
                tensor.numel(),
            )  # the last rank has nothing
            return tensor.view(-1)[bounds[rank] : bounds[rank + 1]]

        if not all(_is_elementwise_state(held, p) for p, held in twin.state.items() if isinstance(p, Tensor)):
            return False
        operators, sizes = _OperatorProbe(), _SizeProbe()
        try:
            sliced = self.divided(3, flat_part, (operators, sizes))
        except Exception:
            return False
        return not operators.reduces and not sizes.asks and self.agree(expected, sliced)


def try_out(optimizer: Optimizer, device: torch.device) -> Verdict:
    """Raises ValueError, with the reason, for an optimizer that cannot be partitioned."""
    if not can_take_over(optimizer) or any(
        isinstance(value, Optimizer) for value in vars(optimizer).values()
    ):
        raise refusal(
            optimizer,
            "it wraps another optimizer",
            "Give the engine the inner one, and go on calling step() on this one.",
        )
    trial = _Trial(optimizer, device)
    with trial.isolated():
        verdict, random = _judge(optimizer, trial)
    if random:
        warnings.warn(
            f"{type(optimizer).__name__} draws random numbers in its step. Each rank draws its own, "
            "so the weights follow one process's in distribution only.",
            stacklevel=2,
        )
    return verdict


def try_closure(optimizer: Optimizer, device: torch.device) -> None:
    """The engine calls a closure once, before the step. Raises ValueError if the class does more with it."""
    trial = _Trial(optimizer, device)
    with trial.isolated(), contextlib.suppress(Exception):
        if trial.only_calls_its_closure():
            return
    raise refusal(
        optimizer,
        "its step does more with a closure than to call it once at the start",
        "Make those forward and backward passes in your loop, and call step() without a closure.",
    )


def _judge(optimizer: Optimizer, trial: _Trial) -> tuple[Verdict, bool]:
    other = "Use a class whose update of a tensor depends on that tensor and its gradient alone."
    try:
        expected, twin = trial.whole()
    except _Communicates:
        raise refusal(
            optimizer, "its step communicates between the ranks itself", "Use its version for one device."
        ) from None
    except Exception as error:
        reason = (
            "it needs a closure"
            if "closure" in str(error).lower()
            else "its step failed on small dense tensors"
        )
        raise Untried(optimizer, f"{reason} ({type(error).__name__}: {error})", other) from None
    if not all(weight.isfinite().all() for weight in expected):
        reason = "its step made small test tensors non-finite, so it could not be checked"
        raise Untried(optimizer, reason, other)
    states = [(p, held) for p, held in twin.state.items() if isinstance(p, Tensor)]
    verdict = Verdict(False, {key for _, held in states for key in held}, set())
    if random := not trial.agree(expected, trial.whole(seed=1)[0]):
        disturbed = trial.whole(others=7.0)[0]
        independent = trial.agree(
            expected, [pair[index % 2] for index, pair in enumerate(zip(disturbed, expected, strict=True))]
        )
    else:
        try:
            independent = trial.agree(
                expected, trial.divided(3, lambda rank, index, t: t if index % 2 == rank else None)
            )
        except Exception:
            independent = False
    if not independent:
        raise refusal(
            optimizer,
            "its update of a tensor depends on other tensors, which other ranks hold, "
            "or on state that it keeps outside self.state",
            other,
        )
    verdict.by_slice = not random and trial.is_elementwise(expected, twin)
    verdict.slots = trial.slots if verdict.by_slice else set()
    return verdict, random
