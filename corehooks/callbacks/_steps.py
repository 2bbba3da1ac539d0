"""Which optimizer steps an average counts, and the moment before the first of them."""

from __future__ import annotations

import weakref
from collections.abc import Sequence, Set
from typing import Any

from torch import nn
from torch.optim.optimizer import Optimizer, register_optimizer_step_pre_hook

from corehooks._torch._optimizers import leaf_optimizers, parameters_of
from corehooks.ema._entries import is_excluded, scan
from corehooks.ema.average import EMA

_ONE_FOR_EACH = (
    "Give each optimizer's weights an EMACallback of their own, with exclude= for the rest."
)


def trains(optimizer: Any, averaged: Set[int]) -> bool:
    """Whether it holds any of the parameters with these ids.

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


class Turns:
    """Refuses optimizers that take turns. An average's one count cannot be of two rates."""

    def __init__(self) -> None:
        self._latest: dict[int, Any] = {}
        # Weak, or each optimizer that was replaced would be kept alive.
        self._sat_out = weakref.WeakValueDictionary[int, Any]()

    def check(self, optimizers: list[Any], averaged: Set[int]) -> None:
        """Takes those that stepped since the last call."""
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


class FirstStep:
    """Has a new average start from the weights that its first step begins with.

    Others may load or initialise them until then, and the loop may fire no hook before that step.
    So this listens to all torch optimizers, until `close`.
    """

    def __init__(self, ema: EMA) -> None:
        self._ema, self._has_begun = ema, False
        begins = weakref.WeakMethod(self.begins)  # Or torch would keep a forgotten EMA alive.

        def hook(optimizer: Any, *arguments: Any) -> None:
            if (method := begins()) is not None:
                method(optimizer)

        self._hook = register_optimizer_step_pre_hook(hook)

    def copy_weights(self) -> None:
        if not (self._has_begun or self._ema.num_updates):  # Someone may have loaded an average.
            self._ema.restart()

    def begins(self, optimizer: Any) -> None:
        """Takes an optimizer that is about to step."""
        if trains(optimizer, self._ema.tracked.parameter_ids):
            self.copy_weights()
            self._has_begun = True

    def close(self) -> None:
        self._hook.remove()
