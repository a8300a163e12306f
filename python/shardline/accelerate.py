"""`Accelerator(stage=2)` in place of Accelerate's. Needs the `accelerate` extra."""

import contextlib
import gc
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from torch import nn
from torch.optim import Optimizer

from ._base.versions import self_test, uses
from ._engine import ShardedEngine
from ._engine.options import precision_name
from ._integrations.frameworks import TIMEOUT, importing, meet, take_engine_options, watched
from ._integrations.life_cycle import LifeCycle, is_candidate, is_placed, is_trainable
from ._integrations.prepared import Prepared, PreparedModel, engine_of, release
from ._world import init

with importing("accelerate"):
    import accelerate
    from accelerate.optimizer import AcceleratedOptimizer
    from accelerate.utils import DDPCommunicationHookType, DistributedType

__all__ = ["Accelerator"]

self_test(
    "accelerate",
    uses("accelerate.accelerator", "prepare_model", "prepare_optimizer", "trigger_sync_in_backward")
    | uses("accelerate.accelerator", "_models", "_optimizers", "_is_accelerate_prepared"),
)

_DATA_PARALLEL = (DistributedType.NO, DistributedType.MULTI_CPU, DistributedType.MULTI_GPU)
# What the framework's own file of the optimizer holds. Any other optimizer refuses it, with a KeyError.
_POINTER = {"shardline": "The optimizer's state is in the folder shardline, beside this file."}


