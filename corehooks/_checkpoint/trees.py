"""Walks nested state."""

from __future__ import annotations

import sys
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
        return type(value)(
            {builtin(k): map_leaves(function, v, f"{path}/{k}") for k, v in value.items()}
        )
    return function(value, path)


def builtin(value: Any) -> Any:
    """Python's own scalar for one of NumPy's, as schedules have among their rates and keys."""
    if type(value) in _PLAIN or (numpy := sys.modules.get("numpy")) is None:
        return value
    return value.item() if isinstance(value, numpy.number | numpy.bool_ | numpy.str_) else value
