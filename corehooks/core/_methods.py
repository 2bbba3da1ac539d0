"""Reads a callback's methods at run time. Where a signature cannot be known, it does not guess."""

from __future__ import annotations

import contextlib
import inspect
import re
from collections.abc import Callable
from types import MethodType
from typing import Any

from corehooks.core._contract import (
    HOOKS,
    RETURNS_A_VALUE,
    Hook,
    SignatureMismatch,
    match_signature,
)

_NO_VALUE = re.compile(
    r"[^[|]*(\b(Literal|Optional)\[[\w.]*)?\b(None|NoneType|Any|object|NoReturn|Never|_empty)\W*"
)


def refuse_async_or_generator(function: Callable[..., object]) -> None:
    for body in (function, undecorated(function), type(function).__call__):
        if inspect.iscoroutinefunction(body) or inspect.isasyncgenfunction(body):
            raise SignatureMismatch("is async, so its body would never run")
        if inspect.isgeneratorfunction(body) or inspect.isgeneratorfunction(inspect.unwrap(body)):
            raise SignatureMismatch("is a generator, so its body would never run")


def own_signature(method: Any) -> inspect.Signature | None:
    """The signature of the function which gets the arguments as we pass them.

    Some built-ins have none.
    """
    if not callable(method):
        raise SignatureMismatch(f"is {method!r}, which cannot be called")
    refuse_async_or_generator(method)
    method = undecorated(method)
    if inspect.ismethod(method) and inspect.isfunction(method.__func__):
        code = method.__func__.__code__
        if not code.co_argcount and not code.co_flags & inspect.CO_VARARGS:
            raise SignatureMismatch("does not take 'self'")
    try:
        return inspect.signature(method, follow_wrapped=False)
    except ValueError:
        return None


def _must_return_nothing(hook: Hook, method: Any) -> bool:
    """Whether the method was written as a standard hook.

    A lambda cannot help returning something.
    """
    is_static = getattr(method, "__name__", None) == hook.name
    return hook.name in HOOKS and (inspect.ismethod(method) or is_static)


def match_method(hook: Hook, method: Any) -> int:
    if (signature := own_signature(method)) is None:
        return len(hook.parameters)
    parameters = list(signature.parameters.values())
    by_position = match_signature(hook.name, hook.parameters, parameters)
    if not hasattr(undecorated(method), "__wrapped__"):
        is_value = not _NO_VALUE.fullmatch(str(signature.return_annotation))
        if is_value and _must_return_nothing(hook, method):
            raise SignatureMismatch(RETURNS_A_VALUE)
    elif any(each.kind is each.VAR_POSITIONAL for each in parameters):
        # What it wraps may get other arguments, so that only tells which ones go by keyword.
        with contextlib.suppress(SignatureMismatch, ValueError):
            wrapped = list(inspect.signature(method).parameters.values())
            return match_signature(hook.name, hook.parameters, wrapped)
    return by_position


def undecorated(method: Any) -> Any:
    """The innermost function that is sure to get the same arguments, bound like the method."""
    function = method.__func__ if inspect.ismethod(method) else method
    if not getattr(function, "__closure__", None):
        return method
    from corehooks.core._bytecode import passed_on_to

    while (inner := passed_on_to(function)) not in (None, function):
        function = inner
    return MethodType(function, method.__self__) if inspect.ismethod(method) else function
