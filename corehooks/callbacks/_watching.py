"""The warnings of callbacks that watch a metric."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from typing import Any

from corehooks.run.run import Run


def warn_if_never_scored(callback: object, run: Run, metric: str) -> None:
    if run.validates is False and metric.startswith("val") and run.rank == 0:
        warnings.warn(
            f"{type(callback).__name__} watches {metric!r}, but this run never validates, so it "
            "has nothing to score. Give the trainer validation data and an interval that it "
            "reaches, or watch 'train/loss'.",
            stacklevel=2,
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
