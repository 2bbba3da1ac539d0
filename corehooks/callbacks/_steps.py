"""Which optimizer steps an average counts, and its update after them."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence, Set
from contextlib import ExitStack
from typing import Any

from torch import nn
from torch.optim.optimizer import Optimizer, register_optimizer_step_pre_hook

from corehooks._step.skipping import SkipDetector, ValueUnlessSkipped, any_of
from corehooks._torch.optimizers import leaf_optimizers, parameters_of
from corehooks.ema._entries import is_excluded, scan
from corehooks.ema._offload import wait_for_side_stream
from corehooks.ema.average import EMA

_ONE_FOR_EACH = (
    "Give each optimizer's weights an EMACallback of their own, with exclude= for the rest."
)


def holds_averaged_parameters(optimizer: Any, averaged: Set[int]) -> bool:
    """Whether the optimizer holds any of the parameters with these ids.

    So does one that holds plain tensors, as DeepSpeed and Megatron step flat copies of their own.
    """
    held = [each for leaf in leaf_optimizers(optimizer) for each in parameters_of(leaf)]
    has_parameters = bool(held) and isinstance(held[0], nn.Parameter)
    return not has_parameters or not averaged.isdisjoint(map(id, held))


def refuse_several(model: nn.Module, exclude: Sequence[str], optimizers: Sequence[Any]) -> None:
    """Raises if optimizers that are stepped one by one hold different weights of one average."""
    if len(optimizers) < 2:
        return
    averaged = {id(e.parameter) for e in scan(model) if not is_excluded(e, exclude)}
    shares = {frozenset(averaged.intersection(map(id, parameters_of(o)))) for o in optimizers}
    if len(shares - {frozenset()}) > 1:
        raise ValueError(
            "EMACallback averages the weights of several optimizers, which may take turns, but has "
            f"one count of steps. {_ONE_FOR_EACH} If they always step together, join them in a "
            "CombinedOptimizer."
        )


class AlternationCheck:
    """Refuses optimizers that take turns. An average's one count cannot be of two rates."""

    def __init__(self) -> None:
        self._latest: dict[int, Any] = {}
        # Weak, or each optimizer that was replaced would be kept alive.
        self._sat_out = weakref.WeakValueDictionary[int, Any]()

    def check(self, optimizers: list[Any], averaged: Set[int]) -> None:
        """Takes the optimizers that have just stepped, and raises if they take turns."""
        now = {
            id(leaf): leaf for leaf in leaf_optimizers(optimizers) if isinstance(leaf, Optimizer)
        }
        if now.keys() == self._latest.keys():
            return
        is_back = any(key in self._sat_out for key in now)
        if is_back and _held(now) & averaged != _held(self._latest) & averaged:
            raise RuntimeError(
                "EMACallback averages the weights of optimizers that take turns, so the average of "
                f"one that sits out would be too short. {_ONE_FOR_EACH}"
            )
        self._sat_out |= {key: each for key, each in self._latest.items() if key not in now}
        self._latest = now


def _held(optimizers: dict[int, Any]) -> set[int]:
    return {id(parameter) for each in optimizers.values() for parameter in parameters_of(each)}


