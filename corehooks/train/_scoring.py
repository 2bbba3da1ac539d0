"""Scores a model or a checkpoint, outside of training."""

from __future__ import annotations

import math
from typing import Any

from corehooks._checkpoint import folders
from corehooks._checkpoint.lock import on_all_ranks
from corehooks._checkpoint.reader import again_if_deleted, newest_in, open_checkpoint
from corehooks._storage.files import Location
from corehooks.train import _state
from corehooks.train._model_runner import ModelRunner, Step, call


class Scores:
    """Joins a group for one validation, and keeps its metrics."""

    priority = -math.inf

    def __init__(self) -> None:
        self.metrics: dict[str, float] = {}

    def on_log_metrics(self, metrics: dict[str, float], iteration: int = 0) -> None:
        self.metrics.update(metrics)


def load(runner: ModelRunner, path: Location) -> None:
    """Loads a checkpoint, or a folder's newest. It takes no lock, as a job may train there."""
    group, run = runner.group, runner.group.run

    def find() -> str:
        with folders.reading(path):
            found = path if folders.is_checkpoint(path) else newest_in(path)
        if found is None:
            raise folders.CheckpointError(f"There is no checkpoint in {path} to score.")
        return "" if found is path else found.name

    def read() -> tuple[Location, dict[str, Any]]:
        name = on_all_ranks(run, lambda: "" if run.rank else find())[0]
        folder = path / name if name else path
        return folder, _state.restore_for_scoring(runner, open_checkpoint(folder, run))

    group.on_load_checkpoint_start(runner.model)
    folder, state = again_if_deleted(read)
    group.on_load_checkpoint(runner.model, state["extras"])
    group.on_load_checkpoint_end(runner.model, runner.iteration, folder.address)
    run.result.follow_checkpoint(state, group.items())


def score(runner: ModelRunner, step: Step, loader: Any) -> dict[str, float]:
    runner.group.add(scores := Scores())
    try:
        with runner.validating(loader) as batches:
            for batch in batches:
                runner.score(*call(step, runner.wrapped, batch))
    finally:
        runner.group.remove(scores)
    return scores.metrics
