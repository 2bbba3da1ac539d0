"""Throughput, model FLOPs utilisation, peak memory, and the time of each callback."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from time import perf_counter
from typing import Any

import torch
from torch import Tensor, nn

from corehooks.callbacks import _priorities
from corehooks.callbacks._attached import Attached
from corehooks.core import _checks


class SpeedMonitorCallback(Attached):
    """Records `speed/*` and `timer/callbacks/<name>` at each logging step.

    Rates are summed over the ranks, and leave out validation and saves.

    Args:
        tokens: Counts a batch's tokens. By default, the elements of its "input_ids".
        flops_per_sample: Of forward and backward. Give this or `flops_per_token`, with
            `peak_flops`, for `speed/mfu`.
        peak_flops: What one rank's device can do in a second.
    """

    needed_hooks = ("on_training_step_batch_end", "on_training_step_end")

    def __init__(
        self,
        *,
        tokens: Callable[[Any], float | Tensor] | None = None,
        flops_per_sample: float | None = None,
        flops_per_token: float | None = None,
        peak_flops: float | None = None,
    ) -> None:
        super().__init__()
        if not (tokens is None or callable(tokens)):
            raise TypeError(f"tokens must be a function of the batch, not {tokens!r}.")
        given = {"sample": flops_per_sample, "token": flops_per_token}
        flops = {
            k: _checks.positive(f"flops_per_{k}", v) for k, v in given.items() if v is not None
        }
        if len(flops) != (peak_flops is not None):
            raise ValueError(
                "For MFU, give peak_flops and one of flops_per_sample and flops_per_token."
            )
        self._shares = {k: v / _checks.positive("peak_flops", peak_flops) for k, v in flops.items()}
        self._tokens = tokens
        self._counts: dict[str, Any] = {}
        self._steps, self._start = 0, perf_counter()
        self._paused: float | None = None
        self._seconds: dict[str, float] = {}  # What each callback has taken.
        last = (
            "on_train_start",
            "on_training_step_end",
            "on_validation_end",
            "on_save_checkpoint_end",
        )
        self.priority: dict[str, float] = {
            **dict.fromkeys(("on_validation_start", "on_save_checkpoint_start"), _priorities.FIRST),
            **dict.fromkeys(last, _priorities.LAST),
        }

    def on_train_start(self, model: nn.Module, iteration: int = 0) -> None:
        self._counts, self._steps, self._start = {}, 0, perf_counter()
        self._seconds.clear()

    def on_training_step_batch_end(
        self, model: nn.Module, data_batch: Any, output_batch: Any, loss: Any, iteration: int = 0
    ) -> None:
        tokens = (self._tokens or _input_ids)(data_batch)
        counts = {"sample": self._run.batch_size(data_batch), "token": tokens}
        if counts["token"] is None and "token" in self._shares:
            raise ValueError("flops_per_token needs tokens=, as this batch has no 'input_ids'.")
        for name, count in counts.items():
            if count is not None:
                self._counts[name] = self._counts.get(name, 0) + count

    def on_training_step_end(
        self, model: nn.Module, data_batch: Any, output_batch: Any, loss: Any, iteration: int = 0
    ) -> None:
        self._steps += 1
        if iteration % self._run.logging_iter:
            return
        record, seconds = self._run.record, perf_counter() - self._start
        for name, count in self._counts.items():
            record(f"speed/{name}s_per_second", count / seconds, reduce="sum")
            if name in self._shares:
                record("speed/mfu", count * self._shares[name] / seconds)
        for name, spent in list(self._seconds.items()):
            record(f"timer/callbacks/{name}", spent / self._steps)
        if torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
            record("speed/peak_memory_bytes", torch.cuda.max_memory_allocated(), reduce="max")
        self.on_train_start(model)

    def wrap_hook(self, owner: str, method: Callable[..., object]) -> Callable[..., None]:
        """Returns a callback's method with a timer around it. The group calls this."""

        def timed(*args: Any, **kwargs: Any) -> None:
            start = perf_counter()
            method(*args, **kwargs)
            self._seconds[owner] = self._seconds.get(owner, 0.0) + perf_counter() - start

        return timed

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update({"_seconds": {}, **state})  # Older pickles lack it.

    def _pause(self, *arguments: Any, **keywords: Any) -> None:
        self._paused = self._paused or perf_counter()

    def _resume(self, *arguments: Any, **keywords: Any) -> None:
        if self._paused is not None:
            self._start, self._paused = self._start + perf_counter() - self._paused, None

    on_validation_start = on_save_checkpoint_start = _pause
    on_validation_end = on_save_checkpoint_end = _resume


def _input_ids(batch: Any) -> int | None:
    tokens = batch.get("input_ids") if isinstance(batch, Mapping) else None
    return tokens.numel() if isinstance(tokens, Tensor) else None
