"""A hub's model on the meta device, from its config alone, and a batch for it."""

import dataclasses
import importlib
import inspect
import warnings
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from .. import _core
from .._models.files import ADAPTER_CONFIG, fetch, is_hub_id, read_json

_CONFIG = "config.json"
_MOST_LAYERS = 1024
_TEXT_TOKENS = 77  # of the prompt that a UNet attends to
_WITH_TOKEN_LABELS = ("CausalLM", "LMHeadModel", "MaskedLM", "ConditionalGeneration", "TokenClassification")


@dataclasses.dataclass
class HubModel:
    model: nn.Module
    base: Any  #: Without its adapter.
    quantize: str | None = None  #: What its files are stored in.

    @property
    def takes_tokens(self) -> bool:
        return "input_ids" in self._inputs or "decoder_input_ids" in self._inputs

    @property
    def positions(self) -> int | None:
        config = self.base.config.get_text_config()
        return getattr(config, "max_position_embeddings", None) or getattr(
            config, "max_target_positions", None
        )

    @property
    def _inputs(self) -> Any:
        return inspect.signature(self.base.forward).parameters

    def loss(self, batch: int, tokens: int) -> Tensor:
        """The model's own if it has a head, and otherwise one on its first output."""
        output = self.model(**self._batch(batch, tokens))
        loss: Tensor = (
            output[0].float().square().mean() if getattr(output, "loss", None) is None else output.loss
        )
        return loss

    def _batch(self, batch: int, tokens: int) -> dict[str, Any]:
        config, kind = self.base.config, type(self.base).__name__
        main = getattr(self.base, "main_input_name", "sample")
        ids = torch.ones(batch, tokens if self.takes_tokens else 0, dtype=torch.long)
        inputs: dict[str, Any] = {}
        if (
            main == "input_ids" and "input_ids" in self._inputs and "return_loss" not in self._inputs
        ):  # CLIP needs images too
            inputs[main] = ids
        elif main == "pixel_values":
            inputs[main] = torch.zeros(
                batch, config.num_channels, *_square(getattr(config, "image_size", 224))
            )
        elif main == "input_features" and hasattr(config, "max_source_positions"):
            inputs[main] = torch.zeros(batch, config.num_mel_bins, 2 * config.max_source_positions)
        elif kind in ("UNet2DModel", "UNet2DConditionModel") and not config.get("addition_embed_type"):
            inputs = {
                main: torch.zeros(batch, config.in_channels, *_square(config.sample_size)),
                "timestep": 1,
            }
            if "encoder_hidden_states" in self._inputs:
                inputs["encoder_hidden_states"] = torch.zeros(batch, _TEXT_TOKENS, config.cross_attention_dim)
        else:
            raise ValueError(
                f"the batch of a {kind} is not known. In Python, give shardline.plan() the model and its "
                "loss."
            )
        if kind.endswith(_WITH_TOKEN_LABELS):
            inputs["labels"] = ids
        elif getattr(config, "is_encoder_decoder", False) and self.takes_tokens:
            inputs["decoder_input_ids"] = ids
        return inputs | ({"use_cache": False} if "use_cache" in self._inputs else {})


def _square(size: int | list[int]) -> list[int]:
    return [size, size] if isinstance(size, int) else size


def _file_of(source: str, name: str) -> Path | None:
    if is_hub_id(source):
        return fetch(source, name)
    path = _core.source_path(source)
    folder = path.parent if path.is_file() else path
    return folder / name if (folder / name).is_file() else None


def _require_few_layers(settings: dict[str, Any], file: Path) -> None:
    for name, value in settings.items():
        if isinstance(value, dict):
            _require_few_layers(value, file)
        elif (
            isinstance(value, int)
            and name.endswith(("layers", "layer", "depth", "layers_per_block"))
            and value > _MOST_LAYERS
        ):
            raise ValueError(f"{file} has {name}={value}, which is over the limit of {_MOST_LAYERS}.")


def from_settings(settings: dict[str, Any], dtype: torch.dtype) -> Any:
    """Runs no code of the repository's."""
    with torch.device("meta"):
        if "_class_name" in settings:
            return getattr(importlib.import_module("diffusers"), settings["_class_name"]).from_config(
                settings
            )
        if settings.get("model_type") not in transformers.CONFIG_MAPPING:
            raise ValueError(
                f"Transformers {transformers.__version__} has no model of the type "
                f"{settings.get('model_type')!r}. "
                "In Python, give shardline.plan() the model and its loss."
            )
        # Torch's own attention keeps the same tensors as the packages for flash attention.
        own = {
            name: value
            for name, value in settings.items()
            if not (name.endswith("attn_implementation") and "flash" in str(value))
        }
        config = transformers.CONFIG_MAPPING[settings["model_type"]].from_dict(own | {"return_dict": True})
        if config.architectures and not any(hasattr(transformers, name) for name in config.architectures):
            warnings.warn(
                f"Transformers has no {config.architectures[0]}, so its usual model of that type is planned.",
                stacklevel=1,
            )
        named = (getattr(transformers, name, None) for name in config.architectures or ())
        usual = (
            transformers.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING,
            transformers.MODEL_FOR_MASKED_LM_MAPPING,
            transformers.MODEL_FOR_CAUSAL_LM_MAPPING,
            transformers.MODEL_MAPPING,
        )
        kind: Any = next(filter(None, named), None) or next(
            each[type(config)] for each in usual if type(config) in each
        )
        return kind._from_config(config, dtype=dtype)


def with_adapter(base: nn.Module, adapter: Any) -> nn.Module:
    with torch.device("meta"):
        model: nn.Module = importlib.import_module("peft").get_peft_model(base, adapter)
    return model


def lora_of_rank(rank: int) -> Any:
    return importlib.import_module("peft").LoraConfig(r=rank, target_modules="all-linear")


def build(source: str, dtype: torch.dtype, lora: int = 0) -> HubModel:
    """An adapter's folder stands for its base model too."""
    adapter = lora_of_rank(lora) if lora else None
    if described := _file_of(source, ADAPTER_CONFIG):
        if lora:
            raise ValueError(f"{source} is an adapter, which has its own rank. Leave --lora out.")
        given = read_json(described) | {"inference_mode": False}
        if "peft_type" not in given:
            raise ValueError(f"{described} has no peft_type.")
        given |= (
            {"init_lora_weights": True} if "init_lora_weights" in given else {}
        )  # others read the weights
        adapter = importlib.import_module("peft").PeftConfig.from_peft_type(**given)
        if not _file_of(source, _CONFIG):
            source = str(given.get("base_model_name_or_path") or source)
    if (file := _file_of(source, _CONFIG)) is None:
        raise ValueError(
            f"{source} has no {_CONFIG}, here or on the hub. For a pipeline, add the model's folder, such as "
            "/unet."
        )
    settings = read_json(file)
    _require_few_layers(settings, file)
    stored, quantize = settings.pop("quantization_config", None), None
    if stored:
        if not (stored.get("load_in_4bit") or stored.get("load_in_8bit")):
            raise ValueError(
                f"{source} is quantised by {stored.get('quant_method', 'another library')}. Plan the "
                "unquantised model, with --quantize nf4 or int8."
            )
        quantize = "nf4" if stored.get("load_in_4bit") else "int8"
    base = from_settings(settings, dtype)
    return HubModel(with_adapter(base, adapter) if adapter else base, base, quantize)
