"""One job a folder.

A file system's lock refuses a second job. A store has no lock, and a dead job cannot be told from a
live one there, so the newer job takes over: each puts a numbered file into the folder, and deletes
those of earlier jobs. A job commits and deletes checkpoints only while its file is the highest.
Since an ousted job's requests may still land, it deletes only its own files, and what a checkpoint
that it has completed makes outdated.
"""

from __future__ import annotations

import errno
import re
import secrets
import warnings
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from corehooks._checkpoint import folders
from corehooks._checkpoint.folders import CheckpointError
from corehooks._checkpoint.manifest import MANIFEST, Manifest
from corehooks._storage import files
from corehooks._storage.files import Location
from corehooks._storage.local import LocalPath
from corehooks._torch import collectives

T = TypeVar("T")
_LOCK = ".corehooks-lock"
_JOB = re.compile(r"\.corehooks-job-(\d{8})-[0-9a-f]{12}")


class SupersededError(CheckpointError):
    """A newer job has taken over the folder."""


@dataclass
class DirectoryClaim:
    """A job's right to save to a directory."""

    directory: Location
    job_file: str | None = None
    """None where a host trainer, and not we, keeps other jobs away."""
    is_alone: bool = True
    """Whether no other job can be at work there, and no request can land late."""
    manifests: dict[Location, Manifest | None] = field(default_factory=dict)
    """Those read so far. They never change, so a long run reads each once."""

    def listing(self) -> Collection[str]:
        """The names in the directory. None is a newer job's, or this raises."""
        names = self.directory.sizes()
        if self.job_file and max(filter(_JOB.fullmatch, names), default=None) != self.job_file:
            raise SupersededError(
                f"Another job has taken over {self.directory}, or that folder was deleted, so this "
                "job stops. Give each job its own checkpoint_dir."
            )
        return names


@contextmanager
def claimed(directory: Location, run: collectives.Ranks) -> Iterator[DirectoryClaim]:
    """Checks that every rank can use the directory, takes it, and sweeps it. A collective."""
    with ExitStack() as held:
        taken = on_all_ranks(
            run, lambda: (None, False) if run.rank else _claim_directory(directory, held)
        )[0]
        claim = DirectoryClaim(directory, *taken)
        if run.world_size > 1:
            on_all_ranks(run, lambda: _check_shared(claim, run.rank))
        yield claim


def on_all_ranks(run: collectives.Ranks, action: Callable[[], T]) -> list[T]:
    """Every rank's result. If a file or checkpoint fails any rank, all raise that error."""
    result: Any = None
    failure: Exception | None = None
    try:
        result = action()
    except (OSError, CheckpointError) as error:
        failure = error
    outcomes = collectives.gather(run, (result, failure))
    if failure := failure or next((error for _, error in outcomes if error), None):
        raise failure
    return [result for result, _ in outcomes]


@contextmanager
def _as_checkpoint_error(directory: Location) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if isinstance(directory, Path):
            raise
        raise CheckpointError(f"The run cannot start. {error}") from error


def _claim_directory(directory: Location, held: ExitStack) -> tuple[str | None, bool]:
    """Returns the job's file, and whether it holds the lock."""
    with _as_checkpoint_error(directory):
        files.check_writable("checkpoint_dir", directory)
        is_alone = isinstance(directory, Path) and _lock(directory / _LOCK, held)
        names: Collection[str] = directory.sizes()
        if MANIFEST in names:
            raise CheckpointError(f"{directory} is one checkpoint. Pass the folder above it.")
        number = max((int(found[1]) for n in names if (found := _JOB.fullmatch(n))), default=0) + 1
        job_file = f".corehooks-job-{number:08d}-{secrets.token_hex(6)}"
        held.callback(_release, directory / job_file)
        (directory / job_file).write()
        names = DirectoryClaim(directory, job_file).listing()
    for name in filter(_JOB.fullmatch, names):
        if name != job_file:
            _release(directory / name)  # Or that job would be the newest again when this one ends.
    if is_alone:
        with suppress(OSError):  # It is tried again after each save.
            folders.sweep(directory, names)
    return job_file, is_alone


def _release(job_file: Location) -> None:
    with suppress(OSError):  # The next job deletes it.
        job_file.unlink()


def _check_shared(claim: DirectoryClaim, rank: int) -> None:
    with _as_checkpoint_error(claim.directory):
        if rank and not (claim.directory / str(claim.job_file)).exists():
            raise CheckpointError(
                f"Rank {rank} does not see in {claim.directory} what rank 0 wrote. Put "
                "checkpoint_dir on a file system that they share, or in an object store."
            )
        if rank:
            files.check_writable(f"On rank {rank}, checkpoint_dir", claim.directory)


def _lock(path: LocalPath, held: ExitStack) -> bool:
    """Holds a lock of the operating system's, which ends with its process, if there are such."""
    from filelock import FileLock, Timeout  # Slow to import.

    # A soft lock is only a file, which a killed job would leave in the way of its restart.
    lock = FileLock(path, timeout=0, fallback_to_soft=False)
    try:
        held.enter_context(lock)
    except Timeout:
        raise CheckpointError(
            f"Another job is using {path.parent}. Stop it, or give this one another checkpoint_dir."
        ) from None
    except OSError as error:
        # A mounted bucket may refuse to open a file for both reading and writing.
        if error.errno not in (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP, errno.EPERM):
            raise
        warnings.warn(
            f"The file system of {path.parent} has no locks, so a second job there would not be "
            "refused. It would take over, and stop this one.",
            stacklevel=1,
        )
    held.callback(_release, path)  # While it is still ours.
    return lock.is_locked
