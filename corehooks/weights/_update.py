"""One update of an EMA, by itself or inside an optimizer's pass, and the counts that it raises."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

from torch import Tensor

from corehooks._optimizers import Pairs
from corehooks._signals import deferred_signals
from corehooks._step import AsyncFlag
from corehooks.weights import _offload
from corehooks.weights.decay import decay_over

if TYPE_CHECKING:
    from corehooks.weights.ema import EMA

_NO_AVERAGES: Mapping[int, Sequence[Tensor]] = {}


class Counts(NamedTuple):
    updates: int = 0
    steps: int = 0
    """The optimizer steps that the updates stand for, which is the schedules' t."""
    last_steps: int = 0
    last_decays: tuple[float, ...] = ()
    pending_steps: int = 0
    """The steps since the last update, for an `EMACallback` that does not update after each."""


class StepCounter:
    """An EMA's counts, without the steps that were skipped.

    The device decides on a skip. The host reads that when it next needs the counts, a step later.
    """

    def __init__(self, counts: Counts) -> None:
        self._counts = counts
        self._unless_skipped: tuple[Counts, AsyncFlag] | None = None

    @property
    def counts(self) -> Counts:
        if self._unless_skipped is not None:
            counts, skipped = self._unless_skipped
            if not skipped.is_set():
                self._counts = counts
            self._unless_skipped = None
        return self._counts

    def set(self, counts: Counts, unless: Tensor | None = None) -> None:
        """Takes new counts, unless that flag says that their step was skipped."""
        if unless is None:
            self._counts, self._unless_skipped = counts, None
        else:
            self._counts, self._unless_skipped = self.counts, (counts, AsyncFlag(unless))


class Update:
    """An update that stands for `steps` optimizer steps. `finish` alone makes all of it.

    Before that, one of our optimizers may call `begin`, move the `fusable` averages in its own
    pass, and `record` which it moved. `finish` then does what is left.
    """

    def __init__(
        self,
        ema: EMA,
        steps: int,
        *,
        clears_pending_steps: bool = False,
        may_fuse: bool = True,
        after_step: Callable[[], None] | None = None,
    ) -> None:
        self.ema, self._steps, self._clears_pending_steps = ema, steps, clears_pending_steps
        self._may_fuse, self._after_step = may_fuse and not ema._skip_nonfinite, after_step
        self.lerp_weights: Sequence[float] = ()
        """One minus the decay, for each average."""
        self.fusable = _NO_AVERAGES
        self.was_stepped = False
        """Whether an optimizer has recorded a step for it, even a skipped one."""
        self.is_finished = False
        self._counts: Counts | None = None
        self._skip: Tensor | None = None
        self._done: frozenset[int] = frozenset()

    def begin(self, masters: Pairs) -> None:
        """Works out what the optimizer's pass needs. It may raise, and writes nothing."""
        ema = self.ema
        self._work_out_decays()
        _offload.fence()
        # A new average starts from the weights after the step, and a check must see those too.
        if self._may_fuse and ema._tracked.is_current(masters):
            plan = ema._current_plan()
            plan.check()
            self.fusable = plan.fusable

    def record(self, skip: Tensor | None, done: frozenset[int]) -> None:
        """Notes a step, which moved the averages of the parameters with these ids."""
        self.was_stepped, self._skip = True, skip
        self._done = self._done | done if self._done else done
        self.ema._half_made_update = self
        if self._after_step is not None:
            self._after_step()

    def finish(self, skip: Tensor | None = None) -> bool:
        """Moves the averages that are left, and counts. Returns False if a weight is not finite.

        If `skip` is not 0, nothing moves and nothing is counted. After `record`, the flag that
        was recorded is used instead.
        """
        ema = self.ema
        if self.is_finished:
            return True
        if self.was_stepped:
            ema._refuse_while_swapped("update")
            skip = self._skip
        else:
            self._work_out_decays()
        plan = ema._plan
        if self._done and plan is not None and plan.leaves_nothing(self._done):
            plan = None
        else:
            _offload.fence()
            ema._sync()
            plan = ema._current_plan()
            plan.check()
            plan.offload.side_stream = ema._side_stream
        with deferred_signals():
            self.is_finished, ema._half_made_update = True, None
            if plan is None or plan.run(self.lerp_weights, skip, self._done, ema._skip_nonfinite):
                assert self._counts is not None
                ema._counter.set(self._counts, unless=skip)
                ema._refresh_teachers()
                ema._warn_if_frozen_parameters_train(self._counts.updates)
                return True
        self._report_nonfinite_weights()
        return False

    def _work_out_decays(self) -> None:
        ema = self.ema
        if ema._half_made_update is not self:
            ema._finish_half_made_update()
        ema._refuse_while_swapped("update")
        before = ema._counter.counts
        first, last = before.steps + 1, before.steps + self._steps
        decays = tuple([decay_over(decay, first, last) for decay in ema._decays])
        pending = 0 if self._clears_pending_steps else before.pending_steps
        self.lerp_weights = [1 - decay for decay in decays]
        self._counts = Counts(before.updates + 1, last, self._steps, decays, pending)
        ema._stop_copying_weights()

    def _report_nonfinite_weights(self) -> None:
        counter = self.ema._counter
        if self._clears_pending_steps:
            counter.set(counter.counts._replace(pending_steps=0))
        warnings.warn(
            f"EMA update {counter.counts.updates + 1} was skipped: a weight is NaN or infinite.",
            RuntimeWarning,
            stacklevel=5,
        )
