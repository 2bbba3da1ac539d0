"""Stops a run whose metric no longer improves."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any, Literal

from corehooks.callbacks._console import say
from corehooks.callbacks._metric_watcher import MetricWatcher, warn_if_changed
from corehooks.core import _checks

_STATE_VERSION = 1


class EarlyStoppingCallback(MetricWatcher):
    """Requests a stop once `metric` has been logged `patience` times in a row without improving.

    A change counts if it is above `min_delta`; NaN never does. The metric must have been logged
    by the end of the run. One that is no loss needs a `mode`.

    On a resume, the settings that you pass hold. Another `metric` or `mode` forgets the best value,
    and another `min_delta` starts the count again. Both give a warning.
    """

    # The settings under which `best` and the count came about. Older states do not say.
    _counted_with: Mapping[str, Any] | None = None
    _counted_at: int | None = None  # The iteration of the last value.
    _counted_before_resume: int | None = None

    def __init__(
        self,
        metric: str = "val/loss",
        patience: int = 3,
        *,
        mode: Literal["min", "max"] | None = None,
        min_delta: float = 0.0,
    ) -> None:
        super().__init__(metric, mode)
        self._patience = _checks.count("patience", patience)
        self._min_delta = _checks.number("min_delta", min_delta)
        if not self._min_delta >= 0:
            raise ValueError(f"min_delta must not be negative, but is {min_delta}.")
        self.best: float | None = None
        self._waited = 0
        self._has_run = False

    def on_train_start(self, model: Any, iteration: int = 0) -> None:
        if self._has_run and iteration == 0:  # Another fit, as for the next fold or seed.
            self.forget_run()
        super().on_train_start(model, iteration)
        self._has_run = True
        if self._waited >= self._patience:  # Resumed from the checkpoint of its own stop.
            self._stop(iteration)

    def on_log_metrics(self, metrics: dict[str, float], iteration: int = 0) -> None:
        self._note_metrics(metrics, iteration)
        if self._metric not in metrics:
            return
        # A resume repeats a validation that an error had cut short, perhaps after this hook.
        counted, self._counted_before_resume = self._counted_before_resume, None
        if iteration == counted:
            return
        value, self._counted_at = float(metrics[self._metric]), iteration
        self._counted_with = {**self._settings(), "min_delta": self._min_delta}
        best = self._sign * math.inf if self.best is None else self.best
        if self._sign * (best - value) > self._min_delta:
            self.best, self._waited = value, 0
            return
        self._waited += 1
        if self._waited == self._patience:
            self._stop(iteration)

    def state_dict(self) -> dict[str, Any]:
        """The best value, how many have come since, and the settings that they were judged by."""
        state = {"version": _STATE_VERSION, "best": self.best, "waited": self._waited}
        if self._counted_at is not None:
            state["counted_at"] = self._counted_at
        return {**state, **(self._counted_with or {})}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Goes on counting from the saved state, as far as that fits the settings."""
        _checks.state_version("an EarlyStoppingCallback's state", state, _STATE_VERSION)
        self.best, self._waited = state["best"], state["waited"]
        self._counted_with = {n: state[n] for n in ("metric", "mode", "min_delta") if n in state}
        self._counted_at = self._counted_before_resume = state.get("counted_at")
        self._has_run = False
        if warn_if_changed(
            self, state, self._settings(), f"it forgets the best value, {self.best}"
        ):
            self.forget_run()
        elif self._waited and warn_if_changed(
            self, state, {"min_delta": self._min_delta}, "its patience starts again"
        ):
            self._waited = 0

    def forget_run(self) -> None:
        self.best, self._waited, self._counted_with = None, 0, None
        self._counted_at = self._counted_before_resume = None

    def _has_a_value(self) -> bool:
        return self.best is not None or self._waited > 0

    def _stop(self, iteration: int) -> None:
        self._run.request_stop(f"early stopping: {self._metric} no longer improves")
        if self._run.rank == 0:
            say(f"Iteration {iteration}: stopping, as {self._metric} no longer improves.")
