"""Python's garbage collection, at the same step on every rank."""

from __future__ import annotations

import gc
from typing import Any

from corehooks.core import _checks


class GarbageCollectorCallback:
    """Switches automatic collection off while training, and collects every so many steps.

    Left alone, each rank pauses at another moment, and all the others wait for it each time.

    Args:
        generation: Up to which of Python's generations, from 0 to 2. Below 2 is quicker, but never
            frees a cycle that has survived a collection.
    """

    needed_hooks = ("on_training_step_end",)

    def __init__(self, every: int = 1000, generation: int = 2) -> None:
        self._every = _checks.count("every", every)
        self._generation = _checks.count("generation", generation, 0)
        if generation > 2:
            raise ValueError(f"generation must be 0, 1 or 2, not {generation}.")
        self._was_enabled = False

    def on_train_start(self, model: Any, iteration: int = 0) -> None:
        self._was_enabled |= gc.isenabled()
        gc.disable()

    def on_training_step_end(
        self, model: Any, data_batch: Any, output_batch: Any, loss: Any, iteration: int = 0
    ) -> None:
        if iteration % self._every == 0:
            gc.collect(self._generation)

    def on_app_end(self) -> None:
        if self._was_enabled:
            gc.enable()
        self._was_enabled = False
