"""Scores a model or its newest checkpoint, outside of training."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Any

from corehooks._checkpoint import folders
from corehooks._checkpoint.lock import on_all_ranks
from corehooks._checkpoint.reader import again_if_deleted, newest_in, open_checkpoint
from corehooks._storage._files import Location
from corehooks.run._protocols import OwnsWeights
from corehooks.train import _state
from corehooks.train._passes import Passes, Step


class Scores:
    """Joins a group for one validation, and keeps its metrics."""

    priority = -math.inf

    def __init__(self) -> None:
        self.metrics: dict[str, float] = {}

    def on_log_metrics(self, metrics: dict[str, float], iteration: int = 0) -> None:
        self.metrics.update(metrics)


def load_newest(passes: Passes, directory: Location) -> None:
    """It does not claim the folder, in which a job may be training."""
    group, run = passes.group, passes.group.run

    def find() -> str | None:
        with folders.reading(directory):
            if folders.is_checkpoint(directory):
                raise folders.CheckpointError(
                    f"{directory} is one checkpoint. Pass the folder above it."
                )
            newest = newest_in(directory)
        return None if newest is None else newest.name

    def load() -> tuple[Location, dict[str, Any]]:
        folder = directory / str(on_all_ranks(run, lambda: None if run.rank else find())[0])
        return folder, _state.restore_for_scoring(passes, open_checkpoint(folder, run))

    if again_if_deleted(lambda: on_all_ranks(run, lambda: None if run.rank else find())[0]):
        group.on_load_checkpoint_start(passes.model)
        folder, extras = again_if_deleted(load)
        group.on_load_checkpoint(passes.model, extras)
        group.on_load_checkpoint_end(passes.model, passes.iteration, folder.address)


def score(passes: Passes, step: Step, loader: Iterable[Any]) -> dict[str, float]:
    passes.group.add(scores := Scores())
    try:
        passes.validate(step, loader)
    finally:
        passes.group.remove(scores)
    for callback in passes.group:
        if isinstance(callback, OwnsWeights):
            callback.finish(passes.model)
    return scores.metrics
