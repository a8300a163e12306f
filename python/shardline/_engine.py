"""The engine, as Python sees it."""

import atexit
import contextlib
import operator
import weakref
from collections.abc import Iterable, Iterator
from os import PathLike
from typing import Any, Literal, TypeVar

import torch
import torch._dynamo
from torch import Tensor, nn
from torch.optim import Optimizer

from . import _core, _extra
from ._batch import map_tensors
from ._model import ModelAdapter
from ._optimizer import OptimizerAdapter, StepHook
from ._profile import Profile
from ._world import describe, init

Batch = TypeVar("Batch")
Precision = Literal["fp32", "bf16", "fp16"]

_live: "weakref.WeakSet[ShardedEngine]" = weakref.WeakSet()


class ShardedEngine(nn.Module):
    """Trains `model` with its optimizer state (stage 1), and gradients (stage 2), partitioned.

    Collective. Moves the model to the rank's device, and starts all ranks from rank 0's weights.
    docs/interface.md describes the options.
    """

    def __init__(
        self,
        model: nn.Module,
        optimizer: Optimizer,
        stage: int = 2,
        precision: Precision = "fp32",
        max_grad_norm: float | None = None,
        bucket_bytes: int | None = None,
        overlap: Literal["none", "backward", "full"] = "backward",
        timeout: float = 600,
        ignore: Iterable[str] = (),
        audit_steps: int = 2,
        reduce_in_fp32: bool = False,
    ) -> None:
        super().__init__()
        if not isinstance(model, nn.Module):
            raise TypeError(f"model must be an nn.Module, not {type(model).__name__}")
        if isinstance(model, (nn.parallel.DistributedDataParallel, nn.DataParallel, ShardedEngine)):
            raise ValueError(
                f"The model is wrapped in {type(model).__name__} already. Pass its .module instead."
            )
        self.world = init()
        self.module = model
        self.optimizer = optimizer
        self.training = model.training
        self._ignored = [ignore] if isinstance(ignore, str) else list(ignore)
        self._defers_gathers = overlap == "full"
        self._adapters = (ModelAdapter(model), OptimizerAdapter(optimizer))
        self._core = _core.Engine(
            *self._adapters,
            self.world._core,
            _whole_number("stage", stage),
            str(precision),
            None if max_grad_norm is None else float(max_grad_norm),
            _whole_number("bucket_bytes", bucket_bytes or 0),
            str(overlap),
            float(timeout),
            self._ignored,
            _whole_number("audit_steps", audit_steps),
            reduce_in_fp32,
        )
        self._results: list[_core.StepResult] = []
        StepHook(optimizer, self._take_step)
        _live.add(self)

    @torch.compiler.disable(recursive=False)  # type: ignore[untyped-decorator, unused-ignore]
    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """Places nested inputs, then calls the model."""
        with _Guarded(self._core):
            args, kwargs = self.place((args, kwargs))
            return _call(self.module, args, kwargs)

    @torch.compiler.disable  # type: ignore[untyped-decorator, unused-ignore]
    def place(self, batch: Batch) -> Batch:
        """Moves the tensors in `batch` to the rank's device, and casts floating ones in 16 bits."""

        def place_one(tensor: Tensor, path: tuple[str, ...]) -> Tensor:
            field = next((name for name in path if name in self._ignored), ".".join(path))
            return self._core.place(tensor, field)

        placed: Batch = map_tensors(batch, place_one)
        return placed

    def backward(self, loss: Tensor, last: bool = True, weight: float | Tensor | None = None) -> None:
        """Gradients add up until `step()`, and are averaged over ranks.

        `last=False` promises another backward before the step, which saves stage 1 its traffic.
        With `weight`, such as a token count, the step uses the weighted mean of all losses.
        """
        if not isinstance(loss, Tensor):
            raise TypeError(f"backward() needs the loss as a tensor, not {type(loss).__name__}")
        try:
            self._core.backward(loss, bool(last), None if weight is None else float(weight), loss.backward)
        except Exception as error:
            _report(self._core, error)
            raise

    @contextlib.contextmanager
    def no_sync(self) -> Iterator[None]:
        """As in DDP: a plain `loss.backward()` inside it has `last=False`."""
        self._core.set_last(False)
        try:
            yield
        finally:
            self._core.set_last(True)

    def step(self) -> _core.StepResult:
        """Collective. Clips, updates, and clears the gradients."""
        self._results.clear()
        self.optimizer.step()
        if not self._results:
            raise _core.Error("step(): a newer engine has taken over this engine's optimizer. Use that one.")
        return self._results.pop()

    @torch.compiler.disable  # type: ignore[untyped-decorator, unused-ignore]
    def _take_step(self) -> None:
        self._results[:] = [self._core.step()]
        if self._defers_gathers:
            _guard_against_compiled_reads(self)

    @property
    def max_grad_norm(self) -> float | None:
        return self._core.max_grad_norm

    @max_grad_norm.setter
    def max_grad_norm(self, norm: float | None) -> None:
        self._core.max_grad_norm = norm

    def save(self, folder: str | PathLike[str], extra: object = None) -> None:
        """Collective. Replaces the checkpoint in `folder` atomically. Rank 0's `extra` is kept."""
        try:
            text, refusal = _extra.dumps(extra), ""
        except TypeError as error:
            text, refusal = "", str(error)
        self._core.save(folder, text, refusal)

    def load(self, folder: str | PathLike[str]) -> Any:
        """Collective. Returns what was saved as `extra`."""
        return _extra.loads(self._core.load(folder))

    def export(self, file: str | PathLike[str]) -> None:
        """Collective. Writes the model as one ordinary .safetensors file."""
        self._core.export_weights(file)

    def memory(self) -> _core.Memory:
        """The bytes that the engine holds on this rank."""
        return self._core.memory()

    @contextlib.contextmanager
    def profile(self) -> Iterator[Profile]:
        """Records the steps inside the `with` block."""
        profile = Profile()
        self._core.start_profile()
        try:
            yield profile
        except BaseException:
            self._core.abandon_profile()
            raise
        profile._finished = self._core.finish_profile()

    def wait_for_parameters(self) -> None:
        """With `overlap="full"`, orders all that follows after the last step's gathers."""
        self._core.wait_for_parameters()

    def ignore(self, what: Tensor | nn.Module) -> None:
        """Exempts from the placement rule a tensor or module that has no path in the model."""
        for tensor in [what] if isinstance(what, Tensor) else [*what.parameters(), *what.buffers()]:
            self._core.ignore(tensor)

    def __getstate__(self) -> dict[str, Any]:
        raise TypeError(
            "A ShardedEngine cannot be copied or pickled. Use engine.module, or engine.save(folder)."
        )


