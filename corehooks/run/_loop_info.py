"""What the loop that runs the callbacks can do, and what its ranks have agreed on."""

from __future__ import annotations

from collections.abc import Set
from dataclasses import dataclass


@dataclass
class LoopInfo:
    """`Trainer` and the bridges fill this in, and the built-ins read it as `run.loop`.

    Attributes:
        validates, saves: Whether the loop validates, and whether it saves. None if it does not say.
        cannot_keep: Why the loop could not keep a pinned checkpoint, and the fix.
        leaves_weights_alone: Whether the loop itself writes no weight after the optimizer's step,
            so that an EMA may fuse.
        trainers_average: The name of the trainer's own average, if it validates with one.
        in_trainers_wandb: The names that are being logged, and that the trainer gives W&B itself.
        out_of_time: The reason of the agreed stop, if the job is about to be killed and should
            only save.
        any_rank_records: Whether any rank had recorded a metric by the last poll.
    """

    validates: bool | None = None
    saves: bool | None = None
    cannot_keep: str | None = None
    leaves_weights_alone: bool = False
    trainers_average: str | None = None
    in_trainers_wandb: Set[str] = frozenset()
    out_of_time: str | None = None
    any_rank_records: bool = False