class StepCounter:
    """Counts the steps of the optimizers that train an average, and updates it when that is due.

    Attributes:
        has_begun: Whether such a step has come, even a skipped one, which fixes the starting copy.
    """

    def __init__(self, update_iter: int, pending: int = 0, *, has_begun: bool = False) -> None:
        self._update_iter, self.has_begun = update_iter, has_begun
        self._pending = ValueUnlessSkipped(pending)
        # One for each optimizer of the step that is under way.
        self._detectors: list[SkipDetector] = []
        self._fused_update: ExitStack | None = None
        self._alternation = AlternationCheck()
        self._first_step: FirstStep | None = None

    @property
    def pending(self) -> int:
        """The steps since the last update."""
        return self._pending.value

    def await_first_step(self, ema: EMA | None) -> None:
        self._stop_awaiting()
        if ema is not None and not (self.has_begun or ema.num_updates or self.pending):
            self._first_step = FirstStep(ema)

    def before_forward(self) -> None:
        if self._first_step is not None:
            self._first_step.copy_weights()  # A teacher may run in the forward pass.

    def before_step(
        self, ema: EMA | None, optimizer: Any, scaler: Any, fuses: Callable[[], bool]
    ) -> None:
        self._detectors.append(SkipDetector(optimizer, scaler))
        if ema is None or self._fused_update is not None:
            return
        if not holds_averaged_parameters(optimizer, ema.tracked.parameter_ids):
            return
        # The average follows the masters of the last step's optimizers, and now of this one too.
        known = ema.optimizer if isinstance(ema.optimizer, list) else []
        ema.optimizer = known if any(each is optimizer for each in known) else [*known, optimizer]
        if self._first_step is not None:
            self._first_step.before_step(optimizer)
        wait_for_side_stream()
        if ema.tracked.has_new_tensors():  # Now, or a save could change when their averages start.
            ema.synchronize()
        if (steps := self.pending + 1) >= self._update_iter and fuses():
            self._fused_update = ExitStack()
            self._fused_update.enter_context(ema.fused_update(steps))

    def after_step(self, ema: EMA | None, optimizer: Any) -> list[Any]:
        """Returns the optimizers that stepped and hold averaged weights; all, before the start."""
        detectors = self._detectors or [SkipDetector(optimizer)]  # A loop may fire this hook alone.
        try:
            if ema is not None:
                ids = ema.tracked.parameter_ids
                detectors = [d for d in detectors if holds_averaged_parameters(d.optimizer, ids)]
            if ema is not None and detectors:
                self._count(ema, detectors)
        finally:
            self._end_step()
        return [detector.optimizer for detector in detectors]

    def close(self) -> None:
        self._end_step()
        self._stop_awaiting()

    def _count(self, ema: EMA, detectors: list[SkipDetector]) -> None:
        self._stop_awaiting()
        self.has_begun = True
        ema.optimizer = stepped = [detector.optimizer for detector in detectors]
        self._alternation.check(stepped, ema.tracked.parameter_ids)
        skip, steps = any_of(detector.skipped() for detector in detectors), self.pending + 1
        is_due = steps >= self._update_iter
        if is_due and self._fused_update is None:
            ema.update(steps, skip=skip)
        if self._update_iter > 1 or steps > 1:
            self._pending.set(0 if is_due else steps, unless=skip)

    def _end_step(self) -> None:
        fused_update, self._fused_update, self._detectors = self._fused_update, None, []
        if fused_update is not None:
            fused_update.close()

    def _stop_awaiting(self) -> None:
        first_step, self._first_step = self._first_step, None
        if first_step is not None:
            first_step.close()


class FirstStep:
    """Restarts a new average from the weights that its first optimizer step begins with.

    Others may load or initialise them until then, and the loop may fire no hook before that step.
    So this listens to all torch optimizers, until `close`.
    """

    def __init__(self, ema: EMA) -> None:
        self._ema, self._has_begun = ema, False
        # Weak, or torch would keep a forgotten EMA alive.
        before_step = weakref.WeakMethod(self.before_step)

        def hook(optimizer: Any, *arguments: Any) -> None:
            if (method := before_step()) is not None:
                method(optimizer)

        self._hook = register_optimizer_step_pre_hook(hook)

    def copy_weights(self) -> None:
        if not (self._has_begun or self._ema.num_updates):  # Someone may have loaded an average.
            self._ema.restart()

    def before_step(self, optimizer: Any) -> None:
        """Copies the weights, if this optimizer is about to take the average's first step."""
        if holds_averaged_parameters(optimizer, self._ema.tracked.parameter_ids):
            self.copy_weights()
            self._has_begun = True

    def close(self) -> None:
        self._hook.remove()
