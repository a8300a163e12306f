"""Opens a source of weights, in the forms that the hub's libraries write and the core does not read."""

import functools
import json
import math
import pickle
import re
import warnings
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from .. import _core

Stored = dict[str, _core.LazyTensor]

ADAPTER_CONFIG = "adapter_config.json"
# Of a Diffusers pipeline. It lists the folders of its models.
_PIPELINE_INDEX = "model_index.json"
_STEMS = ("model", "diffusion_pytorch_model", "adapter_model")
_PICKLES = [
    name + ending
    for name in ("pytorch_model.bin", "diffusion_pytorch_model.bin", "adapter_model.bin")
    for ending in ("", ".index.json")
]
_PICKLE_ENDINGS = (".bin", ".pt", ".pth", ".ckpt", ".bin.index.json")
_LARGEST_PICKLE = 64 << 20  # of its description of the tensors, without their values
_MOST_PARTS = 10_000
_HUB_ID = re.compile(r"[\w][\w.-]*(/[\w][\w.-]*){0,2}")


def in_memory(tensor: Tensor) -> _core.LazyTensor:
    return _core.LazyTensor(tensor, lambda: tensor)


def read_json(file: Path) -> dict[str, Any]:
    content = json.loads(_core.read_json(file))
    if not isinstance(content, dict):
        raise _core.Error(f"{file} is damaged: it holds no JSON object.")
    return content


def is_hub_id(source: str | Path) -> bool:
    is_path = not isinstance(source, str) or source.endswith((*_PICKLE_ENDINGS, ".safetensors", ".json"))
    # A missing name in a folder of this machine is a mistake, and no reason to ask the hub.
    return bool(_HUB_ID.fullmatch(str(source))) and not is_path and not Path(Path(source).parts[0]).exists()


def locate(source: str | Path, kind: str) -> Path:
    """The file or folder of a path or a hub id. In a pipeline, it is that of the class `kind`."""
    if is_hub_id(source):
        return _download(str(source), kind)
    path = _core.source_path(source)
    return path / _component(path / _PIPELINE_INDEX, kind) if (path / _PIPELINE_INDEX).is_file() else path


def _component(index: Path, kind: str) -> str:
    parts = {
        name: entry[1]
        for name, entry in read_json(index).items()
        if isinstance(entry, list) and len(entry) == 2 and entry[1] and name.isidentifier()
    }
    fitting = [name for name, theirs in parts.items() if theirs == kind]
    if len(fitting) != 1:
        raise _core.Error(
            f"{index.parent} is a pipeline with {len(fitting)} models of the class {kind}. "
            f"Add the folder that you mean to its path: {', '.join(fitting or parts)}."
        )
    return fitting[0]


def fetch(name: str, file: str) -> Path | None:
    """One file of the hub id `name`, which may end in a folder."""
    try:
        import huggingface_hub as hub
    except ImportError:
        raise _core.Error(f"{name} is missing. If it is a hub id, run: pip install huggingface_hub") from None
    repository, folder = "/".join(name.split("/")[:2]), "/".join(name.split("/")[2:])
    try:
        return Path(hub.hf_hub_download(repository, file, subfolder=folder or None))
    except hub.errors.EntryNotFoundError:  # also what is not in the cache, while the hub is out of reach
        return None
    except (OSError, ValueError, hub.errors.HfHubHTTPError) as error:
        raise _core.Error(f"{name} is missing here, and the hub does not give it: {error}") from None


def _download(name: str, kind: str) -> Path:
    """Takes one form of one model's weights, since a repository often has several. Nothing there is run."""
    usual = [f"{stem}.safetensors{ending}" for stem in _STEMS for ending in ("", ".index.json")]
    if (found := next(filter(None, (fetch(name, file) for file in (*usual, *_PICKLES))), None)) is None:
        if name.count("/") < 2 and (index := fetch(name, _PIPELINE_INDEX)):
            return _download(f"{name}/{_component(index, kind)}", kind)
        raise _core.Error(
            f"{name} is missing here, and the hub is out of reach or has no weights under that id."
        )
    for part in set(_core.read_index(found).values()) if found.suffix == ".json" else ():
        fetch(name, part)
    if found.name.startswith("adapter"):
        fetch(name, ADAPTER_CONFIG)
    return found.parent


def read(path: Path, masters: bool) -> _core.StateDict:
    """Under the names that the files have."""
    if (pickled := _pickle_at(path)) is None:
        return _core.read_state_dict(path, masters)
    parts = {pickled.name} if pickled.suffix != ".json" else set(_core.read_index(pickled).values())
    if len(parts) > _MOST_PARTS:
        raise _core.Error(f"{pickled} is over the limit of {_MOST_PARTS} parts.")
    state = _core.StateDict()
    state.tensors = {
        name: in_memory(tensor) for part in sorted(parts) for name, tensor in _unpickle(pickled.parent / part)
    }
    return state


