"""Checks of the plain values that users pass as arguments."""

from __future__ import annotations

import difflib
import math
import numbers
import operator
from collections.abc import Iterable, Mapping
from typing import Any


def _type_error(name: str, kind: str, value: object) -> TypeError:
    hint = ""
    if isinstance(value, str) and "inf" in value.lower():
        hint = " For infinity, write math.inf, or .inf in YAML."
    elif isinstance(value, str):
        hint = " Pass it without quotes. (PyYAML reads 1e-3 as text: write 1.0e-3.)"
    elif isinstance(value, float) and math.isinf(value):
        hint = " For no limit, pass a large one, or None where that is allowed."
    return TypeError(f"{name} must be {kind}, not the {type(value).__name__} {value!r}.{hint}")


def number(name: str, value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise _type_error(name, "a number", value)
    return float(value)


def positive(name: str, value: object) -> float:
    if not (result := number(name, value)) > 0:
        raise ValueError(f"{name} must be above 0, but is {value}.")
    return result


def fraction(name: str, value: object) -> float:
    result = number(name, value)
    if not 0 <= result <= 1:
        raise ValueError(f"{name} must lie in [0, 1], but is {value}.")
    return result


def count(name: str, value: Any, minimum: int = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise _type_error(name, "an integer", value)
    result = operator.index(value)
    if result < minimum:
        raise ValueError(f"{name} must be at least {minimum}, but is {value}.")
    return result


def optional_count(name: str, value: object, minimum: int = 1) -> int | None:
    return None if value is None else count(name, value, minimum)


def optional_flag(name: str, value: object) -> bool | None:
    return None if value is None else flag(name, value)


def flag(name: str, value: object) -> bool:
    """Returns a bool. Text is refused, since "false" would count as true."""
    if isinstance(value, str) or value not in (True, False, None):
        hint = " Pass it without quotes." if isinstance(value, str) else ""
        raise TypeError(f"{name} must be True or False, not {value!r}.{hint}")
    return bool(value)


def choice(name: str, value: object, choices: tuple[str, ...]) -> None:
    if value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}.")


def state_version(what: str, state: object, current: int) -> None:
    """Refuses state that is not ours, or that a later release wrote."""
    version = state.get("version") if isinstance(state, Mapping) else None
    if not isinstance(version, int):
        raise ValueError(f"This is not {what}: it has no 'version' entry.")
    if version > current:
        raise ValueError(
            f"This is {what} in format {version}, but this corehooks reads up to format {current}. "
            "Upgrade corehooks."
        )


def nearest(name: str, names: Iterable[str], cutoff: float = 0.6) -> str:
    """A sentence that suggests the closest of `names`, or nothing if none is close."""
    matches = difflib.get_close_matches(name, list(names), n=1, cutoff=cutoff)
    return f" Did you mean {matches[0]!r}?" if matches else ""


def some_of(names: Iterable[str], limit: int = 8) -> str:
    listed = list(names)
    more = f" and {len(listed) - limit} more" if len(listed) > limit else ""
    return ", ".join(listed[:limit]) + more
