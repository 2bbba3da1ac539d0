"""What a hook's signature demands of a callback's. The checker and the mypy plugin share this."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from inspect import Parameter
from typing import Any

from corehooks.core.protocols import AllHooks

_POSITIONAL = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)
STATE_METHODS = ("state_dict", "load_state_dict")


@dataclass(frozen=True)
class Hook:
    """A hook's name, its parameters, and the Protocol's method that declares it."""

    name: str
    parameters: tuple[str, ...]
    declaration: Callable[..., Any]

    @classmethod
    def declared_as(cls, name: str, method: Callable[..., Any]) -> Hook:
        parameters = list(inspect.signature(method).parameters.values())[1:]
        if any(parameter.kind not in _POSITIONAL for parameter in parameters):
            raise TypeError(
                f"{method.__qualname__} cannot be a hook: hooks are called by position, "
                "so they declare no *args, **kwargs or keyword-only parameters."
            )
        return cls(name, tuple(each.name for each in parameters), method)

    @property
    def defaults(self) -> tuple[Any, ...]:
        return inspect.unwrap(self.declaration).__defaults__ or ()

    @property
    def effect(self) -> Callable[..., None] | None:
        """The function that updates the Run at this hook, if setting `iteration` is not enough."""
        return getattr(self.declaration, "effect_on_run", None)

    @functools.cached_property
    def defaults_by_name(self) -> dict[str, Any]:
        return dict(zip(reversed(self.parameters), reversed(self.defaults), strict=False))

    def __str__(self) -> str:
        defaults = self.defaults_by_name
        listed = [f"{n}={defaults[n]!r}" if n in defaults else n for n in self.parameters]
        return f"{self.name}({', '.join(['self', *listed])})"


@functools.cache
def hooks_of(protocol: type) -> Mapping[str, Hook]:
    """The hooks that a Protocol declares or inherits: all of its public methods."""
    if not isinstance(protocol, type):
        raise TypeError(f"Expected a Protocol class that declares hooks, not {protocol!r}.")
    hooks = {}
    for cls in protocol.__mro__:
        for name, member in vars(cls).items():
            public = not name.startswith("_") and name not in STATE_METHODS
            if public and name not in hooks and inspect.isfunction(member):
                hooks[name] = Hook.declared_as(name, member)
    if not hooks:
        raise TypeError(f"{protocol.__name__} declares no hooks. Give it a method for each.")
    return hooks


HOOKS = hooks_of(AllHooks)
# In the wrong place, these suggest a mix-up. Not so "step", which is a common name for `iteration`.
CONTRACT_NAMES = {name for hook in HOOKS.values() for name in hook.parameters} - {"step"}
_SYNONYMS = {"data", "data_batch"}
_OF_OTHER_TRAINERS = {"Lightning": ["trainer", "pl_module"], "Hugging Face": ["args", "state"]}
RETURNS_A_VALUE = "returns a value, which would be dropped"


class SignatureMismatch(Exception):
    """Says why a signature cannot take a hook's arguments."""


def match_signature(hook: str, passed: Sequence[str], parameters: Sequence[Parameter]) -> int:
    """Checks a method's parameters against a hook's, and returns how many go by position."""
    positional = [each for each in parameters if each.kind in _POSITIONAL]
    keyword_only = [each for each in parameters if each.kind is Parameter.KEYWORD_ONLY]
    keywords = {each.name for each in keyword_only}
    kinds = {each.kind for each in parameters}
    for trainer, names in _OF_OTHER_TRAINERS.items():
        if hook in HOOKS and [each.name for each in positional[:2]] == names:
            raise SignatureMismatch(
                f"has the parameters of a {trainer} hook, and would get other things in them"
            )
    for parameter, expected in zip(positional, passed, strict=False):
        name = parameter.name
        known = name in passed or (hook in HOOKS and name in CONTRACT_NAMES)
        if known and name != expected and {name, expected} != _SYNONYMS:
            raise SignatureMismatch(f"has {name!r} in the place of {expected!r}")
        if expected in keywords:
            raise SignatureMismatch(f"takes {expected!r} twice, also as {name!r}")
    if late := [each.name for each in positional[len(passed) :] if each.name in passed]:
        intruder = positional[passed.index(late[0])].name
        raise SignatureMismatch(f"has {intruder!r} in the place of {late[0]!r}")

    by_position = min(len(positional), len(passed))
    if Parameter.VAR_POSITIONAL in kinds:
        while by_position < len(passed) and passed[by_position] not in keywords:
            by_position += 1
    by_keyword = passed[by_position:]
    extra = positional[by_position:] + [p for p in keyword_only if p.name not in by_keyword]
    if unfilled := [each.name for each in extra if each.default is Parameter.empty]:
        raise SignatureMismatch(f"requires {unfilled[0]!r}, which the hook does not pass")
    untaken = [name for name in by_keyword if name not in keywords]
    if untaken and Parameter.VAR_KEYWORD not in kinds:
        raise SignatureMismatch(f"does not take {untaken[0]!r}")
    return by_position


def match_state_method(name: str, parameters: Sequence[Parameter]) -> None:
    passed = ["state"] if name == "load_state_dict" else []
    if match_signature(name, passed, parameters) < len(passed):
        raise SignatureMismatch("does not take 'state' by position")
