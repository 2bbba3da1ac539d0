"""Which optimizer steps an average counts, and the moment before the first of them."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Set
from typing import Any

from torch import nn
from torch.optim.optimizer import Optimizer, register_optimizer_step_pre_hook
from torch.utils.hooks import RemovableHandle

from corehooks._torch._optimizers import leaf_optimizers, parameters_of


def trains(optimizer: Any, averaged: Set[int]) -> bool:
    """Whether it holds any of the parameters with these ids.

    So does one that holds plain tensors, as DeepSpeed and Megatron step flat copies of their own.
    """
    held = [each for leaf in leaf_optimizers(optimizer) for each in parameters_of(leaf)]
    has_parameters = bool(held) and isinstance(held[0], nn.Parameter)
    return not has_parameters or not averaged.isdisjoint(map(id, held))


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
                "one that sits out would be too short. Give each optimizer's weights an "
                "EMACallback of their own, with exclude= for the rest."
            )
        self._sat_out |= {key: each for key, each in self._latest.items() if key not in now}
        self._latest = now


def _held(optimizers: dict[int, Any]) -> set[int]:
    return {id(parameter) for each in optimizers.values() for parameter in parameters_of(each)}


def before_each_step(method: Callable[[Any], None]) -> RemovableHandle:
    """Calls the method with any torch optimizer that is about to step, whatever the loop fires."""
    reference = weakref.WeakMethod(method)

    def hook(optimizer: Any, *arguments: Any) -> None:
        if (alive := reference()) is not None:
            alive(optimizer)

    return register_optimizer_step_pre_hook(hook)
