"""What `Trainer.loop` hands to a training loop that the user writes."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from torch import Tensor
from torch.optim import Optimizer

from corehooks.run.run import Requests
from corehooks.train import _setup
from corehooks.train._checkpointer import Checkpointer
from corehooks.train._step_runner import StepRunner

Batch_co = TypeVar("Batch_co", covariant=True)
V = TypeVar("V")

_NO_REQUESTS = Requests()
_BATCHES_WITHOUT_A_STEP = 1000  # After so many in a row, the body has probably forgotten `step`.


@dataclass(frozen=True)
class ValidationSchedule:
    """The steps after which a run validates."""

    interval: int | None  # None for a run that never validates.
    includes_last: bool
    is_set: bool  # Whether the user has asked for it, and it is not only the default.

    def is_due(self, iteration: int, *, is_last: bool) -> bool:
        if self.interval is None:
            return False
        return iteration % self.interval == 0 or (self.includes_last and is_last)


class TrainingLoop(Generic[Batch_co]):
    """Hands out the batches, fires the hooks around your code, and saves between two steps.

    `Trainer.loop` makes it. A `continue` before `step` passes over a batch. A `break`, on all
    ranks, leaves the loop, and the end of the block then saves the last whole step.
    """

    def __init__(
        self,
        runner: StepRunner,
        checkpointer: Checkpointer,
        schedule: ValidationSchedule,
        *,
        is_fit: bool,
    ) -> None:
        self._runner, self._checkpointer, self._schedule = runner, checkpointer, schedule
        self._run, self._is_fit = runner.group.run, is_fit
        self._max_iter = self._run.max_iter or 0
        self._has_begun = self._is_done = self._has_new_step = False
        self._requests, self._needs_poll = self._run.poll(), not is_fit
        is_owed = runner.owes_validation or not self._max_iter
        self._is_due = is_owed and schedule.interval is not None and not self._run.loop.out_of_time
        self._is_overdue = self._is_due  # By an earlier job, which had no time for it.
        self._expects_a_validation = self._is_due

    @property
    def iteration(self) -> int:
        """The optimizer steps that are done."""
        return self._runner.iteration

    @property
    def optimizer(self) -> Optimizer:
        """The optimizer, which the trainer may have built."""
        optimizer: Optimizer = self._runner.optimizer
        return optimizer

    @property
    def validation_is_due(self) -> bool:
        """Whether `fit` would validate now: after `step`, or on resuming a run that owes it."""
        return self._is_due

    def __iter__(self) -> Iterator[Batch_co]:
        """Gives micro-batches on the model's device, until `max_iter` or a stop."""
        runner, passed_over = self._runner, 0
        runner.close_forward_pass()  # An earlier iterator may still be open.
        while self._advance():
            try:
                yield runner.begin_micro_batch()
            finally:  # Also on a `break`, so that no later code runs under autocast.
                was_passed_over = runner.close_forward_pass()
            if not was_passed_over:
                passed_over = 0
                continue
            runner.group.on_after_forward(runner.iteration)
            if (passed_over := passed_over + 1) == _BATCHES_WITHOUT_A_STEP:
                message = f"{passed_over} batches in a row got no loop.step(loss), so none trained."
                warnings.warn(message, stacklevel=2)
            if runner.signalled and self._run.world_size == 1:  # Ranks can agree only after a step.
                return

    def step(self, loss: Tensor, output: Any = None) -> None:
        """Runs the backward pass, and after every `grad_accum_iter` of them the optimizer.

        Args:
            loss: The mean loss of this micro-batch. It is divided by `grad_accum_iter` for you.
            output: What hooks get as `output_batch`.
        """
        self._runner.refuse_in_a_validation("loop.step")
        if not self._runner.backward_and_step(loss, {} if output is None else output):
            return
        self._has_new_step = self._needs_poll = True
        self._requests = _NO_REQUESTS
        self._is_due, self._is_overdue = self._is_overdue, False
        # Poll only if a request could change whether to validate: a poll is a collective.
        if self._is_due or self._schedule.is_due(self.iteration, is_last=True):
            self._poll()
            self._needs_poll = not self._is_fit  # The user's own code may still ask for more.
            is_due = self._is_due or self._is_due_by_schedule()
            self._runner.owes_validation = is_due and bool(
                self._run.loop.out_of_time and self._run.loop.saves
            )
            self._is_due = is_due and not self._runner.owes_validation
            self._expects_a_validation |= self._is_due

    @contextmanager
    def validating(self, loader: Iterable[V] | Callable[[], V] = ()) -> Iterator[Iterator[V]]:
        """A block in eval mode, without gradients, in which the model has the average.

        It gives at most `max_val_iter` batches of `loader`, which a function needs in order to end.
        All ranks must enter it. Without a loader it serves for samples, or for a score of your own
        that you give to `run.record`.
        """
        _setup.check_validation_loader(loader)
        self._run.loop.validates = True
        with self._runner.pausing_the_forward_pass():
            with self._runner.validating(loader) as batches:
                yield batches
            # `validation_is_due` stays, as this block may only have drawn samples.
            if self._is_due:
                self._is_overdue = self._runner.owes_validation = False
            self._needs_poll = True
            if self._runner.is_in_a_step:  # The weights that were scored are gone after it.
                self._save_in_a_step()
            elif self._is_done and self._has_begun and self._run.poll().checkpoint:
                self._checkpointer.save_again()  # Or a resume would not know of that score.

    def score(self, loss: Tensor, output: Any = None) -> None:
        """Counts the loss of the validation batch that was handed out last."""
        self._runner.score(loss, {} if output is None else output)

    def _advance(self) -> bool:
        if self._has_new_step and self.iteration < self._max_iter:
            self._checkpointer.note_changes()
        self._poll_and_save()
        if not (self._has_begun or self._is_done):
            self._has_begun = True
            self._runner.start_training()
            self._checkpointer.finish_resuming()
        self._is_due = False
        return not self._is_done

    def _poll_and_save(self) -> None:
        """Runs before the first batch, and after each body that has finished an optimizer step."""
        self._runner.refuse_in_a_validation("Going on with the loop")
        if self._is_done or (self._has_begun and not self._has_new_step):
            return
        if self._needs_poll:
            self._poll()
        self._has_new_step = False
        self._is_done = self._requests.stop or self.iteration >= self._max_iter
        if not self._has_begun:
            if self._requests.stop and not self._run.loop.out_of_time:  # As after an early stop.
                self._checkpointer.refuse_other_settings()
            self._runner.owes_validation = False
            self._checkpointer.save_if_asked(self._requests)
            return
        self._checkpointer.after_step(self._requests, last=self._is_done)
        if self._is_done:
            self._runner.end_epoch()

    def _poll(self) -> None:
        requests = self._run.poll()
        self._requests = self._requests | requests if self._requests else requests
        self._needs_poll = False

    def _is_due_by_schedule(self) -> bool:
        # A run that is out of time and will be resumed is not at its last step.
        stops = self._requests.stop and not self._run.loop.out_of_time
        is_last = stops or self.iteration >= self._max_iter
        return self._schedule.is_due(self.iteration, is_last=is_last)

    def _save_in_a_step(self) -> None:
        requests = self._run.poll()
        if requests.checkpoint:
            with self._runner.back_at_the_steps_start():
                self._checkpointer.save_if_asked(requests)
        if requests.stop:  # The step is finished first, as for any request during it.
            self._run.request_stop(
                requests.stop_reason, out_of_time=bool(self._run.loop.out_of_time)
            )


class OpenLoop(TrainingLoop[Batch_co]):
    """The loop as `Trainer` holds it, which also has to end the loop."""

    def finish(self) -> str | None:
        """Ends a loop that was left early, and returns why the run is short of `max_iter`."""
        runner = self._runner
        runner.close_forward_pass()
        self._poll_and_save()
        if not self._is_done:
            self._is_done = True
            self._poll()
            if self._has_begun:
                runner.drop_unfinished_step()
                if runner.iteration:
                    self._checkpointer.after_step(self._requests, last=True)
                runner.end_epoch()
        if self._expects_a_validation and runner.validated_at is None and self._schedule.is_set:
            warnings.warn(
                "A validation was due, and the loop made none. Test loop.validation_is_due after "
                "loop.step, and once before the `for`, where a resumed run may owe one.",
                stacklevel=4,
            )
        reason = self._requests.stop_reason or "the loop was left"
        return reason if runner.iteration < self._max_iter else None

    def validation_is_missing(self) -> bool:
        """Whether a validation was due at the last whole step, and has not been made."""
        is_last = self.iteration >= self._max_iter
        is_due = self._schedule.is_due(self.iteration, is_last=is_last)
        return is_due and self._runner.validated_at != self.iteration
