"""A set of callbacks that is called as one."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from types import TracebackType
from typing import Any, Generic, cast, overload

from typing_extensions import Self, TypeVar

from corehooks import _checks
from corehooks._metrics.standard import StandardMetrics
from corehooks.core._contract import HOOKS
from corehooks.core._dispatch import compile_for_all, compile_hook, note_failure, timed
from corehooks.core._roster import METRIC_HOOKS, Roster, by_priority
from corehooks.core.check import (
    CallbackError,
    declared_by,
    examine,
    is_builder,
    known_hooks,
)
from corehooks.core.hooks import AnyCallback, Callback, M
from corehooks.core.run import Run, ledger_of

P = TypeVar("P")
# Not Iterable: a dict is one too, which leaves mypy unable to infer its values.
Callbacks = Sequence[AnyCallback[M] | None] | Mapping[str, AnyCallback[M] | None]

_STATE_VERSION = 1
_ENDING_HOOKS = ("on_error", "on_app_end")


class CallbackGroup(Callback[M], Generic[M]):
    """Has every hook as a method, which calls the callbacks that implement it.

    Higher `priority` runs first, and ties keep their order. Leaving a `with` block fires
    `on_error` if it raised, then `on_app_end`.

    Args:
        callbacks: A sequence, or a mapping from name to callback. Saved state goes by name.
            None is passed over, as a config gives that for a callback that is switched off.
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
        self._roster = Roster(self.run, self._hooks, StandardMetrics(self.run, self))
        self._compiled: dict[str, Callable[..., None]] = {}
        self._ended: set[str] = set()
        if taken := [name for name in self._hooks if name not in HOOKS and hasattr(self, name)]:
            raise TypeError(f"A hook cannot be called {taken[0]!r}: the group uses that name.")
        named = (
            callbacks.items() if isinstance(callbacks, Mapping) else ((None, c) for c in callbacks)
        )
        self._join(named)
        self._compile()

    def add(self, callback: AnyCallback[M], name: str | None = None) -> None:
        """Checks and attaches a callback. By default it is named after its class."""
        self._join([(name, callback)])

    def remove(self, callback: object) -> None:
        """Takes a callback or its name."""
        names = (name for name, member in self._roster.members.items() if member is callback)
        name = callback if isinstance(callback, str) else next(names, None)
        if name is None:
            raise ValueError(f"This {type(callback).__name__} is not in the group.")
        self.run.unblock_ephemeral_checkpoints(self[name])
        self._roster.remove(name)
        self._forget_compiled()

    def view(self, protocol: Callable[..., P]) -> P:
        """The group itself, typed as your Protocol, so that calls of your hooks are checked."""
        if unknown := sorted(set(declared_by(cast(type, protocol))) - set(self._hooks)):
            raise TypeError(f"The group has no {unknown[0]}. Build it with hooks=YourProtocol.")
        return cast(P, self)

    def state_dict(self) -> dict[str, Any]:
        """The state of each callback that has a `state_dict`, by its name."""
        states = {name: member.state_dict() for name, member in self._roster.stateful().items()}
        return {"version": _STATE_VERSION, "callbacks": states}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Warns of state that no callback takes, and of a callback that gets none."""
        _checks.state_version("a CallbackGroup's state", state, _STATE_VERSION)
        saved, stateful = state.get("callbacks", {}), self._roster.stateful()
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
                self._roster.start_afresh(name)

    def __getitem__(self, name: str) -> Any:
        if name not in self._roster.members:
            raise KeyError(
                f"There is no callback {name!r}.{_checks.nearest(str(name), self._roster.members)}"
            )
        return self._roster.members[name]

    def __iter__(self) -> Iterator[Any]:
        return iter(list(self._roster.members.values()))

    def __len__(self) -> int:
        return len(self._roster.members)

    def __contains__(self, callback: object) -> bool:
        if isinstance(callback, str):
            return callback in self._roster.members
        return self._roster.has(callback)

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
        lines = [f"{type(self).__name__}({', '.join(self._roster.members)})"]
        for name in self._hooks:
            listeners = self._roster.listeners(name)
            owners = [f"{e.owner} ({e.priority:+g})" if e.priority else e.owner for e in listeners]
            if owners:
                lines.append(f"  {name}: {', '.join(owners)}")
        return "\n".join(lines)

    def __getstate__(self) -> dict[str, Any]:
        state = {key: value for key, value in vars(self).items() if key not in self._hooks}
        return {**state, "_compiled": {}}

    def __setstate__(self, state: dict[str, Any]) -> None:
        # Compiled on first use: a callback that refers to the group may not be whole yet.
        vars(self).update(state, _compiled={})
        if "_roster" not in state:  # The first release's.
            metrics = StandardMetrics(self.run, self, ledger_of(self.run).unclaimed)
            self._roster = Roster(self.run, self._hooks, metrics)
            for name, member in vars(self).pop("_members").items():
                self._roster.add(name, member)
        self._forget_compiled()

    def _join(self, named: Iterable[tuple[str | None, object]]) -> None:
        roster, new, errors = self._roster, [], []
        try:
            for name, callback in named:
                if is_builder(callback, self._hooks):
                    callback = cast(Any, callback).build(self.run)
                if callback is None:
                    continue
                if name is None:
                    name = roster.free_name(callback)
                elif not isinstance(name, str) or name in roster.members:
                    raise ValueError(
                        f"A callback's name must be text that is not in use, not {name!r}."
                    )
                try:
                    if isinstance(callback, CallbackGroup):
                        raise CallbackError(f"{name} is a group. Add the callbacks in it instead.")
                    if roster.has(callback):
                        raise CallbackError(f"{name} is in the group already, and would run twice.")
                    self._check(name, callback)
                except CallbackError as error:
                    errors.append(str(error))
                roster.add(name, callback)
                new.append(name)
            if errors:
                raise CallbackError("\n".join(errors))
            found = [roster.listeners_of(name) for name in new]
            attaching = by_priority([each["on_attach"] for each in found if "on_attach" in each])
            compile_hook(HOOKS["on_attach"], attaching, self.run)(self.run)
        except BaseException:  # Only callbacks that have attached stay members.
            for name in new:
                roster.remove(name)
            raise
        for name in new:  # They may have set hooks while they attached.
            listeners = roster.listeners_of(name, anew=True)
            roster.metrics.heard |= not listeners.keys().isdisjoint(METRIC_HOOKS)
        self._forget_compiled()

    def _check(self, name: str, callback: object) -> None:
        examine(callback, name, self._hooks, self._require).raise_any(name)

    def _forget_compiled(self) -> None:
        """The next call compiles again, so adding callbacks one by one takes linear time."""
        self._compiled = {}
        for name in self._hooks:
            if name not in HOOKS:
                self._set_hook(name, functools.partial(self._call, name))
            elif self._is_ours(name):
                vars(self).pop(name, None)

    def _compile(self) -> None:
        members, observers = self._roster.members.values(), self._roster.observers()
        seconds = next((m.__corehooks_seconds__ for m in members if _keeps_time(m)), None)
        compiled: dict[str, Callable[..., None]] = {}
        for name, hook in self._hooks.items():
            listeners = timed(self._roster.listeners(name), seconds)
            ordered = by_priority([each[name] for each in observers if name in each] + listeners)
            if name in _ENDING_HOOKS:
                everyone = compile_for_all(hook, ordered, self.run)
                compiled[name] = functools.partial(self._end, name, everyone)
            else:
                compiled[name] = compile_hook(hook, ordered, self.run)
            self._set_hook(name, compiled[name])
        self._compiled = compiled

    def _set_hook(self, name: str, function: Callable[..., None]) -> None:
        # On the instance, the call is direct. A subclass's override reaches it through super().
        if self._is_ours(name):
            setattr(self, name, function)

    def _is_ours(self, name: str) -> bool:
        return getattr(type(self), name, None) is vars(CallbackGroup).get(name)

    def _end(self, name: str, dispatch: Callable[..., None], /, *args: Any, **kwargs: Any) -> None:
        self._ended.add(name)
        dispatch(*args, **kwargs)

    def _call(self, name: str, /, *args: Any, **kwargs: Any) -> None:
        if not self._compiled:
            self._compile()
        self._compiled[name](*args, **kwargs)


def _keeps_time(member: object) -> bool:
    return "__corehooks_seconds__" in getattr(member, "__dict__", ())


def roster_of(group: CallbackGroup) -> Roster:
    return group._roster


def hand_metrics_to(
    group: CallbackGroup, logger: Callable[[dict[str, float]], None] | None
) -> None:
    """For a trainer that takes the metrics, and later fires the logging hooks itself."""
    roster_of(group).metrics.host_logger = logger
    group._forget_compiled()


def _forwarder(name: str) -> Callable[..., None]:
    @functools.wraps(HOOKS[name].declaration)
    def forward(self: CallbackGroup, *args: Any, **kwargs: Any) -> None:
        self._call(name, *args, **kwargs)

    return forward


for _name in HOOKS:
    setattr(CallbackGroup, _name, _forwarder(_name))
