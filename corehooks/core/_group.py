"""A set of callbacks that is called as one."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from types import TracebackType
from typing import Any, ClassVar, Protocol, TypeVar, cast, runtime_checkable

from typing_extensions import Self

from corehooks.core import _checks
from corehooks.core._contract import HOOKS, Hook
from corehooks.core._dispatch import StandIns, compile_for_all, compile_hook, note_failure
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

P = TypeVar("P")
_STATE_VERSION = 1
_ENDING_HOOKS = ("on_error", "on_app_end")


@runtime_checkable
class ForgetsRuns(Protocol):
    """A callback that can start afresh, as for the next trial of a search."""

    def forget_run(self) -> None: ...


class Group:
    """Checks the callbacks that join it, and has a method for each hook that calls them.

    `run` is handed to them in `on_attach`, and its `iteration` is kept current.
    """

    _switched_off: frozenset[object] = frozenset()  # The names that were given with None.
    _STAND_INS: ClassVar[StandIns] = {}

    def __init__(self, callbacks: Any, run: Any, require: type | None, hooks: type | None) -> None:
        if isinstance(callbacks, str) or not isinstance(callbacks, Iterable):
            raise TypeError("callbacks must be a list or a dict. Put a single one in brackets.")
        self.run = run
        self._set_up({}, require)
        self._add_hooks(known_hooks(require, hooks))
        named = (
            callbacks.items() if isinstance(callbacks, Mapping) else ((None, c) for c in callbacks)
        )
        self._join(named)
        self._compile()

    def remove(self, callback: object) -> None:
        """Removes a callback, given itself or its name."""
        names = (name for name, member in self._members.items() if member is callback)
        name = callback if isinstance(callback, str) else next(names, None)
        if name is None:
            raise ValueError(f"This {type(callback).__name__} is not in the group.")
        self._leave(self._known(name))

    def view(self, protocol: Callable[..., P]) -> P:
        """The group itself, typed as your Protocol, so that calls of your hooks are checked."""
        if unknown := sorted(set(declared_by(cast(type, protocol))) - set(self._hooks)):
            raise TypeError(f"The group has no {unknown[0]}. Build it with hooks=YourProtocol.")
        return cast(P, self)

    def state_dict(self) -> dict[str, Any]:
        """The state of each callback that has a `state_dict`, by its name."""
        return self.gather_state(nullcontext)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Gives each callback its state. Warns of state left over, and of a callback with none."""
        _checks.state_version("a CallbackGroup's state", state, _STATE_VERSION)
        saved, stateful = state.get("callbacks", {}), self.stateful()
        self.check_names(saved)
        for name in saved:
            if name not in stateful and name not in self._switched_off:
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
                self.reset_callbacks(name)

    def items(self) -> list[tuple[str, Any]]:
        """Each callback's name, with the callback."""
        return list(self._members.items())

    def __getitem__(self, name: str) -> Any:
        return self._members[self._known(name)]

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
                cast(Any, self).on_app_end()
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
            listeners = self.listeners(name)
            owners = [f"{e.owner} ({e.priority:+g})" if e.priority else e.owner for e in listeners]
            if owners:
                lines.append(f"  {name}: {', '.join(owners)}")
        return "\n".join(lines)

    # What the loop and the bridges ask of a group.

    def listeners(self, hook: str) -> list[Listener]:
        """The callbacks' methods for a hook, in the order in which they are called."""
        found = map(self._listeners_of, self._members)
        return _by_priority([each[hook] for each in found if hook in each])

    def has_listeners(self, *hooks: str) -> bool:
        """Whether any callback has one of these hooks."""
        return not self._hooks_in_use.isdisjoint(hooks)

    def stateful(self) -> dict[str, Any]:
        """The callbacks that have a `state_dict`, by name."""
        members = self._members.items()
        return {name: each for name, each in members if callable(getattr(each, "state_dict", None))}

    def gather_state(self, guard: Callable[[], AbstractContextManager[None]]) -> dict[str, Any]:
        """`state_dict`, with each callback asked inside `guard()`, which may swallow its error."""
        states = {}
        for name, member in self.stateful().items():
            with guard():
                states[name] = member.state_dict()
        return {"version": _STATE_VERSION, "callbacks": states}

    def check_names(self, saved: Collection[str]) -> None:
        """Raises if state would be dropped while a callback has none, as after a renaming."""
        stateful = self.stateful()
        gone = [name for name in saved if name not in stateful and name not in self._switched_off]
        if gone and (new := [name for name in stateful if name not in saved]):
            raise ValueError(
                f"The saved state of {gone[0]!r} would be lost, and {new[0]!r} has none. If that "
                f"is one callback, give it its old name: callbacks={{{gone[0]!r}: callback}}. To "
                f"drop that state, list {gone[0]!r}: None among the callbacks."
            )

    def reset_callbacks(self, *names: str) -> None:
        """Makes the named built-ins, or all of them, forget the run that they have seen."""
        for callback in map(self.__getitem__, names) if names else self:
            if isinstance(callback, ForgetsRuns):
                callback.forget_run()

    # Membership.

    def _set_up(self, members: dict[str, Any], require: type | None) -> None:
        self._members, self._require = members, require
        self._member_ids = set(map(id, members.values()))
        self._hooks = dict(HOOKS)
        self._found: dict[str, dict[str, Listener]] = {}  # Each callback's listeners, by hook.
        self._numbers: dict[str, int] = {}
        self._compiled: dict[str, Callable[..., None]] = {}
        self._ended: set[str] = set()

    def _known(self, name: str) -> str:
        if name not in self._members:
            hint = _checks.nearest(str(name), self._members)
            raise KeyError(f"There is no callback {name!r}.{hint}")
        return name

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
                    self._switched_off |= {name}
                    continue
                if name is None:
                    name = free_name(callback, self._members, self._numbers)
                elif not isinstance(name, str) or name in self._members:
                    raise ValueError(
                        f"A callback's name must be text that is not in use, not {name!r}."
                    )
                try:
                    if isinstance(callback, Group):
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
        vars(self).pop("_hooks_in_use", None)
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
        compiled: dict[str, Callable[..., None]] = {}
        for name, hook in self._hooks.items():
            listeners = self._wrapped(self.listeners(name))
            ordered = _by_priority([each[name] for each in own if name in each] + listeners)
            if name in _ENDING_HOOKS:
                everyone = compile_for_all(hook, ordered, self.run)
                compiled[name] = functools.partial(self._end, name, everyone)
            else:
                compiled[name] = compile_hook(hook, ordered, self.run, self._STAND_INS)
            self._set_hook(name, compiled[name])
        self._compiled = compiled

    def _own_listeners(self) -> Iterator[object]:
        """Lets a subclass listen to the hooks on its own behalf."""
        return iter(())

    def _wrapped(self, listeners: list[Listener]) -> list[Listener]:
        """Lets a subclass put something around the callbacks' methods."""
        return listeners

    def _set_hook(self, name: str, function: Callable[..., None]) -> None:
        # On the instance, the call is direct. A subclass's override reaches it through super().
        if not self._is_overridden(name):
            setattr(self, name, function)

    def _is_overridden(self, name: str) -> bool:
        return getattr(type(self), name, None) is not vars(Group).get(name)

    def _end(self, name: str, dispatch: Callable[..., None], /, *args: Any, **kwargs: Any) -> None:
        self._ended.add(name)
        dispatch(*args, **kwargs)

    def _call(self, name: str, /, *args: Any, **kwargs: Any) -> None:
        if not self._compiled:
            self._compile()
        self._compiled[name](*args, **kwargs)


def _by_priority(listeners: list[Listener]) -> list[Listener]:
    """Sorts higher priorities first, and keeps the order of ties."""
    return sorted(listeners, key=lambda each: -each.priority)


def _forwarder(name: str) -> Callable[..., None]:
    @functools.wraps(HOOKS[name].declaration)
    def forward(self: Group, *args: Any, **kwargs: Any) -> None:
        self._call(name, *args, **kwargs)

    return forward


for _name in HOOKS:
    setattr(Group, _name, _forwarder(_name))
