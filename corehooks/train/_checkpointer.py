"""When the Trainer saves and resumes, and the hooks around that."""

from __future__ import annotations

import os
import threading
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from typing_extensions import Self

from corehooks import _checks, _random, _ranks
from corehooks._checkpoint import folders
from corehooks._checkpoint.folders import CheckpointError
from corehooks._checkpoint.manifest import MANIFEST
from corehooks._checkpoint.save import Save
from corehooks._files import local_path
from corehooks.core._dispatch import note_failure
from corehooks.core.group import roster_of
from corehooks.core.run import Requests
from corehooks.train import _state
from corehooks.train._loop import Loop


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
        _checks.flag("async_save", self.async_save)
        self.folder()

    def folder(self) -> Path | None:
        return None if self.directory is None else local_path("checkpoint_dir", self.directory)


class Checkpointer:
    """Leaving its block waits for a save that is still being written."""

    def __init__(self, loop: Loop, policy: SavePolicy, claim: object = None) -> None:
        self._loop, self._policy = loop, policy
        self._group, self._run = loop.group, loop.group.run
        self._directory = policy.folder()
        self._finite: set[str] = set()
        self._warned = False
        self._pending: Save | None = None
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
        stateful = sorted(roster_of(self._group).stateful())
        _ranks.agree(run, "their stateful callbacks", stateful, _ranks.SAME_CALLBACKS)
        if (self._directory / MANIFEST).exists():
            raise CheckpointError(f"{self._directory} is one checkpoint. Pass the folder above it.")
        if run.rank == 0:
            folders.clear_scratch(self._directory)
        newest = folders.checkpoints_in(self._directory)[-1:]
        cure = "Put checkpoint_dir on a file system that they share."
        _ranks.agree(run, "their newest checkpoint", [folder.name for folder in newest], cure)
        for folder in newest:
            self._group.on_load_checkpoint_start(loop.model)
            if not (finite := folders.read_manifest(folder).finite):
                self.note_what_is_finite()  # Now, or its infinities would pass for masks.
            extras, self._random_state = _state.restore(loop, folder)
            self._saved_iteration = loop.iteration
            self._group.on_load_checkpoint(loop.model, extras)
            self._group.on_load_checkpoint_end(loop.model, loop.iteration, str(folder))
            if not finite:
                self._warn_of_nonfinite(
                    f"The checkpoint {folder}, from which this run resumes, holds"
                )

    def note_what_is_finite(self) -> None:
        if self._directory is not None and not self._finite:
            self._finite = _state.finite_paths(self._loop)

    def restore_random_state(self) -> None:
        """Comes last, since the hooks that open a run may draw random numbers."""
        if self._random_state is not None:
            _random.set_state(self._random_state, self._loop.device)

    def save_if_asked(self, requests: Requests) -> None:
        if requests.checkpoint:
            self._save(ephemeral=requests.only_pinned)

    def after_step(self, requests: Requests, *, last: bool) -> None:
        if self._directory is None:
            self.save_if_asked(requests)
            return
        # All ranks report a save at the same step, since the hook may make a collective.
        if self._pending and all(_ranks.gather(self._run, self._pending.done.is_set())):
            self._finish()
        asked = requests.checkpoint and not requests.only_pinned
        if last or asked or self._is_due(self._policy.save_iter):
            self._save(ephemeral=False)
        elif requests.only_pinned or (
            self._is_due(self._policy.ephemeral_save_iter) and not requests.ephemeral_blocked
        ):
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
        folder = folders.folder_for(self._directory, loop.iteration)
        save = Save(self._run, folder, loop.iteration, ephemeral, self._run.pinned)
        self._group.on_save_checkpoint_start(loop.model, loop.iteration)
        extras: dict[str, Any] = {}
        self._group.on_save_checkpoint(loop.model, extras)
        snapshot = _state.take_snapshot(loop, extras, copy=policy.async_save, finite=self._finite)
        if policy.async_save:
            # No daemon: one that is inside torch when Python exits aborts the process.
            writer = threading.Thread(target=save.write, args=(snapshot, policy.keep_last))
            try:
                writer.start()
            finally:  # Ctrl-C may come just as it has started.
                self._pending = save if writer.ident else None
        else:
            save.write(snapshot, policy.keep_last)
            self._pending = save
        self._saved_iteration = loop.iteration
        self._group.on_save_checkpoint_end(loop.model, loop.iteration)
        if not policy.async_save:
            self._finish()

    def _finish(self) -> None:
        if self._pending is None:
            return
        self._pending.done.wait()
        save, self._pending = self._pending, None
        if save.error is not None:
            raise save.error
        if save.nonfinite:
            self._warn_of_nonfinite(
                f"At iteration {save.iteration}, {_checks.some_of(save.nonfinite, 3)} hold"
            )
        self._run.last_checkpoint = str(save.folder)
        self._group.on_save_checkpoint_success(save.iteration, save.elapsed)

    def _warn_of_nonfinite(self, subject: str) -> None:
        if self._directory is None or self._warned or self._run.rank:
            return
        self._warned, good = True, folders.newest_finite(self._directory)
        then = "There is no finite checkpoint to go back to."
        if good is not None:
            then = (
                f"The newest finite one, {good}, is kept. To go back to it, move newer ones away."
            )
        warnings.warn(f"{subject} NaN or infinity. {then}", RuntimeWarning, stacklevel=2)
