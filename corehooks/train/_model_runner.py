"""A forward pass, and a validation with its hooks. Neither needs an optimizer."""

from __future__ import annotations

import itertools
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from corehooks._torch import module_utils, rng
from corehooks._torch.evaluation import evaluating
from corehooks._torch.optimizers import has_train_and_eval, leaf_optimizers
from corehooks.run._batches import to_device
from corehooks.run.group import CallbackGroup
from corehooks.train._data import as_loader
from corehooks.train._workers import DEAD_WORKERS, forget_workers, iterate

Step = Callable[[Any, Any], Tensor | tuple[Any, Tensor]]
NO_BATCH = object()


class ModelRunner:
    """Runs the forward passes and the validations of a model, with any wrappers around it.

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
        self.group, self.wrapped, self.model = group, wrapped, module_utils.unwrap(wrapped)
        self.device, self.autocast, self.signalled = rng.device_of(wrapped), autocast, signalled
        self.iteration = 0
        self._ddp = module_utils.ddp_wrapper(wrapped)
        self._open_autocast: torch.autocast | None = None
        self._is_validating = False
        self._unscored: Any = NO_BATCH  # The validation batch that waits for its loss.

    def set_optimizer_mode(self, *, training: bool) -> None:
        for optimizer in filter(has_train_and_eval, leaf_optimizers(self.optimizer)):
            optimizer.train() if training else optimizer.eval()

    def enter_autocast(self) -> None:
        if self.autocast is not None:
            self._open_autocast = torch.autocast(self.device.type, self.autocast)
            self._open_autocast.__enter__()  # type: ignore[no-untyped-call]

    def leave_autocast(self) -> None:
        if (block := self._open_autocast) is not None:
            self._open_autocast = None
            block.__exit__(None, None, None)

    @contextmanager
    def validating(self, loader: Any) -> Iterator[Iterator[Any]]:
        """Fires a validation's hooks around the block, and gives its batches."""
        self.refuse_in_a_validation("loop.validating")
        self._is_validating = True  # After an error it stays so: the model may have the average.
        with self._evaluating():
            self.group.on_validation_start(self.model, loader, self.iteration)
            torch.clear_autocast_cache()  # An outer autocast has casts of the raw weights.
            with closing(self._batches_to_score(as_loader(loader))) as batches:
                yield batches
            module_utils.reshard(self.model)
            self.group.on_validation_end(self.model, self.iteration)
        torch.clear_autocast_cache()
        self._is_validating, self.validated_at = False, self.iteration

    def score(self, loss: Tensor, output: Any) -> None:
        if (batch := self._unscored) is NO_BATCH:
            raise RuntimeError(
                "loop.score() has no batch to count. Call it once for each batch of "
                "`with loop.validating(loader) as batches`, and give other scores to run.record."
            )
        check_loss(loss, "loop.score takes the loss")
        self._unscored = NO_BATCH
        self.leave_autocast()
        self.group.on_validation_step_end(self.model, batch, output, loss, self.iteration)

    def refuse_in_a_validation(self, action: str) -> None:
        if self._is_validating:
            raise RuntimeError(
                f"{action} is refused inside a validation, as the model may have the average. "
                "Leave the block first. To go on after an error there, catch it inside the block."
            )

    def _batches_to_score(self, loader: Iterable[Any]) -> Generator[Any]:
        limit = self.group.run.max_val_iter
        for fetched in itertools.islice(self._validation_batches(loader), limit):
            batch = to_device(fetched, self.device)
            self.group.on_validation_step_start(self.model, batch, self.iteration)
            self._unscored = batch
            self.enter_autocast()
            try:
                yield batch
            finally:
                self._unscored = NO_BATCH
                self.leave_autocast()

    def _validation_batches(self, loader: Any) -> Iterator[Any]:
        """Yields the validation batches, and restarts the loader if a signal kills its workers.

        Half a validation would give a wrong score.
        """
        start, done, survived = rng.get_state(self.device), 0, 0
        batches: Iterable[Any] | None = loader
        while True:
            try:
                if batches is None:
                    batches = self._restart_validation_pass(loader, start, done)
                for batch in iterate(batches):
                    yield batch
                    done += 1
                return
            except DEAD_WORKERS:
                if len(self.signalled) == survived:
                    raise
                batches, survived = None, len(self.signalled)

    def _restart_validation_pass(
        self, loader: Any, start: dict[str, Any], done: int
    ) -> Iterator[Any]:
        """A new pass in the same order, without the batches that are done."""
        now = rng.get_state(self.device)
        rng.set_state(start, self.device)
        try:
            forget_workers(loader)
            deque(itertools.islice(batches := iterate(loader), done), maxlen=0)
        finally:
            rng.set_state(now, self.device)
        return batches

    @contextmanager
    def _evaluating(self) -> Iterator[None]:
        """A block in eval mode, after which the modes and the random state are as before."""
        # DDP would broadcast its buffers, and hang if a rank has no validation batch.
        syncs_buffers = self._ddp is not None and self._ddp.require_forward_param_sync
        if self._ddp is not None:
            self._ddp.require_forward_param_sync = False
        try:
            with evaluating(self.wrapped):
                self.set_optimizer_mode(training=False)  # Before any average is swapped in.
                yield
        finally:
            if self._ddp is not None:
                self._ddp.require_forward_param_sync = syncs_buffers
        # Not after an error, as an average may then still be in the model.
        self.set_optimizer_mode(training=True)


def call(step: Step, model: nn.Module, batch: Any) -> tuple[Tensor, Any]:
    """The loss and the output of a user's step function."""
    result = step(model, batch)
    output, loss = result if isinstance(result, tuple) and len(result) == 2 else ({}, result)
    return check_loss(loss, "step must return the loss, or (output_batch, loss)"), output


def check_loss(loss: object, rule: str) -> Tensor:
    if not isinstance(loss, Tensor) or loss.numel() != 1:
        got = f"shape {tuple(loss.shape)}" if isinstance(loss, Tensor) else type(loss).__name__
        raise TypeError(
            f"{rule}, and the loss must be a tensor of one element. In its place came {got}."
        )
    return loss