def _call(model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Where torch.compile(engine) starts to trace. It would start in no frame of torch.nn's own."""
    return model(*args, **kwargs)


class _Guarded:
    """Runs a forward pass under the placement guard and the profiler."""

    @torch.compiler.disable  # type: ignore[untyped-decorator, unused-ignore]
    def __init__(self, core: _core.Engine) -> None:
        self._core = core

    @torch.compiler.disable  # type: ignore[untyped-decorator, unused-ignore]
    def __enter__(self) -> None:
        try:
            self._scope = self._core.begin_forward()
        except Exception as error:
            _report(self._core, error)
            raise

    @torch.compiler.disable  # type: ignore[untyped-decorator, unused-ignore]
    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        self._scope.close()
        if isinstance(error, Exception):
            _report(self._core, error)


def _report(core: _core.Engine, error: Exception) -> None:
    """Tells the other ranks of `error`, and raises it as ours if torch has passed it on as its own."""
    message = str(error)
    core.note(describe(error), message.startswith("PlacementError on rank"))
    for kind in (_core.PlacementError, _core.RankError):
        if not isinstance(error, kind) and message.startswith(f"{kind.__name__} on rank"):
            raise kind(message).with_traceback(error.__traceback__) from None


def _guard_against_compiled_reads(engine: ShardedEngine) -> None:
    """Compiled code reads parameters without an operator that could wait for their gather."""
    if torch._dynamo.convert_frame.FRAME_COUNTER > 0:
        engine.wait_for_parameters()
    elif _wait_for_all_parameters not in torch._dynamo.callback_handler.start_callbacks:
        torch._dynamo.callback_handler.register_start_callback(_wait_for_all_parameters)


def _wait_for_all_parameters(_: object) -> None:
    for engine in _live:
        with contextlib.suppress(_core.Error):  # a retired engine has nothing pending
            engine.wait_for_parameters()


@atexit.register
def _finish_collectives() -> None:
    # The other ranks may still need this one's part of the last gather.
    for engine in _live:
        engine._core.drain()


def _whole_number(name: str, value: Any) -> int:
    try:
        return int(value) if isinstance(value, float) and value.is_integer() else operator.index(value)
    except TypeError:
        raise ValueError(f"{name} must be a whole number, not {value!r}") from None


def estimate(
    count: float,
    ranks: int = 1,
    stage: int = 2,
    precision: Precision = "fp32",
    bucket_bytes: int | None = None,
) -> _core.Memory:
    """What a rank would hold for `count` parameters under Adam. Stage 0 is unsharded training."""
    return _core.estimate(
        _whole_number("count", count),
        _whole_number("ranks", ranks),
        _whole_number("stage", stage),
        precision,
        _whole_number("bucket_bytes", bucket_bytes or 0),
    )


def load_weights(model: nn.Module, source: str | PathLike[str]) -> None:
    """Copies the weights of a .safetensors file or a checkpoint folder into `model`.

    Local, and needs no engine. Nothing changes unless every name and shape fits.
    """
    _core.load_weights(ModelAdapter(model), source)
