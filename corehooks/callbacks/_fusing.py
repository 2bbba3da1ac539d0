"""Decides whether an EMACallback may update inside the optimizer's pass and get the same result.

A fused update sees the weights as the step leaves them. A plain one sees them as they are in
`on_before_zero_grad`. The two differ if anything writes the weights in between.
"""

from __future__ import annotations

import operator
import sys
import warnings
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from corehooks._optimizers import inner_optimizers
from corehooks._step import AsyncFlag, any_of
from corehooks._tensors import local_shards
from corehooks.callbacks.function import FunctionCallback
from corehooks.core.run import Run
from corehooks.ops._pass import Pass
from corehooks.ops._reference import SQUARES

_version = operator.attrgetter("_version")


def could_write_weights(optimizer: Any, callback: object, run: Run) -> bool:
    """Whether the user's code is known to run between the step and the EMA's update."""
    optimizers = [optimizer, *inner_optimizers(optimizer)]
    return (
        any(getattr(each, "_optimizer_step_post_hooks", None) for each in optimizers)
        or bool(sys.modules["torch.optim.optimizer"]._global_optimizer_post_hooks)
        or not all(map(_is_built_in, _callbacks_before(callback, run)))
    )


class WriteDetector:
    """Finds the writes that a loop itself makes after the step, as WGAN's clamp.

    Updates 1, 2, 4, 8 and so on are trials: they are not fused, and the values are compared, which
    also finds writes through `.data`. The others compare only the version counters, which cost no
    pass over the weights.
    """

    def __init__(self) -> None:
        self.is_trial = self._has_had_trial = False
        self._found_writes = self._has_read_early = False
        self._trial_differs: AsyncFlag | None = None
        self._parameters: list[Tensor] | None = None
        self._versions: list[int] = []
        self._sums: list[Tensor] = []

    def has_found_writes(self) -> bool:
        if self._trial_differs is not None:
            differs, self._trial_differs = self._trial_differs, None
            self._note(differs.is_set())
        return self._found_writes

    def before_step(self, number_of_update: int) -> None:
        self.is_trial = not self._has_had_trial or number_of_update.bit_count() == 1

    def after_step(self, parameters: list[Tensor]) -> None:
        self._parameters, self._versions = parameters, list(map(_version, parameters))
        if self.is_trial:
            self._sums = _sums_of_squares(parameters)

    def before_update(self, *, is_made_already: bool) -> None:
        """Compares with what `after_step` saw."""
        parameters, self._parameters = self._parameters, None
        if parameters is None:
            return
        self._has_read_early |= is_made_already or not self.is_trial
        if self.is_trial:
            pairs = zip(self._sums, _sums_of_squares(parameters), strict=False)
            differs = any_of([(before != now).any() for before, now in pairs])
            self._trial_differs = None if differs is None else AsyncFlag(differs)
            self._has_had_trial, self._sums = True, []
        self._note(list(map(_version, parameters)) != self._versions)

    def _note(self, was_written: bool) -> None:
        is_news = was_written and not self._found_writes
        self._found_writes |= was_written
        if is_news and self._has_read_early:
            warnings.warn(
                "Something wrote to the weights between the optimizer's step and "
                "on_before_zero_grad, which a fused EMA update does not see. From now on the "
                "update is not fused. Pass EMACallback(fuse=False) to never fuse it.",
                RuntimeWarning,
                stacklevel=3,
            )


def _sums_of_squares(parameters: list[Tensor]) -> list[Tensor]:
    with torch.no_grad():
        return Pass(SQUARES, [local_shards(parameters)]).run(warn=False, factor=1.0)


def _callbacks_before(callback: object, run: Run) -> Iterator[object]:
    """Those that may run ahead of it in `on_before_zero_grad`: in another group, any listener."""
    for group in run._groups():
        for listener in group._listeners("on_before_zero_grad"):
            if group[listener.owner] is callback:
                break
            yield group[listener.owner]


def _is_built_in(callback: object) -> bool:
    is_ours = type(callback).__module__.startswith("corehooks.")
    return is_ours and not isinstance(callback, FunctionCallback)
