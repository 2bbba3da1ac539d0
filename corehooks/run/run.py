"""All that a callback may know or ask of the loop."""

from __future__ import annotations

import functools
import warnings
import weakref
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from corehooks._torch import collectives
from corehooks.core import _checks
from corehooks.run import _media
from corehooks.run._batches import first_dimension
from corehooks.run._loop_info import LoopInfo
from corehooks.run._protocols import GroupOfRun, RanksCheckpoints
from corehooks.run._result import Result

T = TypeVar("T")
_PICKLE_VERSION = 1
NO_MEDIA_LISTENER = "Add a TensorBoardCallback, a WandBCallback, or a callback with on_log_media."
_KINDS_OF_REQUEST = ("stop", "checkpoint", "to resume", "pin", "callback's pin")
_NO_REASON = "a callback asked to stop"


@dataclass(frozen=True)
class Requests:
    """What the callbacks ask of the loop, as all ranks agree on it."""

    stop: bool = False
    checkpoint: bool = False
    ephemeral_blocked: bool = False
    only_pinned: bool = False
    """The checkpoint is wanted only for as long as it stays pinned."""
    stop_reason: str | None = field(default=None, compare=False)
    """With `stop`, the reason that was given for it."""
    only_to_resume: bool = field(default=False, compare=False)
    """The checkpoint is wanted only until there is a newer one."""

    def __bool__(self) -> bool:
        return self.stop or self.checkpoint

    def __or__(self, later: Requests) -> Requests:
        """Joins the requests of two polls in one step."""
        saves = [each for each in (self, later) if each.checkpoint]
        return Requests(
            self.stop or later.stop,
            bool(saves),
            later.ephemeral_blocked,
            bool(saves) and all(each.only_pinned for each in saves),
            self.stop_reason or later.stop_reason,
            bool(saves) and all(each.only_to_resume for each in saves),
        )


_NO_REQUESTS = Requests()


