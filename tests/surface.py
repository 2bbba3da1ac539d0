"""Lists a module's public names and signatures, to compare with the record in tests/public.

Programs rely on each recorded line. Add lines, or optional parameters at the end; remove nothing.
"""

import inspect
from importlib import import_module

from tests.helpers import ROOT

DUNDERS = {"__init__", "__call__", "__enter__", "__exit__"}
DUNDERS |= {"__getitem__", "__iter__", "__len__", "__contains__"}


class Text(str):
    __repr__ = str.__str__


def signature(function):
    """Without annotations and addresses, which differ from one Python to the next."""

    def bare(parameter):
        default = parameter.default
        if inspect.isfunction(default):
            default = Text("...")
        return parameter.replace(annotation=parameter.empty, default=default)

    return str(inspect.Signature(map(bare, inspect.signature(function).parameters.values())))


def members(kind):
    """A base that is exported has lines of its own, and a host's base is not ours to keep."""
    found = {}
    for base in reversed(kind.__mro__):
        exported = base is not kind and base.__name__ in import_module("corehooks").__all__
        if base.__module__.startswith("corehooks") and not exported:
            found |= dict.fromkeys(inspect.get_annotations(base)) | vars(base)
    if getattr(kind, "_is_protocol", False):
        found.pop("__init__", None)  # Put there by typing.
    return {name: found[name] for name in sorted(found) if name[0] != "_" or name in DUNDERS}


def lines_of(name, value):
    if inspect.isfunction(value):
        return [f"{name}{signature(value)}"]
    if not inspect.isclass(value):
        return [name]
    inner = [lines_of(f"{name}.{key}", member) for key, member in members(value).items()]
    return [name, *(line for lines in inner for line in lines)]


def surface(module_name):
    module = import_module(module_name)
    return [line for name in module.__all__ for line in lines_of(name, getattr(module, name))]


def assert_surface_is_as_recorded(module_name):
    recorded = (ROOT / "tests/public" / f"{module_name}.txt").read_text().splitlines()
    assert surface(module_name) == recorded
