"""What a function's code does, where its signature does not tell. Few callbacks need this.

Bytecode is the only witness: source may be missing, as in a notebook. Without this module, a
decorated hook whose body never runs would pass the check.
"""

from __future__ import annotations

import contextlib
import dis
import functools
import inspect
from types import CodeType, FunctionType

_WRAPPERS = (
    *(property, staticmethod, classmethod, type(functools.cache(len))),
    *(functools.cached_property, functools.partialmethod, functools.singledispatchmethod),
)


def is_used(cls: type, name: str) -> bool:
    """Whether any other member of the class mentions the method, or holds it."""
    method, seen = inspect.getattr_static(cls, name), set()
    waiting = [each for base in cls.__mro__ for key, each in vars(base).items() if key != name]
    for each in waiting:
        if each is method or (isinstance(each, str) and each == name):
            return True
        if id(each) in seen:
            continue
        seen.add(id(each))
        if isinstance(each, CodeType):
            waiting += [*each.co_names, *each.co_consts]
        elif isinstance(each, FunctionType):
            waiting += [each.__code__, *_closed_over(each).values()]
        elif isinstance(each, tuple | list):
            waiting += each
        elif isinstance(each, _WRAPPERS):
            waiting += [getattr(each, inner, None) for inner in ("fget", "func", "__wrapped__")]
    return False


def passed_on_to(wrapper: object) -> FunctionType | None:
    """The function that a wrapper calls with just its own arguments, or None."""
    if not isinstance(wrapper, FunctionType) or wrapper.__defaults__:
        return None
    named, star, stars = inspect.getargs(wrapper.__code__)
    if not star or wrapper.__code__.co_kwonlyargcount:
        return None
    arguments = ", ".join([*named, f"*{star}", *([f"**{stars}"] if stars else [])])
    instructions = _instructions(wrapper)
    for name, inner in _closed_over(wrapper).items():
        plain = _instructions(eval(f"lambda {name}: lambda {arguments}: {name}({arguments})")(None))
        call = plain[plain.index(f" {name} ") : plain.index(" RETURN_VALUE ")]
        # A result that it uses itself, as by asyncio.run, is not passed on.
        is_consumed = f"{call} CALL" in instructions or f"{call} PRECALL" in instructions
        returns_nothing = instructions.count(" RETURN_VALUE ") == instructions.count(
            " LOAD_CONST RETURN_VALUE "
        )
        is_consumed |= returns_nothing and f"{call} POP_TOP" not in instructions
        others = instructions.replace(call, " ").split()
        if call in instructions and not is_consumed and {name, star, stars}.isdisjoint(others):
            return inner
    return None


def _instructions(function: FunctionType) -> str:
    """The function's instructions, each as the names that it touches or else as its own name."""
    instructions: list[str] = []
    for each in dis.get_instructions(function):
        if each.opcode in (*dis.haslocal, *dis.hasfree):
            instructions += each.argval if isinstance(each.argval, tuple) else [each.argval]
        else:
            instructions.append(each.opname)
    return f" {' '.join(instructions)} "


def _closed_over(function: FunctionType) -> dict[str, FunctionType]:
    found = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # The variable has no value yet.
            if isinstance(cell.cell_contents, FunctionType):
                found[name] = cell.cell_contents
    return found
