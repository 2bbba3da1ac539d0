"""Turns SIGTERM into a request to stop."""

from __future__ import annotations

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any


@contextmanager
def on_sigterm(action: Callable[[], None]) -> Iterator[None]:
    if threading.current_thread() is not threading.main_thread():
        yield  # Python delivers signals to no other.
        return
    replaced: dict[int, Any] = {}

    def handle(number: int, frame: object) -> None:
        # Schedulers signal the DataLoader's workers too, and torch's handler for their death
        # would raise in the middle of the step.
        if hasattr(signal, "SIGCHLD"):
            replaced.setdefault(signal.SIGCHLD, signal.signal(signal.SIGCHLD, signal.SIG_DFL))
        action()

    replaced[signal.SIGTERM] = signal.signal(signal.SIGTERM, handle)
    try:
        yield
    finally:
        for number, handler in replaced.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)
