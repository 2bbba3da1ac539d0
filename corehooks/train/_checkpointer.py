"""When the Trainer saves and resumes, and the hooks around that."""

from __future__ import annotations

import os
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

from typing_extensions import Self

from corehooks._checkpoint import folders
from corehooks._checkpoint.collector import collector_paused
from corehooks._checkpoint.folders import CheckpointError
from corehooks._checkpoint.lock import DirectoryClaim, on_all_ranks
from corehooks._checkpoint.reader import newest_without_nan, open_checkpoint
from corehooks._checkpoint.writer import CheckpointWriter
from corehooks._storage.files import Location, location
from corehooks._torch import collectives, module_utils, rng
from corehooks.core import _checks
from corehooks.core._dispatch import add_note, note_failure
from corehooks.run.run import Requests
from corehooks.train import _state
from corehooks.train._data import DataOrderError
from corehooks.train._frozen import FrozenWeights
from corehooks.train._settings import ScriptSettings
from corehooks.train._step_runner import StepRunner

_SECONDS_FOR_OTHER_RANKS_TO_FAIL = 5
_NEEDS_A_STATE = (
    "A sampler or an IterableDataset that shuffles by itself needs a state_dict, and torchdata's "
    "StatefulDataLoader. For batches that are drawn at random, pass the function that draws one."
)
_NEEDS_INDICES = "Only a DataLoader with a DistributedSampler or its like goes on with other ranks."


@dataclass(frozen=True)
class SavePolicy:
    """The arguments of `Trainer` that say where and when to save."""

    directory: str | os.PathLike[str] | None
    save_iter: int | None
    keep_last: int | None
    ephemeral_save_iter: int | None
    async_save: bool
    save_frozen: bool = True

    def __post_init__(self) -> None:
        for name in ("save_iter", "keep_last", "ephemeral_save_iter"):
            _checks.optional_count(name, getattr(self, name))
        asked = [name for name, value in vars(self).items() if value and name != "save_frozen"]
        if self.directory is None and asked:
            raise ValueError(f"{asked[0]} is set, but there is no checkpoint_dir to save to.")
        _checks.flag("async_save", self.async_save)
        _checks.flag("save_frozen", self.save_frozen)
        self.folder()

    def folder(self) -> Location | None:
        return None if self.directory is None else location("checkpoint_dir", self.directory)


