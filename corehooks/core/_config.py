"""Builds callbacks from a `_target_` configuration. A configuration imports and runs code."""

from __future__ import annotations

import contextlib
import functools
import importlib
import inspect
import pkgutil
import re
import sys
import typing
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from corehooks.core import _checks
from corehooks.core.check import CallbackError, free_name

_TARGET = "_target_"
# What is built here holds plain lists and dicts, whatever `_convert_` says.
_HYDRAS_OWN = (_TARGET, "_partial_", "_args_", "_recursive_", "_convert_")
# YAML 1.1, and so PyYAML, takes 1e-3 and 1.0e3 for text.
_SCIENTIFIC = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+")


def build_callbacks(config: Mapping[Any, Any] | Sequence[Any] | None) -> dict[str, Any]:
    """Turns `{name: {"_target_": ..., **arguments}}`, or a list of entries, into named callbacks.

    A target is a dotted name or a callable, and may be nested in arguments; `_partial_: true`
    binds its arguments without calling it. A null entry, or a factory that returns None, switches
    that callback off. A list's callbacks are named after their classes. An argument that repeats
    another entry, as `${name}` does, gets that very callback.
    """
    config = plain(config) or {}
    if isinstance(config, str) or not isinstance(config, Mapping | Sequence) or _TARGET in config:
        raise CallbackError(
            "The config must map names to entries with a _target_, or list entries."
        )
    named = isinstance(config, Mapping)
    entries = dict(config.items() if isinstance(config, Mapping) else enumerate(config))
    entries = {key: plain(entry) for key, entry in entries.items()}
    builder, built, numbers = _Builder(entries), dict[str, Any](), dict[str, int]()
    for key, entry in entries.items():
        where = f"Callback {key!r}"
        if entry is None or entry is False:
            continue
        if isinstance(entry, str | int | float | list):
            raise CallbackError(f"{where} is {entry!r}. Write it as {{{_TARGET}: package.Class}}.")
        if isinstance(entry, Mapping) and _TARGET not in entry:
            close = [each for each in entry if _checks.nearest(str(each), [_TARGET])]
            hint = f" Write {_TARGET!r} in place of {close[0]!r}." if close else ""
            raise CallbackError(f"{where} has no {_TARGET}.{hint}")
        if (callback := builder.entry(key)) is not None:
            built[str(key) if named else free_name(callback, built, numbers)] = callback
    return built


def plain(config: Any) -> Any:
    """Lists and dicts in place of OmegaConf's containers, with interpolations resolved."""
    omegaconf = sys.modules.get("omegaconf")
    if omegaconf is None or not omegaconf.OmegaConf.is_config(config):
        return config
    return omegaconf.OmegaConf.to_container(config, resolve=True, throw_on_missing=True)


class _Builder:
    def __init__(self, entries: dict[Any, Any]) -> None:
        self._entries = entries
        self._built: dict[Any, Any] = {}

    def entry(self, key: Any) -> Any:
        if key not in self._built:
            self._built[key] = self._value(self._entries[key], f"Callback {key!r}", nested=False)
        return self._built[key]

    def _value(self, value: Any, where: str, nested: bool = True) -> Any:
        value = plain(value)
        if type(value) in (list, tuple):
            return type(value)(self._value(each, where) for each in value)
        if not isinstance(value, Mapping):
            return value
        if _TARGET not in value:
            return {key: self._value(each, f"{where}, {key}") for key, each in value.items()}
        # `ema: ${ema}` arrives as a copy of that entry, and means that very callback.
        for key, entry in self._entries.items() if nested else ():
            if _same_entry(entry, value):
                return self.entry(key)
        target = locate(value[_TARGET], where)
        given = {key: each for key, each in value.items() if key not in _HYDRAS_OWN}
        if _checks.flag("_recursive_", value.get("_recursive_", True)):
            given = {key: self._value(each, f"{where}, {key}") for key, each in given.items()}
        positional = self._value(list(value.get("_args_", ())), where)
        arguments = _converted_arguments(target, given, where)
        if _checks.flag("_partial_", value.get("_partial_")):
            return functools.partial(target, *positional, **arguments)
        try:
            return target(*positional, **arguments)
        except Exception as error:
            raise CallbackError(
                f"{where} could not be built: {type(error).__name__}: {error}"
            ) from error


