"""A set of callbacks that is called as one."""

from __future__ import annotations

import dataclasses
import functools
import math
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from types import TracebackType
from typing import Any, Generic, cast, overload

from typing_extensions import Self, TypeVar

from corehooks import _checks, _compat, _ranks
from corehooks._metrics.standard import StandardMetrics
from corehooks.core._contract import HOOKS, METRIC_HOOKS, Hook
from corehooks.core._dispatch import compile_for_all, compile_hook, note_failure
from corehooks.core.check import (
    CallbackError,
    Listener,
    class_name,
    declared_by,
    examine,
    free_name,
    is_builder,
    known_hooks,
    marked_hooks,
)
from corehooks.core.hooks import AnyCallback, Callback, M
from corehooks.core.run import Run
from corehooks.core.step import SkipDecision

P = TypeVar("P")
# Not Iterable: a dict is one too, which leaves mypy unable to infer its values.
Callbacks = Sequence[AnyCallback[M] | None] | Mapping[str, AnyCallback[M] | None]

_STATE_VERSION = 1
_PICKLE_VERSION = 1
_ENDING_HOOKS = ("on_error", "on_app_end")
# The attributes that a pickle leaves out, or stores in a form of its own.
_INTERNALS = {
    *("_require", "_hooks", "_members", "_metrics", "_ended", "_compiled", "_found", "_numbers"),
    *("_member_ids", "_hooks_in_use", "_logs_metrics"),
}


