"""A line on the console for each logging step and each validation."""

from __future__ import annotations

from torch import nn

from corehooks._storage.urls import without_secrets
from corehooks.callbacks._attached import Attached
from corehooks.callbacks._console import say


class IterationLoggerCallback(Attached):
    """Logs the iteration, mean step time, loss and validation results on rank 0, and a resume.

    It uses the logger "corehooks" at level INFO, which shows even if logging is not set up.
    """

    def on_load_checkpoint_end(
        self, model: nn.Module, iteration: int = 0, checkpoint_path: str | None = None
    ) -> None:
        if self._run.rank == 0:
            source = without_secrets(str(checkpoint_path or "a checkpoint"))
            say(f"Loaded iteration {iteration} from {source}")

    def on_log_metrics(self, metrics: dict[str, float], iteration: int = 0) -> None:
        if self._run.rank != 0:
            return
        total = "" if self._run.max_iter is None else f"/{self._run.max_iter}"
        training = [
            template.format(metrics[name])
            for name, template in (
                ("timer/iteration", "{:.3g} s a step"),
                ("train/loss", "loss {:.5g}"),
            )
            if name in metrics
        ]
        names = (name for name in metrics if name.startswith("val/") and name != "val/objective")
        validation = [f"{name} {metrics[name]:.5g}" for name in names]
        for parts in (training, validation):
            if parts:
                say(f"Iteration {iteration}{total}: {', '.join(parts)}")
