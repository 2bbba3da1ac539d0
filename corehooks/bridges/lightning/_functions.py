"""Plain functions as Lightning's own hooks."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any

import lightning.pytorch as pl

from corehooks.callbacks._binding import MODEL, RUN, Binding
from corehooks.callbacks._compiling import Compiler
from corehooks.core import _checks
from corehooks.core.check import CallbackError


def _lightning_hooks() -> dict[str, inspect.Signature]:
    functions = inspect.getmembers(pl.Callback, inspect.isfunction)
    signatures = {name: inspect.signature(function) for name, function in functions}
    return {name: each for name, each in signatures.items() if "pl_module" in each.parameters}


class ModelCallback(pl.Callback):  # type: ignore[misc]
    """`ModelCallback(on_train_start=function, ...)`, for any hook of Lightning's own.

    Functions are bound as those of `FunctionCallback` are. `trainer` is Lightning's.
    """

    def __init__(self, **functions: Callable[..., object] | None) -> None:
        self._signatures = _lightning_hooks()
        self._compiler = Compiler(steps_only=True)
        self._bindings: dict[str, Binding] = {}
        names = {hook: list(each.parameters)[1:] for hook, each in self._signatures.items()}
        elsewhere = {name for parameters in names.values() for name in parameters}
        for hook, function in functions.items():
            if hook not in names:
                raise CallbackError(
                    f"{hook} is no hook of Lightning's.{_checks.nearest(hook, names, 0)}"
                )
            if function is not None:
                self._bindings[hook] = Binding(hook, function, names[hook], elsewhere)
        for hook in (*self._bindings, "teardown", "on_exception"):
            setattr(self, hook, functools.partial(self._call, hook))

    def _call(self, hook: str, /, *args: Any, **kwargs: Any) -> None:
        try:
            if binding := self._bindings.get(hook):
                bound = self._signatures[hook].bind(self, *args, **kwargs)
                bound.apply_defaults()
                model, trainer = bound.arguments["pl_module"], bound.arguments["trainer"]
                result = binding({**bound.arguments, MODEL: model, RUN: trainer})
                self._compiler.take_result(hook, model, result)
        finally:
            if hook in ("teardown", "on_exception"):
                self._compiler.undo()
