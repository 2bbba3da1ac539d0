"""Check callback classes, or all those in a module, and list their hooks."""

from __future__ import annotations

import argparse
import ast
import contextlib
import functools
import importlib.util
import inspect
import sys
import zlib
from pathlib import Path
from types import ModuleType
from typing import Any

from corehooks._checks import nearest
from corehooks._config import import_dotted
from corehooks.cli._errors import UsageError, reporting
from corehooks.core import check
from corehooks.core._contract import HOOKS, Hook, misspelling


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("targets", nargs="+", metavar="module[:Name]", help="a file's path serves as a module")
    add("--hooks", metavar="module:Protocol", help="a Protocol with hooks of your own")


def run(arguments: argparse.Namespace) -> int:
    sys.path.insert(0, str(Path.cwd()))
    with reporting(TypeError):
        hooks = check.known_hooks(_load(arguments.hooks) if arguments.hooks else None)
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


def _load(target: str) -> Any:
    file, extension, rest = target.rpartition(".py")
    path = Path(file + extension).expanduser()
    names_a_file = extension and rest[:1] in ("", ":")
    if names_a_file and not (path.is_file() or Path(file).is_dir()):
        raise UsageError(f"there is no file {path}.")
    try:
        if not (names_a_file and path.is_file()):
            return import_dotted(target, target)
        module = _run_file(path)
    except SystemExit as ending:
        raise UsageError(
            f"{target} called sys.exit({ending.code!r}) when it was imported, so nothing was "
            "checked. Put that under if __name__ == '__main__'."
        ) from None
    try:
        return functools.reduce(getattr, rest[1:].split("."), module) if rest else module
    except AttributeError:
        raise UsageError(f"{path} has no {rest[1:]!r}.{nearest(rest[1:], vars(module))}") from None


def _run_file(path: Path) -> ModuleType:
    """This very file, under a name of its own: its stem may be that of a module already loaded."""
    path = path.resolve()
    if depth := _depth_of_relative_imports(path):
        return _import_from_package(path, depth)
    name = f"{path.stem}@{zlib.crc32(bytes(path)):x}".replace(".", "_")
    if name in sys.modules:
        return sys.modules[name]
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None and spec.loader is not None
    sys.modules[name] = module = importlib.util.module_from_spec(spec)
    loaded = set(sys.modules)
    # For its neighbours. It comes last, or a file called logging.py would hide Python's own.
    sys.path.append(str(path.parent))
    try:
        exec(compile(path.read_bytes(), path, "exec", dont_inherit=True), vars(module))
    except Exception as error:
        del sys.modules[name]
        raise UsageError(f"importing {path} failed with {error!r}.") from error
    finally:
        sys.path.pop()
        # The next file's neighbours may have the same names.
        for added in sys.modules.keys() - loaded:
            if Path(getattr(sys.modules[added], "__file__", None) or "").parent == path.parent:
                del sys.modules[added]
    return module


def _depth_of_relative_imports(path: Path) -> int:
    """The most dots that one of the file's imports starts with."""
    with contextlib.suppress(SyntaxError, ValueError):  # Running it reports these.
        nodes = ast.walk(ast.parse(path.read_bytes()))
        return max((node.level for node in nodes if isinstance(node, ast.ImportFrom)), default=0)
    return 0


def _import_from_package(path: Path, depth: int) -> ModuleType:
    """Imports the file under its dotted name, so that its relative imports work."""
    top = path.parents[min(depth, len(path.parents)) - 1]  # It need not have an __init__.py.
    while (top.parent / "__init__.py").is_file():
        top = top.parent
    name = ".".join(path.relative_to(top.parent).with_suffix("").parts).removesuffix(".__init__")

    def of_that_package() -> list[str]:
        return [each for each in sys.modules if each.partition(".")[0] == top.name]

    # Another package of the same name, as from an earlier target, stands aside meanwhile.
    is_loaded = str(top) in getattr(sys.modules.get(top.name), "__path__", ())
    aside = {} if is_loaded else {each: sys.modules.pop(each) for each in of_that_package()}
    sys.path.insert(0, str(top.parent))
    sys.path.append(str(path.parent))  # For neighbours that it imports as a script would.
    try:
        return importlib.import_module(name)
    except Exception as error:
        raise UsageError(f"importing {path} as {name} failed with {error!r}.") from error
    finally:
        sys.path.remove(str(top.parent))
        sys.path.remove(str(path.parent))
        if aside:
            for each in of_that_package():
                del sys.modules[each]
            sys.modules.update(aside)


def _callbacks(target: str, hooks: dict[str, Hook]) -> list[tuple[str, Any]]:
    loaded = _load(target)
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
