"""Derives the standard metrics from the hooks, and logs all metrics when they are due.

A group runs this only if somebody takes the metrics.
"""

from __future__ import annotations

import math
import re
import warnings
from collections.abc import Callable, Container, Mapping
from time import perf_counter
from typing import Any, ClassVar, Protocol

import torch
from torch import Tensor

from corehooks._torch import collectives
from corehooks._torch.module_utils import unwrap
from corehooks._torch.optimizers import leaf_optimizers
from corehooks.run._protocols import MetricsSink
from corehooks.run._skips import SkippedSteps
from corehooks.run._store import Metrics, combine

_TRAIN_RATIO = ("train_objective_numerator", "train_objective_denominator")
_VALIDATION_RATIOS = {
    "val/loss": ("val_objective_numerator", "val_objective_denominator"),
    "val/token_ce": ("val_token_ce_sum", "val_n_valid_tokens"),
}
_OPTIMIZERS_NORM = "optim/grad_norm of the optimizer"
_SKIPPED = "optim/skipped_steps"
_SECOND_NAMES = {"train/loss": "train/loss_avg", "val/loss": "val/objective"}
_STANDARD = re.compile(
    r"iteration|train/loss(_avg)?|val/(loss|objective|token_ce)|optim/(lr(_\d+)?|grad_scale)"
    r"|timer/(dataloading|forward|backward|optimizer_step|iteration)"
)


def is_standard(name: str) -> bool:
    """Whether the metric is a loss, a learning rate or a time that any trainer knows by itself."""
    return bool(_STANDARD.fullmatch(name))


class Settings(collectives.Ranks, Protocol):
    """What this module needs of a Run."""

    logging_iter: int
    batch_size: Callable[[Any], float | Tensor]


