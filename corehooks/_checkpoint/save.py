"""The steps of one save, which all ranks take together."""

from __future__ import annotations

import threading
import time
import warnings
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any, TypeVar

import torch.distributed as dist

from corehooks import _ranks
from corehooks._checkpoint import folders
from corehooks._checkpoint.folders import CheckpointError
from corehooks._checkpoint.manifest import FORMAT, Manifest, checksum_of
from corehooks._checkpoint.store import Snapshot
from corehooks._files import cause_of

T = TypeVar("T")


class Save:
    """Writes one checkpoint. Its collectives have their own group, so any thread may run it."""

    def __init__(
        self,
        run: _ranks.Ranks,
        folder: Path,
        iteration: int,
        ephemeral: bool = False,
        pinned: Collection[int] = (),
    ) -> None:
        self.folder, self.iteration, self._ephemeral = folder, iteration, ephemeral
        self._rank, self._world_size, self._pinned = run.rank, run.world_size, sorted(pinned)
        alone = self._world_size == 1
        self._group = None if alone else _ranks.side_group(run.process_group, "checkpoint")
        self._started = time.perf_counter()
        self.elapsed = 0.0
        self.nonfinite: list[str] = []
        self.error: BaseException | None = None
        self.done = threading.Event()
        """Not Thread.join, which after an interrupt may claim that a running thread has ended."""

    def write(self, snapshot: Snapshot, keep_last: int | None) -> None:
        try:
            self._write(snapshot)
            self.elapsed = time.perf_counter() - self._started
        except BaseException as error:
            self.error = error
        try:
            if self._rank == 0:
                if self.error is None:
                    folders.prune(self.folder.parent, keep_last, self._pinned)
                folders.clear_scratch(self.folder.parent)
        except OSError as error:
            warnings.warn(f"An old checkpoint could not be deleted: {error}", stacklevel=1)
        finally:
            self.done.set()

    def _write(self, snapshot: Snapshot) -> None:
        partial, first = folders.partial_for(self.folder), self._rank == 0
        self._together(lambda: partial.mkdir() if first else None)
        self._together(lambda: snapshot.write_skeleton(partial, self._rank, self._world_size))
        self._together(lambda: snapshot.write_tensors(partial, self._group))

        def inspect() -> tuple[dict[str, int], list[str], list[int]]:
            own = [p for p in partial.iterdir() if folders.writer_of(p.name) == self._rank]
            return {p.name: checksum_of(p) for p in own}, snapshot.nonfinite(), self._pinned

        checksums, nonfinite, pinned = zip(*self._together(inspect), strict=True)
        self.nonfinite = list(dict.fromkeys(name for names in nonfinite for name in names))
        self._pinned = sorted({iteration for each in pinned for iteration in each})

        def publish() -> None:
            sizes = {path.name: path.stat().st_size for path in sorted(partial.iterdir())}
            sums = {name: checksum for each in checksums for name, checksum in each.items()}
            details = FORMAT, self.iteration, self._world_size, self._ephemeral, sizes, sums
            folders.publish(self.folder, Manifest(*details, not self.nonfinite, self._pinned))

        self._together(lambda: publish() if first else None)

    def _together(self, action: Callable[[], T]) -> list[T]:
        """Runs the action on each rank, and raises on all if it failed on any."""
        outcome: tuple[Any, str | None]
        failure = None
        try:
            outcome = action(), None
        except Exception as error:
            outcome, failure = (None, cause_of(error, self.folder.parent)), error
        outcomes: list[Any] = [outcome] * self._world_size
        if self._group is not None:
            dist.all_gather_object(outcomes, outcome, group=self._group)
        if cause := next((cause for _, cause in outcomes if cause), None):
            raise CheckpointError(
                f"Saving {self.folder} failed, and older checkpoints are untouched: {cause}"
            ) from failure
        return [result for result, _ in outcomes]
