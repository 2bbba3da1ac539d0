"""All that a callback may know or ask of the loop."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

import torch
import torch.distributed as dist
from torch import Tensor

from corehooks import _checks
from corehooks.core import _ranks
from corehooks.core._metrics import Metrics


def first_dimension(batch: Any) -> int:
    """The first dimension of the batch's first tensor that has one, or else 1."""
    size = _first_dimension(batch)
    return 1 if size is None else size


def _first_dimension(batch: Any) -> int | None:
    if isinstance(batch, Tensor):
        return batch.size(0) if batch.dim() else None
    if isinstance(batch, list | tuple):
        parts: Any = batch
    elif isinstance(batch, Mapping):
        parts = batch.values()
    else:
        parts = [getattr(batch, name) for name in getattr(batch, "__dataclass_fields__", ())]
    for part in parts:
        if (size := _first_dimension(part)) is not None:
            return size
    return None


@dataclass(frozen=True)
class Requests:
    """What the callbacks ask of the loop, as all ranks agree on it."""

    stop: bool = False
    checkpoint: bool = False
    ephemeral_blocked: bool = False

    def __bool__(self) -> bool:
        return self.stop or self.checkpoint


_NO_REQUESTS = Requests()


class Run:
    """Handed to callbacks in `on_attach`, in place of a pointer to the trainer.

    Args:
        max_iter: The optimizer steps of the whole run, if known.
        max_val_iter: The most batches that one validation takes.
        logging_iter: Metrics are reduced and logged every so many steps.
        grad_accum_iter: Micro-batches per optimizer step.
        config: The user's own configuration.
        process_group: The ranks that share metrics and requests. By default, all.
        batch_size: Gives a batch's weight in the mean loss.
    """

    def __init__(
        self,
        *,
        max_iter: int | None = None,
        max_val_iter: int | None = None,
        logging_iter: int = 10,
        grad_accum_iter: int = 1,
        config: Any = None,
        process_group: dist.ProcessGroup | None = None,
        batch_size: Callable[[Any], float | Tensor] = first_dimension,
    ) -> None:
        if not callable(batch_size):
            raise TypeError(f"batch_size must be a function of the batch, not {batch_size!r}.")
        self.max_iter: int | None = _checks.optional_count("max_iter", max_iter, 0)
        self.max_val_iter: int | None = _checks.optional_count("max_val_iter", max_val_iter)
        self.logging_iter: int = _checks.count("logging_iter", logging_iter)
        self.grad_accum_iter: int = _checks.count("grad_accum_iter", grad_accum_iter)
        self.config = config
        self.process_group = process_group
        self.batch_size = batch_size
        self.iteration: int = 0
        self.last_checkpoint: str | None = None
        self._metrics = Metrics()
        self._stop = self._checkpoint = False
        self._blockers: list[object] = []

    @property
    def rank(self) -> int:
        return dist.get_rank(self.process_group) if _ranks.initialized() else 0

    @property
    def world_size(self) -> int:
        return dist.get_world_size(self.process_group) if _ranks.initialized() else 1

    def record(
        self,
        name: str,
        value: float | Tensor,
        weight: float | Tensor = 1,
        reduce: Literal["mean", "sum", "max", "last"] = "mean",
    ) -> None:
        """Adds to a metric, without waiting for its device. `weight` counts in a mean or a sum."""
        self._metrics.record(name, value, weight, reduce)

    def request_stop(self) -> None:
        """Asks the loop to end after this step, on every rank."""
        self._stop = True

    def request_checkpoint(self) -> None:
        """Asks the loop to save after this step, on every rank."""
        self._checkpoint = True

    def block_ephemeral_checkpoints(self, callback: object) -> None:
        """Holds back ephemeral checkpoints until this callback, and any other, has unblocked."""
        self.unblock_ephemeral_checkpoints(callback)
        self._blockers.append(callback)

    def unblock_ephemeral_checkpoints(self, callback: object) -> None:
        self._blockers = [blocker for blocker in self._blockers if blocker is not callback]

    def poll(self) -> Requests:
        """For the loop, after each step and on every rank. It reports each request once."""
        flags = [self._stop, self._checkpoint, bool(self._blockers)]
        # Cleared only if seen, as a signal handler may set one at any moment.
        if flags[0]:
            self._stop = False
        if flags[1]:
            self._checkpoint = False
        if self.world_size > 1:
            agreed = torch.tensor(flags, dtype=torch.int32, device="cpu")
            dist.all_reduce(agreed, dist.ReduceOp.MAX, group=_ranks.side_group(self.process_group))
            flags = agreed.bool().tolist()
        return Requests(*flags) if any(flags) else _NO_REQUESTS

    def __repr__(self) -> str:
        return f"Run(iteration={self.iteration}, max_iter={self.max_iter}, rank={self.rank})"

    def _loaded(self, iteration: int, path: str | None) -> None:
        self.iteration = iteration
        self.last_checkpoint = path or self.last_checkpoint
