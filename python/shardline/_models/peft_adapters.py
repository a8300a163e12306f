"""PEFT's adapters: reading their files, and whether they still fit a base model that is replaced."""

import functools
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from .. import _core
from .adapter import walk
from .conventions import is_adapted, outermost, persistent_tensors, skeleton
from .conversion import without_wrappers
from .files import ADAPTER_CONFIG, Stored, in_memory, read_json

# The settings that change an adapter's output and show in no tensor's shape.
_SETTINGS = ("peft_type", "alpha", "lora_alpha", "use_rslora", "alpha_pattern")
# The ways to start a LoRA that take its first values out of the base weights.
_CHANGE_THE_BASE = ("pissa", "olora", "loftq", "corda", "lora_ga")
# The tensors that a layer computes from its base weight when it is made.
_DERIVED = re.compile(r"(.*)\.(lora_magnitude_vector|trainable_tokens_delta)\.")


def converted(model: Any, stored: Stored, folder: Path) -> Stored:
    """What PEFT would load into the model's adapter. An adapter is small, so it is read whole."""
    from peft import set_peft_model_state_dict

    adapters = list(model.peft_config)
    named = (
        adapters if len(adapters) == 1 else [each for each in (folder.name, "default") if each in adapters]
    )
    if not named:
        raise _core.Error(f"{folder} is an adapter. Name it for one of the model's: {', '.join(adapters)}.")
    theirs, ours = read_json(folder / ADAPTER_CONFIG), model.peft_config[named[0]]
    for setting in _SETTINGS:
        if (own := getattr(ours, setting, None)) != theirs.get(setting, own):
            raise _core.Error(
                f"{folder} was trained with {setting}={theirs[setting]}, and this model's adapter has {own}. "
                "Give it the settings of that folder."
            )
    taken: dict[int, tuple[str, Tensor]] = {}

    def take(prefix: str, state: Mapping[str, Tensor], **_: object) -> None:
        # A prompt is offered to the whole model first, and then to the layer that takes it.
        taken.update({id(tensor): (prefix + name, tensor) for name, tensor in state.items()})

    twin = skeleton(model)
    for prefix, module in walk(twin):
        vars(module)["load_state_dict"] = functools.partial(take, prefix)
    set_peft_model_state_dict(twin, {name: tensor.read() for name, tensor in stored.items()}, named[0])
    return without_wrappers({name: in_memory(tensor) for name, tensor in taken.values()})


def misfit(model: nn.Module, stored: Stored) -> str | None:
    """A refusal, if `stored` would replace a base weight on which an adapter's own values depend."""
    configs = [each for _, part in outermost(model, is_adapted) for each in part.peft_config.values()]
    methods = [str(getattr(config, "init_lora_weights", "")).lower() for config in configs]
    method = next((each for each in methods if each.startswith(_CHANGE_THE_BASE)), None)
    own = persistent_tensors(model) if configs else {}
    causes = {name: method for name in own if method and name.endswith(".base_layer.weight")}
    for name, tensor in own.items():
        if (derived := _DERIVED.match(name)) and name not in stored and not tensor.is_meta:
            causes[f"{derived[1]}.base_layer.weight"] = derived[2]
    for name, cause in causes.items():
        if name not in stored or not stored[name].readable:
            continue
        if own[name].is_meta or not torch.equal(own[name].cpu(), stored[name].read().to(own[name].dtype)):
            return (
                f"weights would replace {name}, which belongs together with its adapter's values ({cause}). "
                "Load the base model with from_pretrained, and add this adapter to that."
            )
    return None
