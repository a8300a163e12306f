"""Numbers, from the forms in which people write them."""

import operator
from datetime import timedelta
from typing import Any

from .. import _core


def whole_number(name: str, value: Any) -> int:
    try:
        return int(value) if isinstance(value, float) and value.is_integer() else operator.index(value)
    except TypeError:
        raise ValueError(f"{name} must be a whole number, not {value!r}") from None


def number(name: str, value: Any) -> float:
    try:
        return value.total_seconds() if isinstance(value, timedelta) else float(value)
    except (TypeError, ValueError):
        raise ValueError(f"{name} must be a number, not {value!r}") from None


def byte_count(name: str, value: Any) -> int:
    """A number, or text such as "64MB". None is zero."""
    return _core.parse_bytes(name, value) if isinstance(value, str) else whole_number(name, value or 0)
