"""Compares a module's signatures with tests/public/released, which has those of the last manual.

Programs rely on each line there. Add names, or optional parameters at the end.
"""

import hashlib
import inspect
import re
from importlib import import_module

from tests.helpers import ROOT

RECORDS = ROOT / "tests/public/released"
RELEASED = "e14083dd0aefdb95"  # The records' hash, which only a release may replace.
# Defaults that have changed since, each with its upgrade step in CHANGELOG.md.
CHANGED = {"apply_at_end=False": "apply_at_end=None", "mode='min'": "mode=None"}
DUNDERS = {"__init__", "__call__", "__enter__", "__exit__"}
DUNDERS |= {"__getitem__", "__iter__", "__len__", "__contains__"}


class Text(str):
    __repr__ = str.__str__


def signature(function, released=None):
    """Without annotations and addresses, which differ from one Python to the next.

    With a `released` line, also without new parameters that a caller of that cannot notice.
    """

    def bare(parameter):
        default = parameter.default
        if inspect.isfunction(default):
            default = Text("...")
        elif inspect.isclass(default) and default is not parameter.empty:
            default = Text(default.__name__)
        return parameter.replace(annotation=parameter.empty, default=default)

    def is_new(parameter):
        known = released is None or re.search(rf"[( *]{parameter.name}[=,)]", released)
        return not known and parameter.default is not parameter.empty

    parameters = list(map(bare, inspect.signature(function).parameters.values()))
    positional = [each for each in parameters if each.kind <= each.VAR_POSITIONAL]
    rest = [each for each in parameters[len(positional) :] if not is_new(each)]
    while positional and is_new(positional[-1]):
        positional.pop()
    return str(inspect.Signature(positional + rest))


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


def entries_of(name, value):
    yield name, value
    for key, member in members(value).items() if inspect.isclass(value) else ():
        yield from entries_of(f"{name}.{key}", member)


def entries(module_name):
    module = import_module(module_name)
    return dict(
        entry for name in module.__all__ for entry in entries_of(name, getattr(module, name))
    )


def line_of(name, value, released=None):
    return f"{name}{signature(value, released)}" if inspect.isfunction(value) else name


def broken(released, now):
    """The released lines that no longer hold."""
    named = {line.partition("(")[0]: line for line in released}
    return [old for n, old in named.items() if n not in now or line_of(n, now[n], old) != old]


def assert_surface_is_as_recorded(module_name):
    records = "".join(file.read_text() for file in sorted(RECORDS.iterdir()))
    assert hashlib.sha256(records.encode()).hexdigest()[:16] == RELEASED
    released = (RECORDS / f"{module_name}.txt").read_text()
    for old, new in CHANGED.items():
        released = released.replace(old, new)
    assert (lost := broken(released.splitlines(), entries(module_name))) == [], lost
