"""The strategy, for `lightning.pytorch` and `pytorch_lightning` alike. Each adds its own DDPStrategy."""

import contextlib
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from ..._base.versions import self_test, uses
from ..._checkpoints import load_weights
from ..._engine import ShardedEngine, _Guarded, _report
from ..life_cycle import make_whole
from . import files
from .ranks import Ranks
from .signals import DeferredSignals

if TYPE_CHECKING:
    from lightning.pytorch import Trainer
    from lightning.pytorch.strategies import DDPStrategy as _Base
else:
    _Base = object

_BELONG_ELSEWHERE = {
    "precision": "precision to the Trainer",
    "max_grad_norm": "gradient_clip_val to the Trainer",
}


def require_internals(package: str, namespace: str) -> None:
    signals = ("_slurm_sigusr_handler_fn", "_sigterm_notifier_fn", "received_sigterm")
    self_test(
        package,
        uses(f"{namespace}.trainer.connectors.signal_connector", *signals)
        | uses(f"{namespace}.trainer.trainer", "_signal_connector", "_checkpoint_connector")
        | uses(f"{namespace}.trainer.connectors.checkpoint_connector", "__max_ckpt_version_in_folder")
        | uses(f"{namespace}.trainer.call", "tensor_init_context")
        | uses(f"{namespace}.trainer.connectors.accelerator_connector", "_configure_launcher")
        | uses(f"{namespace}.loops.training_epoch_loop", "advance", "_broadcast_sigterm_tensor")
        | uses(
            f"{namespace}.strategies.ddp", "_ddp_kwargs", "_layer_sync", "configure_ddp", "model_to_device"
        )
        | uses(f"{namespace}.strategies.launchers.multiprocessing", "update_main_process_results"),
    )


