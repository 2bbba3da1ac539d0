"""Metrics in TensorBoard."""

from __future__ import annotations

import numbers
import os
import warnings
from importlib import import_module
from importlib.util import find_spec
from typing import Any

from corehooks._files import check_writable, local_path
from corehooks.callbacks._attached import Attached


class TensorBoardCallback(Attached):
    """Logs every metric on rank 0, against `iteration`.

    After a resume, TensorBoard hides the points of the steps that are run again.
    """

    def __init__(self, directory: str | os.PathLike[str]) -> None:
        super().__init__()
        if find_spec("tensorboard") is None:
            raise ImportError("TensorBoardCallback needs a package. Run: pip install tensorboard")
        self._directory = local_path("directory", directory)
        self._writer: Any = None

    def on_train_start(self, model: Any, iteration: int = 0) -> None:
        self.on_app_end()
        self._open(first_new_step=iteration + 1)

    def on_log_metrics(self, metrics: dict[str, float], iteration: int = 0) -> None:
        if self._writer is None:  # A validation without training.
            self._open(first_new_step=None)
        if self._writer is None:
            return
        try:
            for name, value in metrics.items():
                if name != "iteration" and isinstance(value, numbers.Real):
                    self._writer.add_scalar(name, value, iteration)
        except OSError as error:
            warnings.warn(
                f"Metrics could not be written, and training goes on: {error}", stacklevel=1
            )

    def on_app_end(self) -> None:
        writer, self._writer = self._writer, None
        if writer is not None:
            writer.close()

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_writer": None}

    def _open(self, first_new_step: int | None) -> None:
        if self._run.rank == 0:
            check_writable("TensorBoardCallback's directory", self._directory)
            writer = import_module("torch.utils.tensorboard").SummaryWriter
            self._writer = writer(self._directory, purge_step=first_new_step, flush_secs=10)
