"""Which classes count as callbacks."""

from __future__ import annotations

import re
from pathlib import Path

from mypy.checker import TypeChecker
from mypy.nodes import TypeInfo
from mypy.types import Instance, Type, flatten_nested_unions, get_proper_type

from corehooks.core import _names
from corehooks.core._contract import HOOKS
from corehooks.typing import syntax

CALLBACK = "corehooks.run.hooks.Callback"
MARK = "corehooks"
HOMES_OF_HOOKS = ("corehooks.core.protocols", "corehooks.run.hooks")
_FIRST_PARAMETERS = "|".join({hook.parameters[0] for hook in HOOKS.values() if hook.parameters})
_HOOK_IN_SOURCE = re.compile(rf"def on[A-Z_]\w*\([^)]*\b({_FIRST_PARAMETERS})\b".encode())


def is_marked(info: TypeInfo) -> bool:
    """Whether the class or a base says that it is a callback."""
    return info.has_base(CALLBACK) or any(MARK in base.metadata for base in info.mro)


def has_hook(info: TypeInfo) -> bool:
    return any(not base.names.keys().isdisjoint(HOOKS) for base in info.mro)


def looks_like_ours(info: TypeInfo) -> bool:
    """Whether the class has a hook, perhaps misspelled, with our names for the parameters."""
    packages = {base.module_name.partition(".")[0] for base in info.mro}
    if info.fallback_to_any or not packages.isdisjoint(_names.OTHER_TRAINERS):
        return False
    return any(
        _has_our_parameters(name, syntax.parameter_names(symbol.node))
        for base in info.mro
        for name, symbol in base.names.items()
        if name.startswith("on")
    )


def _has_our_parameters(name: str, parameters: list[str]) -> bool:
    hook = HOOKS.get(name if name in HOOKS else _names.misspelled(name, HOOKS) or "")
    if hook is None or not parameters or parameters[:1] != list(hook.parameters[:1]):
        return False
    return "iteration" in parameters or tuple(parameters) == hook.parameters


def may_hold_a_callback(path: str) -> bool:
    """Whether a file may have a class that `looks_like_ours`, decided before parsing it."""
    return Path(path).is_file() and _HOOK_IN_SOURCE.search(Path(path).read_bytes()) is not None


def is_expected(context: Type | None) -> bool:
    """Whether the type is `AnyCallback`, or another of our Protocols."""
    options = map(get_proper_type, flatten_nested_unions([context] if context else []))
    return any(
        isinstance(each, Instance) and each.type.module_name in HOMES_OF_HOOKS for each in options
    )


def own_protocols(checker: TypeChecker, callback: Type) -> list[TypeInfo]:
    """The Protocols that the callback's class names in `@callback(hooks=)`."""
    protocols = []
    for option in map(get_proper_type, flatten_nested_unions([callback])):
        bases = option.type.mro if isinstance(option, Instance) else []
        name = next(filter(None, (base.metadata.get(MARK, {}).get("hooks") for base in bases)), "")
        if name and (protocol := syntax.class_called(checker, name)):
            protocols.append(protocol)
    return protocols
