"""Writes one checkpoint, with all ranks."""

from __future__ import annotations

import threading
import time
import warnings
from collections.abc import Callable, Collection
from contextlib import suppress
from itertools import chain
from typing import Any, TypeVar

import torch.distributed as dist

from corehooks._checkpoint import folders
from corehooks._checkpoint.checksums import crc32
from corehooks._checkpoint.folders import CheckpointError
from corehooks._checkpoint.lock import DirectoryClaim
from corehooks._checkpoint.manifest import FORMAT, METADATA, Manifest
from corehooks._checkpoint.staging import StagedState
from corehooks._storage import files
from corehooks._torch import collectives
from corehooks.core import _checks

T = TypeVar("T")


class CheckpointWriter:
    """Writes one checkpoint. Its collectives have their own group, so any thread may run it."""

    def __init__(
        self,
        run: collectives.Ranks,
        claim: DirectoryClaim,
        iteration: int,
        ephemeral: bool = False,
        pinned: Collection[int] = (),
    ) -> None:
        self.folder, self.iteration = folders.folder_for(claim.directory, iteration), iteration
        self._claim, self._ephemeral, self._pinned = claim, ephemeral, sorted(pinned)
        self._rank, self._world_size = run.rank, run.world_size
        alone = self._world_size == 1
        self._group = None if alone else collectives.side_group(run.process_group, "checkpoint")
        self._attempt = folders.new_attempt()  # Rank 0's is used.
        self._is_marked = self._may_exist = False
        self._names: Collection[str] = ()
        self._started = time.perf_counter()
        self.elapsed = 0.0
        self.nonfinite: list[str] = []
        self.left_out: list[str] = []
        """Why, for each part of the state that the checkpoint lacks."""
        self.error: BaseException | None = None
        self.done = threading.Event()
        """Not Thread.join, which after an interrupt may claim that a running thread has ended."""

    def write(self, state: StagedState, keep_last: int | None) -> None:
        """Writes the checkpoint. It sets `error` if that fails, and `done` in any case."""
        try:
            self._write(state)
            self.elapsed = time.perf_counter() - self._started
        except BaseException as error:
            self.error = error
        try:
            if self._rank == 0 and self.error is None:
                self._delete_outdated(None if self.left_out else keep_last)
            elif self._rank == 0:
                self._discard()
        except OSError as error:
            warnings.warn(f"An old checkpoint could not be deleted: {error}", stacklevel=1)
        finally:
            self.done.set()

    def raise_if_incomplete(self) -> None:
        if self.left_out:
            raise CheckpointError(f"{self.left_out[0]} All else is saved in {self.folder}.")

    def _write(self, state: StagedState) -> None:
        first = self._rank == 0
        found = self._on_all_ranks(lambda: (state.nan_weights(), state.nonfinite_moments()))
        weights, self.nonfinite = (
            list(dict.fromkeys(chain(*each))) for each in zip(*found, strict=True)
        )
        if weights:
            raise FloatingPointError(
                f"At iteration {self.iteration}, {_checks.some_of(weights, 3)} hold NaN, so the "
                "run stops without saving. Older checkpoints are untouched. To skip bad batches, "
                "clip the gradients, as with FusedAdamW(max_grad_norm=1)."
            )
        self._attempt = self._on_all_ranks(lambda: self._begin() if first else "")[0]
        self._pinned = sorted({*chain(*self._on_all_ranks(lambda: self._pinned))})
        self._write_files(state)

    def _write_files(self, state: StagedState) -> None:
        from corehooks._checkpoint import distcp_writer

        data, writers = folders.data_of(self.folder, self._attempt), []

        def write_skeleton() -> tuple[str, int, int]:
            content, tensors = state.contents(self._world_size)
            writers.append(distcp_writer.RankWriter(tensors))
            (data / (name := folders.rank_file(self._rank))).write([content])
            return name, len(content), crc32(content)

        def commit() -> None:
            (data / METADATA).write([content := distcp_writer.metadata_of(offers, written)])
            checked = [*skeletons, (METADATA, len(content), crc32(content))]
            files = {name: size for each in written for name, size in each.files.items()}
            files |= {name: size for name, size, _ in checked}
            self._commit(files, {name: checksum for name, _, checksum in checked})

        skeletons, results = self._on_all_ranks(write_skeleton), []
        self.left_out = list(chain(*self._on_all_ranks(lambda: list(state.left_out.values()))))
        offers = self._collect(writers[0].offer)
        share = self._scatter(distcp_writer.assign_chunks(offers))
        self._on_all_ranks(lambda: results.append(writers[0].write(data, self._rank, share)))
        written = self._collect(results[0])
        self._on_all_ranks(lambda: None if self._rank else commit())

    def _begin(self) -> str:
        self._claim.listing()
        self._is_marked = True
        folders.mark(self.folder, self._attempt)
        return self._attempt

    def _commit(self, files: dict[str, int], checksums: dict[str, int]) -> None:
        manifest = Manifest(
            format=FORMAT,
            iteration=self.iteration,
            world_size=self._world_size,
            ephemeral=self._ephemeral,
            files=dict(sorted(files.items())),
            checksums=dict(sorted(checksums.items())),
            finite=not self.nonfinite,
            pinned=self._pinned,
            data=self._attempt,
        )
        missing = folders.missing_from(self.folder, manifest)
        self._claim.listing()
        if missing:
            raise OSError(f"on rank 0, {missing}. All ranks must share the file system or store")
        self._may_exist = True
        folders.commit(self.folder, manifest, self._claim.listing)
        self._claim.manifests[self.folder] = manifest
        with suppress(OSError):  # The checkpoint exists, whatever the store does next.
            self._names = self._claim.listing()

    def _delete_outdated(self, keep_last: int | None) -> None:
        """Deletes the checkpoints that this save makes outdated.

        It goes by the listing after the commit, which showed that no newer job had begun.
        """
        claim = self._claim
        folders.unmark(self.folder, self._attempt)
        names = [name for name in self._names if not name.endswith(self._attempt)]
        folders.sweep(claim.directory, names, None if claim.is_alone else self.iteration)
        checkpoints = folders.checkpoints_in(claim.directory, names)
        if self.folder in checkpoints:  # Later ones hold NaN, or are an ousted job's.
            earlier = checkpoints[: checkpoints.index(self.folder) + 1]
            folders.prune(earlier, claim.manifests, keep_last, self._pinned)

    def _discard(self) -> None:
        """Deletes the files of a save that failed.

        In a store the marker stays, for a request that lands late. A later save sweeps it.
        """
        with suppress(OSError):
            if self._is_marked and self._claim.is_alone:
                folders.clear(self.folder, self._attempt)
            elif self._is_marked and not self._may_exist:
                folders.delete_our_files(folders.data_of(self.folder, self._attempt))

    def _collect(self, value: T) -> list[T]:
        """Every rank's value on rank 0, and none on the others."""
        values = [] if self._rank else [value] * self._world_size
        if self._group is not None:
            dist.gather_object(value, values or None, group=self._group, group_dst=0)
        return values

    def _scatter(self, values: list[T]) -> T:
        """This rank's part of rank 0's values."""
        own: list[Any] = values[:1] or [None]
        if self._group is not None:
            dist.scatter_object_list(own, values or None, group=self._group, group_src=0)
        part: T = own[0]
        return part

    def _on_all_ranks(self, action: Callable[[], T]) -> list[T]:
        """Runs the action on each rank, and raises on all if it failed on any."""
        outcome: tuple[Any, str | None]
        failure = None
        try:
            outcome = action(), None
        except CheckpointError as error:
            outcome = None, str(error)
        except Exception as error:
            outcome, failure = (None, files.cause_of(error)), error
        outcomes: list[Any] = [outcome] * self._world_size
        if self._group is not None:
            dist.all_gather_object(outcomes, outcome, group=self._group)
        if cause := next((cause for _, cause in outcomes if cause), None):
            raise CheckpointError(
                f"Saving {self.folder} failed, and older checkpoints are untouched: {cause}"
            ) from failure
        return [result for result, _ in outcomes]
