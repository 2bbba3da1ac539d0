"""A set of callbacks that is called as one."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from types import TracebackType
from typing import Any, Generic, cast, overload

from typing_extensions import Self, TypeVar

from corehooks import _checks
from corehooks.core._contract import HOOKS
from corehooks.core._dispatch import compile_for_all, compile_hook, note_failure
from corehooks.core._ranks import RankCheck
from corehooks.core._standard_metrics import StandardMetrics
from corehooks.core.check import (
    CallbackError,
    Listener,
    declared_by,
    examine,
    free_name,
    is_builder,
    known_hooks,
)
from corehooks.core.hooks import AnyCallback, Callback, M
from corehooks.core.run import Run

P = TypeVar("P")
# Not Iterable: a dict is one too, which leaves mypy unable to infer its values.
Callbacks = Sequence[AnyCallback[M]] | Mapping[str, AnyCallback[M]]

_STATE_VERSION = 1
_METRIC_HOOKS = ("on_before_log_metrics", "on_log_metrics")
_ENDING_HOOKS = ("on_error", "on_app_end")


class CallbackGroup(Callback[M], Generic[M]):
    """Has every hook as a method, which calls the callbacks that implement it.

    Higher `priority` runs first, and ties keep their order. Leaving a `with` block fires
    `on_error` if it raised, then `on_app_end`.

    Args:
        callbacks: A sequence, or a mapping from name to callback. Saved state goes by name.
        run: Handed to each callback in `on_attach`.
        require: A Protocol whose hooks every callback must have.
        hooks: A Protocol with hooks of your own, to check and dispatch as well.
    """

    @overload
    def __init__(
        self, callbacks: Callbacks[M] = (), run: Run | None = None, require: type | None = None
    ) -> None: ...
    @overload
    def __init__(
        self,
        callbacks: Iterable[object] | Mapping[str, object] = (),
        run: Run | None = None,
        require: type | None = None,
        *,
        hooks: type | None,
    ) -> None: ...
    def __init__(
        self,
        callbacks: Any = (),
        run: Run | None = None,
        require: type | None = None,
        *,
        hooks: type | None = None,
    ) -> None:
        if run is not None and not isinstance(run, Run):
            raise TypeError(f"run must be a corehooks.Run, not a {type(run).__name__}.")
        if isinstance(callbacks, str) or not isinstance(callbacks, Iterable):
            raise TypeError("callbacks must be a list or a dict. Put a single one in brackets.")
        self.run: Run = Run() if run is None else run
        self._require = require
        self._hooks = known_hooks(require, hooks)
        self._members: dict[str, Any] = {}
        self._metrics = StandardMetrics(self)
        self._ended: set[str] = set()
        if taken := [name for name in self._hooks if name not in HOOKS and hasattr(self, name)]:
            raise TypeError(f"A hook cannot be called {taken[0]!r}: the group uses that name.")
        named = (
            callbacks.items() if isinstance(callbacks, Mapping) else ((None, c) for c in callbacks)
        )
        self._join(named)

    def add(self, callback: AnyCallback[M], name: str | None = None) -> None:
        """Checks and attaches a callback. By default it is named after its class."""
        self._join([(name, callback)])

    def remove(self, callback: object) -> None:
        """Takes a callback or its name."""
        names = (name for name, member in self._members.items() if member is callback)
        name = callback if isinstance(callback, str) else next(names, None)
        if name is None:
            raise ValueError(f"This {type(callback).__name__} is not in the group.")
        self.run.unblock_ephemeral_checkpoints(self[name])
        del self._members[name]
        self._compile()

    def view(self, protocol: Callable[..., P]) -> P:
        """The group itself, typed as your Protocol, so that calls of your hooks are checked."""
        if unknown := sorted(set(declared_by(cast(type, protocol))) - set(self._hooks)):
            raise TypeError(f"The group has no {unknown[0]}. Build it with hooks=YourProtocol.")
        return cast(P, self)

    def state_dict(self) -> dict[str, Any]:
        states = {name: member.state_dict() for name, member in self._stateful().items()}
        return {"version": _STATE_VERSION, "callbacks": states}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        _checks.state_version("a CallbackGroup's state", state, _STATE_VERSION)
        saved, stateful = state.get("callbacks", {}), self._stateful()
        for name in saved:
            if name not in stateful:
                warnings.warn(
                    f"No callback {name!r} is here to take its saved state.", stacklevel=2
                )
        for name, member in stateful.items():
            if name in saved:
                member.load_state_dict(saved[name])
            else:
                warnings.warn(
                    f"Callback {name!r} has no saved state, and starts afresh.", stacklevel=2
                )

    def __getitem__(self, name: str) -> Any:
        if name not in self._members:
            raise KeyError(
                f"There is no callback {name!r}.{_checks.nearest(str(name), self._members)}"
            )
        return self._members[name]

    def __iter__(self) -> Iterator[Any]:
        return iter(list(self._members.values()))

    def __len__(self) -> int:
        return len(self._members)

    def __contains__(self, callback: object) -> bool:
        if isinstance(callback, str):
            return callback in self._members
        return any(member is callback for member in self)

    def __enter__(self) -> Self:
        self._ended.clear()
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        # A loop that fired these by itself is not made to repeat them.
        if error is None:
            if "on_app_end" not in self._ended:
                self.on_app_end()
            return
        for name, arguments in zip(_ENDING_HOOKS, ((error, self.run.iteration), ()), strict=True):
            try:
                if name not in self._ended:
                    getattr(self, name)(*arguments)
            except BaseException as later:
                note_failure(error, later)

    def __repr__(self) -> str:
        lines = [f"{type(self).__name__}({', '.join(self._members)})"]
        for name, listeners in self._listeners(self._members).items():
            owners = [f"{e.owner} ({e.priority:+g})" if e.priority else e.owner for e in listeners]
            if owners:
                lines.append(f"  {name}: {', '.join(owners)}")
        return "\n".join(lines)

    def __getstate__(self) -> dict[str, Any]:
        state = {key: value for key, value in vars(self).items() if key not in self._hooks}
        del state["_compiled"]
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        # Compiled on first use: a callback that refers to the group may not be whole yet.
        vars(self).update(state, _compiled={})
        for name in self._hooks.keys() - HOOKS.keys():
            setattr(self, name, functools.partial(self._call, name))

    def _join(self, named: Iterable[tuple[str | None, object]]) -> None:
        members, errors = dict(self._members), []
        for name, callback in named:
            if is_builder(callback, self._hooks):
                callback = cast(Any, callback).build(self.run)
                if callback is None:
                    continue
            if name is None:
                name = free_name(callback, members)
            elif not isinstance(name, str) or name in members:
                raise ValueError(
                    f"A callback's name must be text that is not in use, not {name!r}."
                )
            try:
                if isinstance(callback, CallbackGroup):
                    raise CallbackError(f"{name} is a group. Add the callbacks in it instead.")
                if any(member is callback for member in members.values()):
                    raise CallbackError(f"{name} is in the group already, and would run twice.")
                self._check(name, callback)
            except CallbackError as error:
                errors.append(str(error))
            members[name] = callback
        if errors:
            raise CallbackError("\n".join(errors))
        new = {name: member for name, member in members.items() if name not in self._members}
        # Only callbacks that have attached become members. They may set hooks while they do.
        compile_hook(HOOKS["on_attach"], self._listeners(new)["on_attach"], self.run)(self.run)
        self._members.update(new)
        self._compile()

    def _check(self, name: str, callback: object) -> None:
        examine(callback, name, self._hooks, self._require).raise_any(name)

    def _listeners(self, members: Mapping[str, object]) -> dict[str, list[Listener]]:
        found = [examine(member, name, self._hooks).listeners for name, member in members.items()]
        return {
            name: sorted((each[name] for each in found if name in each), key=lambda e: -e.priority)
            for name in self._hooks
        }

    def _compile(self) -> None:
        listeners = self._listeners(self._members)
        heard = any(listeners[name] for name in _METRIC_HOOKS)
        self.run._metrics.enabled = heard or self._metrics.host_logger is not None
        own = [RankCheck(self.run), *([self._metrics] if self.run._metrics.enabled else [])]
        observers = self._listeners({f"corehooks {type(each).__name__}": each for each in own})
        self._compiled: dict[str, Callable[..., None]] = {}
        for name, hook in self._hooks.items():
            ordered = sorted(observers[name] + listeners[name], key=lambda each: -each.priority)
            if name in _ENDING_HOOKS:
                function = functools.partial(
                    self._end, name, compile_for_all(hook, ordered, self.run)
                )
                self._compiled[name] = function
            else:
                self._compiled[name] = compile_hook(hook, ordered, self.run)
            # On the instance, the call is direct. A subclass's override reaches it through super().
            if getattr(type(self), name, None) is vars(CallbackGroup).get(name):
                setattr(self, name, self._compiled[name])

    def _end(self, name: str, dispatch: Callable[..., None], /, *args: Any, **kwargs: Any) -> None:
        self._ended.add(name)
        dispatch(*args, **kwargs)

    def _call(self, name: str, /, *args: Any, **kwargs: Any) -> None:
        if not self._compiled:
            self._compile()
        self._compiled[name](*args, **kwargs)

    def _stateful(self) -> dict[str, Any]:
        members = self._members.items()
        return {name: each for name, each in members if callable(getattr(each, "state_dict", None))}


def _forwarder(name: str) -> Callable[..., None]:
    @functools.wraps(HOOKS[name].declaration)
    def forward(self: CallbackGroup, *args: Any, **kwargs: Any) -> None:
        self._call(name, *args, **kwargs)

    return forward


for _name in HOOKS:
    setattr(CallbackGroup, _name, _forwarder(_name))
