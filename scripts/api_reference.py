"""Prints docs/api.md, from the docstrings. `make docs` writes it."""

import inspect
import re
import sys
from collections.abc import Collection, Iterator
from importlib import import_module
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from corehooks._torch.optimizers import OptimizerInterface
from corehooks.core._contract import HOOKS
from corehooks.core._group import ForgetsRuns
from corehooks.run._protocols import (
    ClipsGradients,
    GroupOfRun,
    OwnsWeights,
    RanksCheckpoints,
    SharedRun,
    WrapsHooks,
)

MODULES = ("corehooks", "corehooks.callbacks", "corehooks.ops", "corehooks.testing")
BRIDGES = tuple(f"corehooks.bridges.{name}" for name in ("cosmos", "hf", "lightning", "olmo"))
TRAINERS = ("lightning", "transformers", "olmo_core")
HEADING = """# API reference

`make docs` makes this page from the docstrings. The `On...` Protocols have one [hook](hooks.md)
each. [Other trainers](hosts/README.md) shows how to use the bridges. Each takes the arguments of
[`CallbackGroup`](#callbackgroup), and has its group as `.callbacks`.
"""


# What the parts of corehooks ask of each other is declared in these, and may change.
INTERFACES = (
    *(OwnsWeights, RanksCheckpoints, ClipsGradients, ForgetsRuns, WrapsHooks),
    *(GroupOfRun, SharedRun, OptimizerInterface),
)


class Text(str):
    __repr__ = str.__str__


class EmptyTrainers:
    """An importer that makes each name in the trainers' packages an empty class.

    The trainers cannot all share one environment, and only our own docstrings are wanted.
    """

    def find_spec(self, name: str, path: object, target: object = None) -> ModuleSpec | None:
        is_trainer = name.partition(".")[0] in TRAINERS
        return ModuleSpec(name, self, is_package=True) if is_trainer else None

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        def empty_class(name: str) -> type:
            if name.startswith("__"):
                raise AttributeError(name)
            return type(name, (), {})

        vars(module)["__getattr__"] = empty_class


def import_bridges() -> list[ModuleType]:
    before = set(sys.modules)
    sys.meta_path.insert(0, importer := EmptyTrainers())
    try:
        return [import_module(name) for name in BRIDGES]
    finally:  # Nothing that was built on the empty classes may stay importable.
        sys.meta_path.remove(importer)
        for name in sys.modules.keys() - before:
            if name.startswith((*TRAINERS, *BRIDGES[1:])):
                del sys.modules[name]


def call_of(name: str, function: Any) -> str:
    def bare(parameter: inspect.Parameter) -> inspect.Parameter:
        default = parameter.default
        if inspect.isfunction(default):
            default = Text("...")
        elif inspect.isclass(default) and default is not parameter.empty:
            default = Text(default.__name__)
        return parameter.replace(annotation=parameter.empty, default=default)

    if not inspect.isfunction(function):
        return name
    parameters = inspect.signature(function).parameters.values()
    return f"{name}{inspect.Signature([bare(each) for each in parameters if each.name != 'self'])}"


def text_of(name: str, documented: Any) -> str:
    """The entries under Args and Attributes become a list."""
    if not documented.__doc__:
        raise SystemExit(f"{name} has no docstring.")
    text = re.sub(r"\n {8}", " ", inspect.cleandoc(documented.__doc__))
    return re.sub(
        r"(?m)^ {4}(\w+(?:, \w+)*):",
        r"- `\1`:",
        re.sub(r"(?m)^(Args|Attributes):$", r"\1:\n", text),
    )


def internal_names(members: Collection[str]) -> set[str]:
    """The names of each interface that a class with these members has in whole."""
    found: set[str] = set()
    for interface in INTERFACES:
        ours = (base for base in interface.__mro__ if base.__module__.startswith("corehooks"))
        names = {name for base in ours for name in vars(base) if not name.startswith("_")}
        if names.issubset(members):
            found |= names
    return found - {"load_state_dict"}


def section_of(name: str, value: Any) -> Iterator[str]:
    is_class = inspect.isclass(value)
    is_protocol = getattr(value, "_is_protocol", False)
    bases = [
        base for base in getattr(value, "__mro__", ()) if base.__module__.startswith("corehooks")
    ]
    members = {key: each for base in reversed(bases) for key, each in vars(base).items()}
    maker = None if is_protocol else members.get("__init__") if is_class else value
    yield f"### {name}\n\n`{call_of(name, maker)}`\n\n{text_of(name, value)}\n"
    hidden = {*HOOKS, *internal_names(members)}
    for key, member in members.items():
        is_method = inspect.isfunction(member) or isinstance(member, property)
        # Most of a bridge's methods are its trainer's hooks, which no user calls.
        if value.__module__.startswith("corehooks.bridges") and is_method:
            function = getattr(member, "fget", member)
            is_ours = function.__module__.startswith("corehooks.bridges")
            is_method = is_ours and member.__doc__ and not key.startswith("on_")
        if is_method and not key.startswith("_") and key not in hidden:
            dotted = f"{name}.{key}"
            yield f"#### `{call_of(dotted, member)}`\n\n{text_of(dotted, member)}\n"


def lines() -> Iterator[str]:
    yield HEADING
    for module in (*map(import_module, MODULES), *import_bridges()):
        yield f"## {module.__name__}\n"
        for name in sorted(module.__all__, key=str.lower):
            value = getattr(module, name)
            if (inspect.isclass(value) or inspect.isfunction(value)) and not re.match(
                "On[A-Z]", name
            ):
                yield from section_of(name, value)


if __name__ == "__main__":
    print("\n".join(lines()), end="")
