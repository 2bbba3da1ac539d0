"""The run-time checker: finds a callback's hooks, and all that is wrong with them."""

from __future__ import annotations

import functools
import inspect
import itertools
import numbers
import typing
from collections.abc import Callable, Container, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeVar, overload

from corehooks.core import _names
from corehooks.core._contract import (
    HOOKS,
    STATE_METHODS,
    Hook,
    SignatureMismatch,
    hooks_of,
    match_state_method,
)
from corehooks.core._methods import match_method, own_signature
from corehooks.core.protocols import CosmosHooks

C = TypeVar("C", bound=type)
MARK = "__corehooks_hooks__"


class CallbackError(TypeError):
    """A callback cannot work as it is written. The message lists every problem."""


@dataclass(frozen=True)
class Listener:
    """A callback's method for one hook, and how to call it."""

    owner: str
    method: Callable[..., object]
    by_position: int
    priority: float


@dataclass
class Findings:
    """What `examine` found in one callback."""

    listeners: dict[str, Listener] = field(default_factory=dict)
    problems: list[str] = field(default_factory=list)
    unknown_hooks: list[str] = field(default_factory=list)

    def raise_any(self, name: str) -> None:
        if problems := self.problems + self.unknown_hooks:
            raise CallbackError("\n  - ".join([f"{name} is not a valid callback:", *problems]))


def missing_hooks(obj: object, protocol: type = CosmosHooks) -> list[str]:
    """The sorted names of the Protocol's hooks that `obj` lacks or cannot call."""
    return sorted(name for name in declared_by(protocol) if not callable(getattr(obj, name, None)))


def check_callback(obj: object, require: type | None = None, *, hooks: type | None = None) -> None:
    """Raises `CallbackError` with every problem of `obj`.

    `require` is a Protocol whose hooks must all be there; `hooks` is one with your own hooks.
    """
    known = known_hooks(require, hooks, marked_hooks(obj))
    if not is_builder(obj, known):
        examine(obj, class_name(obj), known, require).raise_any(class_name(obj))


class _Mark:
    def __init__(self, hooks: type | None) -> None:
        self._hooks = hooks

    def __call__(self, cls: C) -> C:
        setattr(cls, MARK, self._hooks or marked_hooks(cls))
        return cls


@overload
def callback(cls: C, /) -> C: ...
@overload
def callback(*, hooks: type) -> _Mark: ...
def callback(cls: C | None = None, /, *, hooks: type | None = None) -> C | _Mark:
    """Marks a class as a callback, for the mypy plugin and `corehooks check` to check.

    `hooks` is a Protocol with hooks of your own.
    """
    return _Mark(hooks) if cls is None else _Mark(hooks)(cls)


def is_builder(obj: object, hooks: Mapping[str, Hook]) -> bool:
    """Whether the object is no callback itself, but makes a callback in `build(run)`."""
    if isinstance(obj, type) or not callable(getattr(obj, "build", None)):
        return False
    names = (name for name in dir(obj) if name in hooks or _names.is_reserved(name))
    return not any(name in hooks or _was_meant_for_a_hook(obj, name, hooks) for name in names)


def class_name(obj: object) -> str:
    return obj.__name__ if isinstance(obj, type) else type(obj).__name__


def free_name(obj: object, taken: Container[str], last_numbers: dict[str, int]) -> str:
    """Returns its class's name, with a number after it if that is taken.

    `last_numbers` remembers where the search ended for each class, so naming many stays linear.
    """
    plain = class_name(obj)
    for number in itertools.count(last_numbers.get(plain, 0) + 1):
        if (name := plain if number == 1 else f"{plain}_{number}") not in taken:
            break
    last_numbers[plain] = number
    return name


def marked_hooks(obj: object) -> type | None:
    """The Protocol that its class names in `@callback(hooks=)`."""
    marked: type | None = getattr(obj if isinstance(obj, type) else type(obj), MARK, None)
    return marked


def declared_by(protocol: type) -> Mapping[str, Hook]:
    return hooks_of(typing.get_origin(protocol) or protocol)


def known_hooks(*protocols: type | None) -> dict[str, Hook]:
    """The standard hooks, and the hooks that these Protocols add."""
    declared = (declared_by(protocol) for protocol in protocols if protocol is not None)
    return {name: hook for hooks in (*declared, HOOKS) for name, hook in hooks.items()}


