"""`sharded(Trainer, stage=2)` in place of Transformers' Trainer. Needs the `transformers` extra."""

import contextlib
import functools
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar, cast

from ._base.torch_internals import uncompiled
from ._base.versions import self_test, uses
from ._checkpoints import load_weights
from ._engine import ShardedEngine
from ._engine.unseen_reads import saving
from ._integrations.frameworks import ENGINE_OPTIONS, importing, take_engine_options
from ._integrations.life_cycle import LifeCycle
from ._integrations.prepared import PreparedModel
from ._models.conventions import is_adapted, is_transformers
from ._world import init

with importing("transformers", "accelerate"):
    from transformers import Trainer, TrainerCallback
    from transformers import trainer as trainer_module
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.trainer_jit_checkpoint import CheckpointManager, JITCheckpointCallback
    from transformers.utils.import_utils import is_sagemaker_dp_enabled, is_sagemaker_mp_enabled

    from .accelerate import Accelerator

__all__ = ["sharded"]

self_test(
    "transformers",
    uses("transformers.trainer", "create_accelerator_and_postprocess", "call_model_init", "evaluation_loop")
    | uses("transformers.trainer", "_move_model_to_device", "_load_from_checkpoint")
    | uses("transformers.trainer", "_save_optimizer_and_scheduler", "_load_optimizer_and_scheduler")
    | uses("transformers.trainer", "is_model_parallel", "is_distributed_loading_by_transformers")
    | uses("transformers.trainer_jit_checkpoint", "_enable_checkpoint", "execute_jit_checkpoint")
    | uses("transformers.trainer", "_load_best_model", "_push_from_checkpoint", "upload_folder"),
)

Kind = TypeVar("Kind", bound=Trainer)
_Base = Trainer if TYPE_CHECKING else object
_BELONG_ELSEWHERE = {"max_grad_norm": "max_grad_norm to TrainingArguments"}


def sharded(trainer_class: type[Kind], gather_optimizer_state: bool = False, **options: Any) -> type[Kind]:
    """A subclass of Trainer, or of a subclass of it, that trains through a ShardedEngine with `options`.

    With `gather_optimizer_state`, a checkpoint has the files that it would have under DDP. The trainer's
    `engine` exists from `on_train_begin` on. See docs/frameworks.md#transformers-and-trl.
    """
    if not (isinstance(trainer_class, type) and issubclass(trainer_class, Trainer)):
        raise TypeError(
            f"sharded() takes Trainer or a subclass, not {type(trainer_class).__name__}. "
            "Write sharded(Trainer)(model, ...)."
        )
    take_engine_options(unknown := dict(options), _BELONG_ELSEWHERE)
    if unknown:
        raise TypeError(f"{min(unknown)} is no option. The engine's are {', '.join(sorted(ENGINE_OPTIONS))}.")
    bases = (trainer_class,) if issubclass(trainer_class, _Sharded) else (_Sharded, trainer_class)
    members = {"_engine_options": options, "_gathers_state": gather_optimizer_state, "__module__": __name__}
    # The name stays, since model cards and logs quote it.
    return cast(type[Kind], type(trainer_class.__name__, bases, members))