class CallbackGroup(Callback[M], Generic[M]):
    """Has every hook as a method, which calls the callbacks that implement it.

    Higher `priority` runs first, and ties keep their order. Leaving a `with` block fires
    `on_error` if it raised, then `on_app_end`.

    Args:
        callbacks: A sequence, or a mapping from name to callback. Saved state goes by name.
            None is passed over, as a config gives that for a callback that is switched off.
        run: Handed to each callback in `on_attach`.
        require: A Protocol whose hooks every callback must have.
        hooks: A Protocol with hooks of your own, to check and dispatch as well. Those that a
            callback's class names in `@callback(hooks=)` are added by themselves.
    """

    _always_watches_skips = False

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
        self._set_up({}, require)
        self._add_hooks(known_hooks(require, hooks))
        named = (
            callbacks.items() if isinstance(callbacks, Mapping) else ((None, c) for c in callbacks)
        )
        self._join(named)
        self._compile()

    def add(self, callback: AnyCallback[M], name: str | None = None) -> None:
        """Checks and attaches a callback. By default it is named after its class."""
        self._join([(name, callback)])

    def remove(self, callback: object) -> None:
        """Removes a callback, given itself or its name."""
        names = (name for name, member in self._members.items() if member is callback)
        name = callback if isinstance(callback, str) else next(names, None)
        if name is None:
            raise ValueError(f"This {type(callback).__name__} is not in the group.")
        self.run.unblock_ephemeral_checkpoints(self[name])
        self._leave(name)

    def view(self, protocol: Callable[..., P]) -> P:
        """The group itself, typed as your Protocol, so that calls of your hooks are checked."""
        if unknown := sorted(set(declared_by(cast(type, protocol))) - set(self._hooks)):
            raise TypeError(f"The group has no {unknown[0]}. Build it with hooks=YourProtocol.")
        return cast(P, self)

    def state_dict(self) -> dict[str, Any]:
        """The state of each callback that has a `state_dict`, by its name."""
        states = {name: member.state_dict() for name, member in self._stateful().items()}
        return {"version": _STATE_VERSION, "callbacks": states}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Gives each callback its state. Warns of state left over, and of a callback with none."""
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
                self._reset_callbacks(name)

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
        return id(callback) in self._member_ids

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
        for name in self._hooks:
            listeners = self._listeners(name)
            owners = [f"{e.owner} ({e.priority:+g})" if e.priority else e.owner for e in listeners]
            if owners:
                lines.append(f"  {name}: {', '.join(owners)}")
        return "\n".join(lines)

    def __getstate__(self) -> dict[str, Any]:
        left_out = _INTERNALS | self._hooks.keys()
        return {
            "version": _PICKLE_VERSION,
            "attributes": {key: value for key, value in vars(self).items() if key not in left_out},
            "callbacks": dict(self._members),
            "require": self._require,
            "hooks": {n: hook.declaration for n, hook in self._hooks.items() if n not in HOOKS},
            "ended": sorted(self._ended),
            "metrics": self._metrics.store.totals(),
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "attributes" not in state:
            _compat.load_old_group(self, state)
            return
        _checks.state_version("a pickled CallbackGroup", state, _PICKLE_VERSION)
        vars(self).update(state["attributes"])
        # No callback is looked at before the first hook: it may not be whole yet.
        self._set_up(state["callbacks"], state["require"])
        self._add_hooks({n: Hook.declared_as(n, method) for n, method in state["hooks"].items()})
        self._ended.update(state["ended"])
        self._metrics.store.add_totals(state["metrics"])

    # What the loop and the bridges ask of a group.

    def _listeners(self, hook: str) -> list[Listener]:
        """The callbacks' methods for a hook, in the order in which they are called."""
        found = map(self._listeners_of, self._members)
        return _by_priority([each[hook] for each in found if hook in each])

    def _has_listeners(self, *hooks: str) -> bool:
        """Whether any callback has one of these hooks."""
        return not self._hooks_in_use.isdisjoint(hooks)

    def _stateful(self) -> dict[str, Any]:
        """The callbacks that have a `state_dict`, by name."""
        members = self._members.items()
        return {name: each for name, each in members if callable(getattr(each, "state_dict", None))}

    def _reset_callbacks(self, *names: str) -> None:
        """Makes those built-ins, or all of them, forget the run that they have seen."""
        for name in names or self._members:
            getattr(self._members[name], "__corehooks_reset__", lambda: None)()

    def _send_metrics_to(self, logger: Callable[[dict[str, float]], None] | None) -> None:
        """Hands the metrics to a trainer, which later fires the logging hooks itself."""
        self._metrics.trainer_logger = logger
        self._forget_compiled()

    def _watch_skips(self) -> None:
        """Turns on the warning about skipped steps, also where nobody takes the metrics."""
        if not self._always_watches_skips:
            self._always_watches_skips = True
            self._forget_compiled()

    @functools.cached_property
    def _logs_metrics(self) -> bool:
        """Whether anyone takes the metrics. If nobody does, none are recorded."""
        return self._has_listeners(*METRIC_HOOKS) or self._metrics.trainer_logger is not None

    # Membership.

    def _set_up(self, members: dict[str, Any], require: type | None) -> None:
        self._members, self._require = members, require
        self._member_ids = set(map(id, members.values()))
        self._hooks = dict(HOOKS)
        self._found: dict[str, dict[str, Listener]] = {}  # Each callback's listeners, by hook.
        self._numbers: dict[str, int] = {}
        self._compiled: dict[str, Callable[..., None]] = {}
        self._ended: set[str] = set()
        self._metrics = StandardMetrics(self.run, self)
        self.run._register(self)

    def _add_hooks(self, hooks: Mapping[str, Hook]) -> None:
        new = {name: hook for name, hook in hooks.items() if name not in self._hooks}
        if taken := [name for name in new if hasattr(self, name)]:
            raise TypeError(f"A hook cannot be called {taken[0]!r}: the group uses that name.")
        if new:
            self._hooks |= new
            self._found.clear()
            self._forget_compiled()

    def _join(self, named: Iterable[tuple[str | None, object]]) -> None:
        """Builds, checks and attaches callbacks. If one of them fails, none joins."""
        built = [(name, self._build(callback)) for name, callback in named]
        joined, errors = [], []
        try:
            for name, callback in built:
                if callback is None:
                    continue
                if name is None:
                    name = free_name(callback, self._members, self._numbers)
                elif not isinstance(name, str) or name in self._members:
                    raise ValueError(
                        f"A callback's name must be text that is not in use, not {name!r}."
                    )
                try:
                    if isinstance(callback, CallbackGroup):
                        raise CallbackError(f"{name} is a group. Add the callbacks in it instead.")
                    if id(callback) in self._member_ids:
                        raise CallbackError(f"{name} is in the group already, and would run twice.")
                    self._check(name, callback)
                except CallbackError as error:
                    errors.append(str(error))
                self._members[name] = callback
                self._member_ids.add(id(callback))
                joined.append(name)
            if errors:
                raise CallbackError("\n".join(errors))
            found = map(self._listeners_of, joined)
            attaching = _by_priority([each["on_attach"] for each in found if "on_attach" in each])
            compile_hook(HOOKS["on_attach"], attaching, self.run)(self.run)
        except BaseException:
            self._leave(*joined)
            raise
        for name in joined:  # They may have set hooks while they attached.
            self._found.pop(name, None)
        self._forget_compiled()

    def _build(self, given: object) -> object:
        """Returns the callback that `given` is or builds, and adds the hooks that it declares."""
        self._add_hooks(known_hooks(marked_hooks(given)))
        if is_builder(given, self._hooks):
            given = cast(Any, given).build(self.run)
            self._add_hooks(known_hooks(marked_hooks(given)))
        return given

    def _check(self, name: str, callback: object) -> None:
        examine(callback, name, self._hooks, self._require).raise_any(name)

    def _leave(self, *names: str) -> None:
        for name in names:
            del self._members[name]
            self._found.pop(name, None)
        self._member_ids = set(map(id, self._members.values()))
        self._numbers.clear()
        self._forget_compiled()

    def _listeners_of(self, name: str) -> dict[str, Listener]:
        if name not in self._found:
            self._found[name] = examine(self._members[name], name, self._hooks).listeners
        return self._found[name]

    @functools.cached_property
    def _hooks_in_use(self) -> set[str]:
        return {hook for name in self._members for hook in self._listeners_of(name)}

    # Dispatch.

    def _forget_compiled(self) -> None:
        """Leaves compiling to the next call, so adding callbacks one by one takes linear time."""
        self._compiled = {}
        for cached in ("_hooks_in_use", "_logs_metrics"):
            vars(self).pop(cached, None)
        for name in self._hooks:
            if name not in HOOKS:
                self._set_hook(name, functools.partial(self._call, name))
            elif not self._is_overridden(name):
                vars(self).pop(name, None)

    def _compile(self) -> None:
        own = [
            examine(each, f"corehooks {class_name(each)}", self._hooks).listeners
            for each in self._own_listeners()
        ]
        # A callback with `__corehooks_wrap__(owner, method)` gets to wrap every callback's methods.
        wrappers = [each for each in self if hasattr(type(each), "__corehooks_wrap__")]
        compiled: dict[str, Callable[..., None]] = {}
        for name, hook in self._hooks.items():
            listeners = [_wrapped(each, wrappers) for each in self._listeners(name)]
            ordered = _by_priority([each[name] for each in own if name in each] + listeners)
            if name in _ENDING_HOOKS:
                everyone = compile_for_all(hook, ordered, self.run)
                compiled[name] = functools.partial(self._end, name, everyone)
            else:
                compiled[name] = compile_hook(hook, ordered, self.run)
            self._set_hook(name, compiled[name])
        self._compiled = compiled

    def _own_listeners(self) -> Iterator[object]:
        """Yields what listens to the hooks on the group's own behalf."""
        yield _RankCheck(self)
        checks_steps = self._has_listeners("on_check_step")
        if checks_steps:
            yield SkipDecision(self.run)
        if checks_steps or self._logs_metrics or self._always_watches_skips:
            yield self._metrics.skips
        if self._logs_metrics:
            yield self._metrics

    def _set_hook(self, name: str, function: Callable[..., None]) -> None:
        # On the instance, the call is direct. A subclass's override reaches it through super().
        if not self._is_overridden(name):
            setattr(self, name, function)

    def _is_overridden(self, name: str) -> bool:
        return getattr(type(self), name, None) is not vars(CallbackGroup).get(name)

    def _end(self, name: str, dispatch: Callable[..., None], /, *args: Any, **kwargs: Any) -> None:
        self._ended.add(name)
        dispatch(*args, **kwargs)

    def _call(self, name: str, /, *args: Any, **kwargs: Any) -> None:
        if not self._compiled:
            self._compile()
        self._compiled[name](*args, **kwargs)


