"""The calls that save and load, and the Python values that travel with the tensors."""

import pathlib
import threading
import warnings
from collections.abc import Mapping
from os import PathLike
from typing import Any, Literal, NamedTuple, overload

from torch import Tensor, nn

from .. import _core
from .._base import values
from .._base.arguments import byte_count
from .._models.adapter import ModelAdapter, overrides
from .._models.conventions import config_files
from .._models.sources import open_for, refusal_for
from .._world import World

Path = str | PathLike[str]


class IncompatibleKeys(NamedTuple):
    """What `load_weights` did not find in the source, and what it did not find in the model.

    Attributes:
        missing_keys: Names that only the model has.
        unexpected_keys: Names that only the source has.
    """

    missing_keys: list[str]
    unexpected_keys: list[str]


class PendingSave:
    """A save that writes in the background. Dropping it does not stop the save."""

    def __init__(self, saving: _core.BackgroundSave) -> None:
        self._saving = saving
        # Python waits for a thread before it ends, also where multiprocessing skips the exit handlers.
        threading.Thread(target=saving.join, name="shardline-save", daemon=False).start()

    def wait(self) -> None:
        """Collective. Returns once the checkpoint is in place, or raises CheckpointError."""
        self._saving.wait()


class CheckpointCalls:
    """These are ShardedEngine's."""

    _core: _core.Engine
    module: nn.Module
    world: World

    @overload
    def save(
        self, folder: Path, extra: object = None, frozen: bool = True, wait: Literal[True] = True
    ) -> None: ...
    @overload
    def save(
        self, folder: Path, extra: object = None, frozen: bool = True, *, wait: Literal[False]
    ) -> PendingSave: ...
    @overload
    def save(
        self, folder: Path, extra: object = None, frozen: bool = True, wait: bool = True
    ) -> PendingSave | None: ...

    def save(
        self, folder: Path, extra: object = None, frozen: bool = True, wait: bool = True
    ) -> PendingSave | None:
        """Collective. Replaces the checkpoint in `folder` atomically. Rank 0's `extra` is kept.

        `frozen=False` leaves frozen weights out. `wait=False` returns once the state has been copied
        to host memory, and writes in the background. See docs/checkpoints.md.
        """
        request = _core.SaveRequest(_user_state(self.module, extra), bool(frozen), bool(wait))
        saving = _core.save(self._core, folder, request)
        return None if saving is None else PendingSave(saving)

    def save_if_preempted(self, folder: Path, extra: object = None, frozen: bool = True) -> bool:
        """Call it after each step, and stop if it returns True.

        If any rank had received SIGTERM or SIGUSR1 before that step, all ranks `save`. From the first
        call on, those signals do not end the process. See docs/clusters.md#preemption.
        """
        if preempted := self.world._core.preempted():
            self.save(folder, extra, frozen)
        return preempted

    def load(self, folder: Path) -> Any:
        """Collective. Resumes from a checkpoint of any number of ranks, and returns its `extra`."""
        modules = ModelAdapter(self.module).with_extra_state()
        user = _core.load(self._core, folder, list(modules))
        _restore_module_states(modules, user.module_states, folder, warn=True)
        return _decode(user.extra, folder)

    def export(self, file: Path, max_shard_size: int | str | None = None) -> None:
        """Collective. Writes the model as one ordinary .safetensors file.

        With `max_shard_size`, such as "5GB", or if `file` is a folder, it writes a folder as
        Transformers does.
        """
        form = _core.ExportForm(
            byte_count("max_shard_size", max_shard_size), lambda: config_files(self.module)
        )
        _core.export_weights(self._core, file, _user_state(self.module), form)


def load_weights(model: nn.Module, source: Path, strict: bool = True) -> IncompatibleKeys:
    """Copies weights into `model` from a checkpoint, a model's files or folder, or a hub id.

    Local, and needs no engine. Nothing changes unless every name and shape fits. With `strict=False`
    the names that match are loaded, and the others returned. See docs/weights.md#sources.
    """
    adapter = ModelAdapter(model)
    modules = adapter.with_extra_state()
    if isinstance(source, (list, tuple)):
        raise TypeError("load_weights takes one source. Call it for each, with strict=False.")
    path = source if isinstance(source, str) else pathlib.Path(source)
    try:
        state = open_for(model, path, False, False)
    except Exception as error:
        raise _core.CheckpointError(f"CheckpointError: {refusal_for(path, error)}") from error
    request = _core.WeightsRequest(bool(strict), lambda: state, list(modules))
    loaded = _core.load_weights(adapter, source, request)
    _restore_module_states(modules, loaded.module_states, source, warn=strict)
    return IncompatibleKeys(loaded.missing_keys, loaded.unexpected_keys)


def read_extra(folder: Path) -> Any:
    """Local. What the checkpoint's `load` would return."""
    return _decode(_core.read_extra(folder), folder)


def _user_state(model: nn.Module, extra: object = None) -> _core.UserState:
    """A failure is kept as a refusal, so that all ranks raise it together."""
    user = _core.UserState()
    states = {}
    try:
        user.extra = _core.Payload(*values.dumps(extra))
        for key, module in ModelAdapter(model).with_extra_state().items():
            if overrides(module, "get_extra_state"):
                state = module.get_extra_state()
                bare = isinstance(state, Tensor)
                states[key] = _core.Payload(
                    *(("", {"": state.detach()}) if bare else values.dumps(state, key))
                )
    except Exception as error:
        refusal = str(error) if isinstance(error, TypeError) else repr(error)
        user.refusal = refusal.encode(errors="backslashreplace").decode() or repr(error)
    user.module_states = states
    return user


def _decode(payload: _core.Payload, source: Path) -> Any:
    try:
        return values.loads(payload.json, payload.tensors) if payload.json else payload.tensors[""]
    except (LookupError, TypeError, ValueError, AttributeError, RuntimeError, EOFError) as error:
        raise _core.CheckpointError(
            f"CheckpointError: {source} holds a value that cannot be decoded: {error!r}"
        ) from error


def _restore_module_states(
    modules: Mapping[str, nn.Module], stored: Mapping[str, _core.Payload], source: Path, warn: bool
) -> None:
    takers = {key: module for key, module in modules.items() if overrides(module, "set_extra_state")}
    states = {key: _decode(stored[key], source) for key in takers if key in stored}
    for key, state in states.items():
        takers[key].set_extra_state(state)
    if warn and (missing := [key for key in takers if key not in stored]):
        more = f" and {len(missing) - 1} more" if missing[1:] else ""
        warnings.warn(f"{source} has no {missing[0]}{more}, so the model keeps its own.", stacklevel=3)
