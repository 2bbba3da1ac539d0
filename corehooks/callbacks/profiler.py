"""Drives a torch profiler's schedule."""

from __future__ import annotations

import warnings
from contextlib import ExitStack
from typing import Any

from torch.profiler import ProfilerAction, profile, record_function

from corehooks.callbacks import _priorities

_RECORDING = (ProfilerAction.RECORD, ProfilerAction.RECORD_AND_SAVE)


class ProfilerStepCallback:
    """Steps `profiler` once per optimizer step, and marks each micro-batch as `microstep`.

    Start and stop the profiler yourself, as in `with profiler: trainer.fit(...)`.
    """

    needed_hooks = ("on_training_step_end",)
    optional_hooks = ("on_training_step_batch_start", "on_training_step_batch_end", "on_error")

    def __init__(self, profiler: profile) -> None:
        if not callable(getattr(profiler, "step", None)):
            raise TypeError(f"profiler must be a torch.profiler.profile, not {profiler!r}.")
        self._profiler = profiler
        self._range = ExitStack()
        self._steps = 0
        self._recorded = False

        # The range encloses other callbacks' work, and lies outside any range that they open.
        self.priority: dict[str, float] = {
            "on_training_step_batch_start": _priorities.FIRST,
            "on_training_step_batch_end": _priorities.LAST,
            "on_training_step_end": _priorities.LAST,
        }

    def on_training_step_batch_start(self, model: Any, data: Any, iteration: int = 0) -> None:
        self._close()
        self._range.enter_context(record_function("microstep"))

    def on_training_step_end(
        self, model: Any, data_batch: Any, output_batch: Any, loss: Any, iteration: int = 0
    ) -> None:
        self._close()  # A range that is open across step() spoils the trace.
        started = getattr(self._profiler, "profiler", self._profiler) is not None
        action = getattr(self._profiler, "current_action", ProfilerAction.RECORD)
        self._recorded |= started and action in _RECORDING
        self._steps += 1
        self._profiler.step()

    def on_train_end(self, model: Any, iteration: int = 0) -> None:
        if not self._recorded:
            warnings.warn(
                f"The run ended after {self._steps} steps, before the profiler recorded any. "
                "Start it before training, and shorten its schedule's wait and warmup.",
                stacklevel=2,
            )

    def _close(self, *arguments: Any, **keywords: Any) -> None:
        self._range.close()

    on_training_step_batch_end = on_error = on_app_end = _close
