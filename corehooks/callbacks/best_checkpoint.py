"""Saves and keeps the checkpoints with the best metric."""

from __future__ import annotations

import math
import warnings
from collections.abc import Mapping
from typing import Any, Literal

from corehooks import _checks
from corehooks.callbacks._attached import Attached

_STATE_VERSION = 1


class BestCheckpointCallback(Attached):
    """Has the loop save whenever `metric` is among the `keep` best so far, and pins those.

    They outlast `keep_last` and resumes, and are deleted once they are beaten. NaN never counts.
    """

    def __init__(
        self, metric: str = "val/loss", keep: int = 1, *, mode: Literal["min", "max"] = "min"
    ) -> None:
        super().__init__()
        _checks.choice("mode", mode, ("min", "max"))
        self._metric, self._sign = metric, 1 if mode == "min" else -1
        self._keep = _checks.count("keep", keep)
        self._ranking: list[tuple[float, int]] = []
        self._paths: dict[int, str | None] = {}
        self._known: set[str] = set()
        self._validated_at: float = math.inf
        self._training = False

    @property
    def best(self) -> float | None:
        """The best value so far."""
        return self._ranking[0][0] if self._ranking else None

    @property
    def iteration(self) -> int | None:
        """The iteration of the best checkpoint."""
        return self._ranking[0][1] if self._ranking else None

    @property
    def path(self) -> str | None:
        """Where the best checkpoint is, once it is saved and if the trainer says."""
        return self._paths.get(self._ranking[0][1]) if self._ranking else None

    def on_load_checkpoint_end(
        self, model: Any, iteration: int = 0, checkpoint_path: str | None = None
    ) -> None:
        self._paths.setdefault(iteration, checkpoint_path)  # Its state is older than its path.

    def on_train_start(self, model: Any, iteration: int = 0) -> None:
        if iteration == 0:  # Also another fit, as for the next fold or seed.
            self.__corehooks_reset__()
        self._run.pinned.update(kept for _, kept in self._ranking)
        self._training = True

    def on_validation_end(self, model: Any, iteration: int = 0) -> None:
        self._validated_at = min(self._validated_at, iteration)

    def on_log_metrics(self, metrics: dict[str, float], iteration: int = 0) -> None:
        self._known.update(metrics)
        if self._metric not in self._known and iteration >= self._validated_at:
            raise ValueError(
                f"BestCheckpointCallback watches {self._metric!r}, which was never logged."
                f"{_checks.nearest(self._metric, self._known)}"
            )
        value = float(metrics.get(self._metric, math.nan))
        if not self._training or math.isnan(value) or any(iteration == i for _, i in self._ranking):
            return
        ranking = sorted([*self._ranking, (value, iteration)], key=lambda e: self._sign * e[0])
        if (value, iteration) not in ranking[: self._keep]:
            return
        if iteration != self._run.iteration:
            warnings.warn(
                f"{self._metric} was logged after its step's weights were gone, so they are not "
                "saved. Watch a validation metric.",
                stacklevel=1,
            )
            return
        self._run.pinned.difference_update(beaten for _, beaten in ranking[self._keep :])
        self._ranking = ranking[: self._keep]
        self._run.pin_checkpoint()

    def on_save_checkpoint_success(self, iteration: int = 0, elapsed_time: float = 0) -> None:
        paths = {**self._paths, iteration: self._run.last_checkpoint}
        self._paths = {i: path for i, path in paths.items() if i in self._run.pinned | {iteration}}

    def on_app_end(self) -> None:
        self._training = False

    def state_dict(self) -> dict[str, Any]:
        """The values, iterations and paths of the best checkpoints."""
        entries = [
            [value, iteration, self._paths.get(iteration)] for value, iteration in self._ranking
        ]
        return {"version": _STATE_VERSION, "metric": self._metric, "best": entries}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """The state of another metric is passed over, and its checkpoints stay."""
        _checks.state_version("a BestCheckpointCallback's state", state, _STATE_VERSION)
        entries = state["best"] if state["metric"] == self._metric else []
        self._ranking = [(value, iteration) for value, iteration, _ in entries]
        self._paths = {iteration: path for _, iteration, path in entries if path}

    def __corehooks_reset__(self) -> None:
        self._run.pinned.difference_update(kept for _, kept in self._ranking)
        self._ranking, self._paths, self._known = [], {}, set()
        self._validated_at, self._training = math.inf, False
