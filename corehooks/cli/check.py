"""Check callback classes, or all those in a module, and list their hooks."""

from __future__ import annotations

import argparse
import contextlib
import inspect
from types import ModuleType
from typing import Any

from corehooks.cli._errors import UsageError, reporting
from corehooks.cli._loading import load
from corehooks.core import check
from corehooks.core._contract import HOOKS, Hook, misspelling


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("targets", nargs="+", metavar="module[:Name]", help="a file's path serves as a module")
    add("--hooks", metavar="module:Protocol", help="a Protocol with hooks of your own")


def run(arguments: argparse.Namespace) -> int:
    with reporting(TypeError):
        hooks = check.known_hooks(load(arguments.hooks) if arguments.hooks else None)
        callbacks = [each for target in arguments.targets for each in _callbacks(target, hooks)]
    failed = 0
    for name, candidate in callbacks:
        own_hooks = check.known_hooks(check.marked_hooks(candidate)) | hooks
        found = _examine(candidate, name, own_hooks)
        problems = found.problems + found.unknown_hooks
        failed += bool(problems)
        print(f"{name}: {'FAILED' if problems else 'ok'}")
        for line in (*found.listeners, *(f"error: {problem}" for problem in problems)):
            print(f"  {line}")
    print(f"{len(callbacks)} checked, {failed} with problems")
    return 1 if failed else 0


def _callbacks(target: str, hooks: dict[str, Hook]) -> list[tuple[str, Any]]:
    loaded = load(target)
    if not isinstance(loaded, ModuleType):
        return [(target, loaded)]
    found = [
        (f"{loaded.__name__.partition('@')[0]}:{name}", member)
        for name, member in vars(loaded).items()
        if isinstance(member, type)
        and f"{member.__module__}.".startswith(f"{loaded.__name__}.")
        and not getattr(member, "_is_protocol", False)
        and (
            hasattr(member, check.MARK) or any(_is_hook_like(member, n, hooks) for n in dir(member))
        )
    ]
    if not found:
        raise UsageError(f"{target} defines no class with a hook. Name one as {target}:Name.")
    return found


def _is_hook_like(cls: type, name: str, hooks: dict[str, Hook]) -> bool:
    return bool(name in hooks or misspelling(name, HOOKS)) and callable(getattr(cls, name, None))


def _examine(candidate: Any, name: str, hooks: dict[str, Hook]) -> check.Findings:
    """A class is examined without running its constructor, unless that is what sets its hooks."""
    try:
        if not isinstance(candidate, type):
            return check.examine(candidate, name, hooks)
        concrete = candidate
        if inspect.isabstract(candidate):
            concrete = type(candidate.__name__, (candidate,), {})
            concrete.__abstractmethods__ = frozenset()  # type: ignore[attr-defined]
        found = check.examine(object.__new__(concrete), name, hooks)
        if not any(_is_hook_like(candidate, each, hooks) for each in dir(candidate)):
            with contextlib.suppress(TypeError):  # It needs arguments.
                found = check.examine(concrete(), name, hooks)
    except (Exception, SystemExit) as error:
        return check.Findings(problems=[f"it could not be examined: {error!r}. Name an instance."])
    return found
