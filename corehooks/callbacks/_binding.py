"""Works out, once, which arguments a user's function asks for."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

from corehooks.core import _checks
from corehooks.core._contract import SignatureMismatch
from corehooks.core._methods import refuse_async_or_generator
from corehooks.core.check import CallbackError

MODEL, RUN = "model", "run"
_ALIASES = {
    **dict.fromkeys(("model", "pl_model", "pl_module", "module"), MODEL),
    **dict.fromkeys(("run", "trainer", "pl_trainer"), RUN),
}


class Binding:
    """Calls a function with what it asks for by name.

    Failing a name, one required parameter is the model, and two are the run and the model.

    Args:
        own: The hook's parameters.
        elsewhere: Other hooks' parameters, which a function must not mistake for the model.
    """

    def __init__(
        self,
        hook: str,
        function: Callable[..., Any],
        own: Sequence[str],
        elsewhere: Collection[str],
    ) -> None:
        self._function = function
        try:
            if not callable(function):
                raise SignatureMismatch(f"is {function!r}, which cannot be called")
            refuse_async_or_generator(function)
            self._bind([_ALIASES.get(name, name) for name in own], elsewhere)
        except SignatureMismatch as mismatch:
            offered = ", ".join(dict.fromkeys([MODEL, RUN, *(_ALIASES.get(n, n) for n in own)]))
            raise CallbackError(
                f"The function for {hook} {mismatch}. It can ask for: {offered}."
            ) from None

    @property
    def wants_model(self) -> bool:
        return MODEL in (*self._positional, *self._keywords.values())

    @property
    def function(self) -> Callable[..., object]:
        return self._function

    def __call__(self, values: Mapping[str, Any]) -> Any:
        positional = (values[k] if isinstance(k, str) else k.default for k in self._positional)
        return self._function(*positional, **{n: values[k] for n, k in self._keywords.items()})

    def _bind(self, own: Sequence[str], elsewhere: Collection[str]) -> None:
        try:
            parameters = list(inspect.signature(self._function).parameters.values())
        except ValueError:
            raise SignatureMismatch("has no signature to read. Wrap it in a lambda") from None
        named = [p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
        offered = {**{name: name for name in own}, **_ALIASES}
        fixed = getattr(self._function, "keywords", ())  # Those of a functools.partial.
        sources = {
            p.name: offered[p.name.lower()]
            for p in named
            if p.name.lower() in offered and p.name not in fixed
        }
        required = [p.name for p in named if p.default is p.empty]
        unknown = [name for name in required if name not in sources]
        for name in unknown:
            if name.lower() in elsewhere or _checks.nearest(name.lower(), own, cutoff=0.85):
                raise SignatureMismatch(f"asks for {name!r}, which this hook does not have")
        taken = set(sources.values())
        if len(unknown) == 1 and MODEL not in taken:
            sources[unknown[0]] = MODEL
        elif len(unknown) == 2 and not taken & {MODEL, RUN}:
            sources.update(zip(unknown, (RUN, MODEL), strict=True))
        elif len(required) == 2 and unknown == required[:1] and RUN not in taken:
            sources[unknown[0]] = RUN
        elif unknown:
            raise SignatureMismatch(f"requires {unknown[-1]!r}, and nothing is left to pass for it")

        by_position = [p for p in named if p.kind is p.POSITIONAL_ONLY]
        self._positional: list[str | inspect.Parameter] = [
            sources.pop(p.name, p) for p in by_position
        ]
        self._keywords = sources
        kinds = {p.kind for p in parameters}
        if inspect.Parameter.VAR_POSITIONAL in kinds and not (sources or by_position):
            self._positional = list(own)
        elif inspect.Parameter.VAR_KEYWORD in kinds:
            passed = {*self._positional, *sources.values(), *fixed}
            self._keywords |= {name: name for name in own if name not in passed}
