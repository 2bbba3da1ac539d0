"""Hands what callbacks record to Lightning's loggers, and to the callbacks that monitor them."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch
from lightning.pytorch.callbacks import EarlyStopping
from lightning.pytorch.loggers import TensorBoardLogger, WandbLogger

from corehooks._torch import collectives
from corehooks.bridges._loggers import TrainersLoggers, beside
from corehooks.run._metrics import is_standard
from corehooks.run.run import Run


class LightningLoggers(TrainersLoggers):
    def __init__(self, trainer: Any, run: Run) -> None:
        super().__init__(trainer, run)
        # It must look after the callbacks have had their say, as checkpoints do anyway.
        callbacks = trainer.callbacks
        savers = set(map(id, trainer.checkpoint_callbacks))
        trainer.callbacks = sorted(
            callbacks, key=lambda each: (id(each) in savers, isinstance(each, EarlyStopping))
        )

    def modules_metrics(self) -> dict[str, Any]:
        """The metrics that the module has logged, without those that come from a bridge."""
        metrics = self._trainer.callback_metrics.items()
        return {name: value for name, value in metrics if not hasattr(value, "from_corehooks")}

    def monitors_any(self, names: Iterable[str]) -> bool:
        """Whether a callback or a scheduler watches one of any rank's `names`. A collective."""
        watchers = *self._trainer.callbacks, *self._trainer.lr_scheduler_configs
        monitors = [each.monitor for each in watchers if getattr(each, "monitor", None)]
        is_watched = any(name in monitors and not is_standard(name) for name in names)
        return bool(monitors) and any(collectives.gather(self._run, is_watched))

    def _log(self, metrics: dict[str, float]) -> None:
        taken = {"epoch", "step", *self.modules_metrics()}
        values = {beside(taken, name): torch.tensor(v, device="cpu") for name, v in metrics.items()}
        for value in values.values():
            vars(value)["from_corehooks"] = True
        self._trainer.callback_metrics.update(values)
        self._trainer._logger_connector.log_metrics(values)  # It knows the step that loggers get.

    def _loggers(self, kind: type) -> list[Any]:
        return [each for each in self._trainer.loggers if isinstance(each, kind)]

    def _has_wandb(self) -> bool:
        return bool(self._loggers(WandbLogger))

    def _log_to_wandb(self, values: dict[str, Any], iteration: int) -> None:
        for logger in self._loggers(WandbLogger):
            logger.log_metrics(values, iteration)

    def _tensorboard_writers(self) -> list[Any]:
        return [logger.experiment for logger in self._loggers(TensorBoardLogger)]
