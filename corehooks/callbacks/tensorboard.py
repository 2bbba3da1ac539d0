"""Metrics, images and text in TensorBoard."""

from __future__ import annotations

import numbers
import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from torch import Tensor

from corehooks._storage.files import check_writable, local_path
from corehooks.callbacks._attached import Attached
from corehooks.run._dashboards import write_to_tensorboard

_SUFFIX = ".corehooks"  # Tells our event files from those of the user's own writer.


class TensorBoardCallback(Attached):
    """Logs metrics and media on rank 0, against `iteration`.

    After a resume, TensorBoard hides the points of the steps that are run again. If writing
    fails, training goes on with a warning, and the next row goes to a new file.
    """

    def __init__(self, directory: str | os.PathLike[str]) -> None:
        super().__init__()
        if find_spec("tensorboard") is None:
            raise ImportError("TensorBoardCallback needs a package. Run: pip install tensorboard")
        self._directory = local_path("directory", directory)
        self._writer: Any = None

    def on_train_start(self, model: Any, iteration: int = 0) -> None:
        self.on_app_end()
        if self._run.rank == 0:
            check_writable("TensorBoardCallback's directory", self._directory)
            with self._warning_on_failure():
                earlier = max(self._directory.glob(f"*{_SUFFIX}"), default=None)
                if earlier is not None:
                    _mark_restart(earlier, first_new_step=iteration + 1)
                # Files of the first two releases have no suffix, so the mark goes into the new one.
                self._open(purge_step=iteration + 1 if iteration and earlier is None else None)

    def on_log_metrics(self, metrics: dict[str, float], iteration: int = 0) -> None:
        if self._run.rank == 0:
            with self._warning_on_failure():
                writer = self._writer or self._open()
                for name, value in metrics.items():
                    if name != "iteration" and isinstance(value, numbers.Real):
                        writer.add_scalar(name, value, iteration)

    def on_log_media(self, media: dict[str, Tensor | str], iteration: int = 0) -> None:
        if self._run.rank == 0:
            with self._warning_on_failure():
                write_to_tensorboard(self._writer or self._open(), media, iteration)

    def on_app_end(self) -> None:
        if self._writer is not None:
            with self._warning_on_failure():
                self._writer.close()
        self._writer = None

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_writer": None}

    def _open(self, purge_step: int | None = None) -> Any:
        self._writer = import_module("torch.utils.tensorboard").SummaryWriter(
            self._directory, purge_step=purge_step, flush_secs=10, filename_suffix=_SUFFIX
        )
        return self._writer

    @contextmanager
    def _warning_on_failure(self) -> Iterator[None]:
        """Turns a failure into a warning, and drops the writer, which would fail from then on."""
        try:
            yield
        except Exception as error:  # TensorBoard's file errors are not all OSErrors.
            writer, self._writer = self._writer, None
            if writer is not None:
                with suppress(Exception):
                    writer.close()
            warnings.warn(
                f"TensorBoard's files could not be written, and training goes on: {error!r}",
                stacklevel=1,
            )


def _mark_restart(earlier: Path, first_new_step: int) -> None:
    """Has TensorBoard hide what that file, and older ones, hold from this step on.

    Readers go through the files by name. The mark gets one of its own, right after `earlier`, so
    that it hides nothing that the user's own writer logs from now on.
    """
    events = import_module("tensorboard.compat.proto.event_pb2")
    records = import_module("tensorboard.summary.writer.record_writer")
    start = events.Event(step=first_new_step, session_log={"status": events.SessionLog.START})
    with earlier.with_name(f"{earlier.name}.restart").open("wb") as file:
        # Twice, as the server takes a folder's first start for the beginning of the run.
        for event in (events.Event(file_version="brain.Event:2"), start, start):
            records.RecordWriter(file).write(event.SerializeToString())
