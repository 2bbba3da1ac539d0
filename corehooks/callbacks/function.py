"""A callback made of plain functions."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from typing import Any

from corehooks.callbacks._binding import MODEL, RUN, Binding
from corehooks.callbacks._compiling import Compiler
from corehooks.core import _checks
from corehooks.core._contract import CONTRACT_NAMES, HOOKS
from corehooks.core.check import CallbackError
from corehooks.run.hooks import Callback

_PICKLE_VERSION = 1
_BEFORE_THE_MODEL = ("on_attach", "on_optimizer_init_start", "on_optimizer_init_end")
_FIRST_WITH_THE_MODEL = ("on_load_checkpoint_start", "on_train_start", "on_validation_start")


class FunctionCallback(Callback[Any]):
    """`FunctionCallback(on_train_start=function, ...)` calls each function at its hook.

    A function asks by name for the hook's own parameters, for `model` (or `module`, `pl_model`,
    `pl_module`) and for `run` (or `trainer`, `pl_trainer`), in any letter case. Otherwise one
    required parameter is the model, and two are the run and the model.

    `torch.compile` works as a function. To return any other wrapper of the model is an error.
    """

    def __init__(
        self,
        *,
        priority: float | Mapping[str, float] = 0,
        **functions: Callable[..., object] | None,
    ) -> None:
        self.priority = priority
        self._bind(functions)

    def __getstate__(self) -> dict[str, Any]:
        own = {"_bindings", "_known", "_compiler", *HOOKS}
        return {
            "version": _PICKLE_VERSION,
            "attributes": {name: value for name, value in vars(self).items() if name not in own},
            "functions": {hook: binding.function for hook, binding in self._bindings.items()},
            **self._known,
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "attributes" not in state:  # The first two releases pickled the attributes as they are.
            vars(self).update(state)
            return
        _checks.state_version("a pickled FunctionCallback", state, _PICKLE_VERSION)
        vars(self).update(state["attributes"])
        self._bind(state["functions"])
        self._known.update({MODEL: state[MODEL], RUN: state[RUN]})

    def _bind(self, functions: Mapping[str, Callable[..., object] | None]) -> None:
        """Checks the functions, and gives this object a method for each hook that it needs."""
        self._bindings: dict[str, Binding] = {}
        self._known: dict[str, Any] = {MODEL: None, RUN: None}
        self._compiler = Compiler()
        for hook, function in functions.items():
            if hook not in HOOKS:
                raise CallbackError(
                    f"{hook} is not a hook.{_checks.nearest(hook, HOOKS, cutoff=0)}"
                )
            if function is not None:
                self._bindings[hook] = Binding(
                    hook, function, HOOKS[hook].parameters, CONTRACT_NAMES
                )
        if not self._bindings:
            raise CallbackError("Give at least one function, as in on_train_start=function.")
        wanting = [hook for hook, binding in self._bindings.items() if binding.wants_model]
        if early := [hook for hook in wanting if hook in _BEFORE_THE_MODEL]:
            raise CallbackError(
                f"{early[0]} comes before any hook that has the model. Use on_train_start."
            )
        heard = [*self._bindings, "on_attach", "on_app_end"]
        if any(MODEL not in HOOKS[hook].parameters for hook in wanting):
            heard += _FIRST_WITH_THE_MODEL
        for hook in heard:
            setattr(self, hook, functools.partial(self._call, hook))

    def _call(self, hook: str, /, *args: Any, **kwargs: Any) -> None:
        values = dict(zip(HOOKS[hook].parameters, args, strict=False), **kwargs)
        self._known.update({key: values[key] for key in self._known if values.get(key) is not None})
        try:
            if binding := self._bindings.get(hook):
                result = binding({**HOOKS[hook].defaults_by_name, **values, **self._known})
                self._compiler.take_result(hook, self._known[MODEL], result)
        finally:
            if hook == "on_app_end":
                self._compiler.undo()
