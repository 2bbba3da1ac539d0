"""Walks nested state."""

from __future__ import annotations

from collections import Counter, OrderedDict
from collections.abc import Callable
from typing import Any

_PLAIN = (str, int, float, bool, bytes, type(None))


def map_leaves(function: Callable[[Any, str], Any], value: Any, path: str = "") -> Any:
    """A copy, with `function(leaf, path)` for each leaf that is not a number, text or None."""
    if type(value) in _PLAIN:
        return value
    if type(value) in (list, tuple):
        return type(value)(map_leaves(function, v, f"{path}/{i}") for i, v in enumerate(value))
    if type(value) in (dict, OrderedDict, Counter):
        return type(value)({k: map_leaves(function, v, f"{path}/{k}") for k, v in value.items()})
    return function(value, path)
