"""All that a callback may know or ask of the loop."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from corehooks import _checks, _ranks
from corehooks._metrics.ledger import Ledger
from corehooks._metrics.standard import first_dimension

T = TypeVar("T")


@dataclass(frozen=True)
class Requests:
    """What the callbacks ask of the loop, as all ranks agree on it."""

    stop: bool = False
    checkpoint: bool = False
    ephemeral_blocked: bool = False
    only_pinned: bool = False
    """The checkpoint is wanted only for as long as it stays pinned."""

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
        self.pinned: set[int] = set()
        """The iterations whose checkpoints must not be deleted. Discard one to let it go."""
        self._ledger = Ledger()
        self._requested: set[str] = set()
        self._blockers: list[object] = []

    @property
    def rank(self) -> int:
        """This process's rank in `process_group`, or 0."""
        return dist.get_rank(self.process_group) if _ranks.initialized() else 0

    @property
    def world_size(self) -> int:
        """The number of ranks in `process_group`, or 1."""
        return dist.get_world_size(self.process_group) if _ranks.initialized() else 1

    def record(
        self,
        name: str,
        value: float | Tensor,
        weight: float | Tensor = 1,
        reduce: Literal["mean", "sum", "max", "last"] = "mean",
    ) -> None:
        """Adds to a metric, without waiting for its device. `weight` counts in a mean or a sum."""
        for store in self._ledger.stores:
            store.record(name, value, weight, reduce)

    def find(self, kind: type[T]) -> T:
        """The one callback of this class in the run. One of exactly that class wins over others."""
        found = [each for each in self._ledger.callbacks() if isinstance(each, kind)]
        found = [each for each in found if type(each) is kind] or found
        if len(found) != 1:
            cure = "Take one by its name, as group[name]." if found else "Add one to the callbacks."
            raise LookupError(f"This run has {len(found) or 'no'} {kind.__name__}. {cure}")
        return found[0]

    def request_stop(self) -> None:
        """Asks the loop to end after this step, on every rank."""
        self._requested.add("stop")

    def request_checkpoint(self) -> None:
        """Asks the loop to save after this step, on every rank."""
        self._requested.add("checkpoint")

    def pin_checkpoint(self) -> None:
        """Asks the loop to save after this step, and to keep that while it is in `pinned`."""
        self.pinned.add(self.iteration)
        self._requested.add("pin")

    def block_ephemeral_checkpoints(self, callback: object) -> None:
        """Holds back ephemeral checkpoints until this callback, and any other, has unblocked."""
        self.unblock_ephemeral_checkpoints(callback)
        self._blockers.append(callback)

    def unblock_ephemeral_checkpoints(self, callback: object) -> None:
        """Lifts this callback's block, if it has one."""
        self._blockers = [blocker for blocker in self._blockers if blocker is not callback]

    def poll(self) -> Requests:
        """For the loop, after each step and on every rank. It reports each request once."""
        seen = set(self._requested)
        self._requested -= seen  # Only those, as a signal handler may add one at any moment.
        flags = ["stop" in seen, "checkpoint" in seen, bool(self._blockers), "pin" in seen]
        if self.world_size > 1:
            agreed = torch.tensor(flags, dtype=torch.int32, device="cpu")
            dist.all_reduce(agreed, dist.ReduceOp.MAX, group=_ranks.side_group(self.process_group))
            flags = agreed.bool().tolist()
        if not any(flags):
            return _NO_REQUESTS
        stop, checkpoint, blocked, pin = flags
        if pin:
            self.pinned.add(self.iteration)
        return Requests(stop, checkpoint or pin, blocked, pin and not checkpoint)

    def __repr__(self) -> str:
        return f"Run(iteration={self.iteration}, max_iter={self.max_iter}, rank={self.rank})"

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "_ledger" not in state:  # The first release's.
            asked = {name for name in ("stop", "checkpoint") if state.pop(f"_{name}")}
            state |= {
                "_ledger": Ledger(state.pop("_metrics")),
                "_requested": asked,
                "pinned": set(),
            }
        vars(self).update(state)


def ledger_of(run: Run) -> Ledger:
    return run._ledger


def drop_requests(run: Run) -> None:
    """One that came after a loop's last poll must not reach the next loop."""
    run._requested.clear()
