"""Where a Cosmos job keeps its checkpoints, and where the callbacks' state goes beside them."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

from corehooks._checkpoint.embedded import KEY
from corehooks._checkpoint.folders import CheckpointError
from corehooks._storage.files import Location, check_writable, local_path, location
from corehooks._storage.local import LocalPath
from corehooks._storage.urls import without_secrets
from corehooks._torch import collectives
from corehooks.run.run import Run

_PREDICT2_PARTS = ("model", "optim", "scheduler", "trainer")


class Layout:
    """The paths of Cosmos's three checkpointers: of a file, of a folder, and of predict2."""

    def __init__(self, config: Any, checkpointer: Any) -> None:
        self._job: Any = getattr(config, "job", None)
        self._settings: Any = getattr(config, "checkpoint", None)
        self.embeds_state = getattr(self._settings, "type", None) is None
        """Only the default checkpointer gives back what a callback added to a checkpoint."""
        self._has_parts = any(
            kind.__module__ == "cosmos_predict2.checkpointer" for kind in type(checkpointer).__mro__
        )
        self._is_file = self.embeds_state or hasattr(checkpointer, "_save_worker_local")

    @property
    def successes_per_save(self) -> int:
        """How many successes Cosmos reports for one save. cosmos-predict2 reports each file."""
        return len(_PREDICT2_PARTS) if self._has_parts else 1

    def path_of(self, iteration: int) -> str | None:
        """Cosmos's own checkpoint, or the part of it that has the weights."""
        if not getattr(self._job, "path_local", None):
            return None
        name = f"iter_{iteration:09d}.pt" if self._is_file else f"iter_{iteration:09d}"
        if self._has_parts:
            name = f"model/{name}"
        if url := self._url():
            return f"{url}/{name}"
        return str(Path(self._job.path_local, "checkpoints", name))

    def writable_state_folder(self, run: Run) -> Location:
        """The folder for our state beside Cosmos's checkpoints, in its store if it has one.

        A collective.
        """
        if url := self._url():
            problem = None
            try:
                folder = _in_store(self._settings.save_to_object_store, url) / KEY
                check_writable("The store", folder)
            except (ImportError, OSError, ValueError) as error:
                problem = str(error)
            if problem := next(filter(None, collectives.gather(run, problem)), None):
                raise CheckpointError(f"The callbacks' state cannot go to {url}. {problem}")
            return folder
        if run.rank == 0:
            check_writable("job.path_local", self._local_folder().parent)
        return self._local_folder()

    def state_folders_of(self, checkpoint: str | None) -> list[Location]:
        """The folders in which a checkpoint's state may be, which may be another job's.

        Likeliest first.
        """
        if checkpoint and Path(checkpoint).exists():
            parent = LocalPath(checkpoint).parent
            return [(parent.parent if self._has_parts else parent) / KEY]
        if not (checkpoint and checkpoint.startswith("s3://")):
            return [self._local_folder()]
        is_own = checkpoint.startswith(f"{self._url()}/")
        store = getattr(
            self._settings, "save_to_object_store" if is_own else "load_from_object_store"
        )
        try:
            return [_in_store(store, checkpoint).parent / KEY, self._local_folder()]
        except (ImportError, OSError, ValueError) as error:
            raise CheckpointError(
                f"The callbacks' state cannot be read beside {without_secrets(checkpoint)}. {error}"
            ) from error

    def _local_folder(self) -> LocalPath:
        return local_path("job.path_local", self._job.path_local) / "checkpoints" / KEY

    def _url(self) -> str | None:
        """The job's folder of checkpoints, if that is in an object store."""
        store = getattr(self._settings, "save_to_object_store", None)
        if store is None or not store.enabled:
            return None
        return f"s3://{store.bucket}/{self._job.path}/checkpoints"


def _in_store(store: Any, url: str) -> Location:
    """The location of a URL, with Cosmos's credentials: the arguments of a boto3 client."""
    text = Path(store.credentials).read_text(encoding="utf-8") if store.credentials else "{}"
    return location("Cosmos's store", url, client_kwargs=json.loads(text))
