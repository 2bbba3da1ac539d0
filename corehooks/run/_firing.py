"""Finds out in the first step whether a user's loop fires the hooks that its callbacks need."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import Any

_STEP = (
    "on_training_step_start",
    "on_before_optimizer_step",
    "on_before_zero_grad",
    "on_training_step_end",
)


class FiringCheck:
    """Listens to a group's hooks, and raises once one has been passed over.

    Args:
        needs: Each hook that is needed, with the name of a callback that needs it.
        passed: Called once all have fired.
    """

    priority = math.inf

    def __init__(self, needs: Mapping[str, str], passed: Callable[[], None]) -> None:
        self._awaited = {hook: name for hook, name in needs.items() if hook in _STEP}
        self._passed = passed
        self._start: int | None = None
        self._first_step: int | None = None

    def on_train_start(self, model: Any, iteration: int) -> None:
        self._start = iteration

    def on_training_step_start(self, *arguments: Any) -> None:
        self._fired("on_training_step_start")

    def on_before_optimizer_step(self, *arguments: Any) -> None:
        self._fired("on_before_optimizer_step")

    def on_before_zero_grad(
        self, model: Any, optimizer: Any, scheduler: Any, iteration: int
    ) -> None:
        self._fired("on_before_zero_grad")
        if self._first_step is None:
            self._first_step = iteration
        elif iteration > self._first_step:
            self._require(_STEP)

    def on_training_step_end(self, *arguments: Any) -> None:
        self._fired("on_training_step_end")

    def on_train_end(self, model: Any, iteration: int) -> None:
        if self._start is not None and iteration > self._start:
            self._require(_STEP)

    def _fired(self, hook: str) -> None:
        self._awaited.pop(hook, None)
        self._require(_STEP[: _STEP.index(hook)])
        if not self._awaited:
            self._passed()

    def _require(self, hooks: tuple[str, ...]) -> None:
        for hook in filter(self._awaited.__contains__, hooks):
            raise RuntimeError(
                f"The loop does not fire {hook}, without which {self._awaited[hook]} cannot work. "
                f"Call group.{hook} in each step."
            )
