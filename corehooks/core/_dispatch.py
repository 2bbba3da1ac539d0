"""Compiles a hook's listeners into one function that calls them in a straight line.

Only names from Protocols and fixed text reach the generated source; the rest are its globals.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from corehooks.core._contract import HOOKS, Hook
from corehooks.core.check import Listener

LATER_FAILURE = "Then came"
StandIns = Mapping[str, Callable[[Any], object]]


def compile_hook(
    hook: Hook, listeners: Sequence[Listener], run: Any, stand_ins: StandIns | None = None
) -> Callable[..., None]:
    """Returns a function that updates the Run, and then calls each listener in order.

    `stand_ins` has, by parameter, a function of the optimizer that makes what replaces None.
    """

    def name_the_callback(error: BaseException) -> None:
        assert error.__traceback__ is not None
        owner = listeners[error.__traceback__.tb_lineno - first_call_line].owner
        add_note(error, f"Raised by callback {owner!r} in {hook.name}.")

    namespace: dict[str, Any] = {"_run": run, "_name": name_the_callback, "_effect": hook.effect}
    parameters = ", ".join(hook.parameters)
    if hook.effect:
        first = f"_effect(_run, {parameters})"
    elif hook.name in HOOKS and "iteration" in hook.parameters:
        first = "if iteration: _run.iteration = iteration"  # An omitted one is 0.
    else:
        first = "pass"
    lines = [f"def {hook.name}({parameters}):", f"    {first}"]
    if listeners:
        for name, make in (stand_ins or {}).items():
            if hook.name in HOOKS and name in hook.parameters:
                namespace[f"_make_{name}"] = make
                lines.append(f"    if {name} is None: {name} = _make_{name}(optimizer)")
        lines.append("    try:")
        first_call_line = len(lines) + 1
        for index, listener in enumerate(listeners):
            namespace[f"_listener_{index}"] = listener.method
            positional = hook.parameters[: listener.by_position]
            keywords = [f"{name}={name}" for name in hook.parameters[listener.by_position :]]
            lines.append(f"        _listener_{index}({', '.join([*positional, *keywords])})")
        lines += ["    except Exception as _error:", "        _name(_error)", "        raise"]
    exec(compile("\n".join(lines), f"<corehooks {hook.name}>", "exec"), namespace)
    function: Callable[..., None] = namespace[hook.name]
    function.__defaults__ = hook.defaults
    function.__doc__ = hook.declaration.__doc__
    return function


def compile_for_all(hook: Hook, listeners: Sequence[Listener], run: Any) -> Callable[..., None]:
    """Like `compile_hook`, but a listener that raises does not keep the others from their turn."""
    check_arguments = compile_hook(hook, [], run)
    calls = [compile_hook(hook, [listener], run) for listener in listeners]

    def dispatch(*args: Any, **kwargs: Any) -> None:
        check_arguments(*args, **kwargs)
        first = None
        for call in calls:
            try:
                call(*args, **kwargs)
            except BaseException as error:
                if first is None:
                    first = error
                else:
                    note_failure(first, error)
        if first is not None:
            raise first

    return dispatch


def add_note(error: BaseException, note: str) -> None:
    # BaseException.add_note needs Python 3.11, and fails on a frozen dataclass.
    vars(error)["__notes__"] = [*getattr(error, "__notes__", ()), note]


def note_failure(error: BaseException, later: BaseException) -> None:
    """Adds a note to `error` about one that was raised while it was being handled."""
    if later is not error:
        add_note(error, " ".join([f"{LATER_FAILURE} {later!r}.", *getattr(later, "__notes__", ())]))
