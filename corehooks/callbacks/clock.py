"""Saves and stops by the clock."""

from __future__ import annotations

from datetime import timedelta
from time import monotonic
from typing import Any

from corehooks.callbacks import _priorities
from corehooks.callbacks._attached import Attached
from corehooks.callbacks._console import say
from corehooks.core import _checks

_REASON = "the clock: the time limit"


class ClockCallback(Attached):
    """Has the loop save every so long, and save and stop before the job's time limit.

    All ranks do so after the same step. Times are seconds or a `timedelta`.

    Args:
        save_every: The time from the end of any save to the next one.
        stop_after: Counted from when this callback was made, so make it early in the script. The
            run stops once the longest step and the longest save so far would no longer fit.
            Leave room for the job's start-up, and for a save if there has been none by then.
    """

    needed_hooks = ("on_training_step_end",)
    optional_hooks = ("on_save_checkpoint_success",)
    _is_up = _is_saving = _saves_overlap = False

    def __init__(
        self,
        save_every: float | timedelta | None = None,
        stop_after: float | timedelta | None = None,
    ) -> None:
        super().__init__()
        if save_every is None and stop_after is None:
            raise ValueError("Give save_every, stop_after or both, in seconds or as a timedelta.")
        self._save_every = _seconds("save_every", save_every)
        self._stop_after = _seconds("stop_after", stop_after)
        # Last, to count what the other callbacks take. A save's start is first, for that reason.
        self.priority: dict[str, float] = {
            "on_training_step_end": _priorities.LAST,
            "on_validation_end": _priorities.LAST,
            "on_save_checkpoint_start": _priorities.FIRST,
        }
        self._made_at = self._saved_at = monotonic()
        self._stepped_at: float | None = None
        self._longest_step = self._longest_save = 0.0

    def on_train_start(self, model: Any, iteration: int = 0) -> None:
        self._saved_at, self._stepped_at, self._is_up = monotonic(), None, False
        if self._run.loop.saves is False and self._save_every:
            raise ValueError("ClockCallback has save_every, but the Trainer has no checkpoint_dir.")

    def on_training_step_end(
        self, model: Any, data_batch: Any, output_batch: Any, loss: Any, iteration: int = 0
    ) -> None:
        # From the end of one step to the next, with any validation and save between them. The
        # first step, which may compile the model, says nothing about later ones.
        now = monotonic()
        if self._stepped_at is not None:
            self._longest_step = max(self._longest_step, now - self._stepped_at)
        self._stepped_at, self._saves_overlap = now, self._saves_overlap or self._is_saving
        self._make_requests()

    def on_validation_end(self, model: Any, iteration: int = 0) -> None:
        if self._stepped_at is not None:
            self._make_requests()

    def on_save_checkpoint_start(self, model: Any, iteration: int = 0) -> None:
        self._saved_at, self._is_saving = monotonic(), True

    def on_save_checkpoint_end(self, model: Any, iteration: int = 0) -> None:
        self._saved_at = monotonic()

    def on_save_checkpoint_success(self, iteration: int = 0, elapsed_time: float = 0) -> None:
        self._longest_save, self._is_saving = max(self._longest_save, elapsed_time), False

    def on_train_end(self, model: Any, iteration: int = 0) -> None:
        reason, run = self._run.loop.out_of_time or "", self._run
        if reason.startswith(_REASON) and run.rank == 0 and iteration != run.max_iter:
            say(f"Iteration {iteration}: stopped by {reason}.")

    def on_app_end(self) -> None:
        self._stepped_at = None

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._made_at = self._saved_at = monotonic()  # Another machine's times mean nothing here.
        self._stepped_at = None

    def _make_requests(self) -> None:
        now, run = monotonic(), self._run
        # In the background, the last save may first have to wait for another.
        saving = self._longest_save * (2 if self._saves_overlap else 1)
        needed = now - self._made_at + self._longest_step + saving
        if self._is_up or run.loop.out_of_time:
            return
        if self._stop_after is not None and needed >= self._stop_after:
            self._is_up = True
            self._request_save()
            run.request_stop(f"{_REASON} of {self._stop_after:g} s is near", out_of_time=True)
        # One clock decides, or each rank might ask for a save of its own, a step apart.
        elif self._save_every and run.rank == 0 and now - self._saved_at >= self._save_every:
            self._saved_at = now
            self._request_save()

    def _request_save(self) -> None:
        if self._run.loop.saves is not False:
            self._run.request_checkpoint(only_to_resume=True)


def _seconds(name: str, value: float | timedelta | None) -> float | None:
    if value is None:
        return None
    if isinstance(value, str):
        raise TypeError(f"{name} must be a number of seconds or a timedelta, not {value!r}.")
    return _checks.positive(name, value.total_seconds() if isinstance(value, timedelta) else value)
