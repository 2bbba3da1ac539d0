"""Follows a trainer's saves, from a callback's request to the report of their success."""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass

from corehooks.bridges._pins import Pins


@dataclass
class _Save:
    iteration: int
    started: float
    ephemeral: bool
    path: str | None = None
    """Set by `SaveTracker.reusable_as`."""


class SaveTracker:
    """Follows each save of a trainer: it is requested, begins, finishes and is reported."""

    def __init__(self, pins: Pins) -> None:
        self.pins = pins
        self.due = False
        """Whether a callback has asked for a save that has not begun."""
        self.only_pinned = False
        """Whether the save that is due is wanted only for as long as it stays pinned."""
        self._latest: _Save | None = None
        self._unfinished: dict[int, _Save] = {}
        self._finished: deque[tuple[int, float, str | None]] = deque()

    def reset(self) -> None:
        """Forgets the saves of an earlier run."""
        self.due, self._latest, self._unfinished = False, None, {}

    def request(self, iteration: int, *, only_pinned: bool) -> None:
        """Makes a save due, unless the latest one serves."""
        if self.path_of(iteration) and self._latest and (only_pinned or not self._latest.ephemeral):
            return
        self.only_pinned = only_pinned and (self.only_pinned or not self.due)
        self.due = True

    def began(self, iteration: int, *, ephemeral: bool = False) -> None:
        """Records that a save has begun. An ephemeral save serves only a request to pin."""
        self._latest = self._unfinished[iteration] = _Save(
            iteration, time.perf_counter(), ephemeral
        )
        if self.only_pinned or not ephemeral:
            self.due = False

    def reusable_as(self, path: str) -> None:
        """Lets the latest save serve later requests of its step, for a trainer that saves first."""
        if self._latest is not None:
            self._latest.path = path

    def path_of(self, iteration: int) -> str | None:
        """Where this iteration was saved, if that save is reusable."""
        return self._latest.path if self._latest and self._latest.iteration == iteration else None

    def finished(self, iteration: int, path: object = None) -> None:
        """Records that a save has finished. Any thread may call this, and repeats are ignored."""
        if (save := self._unfinished.pop(iteration, None)) is not None:
            where = None if path is None else str(path)
            self._finished.append((iteration, time.perf_counter() - save.started, where))

    def reports(self) -> Iterator[tuple[int, float, str | None]]:
        """The iteration, the seconds and the lasting path of each save that has finished since."""
        while self._finished:
            iteration, elapsed, path = self._finished.popleft()
            yield iteration, elapsed, path and self.pins.saved(iteration, path)
