"""How torch's wrappers and Transformers name and lay out a model's files."""

import copy
import re
import sys
from collections.abc import Callable
from typing import Any

from torch import nn

from .._base.torch_internals import WRAPPERS, uncompiled
from .adapter import ModelAdapter

# What from_pretrained does for the files of older releases, in any model.
_OBSOLETE = [r"rotary_emb\.inv_freq", r"(^|\.)position_ids$"]
# What PEFT adds to the paths of the model that it adapts.
_PEFT_PARTS = r"^base_model\.model\.|\.base_layer(?=\.)|\.original_module(?=\.)"
#: PEFT's tables of whole copies of a module, one for each adapter, and where it keeps the original.
PEFT_COPIES = {"modules_to_save": "original_module", "ln_tuning_layers": "base_layer"}
_RENAMED = {"LayerNorm.gamma": "LayerNorm.weight", "LayerNorm.beta": "LayerNorm.bias"}


def _pretrained(model: nn.Module) -> Any:
    """The model if it is one of Transformers', and otherwise None."""
    inner = uncompiled(model)
    library = sys.modules.get("transformers.modeling_utils")
    return inner if library and isinstance(inner, library.PreTrainedModel) else None


def pretrained_initializer(module: nn.Module) -> Callable[[nn.Module], object] | None:
    """What a model of Transformers' runs on each of its modules."""
    pretrained = _pretrained(module)
    return pretrained._init_weights if pretrained is not None and uncompiled(module) is module else None


def renamer(model: nn.Module) -> Callable[[str], str | None]:
    """Gives the model's name for a stored one, that name itself if it has none, or None if it is obsolete."""
    names = {
        name for kind in ModelAdapter(model).named_tensors() for name, _, persistent in kind if persistent
    }
    pretrained = _pretrained(model.get_base_model() if hasattr(model, "get_base_model") else model)  # type: ignore[operator, unused-ignore]
    by_base_name = {re.sub(_PEFT_PARTS, "", name): name for name in names} | {name: name for name in names}

    def rename(stored: str) -> str | None:
        name = ".".join(part for part in stored.split(".") if part not in WRAPPERS)
        if pretrained is None:
            return name if name in names else stored
        for old, new in _RENAMED.items():
            name = name.replace(old, new)
        prefix = f"{pretrained.base_model_prefix}."
        for candidate in (name, prefix + name, name.removeprefix(prefix)):
            if candidate in by_base_name:
                return by_base_name[candidate]
        obsolete = [*_OBSOLETE, *(getattr(pretrained, "_keys_to_ignore_on_load_unexpected", None) or ())]
        return None if any(re.search(pattern, name) for pattern in obsolete) else stored

    return rename


def original_of(name: str) -> str:
    """The tensor from which PEFT copied this one, or its own name."""
    return re.sub(rf"\.({'|'.join(PEFT_COPIES)})\.[^.]+", lambda found: f".{PEFT_COPIES[found[1]]}", name)


def config_files(model: nn.Module) -> dict[str, str]:
    """What from_pretrained needs beside the weights."""
    if (pretrained := _pretrained(model)) is None:
        return {}
    config = copy.deepcopy(pretrained.config)
    config.dtype = str(pretrained.dtype).removeprefix("torch.")
    config.architectures = [type(pretrained).__name__]
    files = {"config.json": config.to_json_string()}
    if pretrained.can_generate():
        files["generation_config.json"] = pretrained.generation_config.to_json_string()
    return files
