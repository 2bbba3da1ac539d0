"""Saves and keeps the checkpoints with the best metric."""

from __future__ import annotations

import math
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

from corehooks._storage.files import location
from corehooks._storage.local import LocalPath
from corehooks._storage.urls import without_secrets
from corehooks.callbacks._metric_watcher import MetricWatcher, warn_if_changed
from corehooks.core import _checks

_STATE_VERSION = 1
_DEEPEST = 3  # A bridge keeps a pinned checkpoint at pinned/<run>/<name>, beside the others.


class BestCheckpointCallback(MetricWatcher):
    """Saves and keeps the checkpoints whose `metric` is among the `keep` best so far.

    They outlast `keep_last` and resumes, and are deleted once they are beaten. NaN never counts.
    A metric that is no loss needs a `mode`. A resume with another of either starts a new ranking.
    """

    optional_hooks = ("on_save_checkpoint_success",)
    _resumed_from: str | None = None  # From a load until training starts. Older pickles lack it.

    def __init__(
        self, metric: str = "val/loss", keep: int = 1, *, mode: Literal["min", "max"] | None = None
    ) -> None:
        super().__init__(metric, mode)
        self._keep = _checks.count("keep", keep)
        self._ranking: list[tuple[float, int]] = []
        self._paths: dict[int, str | None] = {}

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
        """Where the best checkpoint is. None if it is not there, or the trainer does not say."""
        path = self._paths.get(self._ranking[0][1]) if self._ranking else None
        if path and self._can_look_at(path) and not location("path", path).exists():
            return None
        return path

    def on_load_checkpoint_end(
        self, model: Any, iteration: int = 0, checkpoint_path: str | None = None
    ) -> None:
        self._paths.setdefault(iteration, checkpoint_path)  # Its state is older than its path.
        self._resumed_from = checkpoint_path

    def on_train_start(self, model: Any, iteration: int = 0) -> None:
        if iteration == 0:  # Also another fit, as for the next fold or seed.
            self.forget_run()
        super().on_train_start(model, iteration)
        lack = "The Trainer needs a checkpoint_dir." if self._run.loop.saves is False else None
        if problem := lack or self._run.loop.cannot_keep:
            raise ValueError(f"BestCheckpointCallback could not keep a checkpoint. {problem}")
        self._ranking = self._ranking[: self._keep]
        self._run.log_in_its_step(self._metric)
        if self._resumed_from and self._can_look_at(self._resumed_from):
            self._find_checkpoints(self._resumed_from)
        self._resumed_from = None

    def on_log_metrics(self, metrics: dict[str, float], iteration: int = 0) -> None:
        if not self._is_training:
            return
        self._note_metrics(metrics, iteration)
        value = float(metrics.get(self._metric, math.nan))
        if math.isnan(value) or iteration in self.ranked_iterations():
            return
        ranking = sorted([*self._ranking, (value, iteration)], key=lambda e: self._sign * e[0])
        if (value, iteration) not in ranking[: self._keep]:
            return
        if iteration != self._run.iteration:
            raise ValueError(
                f"This trainer logs {self._metric} after its step's weights are gone, so "
                "BestCheckpointCallback cannot save them. Watch a validation metric."
            )
        self._ranking = ranking[: self._keep]
        self._run.request_checkpoint(only_while_kept=True)

    def on_save_checkpoint_success(self, iteration: int = 0, elapsed_time: float = 0) -> None:
        paths = {**self._paths, iteration: self._run.last_checkpoint}
        self._paths = {i: path for i, path in paths.items() if i in self._run.kept | {iteration}}

    def state_dict(self) -> dict[str, Any]:
        """The values, iterations and paths of the best checkpoints."""
        paths = {
            iteration: without_secrets(path) for iteration, path in self._paths.items() if path
        }
        entries = [[value, iteration, paths.get(iteration)] for value, iteration in self._ranking]
        return {
            "version": _STATE_VERSION,
            **self._settings(),
            "best": entries,
            "also_pinned_by_user": sorted(self._run.pinned.intersection(self.ranked_iterations())),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Goes on with the saved ranking, unless it is of another metric or mode."""
        _checks.state_version("a BestCheckpointCallback's state", state, _STATE_VERSION)
        entries, saved = state["best"], dict(state)
        if entries and (best := entries[0][0]) != (worst := entries[-1][0]):
            saved.setdefault("mode", "min" if best < worst else "max")  # Older states do not say.
        consequence = "it starts a new ranking, and leaves the earlier best checkpoints alone"
        if entries and warn_if_changed(self, saved, self._settings(), consequence):
            entries = []
        self._ranking = [(value, iteration) for value, iteration, _ in entries]
        self._paths = {iteration: path for _, iteration, path in entries if path}
        # A checkpoint lists all that were kept, and a resume takes those for the user's pins.
        self._run.pinned -= set(self.ranked_iterations())
        self._run.pinned |= set(state.get("also_pinned_by_user", ()))

    def forget_run(self) -> None:
        self._ranking, self._paths, self._is_training = [], {}, False

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update({"_is_training": state.pop("_training", False), **state})

    # What a bridge may ask of a callback that ranks checkpoints.

    def ranked_iterations(self) -> list[int]:
        """The iterations whose checkpoints it keeps, best first."""
        return [iteration for _, iteration in self._ranking]

    def checkpoint_moved(self, iteration: int, path: str) -> None:
        """Takes the lasting path of that iteration's checkpoint."""
        if iteration in self.ranked_iterations():
            self._paths[iteration] = path

    def saved_ranking(self) -> dict[str, Any]:
        """`state_dict()` without the checkpoints that are still being saved."""
        state = self.state_dict()
        return {**state, "best": [entry for entry in state["best"] if entry[2]]}

    def _has_a_value(self) -> bool:
        return bool(self._ranking)

    def _can_look_at(self, path: str) -> bool:
        """Whether we can read the path. A trainer's store may need credentials that we lack."""
        return "://" not in path or bool(self._run.loop.saves)

    def _find_checkpoints(self, resumed_from: str) -> None:
        """Points the paths into the folder that the run resumed from, which may have moved."""
        folder = location("checkpoint_path", resumed_from).parent
        for iteration in self.ranked_iterations():
            if not (saved := self._paths.get(iteration)) or not self._can_look_at(saved):
                continue
            is_url = "://" in saved
            parts = saved.partition("?")[0].split("/") if is_url else Path(saved).parts
            places = [folder / "/".join(parts[-depth:]) for depth in range(1, _DEEPEST + 1)]
            if not is_url:
                places.append(LocalPath(saved))
            found = next((place for place in places if place.exists()), None)
            self._paths[iteration] = (found or places[0]).address
            if found is None and self._run.rank == 0:
                warnings.warn(
                    f"The checkpoint of iteration {iteration}, which was kept for its "
                    f"{self._metric}, is no longer in {folder}. Its score still counts. To get it "
                    "back, copy it there.",
                    stacklevel=1,
                )
