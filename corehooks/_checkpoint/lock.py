"""One job a folder."""

from __future__ import annotations

import errno
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from corehooks import _ranks
from corehooks._checkpoint.folders import CheckpointError
from corehooks._files import check_writable

_NAME = ".corehooks-lock"


@contextmanager
def claimed(directory: Path, run: _ranks.Ranks) -> Iterator[None]:
    """Rank 0 holds a lock of the operating system's, which ends with its process however that ends.

    If it cannot have the folder, every rank raises.
    """
    with ExitStack() as held:
        failure: Exception | None = None
        if run.rank == 0:
            try:
                check_writable("checkpoint_dir", directory)
                _lock(directory / _NAME, held)
            except (OSError, CheckpointError) as error:
                failure = error
        if failure := _ranks.gather(run, failure)[0]:
            raise failure
        yield


def _lock(path: Path, held: ExitStack) -> None:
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
        if error.errno not in (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP):
            raise
        warnings.warn(
            f"The file system of {path.parent} has no locks, so a second job there would not be "
            "noticed.",
            stacklevel=1,
        )
    held.callback(path.unlink, missing_ok=True)  # While it is still ours.