def adapter_at(path: Path) -> Path | None:
    """The file of a PEFT adapter, which may lie beside its base model's."""
    files = (
        [path / f"adapter_model.{ending}" for ending in ("safetensors", "bin")] if path.is_dir() else [path]
    )
    file = next((each for each in files if each.name.startswith("adapter_model") and each.is_file()), None)
    return file if file and file.with_name(ADAPTER_CONFIG).is_file() else None


def _pickle_at(path: Path) -> Path | None:
    """The core's formats come first, whatever a file is called."""
    if path.is_dir():
        if _core.is_checkpoint(path) or any(any(path.glob(f"{stem}*.safetensors*")) for stem in _STEMS):
            return None
        return next((path / name for name in _PICKLES if (path / name).is_file()), None)
    if not path.name.endswith(_PICKLE_ENDINGS) or not path.is_file() or _core.is_checkpoint(path):
        return None
    with path.open("rb") as file:
        start = file.read(9)
    is_pickle = start.startswith((b"PK\3\4", b"\x80")) and start[8:] != b"{"
    return path if is_pickle or path.suffix == ".json" else None


def _unpickle(file: Path) -> list[tuple[str, Tensor]]:
    try:
        with zipfile.ZipFile(file) as archive:
            size = sum(each.file_size for each in archive.infolist() if each.filename.endswith(".pkl"))
        if size > _LARGEST_PICKLE:
            raise ValueError(f"its pickle is over the limit of {_LARGEST_PICKLE >> 20} MiB")
        content = torch.load(file, "cpu", weights_only=True, mmap=True)
    except zipfile.BadZipFile:
        raise _core.Error(
            f"{file} is cut short, or in the format of torch before 1.6, which cannot be read safely. If you "
            "trust it, load it with torch.load and save it again."
        ) from None
    except pickle.UnpicklingError:
        raise _core.Error(
            f"{file} holds more than tensors, and reading that could run code. If you trust it, load it with "
            "torch.load and save its state dict alone."
        ) from None
    except Exception as error:
        raise _core.Error(f"{file} cannot be read: {error}") from None
    content = content.get("state_dict", content) if isinstance(content, Mapping) else None
    if not isinstance(content, Mapping) or not any(isinstance(each, Tensor) for each in content.values()):
        raise _core.Error(f"{file} is no state dict. Save model.state_dict() alone.")
    return [(str(name), each.detach()) for name, each in content.items() if isinstance(each, Tensor)]


def unpacked(stored: Stored, source: Path) -> Stored:
    """Replaces each of bitsandbytes' 4-bit weights, and the tensors that describe it, by its values."""
    result = dict(stored)
    for key in stored:
        name, marker, _ = key.partition(".quant_state.bitsandbytes__")
        if not marker:
            continue
        try:
            if (described := result.pop(key)).on_meta().numel() > 1 << 12:
                raise ValueError("its description is over the limit of 4 KiB")
            form = json.loads(bytes(described.read().tolist()))
            tables = ["absmax", "quant_map"] + ["nested_absmax", "nested_quant_map"] * (
                "nested_offset" in form
            )
            parts = {table: result.pop(f"{name}.{table}") for table in tables}
            if stored[name].on_meta().nbytes != (math.prod(form["shape"]) + 1) // 2:
                raise ValueError("its shape does not fit its bytes")
            like = torch.empty(form["shape"], dtype=getattr(torch, form["dtype"]), device="meta")
        except (LookupError, TypeError, ValueError, AttributeError, RecursionError) as error:
            raise _core.Error(f"{source} is damaged: {name} is no 4-bit weight ({error!r}).") from None
        result[name] = _core.LazyTensor(like, functools.partial(_four_bit_values, stored[name], parts, form))
    if len(result) != len(stored):
        warnings.warn(f"{source} has 4-bit weights, so the model starts from rounded values.", stacklevel=2)
    return result


def _four_bit_values(packed: _core.LazyTensor, parts: Stored, form: Mapping[str, Any]) -> Tensor:
    def decoded(codes: Tensor, prefix: str, scales: Tensor) -> Tensor:
        levels = parts[f"{prefix}quant_map"].read().float()[codes.int()]
        return levels * scales.repeat_interleave(form[f"{prefix}blocksize"])[: len(levels)]

    scales = parts["absmax"].read()
    if "nested_offset" in form:
        scales = decoded(scales, "nested_", parts["nested_absmax"].read()) + form["nested_offset"]
    pairs = packed.read().view(torch.uint8).flatten()
    codes = torch.stack([pairs >> 4, pairs & 15], 1).flatten()[: math.prod(form["shape"])]
    values: Tensor = decoded(codes, "", scales).to(getattr(torch, form["dtype"])).view(form["shape"])
    return values
