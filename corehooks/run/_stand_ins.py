"""What hooks get in place of a scheduler or scaler that the loop lacks: never None."""

from __future__ import annotations

import functools
from typing import Any

from torch.amp.grad_scaler import GradScaler
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler


class ConstantSchedule(LRScheduler):
    """Leaves the optimizer alone, so a rate that a callback sets stays set."""

    def __init__(self, optimizer: Optimizer) -> None:
        self.optimizer = optimizer
        self.last_epoch = 0

    def get_lr(self) -> list[Any]:
        return [group["lr"] for group in self.optimizer.param_groups]

    def get_last_lr(self) -> list[Any]:
        return self.get_lr()

    def step(self, epoch: int | None = None) -> None:
        self.last_epoch += 1


@functools.cache  # It has no state, and a step should not pay for a new one.
def disabled_scaler() -> GradScaler:
    return GradScaler("cpu", enabled=False)
