"""When to save, and the steps of a save that all ranks take together."""

from __future__ import annotations

import os
import threading
import time
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch.distributed as dist
from typing_extensions import Self

from corehooks import _checks
from corehooks.core import ranks
from corehooks.core.dispatch import note_failure
from corehooks.core.run import Requests, Run
from corehooks.train import _folders, _random, _state
from corehooks.train._folders import CheckpointError
from corehooks.train._loop import Loop
from corehooks.train._store import Snapshot


@dataclass(frozen=True)
class SavePolicy:
    directory: str | os.PathLike[str] | None
    save_iter: int | None
    keep_last: int | None
    ephemeral_save_iter: int | None
    async_save: bool

    def __post_init__(self) -> None:
        for name in ("save_iter", "keep_last", "ephemeral_save_iter"):
            _checks.optional_count(name, getattr(self, name))
        asked = [name for name, value in vars(self).items() if value]
        if self.directory is None and asked:
            raise ValueError(f"{asked[0]} is set, but there is no checkpoint_dir to save to.")
        if "://" in str(self.directory):
            raise ValueError("checkpoint_dir must be on a file system, where renaming is atomic.")


class _Save:
    """Writes one checkpoint. Its collectives have their own group, so any thread may run it."""

    def __init__(self, run: Run, folder: Path, iteration: int, ephemeral: bool) -> None:
        self.folder, self.iteration, self._ephemeral = folder, iteration, ephemeral
        self._rank, self._world_size = run.rank, run.world_size
        alone = self._world_size == 1
        self._group = None if alone else ranks.side_group(run.process_group, "checkpoint")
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


class Checkpointer:
    """Leaving its block waits for a save that is still being written."""

    def __init__(self, loop: Loop, policy: SavePolicy) -> None:
        self._loop, self._policy = loop, policy
        self._group, self._run = loop.group, loop.group.run
        given = policy.directory
        self._directory = None if given is None else Path(given).expanduser().absolute()
        self._pending: _Save | None = None
        self._saved_iteration: int | None = None
        self._random_state: dict[str, Any] | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        try:
            self._finish()
        except Exception as later:
            if error is None:
                raise
            note_failure(error, later)

    def resume(self) -> None:
        if self._directory is None:
            return
        loop, run = self._loop, self._run
        cure = "Give all ranks the same callbacks, and test run.rank inside them."
        ranks.agree(run, "their stateful callbacks", sorted(self._group._stateful()), cure)
        if (self._directory / _folders.MANIFEST).exists():
            raise CheckpointError(f"{self._directory} is one checkpoint. Pass the folder above it.")
        self._directory.mkdir(parents=True, exist_ok=True)
        if run.rank == 0:
            _folders.clear_scratch(self._directory)
        newest = _folders.checkpoints_in(self._directory)[-1:]
        cure = "Put checkpoint_dir on a file system that they share."
        ranks.agree(run, "their newest checkpoint", [folder.name for folder in newest], cure)
        for folder in newest:
            self._group.on_load_checkpoint_start(loop.model)
            extras, self._random_state = _state.restore(loop, folder)
            self._saved_iteration = loop.iteration
            self._group.on_load_checkpoint(loop.model, extras)
            self._group.on_load_checkpoint_end(loop.model, loop.iteration, str(folder))

    def restore_random_state(self) -> None:
        """Comes last, since the hooks that open a run may draw random numbers."""
        if self._random_state is not None:
            _random.set_state(self._random_state, self._loop.device)

    def save_if_asked(self, requests: Requests) -> None:
        if requests.checkpoint:
            self._save(ephemeral=False)

    def after_step(self, requests: Requests, *, last: bool) -> None:
        if self._directory is None:
            self.save_if_asked(requests)
            return
        # All ranks report a save at the same step, since the hook may make a collective.
        thread = self._pending and self._pending.thread
        if thread and not any(ranks.gather(self._run, thread.is_alive())):
            self._finish()
        if last or requests.checkpoint or self._is_due(self._policy.save_iter):
            self._save(ephemeral=False)
        elif self._is_due(self._policy.ephemeral_save_iter) and not requests.ephemeral_blocked:
            self._save(ephemeral=True)

    def _is_due(self, interval: int | None) -> bool:
        return interval is not None and self._loop.iteration % interval == 0

    def _save(self, *, ephemeral: bool) -> None:
        loop, policy = self._loop, self._policy
        if self._directory is None:
            warnings.warn(
                "A checkpoint was requested, but there is no checkpoint_dir.", stacklevel=2
            )
            return
        if self._saved_iteration == loop.iteration:
            return
        self._finish()
        folder = _folders.folder_for(self._directory, loop.iteration)
        save = _Save(self._run, folder, loop.iteration, ephemeral)
        self._group.on_save_checkpoint_start(loop.model, loop.iteration)
        extras: dict[str, Any] = {}
        self._group.on_save_checkpoint(loop.model, extras)
        arguments = _state.take_snapshot(loop, extras, copy=policy.async_save), policy.keep_last
        self._pending, self._saved_iteration = save, loop.iteration
        if policy.async_save:
            save.thread = threading.Thread(target=save.write, args=arguments, daemon=True)
            save.thread.start()
        else:
            save.write(*arguments)
        self._group.on_save_checkpoint_end(loop.model, loop.iteration)
        if not policy.async_save:
            self._finish()

    def _finish(self) -> None:
        if self._pending is None:
            return
        if self._pending.thread:
            self._pending.thread.join()
        save, self._pending = self._pending, None
        if save.error is not None:
            raise save.error
        self._run.last_checkpoint = str(save.folder)
        self._group.on_save_checkpoint_success(save.iteration, save.elapsed)
