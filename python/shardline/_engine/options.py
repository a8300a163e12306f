"""The engine's options, from the forms in which people write them."""

import warnings
from collections.abc import Callable, Iterable
from typing import Any

from torch import Tensor, nn

from .. import _core
from .._base.arguments import byte_count, number, whole_number
from .._models.adapter import ModelAdapter

_PRECISIONS = {"float32": "fp32", "float": "fp32", "bfloat16": "bf16", "float16": "fp16", "half": "fp16"}
# DDP's bucket_cap_mb is a number of this size.
_TOO_FEW_BYTES = 256


def precision_name(value: object) -> str:
    name = str(value).strip().lower().removeprefix("torch.")
    return _PRECISIONS.get(name, name)


def name_or_none(value: object) -> str:
    return str(value or "none").strip().lower()


def rule_names(value: Any, count: int) -> list[str | None]:
    """One for each of `count` optimizers, from one for all or from a list."""
    rules = list(value) if isinstance(value, (list, tuple)) else [value] * count
    if len(rules) != count:
        raise ValueError(
            f"rule has {len(rules)} entries for {count} optimizers. Pass one for each, or one name."
        )
    return [None if rule is None else str(rule).strip().lower().replace("_", " ") for rule in rules]


def ignored_paths(
    model: nn.Module, ignore: Any, of_others: bool = False, option: str = "ignore"
) -> list[str]:
    """A module or a tensor of the model stands for its path. `of_others` lets other models' pass."""
    paths: list[str] = []
    single = isinstance(ignore, (str, nn.Module, Tensor)) or not isinstance(ignore, Iterable)
    for entry in () if ignore is None else [ignore] if single else ignore:
        if isinstance(entry, str):
            paths.append(entry)
        elif found := ModelAdapter(model).paths_of(entry):
            paths += found
        elif not of_others:
            advice = " For one outside of the model, call engine.ignore()." if option == "ignore" else ""
            raise ValueError(
                f"{option} takes paths, and modules and tensors of the model, not this "
                f"{type(entry).__name__}.{advice}"
            )
    return paths


def engine_options(model: nn.Module, **given: Any) -> _core.Options:
    options = _core.Options()
    readers: dict[str, Callable[[str, Any], object]] = {
        "stage": whole_number,
        "precision": lambda _, value: precision_name(value),
        "max_grad_norm": lambda name, value: None if value is None else number(name, value),
        "bucket_bytes": byte_count,
        "overlap": lambda _, value: str(value).strip().lower(),
        "timeout": lambda name, value: options.timeout if value is None else number(name, value),
        "ignore": lambda _, value: ignored_paths(model, value),
        "rank_local": lambda name, value: ignored_paths(model, value, option=name),
        "audit_steps": whole_number,
        "reduce_in_fp32": lambda _, value: bool(value),
        "offload": lambda _, value: name_or_none(value),
        "quantize": lambda _, value: name_or_none(value),
        "unquantized": lambda name, value: ignored_paths(model, value, option=name),
        "cache_bytes": byte_count,
        "state_bits": whole_number,
        "gradient_bits": whole_number,
        "uneven": lambda _, value: bool(value),
    }
    for name, value in given.items():
        read = readers[name](name, value)
        try:
            setattr(options, name, read)
        except TypeError:
            raise ValueError(f"{name}={value!r} is out of range") from None
    if 0 < options.bucket_bytes < _TOO_FEW_BYTES:
        size = options.bucket_bytes
        warnings.warn(
            f'bucket_bytes={size} is taken as {size} bytes. For megabytes, pass "{size}MB".', stacklevel=3
        )
    return options
