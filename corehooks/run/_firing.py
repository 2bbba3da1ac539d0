"""Finds out what a loop that fires the hooks by hand leaves out."""

from __future__ import annotations

import math
import warnings
from collections import Counter
from collections.abc import Iterable
from functools import partialmethod
from typing import Any

from corehooks.run._protocols import ListenerTable, SharedRun

_STEP_HOOKS = (
    *("on_before_dataloading", "on_after_dataloading"),
    *("on_training_step_start", "on_training_step_batch_start"),
    *("on_before_forward", "on_after_forward", "on_before_backward", "on_after_backward"),
    *("on_check_step", "on_before_optimizer_step", "on_before_zero_grad"),
    *("on_training_step_batch_end", "on_training_step_end"),
)
# Each loop fires these in this order, so one that is passed over shows at once.
_IN_ORDER = (
    "on_training_step_start",
    "on_before_optimizer_step",
    "on_before_zero_grad",
    "on_training_step_end",
)
_MOST_MICRO_BATCHES = 1000  # A caller that fires one hook so often, and ends no step, is no loop.


class FiringCheck:
    """Listens to the first step, and reports each hook that a callback has and the loop left out.

    It raises for a hook that is among a callback's `needed_hooks`, and warns of the others.
    """

    priority = math.inf

    def __init__(self, group: ListenerTable) -> None:
        self._group = group
        self._awaited = {hook for hook in _STEP_HOOKS if group.callbacks_needing(hook)}
        self._fired: Counter[str] = Counter()
        self._start: int | None = None
        self._first_step: int | None = None

    def on_train_start(self, model: Any, iteration: int) -> None:
        self._start = iteration
        if any(each.would_start_late(iteration) for each in self._group.averages()):
            warnings.warn(
                f"Training starts at iteration {iteration}, but an EMACallback has no state, so "
                "its average starts afresh. Call group.load_state_dict before on_train_start.",
                stacklevel=3,
            )

    def on_before_zero_grad(
        self, model: Any, optimizer: Any, scheduler: Any, iteration: int
    ) -> None:
        self.note("on_before_zero_grad")
        if self._first_step is None:
            self._first_step = iteration
        elif iteration > self._first_step:  # A GAN fires it twice in one step.
            self._report()

    def on_train_end(self, model: Any, iteration: int) -> None:
        if self._start is not None and iteration > self._start:
            self._report()

    def note(self, hook: str, *arguments: Any) -> None:
        is_next_step = self._fired[hook] and self._fired["on_training_step_end"]
        self._fired[hook] += 1
        self._awaited.discard(hook)
        if hook in _IN_ORDER:
            self._require(_IN_ORDER[: _IN_ORDER.index(hook)])
        if is_next_step:
            self._report()
        elif not self._awaited or self._fired[hook] > _MOST_MICRO_BATCHES:
            self._group.trust_the_loop()

    def _report(self) -> None:
        self._require(_STEP_HOOKS)
        missing, self._awaited = [hook for hook in _STEP_HOOKS if hook in self._awaited], set()
        self._group.trust_the_loop()
        self._group.warn_of_missing(missing, "The loop does not fire")

    def _require(self, hooks: Iterable[str]) -> None:
        for hook in filter(self._awaited.__contains__, hooks):
            for name in self._group.callbacks_needing(hook):
                if hook in getattr(type(self._group[name]), "needed_hooks", ()):
                    raise RuntimeError(
                        f"The loop does not fire {hook}, without which {name} cannot work. "
                        f"Call group.{hook} in each step."
                    )


for _hook in set(_STEP_HOOKS) - vars(FiringCheck).keys():
    setattr(FiringCheck, _hook, partialmethod(FiringCheck.note, _hook))


class PollCheck:
    """Reports the requests that are left at the end of a run whose loop never polled."""

    priority = -math.inf

    def __init__(self, run: SharedRun) -> None:
        self._run = run

    def on_train_end(self, model: Any, iteration: int) -> None:
        self._run.warn_if_never_polled()