class Sharding(Ranks, _Base):
    strategy_name = "shardline"
    _evaluates_shards = False

    def __init__(self, stage: int = 2, *, gather_optimizer_state: bool = False, **options: Any) -> None:
        self._take_options(options := {"stage": stage, **options}, _BELONG_ELSEWHERE)
        if options.get("ddp_comm_hook") or options.get("ddp_comm_state"):
            raise ValueError("shardline reduces the gradients itself. Remove DDP's communication hook.")
        super().__init__(**options)
        self._gathers_state = gather_optimizer_state
        self._signals = contextlib.ExitStack()
        #: That of the latest fit, from `on_fit_start` on.
        self.engine: ShardedEngine | None = None

    # Setting up.

    def setup_distributed(self) -> None:
        self.set_world_ranks()
        self._join(super().setup_distributed)

    def _configure_launcher(self) -> None:
        super()._configure_launcher()
        vars(self.launcher)["launch"] = self._launch
        if hasattr(self.launcher, "update_main_process_results"):
            vars(self.launcher)["update_main_process_results"] = self._after_spawned_ranks

    def _launch(self, *args: Any, trainer: "Trainer | None" = None, **kwargs: Any) -> Any:
        """The only call that gets the Trainer before that chooses a checkpoint to resume."""
        if trainer is not None:
            finder = "_CheckpointConnector__max_ckpt_version_in_folder"
            setattr(trainer._checkpoint_connector, finder, files.newest_number)
        launcher: Any = self.launcher
        return type(launcher).launch(launcher, *args, trainer=trainer, **kwargs)

    def _after_spawned_ranks(self, trainer: "Trainer", extra: dict[str, Any]) -> None:
        launcher: Any = self.launcher
        type(launcher).update_main_process_results(launcher, trainer, extra)
        if trainer.state.fn == "fit":  # Lightning has copied the trained weights into this process's module
            self._life_cycle.mark(trainer.lightning_module)

    @contextlib.contextmanager
    def tensor_init_context(self, empty_init: bool | None = None) -> Iterator[None]:
        """`configure_model` runs in here, and would build the whole model on the device."""
        device = torch.device("cpu") if self._life_cycle.places else self.root_device
        with super().tensor_init_context(empty_init), device:
            yield

    def setup(self, trainer: "Trainer") -> None:
        self._signals.close()
        module, fits = trainer.lightning_module, trainer.state.fn == "fit"
        self._evaluates_shards = not fits and (self._life_cycle.shrinks or self._life_cycle.keeps_local)
        if self._life_cycle.places and not fits:
            self._life_cycle.fill(self.precision_plugin.convert_module(module), self._ddp_kwargs)
        if self._evaluates_shards:
            # DDPStrategy would write rank 0's values over the weights, which gives each rank a whole copy.
            trainer.accelerator.setup(trainer)
            self.setup_precision_plugin()
        else:
            super().setup(trainer)
        if fits:
            self._signals.enter_context(DeferredSignals(trainer, self._options["timeout"]).installed())

    def model_to_device(self) -> None:
        if not self._life_cycle.places:
            super().model_to_device()

    def configure_ddp(self) -> None:
        """The engine takes DDP's place, once the optimizers exist."""

    def setup_optimizers(self, trainer: "Trainer") -> None:
        super().setup_optimizers(trainer)
        self.engine = None  # an earlier fit's state goes before the new one is allocated
        module = trainer.lightning_module
        if not any(group["params"] for optimizer in self.optimizers for group in optimizer.param_groups):
            warnings.warn("There is no optimizer to shard, so this fit runs under DDP.", stacklevel=2)
            self._life_cycle.fill(module, self._ddp_kwargs)
            make_whole(module)
            return super().configure_ddp()
        # Lightning has converted the module, and 16-bit weights get masters. Under "16-mixed" it also scales
        # the loss, and under "16-true" nobody would.
        precision = "fp16" if self.precision_plugin.precision == "16-true" else "fp32"
        self.engine = self._life_cycle.train([module], self.optimizers, self._ddp_kwargs, precision=precision)

    # Training.

    def training_step(self, *args: Any, **kwargs: Any) -> Any:
        with contextlib.nullcontext() if self.engine is None else _Guarded(self.engine._core):
            return super().training_step(*args, **kwargs)

    def backward(
        self, closure_loss: Tensor, optimizer: Optimizer | None, *args: Any, **kwargs: Any
    ) -> Tensor:
        engine, plugin, module = self.engine, self.precision_plugin, self.lightning_module
        if engine is None or module is None or closure_loss.numel() != 1:
            return super().backward(closure_loss, optimizer, *args, **kwargs)
        loss = plugin.pre_backward(closure_loss, module)

        def differentiate(scale: Tensor | None) -> None:
            plugin.backward(loss if scale is None else loss * scale, module, optimizer, *args, **kwargs)

        engine._core.backward(loss, engine.require_backward_grad_sync, None, differentiate)
        return plugin.post_backward(loss, module)

    @contextlib.contextmanager
    def block_backward_sync(self) -> Iterator[None]:
        with super().block_backward_sync() if self.engine is None else self.engine.no_sync():
            yield

    def on_exception(self, exception: BaseException) -> None:
        if self.engine is not None and isinstance(exception, Exception):
            _report(self.engine._core, exception)
        super().on_exception(exception)

    def teardown(self) -> None:
        self._signals.close()
        if self.engine is None and not self._evaluates_shards:
            return super().teardown()
        # The module stays on its device, so that a checkpoint can still be saved after the fit.
        if self.engine is not None:
            self.engine._core.drain()
        if self._layer_sync and self.model is not None:
            self.model = self._layer_sync.revert(self.model)
        for part in (self.cluster_environment, self.precision_plugin, self.accelerator, self.checkpoint_io):
            if part is not None:
                part.teardown()

    # Checkpoints.

    def optimizer_state(self, optimizer: Optimizer) -> dict[str, Any]:
        if self.engine is None or self._gathers_state:
            return super().optimizer_state(optimizer)
        return files.without_state(optimizer)

    def save_checkpoint(
        self, checkpoint: dict[str, Any], filepath: str | Path, storage_options: Any = None
    ) -> None:
        # The name may hold a metric that differs between the ranks.
        local = files.local_path(self.broadcast(str(filepath)))
        is_plain_file = local is not None and type(self.checkpoint_io).__name__ == "TorchCheckpointIO"
        if self._world is None or local is None or self._gathers_state or not is_plain_file:
            for optimizer, saved in zip(
                self.optimizers, checkpoint.get("optimizer_states", ()), strict=False
            ):
                if files.is_left_out(saved):
                    saved["state"] = optimizer.state_dict()["state"]
            return super().save_checkpoint(checkpoint, filepath, storage_options)

        def write(content: dict[str, Any], file: Path) -> None:
            self.checkpoint_io.save_checkpoint(content, file, storage_options=storage_options)

        files.save(self._world, self.engine, checkpoint, local, write)

    def remove_checkpoint(self, filepath: str | Path) -> None:
        super().remove_checkpoint(filepath)
        if self.is_global_zero and (local := files.local_path(str(filepath))):
            files.remove_shards(local)

    def load_checkpoint(self, checkpoint_path: str | Path, *args: Any, **kwargs: Any) -> dict[str, Any]:
        read = super().load_checkpoint
        return files.load(checkpoint_path, lambda file: read(file, *args, **kwargs))

    def load_model_state_dict(self, checkpoint: Mapping[str, Any], strict: bool = True) -> None:
        module = self.lightning_module
        assert module is not None, "the Trainer has connected it"
        if self._life_cycle.lacks_values(module):  # converted later, a partitioned module would become whole
            self._life_cycle.restore(self.precision_plugin.convert_module(module), self._ddp_kwargs)
        if files.WHOLE_FOLDER in checkpoint:
            load_weights(module, checkpoint[files.WHOLE_FOLDER], strict)
        else:
            super().load_model_state_dict(checkpoint, strict)

    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        if self.engine is None:
            return super().load_optimizer_state_dict(checkpoint)
        files.restore_optimizers(self.engine, checkpoint)
