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
    """The function that it calls with just its own arguments. `wraps` does not promise that."""
    if not isinstance(wrapper, FunctionType) or wrapper.__defaults__:
        return None
    named, star, stars = inspect.getargs(wrapper.__code__)
    if not star or wrapper.__code__.co_kwonlyargcount:
        return None
    arguments = ", ".join([*named, f"*{star}", *([f"**{stars}"] if stars else [])])
    steps = _steps(wrapper)
    for name, inner in _closed_over(wrapper).items():
        plain = _steps(eval(f"lambda {name}: lambda {arguments}: {name}({arguments})")(None))
        call = plain[plain.index(f" {name} ") : plain.index(" RETURN_VALUE ")]
        # A result that it uses itself, as by asyncio.run, is not passed on.
        is_consumed = f"{call} CALL" in steps or f"{call} PRECALL" in steps
        returns_nothing = steps.count(" RETURN_VALUE ") == steps.count(" LOAD_CONST RETURN_VALUE ")
        is_consumed |= returns_nothing and f"{call} POP_TOP" not in steps
        others = steps.replace(call, " ").split()
        if call in steps and not is_consumed and {name, star, stars}.isdisjoint(others):
            return inner
    return None


def _steps(function: FunctionType) -> str:
    """The function's instructions, each as the names that it touches or else as its own name."""
    steps: list[str] = []
    for each in dis.get_instructions(function):
        if each.opcode in (*dis.haslocal, *dis.hasfree):
            steps += each.argval if isinstance(each.argval, tuple) else [each.argval]
        else:
            steps.append(each.opname)
    return f" {' '.join(steps)} "


def _closed_over(function: FunctionType) -> dict[str, FunctionType]:
    found = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # The variable has no value yet.
            if isinstance(cell.cell_contents, FunctionType):
                found[name] = cell.cell_contents
    return found
