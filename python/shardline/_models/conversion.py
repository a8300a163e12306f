"""Gives stored tensors the names and layouts of a model, by the rules of the library that it comes from."""

import copy
import functools
import re
from collections.abc import Callable
from typing import Any

from torch import Tensor

from .. import _core
from .._base.torch_internals import WRAPPERS
from .._base.versions import self_test, uses
from .conventions import base_names
from .files import Stored

# What from_pretrained drops from the files of older releases, in any model.
_OBSOLETE = [r"rotary_emb\.inv_freq", r"(^|\.)position_ids$"]


def without_wrappers(stored: dict[str, Any]) -> dict[str, Any]:
    bare = {name: ".".join(part for part in name.split(".") if part not in WRAPPERS) for name in stored}
    return {name if bare[name] in stored else bare[name]: tensor for name, tensor in stored.items()}


def for_diffusers(model: Any, stored: Stored) -> Stored:
    names = base_names(model)
    model._fix_state_dict_keys_on_load(renamed := dict(stored))
    return {names.get(name, name): tensor for name, tensor in renamed.items()}


@functools.cache
def _test_transformers() -> None:
    self_test(
        "transformers",
        uses("transformers.modeling_utils", "_init_weights", "_get_dtype_plan", "all_tied_weights_keys")
        | uses("transformers.modeling_utils", "_keys_to_ignore_on_load_unexpected", "_keys_to_ignore_on_save")
        | uses("transformers.core_model_loading", "add_tensor", "convert", "source_patterns"),
    )


def for_transformers(model: Any, stored: Stored, as_in_memory: bool = False) -> Stored:
    """Only the values that are asked for are read and converted, one tensor of the model at a time."""
    _test_transformers()
    from transformers import core_model_loading as loading
    from transformers.conversion_mapping import get_model_conversion_mapping

    names = base_names(model)
    # What the engine saved is converted already, which only renaming may be again.
    is_converted = as_in_memory and stored.keys() <= names.keys() | set(names.values())
    mapping = [] if is_converted else get_model_conversion_mapping(model)
    renamings = [each for each in mapping if isinstance(each, loading.WeightRenaming)]
    converters = [each for each in mapping if isinstance(each, loading.WeightConverter)]
    obsolete = [*_OBSOLETE, *(model._keys_to_ignore_on_load_unexpected or ())]
    rename = functools.partial(
        loading.rename_source_key, base_model_prefix=model.base_model_prefix, meta_state_dict=names
    )

    result: Stored = {}
    groups: dict[str, list[tuple[str, str]]] = {}
    for key in sorted(stored, key=loading.dot_natural_key):
        name, pattern = rename(key, renamings, converters)
        if name not in names and key in names:
            name, pattern = key, None
        if name not in names:
            if not any(re.search(each, text) for each in obsolete for text in (key, name)):
                result[key] = stored[key]
        elif pattern is None:
            result[key if names[name] in result else names[name]] = stored[key]
        else:
            groups.setdefault(name, []).append((key, pattern))

    by_pattern = {pattern: converter for converter in converters for pattern in converter.source_patterns}

    def convert(first: str, take: Callable[[_core.LazyTensor], Tensor]) -> dict[str, Tensor]:
        converter: Any = copy.deepcopy(by_pattern[groups[first][0][1]])
        for key, pattern in groups[first]:
            converter.add_tensor(first, key, pattern, functools.partial(take, stored[key]))
        made = converter.convert(first, model=model, config=model.config)
        return {name: each[0] if isinstance(each, list) else each for name, each in made.items()}

    def read(first: str, name: str) -> Tensor:
        return convert(first, _core.LazyTensor.read)[name]

    for first, group in groups.items():
        try:
            shapes = convert(first, _core.LazyTensor.on_meta)
        except Exception as error:
            raise _core.Error(f"Transformers cannot make {first} from {group[0][0]}: {error!r}") from error
        for name, like in shapes.items():
            result[names.get(name, name)] = _core.LazyTensor(like, functools.partial(read, first, name))
    return result
