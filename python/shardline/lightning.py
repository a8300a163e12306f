"""`Trainer(strategy=ShardlineStrategy(stage=2))`. Needs the `lightning` extra."""

import contextlib
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

try:
    from lightning.pytorch import LightningModule, Trainer
    from lightning.pytorch.plugins import Precision
    from lightning.pytorch.strategies import DDPStrategy
    from lightning.pytorch.utilities.model_helpers import is_overridden
except ImportError as error:
    raise ImportError("shardline.lightning needs Lightning. Run: pip install lightning") from error

from . import _core, _extra
from ._batch import map_tensors
from ._checkpoints import load_weights, read_extra
from ._engine import ShardedEngine, _Guarded
from ._world import init

__all__ = ["ShardlineStrategy"]

_PRECISIONS = {
    "32-true": ("fp32", None),
    "bf16-mixed": ("bf16", torch.bfloat16),
    "bf16-true": ("bf16", torch.bfloat16),
    "16-mixed": ("fp16", torch.float16),
    "16-true": ("fp16", torch.float16),
}
_FOLDER_KEY = "shardline_folder"


class _EnginePrecision(Precision):
    """Hands backward, clipping and loss scaling to the engine."""

    def __init__(self, strategy: "ShardlineStrategy", chosen: Precision) -> None:
        if chosen.precision not in _PRECISIONS:
            raise ValueError(
                f"precision={chosen.precision!r} is not supported. Use one of {', '.join(_PRECISIONS)}."
            )
        self.precision = chosen.precision
        self.engine_precision, self._dtype = _PRECISIONS[chosen.precision]
        self._strategy = strategy

    def forward_context(self) -> Any:
        if self._dtype is None:
            return contextlib.nullcontext()
        return torch.autocast(self._strategy.root_device.type, self._dtype)

    def convert_input(self, data: Any) -> Any:
        if self._dtype is None or self._strategy.engine is None:
            return data
        return map_tensors(
            data, lambda tensor, _: tensor.to(self._dtype) if tensor.is_floating_point() else tensor
        )

    def backward(  # type: ignore[override]
        self, tensor: Tensor, model: LightningModule, optimizer: Any, *args: Any, **kwargs: Any
    ) -> None:
        if args or kwargs or is_overridden("backward", model):
            model.backward(tensor, *args, **kwargs)
        else:
            self._strategy._fitting_engine.backward(tensor, last=not self._strategy._accumulating)

    def clip_grad_by_norm(self, optimizer: Optimizer, clip_val: float) -> None:
        self._strategy._fitting_engine.max_grad_norm = clip_val

    def clip_grad_by_value(self, optimizer: Optimizer, clip_val: float) -> None:
        raise ValueError('shardline clips by global norm alone. Use gradient_clip_algorithm="norm".')


