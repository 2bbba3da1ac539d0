"""Wraps a method of one of a trainer's objects, and undoes that later."""

from __future__ import annotations

import functools
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any


def wrap(undo: ExitStack, owner: object, name: str, around: Callable[..., Any]) -> None:
    """Has one object's method call `around(method, *args, **kwargs)`, until `undo` closes."""
    method, was_own = getattr(owner, name), name in vars(owner)
    active = True

    @functools.wraps(method)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return around(method, *args, **kwargs) if active else method(*args, **kwargs)

    def restore() -> None:
        nonlocal active
        active = False  # If someone has wrapped it since, it stays, and only passes calls on.
        if vars(owner).get(name) is wrapper:
            setattr(owner, name, method) if was_own else delattr(owner, name)

    setattr(owner, name, wrapper)
    undo.callback(restore)
