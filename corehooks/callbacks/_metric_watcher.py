"""What the callbacks that watch a metric share."""

from __future__ import annotations

import math
import re
import warnings
from collections.abc import Mapping
from typing import Any

from corehooks.callbacks._attached import Attached
from corehooks.core import _checks

_OUR_LOSSES = ("val/objective", "val/token_ce")
# These say where and when a metric was taken, and not what it is.
_CIRCUMSTANCES = {"train", "val", "valid", "validation", "eval", "test", "epoch", "step", "avg"}
_CIRCUMSTANCES |= {"dataloader", "idx"}


def sign_for(metric: str, mode: str | None) -> int:
    """1 if lower is better, and -1 if higher is."""
    if not isinstance(metric, str):
        raise TypeError(f"metric must be a name, such as 'val/loss', not {metric!r}.")
    if mode is not None:
        _checks.choice("mode", mode, ("min", "max"))
        return 1 if mode == "min" else -1
    words = [word for word in re.findall("[a-z]+", metric.lower()) if word not in _CIRCUMSTANCES]
    if words[-1:] != ["loss"] and metric not in _OUR_LOSSES:
        raise ValueError(
            f"{metric!r} is no loss, so it needs a mode: mode='max' if higher is better, or "
            "mode='min'."
        )
    return 1


class MetricWatcher(Attached):
    """The base of callbacks that watch a metric. It reports a metric that is never logged."""

    # Here, as older pickles lack them.
    _is_training = _completed = _has_warned = False

    def __init__(self, metric: str, mode: str | None) -> None:
        super().__init__()
        self._metric, self._sign = metric, sign_for(metric, mode)
        self._known: set[str] = set()
        self._validated_at: float = math.inf

    def on_train_start(self, model: Any, iteration: int = 0) -> None:
        if self._run.loop.validates is False and re.match("e?val(id|idation)?[^a-z]", self._metric):
            raise ValueError(
                f"{type(self).__name__} watches {self._metric!r}, but this run never validates. "
                "Give the trainer validation data and an interval that it reaches, or watch "
                "'train/loss' or a metric of your own by another name."
            )
        self._is_training, self._completed, self._has_warned = True, False, False
        self._known, self._validated_at = set(), math.inf

    def on_validation_end(self, model: Any, iteration: int = 0) -> None:
        self._validated_at = min(self._validated_at, iteration)

    def on_train_end(self, model: Any, iteration: int = 0) -> None:
        # A job that is out of time leaves its last validation to the next job.
        self._completed = iteration >= (self._run.max_iter or 0) and not self._run.loop.out_of_time

    def on_app_end(self) -> None:
        # Not in on_train_end: the last metrics are logged after that.
        has_completed, self._is_training, self._completed = self._completed, False, False
        if has_completed and self._known and self._is_missing():
            raise ValueError(self._describe("was never logged"))

    def _note_metrics(self, metrics: Mapping[str, float], iteration: int) -> None:
        """Notes the metrics' names, and warns if the first validation lacks the watched metric.

        That is no error, since a costly metric may come at a later validation.
        """
        self._known.update(metrics)
        # A trainer may log earlier steps late.
        is_due = self._is_training and not self._has_warned and iteration >= self._validated_at
        if is_due and self._is_missing() and self._run.rank == 0:
            self._has_warned = True
            warnings.warn(self._describe("the first validation did not log"), stacklevel=2)

    def _has_a_value(self) -> bool:
        """Whether the callback has seen the metric, also before a resume."""
        raise NotImplementedError

    def _is_missing(self) -> bool:
        return self._metric not in self._known and not self._has_a_value()

    def _describe(self, problem: str) -> str:
        return (
            f"{type(self).__name__} watches {self._metric!r}, which {problem}."
            f"{_checks.nearest(self._metric, self._known)} "
            f"The known metrics are: {', '.join(sorted(self._known))}."
        )

    def _settings(self) -> dict[str, str]:
        return {"metric": self._metric, "mode": "min" if self._sign == 1 else "max"}


def warn_if_changed(
    callback: object, saved: Mapping[str, Any], current: Mapping[str, Any], consequence: str
) -> bool:
    """Warns of the settings that differ from the saved run's, and returns whether any does."""
    changed = [name for name, value in current.items() if saved.get(name, value) != value]
    if changed:
        old, new = (", ".join(f"{n}={each[n]!r}" for n in changed) for each in (saved, current))
        warnings.warn(
            f"{type(callback).__name__} was saved with {old}, and now has {new}. It uses {new}, "
            f"so {consequence}. To go on as before, pass {old}.",
            stacklevel=3,
        )
    return bool(changed)
