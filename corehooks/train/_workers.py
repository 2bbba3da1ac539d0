"""Gets a DataLoader over the death of its workers, which a signal to the whole job causes."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from multiprocessing.synchronize import Event
from typing import Any

DEAD_WORKERS = (RuntimeError, OSError, EOFError)


class _DoneEvent:
    """The main process's end of a loader's event, without its lock.

    Workers poll the event under that lock. One that is killed there never releases it.
    """

    def __init__(self, event: Any) -> None:
        self._event, self._is_set = event, False

    def is_set(self) -> bool:
        return self._is_set

    def set(self) -> None:
        if not self._is_set:
            self._is_set = True
            self._event._flag.release()


def iterate(loader: Iterable[Any]) -> Iterator[Any]:
    """Starts an epoch of a loader, in a way that survives the death of its workers."""
    iterator = iter(loader)
    if isinstance(event := getattr(iterator, "_workers_done_event", None), Event):
        vars(iterator)["_workers_done_event"] = _DoneEvent(event)
    return iterator


def forget_workers(loader: Any) -> None:
    """Makes a loader with persistent workers start new workers for its next epoch."""
    if getattr(loader, "persistent_workers", False):
        loader._iterator = None
