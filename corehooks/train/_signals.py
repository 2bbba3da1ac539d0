"""Turns signals into a request to stop."""

from __future__ import annotations

import os
import signal
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from corehooks._torch.signals import set_python_handler

# For each open block, the handlers that it has replaced.
_replaced: list[dict[int, Any]] = []
_fork = threading.local()


def as_signals(given: int | str | Iterable[int | str]) -> tuple[signal.Signals, ...]:
    known: dict[int | str, signal.Signals] = {
        key: each for each in signal.Signals for key in (each, each.name, each.name[3:])
    }
    found = []
    for each in [given] if isinstance(given, int | str) else given:
        number = known.get(each.upper() if isinstance(each, str) else each)
        if number is None or number.name in ("SIGKILL", "SIGSTOP", "SIGCHLD"):
            raise ValueError(
                f"signals must name some that can be caught, as 'SIGUSR1', not {each!r}."
            )
        found.append(number)
    return tuple(dict.fromkeys(found))


@contextmanager
def on_signals(numbers: Iterable[signal.Signals], action: Callable[[str], None]) -> Iterator[None]:
    """A block in which each of these signals calls `action` with the signal's name."""
    if threading.current_thread() is not threading.main_thread():
        yield  # Python delivers signals to no other.
        return
    replaced: dict[int, Any] = {}

    def handle(number: int, frame: object) -> None:
        # Schedulers signal the DataLoader's workers too, and torch's handler for their death
        # would raise in the middle of the step.
        if hasattr(signal, "SIGCHLD"):
            replaced.setdefault(signal.SIGCHLD, signal.signal(signal.SIGCHLD, signal.SIG_DFL))
        action(signal.Signals(number).name)

    _replaced.append(replaced)
    try:
        for number in numbers:
            replaced[number] = signal.getsignal(number)
            _install(number, handle)
        yield
    finally:
        _restore(replaced)
        _replaced[:] = [each for each in _replaced if each is not replaced]


def _restore(replaced: dict[int, Any]) -> None:
    for number, handler in list(replaced.items()):
        _install(number, signal.SIG_DFL if handler is None else handler)


def _install(number: int, handler: Any) -> None:
    both_in_python = callable(handler) and callable(signal.getsignal(number))
    (set_python_handler if both_in_python else signal.signal)(number, handler)


def _block_signals() -> None:
    """Blocks our signals during a fork, until the child has removed our handlers."""
    ours = {number for replaced in _replaced for number in replaced}
    _fork.held = ours - signal.pthread_sigmask(signal.SIG_BLOCK, ours)


def _unblock_signals() -> None:
    signal.pthread_sigmask(signal.SIG_UNBLOCK, _fork.held)


def _restore_handlers_in_child() -> None:
    """Removes our handlers in a forked child, which a Pool must be able to end by SIGTERM."""
    while _replaced:
        _restore(_replaced.pop())
    _unblock_signals()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_block_signals,
        after_in_parent=_unblock_signals,
        after_in_child=_restore_handlers_in_child,
    )
