"""Imports what an argument names: `module`, `module:Name`, `file.py` or `file.py:Name`."""

from __future__ import annotations

import ast
import contextlib
import functools
import importlib.util
import sys
import zlib
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

from corehooks.cli._errors import UsageError
from corehooks.core._checks import nearest
from corehooks.core._config import import_dotted


def load(target: str) -> Any:
    _search_working_folder()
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


def files_of(folder: Path) -> Iterator[Path]:
    """The folder's Python files, but for hidden files and the files of environments."""
    for path in sorted(folder.iterdir()):
        if path.name.startswith(".") or path.name == "__main__.py":
            continue
        if path.is_file() and path.suffix == ".py":
            yield path
        elif path.is_dir() and not path.is_symlink() and not _is_environment(path):
            yield from files_of(path)


def _is_environment(folder: Path) -> bool:
    return any((folder / sign).exists() for sign in ("pyvenv.cfg", "conda-meta"))


def load_file(path: Path) -> ModuleType:
    """Imports one of a folder's files, as a part of its package if it is in one."""
    _search_working_folder()
    try:
        if (path.parent / "__init__.py").is_file():
            return _import_from_package(path.resolve(), 1)
        return _run_file(path)
    except SystemExit as ending:
        raise UsageError(f"{path} called sys.exit({ending.code!r}) when it was imported.") from None


def _search_working_folder() -> None:
    if str(Path.cwd()) not in sys.path:  # As under `python -m`.
        sys.path.insert(0, str(Path.cwd()))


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
