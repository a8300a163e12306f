"""A Lightning checkpoint on disk: the ordinary file `x.ckpt`, and the folder `x.ckpt.shards` beside it.

The file has all that Lightning puts there but the optimizers' state. The folder is the engine's checkpoint.
A save writes the file into the folder under a fresh token, then the engine's checkpoint with that token,
and then moves the file into place. So a kill at any moment leaves a file and a state that belong together.
"""

import copy
import itertools
import os
import re
import secrets
import shutil
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from fsspec.core import split_protocol, url_to_fs  # type: ignore[import-untyped]
from torch import Tensor, nn
from torch.optim import Optimizer

from ... import _core
from ..._checkpoints import read_extra
from ..._engine import ShardedEngine
from ..._world import World

Checkpoint = dict[str, Any]

#: In a loaded checkpoint that is a folder alone, as early builds of 0.1 wrote it: that folder.
WHOLE_FOLDER = "shardline_folder"
# In a loaded checkpoint: the folder beside the file.
_SHARDS = "shardline_shards"
# In the file. It replaces "optimizer_states", so that no other strategy resumes with empty optimizers.
_RECORD = "shardline"
# The only key of an optimizer's "state" while that is in the folder.
_LEFT_OUT = "sharded"

# engine/checkpoint/state_dict_reader.cpp reads these.
_SUFFIX = ".shards"
_WEIGHTS = "model.safetensors"
_TAIL = "ckpt-tail"
_TAIL_BYTES = 1024


def local_path(path: str) -> Path | None:
    """None for a URL."""
    protocol, rest = split_protocol(path)
    return Path(rest).expanduser().absolute() if protocol in (None, "file", "local") else None


def _shards_of(file: Path) -> Path:
    return file.with_name(file.name + _SUFFIX)


def remove_shards(file: Path) -> None:
    if (shards := _shards_of(file)).is_dir():
        shutil.rmtree(shards)


def newest_number(folder: str, stem: str) -> int | None:
    """Of the files that SLURM's requeue has saved. Lightning would count a folder whose file is gone."""
    system, path = url_to_fs(folder)
    found = [re.search(rf"{stem}(\d+)\.ckpt$", name) for name in system.ls(path, detail=False)]
    return max((int(each[1]) for each in found if each), default=None)


def without_state(optimizer: Optimizer) -> dict[str, Any]:
    """Like its state dict, so that hooks can read and edit the groups."""
    numbers = itertools.count()
    groups = [
        group | {"params": [next(numbers) for _ in group["params"]]} for group in optimizer.param_groups
    ]
    return {"state": {_LEFT_OUT: True}, "param_groups": groups}


def is_left_out(saved: Mapping[str, Any]) -> bool:
    return _LEFT_OUT in saved.get("state", ())


def _tensors(module: nn.Module) -> dict[str, Tensor]:
    return dict(module.named_parameters(remove_duplicate=False)) | dict(
        module.named_buffers(remove_duplicate=False)
    )


def save(
    world: World,
    engine: ShardedEngine | None,
    checkpoint: Checkpoint,
    target: Path,
    write: Callable[[Checkpoint, Path], None],
) -> None:
    """Collective. Rank 0's `checkpoint` is kept."""
    shards, token = _shards_of(target), secrets.token_hex(8)
    pending = shards / f"{token}.pending"
    content = dict(checkpoint)
    if not world.any(world.rank == 0 and any(map(is_left_out, content.get("optimizer_states", ())))):
        engine = None
    elif world.rank == 0:
        content[_RECORD] = {"token": token, "optimizer_states": content.pop("optimizer_states")}

    world.run_once(lambda: write(content, pending))
    if engine is not None:
        engine.save(shards, {"token": token})
    world.run_once(lambda: _commit(pending, target, checkpoint.get("state_dict", {}), engine))


def _commit(pending: Path, target: Path, state_dict: Mapping[str, Any], engine: ShardedEngine | None) -> None:
    shards = pending.parent
    if (target / "manifest.json").is_file() and not target.is_symlink():  # a folder alone
        shutil.rmtree(target)
    os.replace(pending, target)
    for leftover in [shards / _TAIL, shards / _WEIGHTS, *shards.glob("*.pending")]:
        leftover.unlink(missing_ok=True)
    if engine is None:
        remove_shards(target)
        shards.mkdir()
    _serve_other_readers(target, state_dict, engine)


