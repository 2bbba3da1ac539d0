"""Follows which optimizer steps were skipped, and warns if training stands still."""

from __future__ import annotations

import math
import warnings
from typing import Any, ClassVar, Protocol

from torch import Tensor

from corehooks._step.skipping import AsyncFlag, SkipDetector, any_of
from corehooks._torch import collectives


class Settings(collectives.Ranks, Protocol):
    """What this module needs of a Run."""

    logging_iter: int


class SkippedSteps:
    """Listens to a group's hooks, and knows whether the last step was skipped, as a tensor."""

    priority: ClassVar[dict[str, float]] = {
        "on_before_optimizer_step": -math.inf,
        "on_before_zero_grad": math.inf,
        "on_training_step_end": math.inf,
    }

    def __init__(self, run: Settings) -> None:
        self._run = run
        self.on_train_start(None, 0)

    def on_train_start(self, model: Any, iteration: int) -> None:
        self.latest: Tensor | None = None
        """1 if the step that ended last was skipped. None if nothing could have skipped it."""
        self._detectors: dict[int, SkipDetector] = {}  # By optimizer, as a GAN has several.
        self._flag: Tensor | None = None
        self._has_stepped = False
        self._steps = 0  # In this logging interval.
        self._all_skipped: Tensor | None = None
        self._unread: tuple[AsyncFlag, int, int] | None = None
        self._has_warned = False

    @property
    def surely_stepped(self) -> bool:
        """Whether the optimizer has made this step, and nothing could have skipped it."""
        return self._has_stepped and self._flag is None

    def on_before_optimizer_step(
        self, model: Any, optimizer: Any, scheduler: Any, grad_scaler: Any, iteration: int
    ) -> None:
        self._detectors[id(optimizer)] = SkipDetector(optimizer, grad_scaler)

    def on_before_zero_grad(
        self, model: Any, optimizer: Any, scheduler: Any, iteration: int
    ) -> None:
        if not self._detectors:  # Without a scaler, a loop need not fire on_before_optimizer_step.
            self._detectors[id(optimizer)] = SkipDetector(optimizer)
        self._read_detectors()
        self._has_stepped = True

    def on_training_step_end(
        self, model: Any, data_batch: Any, output_batch: Any, loss: Any, iteration: int
    ) -> None:
        self._warn_if_interval_was_skipped()
        self._read_detectors()
        self.latest, self._flag, self._has_stepped = self._flag, None, False
        if self._steps == 0 or self.latest is None:
            self._all_skipped = self.latest
        elif self._all_skipped is not None:
            self._all_skipped = self._all_skipped * self.latest
        self._steps += 1
        if iteration % self._run.logging_iter == 0:
            self._end_interval(iteration)

    def on_train_end(self, model: Any, iteration: int) -> None:
        self._warn_if_interval_was_skipped()
        if self._steps:
            self._end_interval(iteration)
            self._warn_if_interval_was_skipped()

    def _read_detectors(self) -> None:
        while self._detectors:
            if (flag := self._detectors.popitem()[1].skipped()) is not None:
                self._flag = flag if self._flag is None else any_of([self._flag, flag])

    def _end_interval(self, iteration: int) -> None:
        flag, steps, self._steps = self._all_skipped, self._steps, 0
        if flag is None:
            self._has_warned = False
        elif self._run.rank == 0:
            # A GPU's answer is read a step later, when that waits for nothing.
            self._unread = AsyncFlag(flag), iteration - steps + 1, iteration
            if flag.is_cpu:
                self._warn_if_interval_was_skipped()

    def _warn_if_interval_was_skipped(self) -> None:
        """Warns once, until an interval has had a real step again."""
        if self._unread is None:
            return
        (flag, first, last), self._unread = self._unread, None
        if (all_skipped := flag.is_set()) and not self._has_warned:
            which = f"steps {first} to {last}" if first < last else f"step {last}"
            warnings.warn(
                f"Every step of a logging interval was skipped ({which}), so the model did not "
                "train. If that goes on, look for NaN in the loss or the gradients, or loosen "
                "skip_spikes or the rule in on_check_step. A GradScaler skips a few steps while "
                "it finds its scale.",
                RuntimeWarning,
                stacklevel=2,
            )
        self._has_warned = all_skipped
