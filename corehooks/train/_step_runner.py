"""One optimizer step, with its hooks in the contract's order."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, Literal

import torch
from torch import Tensor
from torch.amp.grad_scaler import GradScaler
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from corehooks._step.running_statistics import RunningStatistics
from corehooks._step.skipping import expect_requests
from corehooks._torch import rng
from corehooks.run._batches import to_device
from corehooks.run.step import StepCheck
from corehooks.train._accumulation import Accumulation
from corehooks.train._data import END, BatchStream
from corehooks.train._model_runner import NO_BATCH, ModelRunner, check_loss
from corehooks.train._workers import DEAD_WORKERS

Phase = Literal["between steps", "before the optimizer", "in the optimizer", "after it"]


class StepRunner(ModelRunner):
    """Runs the micro-batches and the optimizer of each step, and fires their hooks."""

    owes_validation = False
    """Whether a validation was due at this step, and there was no time for it."""
    _phase: Phase = "between steps"
    _step_start: tuple[Any, dict[str, Any]]  # The position in the data, and the random state.

    def prepare(
        self, optimizer: Optimizer, scheduler: LRScheduler, scaler: GradScaler, stream: BatchStream
    ) -> None:
        self.optimizer, self.scheduler = optimizer, scheduler
        self.scaler, self.stream = scaler, stream
        expect_requests(optimizer)
        self._accumulation = Accumulation(self.wrapped, self.group.run.grad_accum_iter)
        self._gradient_sync = ExitStack()  # From a forward pass to the end of its backward pass.
        self._micro_batches = 0  # Those of this step that have had their backward pass.
        self._mean_loss: Tensor | None = None
        self._was_autocasting: bool | None = None  # Before this micro-batch, under our autocast.
        self._batch: Any = NO_BATCH  # The one that waits for its loss.

    @property
    def is_in_a_step(self) -> bool:
        return self._phase != "between steps"

    def close(self) -> None:
        """Ends what a step has left open.

        After an error in the middle of a step, the gradients must get their dtype back.
        """
        self.close_forward_pass()
        self._accumulation.narrow()
        self.stream.close()

    def start_training(self) -> None:
        """Prepares for the first step, after all that may load weights."""
        self._statistics = RunningStatistics(self.model)
        self.set_optimizer_mode(training=True)
        self.start_epoch()

    def start_epoch(self) -> None:
        self.stream.announce_epoch()
        self.group.on_epoch_start(self.model, self.stream.epoch, self.iteration)

    def end_epoch(self) -> None:
        self.group.on_epoch_end(self.model, self.stream.epoch, self.iteration)

    def go_to_last_whole_step(self) -> bool:
        """Prepares for a save after an error. Returns False if the optimizer stopped halfway."""
        self.close_forward_pass()
        if self._phase == "in the optimizer":
            return False
        if self._phase == "after it":
            self.iteration += 1
        elif self._phase == "before the optimizer" and self.group.run.loop.saves:
            self._rewind()
        if self.is_in_a_step:
            self._statistics.restore()
        self._phase = "between steps"
        self.set_optimizer_mode(training=True)  # It may have been validating.
        return True

    def drop_unfinished_step(self) -> None:
        """Forgets the micro-batches since the last whole step. Only a save may follow."""
        if self._micro_batches:
            self._accumulation.narrow()
            self.optimizer.zero_grad()
        if not self.go_to_last_whole_step():
            raise RuntimeError("The optimizer stopped halfway through a step, so nothing is saved.")

    @contextmanager
    def back_at_the_steps_start(self) -> Iterator[None]:
        """A block in which a save gets the data position and random state of this step's start."""
        random_state = rng.get_state(self.device)
        if self.group.run.loop.saves:
            self._rewind()
        try:
            yield
        finally:
            self.stream.rewind(None)
            rng.set_state(random_state, self.device)

    @contextmanager
    def pausing_the_forward_pass(self) -> Iterator[None]:
        """A block without the forward pass's autocast.

        Autocast caches its casts of the weights, so it must end before those are swapped.
        """
        self.leave_autocast()
        yield
        if self._batch is not NO_BATCH:
            self.enter_autocast()

    def begin_micro_batch(self) -> Any:
        """Fetches a batch, and fires the hooks up to its forward pass."""
        group, model, iteration = self.group, self.model, self.iteration
        if self._phase == "between steps":
            self._mark_step_start()
            self._phase = "before the optimizer"
        batch = self._next_batch()
        group.on_training_step_start(model, batch, iteration)
        group.on_training_step_batch_start(model, batch, iteration)
        self._batch = batch
        is_last = self._micro_batches + 1 == group.run.grad_accum_iter
        if (block := self._accumulation.micro_batch(is_last=is_last)) is not None:
            self._gradient_sync.enter_context(block)
        group.on_before_forward(iteration)
        if self.autocast is not None:
            self._was_autocasting = torch.is_autocast_enabled(self.device.type)
            self.enter_autocast()
        return batch

    def backward_and_step(self, loss: Tensor, output: Any) -> bool:
        """Runs the backward pass, and the optimizer if it is its turn. Returns whether it was."""
        group, model, iteration, batch = self.group, self.model, self.iteration, self._batch
        if batch is NO_BATCH:
            raise RuntimeError(
                "loop.step() has no batch to train on. Call it once for each batch of "
                "`for batch in loop`, with the sum of its losses."
            )
        check_loss(loss, "loop.step takes the loss")
        window, self._batch = group.run.grad_accum_iter, NO_BATCH
        is_last = self._micro_batches + 1 == window
        self.leave_autocast()
        try:
            group.on_after_forward(iteration)
            group.on_before_backward(model, loss, iteration)
            self.scaler.scale(loss / window if window > 1 else loss).backward()  # type: ignore[no-untyped-call]
            self._accumulation.narrow() if is_last else self._accumulation.widen()
            group.on_after_backward(model, iteration)
        finally:
            if not is_last:
                self._gradient_sync.close()
        loss = loss.detach()
        if group.has_listeners("on_check_step"):
            share = loss.to(torch.promote_types(loss.dtype, torch.float32)) / window
            self._mean_loss = share if self._mean_loss is None else self._mean_loss + share
        if not is_last:
            self._micro_batches += 1
            group.on_training_step_batch_end(model, batch, output, loss, iteration)
            return False
        mean_loss, self._mean_loss, self._micro_batches = self._mean_loss, None, 0
        self._optimizer_step(mean_loss)
        group.on_training_step_batch_end(model, batch, output, loss, iteration)
        self.iteration, self._phase = iteration + 1, "between steps"
        group.on_training_step_end(model, batch, output, loss, self.iteration)
        return True

    def close_forward_pass(self) -> bool:
        """Ends the blocks of a forward pass, and returns whether its batch got no backward pass."""
        if self._was_autocasting is not None:
            self.leave_autocast()
            # A user's autocast around `loop.step` restores enabled=True as it ends, so reset that.
            torch.set_autocast_enabled(self.device.type, self._was_autocasting)
            self._was_autocasting = None
        if self._batch is NO_BATCH:
            return False
        self._batch = NO_BATCH
        self._gradient_sync.close()
        return True

    def _mark_step_start(self) -> None:
        if self.group.run.loop.saves:
            self._step_start = self.stream.mark(), rng.get_state(self.device)

    def _rewind(self) -> None:
        self.stream.rewind(self._step_start[0])
        rng.set_state(self._step_start[1], self.device)

    def _next_batch(self) -> Any:
        if self._fetch_despite_signal(self.stream.has_run_out):
            self._next_epoch()
        self.group.on_before_dataloading(self.iteration)
        # A loader without a length shows the end of a pass only here.
        while (batch := self._fetch_despite_signal(self.stream.next)) is END:
            self._next_epoch()
        batch = to_device(batch, self.device)
        self.group.on_after_dataloading(self.iteration)
        return batch

    def _fetch_despite_signal(self, fetch: Callable[[], Any]) -> Any:
        survived = 0
        while True:
            try:
                if survived:
                    self.stream.restart_workers()  # They got the signal too.
                return fetch()
            except DEAD_WORKERS:
                if len(self.signalled) == survived:
                    raise
                survived = len(self.signalled)

    def _next_epoch(self) -> None:
        self.end_epoch()
        self.stream.start_epoch(self.stream.epoch + 1)
        try:
            self.start_epoch()
        finally:
            # A resume must not fire on_epoch_end again, even if that costs this step's batches.
            if self.group.has_listeners("on_epoch_end"):
                self._mark_step_start()

    def _optimizer_step(self, loss_to_check: Tensor | None) -> None:
        if loss_to_check is not None:
            step = StepCheck(self.optimizer, loss_to_check, self.scaler)
            self.group.on_check_step(self.model, step, self.iteration)
        arguments = self.model, self.optimizer, self.scheduler
        self.group.on_before_optimizer_step(*arguments, self.scaler, self.iteration)
        self._phase = "in the optimizer"
        try:
            self.scaler.step(self.optimizer)
        except FloatingPointError:  # Ours raise that before they write anything.
            self._phase = "before the optimizer"
            raise
        self._phase = "after it"
        torch.clear_autocast_cache()  # An autocast around the whole loop would keep old casts.
        self.scaler.update()
        self._statistics.restore()  # A bad batch may have been skipped, or passed over.
        self.scheduler.step()
        self.group.on_before_zero_grad(*arguments, self.iteration)
        self.optimizer.zero_grad()