class Checkpointer:
    """Saves and resumes a run. Leaving its block waits for a save that is being written."""

    def __init__(
        self, runner: StepRunner, policy: SavePolicy, claim: DirectoryClaim | None
    ) -> None:
        self._runner, self._policy = runner, policy
        self._group, self._run = runner.group, runner.group.run
        self._claim = claim
        if claim is not None:
            self._settings = ScriptSettings(runner)
        self._frozen_weights: FrozenWeights | None = None
        self._warned = self._has_failed = False
        self._pending: CheckpointWriter | None = None
        self._saved_iteration: int | None = None
        self._random_state: dict[str, Any] | None = None
        self._edits: tuple[Location, list[str]] | None = None  # Since the checkpoint it resumed.

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        try:
            self._wait_for_pending_save()
        except Exception as later:
            if error is None:
                raise
            note_failure(error, later)
        finally:
            if self._claim is not None:
                self._settings.added_groups.allow_repeats()
                self._settings.remember()

    def resume(self, max_iter: int, *, restart_epoch: bool) -> None:
        """Loads the newest checkpoint into the run, if the directory has a checkpoint."""
        if self._claim is None:
            return
        runner, run, claim = self._runner, self._run, self._claim
        stateful = sorted(self._group.stateful())
        collectives.agree(run, "their stateful callbacks", stateful, collectives.SAME_CALLBACKS)
        on_all_ranks(run, lambda: _state.check_model_can_be_saved(runner.model))
        if not self._policy.save_frozen:
            self._frozen_weights = FrozenWeights(module_utils.plain_state(runner.model))
        name = on_all_ranks(run, lambda: None if run.rank else _newest_name(claim))[0]
        if name is None:
            return
        self._group.on_load_checkpoint_start(runner.model)
        checkpoint = open_checkpoint(folder := claim.directory / name, run)
        state, ranks = (
            _state.restore(runner, self._settings, checkpoint, self._frozen_weights),
            checkpoint.manifest.world_size,
        )
        self._edits = folder, state["edits"]
        self._settings.added_groups.ignore_repeats()
        self._random_state = state["random"] if ranks == run.world_size else None
        try:
            if runner.iteration < max_iter:
                runner.stream.resume(state["data"], run, ranks, state["random"], runner.signalled)
        except DataOrderError as lost:
            if not restart_epoch:
                raise CheckpointError(
                    f"{folder} cannot go on in its epoch: {lost}. Resume with the same loader and "
                    "ranks, or pass Trainer(restart_epoch=True) to start that epoch again. "
                    f"{_NEEDS_A_STATE if ranks == run.world_size else _NEEDS_INDICES}"
                ) from None
        self._saved_iteration = runner.iteration
        self._group.on_load_checkpoint(runner.model, state["extras"])
        self._group.on_load_checkpoint_end(runner.model, runner.iteration, folder.address)

    def refuse_other_settings(self) -> None:
        """Raises if the script has changed. Call it for a resumed run that stops at once."""
        if self._edits is not None and self._run.max_iter:
            _state.refuse_other_settings(*self._edits, self._run)

    def finish_resuming(self) -> None:
        """Restores the random state and the learning rate.

        That comes last, since the hooks that open a run may change both.
        """
        if self._claim is not None:
            self._settings.added_groups.finish_resuming()
            self._settings.follow_changed_function()
            self.note_changes()
        if self._random_state is not None:
            rng.set_state(self._random_state, self._runner.device)

    def note_changes(self) -> None:
        """Records the modes and the parameter groups with which the next step begins."""
        if self._claim is not None:
            self._settings.freezing.note_modes()
            self._settings.added_groups.note()

    def save_if_asked(self, requests: Requests) -> None:
        if requests.checkpoint:
            self._save(ephemeral=requests.only_pinned)

    def save_again(self) -> None:
        """Replaces the checkpoint of this step, since the callbacks' state has changed."""
        self._saved_iteration = None
        self._save(ephemeral=False)

    def after_step(self, requests: Requests, *, last: bool) -> None:
        """Saves if this step is due, was requested, or is the last."""
        if self._claim is None:
            self.save_if_asked(requests)
            return
        # All ranks report a save at the same step, since the hook may make a collective.
        if self._pending and all(collectives.gather(self._run, self._pending.done.is_set())):
            self._wait_for_pending_save()
        asked = requests.checkpoint and not requests.only_pinned
        if last or asked or self._is_due(self._policy.save_iter):
            self._save(ephemeral=False)
        elif requests.only_pinned or (
            self._is_due(self._policy.ephemeral_save_iter) and not requests.ephemeral_blocked
        ):
            self._save(ephemeral=True)

    def save_after_error(self, error: Exception, owes_validation: Callable[[], bool]) -> None:
        """Saves the last whole step, if all ranks have met such an error. It raises nothing."""
        runner, claim = self._runner, self._claim
        if claim is None or self._has_failed:
            return
        with _noted_on(error):
            self._group.on_error(error, self._run.iteration)  # That ends any swap of an average.
        with _noted_on(error):
            if not runner.go_to_last_whole_step() or runner.iteration in (0, self._saved_iteration):
                return
            place = f"{claim.job_file} {runner.iteration} {type(error).__name__}"
            if not collectives.all_arrive(self._run, place, _SECONDS_FOR_OTHER_RANKS_TO_FAIL):
                return
            runner.owes_validation = owes_validation()
            is_last = runner.iteration == self._run.max_iter
            ephemeral = not (is_last or self._is_due(self._policy.save_iter))
            self._save(ephemeral=ephemeral, guard=lambda: _noted_on(error))
            self._wait_for_pending_save()
            add_note(error, f"Iteration {runner.iteration} is saved in {claim.directory}.")

    def _is_due(self, interval: int | None) -> bool:
        return interval is not None and self._runner.iteration % interval == 0

    def _save(
        self, *, ephemeral: bool, guard: Callable[[], AbstractContextManager[None]] = nullcontext
    ) -> None:
        """Saves the current step, unless that step is saved already.

        `guard` goes around the callbacks' code that comes before the writing.
        """
        runner, policy = self._runner, self._policy
        if self._claim is None:
            warnings.warn(
                "A checkpoint was requested, but there is no checkpoint_dir.", stacklevel=2
            )
            return
        if self._saved_iteration == runner.iteration:
            return
        self._wait_for_pending_save()
        save = CheckpointWriter(self._run, self._claim, runner.iteration, ephemeral, self._run.kept)
        extras: dict[str, Any] = {}
        with guard():
            self._group.on_save_checkpoint_start(runner.model, runner.iteration)
        with guard():
            self._group.on_save_checkpoint(runner.model, extras)
        callbacks = self._group.gather_state(guard)
        staged = _state.stage(
            runner, self._settings, callbacks, extras, self._frozen_weights, copy=policy.async_save
        )
        if policy.async_save:
            # No daemon: one that is inside torch when Python exits aborts the process.
            writer = threading.Thread(target=save.write, args=(staged, policy.keep_last))
            try:
                writer.start()
            finally:  # Ctrl-C may come just as it has started.
                self._pending = save if writer.ident else None
        else:
            with collector_paused():
                save.write(staged, policy.keep_last)
            self._pending = save
        self._saved_iteration = runner.iteration
        self._group.on_save_checkpoint_end(runner.model, runner.iteration)
        if not policy.async_save:
            self._wait_for_pending_save()

    def _wait_for_pending_save(self) -> None:
        if self._pending is None:
            return
        self._pending.done.wait()
        save, self._pending = self._pending, None
        self._has_failed = bool(save.error or save.left_out)
        if save.error is not None:
            raise save.error
        if save.nonfinite and not self._warned and self._run.rank == 0:
            self._warned = True
            warnings.warn(
                f"At iteration {save.iteration}, {_checks.some_of(save.nonfinite, 3)} hold NaN or "
                "infinity. An infinite moment stops its weight for good, so clip the gradients.",
                RuntimeWarning,
                stacklevel=2,
            )
        self._run.last_checkpoint = save.folder.address
        self._group.on_save_checkpoint_success(save.iteration, save.elapsed)
        save.raise_if_incomplete()


@contextmanager
def _noted_on(error: BaseException) -> Iterator[None]:
    """Catches any further error in the block, and adds it to `error` as a note."""
    try:
        yield
    except Exception as later:
        note_failure(error, later)


def _newest_name(claim: DirectoryClaim) -> str | None:
    with folders.reading(claim.directory):
        # That listing has the job's own file, so it is not empty for want of a bucket or a right.
        newest = newest_without_nan(folders.newest_first(claim.directory, claim.listing()))
    return None if newest is None else newest.name