def examine(
    obj: object, owner: str, hooks: Mapping[str, Hook], require: type | None = None
) -> Findings:
    """Finds the listeners of `obj`, and collects its problems without raising."""
    found = Findings()
    if isinstance(obj, type):
        found.problems.append(f"it is a class. Pass an instance: {obj.__name__}().")
        return found
    priority = getattr(obj, "priority", 0)
    found.problems += _priority_problems(priority, hooks)
    present = False
    for name, hook in hooks.items():
        present |= getattr(obj, name, None) is not None
        if (method := _method_for(obj, hook)) is None:
            continue
        try:
            rank = priority.get(name, 0) if isinstance(priority, Mapping) else priority
            found.listeners[name] = Listener(owner, method, match_method(hook, method), rank)
        except SignatureMismatch as mismatch:
            found.problems.append(f"{name} {mismatch}. Expected: def {hook}")
    for name in dir(obj):
        if name not in hooks and _was_meant_for_a_hook(obj, name, hooks):
            fix = "If it is a helper, rename it; if it is your own hook, declare it with hooks=."
            found.unknown_hooks.append(f"{_names.complaint(name, hooks)} {fix}")
    if not present and not found.unknown_hooks:
        found.problems.append(f"it has no hook at all, such as def {HOOKS['on_train_start']}")
    found.problems += _state_problems(obj)
    if require is not None:
        found.problems += [
            f"{name} is required but missing. Expected: def {hooks[name]}"
            for name in missing_hooks(obj, require)
        ]
    return found


def _method_for(obj: object, hook: Hook) -> Any:
    """The object's method for a hook.

    It is None if the method is left out, switched off with None, or only the Protocol's no-op.
    """
    method = getattr(obj, hook.name, None)
    obj = getattr(method, "__self__", obj)  # It may be stored, and another callback's.
    for cls in type(obj).__mro__:
        if getattr(method, "__func__", None) is not hook.declaration:
            break
        if hook.name in vars(cls):  # A mixin may come after it.
            method = getattr(super(cls, obj), hook.name, None)
    return method


def _was_meant_for_a_hook(obj: object, name: str, hooks: Mapping[str, Hook]) -> bool:
    is_reserved = _names.is_reserved(name)
    if not is_reserved and _names.meant_hook(name, hooks) is None:
        return False
    member = inspect.getattr_static(obj, name, None)  # Reading a property could have effects.
    if inspect.ismemberdescriptor(member):
        member = getattr(obj, name, None)
    if not (callable(member) or isinstance(member, classmethod | functools.partialmethod)):
        return False
    is_field = name in getattr(obj, "__dataclass_fields__", ())
    if is_field or member is not inspect.getattr_static(type(obj), name, None):
        return _names.meant_by_stored(name, hooks, lambda hook: _method_for(obj, HOOKS[hook]))
    if is_reserved:
        return True
    from corehooks.core._bytecode import is_used

    if _method_for(obj, hooks[_names.meant_hook(name, hooks) or ""]) or is_used(type(obj), name):
        return False
    return not _names.may_be_a_helper(name, list(inspect.signature(getattr(obj, name)).parameters))


def _state_problems(obj: object) -> list[str]:
    methods = {name: getattr(obj, name, None) for name in STATE_METHODS}
    methods = {name: method for name, method in methods.items() if callable(method)}
    problems = ["it needs both state_dict and load_state_dict, or neither."] * (len(methods) == 1)
    for name, method in methods.items():
        try:
            if signature := own_signature(method):
                match_state_method(name, list(signature.parameters.values()))
        except SignatureMismatch as mismatch:
            problems.append(f"{name} {mismatch}.")
    return problems


def _priority_problems(priority: object, hooks: Mapping[str, Hook]) -> list[str]:
    by_hook = priority if isinstance(priority, Mapping) else {}
    values = list(by_hook.values()) if by_hook is priority else [priority]
    return [_names.priority_complaint(name, hooks) for name in by_hook if name not in hooks] + [
        f"priority must be a number, or a mapping from hook name to number, not {value!r}."
        for value in values
        if not isinstance(value, numbers.Real) or value != value
    ]