class _RankCheck:
    """Raises at the start if the ranks' callbacks differ in a way that would hang them later."""

    priority = math.inf

    def __init__(self, group: CallbackGroup) -> None:
        self._group = group

    def on_train_start(self, model: object, iteration: int = 0) -> None:
        run, logs = self._group.run, self._group._logs_metrics
        kind = f"one that logs every {run.logging_iter} steps" if logs else "none"
        _ranks.agree(run, "their metric listeners", kind, _ranks.SAME_CALLBACKS)
        checks = self._group._has_listeners("on_check_step")
        _ranks.agree(run, "whether a callback has on_check_step", checks, _ranks.SAME_CALLBACKS)


def _by_priority(listeners: list[Listener]) -> list[Listener]:
    """Sorts higher priorities first, and keeps the order of ties."""
    return sorted(listeners, key=lambda each: -each.priority)


def _wrapped(listener: Listener, wrappers: list[Any]) -> Listener:
    for wrapper in wrappers:
        method = wrapper.__corehooks_wrap__(listener.owner, listener.method)
        listener = dataclasses.replace(listener, method=method)
    return listener


def _forwarder(name: str) -> Callable[..., None]:
    @functools.wraps(HOOKS[name].declaration)
    def forward(self: CallbackGroup, *args: Any, **kwargs: Any) -> None:
        self._call(name, *args, **kwargs)

    return forward


for _name in HOOKS:
    setattr(CallbackGroup, _name, _forwarder(_name))
