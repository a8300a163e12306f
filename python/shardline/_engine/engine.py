"""The engine, as Python sees it."""

import atexit
import contextlib
import copy
import functools
import multiprocessing.util
import os
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from datetime import timedelta
from typing import Any, Literal, TypeVar

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from .. import _core, _world
from .._base.arguments import byte_count, whole_number
from .._base.torch_internals import (
    before_calls,
    before_compiling,
    before_reading_storages,
    has_compiled,
    pass_higher_order_operators,
)
from .._checkpoints import CheckpointCalls, Path
from .._models import quantised
from .._models.batch import map_tensors
from .._models.conversion import without_wrappers
from .._models.initial import Init
from .._models.sources import WrappedModel
from .._optimizers.adapter import OptimizerAdapter
from .._optimizers.takeover import Takeover
from . import filling, unseen_reads
from .options import engine_options, name_or_none, precision_name, rule_names
from .profile import Profile

Batch = TypeVar("Batch")
Precision = str | torch.dtype
Offload = Literal["optimizer", "all"] | None
Quantize = Literal["nf4", "int8"] | None

_live: "weakref.WeakSet[ShardedEngine]" = weakref.WeakSet()


class ShardedEngine(CheckpointCalls, nn.Module):
    """Trains `model` with its optimizer state (stage 1), gradients (2) and weights (3) partitioned.

    Collective. Moves the model to the rank's device, and starts all ranks from rank 0's weights.

    Like DDP, the engine is an `nn.Module` that wraps the model, and calling it calls the model. Train with
    `backward()` and `step()`, or keep `loss.backward()`, `optimizer.step()` and `zero_grad()`. That plain
    loop works in fp32 and bf16. For fp16 it takes autocast and a `GradScaler`.

    Keep a reference to the engine. A dropped engine lets go of the model, and its optimizer cannot step until
    it is wrapped again. Wrapping the same parameters again retires the older engine.

    Args:
        model: On any device. With `weights` or `init`, it may be on the meta device.
        optimizer: One, or a list. With None the model is frozen, as a teacher is. See docs/optimizers.md.
        stage: 1 partitions optimizer state, 2 gradients too, and 3 also the weights. See docs/large.md.
        precision: "bf16" and "fp16" cast the weights, and keep fp32 master weights. "fp32" leaves dtypes as
            they are. `torch.bfloat16` and "bfloat16" work too. See docs/precision.md.
        max_grad_norm: Clips the gradients by their global norm.
        bucket_bytes: The size that buckets aim for, as a number or such as "64MB". One may be half as large
            again. The default is a 32nd of the model, from 1 to 128 MiB, and more on many ranks. See
            docs/clusters.md#many-ranks.
        overlap: What communication may run under: "none", "backward", or with "full" also the next forward.
            "auto" is "full" for each weight that only operators read. See docs/overlap.md.
        timeout: Seconds to wait for a stalled rank.
        ignore: Paths, modules and tensors of the model, and fields of the batch, that are not moved, cast,
            synchronised or checked. See docs/placement.md.
        audit_steps: For this many steps, the device of each operator's operands is checked. -1 means always.
        reduce_in_fp32: Makes NCCL sum 16-bit gradients in fp32. See docs/precision.md#sums-of-gradients.
        offload: What a GPU keeps in host memory: with "optimizer" its state, and with "all" whatever the
            stage partitions. See docs/large.md#offload.
        cache_bytes: Stage 3's device memory for whole weights. The default is the largest layer or weight,
            and three buckets.
        weights: A file, folder, checkpoint or hub id to fill the model from, or a list of them. See
            docs/weights.md.
        init: Fills what is on the meta device and not in `weights`. True runs each module's own initialiser,
            and a function runs on each module after that. See docs/weights.md#starting-from-scratch.
        rule: How an optimizer's update is divided: "fused", "by slice" or "by tensor". The default follows
            its class. See docs/optimizers.md#choosing-a-rule.
        rank_local: Paths, modules and tensors that are each rank's own. They are trained and saved, and never
            synchronised. See docs/rank-local.md.
        quantize: "nf4" or "int8" rounds the frozen weights, and packs them. See docs/quantize.md.
        unquantized: Paths, parts of paths, modules and tensors that `quantize` leaves alone.
        state_bits: 8 rounds the optimizer's state to eight bits. See docs/small-state.md.
        gradient_bits: 16 keeps the shards of the gradients in bf16.
        uneven: Lets ranks make different numbers of backward passes in a step. See docs/uneven.md.

    Attributes:
        module: The model.
        optimizers: The optimizers, as a list.
        optimizer: The first of them.
        world: This rank's `World`.
    """

    def __init__(
        self,
        model: nn.Module,
        optimizer: Optimizer | Sequence[Optimizer] | None,
        stage: int = 2,
        precision: Precision = "fp32",
        max_grad_norm: float | None = None,
        bucket_bytes: int | str | None = None,
        overlap: Literal["none", "backward", "full", "auto"] = "auto",
        timeout: float | timedelta = 600,
        ignore: Iterable[str | nn.Module | Tensor] | None = (),
        audit_steps: int = 2,
        reduce_in_fp32: bool = False,
        offload: Offload = None,
        cache_bytes: int | str | None = None,
        weights: Path | Sequence[Path] | None = None,
        init: bool | Init | None = None,
        rule: str | Sequence[str | None] | None = None,
        rank_local: Iterable[str | nn.Module | Tensor] | None = (),
        quantize: Quantize = None,
        unquantized: Iterable[str | nn.Module | Tensor] | None = (),
        state_bits: int = 32,
        gradient_bits: int = 32,
        uneven: bool = False,
    ) -> None:
        super().__init__()
        if not isinstance(model, nn.Module):
            raise TypeError(f"model must be an nn.Module, not {type(model).__name__}")
        if isinstance(model, (nn.parallel.DistributedDataParallel, nn.DataParallel, ShardedEngine)):
            raise ValueError(
                f"The model is wrapped in {type(model).__name__} already. Pass its .module instead."
            )
        self.world = _world.init()
        self.module = model
        given: list[Any] = list(optimizer) if isinstance(optimizer, Sequence) else [optimizer]
        if not given:
            raise ValueError(
                "The list of optimizers is empty. Pass at least one, or None for a frozen model."
            )
        self.optimizers: list[Optimizer] = [] if optimizer is None else given
        self.optimizer: Optimizer = given[0]
        self.training = model.training
        options = engine_options(
            model,
            stage=stage,
            precision=precision,
            max_grad_norm=max_grad_norm,
            bucket_bytes=bucket_bytes,
            overlap=overlap,
            timeout=timeout,
            ignore=ignore,
            rank_local=rank_local,
            audit_steps=audit_steps,
            reduce_in_fp32=reduce_in_fp32,
            offload=offload,
            cache_bytes=cache_bytes,
            quantize=quantize,
            unquantized=unquantized,
            state_bits=state_bits,
            gradient_bits=gradient_bits,
            uneven=uneven,
        )
        self._model_adapter = filling.prepare(model, self.optimizers, options, weights, init)
        self._ignored, self._rank_local = options.ignore, options.rank_local
        updates_on = self.world.device if options.offload == "none" else torch.device("cpu")
        rules = zip(self.optimizers, rule_names(rule, len(self.optimizers)), strict=True)
        self._optimizer_adapters = [OptimizerAdapter(each, updates_on, name) for each, name in rules]
        with _frozen(model, for_good=True) if optimizer is None else contextlib.nullcontext():
            self._core = _wrap(model, self._model_adapter, self._optimizer_adapters, options)
        #: The cores of the models that a framework holds beside this one.
        self._companions: Callable[[], list[_core.Engine]] = list
        self._stands_for_ddp = False
        self._joint_steps: list[_JointStep] = []  # nn.Module's attributes are slow to set
        for index, each in enumerate(self.optimizers):
            Takeover(each, self, index, options.quantize)
        if self.world.device.type != "cpu":
            before_calls(model, functools.partial(_place_host_batch, weakref.ref(self)))
        overlaps = options.overlap == "full" or (options.overlap == "auto" and _core.SEES_POINTERS)
        self._leaves_gathers = overlaps and bool(self.optimizers) and self.world.size > 1
        if self._leaves_gathers and _core.SEES_POINTERS:
            unseen_reads.guard()
        _live.add(self)
        _finish_collectives_at_exit(os.getpid())

    @torch.compiler.disable(recursive=False)  # type: ignore[untyped-decorator, unused-ignore]
    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """What `engine(...)` runs. Places the inputs, then calls the model under the placement checks."""
        with _Guarded(self._core):
            args, kwargs = self.place((args, kwargs))
            return _call(self.module, args, kwargs)

    @torch.compiler.disable  # type: ignore[untyped-decorator, unused-ignore]
    def place(self, batch: Batch) -> Batch:
        """Moves the tensors in `batch` to the rank's device, and casts floating ones in 16 bits.

        Use it for what does not go through the model, such as the targets of a loss.
        """

        def place_one(tensor: Tensor, path: tuple[str, ...]) -> Tensor:
            field = next((name for name in path if name in self._ignored), ".".join(path))
            return self._core.place(tensor, field)

        placed: Batch = map_tensors(batch, place_one)
        return placed

    def backward(self, loss: Tensor, last: bool = True, weight: float | Tensor | None = None) -> None:
        """Collective. Gradients add up until `step()`, and are averaged over ranks.

        `last=False` promises another backward before the step, so that stage 1 need not send gradients yet.
        With `weight`, such as a token count, the step uses the weighted mean of the losses of all
        micro-batches and ranks.
        """
        if not isinstance(loss, Tensor):
            raise TypeError(f"backward() needs the loss as a tensor, not {type(loss).__name__}")
        try:
            self._core.backward(loss, bool(last), None if weight is None else float(weight), loss.backward)
        except Exception as error:
            _report(self._core, error)
            raise

    @property
    def require_backward_grad_sync(self) -> bool:
        """As in DDP: while it is False, a plain `loss.backward()` has `last=False`."""
        return self._core.last

    @require_backward_grad_sync.setter
    def require_backward_grad_sync(self, required: bool) -> None:
        self._core.last = bool(required)

    @contextlib.contextmanager
    def no_sync(self) -> Iterator[None]:
        """As in DDP: a plain `loss.backward()` inside it has `last=False`."""
        before, self._core.last = self._core.last, False
        try:
            yield
        finally:
            self._core.last = before

    def step(self) -> _core.StepResult:
        """Collective. Clips, updates with every optimizer, and clears the gradients."""
        if not self.optimizers:
            return self._core.step(None, False)
        self._joint_steps.append(joint := _JointStep())
        try:
            self.optimizer.step()
        finally:
            self._joint_steps.pop()
        if joint.result is None:
            raise _core.Error("step(): a newer engine has taken over this engine's optimizer. Use that one.")
        return joint.result

    def _take_step(
        self, index: int, arguments: tuple[tuple[Any, ...], dict[str, Any]], unscaled: bool
    ) -> None:
        """Runs inside an optimizer's `step()`, so that its hooks and schedulers see a step."""
        if self._stands_for_ddp and not self._core.last and self.world.size > 1:
            raise _core.Error(
                f"step() on rank {self.world.rank} came inside no_sync(), as under LocalSGD. DDP would step "
                "each rank on its own gradients, but here the ranks share one set of weights. Remove "
                "LocalSGD, or step after no_sync() has ended."
            )
        self._optimizer_adapters[index].arguments = arguments
        if not self._joint_steps:
            self._core.step(index, unscaled)
        elif index + 1 < len(self.optimizers):
            # The calls nest, so that all the hooks run before or after the one update.
            self.optimizers[index + 1].step()
            return
        else:
            self._joint_steps[-1].result = self._core.step(None, unscaled)
        if self._leaves_gathers and not _core.SEES_POINTERS:
            _guard_against_compiled_reads(self)

    @property
    def rules(self) -> list[str]:
        """How each optimizer's update is divided among the ranks: "fused", "by slice" or "by tensor"."""
        return [self._core.rule(index) for index in range(len(self.optimizers))]

    def master_weights(self) -> dict[str, Tensor]:
        """Collective. The model's state dict in host memory, with the fp32 master weights."""
        weights = dict(self._core.master_weights())
        if not (parts := set(self._model_adapter.quantised_parts())):
            return weights
        return {
            name: copy.deepcopy(value).cpu() if name in parts or name not in weights else weights[name]
            for name, value in without_wrappers(self.module.state_dict()).items()
            if isinstance(value, Tensor)
        }

    @property
    def quantized(self) -> list[str]:
        """The names of the weights that `quantize` holds packed."""
        return self._core.quantized()

    @property
    def max_grad_norm(self) -> float | None:
        """The option of that name. It can be changed between steps."""
        return self._core.max_grad_norm

    @max_grad_norm.setter
    def max_grad_norm(self, norm: float | None) -> None:
        self._core.max_grad_norm = norm

    def memory(self) -> _core.Memory:
        """The bytes that the engine holds on this rank. Under a framework, companions count too."""
        return sum((each.memory() for each in self._companions()), self._core.memory())

    @contextlib.contextmanager
    def profile(self) -> Iterator[Profile]:
        """Records the steps inside the `with` block. See docs/profiling.md."""
        profile = Profile()
        self._core.start_profile()
        try:
            yield profile
        except BaseException:
            self._core.abandon_profile()
            raise
        profile._finished = self._core.finish_profile()

    def wait_for_parameters(self) -> None:
        """Makes all later work wait until the last step's weights have arrived. See docs/overlap.md."""
        self._core.wait_for_parameters()

    def ignore(self, what: Tensor | nn.Module) -> None:
        """Exempts from the placement rule a tensor or module that has no path in the model."""
        for tensor in [what] if isinstance(what, Tensor) else [*what.parameters(), *what.buffers()]:
            self._core.ignore(tensor)

    def __getstate__(self) -> dict[str, Any]:
        raise TypeError(
            "A ShardedEngine cannot be copied or pickled. Use engine.module, or engine.save(folder)."
        )


