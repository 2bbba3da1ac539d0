"""The reference training loop."""

from __future__ import annotations

import dataclasses
import os
import signal
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager
from functools import partial
from typing import Any, Generic, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor
from torch.amp.grad_scaler import GradScaler
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from corehooks._checkpoint.lock import claimed
from corehooks._storage.files import Location, location
from corehooks._torch import collectives, module_utils, rng
from corehooks.core import _checks
from corehooks.core.protocols import B, M, Opt
from corehooks.run._batches import first_dimension
from corehooks.run._protocols import RanksCheckpoints
from corehooks.run.group import CallbackGroup, Callbacks
from corehooks.run.run import Run
from corehooks.train import _scoring, _setup
from corehooks.train._checkpointer import Checkpointer, SavePolicy
from corehooks.train._data import BatchStream
from corehooks.train._model_runner import ModelRunner, Step, call
from corehooks.train._signals import as_signals, on_signals
from corehooks.train._step_runner import StepRunner
from corehooks.train.loop import OpenLoop, TrainingLoop, ValidationSchedule

T = TypeVar("T")
Source = Iterable[T] | Callable[[], T]
_PICKLE_VERSION = 1


class Trainer(Generic[M, B, Opt]):
    """A thin loop that fires every hook. It resumes by itself from `checkpoint_dir`.

    Args:
        callbacks: What `CallbackGroup` takes. The group is `trainer.callbacks`.
        max_iter: The optimizer steps of the whole run.
        validation_iter: Validate every so many steps. By default, after the last one.
        validate_last: Also validate the last step if it is off that interval. A run that a signal
            or `ClockCallback` ends has no time for that.
        autocast: The dtype to autocast forward passes to. float16 brings a GradScaler with it.
        checkpoint_dir: Where checkpoints go: a folder, or an fsspec URL such as s3://bucket/run.
            The last step is always saved.
        save_iter: Save every so many steps.
        keep_last: Delete all but so many of those checkpoints.
        ephemeral_save_iter: Also save every so many steps, keeping only the newest of these.
        async_save: Write in the background, from a copy in CPU memory.
        save_frozen: With False, a checkpoint has only a checksum of each frozen parameter.
        restart_epoch: If a resume cannot go on in the data where it was, start that epoch again.
            By default that is an error.
        signals: With a `checkpoint_dir`, these finish the step, save and end the run. After SIGTERM
            it raises `SystemExit(143)`.
        hooks: A Protocol with hooks of your own. The remaining arguments are those of `Run`.

    Attributes:
        stop_reason: Why the last `fit` ended before `max_iter`, or None if it got there.
        interrupted: Whether that was a signal.
    """

    _restart_epoch = False  # Older pickles lack it.

    def __init__(
        self,
        callbacks: Callbacks[M, B, Opt] = (),
        *,
        max_iter: int,
        grad_accum_iter: int = 1,
        logging_iter: int = 10,
        validation_iter: int | None = None,
        max_val_iter: int | None = None,
        autocast: torch.dtype | None = None,
        checkpoint_dir: str | os.PathLike[str] | None = None,
        save_iter: int | None = None,
        keep_last: int | None = None,
        ephemeral_save_iter: int | None = None,
        async_save: bool = False,
        config: Any = None,
        process_group: dist.ProcessGroup | None = None,
        batch_size: Callable[[Any], float | Tensor] = first_dimension,
        hooks: type | None = None,
        signals: int | str | Iterable[int | str] = ("SIGTERM",),
        validate_last: bool = False,
        restart_epoch: bool = False,
        save_frozen: bool = True,
    ) -> None:
        if autocast not in (None, torch.bfloat16, torch.float16):
            raise ValueError(
                f"autocast must be torch.bfloat16, torch.float16 or None, not {autocast!r}."
            )
        self._max_iter = _checks.count("max_iter", max_iter, 0)
        self._validation_iter = _checks.optional_count("validation_iter", validation_iter)
        self._validate_last = _checks.flag("validate_last", validate_last)
        self._restart_epoch = _checks.flag("restart_epoch", restart_epoch)
        self._autocast, self._signals = autocast, as_signals(signals)
        self._policy = SavePolicy(
            checkpoint_dir, save_iter, keep_last, ephemeral_save_iter, async_save, save_frozen
        )
        self.run: Run = Run(
            max_iter=max_iter,
            max_val_iter=max_val_iter,
            logging_iter=logging_iter,
            grad_accum_iter=grad_accum_iter,
            config=config,
            process_group=process_group,
            batch_size=batch_size,
        )
        self.callbacks: CallbackGroup[M, B, Opt] = CallbackGroup(callbacks, self.run, hooks=hooks)
        self.interrupted: bool = False
        """Whether a signal, on any rank, ended the last `fit` early."""
        self.stop_reason: str | None = None
        """Why the last `fit` ended before `max_iter`, or None if it got there."""

    def fit(
        self,
        model: module_utils.Model,
        optimizer: Optimizer | Callable[..., Optimizer],
        train_loader: Source[Any],
        *,
        step: Step,
        val_loader: Source[Any] | None = None,
        val_step: Step | None = None,
        scheduler: LRScheduler | Callable[[Optimizer], LRScheduler] | None = None,
        grad_scaler: GradScaler | None = None,
    ) -> None:
        """Trains on the device that the model is on, and moves each batch there.

        Args:
            optimizer: Built, or a function of the model. One whose first parameter is called
                `params`, as in `partial(AdamW, lr=1e-3)`, gets the parameters.
            train_loader: An iterable, or a function that draws a batch with the global generators.
            step: Gets the model as it is given here and a batch. Returns the loss, or
                `(output_batch, loss)`. Validation uses it too, unless `val_step` is given.
            scheduler: Built, or a function of the optimizer. It steps with the optimizer.
        """
        model = module_utils.check_model(model)
        _setup.check(step, val_loader, self.run.max_val_iter)
        validates = self._check_validation(val_loader)

        def validate_if_due() -> None:
            if val_loader is not None and loop.validation_is_due:
                with loop.validating(val_loader) as batches:
                    for batch in batches:
                        loop.score(*call(val_step or step, model, batch))

        with self._loop(model, optimizer, train_loader, scheduler, grad_scaler, validates) as loop:
            validate_if_due()
            for batch in loop:
                loop.step(*call(step, model, batch))
                validate_if_due()

    def loop(
        self,
        model: module_utils.Model,
        optimizer: Optimizer | Callable[..., Optimizer],
        train_loader: Source[T],
        *,
        scheduler: LRScheduler | Callable[[Optimizer], LRScheduler] | None = None,
        grad_scaler: GradScaler | None = None,
    ) -> AbstractContextManager[TrainingLoop[T]]:
        """All that `fit` does, around a loop that you write. Entering the block resumes.

        The arguments are those of `fit`.
        """
        model = module_utils.check_model(model)
        return self._loop(model, optimizer, train_loader, scheduler, grad_scaler, None)

    @contextmanager
    def _loop(
        self,
        model: torch.nn.Module,
        optimizer: Optimizer | Callable[..., Optimizer],
        train_loader: Source[T],
        scheduler: LRScheduler | Callable[[Optimizer], LRScheduler] | None,
        grad_scaler: GradScaler | None,
        validates: bool | None,
    ) -> Iterator[TrainingLoop[T]]:
        """Sets a run up, resumes it, yields its loop, and ends it.

        `validates` is None for a loop of the user's own, where only its code can tell.
        """
        self.run.loop.validates = validates
        self.run.loop.saves = self._policy.directory is not None
        device = rng.device_of(model)
        stream = BatchStream(train_loader, device)
        scaler = grad_scaler or GradScaler(device.type, enabled=self._autocast == torch.float16)
        self.interrupted, self.stop_reason, self.run.iteration = False, None, 0
        self.run.pinned.clear()
        signalled: list[str] = []
        with ExitStack() as cleanup:
            cleanup.push(self._note_error)
            cleanup.callback(self.run.drop_requests)
            self.run.loop.leaves_weights_alone = True
            cleanup.callback(setattr, self.run.loop, "leaves_weights_alone", False)
            claim = None
            if (directory := self._policy.folder()) is not None:
                cleanup.enter_context(
                    on_signals(self._signals, partial(self._terminate, signalled))
                )
                claim = cleanup.enter_context(claimed(directory, self.run))
            group = cleanup.enter_context(self.callbacks)
            group.trust_the_loop()
            group.watch_skips()
            group.on_optimizer_init_start()
            optimizer = _setup.build_optimizer(optimizer, module_utils.unwrap(model))
            scheduler = _setup.build_scheduler(scheduler, optimizer)
            group.on_optimizer_init_end()
            runner = StepRunner(group, model, self._autocast, signalled)
            runner.prepare(optimizer, scheduler, scaler, stream)
            _setup.put_in_train_mode(model, optimizer)
            with closing(runner), Checkpointer(runner, self._policy, claim) as checkpointer:
                checkpointer.resume(self._max_iter, restart_epoch=self._restart_epoch)
                if not runner.model.training:  # A hook of the load has evaluated it.
                    model.train()
                runner.optimizer.zero_grad()
                runner.group.on_train_start(runner.model, runner.iteration)
                schedule = self._schedule(validates)
                if validates is None:  # A step may be saved before its score is known.
                    ranks_steps = any(isinstance(each, RanksCheckpoints) for each in group)
                    self.run.loop.validates = schedule.is_set or ranks_steps
                loop: OpenLoop[T] = OpenLoop(
                    runner, checkpointer, schedule, is_fit=validates is not None
                )
                try:
                    yield loop
                    self.stop_reason = loop.finish()
                except Exception as error:
                    checkpointer.save_after_error(error, loop.validation_is_missing)
                    raise
            if directory is not None:
                self._report_signal(runner)
            runner.set_optimizer_mode(training=False)
            runner.group.on_train_end(runner.model, runner.iteration)
        if "SIGTERM" in signalled:  # Or the script's next line would take the model for finished.
            raise SystemExit(128 + signal.SIGTERM)

    def validate(
        self,
        model: module_utils.Model,
        val_loader: Source[Any],
        *,
        step: Step,
        checkpoint: str | os.PathLike[str] | None = None,
    ) -> dict[str, float]:
        """Scores the model as it is, with the callbacks, and returns the metrics.

        Args:
            checkpoint: What to load first: "last" for the newest in `checkpoint_dir`, or a path.
                That is scored as `fit` would, and the model is left with the scored weights. A
                trainer that has a `checkpoint_dir` and has not trained needs this.
        """
        model = module_utils.check_model(model)
        _setup.check(step, val_loader, self.run.max_val_iter)
        path, result = self._checkpoint_to_score(checkpoint), self.run.result
        with ExitStack() as cleanup:
            cleanup.callback(self.run.drop_requests)
            runner = ModelRunner(cleanup.enter_context(self.callbacks), model, self._autocast, [])
            runner.iteration = self.run.iteration
            if path is None:
                with result.scoring_the_model_as_it_is():
                    return _scoring.score(runner, step, val_loader)
            _scoring.load(runner, path)
            metrics = _scoring.score(runner, step, val_loader)
            for average in self.callbacks.averages():
                result.finish_loading(average)
            return metrics

    def _checkpoint_to_score(self, checkpoint: str | os.PathLike[str] | None) -> Location | None:
        directory = self._policy.folder()
        if checkpoint is None and directory is not None and self.run.loop.saves is None:
            raise ValueError(
                "This Trainer has a checkpoint_dir and has not trained, so say what to score: "
                "checkpoint='last' or a path. For the model as it is, leave checkpoint_dir out."
            )
        if checkpoint == "last" and directory is None:
            raise ValueError("checkpoint='last' needs a checkpoint_dir. Pass one, or a path.")
        if checkpoint is None:
            return None
        return directory if checkpoint == "last" else location("checkpoint", checkpoint)

    def _schedule(self, validates: bool | None) -> ValidationSchedule:
        interval = self._validation_iter or self._max_iter or 1
        includes_last = self._validate_last or interval > self._max_iter
        is_set = bool(self._validation_iter or self._validate_last)
        return ValidationSchedule(None if validates is False else interval, includes_last, is_set)

    def _check_validation(self, val_loader: object) -> bool:
        """Returns whether the run will validate, and raises if it was meant to but cannot."""
        if val_loader is None:
            if self._validation_iter or self._validate_last:
                name = "validation_iter" if self._validation_iter else "validate_last"
                raise ValueError(f"{name} is set, but fit() got no val_loader.")
            return False
        validations, rest = divmod(self._max_iter, self._validation_iter or self._max_iter or 1)
        is_read_again = validations + bool(rest and self._validate_last) > 1
        if isinstance(val_loader, Iterator) and is_read_again and self.run.max_val_iter is None:
            raise TypeError(
                "val_loader is an iterator, which only the first validation could read. Pass a "
                "DataLoader or a list. For an endless stream, pass max_val_iter."
            )
        return True

    def _note_error(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error is not None:
            self.stop_reason = f"error: {error!r}"

    def _terminate(self, signalled: list[str], name: str) -> None:
        signalled.append(name)
        self.run.request_stop(name, out_of_time=True)

    def _report_signal(self, runner: StepRunner) -> None:
        names = [name for each in collectives.gather(self.run, runner.signalled) for name in each]
        runner.signalled += names  # So that all ranks end alike.
        self.interrupted = bool(names) and runner.iteration < self._max_iter
        if self.interrupted and self.run.rank == 0:
            warnings.warn(
                f"{names[0]} ended training at iteration {runner.iteration}. Run again to resume.",
                stacklevel=4,
            )

    def __getstate__(self) -> dict[str, Any]:
        attributes = dict(vars(self))
        policy, signals = attributes.pop("_policy"), attributes.pop("_signals")
        return {
            "version": _PICKLE_VERSION,
            "attributes": attributes,
            "saving": [getattr(policy, field.name) for field in dataclasses.fields(policy)],
            "signals": [each.name for each in signals],
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "attributes" not in state:  # The first two releases pickled the attributes as they are.
            self._signals, self._validate_last = as_signals("SIGTERM"), False
            self.stop_reason = None
            vars(self).update(state)
            return
        _checks.state_version("a pickled Trainer", state, _PICKLE_VERSION)
        vars(self).update(state["attributes"])
        self._policy, self._signals = SavePolicy(*state["saving"]), as_signals(state["signals"])
