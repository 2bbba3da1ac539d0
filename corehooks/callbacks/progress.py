"""Progress bars for training and validation."""

from __future__ import annotations

import sys
from typing import Any, TextIO

from tqdm.auto import tqdm

from corehooks.callbacks._attached import Attached
from corehooks.run._batches import length_of

_SECONDS_BETWEEN_LINES = 30


class _Lines:
    """Makes a plain line of each state of a bar, for output that goes to a file."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def write(self, text: str) -> None:
        if line := text.strip():
            self._stream.write(line + "\n")

    def flush(self) -> None:
        self._stream.flush()


class ProgressBarCallback(Attached):
    """Shows the step, the rate and the latest loss on rank 0's stderr.

    Where that is no terminal, it writes a plain line every 30 seconds.
    """

    needed_hooks = ("on_training_step_end",)

    def __init__(self) -> None:
        super().__init__()
        self._training: Any = None
        self._validation: Any = None
        self._losses: dict[str, str] = {}

    def on_train_start(self, model: Any, iteration: int = 0) -> None:
        self._close()
        # With `initial`, the steps before a resume do not count toward the rate.
        self._training = self._open("Training", self._run.max_iter, initial=iteration, leave=True)

    def on_training_step_end(
        self, model: Any, data_batch: Any, output_batch: Any, loss: Any, iteration: int = 0
    ) -> None:
        if self._training is not None:
            self._training.update(iteration - self._training.n if iteration else 1)

    def on_log_metrics(self, metrics: dict[str, float], iteration: int = 0) -> None:
        for label, name in (("loss", "train/loss"), ("val_loss", "val/loss")):
            if name in metrics:
                self._losses[label] = f"{metrics[name]:.4g}"
        if self._training is not None:
            self._training.set_postfix(self._losses, refresh=False)

    def on_validation_start(self, model: Any, dataloader_val: Any, iteration: int = 0) -> None:
        limits = [n for n in (length_of(dataloader_val), self._run.max_val_iter) if n is not None]
        self._validation = self._open("Validation", min(limits, default=None), leave=False)

    def on_validation_step_end(
        self, model: Any, data_batch: Any, output_batch: Any, loss: Any, iteration: int = 0
    ) -> None:
        if self._validation is not None:
            self._validation.update()

    def on_validation_end(self, model: Any, iteration: int = 0) -> None:
        if self._validation is not None:
            self._validation.close()
        self._validation = None

    def on_app_end(self) -> None:
        self._close()

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_training": None, "_validation": None}

    def _close(self) -> None:
        self.on_validation_end(None)
        if self._training is not None:
            self._training.close()
        self._training = None

    def _open(self, title: str, total: int | None, *, leave: bool, initial: int = 0) -> Any:
        if self._run.rank != 0:
            return None
        options: dict[str, Any] = {"dynamic_ncols": True}
        if type(sys.stderr).__module__.startswith("ipykernel."):
            options["position"] = 0  # Without widgets, a notebook cannot go back up a line.
        elif not sys.stderr.isatty():
            options = {
                "file": _Lines(sys.stderr),
                "ncols": 0,
                "position": 0,
                "miniters": 1,
                "mininterval": _SECONDS_BETWEEN_LINES,
                "delay": 0 if leave else _SECONDS_BETWEEN_LINES,
            }
        return tqdm(desc=title, total=total, initial=initial, leave=leave, **options)
