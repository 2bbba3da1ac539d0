"""Talk between ranks, over gloo so that no GPU waits for it."""

from __future__ import annotations

import math
import weakref
from typing import TYPE_CHECKING, Any, TypeVar

import torch.distributed as dist

if TYPE_CHECKING:
    from corehooks.core.run import Run

T = TypeVar("T")
SAME_CALLBACKS = "Give all ranks the same callbacks, and test run.rank inside them."

_side_groups: weakref.WeakKeyDictionary[Any, dict[str, Any]] = weakref.WeakKeyDictionary()


def initialized() -> bool:
    return dist.is_available() and dist.is_initialized()


def side_group(group: dist.ProcessGroup | None, purpose: str = "loop") -> dist.ProcessGroup:
    """A gloo group of the same ranks, one for each purpose. Its first use is a collective."""
    group = group or dist.group.WORLD
    assert group is not None
    groups = _side_groups.setdefault(group, {})
    if purpose not in groups:
        members = dist.get_process_group_ranks(group)
        some = len(members) < dist.get_world_size()  # Then the others do not come here.
        groups[purpose] = dist.new_group(members, backend="gloo", use_local_synchronization=some)
    side: dist.ProcessGroup = groups[purpose]
    return side


def gather(run: Run, value: T) -> list[T]:
    """Every rank's value, on every rank."""
    values = [value] * run.world_size
    if len(values) > 1:
        dist.all_gather_object(values, value, group=side_group(run.process_group))
    return values


def agree(run: Run, what: str, value: object, cure: str) -> None:
    """Raises on every rank unless all have the same value."""
    values = gather(run, value)
    for rank, other in enumerate(values):
        if other != values[0]:
            raise RuntimeError(
                f"The ranks differ in {what}, and would wait for each other without end: rank 0 "
                f"has {values[0]!r}, and rank {rank} has {other!r}. {cure}"
            )


class RankCheck:
    """Part of every group: turns a hang at the first logging step into an error at the start."""

    priority = math.inf

    def __init__(self, run: Run) -> None:
        self._run = run

    def on_train_start(self, model: object, iteration: int = 0) -> None:
        run = self._run
        agree(
            run,
            "their metric listeners",
            f"one that logs every {run.logging_iter} steps" if run._metrics.enabled else "none",
            SAME_CALLBACKS,
        )
