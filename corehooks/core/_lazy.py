"""Loads a package's public names on first use, so that the mypy plugin imports no torch."""

from __future__ import annotations

import ast
from importlib import import_module
from typing import Any


def load_lazily(namespace: dict[str, Any]) -> None:
    """Gives a package the names that it imports under `TYPE_CHECKING`, and their `__all__`."""
    package = namespace["__name__"]
    tree = ast.parse(namespace["__loader__"].get_source(package))
    statements = (line for block in tree.body if isinstance(block, ast.If) for line in block.body)
    imports = [line for line in statements if isinstance(line, ast.ImportFrom)]
    homes = {alias.name: str(line.module) for line in imports for alias in line.names}

    def load(name: str) -> Any:
        if name not in homes:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        if homes[name] == package:
            return import_module(f"{package}.{name}")
        namespace[name] = getattr(import_module(homes[name]), name)
        return namespace[name]

    namespace["__all__"] = [name for name, home in homes.items() if home != package]
    namespace["__getattr__"] = load
    namespace["__dir__"] = lambda: [*homes, *namespace.keys() & {"__version__"}]
