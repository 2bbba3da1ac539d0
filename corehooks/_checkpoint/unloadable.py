"""Leaves state that could not be loaded out of a checkpoint, so that it costs only itself."""

from __future__ import annotations

import re
from typing import Any, NoReturn

from corehooks._checkpoint import subclasses
from corehooks._checkpoint.folders import CheckpointError

# Whoever loads one of these expects all of it.
_INDIVISIBLE = re.compile(r"(callbacks/callbacks|extras|optimizer/state)/.*|data/loader")


class Unloadable:
    """Stands in the place of a value that could not even be staged."""

    def __init__(self, reason: str) -> None:
        self.reason = reason

    def __reduce__(self) -> NoReturn:
        raise TypeError(self.reason)


def leave_out(state: Any, path: str = "") -> dict[str, str]:
    """Removes each entry of nested dicts that would not load. Returns why, by its path."""
    reasons: dict[str, str] = {}
    for key, value in list(state.items() if isinstance(state, dict) else enumerate(state)):
        own = f"{path}{key}"
        if subclasses.serialised_if_loadable((key, value)) is not None:
            continue
        is_divisible = not _INDIVISIBLE.fullmatch(own) and not _describe_unloadable(key, own)
        has_entries = isinstance(value, dict) or (
            isinstance(value, list) and all(isinstance(each, dict) for each in value)
        )
        if is_divisible and has_entries:
            reasons |= leave_out(value, f"{own}/")
        else:
            reasons[own] = (
                _describe_unloadable(key, f"{path[:-1]} has a key that")
                or _describe_unloadable(value, own)
                or own
            )
            del state[key]
    return reasons


def _describe_unloadable(value: Any, path: str) -> str | None:
    """Describes the innermost part that would not load."""
    if isinstance(value, Unloadable):
        return value.reason
    parts: list[tuple[Any, str]] = []
    if isinstance(value, dict):
        parts = [(key, f"{path} has a key that") for key in value]
        parts += [(part, f"{path}/{key}") for key, part in value.items()]
    elif isinstance(value, list | tuple):
        parts = [(part, f"{path}/{index}") for index, part in enumerate(value)]
    for part, where in parts:
        if subclasses.serialised_if_loadable(part) is None:
            return _describe_unloadable(part, where)
    try:
        subclasses.check_loadable(value, path)
    except CheckpointError as error:
        return str(error)
    return None