class _Sharded(_Base):  # type: ignore[misc, valid-type, unused-ignore]
    """The Trainer leaves DDP to its Accelerator, so this replaces only that, and the optimizer's files."""

    _engine_options: dict[str, Any]
    _gathers_state: bool
    _addresses_are_stale = True
    accelerator: Accelerator
    model: Any
    model_wrapped: Any

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        if is_sagemaker_dp_enabled() or is_sagemaker_mp_enabled():
            raise ValueError(
                "shardline takes DDP's place, and cannot be combined with SageMaker's smdistributed. "
                'Start the job with distribution={"torch_distributed": {"enabled": True}}.'
            )
        super().__init__(*args, **kwargs)
        if self.args.n_gpu > 1 or self.is_model_parallel or self.is_distributed_loading_by_transformers:
            raise ValueError(
                "shardline needs one process for each GPU, with the whole model on it. Start the program "
                "with torchrun or `accelerate launch`, and load the model without device_map or "
                "distributed_config."
            )
        for callback in list(self.callback_handler.callbacks):
            if isinstance(callback, JITCheckpointCallback) and callback.jit_manager is not None:
                self.callback_handler.callbacks.insert(0, _AgreeOnPreemption(callback.jit_manager))

    @property
    def engine(self) -> ShardedEngine | None:
        """It exists from `on_train_begin` on."""
        return self.accelerator.engine

    @property
    def _life_cycle(self) -> LifeCycle:
        return self.accelerator._life_cycle

    def call_model_init(self, *args: Any, **kwargs: Any) -> Any:
        self._life_cycle.restart()  # each run starts with a new model
        return super().call_model_init(*args, **kwargs)

    def _move_model_to_device(self, model: Any, device: Any) -> None:
        if self._life_cycle.places:
            self._life_cycle.receive(model, device)
        else:
            super()._move_model_to_device(model, device)

    def evaluation_loop(self, *args: Any, **kwargs: Any) -> Any:
        if self._life_cycle.places and not self.is_in_train:
            self._life_cycle.fill(self.model, self.accelerator._ddp_options)
        return super().evaluation_loop(*args, **kwargs)

    def training_step(self, *args: Any, **kwargs: Any) -> Any:
        """TRL's activation offloading knows weights by their addresses, which the engine has changed."""
        offloading: Any = vars(self).get("maybe_activation_offload_context")
        if self._addresses_are_stale and hasattr(offloading, "update_model_params"):
            offloading.update_model_params(self.model)
        self._addresses_are_stale = False
        return super().training_step(*args, **kwargs)

    def prediction_step(self, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        """Evaluation calls the bare model, which may be in 16 bits. Metrics need the labels unrounded."""
        if self.engine is not None and isinstance(inputs, Mapping):
            features = {name: value for name, value in inputs.items() if name not in self.label_names}
            inputs = {**inputs, **self.engine.place(features)}
        return super().prediction_step(model, inputs, *args, **kwargs)

    def save_model(self, *args: Any, **kwargs: Any) -> None:
        with saving():
            super().save_model(*args, **kwargs)

    def _push_from_checkpoint(self, *args: Any, **kwargs: Any) -> None:
        module: Any = trainer_module
        client = module.hf_api
        module.hf_api = lambda: _ReplacingShards(client())
        try:
            super()._push_from_checkpoint(*args, **kwargs)
        finally:
            module.hf_api = client

    def _load_from_checkpoint(self, resume_from_checkpoint: str, *args: Any, **kwargs: Any) -> None:
        self._life_cycle.restore(self.model, self.accelerator._ddp_options)
        with self._keeping_adapter_parameters():
            super()._load_from_checkpoint(resume_from_checkpoint, *args, **kwargs)
        self._load_converted(resume_from_checkpoint)

    def _load_best_model(self) -> None:
        with self._keeping_adapter_parameters():
            super()._load_best_model()
        self._load_converted(self.state.best_model_checkpoint)

    @contextlib.contextmanager
    def _keeping_adapter_parameters(self) -> Iterator[None]:
        """PEFT's load replaces 16-bit parameters by fp32 ones, which the optimizer would not hold."""
        model: Any = uncompiled(self.model)
        if hasattr(type(model), "get_base_model"):
            vars(model)["load_adapter"] = functools.partial(model.load_adapter, autocast_adapter_dtype=False)
        try:
            yield
        finally:
            vars(model).pop("load_adapter", None)

    def _load_converted(self, folder: Any) -> None:
        """save_pretrained renames and splits some models' tensors, which the Trainer then skips."""
        model: Any = uncompiled(self.model)
        if (
            is_transformers(model)
            and not is_adapted(model)
            and get_model_conversion_mapping(model, add_legacy=False)
        ):
            load_weights(model, Path(folder), strict=False)

    def create_accelerator_and_postprocess(self) -> None:
        super().create_accelerator_and_postprocess()
        options = take_engine_options(dict(self._engine_options), {}, self.args.ddp_timeout)
        # The Trainer has no way to name another class, and a subclass may have made its own.
        made = type(self.accelerator)
        is_plain = issubclass(Accelerator, made)
        self.accelerator.__class__ = Accelerator if is_plain else type(made.__name__, (Accelerator, made), {})
        self.accelerator._start_sharding(
            options, self._gathers_state or self.args.save_on_each_node, fills=False
        )

    def train(self, *args: Any, **kwargs: Any) -> Any:
        # An earlier evaluate() may have compiled the model, which the Trainer would take for DDP.
        if self.model_wrapped is not self.model and not isinstance(self.model_wrapped, PreparedModel):
            self.model_wrapped = self.model
            vars(self.model).pop("_is_accelerate_prepared", None)
        self._addresses_are_stale = True
        return super().train(*args, **kwargs)

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        if self.accelerator._gathers_state:
            if not self.args.should_save:
                self.optimizer.state_dict()  # the ranks that write need this one's part
            super()._save_optimizer_and_scheduler(output_dir)
            return
        with self.accelerator._sharded_state_left_out():
            super()._save_optimizer_and_scheduler(output_dir)
        self.accelerator._save_shards(output_dir)

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        with self.accelerator._sharded_state_left_out() as skipped:
            super()._load_optimizer_and_scheduler(checkpoint)
        if skipped and checkpoint is not None:
            self.accelerator._load_shards(checkpoint)


class _ReplacingShards:
    """The hub's client. Each save names its shards anew, so an upload must delete those of the last one."""

    def __init__(self, client: Any) -> None:
        self._client = client

    def upload_folder(self, **options: Any) -> Any:
        stale = {"delete_patterns": ["shardline*/shardline-*"]} if options.get("path_in_repo") else {}
        return self._client.upload_folder(**stale | options)


class _AgreeOnPreemption(TrainerCallback):
    """Under `enable_jit_checkpoint`, each rank would save at the step at which its own signal came."""

    def __init__(self, manager: CheckpointManager) -> None:
        self._manager = manager
        self._requested = False
        vars(manager).update(_enable_checkpoint=self._request, execute_jit_checkpoint=self._save)

    def _request(self) -> None:
        self._requested = True

    def on_step_end(self, *args: Any, **kwargs: Any) -> None:
        if init().any(self._requested):
            self._requested, self._manager.is_checkpoint_requested = False, True

    def _save(self) -> None:
        try:
            CheckpointManager.execute_jit_checkpoint(self._manager)
        except FileNotFoundError as error:
            # When the save is whole, every rank removes one marker file, and they now do so at the same time.
            if not str(error.filename).endswith("checkpoint-is-incomplete.txt"):
                raise
