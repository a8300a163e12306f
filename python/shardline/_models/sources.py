"""What the engine asks while it fills a model from `weights`."""

import functools
import re
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from .. import _core
from .._base.torch_internals import parameters_of
from . import conversion, files, peft_adapters, quantised
from .adapter import ModelAdapter, walk
from .conventions import (
    base_names,
    declared_ties,
    is_adapted,
    is_diffusers,
    is_transformers,
    never_cast,
    original_of,
    outermost,
    packing_hints,
    persistent_tensors,
)
from .files import ADAPTER_CONFIG, Stored
from .initial import Initializer


class WrappedModel(ModelAdapter):
    original_of = staticmethod(original_of)

    def __init__(self, model: nn.Module, sources: Sequence[str | Path] = ()) -> None:
        super().__init__(model)
        self._sources = sources
        #: Parameters that are frozen only for the moment, and so must not be packed.
        self.resting: list[Tensor] = []
        self._opened: dict[Path, _core.StateDict | str] = {}

    def never_cast(self, precision: str) -> list[str]:
        return never_cast(self._model, precision)

    def packing_hints(self) -> tuple[list[str], list[str]]:
        exempt, transposed = packing_hints(self._model)
        resting = set(self.resting)
        return exempt + [name for name, tensor, _ in self.named_tensors()[0] if tensor in resting], transposed

    @functools.cached_property
    def initialize(self) -> Initializer:
        return Initializer(self._model, None, 0)

    def open_all(self) -> Stored:
        """What the sources hold together. The engine reports one that fails, on all ranks."""
        self._opened = {Path(source): self.weights_in(Path(source)) for source in self._sources}
        states = [state for state in self._opened.values() if not isinstance(state, str)]
        stored: Stored = {}
        for tensors in (state.tensors for state in states):
            # A source that has a tied weight under one name replaces it under both.
            for pair in declared_ties(self._model).items():
                for name in pair if not tensors.keys().isdisjoint(pair) else ():
                    stored.pop(name, None)
            stored |= tensors
        is_settled = len(states) < len(self._opened) or any(state.as_in_memory for state in states)
        if not is_settled and (refusal := peft_adapters.misfit(self._model, stored)):
            self._opened[Path(self._sources[-1])] = refusal
        elif len(states) == len(self._opened):
            for key, description in self.descriptions().items():
                for state in (state for state in states if key in state.tensors):
                    description.set_extra_state(state.tensors[key].read())
                    state.tensors = {name: each for name, each in state.tensors.items() if name != key}
        return stored

    def weights_in(self, path: Path) -> _core.StateDict | str:
        """Text is a refusal."""
        source = next(each for each in self._sources if Path(each) == path)  # as it was typed
        try:
            return self._opened.pop(path, None) or open_for(
                self._model, source, True, source is self._sources[0]
            )
        except Exception as error:
            return refusal_for(source, error)


def refusal_for(source: str | Path, error: Exception) -> str:
    text = str(error) if isinstance(error, _core.Error) else f"{source} cannot be read: {error!r}"
    return text.encode(errors="replace").decode()


def open_for(model: nn.Module, source: str | Path, masters: bool, is_first: bool) -> _core.StateDict:
    """The source under the model's names. The first of several also stands for what it builds on."""
    parts = list(outermost(model, is_transformers, is_diffusers))
    path = files.locate(source, type(parts[0][1] if parts else model).__name__)
    state, own = files.read(path, masters), persistent_tensors(model)
    stored = conversion.without_wrappers(state.tensors)
    if not own.keys() >= set(state.scales()):
        state.tensors = stored = files.unpacked(stored, path)
        if state.scales():
            return state  # which the engine refuses by name

    adapter = files.adapter_at(path)
    if adapter and not any(path.glob("model*.safetensors")) and not any(path.glob("pytorch_model*")):
        state.tensors = _with_adapter(model, adapter, masters, is_first)
        adapter = None
    elif stored.keys() <= own.keys() and (state.as_in_memory or "" not in dict(parts)):
        state.tensors = stored
    else:
        # The source may be of the whole model, or of the one inside a wrapper such as a LightningModule.
        readings = [_for_part(prefix, part, stored, state.as_in_memory) for prefix, part in parts]
        state.tensors = _best(readings + [stored] * ("" not in dict(parts)), own, path)
    if adapter and any(outermost(model, is_adapted)):
        state.tensors = state.tensors | _with_adapter(model, adapter, masters, False)
    elif adapter:
        warnings.warn(f"{path} also has an adapter, and this model has none to take it.", stacklevel=2)
    _require_same_quantisation(model, state.tensors)
    if is_first:
        given = state.tensors
        state.tensors = _never_stored(model, parts, given) | given
    return state