class Accelerator(accelerate.Accelerator):  # type: ignore[misc, unused-ignore]
    """Accelerate's Accelerator, with a ShardedEngine in DDP's place. It takes the engine's options too.

    With `gather_optimizer_state`, `save_state` writes the files that it would under DDP.
    """

    def __init__(self, *args: Any, gather_optimizer_state: bool = False, **kwargs: Any) -> None:
        handlers = kwargs.get("kwargs_handlers") or ()
        timeout = next(filter(None, (getattr(handler, "timeout", None) for handler in handlers)), TIMEOUT)
        options = take_engine_options(kwargs, {}, timeout)
        super().__init__(*args, **kwargs)
        self._start_sharding(options, gather_optimizer_state)

    def _start_sharding(
        self, options: dict[str, Any], gather_optimizer_state: bool, fills: bool = True
    ) -> None:
        """Without `fills`, the caller knows which of the models that are not trained is the first."""
        if self.distributed_type not in _DATA_PARALLEL or self.parallelism_config:
            other = "parallelism_config" if self.parallelism_config else self.distributed_type.value
            raise ValueError(
                f"shardline takes DDP's place, and cannot be combined with {other}. Remove that from the "
                "arguments, and from the configuration of `accelerate launch`."
            )
        if precision_name(options.get("precision")) == "fp16":
            raise ValueError(
                'The framework scales the loss itself. In place of precision="fp16", pass '
                'mixed_precision="fp16" to the Accelerator, or fp16=True to TrainingArguments.'
            )
        if self.ddp_handler and self.ddp_handler.comm_hook != DDPCommunicationHookType.NO:
            raise ValueError("shardline reduces the gradients itself. Remove DDP's communication hook.")
        world = init(devices=self.device)
        if world.size != self.num_processes:
            raise ValueError(
                f"The launcher started {world.size} ranks, but Accelerate sees {self.num_processes} on "
                f"rank {world.rank}, and would give each all the data. Use torchrun or `accelerate "
                "launch`, and without GPUs pass cpu=True, or use_cpu=True to TrainingArguments."
            )
        self._timeout: float = options["timeout"]
        self._gathers_state = gather_optimizer_state
        self._fills = fills
        self._life_cycle = LifeCycle(options)
        self._prepared = Prepared(self._life_cycle)
        self._arriving: list[PreparedModel | Optimizer] | None = None
        self._wrappers: list[PreparedModel] = []

    @property
    def engine(self) -> ShardedEngine | None:
        """The engine of the model and optimizer that were prepared last."""
        return self._prepared.engine

    @property
    def _ddp_options(self) -> dict[str, Any]:
        return self.ddp_handler.to_kwargs() if self.ddp_handler else {}

    @contextlib.contextmanager
    def _preparing(self) -> Iterator[list[PreparedModel | Optimizer]]:
        """The engines are made when the outermost call ends, and knows all of its arguments."""
        if self._arriving is not None:
            yield self._arriving
            return
        arriving = self._arriving = []
        try:
            yield arriving
        finally:
            self._arriving = None
        self._prepared.add(
            [each for each in arriving if isinstance(each, PreparedModel)],
            [each for each in arriving if isinstance(each, Optimizer)],
        )

    def prepare(self, *args: Any, **kwargs: Any) -> Any:
        with self._preparing():
            return super().prepare(*args, **kwargs)

    def prepare_model(
        self, model: nn.Module, device_placement: bool | None = None, evaluation_mode: bool = False
    ) -> Any:
        if isinstance(model, PreparedModel):
            if model.module not in self._models:
                self._models.append(model.module)
            return self._take(model)
        trains, life_cycle = not evaluation_mode and is_trainable(model), self._life_cycle
        if not trains and self._fills and life_cycle.lacks_values(model) and is_candidate(model):
            life_cycle.fill(model, self._ddp_options)
        elif not trains and life_cycle.shrinks and not is_placed(model) and device_placement is not False:
            life_cycle.fill(model, self._ddp_options, companion=True)
        if life_cycle.places and (trains or is_placed(model)):
            device_placement = False
        # In this mode Accelerate does all but add DDP: placement, autocast and compilation.
        ready = super().prepare_model(model, device_placement, evaluation_mode=True)
        if not trains:
            self._prepared.accompany(model)
            return ready
        wrapper = self._take(PreparedModel(model, self._ddp_options, ready))
        if self.distributed_type == DistributedType.NO:
            return ready
        del ready._is_accelerate_prepared  # a later Accelerator would not wrap the model
        return wrapper

    def _take(self, model: PreparedModel) -> PreparedModel:
        self._wrappers.append(model)
        with self._preparing() as arriving:
            arriving.append(model)
        return model

    def prepare_optimizer(self, optimizer: Optimizer, device_placement: Any = None) -> Any:
        ready = super().prepare_optimizer(optimizer, device_placement)
        with self._preparing() as arriving:
            arriving.append(_innermost(ready))
        return ready

    def free_memory(self, *objects: Any) -> Any:
        self._wrappers = []
        for each in objects:
            if isinstance(each, Optimizer):
                release(_innermost(each))
        released = super().free_memory(*objects)
        gc.collect()  # Accelerate has collected before it let go of the optimizers
        return released

    @staticmethod
    def trigger_sync_in_backward(model: nn.Module) -> Any:
        return model.syncing(True) if isinstance(model, PreparedModel) else contextlib.nullcontext()

    def join_uneven_inputs(self, *args: Any, **kwargs: Any) -> Any:
        raise ValueError("shardline cannot join uneven inputs. Keep even_batches=True, the default.")

    def _meet(self, place: str) -> None:
        meet(init(), self._timeout, place)

    wait_for_everyone = watched(accelerate.Accelerator.wait_for_everyone)
    gather = watched(accelerate.Accelerator.gather)
    reduce = watched(accelerate.Accelerator.reduce)
    pad_across_processes = watched(accelerate.Accelerator.pad_across_processes)

    def save_state(self, output_dir: str | None = None, *args: Any, **kwargs: Any) -> Any:
        if self._gathers_state or self.project_configuration.save_on_each_node:
            return super().save_state(output_dir, *args, **kwargs)
        with self._sharded_state_left_out():
            folder = super().save_state(output_dir, *args, **kwargs)
        self._save_shards(folder)
        return folder

    def load_state(self, input_dir: str | None = None, *args: Any, **kwargs: Any) -> None:
        folders: list[str] = []  # Accelerate may choose it
        hook = self.register_load_state_pre_hook(lambda models, folder: folders.append(folder))
        with hook, self._sharded_state_left_out() as skipped:
            super().load_state(input_dir, *args, **kwargs)
        if skipped:
            self._load_shards(folders[0])

    @contextlib.contextmanager
    def _sharded_state_left_out(self) -> Iterator[list[Optimizer]]:
        """The framework saves a pointer for each sharded optimizer. Yields those that it loads one for."""
        skipped: list[Optimizer] = []

        def loader(optimizer: Optimizer) -> Any:
            load = optimizer.load_state_dict
            return lambda state: skipped.append(optimizer) if state.keys() == _POINTER.keys() else load(state)

        sharded = [each for each in self._optimizers if engine_of(_innermost(each))]
        for each in sharded:
            vars(each).update(state_dict=_POINTER.copy, load_state_dict=loader(each))
        try:
            yield skipped
        finally:
            for each in sharded:
                del each.state_dict, each.load_state_dict

    def _shard_folders(self, folder: str | Path) -> dict[ShardedEngine, Path]:
        engines = dict.fromkeys(filter(None, (engine_of(_innermost(each)) for each in self._optimizers)))
        return {
            engine: Path(folder, f"shardline_{index}" if index else "shardline")
            for index, engine in enumerate(engines)
        }

    def _save_shards(self, folder: str | Path) -> None:
        """The frozen weights are in the framework's own files, or in the base model of an adapter."""
        for engine, shards in self._shard_folders(folder).items():
            engine.save(shards, frozen=False)

    def _load_shards(self, folder: str | Path) -> None:
        for engine, shards in self._shard_folders(folder).items():
            engine.load(shards)


def _innermost(optimizer: Optimizer) -> Optimizer:
    while isinstance(optimizer, AcceleratedOptimizer):
        optimizer = optimizer.optimizer
    return optimizer