class ShardlineStrategy(DDPStrategy):
    """Fits through a ShardedEngine, which gets `options`.

    Precision and clipping are the Trainer's. A checkpoint is a folder.
    """

    strategy_name = "shardline"

    def __init__(self, stage: int = 2, **options: Any) -> None:
        super().__init__()
        for ours, theirs in (("precision", "precision"), ("max_grad_norm", "gradient_clip_val")):
            if ours in options:
                raise ValueError(f"Pass {theirs} to the Trainer instead of {ours} to the strategy.")
        self._options = {"stage": stage, **options}
        self._accumulating = False
        self.engine: ShardedEngine | None = None

    @property
    def _fitting_engine(self) -> ShardedEngine:
        assert self.engine is not None, "Lightning optimizes only while it fits"
        return self.engine

    @property
    def precision_plugin(self) -> Precision:
        return self._precision_plugin or Precision()

    @precision_plugin.setter
    def precision_plugin(self, chosen: Precision | None) -> None:
        self._precision_plugin = chosen and _EnginePrecision(self, chosen)

    def setup_distributed(self) -> None:
        super().setup_distributed()
        init(devices=self.root_device)

    def configure_ddp(self) -> None:
        """The engine takes DDP's place, once the optimizer exists."""

    def setup_optimizers(self, trainer: Trainer) -> None:
        for callback in trainer.checkpoint_callbacks:
            if folder := getattr(callback, "dirpath", None):
                _core.target_path(folder)  # refuses a URL now, and not at the first save
        super().setup_optimizers(trainer)
        if len(self.optimizers) != 1:
            raise ValueError(
                f"ShardlineStrategy needs one optimizer, but the model configures {len(self.optimizers)}."
            )
        plugin = self.precision_plugin
        options = {
            **self._options,
            "precision": plugin.engine_precision if isinstance(plugin, _EnginePrecision) else "fp32",
        }
        self.engine = None  # an earlier fit's state goes before the new one is allocated
        self.engine = ShardedEngine(trainer.lightning_module, self.optimizers[0], **options)

    def training_step(self, *args: Any, **kwargs: Any) -> Any:
        with _Guarded(self._fitting_engine._core):
            return super().training_step(*args, **kwargs)

    def optimizer_step(self, *args: Any, **kwargs: Any) -> Any:
        try:
            return super().optimizer_step(*args, **kwargs)
        finally:
            self._fitting_engine.max_grad_norm = None  # Lightning asks for clipping anew in each step

    @contextlib.contextmanager
    def block_backward_sync(self) -> Iterator[None]:
        self._accumulating = True
        try:
            with self._fitting_engine.no_sync():
                yield
        finally:
            self._accumulating = False

    def optimizer_state(self, optimizer: Optimizer) -> dict[str, Tensor]:
        return {}

    def save_checkpoint(
        self, checkpoint: dict[str, Any], filepath: str | Path, storage_options: Any = None
    ) -> None:
        if self.engine is None:
            return super().save_checkpoint(checkpoint, filepath, storage_options)
        extra = {**checkpoint, "state_dict": {}}
        extra.pop(_FOLDER_KEY, None)
        for key in ("hyper_parameters", "datamodule_hyper_parameters"):
            if key in extra:
                extra[key] = _storable(key, extra[key])
        self.engine.save(filepath, extra)

    def load_checkpoint(self, checkpoint_path: str | Path, *args: Any, **kwargs: Any) -> dict[str, Any]:
        if not Path(checkpoint_path).is_dir():
            return super().load_checkpoint(checkpoint_path, *args, **kwargs)
        extra = read_extra(checkpoint_path)
        if not isinstance(extra, dict) or "state_dict" not in extra:
            raise _core.CheckpointError(
                f"CheckpointError: {checkpoint_path} was not saved by a Trainer. "
                "Use shardline.load_weights for it."
            )
        return {**extra, _FOLDER_KEY: checkpoint_path}

    def load_model_state_dict(self, checkpoint: Mapping[str, Any], strict: bool = True) -> None:
        if _FOLDER_KEY not in checkpoint or self.lightning_module is None:
            super().load_model_state_dict(checkpoint, strict)
        else:
            load_weights(self.lightning_module, checkpoint[_FOLDER_KEY])

    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        if _FOLDER_KEY in checkpoint:
            self._fitting_engine.load(checkpoint[_FOLDER_KEY])
        else:
            super().load_optimizer_state_dict(checkpoint)

    def teardown(self) -> None:
        if self.engine is None:
            return super().teardown()
        # The model stays on its device, so that a checkpoint can still be saved after the fit.
        self.engine.wait_for_parameters()
        for part in (self.cluster_environment, self.accelerator, self.checkpoint_io):
            if part is not None:
                part.teardown()


def _storable(name: str, values: Any) -> dict[str, Any]:
    kept = {}
    for key, value in (values if isinstance(values, Mapping) else vars(values)).items():
        try:
            _extra.dumps(value, f"{name}[{key!r}]")
            kept[key] = value
        except TypeError as problem:
            warnings.warn(f"{problem} It is left out.", stacklevel=2)
    return kept