def _require_same_quantisation(model: nn.Module, stored: Stored) -> None:
    for prefix, module in walk(model):
        for name in quantised.quantised_names(module):
            if (given := stored.get(prefix + name)) is not None and (
                refusal := quantised.refusal_of(prefix + name, parameters_of(module)[name], given.on_meta())
            ):
                raise _core.Error(refusal)


def _for_part(prefix: str, part: Any, stored: Stored, as_in_memory: bool) -> Stored:
    converted = (
        conversion.for_transformers(part, stored, as_in_memory)
        if is_transformers(part)
        else conversion.for_diffusers(part, stored)
    )
    names = persistent_tensors(part)
    return {prefix + name if name in names else name: tensor for name, tensor in converted.items()}


def _best(readings: list[Stored], own: dict[str, Tensor], path: Path) -> Stored:
    filled = [reading.keys() & own.keys() for reading in readings]
    most = max(filled, key=len)
    if rival := next((each for each in filled if len(each) == len(most) and each != most), None):
        raise _core.Error(
            f"{path} fits two parts of this model, those with {min(most - rival)} and {min(rival - most)}. "
            "Load one of them with from_pretrained, or give a file with the whole model's names."
        )
    return readings[filled.index(most)]


def _with_adapter(model: nn.Module, file: Path, masters: bool, with_base: bool) -> Stored:
    folder, stored = file.parent, files.read(file, masters).tensors
    base = files.read_json(folder / ADAPTER_CONFIG).get("base_model_name_or_path")
    if len(adapted := list(outermost(model, is_adapted))) != 1:
        raise _core.Error(
            f"{folder} is an adapter for {base or 'another model'}, and needs one PEFT model to fill, not "
            f"{len(adapted)}. Add the adapter with PeftModel.from_pretrained or get_peft_model first."
        )
    prefix, part = adapted[0]
    adapter = {prefix + name: each for name, each in peft_adapters.converted(part, stored, folder).items()}
    lacks_base = any(each.is_meta and name not in adapter for name, each in persistent_tensors(model).items())
    if with_base and lacks_base and isinstance(base, str) and base:
        return open_for(model, base, masters, False).tensors | adapter
    return adapter


def _never_stored(model: nn.Module, parts: list[tuple[str, Any]], given: Stored) -> Stored:
    """What from_pretrained computes and does not expect in the files, such as a table of sines."""
    own = persistent_tensors(model)
    supplied = {id(own[name]) for name in given.keys() & own.keys()}
    due = [
        prefix + name
        for prefix, part in parts
        if is_transformers(part)
        for base, name in base_names(part).items()
        if own[prefix + name].is_meta and id(own[prefix + name]) not in supplied
        if base in (part._keys_to_ignore_on_save or ())
        or any(
            re.search(each, base) for each in [*(part._keys_to_ignore_on_load_missing or ()), "num_batches_"]
        )
    ]
    computed: Stored = {}
    initializers = [Initializer(model, None, seed) for seed in (0, 1) if due and supplied]
    for name in due if initializers else ():
        tries = [torch.empty_like(own[name], device="cpu", requires_grad=False) for _ in initializers]
        for initialize, values in zip(initializers, tries, strict=True):
            initialize(name, values)
        if torch.equal(*tries):  # so it is not random
            computed[name] = files.in_memory(tries[0])
    return computed