class StandardMetrics:
    """Listens to a group's hooks, records the standard metrics, and logs all metrics when due."""

    # Timers enclose no callback, and logging comes after all of them.
    priority: ClassVar[dict[str, float]] = {
        **dict.fromkeys(
            (
                "on_after_dataloading",
                "on_after_forward",
                "on_after_backward",
                "on_before_zero_grad",
                "on_validation_start",
                "on_save_checkpoint_start",
            ),
            math.inf,
        ),
        **dict.fromkeys(
            (
                "on_train_start",
                "on_before_dataloading",
                "on_before_forward",
                "on_before_backward",
                "on_before_optimizer_step",
                "on_training_step_end",
                "on_validation_end",
                "on_save_checkpoint_end",
                "on_train_end",
            ),
            -math.inf,
        ),
    }

    def __init__(self, run: Settings, group: MetricsSink) -> None:
        self.run, self._group, self.store = run, group, Metrics()
        self.skips = SkippedSteps(run)
        self._this_step = Metrics()  # Its loss, until it is known whether it was skipped.
        self.trainer_logger: Callable[[dict[str, float]], None] | None = None
        """Takes the metrics in place of the group, for a trainer that logs them itself."""
        self._seconds: dict[str, float] = {}
        self._steps = 0
        self._section_start = self._pause_start = 0.0
        self._step_start: float | None = None
        self._saw_batch = False
        self._expects_a_loss = True
        self._grad_scaler: Any = None

    def on_train_start(self, model: Any, iteration: int) -> None:
        self._step_start, self._this_step = perf_counter(), Metrics()

    def _start_section(self, *arguments: Any) -> None:
        self._section_start = perf_counter()

    on_before_dataloading = on_before_forward = on_before_backward = _start_section

    def on_after_dataloading(self, iteration: int) -> None:
        self._add_time("timer/dataloading", self._section_start)

    def on_after_forward(self, iteration: int) -> None:
        self._add_time("timer/forward", self._section_start)

    def on_after_backward(self, model: Any, iteration: int) -> None:
        self._add_time("timer/backward", self._section_start)

    def on_before_optimizer_step(
        self, model: Any, optimizer: Any, scheduler: Any, grad_scaler: Any, iteration: int
    ) -> None:
        self.record_rates(optimizer)
        self._grad_scaler = grad_scaler
        self._section_start = perf_counter()

    def record_rates(self, optimizer: Any) -> None:
        """Records the learning rate of each parameter group."""
        groups = getattr(optimizer, "param_groups", None)
        if groups is None:
            groups = [g for o in leaf_optimizers(optimizer) for g in getattr(o, "param_groups", ())]
        for index, group in enumerate(groups):
            if (rate := group.get("lr")) is not None:
                name = f"optim/lr_{index}" if index else "optim/lr"
                self.store.record(name, rate, 1, "last")

    def on_before_zero_grad(
        self, model: Any, optimizer: Any, scheduler: Any, iteration: int
    ) -> None:
        self._add_time("timer/optimizer_step", self._section_start)
        if (norm := _gradient_norm_of(optimizer)) is not None:
            # The infinite norm of a skipped step must not swamp the mean.
            weight = 1 if self.skips.surely_stepped else norm.isfinite()
            self.store.record(_OPTIMIZERS_NORM, norm, weight)

    def on_training_step_batch_end(
        self, model: Any, data_batch: Any, output_batch: Any, loss: Any, iteration: int
    ) -> None:
        self._saw_batch = True
        store = self.store if self.skips.surely_stepped else self._this_step
        if isinstance(output_batch, Mapping) and any(key in output_batch for key in _TRAIN_RATIO):
            _record_ratio(store, "train/loss", _TRAIN_RATIO, output_batch)
        elif loss is not None:
            store.record("train/loss", loss, self.run.batch_size(data_batch))

    def on_training_step_end(
        self, model: Any, data_batch: Any, output_batch: Any, loss: Any, iteration: int
    ) -> None:
        if not self._saw_batch:  # This loop fires no hook per micro-batch.
            self.on_training_step_batch_end(model, data_batch, output_batch, loss, iteration)
        self._saw_batch = False
        skipped = self.skips.latest
        self._this_step.move_to(self.store, "train/loss", 1 if skipped is None else 1 - skipped)
        if skipped is not None or self._group.has_listeners("on_check_step"):
            self.store.record(_SKIPPED, 0 if skipped is None else skipped, 1, "sum")
        start, self._step_start = self._step_start, perf_counter()
        if start is not None:
            self._add_time("timer/iteration", start)
        self._steps += 1
        if iteration % self.run.logging_iter == 0:
            self.log(iteration)

    def _pause(self, *arguments: Any) -> None:
        self._pause_start = perf_counter()

    def _resume(self, *arguments: Any) -> None:
        if self._step_start is not None and self._pause_start:
            self._step_start += perf_counter() - self._pause_start
        self._pause_start = 0.0

    # Validation and saving are no part of a step's time.
    on_save_checkpoint_start = _pause
    on_save_checkpoint_end = _resume

    def on_validation_start(self, model: Any, dataloader_val: Any, iteration: int) -> None:
        self._pause()
        # `loop.validating()` without a loader is for samples, or for a score of the user's own.
        self._expects_a_loss = not isinstance(dataloader_val, tuple) or bool(dataloader_val)

    def on_validation_step_end(
        self, model: Any, data_batch: Any, output_batch: Any, loss: Any, iteration: int
    ) -> None:
        user_model = unwrap(model) if hasattr(model, "_modules") else model
        if getattr(user_model, "emits_exact_validation_stats", False):
            for name, keys in _VALIDATION_RATIOS.items():
                _record_ratio(self.store, name, keys, output_batch)
        elif loss is not None:
            self.store.record("val/loss", loss, self.run.batch_size(data_batch))

    def on_validation_end(self, model: Any, iteration: int) -> None:
        if "val/loss" not in self.log(iteration) and self._expects_a_loss:
            warnings.warn(
                "Validation gave no loss on any rank, so there is no val/loss.", stacklevel=3
            )
        self._resume()

    def on_train_end(self, model: Any, iteration: int) -> None:
        self._this_step.move_to(self.store, "train/loss", 1)  # Of a step that never ended.
        self.log(iteration)

    def log(self, iteration: int, only: Container[str] | None = None) -> set[str]:
        """Reduces the metrics, or `only` some, over the ranks, and logs them.

        It returns their names. Every rank makes the same collectives, whatever it has recorded.
        """
        totals = self.store.take(only)
        if norm := totals.pop(_OPTIMIZERS_NORM, None):  # A callback's is from before its own clip.
            totals.setdefault("optim/grad_norm", norm)
        if skipped := totals.get(_SKIPPED):  # All ranks skip together, so their counts do not add.
            totals[_SKIPPED] = "max", *skipped[1:]
        if self._steps and only is None:
            totals |= {name: ("mean", time, self._steps) for name, time in self._seconds.items()}
            self._seconds, self._steps = {}, 0
        if self._grad_scaler is not None and only is None:
            totals["optim/grad_scale"] = "last", self._grad_scaler.get_scale(), 1
            self._grad_scaler = None
        metrics = combine(collectives.gather(self.run, totals))
        names = set(metrics)
        if metrics:
            copies = {new: metrics[old] for old, new in _SECOND_NAMES.items() if old in metrics}
            self._emit(copies | metrics, iteration)
        return names

    def _emit(self, metrics: dict[str, float], iteration: int) -> None:
        if self.trainer_logger:
            self.trainer_logger(metrics)
        else:
            metrics = {"iteration": iteration, **metrics}
            self._group.on_before_log_metrics(metrics, iteration)
            if self._group.trainers_loggers is not None:
                self._group.trainers_loggers.send(metrics)
            self._group.on_log_metrics(metrics, iteration)

    def _add_time(self, name: str, start: float) -> None:
        if start:  # A loop may fire a section's last hook without its first.
            self._seconds[name] = self._seconds.get(name, 0.0) + perf_counter() - start
            self._section_start = 0.0


def _record_ratio(store: Metrics, name: str, keys: tuple[str, str], output_batch: Any) -> None:
    for key in keys:
        if not isinstance(output_batch, Mapping) or key not in output_batch:
            raise KeyError(f"output_batch has no {key!r}, which the exact {name} needs.")
    store.record_ratio(name, *(output_batch[key] for key in keys))


def _gradient_norm_of(optimizer: Any) -> Tensor | None:
    """The gradient norm that the optimizer, or the optimizers in a container, have measured."""
    if isinstance(norm := getattr(optimizer, "grad_norm", None), Tensor):
        return norm
    found = (getattr(leaf, "grad_norm", None) for leaf in leaf_optimizers(optimizer))
    norms = [norm for norm in found if isinstance(norm, Tensor)]
    if len(norms) < 2:
        return norms[0] if norms else None
    stacked = torch.stack([norm.to(norms[0].device).reshape(()) for norm in norms])
    return stacked.square().sum().sqrt()
