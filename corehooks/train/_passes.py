"""A forward pass, and a validation with its hooks. Neither needs an optimizer."""

from __future__ import annotations

import itertools
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from corehooks._torch import _modules, _random
from corehooks._torch._evaluation import evaluating
from corehooks._torch._optimizers import has_modes, leaf_optimizers
from corehooks.run._batches import to_device
from corehooks.run.group import CallbackGroup
from corehooks.train._workers import DEAD_WORKERS, forget_workers, iterate

Step = Callable[[Any, Any], Tensor | tuple[Any, Tensor]]


class Passes:
    """Runs a model as `Trainer` was given it.

    Args:
        signalled: The signals that have come, which may have killed a loader's workers.
    """

    optimizer: Any = None
    validated_at: int | None = None

    def __init__(
        self,
        group: CallbackGroup,
        wrapped: nn.Module,
        autocast: torch.dtype | None,
        signalled: list[str],
    ) -> None:
        self.group, self.wrapped, self.model = group, wrapped, _modules.unwrap(wrapped)
        self.device, self.autocast, self.signalled = _random.device_of(wrapped), autocast, signalled
        self.iteration = 0
        self._ddp = _modules.ddp_wrapper(wrapped)

    def set_mode(self, *, training: bool) -> None:
        for optimizer in filter(has_modes, leaf_optimizers(self.optimizer)):
            optimizer.train() if training else optimizer.eval()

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
        self.validated_at = iteration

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
            except DEAD_WORKERS:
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
