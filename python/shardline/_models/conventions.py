"""How torch's wrappers and the hub's libraries lay out a model."""

import copy
import re
import sys
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from .._base.torch_internals import TABLES, WRAPPERS, buffers_of, children_of, parameters_of, uncompiled
from .adapter import ModelAdapter, walk

# What PEFT adds to the paths of the model that it adapts.
_PEFT_PARTS = r"\.(base_layer|original_module|token_adapter)(?=\.)"
# Rounding costs too much in these. A recurrent layer on a GPU keeps its weights in one buffer of its own.
_NEVER_PACKED = r"(Embedding|EmbeddingBag|Norm|Router|RNNBase)\b"
#: PEFT's tables of whole copies of a module, one for each adapter, and where it keeps the original.
PEFT_COPIES = {"modules_to_save": "original_module", "ln_tuning_layers": "base_layer"}


def _is_instance(module: nn.Module, library: str, kind: str) -> bool:
    return library in sys.modules and isinstance(module, getattr(sys.modules[library], kind))


def is_transformers(module: nn.Module) -> bool:
    return _is_instance(module, "transformers.modeling_utils", "PreTrainedModel")


def is_diffusers(module: nn.Module) -> bool:
    return _is_instance(module, "diffusers.models.modeling_utils", "ModelMixin")


def is_adapted(module: nn.Module) -> bool:
    return hasattr(type(module), "get_base_model") or bool(vars(module).get("peft_config"))


def outermost(module: nn.Module, *kinds: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """The modules that are of one of the kinds and lie in no other such, each with its prefix."""
    if any(is_kind(module) for is_kind in kinds):
        yield prefix, module
        return
    for name, child in module.named_children():
        yield from outermost(child, *kinds, prefix=prefix if name in WRAPPERS else f"{prefix}{name}.")


def persistent_tensors(model: nn.Module) -> dict[str, Tensor]:
    return {
        name: tensor for kind in ModelAdapter(model).named_tensors() for name, tensor, kept in kind if kept
    }


def base_names(model: nn.Module) -> dict[str, str]:
    """The model's name for each tensor, by the name that it would have without adapters."""
    return {re.sub(_PEFT_PARTS, "", f".{name}")[1:]: name for name in persistent_tensors(model)}


def original_of(name: str) -> str:
    """The tensor from which PEFT copied this one, or its own name."""
    return re.sub(rf"\.({'|'.join(PEFT_COPIES)})\.[^.]+", lambda found: f".{PEFT_COPIES[found[1]]}", name)


def declared_ties(model: nn.Module) -> dict[str, str]:
    """For each tensor that a model of Transformers' ties to another, that other."""
    ties = {}
    for prefix, part in outermost(model, is_transformers):
        names = base_names(part)
        for follower, leader in getattr(part, "all_tied_weights_keys", {}).items():
            if follower in names and leader in names:
                ties[prefix + names[follower]] = prefix + names[leader]
    return ties


def never_cast(model: nn.Module, precision: str) -> list[str]:
    """The tensors that from_pretrained leaves in fp32 when it loads the rest in `precision`."""
    dtype = {"fp16": torch.float16, "bf16": torch.bfloat16}.get(precision)
    return [
        prefix + name
        for prefix, part in (outermost(model, is_transformers) if dtype else ())
        if (plan := "|".join(part._get_dtype_plan(dtype)).replace("*", ".*"))
        for name in persistent_tensors(part)
        if re.search(plan, name)
    ]


def packing_hints(model: nn.Module) -> tuple[list[str], list[str]]:
    """The parameters that quantize= leaves alone, and the linear weights that have their inputs first."""
    exempt_modules = {each for each in model.modules() if re.search(_NEVER_PACKED, _class_names(each))}
    for module in model.modules():
        # An inactive adapter is frozen, as DPO's reference is. So is the original of a module that is copied.
        children = children_of(module)
        tables = children if PEFT_COPIES.keys() & children else getattr(module, "adapter_layer_names", ())
        exempt_modules.update(
            each for name in tables if (child := children.get(name)) for each in child.modules()
        )
    for _, part in outermost(model, is_transformers):
        # The last layer of a model with a head is its output layer, as Transformers' quantisers take it.
        heads = [part.get_output_embeddings(), None if part.base_model is part else [*part.children()][-1]]
        exempt_modules.update(
            each for head in heads if head not in (None, part.base_model) for each in head.modules()
        )
    exempt, transposed = never_cast(model, "fp16"), []
    for prefix, module in walk(model):
        if module in exempt_modules:
            exempt += [prefix + name for name in parameters_of(module)]
        if _is_instance(module, "transformers.pytorch_utils", "Conv1D"):
            transposed.append(prefix + "weight")
    return exempt, transposed


def _class_names(module: nn.Module) -> str:
    return " ".join(kind.__name__ for kind in type(module).__mro__)


def config_files(model: nn.Module) -> dict[str, str]:
    """What from_pretrained needs beside the weights."""
    pretrained: Any = uncompiled(model)
    if not is_transformers(pretrained):
        return {}
    config = copy.deepcopy(pretrained.config)
    config.dtype = str(pretrained.dtype).removeprefix("torch.")
    config.architectures = [type(pretrained).__name__]
    files = {"config.json": config.to_json_string()}
    if pretrained.can_generate():
        files["generation_config.json"] = pretrained.generation_config.to_json_string()
    return files


def like(tensor: Tensor, values: Tensor) -> Tensor:
    return nn.Parameter(values, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else values


def skeleton(module: nn.Module, twins: dict[int, Any] | None = None) -> nn.Module:
    """A copy of the tree of modules, with every tensor on the meta device. Ties are kept."""
    twins = {} if twins is None else twins
    if id(module) not in twins:
        twin = twins[id(module)] = object.__new__(type(module))
        vars(twin).update(vars(module))
        vars(twin)[TABLES[0]] = {
            name: None if child is None else skeleton(child, twins)
            for name, child in children_of(module).items()
        }
        for kind, table in zip(TABLES[1:], (parameters_of(module), buffers_of(module)), strict=True):
            vars(twin)[kind] = {
                name: None
                if t is None
                else twins.setdefault(id(t), like(t, torch.empty_like(t, device="meta")))
                for name, t in table.items()
            }
    copied: nn.Module = twins[id(module)]
    return copied
