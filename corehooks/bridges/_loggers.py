"""Hands what callbacks record to a trainer's own loggers."""

from __future__ import annotations

import numbers
from collections.abc import Container, Mapping
from typing import Any

from torch import Tensor

from corehooks.run import _dashboards
from corehooks.run._metrics import is_standard
from corehooks.run.run import Run


class TrainersLoggers:
    """The base class that sends our metrics and media to one trainer's loggers.

    The standard metrics stay out, as the trainer has its own.

    Attributes:
        theirs: The trainer's own metrics in the coming row, which are not handed back to it.
    """

    def __init__(self, trainer: Any, run: Run) -> None:
        self._trainer, self._run = trainer, run
        self.theirs: set[str] = set()

    def send(self, row: Mapping[str, Any]) -> None:
        """Takes a row of metrics, on every rank."""
        theirs, self.theirs = self.theirs, set()
        ours = {
            name: float(value)
            for name, value in row.items()
            if isinstance(value, numbers.Real) and name not in theirs and not is_standard(name)
        }
        self._run.loop.in_trainers_wandb = {*ours, *theirs} if self._has_wandb() else set()
        if ours:
            self._log(ours)

    def takes_media(self) -> bool:
        return self._has_wandb() or bool(self._tensorboard_writers())

    def send_media(self, media: Mapping[str, Tensor | str], iteration: int) -> None:
        self._run.loop.in_trainers_wandb = set(media) if self._has_wandb() else set()
        if self._run.rank == 0:
            for writer in self._tensorboard_writers():
                _dashboards.write_to_tensorboard(writer, media, iteration)
            if self._has_wandb():
                self._log_to_wandb(_dashboards.for_wandb(media), iteration)

    def _log(self, metrics: dict[str, float]) -> None:
        raise NotImplementedError

    def _has_wandb(self) -> bool:
        raise NotImplementedError

    def _log_to_wandb(self, values: dict[str, Any], iteration: int) -> None:
        raise NotImplementedError

    def _tensorboard_writers(self) -> list[Any]:
        raise NotImplementedError


def beside(taken: Container[str], name: str) -> str:
    """A metric's name, with the prefix `callbacks/` if the trainer uses that name itself."""
    return f"callbacks/{name}" if name in taken else name