def _serve_other_readers(file: Path, state_dict: Mapping[str, Any], engine: ShardedEngine | None) -> None:
    """`load_weights` and the command read no pickles. They read the folder, if it has the file's last bytes.

    A hook may have put other weights than the engine's into the file, such as their average.
    """
    weights = {name: value for name, value in state_dict.items() if isinstance(value, Tensor)}
    own = {} if engine is None else _tensors(engine.module)
    if not all(
        name in own and own[name].device == value.device and own[name].is_set_to(value)
        for name, value in weights.items()
        if not name.endswith("_extra_state")
    ):
        _core.write_weights(weights, _shards_of(file) / _WEIGHTS)
    with file.open("rb") as stream:
        stream.seek(max(0, file.stat().st_size - _TAIL_BYTES))
        (_shards_of(file) / _TAIL).write_bytes(stream.read())


def load(path: str | Path, read: Callable[[str | Path], Checkpoint]) -> Checkpoint:
    local = local_path(str(path))
    if local is not None and local.is_dir():
        extra = read_extra(local)
        if not isinstance(extra, dict) or "state_dict" not in extra:
            raise _core.CheckpointError(
                f"CheckpointError: {path} was not saved by a Trainer, or is the folder beside a .ckpt file. "
                "Pass that file, or use shardline.load_weights."
            )
        return {**extra, WHOLE_FOLDER: local}
    checkpoint = read(path)
    if _RECORD not in checkpoint:
        return checkpoint
    shards = Path(f"{path}{_SUFFIX}") if local is None else _shards_of(local.resolve())
    for pending in shards.glob("*.pending"):  # a save was cut short, perhaps after it had replaced the state
        if pending.stem == _token_in(shards):
            checkpoint = read(pending)
    record = checkpoint.pop(_RECORD)
    return {**checkpoint, "optimizer_states": record["optimizer_states"], _SHARDS: (shards, record["token"])}


def _token_in(shards: Path) -> str | None:
    extra = read_extra(shards) if (shards / "manifest.json").is_file() else None
    return extra.get("token") if isinstance(extra, dict) else None


def restore_optimizers(engine: ShardedEngine, checkpoint: Mapping[str, Any]) -> None:
    """Collective. What the hooks have made of the weights, and of "optimizer_states", has the last word."""
    if WHOLE_FOLDER in checkpoint:
        engine.load(checkpoint[WHOLE_FOLDER])
        return
    states = checkpoint["optimizer_states"]
    # The folder has the state of all the optimizers, also of those that a hook has taken off the list.
    unlisted = engine.optimizers[len(states) :] if states else []
    untouched = {optimizer: optimizer.state_dict() for optimizer in unlisted}
    if any(map(is_left_out, states)):
        _load_beneath_weights(engine, *checkpoint[_SHARDS])
    for optimizer, saved in [*zip(engine.optimizers, states, strict=False), *untouched.items()]:
        if not is_left_out(saved):
            optimizer.load_state_dict(saved)
            continue
        for group, settings in zip(optimizer.param_groups, saved["param_groups"], strict=True):
            group.update(copy.deepcopy(settings), params=group["params"])


def _load_beneath_weights(engine: ShardedEngine, shards: Path, token: str) -> None:
    if _token_in(shards) != token:
        raise _core.CheckpointError(
            f"CheckpointError on rank {engine.world.rank}: {shards} "
            f"{'belongs to another save' if shards.exists() else 'is missing'}. It should hold the "
            "optimizer's state. Copy or rename a .ckpt file together with its .shards folder, or save with "
            "ShardlineStrategy(gather_optimizer_state=True) to get one file."
        )
    engine.wait_for_parameters()
    tensors = dict.fromkeys(
        tensor
        for name, tensor in _tensors(engine.module).items()
        if not _core.is_under(name, engine._rank_local)  # the file has only rank 0's
    )
    restored = {tensor: tensor.detach().to("cpu", copy=True) for tensor in tensors}
    engine.load(shards)
    with torch.no_grad():
        for tensor, values in restored.items():
            if not torch.equal(tensor.cpu(), values):
                tensor.copy_(values)
