"""The steps of one save, which all ranks take together."""

from __future__ import annotations

import threading
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch.distributed as dist

from corehooks.core import _ranks
from corehooks.core.run import Run
from corehooks.train import _folders
from corehooks.train._folders import CheckpointError
from corehooks.train._store import Snapshot


class Save:
    """Writes one checkpoint. Its collectives have their own group, so any thread may run it."""

    def __init__(self, run: Run, folder: Path, iteration: int, ephemeral: bool) -> None:
        self.folder, self.iteration, self._ephemeral = folder, iteration, ephemeral
        self._rank, self._world_size = run.rank, run.world_size
        alone = self._world_size == 1
        self._group = None if alone else _ranks.side_group(run.process_group, "checkpoint")
        self._started = time.perf_counter()
        self.elapsed = 0.0
        self.error: BaseException | None = None
        self.thread: threading.Thread | None = None

    def write(self, snapshot: Snapshot, keep_last: int | None) -> None:
        partial, first = _folders.partial_for(self.folder), self._rank == 0
        try:
            self._together(lambda: partial.mkdir() if first else None)
            write_tensors = self._together(lambda: snapshot.write(partial, self._rank, self._group))
            self._together(write_tensors)
            details = self.folder, self.iteration, self._world_size, self._ephemeral
            self._together(lambda: _folders.publish(*details) if first else None)
            self.elapsed = time.perf_counter() - self._started
        except BaseException as error:
            self.error = error
        if first:
            try:
                if self.error is None:
                    _folders.prune(self.folder.parent, keep_last)
                _folders.clear_scratch(self.folder.parent)
            except OSError as error:
                warnings.warn(f"An old checkpoint could not be deleted: {error}", stacklevel=1)

    def _together(self, action: Callable[[], Any]) -> Any:
        """Runs the action on each rank, and raises on all if it failed on any."""
        result, failure = None, None
        try:
            result = action()
        except Exception as error:
            failure = error
        causes = [failure and f"{type(failure).__name__}: {failure}"] * self._world_size
        if self._group is not None:
            dist.all_gather_object(causes, causes[0], group=self._group)
        if cause := next(filter(None, causes), None):
            raise CheckpointError(
                f"Saving {self.folder} failed, and older checkpoints are untouched. {cause}"
            ) from failure
        return result
