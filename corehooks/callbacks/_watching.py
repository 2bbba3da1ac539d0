"""What the callbacks that watch a metric share."""

from __future__ import annotations

import re
import warnings
from collections.abc import Mapping
from typing import Any

from corehooks.core import _checks
from corehooks.run.run import Run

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


def check_it_is_scored(callback: object, run: Run, metric: str) -> None:
    if run.validates is False and re.match("e?val(id|idation)?[^a-z]", metric):
        raise ValueError(
            f"{type(callback).__name__} watches {metric!r}, but this run never validates. Give the "
            "trainer validation data and an interval that it reaches, or watch 'train/loss' or a "
            "metric of your own by another name."
        )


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
