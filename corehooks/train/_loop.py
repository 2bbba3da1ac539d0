"""One optimizer step, with its hooks in the contract's order."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Literal

import torch
from torch import Tensor
from torch.amp.grad_scaler import GradScaler
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from corehooks._torch import _random
from corehooks._torch._running_statistics import RunningStatistics
from corehooks._torch._skipping import expect_requests
from corehooks.run._batches import to_device
from corehooks.run.step import StepCheck
from corehooks.train._accumulation import Accumulation
from corehooks.train._data import END, Stream
from corehooks.train._passes import Passes, Step
from corehooks.train._workers import DEAD_WORKERS

Phase = Literal["between steps", "before the optimizer", "in the optimizer", "after it"]


class Loop(Passes):
    owes_validation = False
    """Whether one was due at this step, and there was no time for it."""
    _phase: Phase = "between steps"
    _step_start: tuple[Any, dict[str, Any]]  # The position in the data, and the random state.

    def prepare(
        self, optimizer: Optimizer, scheduler: LRScheduler, scaler: GradScaler, stream: Stream
    ) -> None:
        self.optimizer, self.scheduler, self.scaler, self.stream = (
            optimizer,
            scheduler,
            scaler,
            stream,
        )
        expect_requests(optimizer)
        self._accumulation = Accumulation(self.wrapped, self.group.run.grad_accum_iter)

    def close(self) -> None:
        """After an error in the middle of a step, the gradients must get their dtype back."""
        self._accumulation.narrow()
        self.stream.close()

    def start_training(self) -> None:
        """After all that may load weights."""
        self._statistics = RunningStatistics(self.model)
        self.set_mode(training=True)
        self.start_epoch()

    def start_epoch(self) -> None:
        self.stream.announce_epoch()
        self.group.on_epoch_start(self.model, self.stream.epoch, self.iteration)

    def end_epoch(self) -> None:
        self.group.on_epoch_end(self.model, self.stream.epoch, self.iteration)

    def go_to_last_whole_step(self) -> bool:
        """Prepares for a save after an error. Returns False if the optimizer stopped halfway."""
        if self._phase == "in the optimizer":
            return False
        if self._phase == "after it":
            self.iteration += 1
        elif self._phase == "before the optimizer":
            self.stream.rewind(self._step_start[0])
            _random.set_state(self._step_start[1], self.device)
        self._phase = "between steps"
        self.set_mode(training=True)  # It may have been validating.
        return True

    def train_step(self, step: Step) -> None:
        group, model, iteration = self.group, self.model, self.iteration
        if group.run.saves:
            self._step_start = self.stream.mark(), _random.get_state(self.device)
        self._phase = "before the optimizer"
        window = group.run.grad_accum_iter
        is_checked, mean_loss = group.has_listeners("on_check_step"), None
        for remaining in reversed(range(window)):
            batch = self._next_batch()
            group.on_training_step_start(model, batch, iteration)
            group.on_training_step_batch_start(model, batch, iteration)
            with self._accumulation.micro_batch(is_last=not remaining):
                group.on_before_forward(iteration)
                output, loss = self._forward(step, batch)
                group.on_after_forward(iteration)
                group.on_before_backward(model, loss, iteration)
                self.scaler.scale(loss / window if window > 1 else loss).backward()  # type: ignore[no-untyped-call]
                self._accumulation.widen() if remaining else self._accumulation.narrow()
                group.on_after_backward(model, iteration)
            loss = loss.detach()
            if is_checked:
                share = loss.to(torch.promote_types(loss.dtype, torch.float32)) / window
                mean_loss = share if mean_loss is None else mean_loss + share
            if not remaining:
                self._optimizer_step(mean_loss)
            group.on_training_step_batch_end(model, batch, output, loss, iteration)
        self.iteration, self._phase = iteration + 1, "between steps"
        group.on_training_step_end(model, batch, output, loss, self.iteration)

    def _next_batch(self) -> Any:
        if self._surviving_signal(self.stream.has_run_out):
            self._next_epoch()
        self.group.on_before_dataloading(self.iteration)
        # A loader without a length shows the end of a pass only here.
        while (batch := self._surviving_signal(self.stream.next)) is END:
            self._next_epoch()
        batch = to_device(batch, self.device)
        self.group.on_after_dataloading(self.iteration)
        return batch

    def _surviving_signal(self, fetch: Callable[[], Any]) -> Any:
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
        self.start_epoch()

    def _optimizer_step(self, loss_to_check: Tensor | None) -> None:
        if loss_to_check is not None:
            step = StepCheck(self.optimizer, loss_to_check, self.scaler)
            self.group.on_check_step(self.model, step, self.iteration)
        arguments = self.model, self.optimizer, self.scheduler
        self.group.on_before_optimizer_step(*arguments, self.scaler, self.iteration)
        self._statistics.before_step(self.optimizer, self.scaler)
        self._phase = "in the optimizer"
        try:
            self.scaler.step(self.optimizer)
        except FloatingPointError:  # Ours raise that before they write anything.
            self._phase = "before the optimizer"
            raise
        self._phase = "after it"
        self.scaler.update()
        self._statistics.after_step()
        self.scheduler.step()
        self.group.on_before_zero_grad(*arguments, self.iteration)
        self.optimizer.zero_grad()