class _JointStep:
    """An `engine.step()` that is in progress."""

    result: _core.StepResult | None = None


def hold(
    model: nn.Module, weights: Any = None, init: bool | Init | None = None, **given: Any
) -> _core.Engine:
    """Collective. Gives the model the values and the place that ShardedEngine would, and trains nothing.

    The weights outlive the result, which keeps stage 3's cache and no reference to the model.
    """
    options = engine_options(model, **given)
    adapter = filling.prepare(model, [], options, weights, init)
    # Of the weights that are in no optimizer, only the frozen ones are partitioned.
    with _frozen(model, for_good=False) as adapter.resting:
        core = _wrap(model, adapter, [], options)
    core.drain()
    return core


@contextlib.contextmanager
def _frozen(model: nn.Module, for_good: bool) -> Iterator[list[Tensor]]:
    """Yields what it has frozen. A part that another engine trains is never frozen for good."""
    frozen: list[Tensor] = [
        each
        for each in model.parameters()
        if each.requires_grad and not (for_good and _core.is_trained(each))
    ]
    with contextlib.ExitStack() as thaw:
        for parameter in frozen:
            thaw.callback(parameter.requires_grad_(False).requires_grad_)
        yield frozen
        if for_good:
            thaw.pop_all()


def _wrap(
    model: nn.Module, adapter: WrappedModel, optimizers: list[OptimizerAdapter], options: _core.Options
) -> _core.Engine:
    pass_higher_order_operators()
    if options.overlap == "full" or options.stage == 3 or options.quantize != "none":
        before_reading_storages(_core.before_reading, _core.weight_identity)
    if options.quantize != "none":
        _expect_compiled_code() if has_compiled() else before_compiling(_expect_compiled_code)
    world = _world.init()
    core = _core.Engine(adapter, optimizers, world._core, options)
    for module in model.modules():
        quantised.after_wrapping(module, world.device)
    return core