@dataclass
class _Score:
    """A metric by which checkpoints are chosen."""

    is_new: bool = False
    recorded_at: int | None = None

    def take(self, iteration: int) -> bool:
        """Whether the metric was recorded in this step, and not also in the step before.

        A metric that comes in every step waits for its mean.
        """
        if not self.is_new:
            return False
        before, self.recorded_at, self.is_new = self.recorded_at, iteration, False
        return before != iteration - 1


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

    pinned: set[int]
    """The iterations whose checkpoints you keep. Discard one to let it go."""

    _has_recorded = _is_polled = False
    _first_request_at: int | None = None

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
        self.batch_size: Callable[[Any], Any] = batch_size
        self.iteration: int = 0
        self.last_checkpoint: str | None = None
        self.pinned = set()
        self._requested: set[str] = set()
        self._stops: list[tuple[str, bool]] = []  # Each reason, and whether time is running out.
        self._blockers: list[object] = []

    @property
    def kept(self) -> set[int]:
        """The iterations whose checkpoints must not be deleted: `pinned`, and the best ones."""
        ranking = (each for each in self.callbacks if issubclass(type(each), RanksCheckpoints))
        return self.pinned.union(*(each.ranked_iterations() for each in ranking))

    @property
    def callbacks(self) -> list[Any]:
        """The callbacks of all groups that share this Run, each once."""
        return list({id(each): each for group in self.groups() for each in group}.values())

    @property
    def rank(self) -> int:
        """This process's rank in `process_group`, or 0."""
        return dist.get_rank(self.process_group) if collectives.initialized() else 0

    @property
    def world_size(self) -> int:
        """The number of ranks in `process_group`, or 1."""
        return dist.get_world_size(self.process_group) if collectives.initialized() else 1

    def record(
        self,
        name: str,
        value: float | Tensor,
        weight: float | Tensor = 1,
        reduce: Literal["mean", "sum", "max", "last"] = "mean",
    ) -> None:
        """Adds to a metric, without waiting for its device. `weight` counts in a mean or a sum."""
        for reference in self._group_references:
            # Each group has its own store, so none takes away what another has yet to log.
            if (group := reference()) is not None and (
                group.trainers_loggers or group.logs_metrics
            ):
                group.metrics.store.record(name, value, weight, reduce)
                self._has_recorded = True
                if name in self._scores:
                    self._scores[name].is_new = True

    def record_media(self, name: str, value: Tensor | str | Mapping[str, Any]) -> None:
        """Hands images or text to this rank's `on_log_media`, at once. The loggers take rank 0's.

        Images are a float tensor of N x C x H x W, from 0 to 1, with 1 or 3 channels. The entries
        of a mapping are logged as `name/key`.
        """
        media = _media.flatten(name, value)
        if not self.logs_media() and self.rank == 0:
            warnings.warn(f"{name!r} is not logged. {NO_MEDIA_LISTENER}", stacklevel=2)
        for group in self.groups() if media else ():
            if group.trainers_loggers is not None:
                group.trainers_loggers.send_media(media, self.iteration)
            group.on_log_media(dict(media), self.iteration)

    def find(self, kind: type[T]) -> T:
        """The one callback of this class in the run. One of exactly that class wins over others."""
        found = [each for each in self.callbacks if isinstance(each, kind)]
        found = [each for each in found if type(each) is kind] or found
        if len(found) != 1:
            fix = "Take one by its name, as group[name]." if found else "Add one to the callbacks."
            raise LookupError(f"This run has {len(found) or 'no'} {kind.__name__}. {fix}")
        return found[0]

    def request_stop(self, reason: str | None = None, *, out_of_time: bool = False) -> None:
        """Asks the loop to end after this step, on every rank. See `Trainer.stop_reason`.

        With `out_of_time`, the job is about to be killed, and should only save.
        """
        if not isinstance(reason, str | None):
            raise TypeError(f"reason must be text, not {reason!r}.")
        # Callbacks may ask at every step of a loop that never polls.
        if not self._stops or (out_of_time and not self._stops[-1][1]):
            self._stops.append((reason or _NO_REASON, out_of_time))
        self._request("stop")

    def request_checkpoint(
        self, *, only_while_kept: bool = False, only_to_resume: bool = False
    ) -> None:
        """Asks the loop to save after this step, on every rank.

        With `only_while_kept`, the checkpoint goes once its iteration has left `kept`. With
        `only_to_resume`, a trainer that has no rule for that deletes it once there is a newer one.
        """
        kind = "to resume" if only_to_resume else "checkpoint"
        self._request("callback's pin" if only_while_kept else kind)

    def pin_checkpoint(self) -> None:
        """Asks the loop to save after this step, and to keep that while it is in `pinned`."""
        self.pinned.add(self.iteration)
        self._request("pin")

    def block_ephemeral_checkpoints(self, callback: object) -> None:
        """Holds back ephemeral checkpoints until this callback, and any other, has unblocked."""
        self.unblock_ephemeral_checkpoints(callback)
        self._blockers.append(callback)

    def unblock_ephemeral_checkpoints(self, callback: object) -> None:
        """Lifts this callback's block, if it has one."""
        self._blockers = [blocker for blocker in self._blockers if blocker is not callback]

    def poll(self) -> Requests:
        """Returns what was requested since the last poll. Call it after each step, on all ranks."""
        seen, self._is_polled = set(self._requested), True
        self._requested -= seen  # Only those, as a signal handler may add one at any moment.
        flags = [name in seen for name in _KINDS_OF_REQUEST]
        new_scores = [score.take(self.iteration) for score in self._scores.values()]
        flags += [bool(self._blockers), self._has_recorded, any(new_scores)]
        if self.world_size > 1:
            agreed = torch.tensor(flags, dtype=torch.int32, device="cpu")
            with collectives.explaining_failure():
                side_group = collectives.side_group(self.process_group)
                dist.all_reduce(agreed, dist.ReduceOp.MAX, group=side_group)
            flags = agreed.bool().tolist()
        has_a_score, self.loop.any_rank_records = flags.pop(), flags.pop()
        requests = self._as_requests(flags)
        if not has_a_score:
            return requests
        for group in self.groups():  # Now, while the model has the weights that earned it.
            if group.logs_metrics:
                group.metrics.log(self.iteration, only=self._scores)
        return requests | self.poll()

    def _request(self, kind: str) -> None:
        if self._first_request_at is None:
            self._first_request_at = self.iteration
        elif self.iteration > self._first_request_at + 1:  # A whole step has passed without a poll.
            self.warn_if_never_polled()
        self._requested.add(kind)

    def _as_requests(self, flags: list[bool]) -> Requests:
        if not any(flags):
            return _NO_REQUESTS
        stop, lasting, to_resume, users_pin, callbacks_pin, blocked = flags
        if users_pin or (callbacks_pin and self.iteration not in self.kept):
            self.pinned.add(self.iteration)
        pin, checkpoint = users_pin or callbacks_pin, lasting or to_resume
        reason = self._agree_on_stop() if stop else None
        only_pinned, only_to_resume = pin and not checkpoint, to_resume and not lasting
        return Requests(stop, checkpoint or pin, blocked, only_pinned, reason, only_to_resume)

    def __repr__(self) -> str:
        return f"Run(iteration={self.iteration}, max_iter={self.max_iter}, rank={self.rank})"

    def __getstate__(self) -> dict[str, Any]:
        own = {"pinned", "_requested", "_stops", "_blockers", "_group_references"}
        own |= {"loop", "result", "_scores", "_is_polled", "_first_request_at"}
        attributes = {name: value for name, value in vars(self).items() if name not in own}
        if self.batch_size is first_dimension:
            del attributes["batch_size"]
        return {
            "version": _PICKLE_VERSION,
            "attributes": attributes,
            "loop": {**vars(self.loop), "in_trainers_wandb": frozenset()},
            "requested": sorted(self._requested),
            "stops": list(self._stops),
            "blockers": list(self._blockers),
            "pinned": sorted(self.pinned),
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "attributes" not in state:
            from corehooks._compat.upgrades import upgrade_run

            state = upgrade_run(state)
        _checks.state_version("a pickled Run", state, _PICKLE_VERSION)
        vars(self).update({"batch_size": first_dimension, **state["attributes"]})
        # 0.1.0 kept these among the attributes.
        older = {name: vars(self).pop(name) for name in vars(LoopInfo()) if name in vars(self)}
        vars(self.loop).update(state.get("loop", older))
        self._requested, self._stops = set(state["requested"]), state["stops"]
        self._blockers = state["blockers"]
        # Until a76e565, the set also had the callbacks' pins.
        theirs = state.get("pin_owners", {}).keys() - state.get("shared_pins", ())
        self.pinned = set(state["pinned"]) - theirs

    # Made on first use, because an unpickled group may register before its Run is whole.
    @functools.cached_property
    def _group_references(self) -> list[weakref.ref[GroupOfRun]]:
        return []

    @functools.cached_property
    def _scores(self) -> dict[str, _Score]:
        return {}

    # For groups and loops.

    @functools.cached_property
    def loop(self) -> LoopInfo:
        """What the loop can do."""
        return LoopInfo()

    @functools.cached_property
    def result(self) -> Result:
        """Says which weights are the result of this run."""
        return Result(self)

    def warn_if_never_polled(self) -> None:
        """Warns once if there are requests, and the loop has never asked for any."""
        if self._requested and not self._is_polled:
            self._is_polled = True
            warnings.warn(
                "A callback has asked to save or to stop, and nothing was done, as the loop never "
                "calls run.poll(). Call it after each step and act on it, or use Trainer.loop.",
                stacklevel=3,
            )

    def log_in_its_step(self, name: str) -> None:
        """Has a metric logged in the step that records it, as checkpoints are chosen by it."""
        self._scores[name] = _Score()

    def register(self, group: GroupOfRun) -> None:
        """Adds a CallbackGroup to the groups that share this Run, without keeping it alive."""
        self._group_references = [*map(weakref.ref, self.groups()), weakref.ref(group)]

    def groups(self) -> list[GroupOfRun]:
        """The groups that share this Run, and are still alive."""
        groups = (reference() for reference in self._group_references)
        return [group for group in groups if group is not None]

    def logs_media(self) -> bool:
        """Whether a callback or a trainer's logger takes images and text."""
        theirs = filter(None, (group.trainers_loggers for group in self.groups()))
        has_listener = any(group.has_listeners("on_log_media") for group in self.groups())
        return has_listener or any(loggers.takes_media() for loggers in theirs)

    def _agree_on_stop(self) -> str:
        """Of all ranks' reasons, picks the first that is a lack of time, or else the first."""
        own, self._stops = self._stops, []
        stops = [stop for of_rank in collectives.gather(self, own) for stop in of_rank]
        reason, out_of_time = max(stops, key=lambda stop: stop[1], default=(_NO_REASON, False))
        self.loop.out_of_time = self.loop.out_of_time or (reason if out_of_time else None)
        return self.loop.out_of_time or reason

    def drop_requests(self) -> None:
        """Forgets requests that came after a loop's last poll, so the next loop sees none."""
        self._requested.clear()
        self._stops.clear()
        self.loop.out_of_time, self.loop.in_trainers_wandb = None, frozenset()
