"""Puts an EMACallback's average into the model to score or sample it, and takes it out again."""

from __future__ import annotations

import warnings
from typing import Any

import torch

from corehooks._optimizers import has_modes, inner_optimizers
from corehooks._signals import deferred_signals
from corehooks.weights._swap import Swap
from corehooks.weights.ema import EMA


class ValidationSwap:
    """Backs the weights up until a validation has been seen to write none of them.

    After that they trade places with the average, which costs no memory, but would let a write
    change the average.
    """

    def __init__(self, backup_device: torch.device | None) -> None:
        self.backup_device = backup_device
        self._swap: Swap | None = None
        self._may_trade = self._model_writes = False
        self._optimizers_in_eval_mode: list[Any] = []

    def enter(self, ema: EMA, index: int) -> None:
        self.exit()
        # A schedule-free optimizer rewrites the weights in eval(), so that must come first.
        for optimizer in inner_optimizers(ema._optimizer):
            if has_modes(optimizer) and optimizer.param_groups[0].get("train_mode"):
                self._optimizers_in_eval_mode.append(optimizer)
                optimizer.eval()
        options = {"may_trade": self._may_trade, "watch_writes": not self._model_writes}
        self._swap = ema._make_swap(index, self.backup_device, **options)
        self._swap.enter()

    def exit(self) -> None:
        with deferred_signals():
            swap = self._swap
            if swap is not None:
                swap.exit()
                self._swap = None
            while self._optimizers_in_eval_mode:
                self._optimizers_in_eval_mode.pop().train()
        if swap is None:
            return
        had_traded = self._may_trade
        self._model_writes |= swap.was_written
        self._may_trade = swap.could_trade and not self._model_writes
        if swap.was_written and had_traded:
            warnings.warn(
                "Something wrote to the weights during validation, and so to the average, which "
                "had traded places with them. From now on the weights are backed up instead.",
                RuntimeWarning,
                stacklevel=2,
            )
