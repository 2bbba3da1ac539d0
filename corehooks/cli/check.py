"""Check callback classes, or all those in a module, package or folder, and list their hooks."""

from __future__ import annotations

import argparse
import contextlib
import inspect
import re
from pathlib import Path
from types import ModuleType
from typing import Any

from corehooks.cli._errors import UsageError, reporting
from corehooks.cli._loading import files_of, load, load_file
from corehooks.core import _names, check
from corehooks.core._contract import HOOKS, Hook
from corehooks.core._group import Group


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("targets", nargs="+", metavar="module[:Name]", help="or a file, a package or a folder")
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
    """Each class by its name, and the error of each of a folder's files that does not import."""
    loaded = None if Path(target).is_dir() else load(target)
    if not (loaded is None or isinstance(loaded, ModuleType)):
        return [(target, loaded)]
    modules = [loaded] if loaded else []
    found: dict[Any, str] = {}
    for folder in getattr(loaded, "__path__", ()) if loaded else [target]:
        for path in _files_with_callbacks(Path(folder)):
            try:
                modules.append(load_file(path))
            except UsageError as error:
                found[error] = str(path)
    for module in modules:
        for name, member in vars(module).items():
            is_own = isinstance(member, type) and f"{member.__module__}.".startswith(
                f"{module.__name__}."
            )
            if is_own and _is_callback(member, hooks):
                found.setdefault(member, f"{module.__name__.partition('@')[0]}:{name}")
    if not found:
        raise UsageError(f"{target} defines no class with a hook. Name one as module:Name.")
    return [(name, candidate) for candidate, name in found.items()]


def _files_with_callbacks(folder: Path) -> list[Path]:
    """The files that seem to define a callback, or a subclass of their classes.

    Importing runs a file.
    """
    texts = {path: path.read_bytes() for path in files_of(folder)}
    names: dict[Path, list[bytes]] = {}
    heirs: dict[bytes, list[Path]] = {}
    for path, text in texts.items():
        classes = re.findall(rb"(?m)^class (\w+)([^:]*)", text)
        names[path] = [name for name, _ in classes]
        for base in (base for _, bases in classes for base in re.findall(rb"\w+", bases)):
            heirs.setdefault(base, []).append(path)
    chosen = [path for path, text in texts.items() if _may_define_a_callback(text)]
    for path in chosen:  # It grows.
        chosen += [heir for name in names[path] for heir in heirs.pop(name, ())]
    return sorted(set(chosen))


def _may_define_a_callback(text: bytes) -> bool:
    methods = (name.decode() for name in re.findall(rb"(?m)^[ \t]+(?:async )?def (\w+)", text))
    has_hook = any(name.startswith("on_") or _names.meant_hook(name, HOOKS) for name in methods)
    return (
        has_hook
        or re.search(rb"(?m)^(@[\w.]*callback|class \w+(\[.*\])?\(.*Callback)", text) is not None
    )


def _is_callback(cls: type, hooks: dict[str, Hook]) -> bool:
    packages = {base.__module__.partition(".")[0] for base in cls.__mro__}
    if getattr(cls, "_is_protocol", False) or issubclass(cls, Group):
        return False
    if hasattr(cls, check.MARK):
        return _has_hook(cls, hooks) or not cls.__subclasses__()
    return packages.isdisjoint(_names.OTHER_TRAINERS) and _has_hook(cls, hooks)


def _has_hook(cls: type, hooks: dict[str, Hook]) -> bool:
    """Whether the class has a hook, or a method that was meant for a hook."""
    names = (name for name in dir(cls) if name in hooks or _names.is_reserved(name))
    meant = (name for name in names if name in hooks or _names.meant_hook(name, hooks))
    return any(callable(getattr(cls, name, None)) for name in meant)


def _examine(candidate: Any, name: str, hooks: dict[str, Hook]) -> check.Findings:
    """Examines a class, without running its constructor unless that sets its hooks."""
    if isinstance(candidate, UsageError):
        return check.Findings(problems=[str(candidate)])
    try:
        if not isinstance(candidate, type):
            return check.examine(candidate, name, hooks)
        concrete = candidate
        if inspect.isabstract(candidate):
            concrete = type(candidate.__name__, (candidate,), {})
            concrete.__abstractmethods__ = frozenset()  # type: ignore[attr-defined]
        found = check.examine(object.__new__(concrete), name, hooks)
        if not _has_hook(candidate, hooks):
            with contextlib.suppress(TypeError):  # It needs arguments.
                found = check.examine(concrete(), name, hooks)
    except (Exception, SystemExit) as error:
        return check.Findings(problems=[f"it could not be examined: {error!r}. Name an instance."])
    return found
