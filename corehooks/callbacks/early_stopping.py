"""Stops a run whose metric no longer improves."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any, Literal

from corehooks import _checks
from corehooks.callbacks._attached import Attached
from corehooks.callbacks._console import say

_STATE_VERSION = 1


class EarlyStoppingCallback(Attached):
    """Requests a stop once `metric` has been logged `patience` times in a row without improving.

    A change counts if it is above `min_delta`; NaN never does. The metric must have been logged
    by the end of the first validation, or else of the run.
    """

    def __init__(
        self,
        metric: str = "val/loss",
        patience: int = 3,
        *,
        mode: Literal["min", "max"] = "min",
        min_delta: float = 0.0,
    ) -> None:
        super().__init__()
        _checks.choice("mode", mode, ("min", "max"))
        self._metric = metric
        self._patience = _checks.count("patience", patience)
        self._sign = 1 if mode == "min" else -1
        self._min_delta = _checks.number("min_delta", min_delta)
        if not self._min_delta >= 0:
            raise ValueError(f"min_delta must not be negative, but is {min_delta}.")
        self.best: float | None = None
        self._waited = 0
        self._known: set[str] = set()
        self._validated_at = math.inf
        self._completed = self._has_run = False

    def on_train_start(self, model: Any, iteration: int = 0) -> None:
        if self._has_run and iteration == 0:  # Another fit, as for the next fold or seed.
            self.__corehooks_reset__()
        self._completed, self._has_run = False, True
        if self._waited >= self._patience:  # Resumed from the checkpoint of its own stop.
            self._stop(iteration)

    def on_validation_end(self, model: Any, iteration: int = 0) -> None:
        self._validated_at = min(self._validated_at, iteration)

    def on_log_metrics(self, metrics: dict[str, float], iteration: int = 0) -> None:
        self._known.update(metrics)
        if self._metric not in metrics:
            if iteration >= self._validated_at:  # A host may log earlier steps late.
                self._require_metric()
            return
        value = float(metrics[self._metric])
        best = self._sign * math.inf if self.best is None else self.best
        if self._sign * (best - value) > self._min_delta:
            self.best, self._waited = value, 0
            return
        self._waited += 1
        if self._waited == self._patience:
            self._stop(iteration)

    def on_train_end(self, model: Any, iteration: int = 0) -> None:
        self._completed = iteration >= (self._run.max_iter or 0)

    def on_app_end(self) -> None:
        # Not in on_train_end: the last metrics are logged after that.
        if self._completed and self._known:
            self._require_metric()

    def state_dict(self) -> dict[str, Any]:
        """The best value, and how many have come since."""
        return {"version": _STATE_VERSION, "best": self.best, "waited": self._waited}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Goes on counting from the saved state."""
        _checks.state_version("an EarlyStoppingCallback's state", state, _STATE_VERSION)
        self.best, self._waited = state["best"], state["waited"]
        self._has_run = False

    def __corehooks_reset__(self) -> None:
        self.best, self._waited, self._validated_at = None, 0, math.inf

    def _require_metric(self) -> None:
        if self.best is None and not self._waited:
            raise ValueError(
                f"EarlyStoppingCallback watches {self._metric!r}, which was never logged."
                f"{_checks.nearest(self._metric, self._known)} "
                f"The known metrics are: {', '.join(sorted(self._known))}."
            )

    def _stop(self, iteration: int) -> None:
        self._run.request_stop()
        if self._run.rank == 0:
            say(f"Iteration {iteration}: stopping, as {self._metric} no longer improves.")