def _same_entry(first: Any, second: Any) -> bool:
    if isinstance(first, Mapping) and isinstance(second, Mapping):
        return first.keys() == second.keys() and all(
            _same_entry(first[k], second[k]) for k in first
        )
    if isinstance(first, list) and isinstance(second, list):
        return len(first) == len(second) and all(map(_same_entry, first, second))
    return first is second or (isinstance(first, str | int | float) and first == second)


# Not `pkgutil.resolve_name`, whose errors could not suggest the name that was meant.
def locate(target: Any, where: str) -> Callable[..., Any]:
    """The callable that `package.module.Name` or `package.module:Name` names."""
    found = import_dotted(target.strip(), where) if isinstance(target, str) else target
    if not callable(found):
        raise CallbackError(f"{where} has the target {target!r}, which cannot be called.")
    return found  # type: ignore[no-any-return]


def import_dotted(dotted: str, where: str) -> Any:
    found: Any = None
    path: list[str] = []
    for part in dotted.replace(":", ".").split("."):
        parent, module = ".".join(path), ".".join([*path, part])
        path.append(part)
        if parent and not hasattr(found, part) and not hasattr(found, "__path__"):
            raise CallbackError(
                f"{where}: {parent} has no {part!r}.{_checks.nearest(part, dir(found))}"
            )
        try:
            is_member = found is not None and hasattr(found, part)
            found = getattr(found, part) if is_member else importlib.import_module(module)
        except Exception as error:
            if not isinstance(error, ModuleNotFoundError) or error.name != module:
                raise CallbackError(
                    f"{where}: importing {module} failed with {error!r}."
                ) from error
            folders = getattr(found, "__path__", []) if parent else None
            names = [
                *(dir(found) if parent else ()),
                *(m.name for m in pkgutil.iter_modules(folders)),
            ]
            missing = f"{parent} has no {part!r}" if parent else f"there is no module {part!r}"
            raise CallbackError(f"{where}: {missing}.{_checks.nearest(part, names)}") from None
    return found


def _converted_arguments(
    target: Callable[..., Any], arguments: dict[str, Any], where: str
) -> dict[str, Any]:
    try:
        parameters = inspect.signature(target).parameters
    except ValueError:  # Some built-ins have no signature.
        return arguments
    takes_any = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
    for name in arguments:
        if name not in parameters and not takes_any:
            hint = _checks.nearest(str(name), parameters) or f" It takes: {', '.join(parameters)}."
            raise CallbackError(f"{where} has the unknown argument {name!r}.{hint}")
    return {
        name: _as_number(value, _kinds(target, parameters[name]), f"{where}, {name}")
        if name in parameters
        else value
        for name, value in arguments.items()
    }


def _kinds(target: Callable[..., Any], parameter: inspect.Parameter) -> set[str]:
    """The names of the types that a parameter's annotation or default mentions."""
    annotation = parameter.annotation
    if annotation is parameter.empty:
        annotation = type(parameter.default)
    elif isinstance(annotation, str):
        function = target.__init__ if isinstance(target, type) else target  # type: ignore[misc]
        with contextlib.suppress(Exception):  # Names that are imported for type checking alone.
            annotation = typing.get_type_hints(function)[parameter.name]
    return set(re.findall(r"\w+", str(annotation)))


def _as_number(value: Any, kinds: set[str], where: str) -> Any:
    """Converts text to a number, if the parameter wants a number and cannot take text."""
    if isinstance(value, list):
        return [_as_number(each, kinds, where) for each in value]
    if "bool" in kinds and "str" not in kinds and isinstance(value, str):
        raise CallbackError(f"{where} must be true or false, without quotes, not {value!r}.")
    if "str" in kinds or not kinds & {"int", "float"}:
        return value
    if isinstance(value, str) and value.lower().lstrip("+-") in ("inf", "infinity"):
        return float(value)  # YAML's own word is .inf.
    if isinstance(value, str) and _SCIENTIFIC.fullmatch(value):
        value = float(value)
    return (
        int(value)
        if isinstance(value, float) and value.is_integer() and "float" not in kinds
        else value
    )
