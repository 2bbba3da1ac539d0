"""One optimizer step and one validation pass, with their hooks in the contract's order."""

from __future__ import annotations

import itertools
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.amp.grad_scaler import GradScaler
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from corehooks._torch import _modules, _random
from corehooks._torch._evaluation import evaluating
from corehooks._torch._optimizers import has_modes, leaf_optimizers
from corehooks._torch._skipping import expect_requests
from corehooks.run._batches import to_device
from corehooks.run.group import CallbackGroup
from corehooks.run.step import StepCheck
from corehooks.train._accumulation import Accumulation
from corehooks.train._data import END, Stream
from corehooks.train._workers import forget_workers, iterate

_DEAD_WORKERS = (RuntimeError, OSError, EOFError)
Step = Callable[[Any, Any], Tensor | tuple[Any, Tensor]]


@dataclass
class Loop:
    group: CallbackGroup
    wrapped: nn.Module
    optimizer: Optimizer
    scheduler: LRScheduler
    scaler: GradScaler
    stream: Stream
    device: torch.device
    autocast: torch.dtype | None
    signalled: list[str]
    iteration: int = 0

    def __post_init__(self) -> None:
        self.model = _modules.unwrap(self.wrapped)
        expect_requests(self.optimizer)
        self._ddp = _modules.ddp_wrapper(self.wrapped)
        self._accumulation = Accumulation(self.wrapped, self.group.run.grad_accum_iter)

    def close(self) -> None:
        """After an error in the middle of a step, the gradients must get their dtype back."""
        self._accumulation.narrow()
        self.stream.close()

    def start_epoch(self) -> None:
        self.stream.announce_epoch()
        self.group.on_epoch_start(self.model, self.stream.epoch, self.iteration)

    def end_epoch(self) -> None:
        self.group.on_epoch_end(self.model, self.stream.epoch, self.iteration)

    def set_mode(self, *, training: bool) -> None:
        for optimizer in filter(has_modes, leaf_optimizers(self.optimizer)):
            optimizer.train() if training else optimizer.eval()

    def train_step(self, step: Step) -> None:
        group, model, iteration = self.group, self.model, self.iteration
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
        self.iteration += 1
        group.on_training_step_end(model, batch, output, loss, self.iteration)

    def validate(self, step: Step, loader: Iterable[Any]) -> None:
        group, model, iteration = self.group, self.model, self.iteration
        with self._evaluating():
            group.on_validation_start(model, loader, iteration)
            for fetched in itertools.islice(
                self._validation_batches(loader), group.run.max_val_iter
            ):
                batch = to_device(fetched, self.device)
                group.on_validation_step_start(model, batch, iteration)
                output, loss = self._forward(step, batch)
                group.on_validation_step_end(model, batch, output, loss, iteration)
            _modules.reshard(model)
            group.on_validation_end(model, iteration)

    def _validation_batches(self, loader: Any) -> Iterator[Any]:
        """Half a validation gives a wrong score, so it goes on if a signal kills the workers."""
        start, done, survived = _random.get_state(self.device), 0, 0
        batches: Iterable[Any] | None = loader
        while True:
            try:
                if batches is None:
                    batches = self._again(loader, start, done)
                for batch in iterate(batches):
                    yield batch
                    done += 1
                return
            except _DEAD_WORKERS:
                if len(self.signalled) == survived:
                    raise
                batches, survived = None, len(self.signalled)

    def _again(self, loader: Any, start: dict[str, Any], done: int) -> Iterator[Any]:
        """A new pass in the same order, without the batches that are done."""
        now = _random.get_state(self.device)
        _random.set_state(start, self.device)
        try:
            forget_workers(loader)
            deque(itertools.islice(batches := iterate(loader), done), maxlen=0)
        finally:
            _random.set_state(now, self.device)
        return batches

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
            except _DEAD_WORKERS:
                if len(self.signalled) == survived:
                    raise
                survived = len(self.signalled)

    def _next_epoch(self) -> None:
        self.end_epoch()
        self.stream.start_epoch(self.stream.epoch + 1)
        self.start_epoch()

    def _forward(self, step: Step, batch: Any) -> tuple[Any, Tensor]:
        with torch.autocast(self.device.type, self.autocast) if self.autocast else nullcontext():
            result = step(self.wrapped, batch)
        output, loss = result if isinstance(result, tuple) and len(result) == 2 else ({}, result)
        if not isinstance(loss, Tensor) or loss.numel() != 1:
            got = f"shape {tuple(loss.shape)}" if isinstance(loss, Tensor) else type(loss).__name__
            raise TypeError(
                "step must return the loss, or (output_batch, loss), and the loss must be a tensor "
                f"of one element. In its place came {got}."
            )
        return output, loss

    def _optimizer_step(self, loss_to_check: Tensor | None) -> None:
        if loss_to_check is not None:
            step = StepCheck(self.optimizer, loss_to_check, self.scaler)
            self.group.on_check_step(self.model, step, self.iteration)
        arguments = self.model, self.optimizer, self.scheduler
        self.group.on_before_optimizer_step(*arguments, self.scaler, self.iteration)
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.scheduler.step()
        self.group.on_before_zero_grad(*arguments, self.iteration)
        self.optimizer.zero_grad()

    @contextmanager
    def _evaluating(self) -> Iterator[None]:
        """Leaves no trace on training: modes and random state come back as they were."""
        # DDP would broadcast its buffers, and hang if a rank has no validation batch.
        syncs_buffers = self._ddp is not None and self._ddp.require_forward_param_sync
        if self._ddp is not None:
            self._ddp.require_forward_param_sync = False
        try:
            with evaluating(self.wrapped):
                self.set_mode(training=False)  # Before any average is swapped in.
                yield
        finally:
            if self._ddp is not None:
                self._ddp.require_forward_param_sync = syncs_buffers
        self.set_mode(training=True)  # After an error, an average may still be in the model.