def _place_host_batch(wrapper: Callable[[], ShardedEngine | None], batch: Batch) -> Batch:
    """For a call of the model itself. A batch that the user has placed in part is left as it is."""
    tensors: list[Tensor] = []

    def note(tensor: Tensor, path: object) -> Tensor:
        tensors.append(tensor)
        return tensor

    map_tensors(batch, note)
    if (engine := wrapper()) is None or not all(tensor.is_cpu for tensor in tensors):
        return batch
    first = next(engine.module.parameters(), None)
    return engine.place(batch) if first is not None and first.device == engine.world.device else batch


def _expect_compiled_code(_: object = None) -> None:
    _core.expect_compiled_code()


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
    """Tells the other ranks of `error`, in case this rank stops on it."""
    core.note(_world.describe(error), isinstance(error, _core.PlacementError))


def _guard_against_compiled_reads(engine: ShardedEngine) -> None:
    """Compiled code reads parameters through pointers, and older versions of torch do not report that."""
    if has_compiled():
        engine.wait_for_parameters()
    else:
        before_compiling(_wait_for_all_parameters)


def _wait_for_all_parameters(_: object) -> None:
    for engine in _live:
        with contextlib.suppress(_core.Error):  # a retired engine has nothing pending
            engine.wait_for_parameters()


