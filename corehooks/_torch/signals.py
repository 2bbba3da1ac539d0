"""Holds back signals, so that Ctrl-C cannot stop a piece of work half done."""

from __future__ import annotations

# The `signal` module turns each answer into an enum, which would cost more than a small update.
import _signal  # type: ignore[import-not-found]
import ctypes
import os
import threading
from collections.abc import Callable
from itertools import compress
from types import FrameType
from typing import Any

_SIGNALS = sorted(_signal.valid_signals())
_libc = ctypes.PyDLL(None) if os.name == "posix" else None
_Action = ctypes.c_char * 256  # Room for a `struct sigaction`, which is only passed back.


def set_python_handler(number: int, handler: Any) -> None:
    """Replaces one Python handler by another, and keeps any that C code has put in front of it.

    `signal.signal` alone would remove such a one, as faulthandler's.
    """
    if _libc is not None:
        _libc.sigaction(number, None, action := _Action())
    try:
        _signal.signal(number, handler)
    finally:
        if _libc is not None:
            _libc.sigaction(number, action, None)


class deferred_signals:
    """Holds back Python's signal handlers until the end of the block.

    Any handler may raise: Cosmos's timeout comes from SIGALRM. Python runs them in the main thread
    alone, so elsewhere this does nothing.
    """

    _is_deferring = False  # Of nested blocks, the outermost does the work.

    def __init__(self) -> None:
        self._handlers: dict[int, Callable[[int, FrameType | None], Any]] = {}
        self._due: list[tuple[int, FrameType | None]] = []
        self._is_open = False

    def __enter__(self) -> None:
        if (
            deferred_signals._is_deferring
            or threading.current_thread() is not threading.main_thread()
        ):
            return
        handlers = list(map(_signal.getsignal, _SIGNALS))
        self._handlers = dict(
            compress(zip(_SIGNALS, handlers, strict=True), map(callable, handlers))
        )
        self._is_open = True
        try:
            for number in self._handlers:
                set_python_handler(number, self._receive)
        except BaseException:  # From a handler that was not replaced yet.
            self.__exit__()
            raise
        deferred_signals._is_deferring = True

    def __exit__(self, *error: object) -> None:
        if not self._is_open:
            return
        deferred_signals._is_deferring = False
        try:
            self._put_handlers_back()
        except BaseException:  # From one that is back already. The others must follow.
            self._put_handlers_back()
            raise
        finally:
            self._is_open = False
            self._deliver()

    def _receive(self, number: int, frame: FrameType | None) -> None:
        if self._is_open:
            self._due.append((number, frame))
        else:  # Someone has kept this handler, and put it back after the block.
            set_python_handler(number, self._handlers[number])
            self._handlers[number](number, frame)

    def _put_handlers_back(self) -> None:
        for number, handler in self._handlers.items():
            set_python_handler(number, handler)

    def _deliver(self) -> None:
        if self._due:
            number, frame = self._due.pop(0)
            try:
                self._handlers[number](number, frame)
            finally:
                self._deliver()