@functools.cache
def _finish_collectives_at_exit(process: int) -> None:
    """A process that multiprocessing has forked runs these finalizers, and not those of atexit."""
    multiprocessing.util.Finalize(None, _finish_collectives, exitpriority=0)


@atexit.register
def _finish_collectives() -> None:
    # The other ranks may still need this one's part of the last gather.
    for engine in _live:
        engine._core.drain()


def estimate(
    count: float,
    ranks: int = 1,
    stage: int = 2,
    precision: Precision = "fp32",
    bucket_bytes: int | str | None = None,
    trainable: float = 1,
    offload: Offload = None,
    cache_bytes: int | str | None = None,
    ranks_per_host: int = 8,
    quantize: Quantize = None,
    state_bits: int = 32,
    gradient_bits: int = 32,
) -> _core.Memory:
    """What a rank would hold for `count` parameters under Adam. Stage 0 is unsharded training.

    `trainable` is the share of them that is trained, and `quantize` packs the rest. The rank has a GPU,
    unless this process has joined a world on the CPU.
    """
    return _core.estimate(
        whole_number("count", count),
        whole_number("ranks", ranks),
        whole_number("stage", stage),
        precision_name(precision),
        byte_count("bucket_bytes", bucket_bytes),
        float(trainable),
        name_or_none(offload),
        byte_count("cache_bytes", cache_bytes),
        whole_number("ranks_per_host", ranks_per_host),
        _world.joined_device() == torch.device("cpu"),
        name_or_none(quantize),
        whole_number("state_bits", state_bits),
        whole_number("gradient_bits", gradient_bits),
    )
