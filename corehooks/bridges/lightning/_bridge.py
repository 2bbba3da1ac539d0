"""Our callbacks as one of Lightning's."""

from __future__ import annotations

import functools
import inspect
import math
import os
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import Any

import lightning.pytorch as pl
from lightning.pytorch.callbacks import WeightAveraging
from lightning.pytorch.plugins import AsyncCheckpointIO
from torch import Tensor

from corehooks._checkpoint import embedded
from corehooks._step.swaps import holds_an_average
from corehooks._storage.files import location
from corehooks._torch import module_utils
from corehooks._torch.optimizers import refuse_spikes_behind
from corehooks.bridges import _storage
from corehooks.bridges._base import (
    LOADING_HOOKS,
    LOSS_HOOKS,
    STEP_HOOKS,
    Bridge,
    Loaders,
    only_the_result,
    weights_of,
)
from corehooks.bridges._wrapping import wrap
from corehooks.bridges.lightning import _clock, _handover, _saving
from corehooks.bridges.lightning._loggers import LightningLoggers
from corehooks.core.protocols import B, M, Opt
from corehooks.run._protocols import Average
from corehooks.run.run import Requests

_WRITES_LATER = "AsyncCheckpointIO does not say when a save is whole. Save without that plugin."


class LightningBridge(Bridge[M, B, Opt], pl.Callback):  # type: ignore[misc]
    """`Trainer(callbacks=[LightningBridge([...])])`. It serves `fit` and `validate`."""

    _HOST = "Lightning"
    _loaded: tuple[Any, int] | None = None
    _iteration = 0  # At the start of the micro-batch: global_step rises within it.
    _guard: ExitStack | None = None
    _last_save: tuple[str, str, int] | None = None  # The clock's: folder, token and iteration.
    _trainer: Any = None  # While it fits or validates.
    _wants_loss = False
    _state_to_save: dict[str, Any] | None = None  # Gathered before the save that is under way.
    _announced_at: Mapping[int, int] = {}  # For each optimizer of the open step, its global_step.

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self._guard = ExitStack()
        self._model, self._loaded = module_utils.unwrap(pl_module), None
        wrap(
            self._guard,
            trainer.strategy,
            "load_model_state_dict",
            functools.partial(self._load_model, trainer),
        )
        if stage not in ("fit", "validate"):
            return
        has_own = any(isinstance(each, WeightAveraging) for each in trainer.callbacks)
        self._group.run.loop.trainers_average = "Lightning's WeightAveraging" if has_own else None
        self._configure(trainer.log_every_n_steps, dict(pl_module.hparams))
        self._writes_later = isinstance(trainer.strategy.checkpoint_io, AsyncCheckpointIO)
        self._warn_of(*LOADING_HOOKS)
        self._group.run.loop.saves = True
        self._group.run.loop.cannot_keep = _WRITES_LATER if self._writes_later else None
        if self._writes_later:
            self._warn_of("on_save_checkpoint_success")
        self._wants_loss = self._has_listeners_for(*LOSS_HOOKS, *STEP_HOOKS)
        self._trainer, session = trainer, self._begin(LightningLoggers(trainer, self._group.run))
        session.callback(setattr, self, "_trainer", None)
        wrap(session, trainer, "save_checkpoint", functools.partial(self._save, trainer))
        if stage == "fit":
            self._group.on_optimizer_init_start()

    def on_fit_start(self, trainer: Any, pl_module: Any) -> None:
        self._group.on_optimizer_init_end()
        self._apply_loaded(trainer)

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        self._apply_loaded(trainer)  # Some strategies load only after on_fit_start.
        steps = trainer.estimated_stepping_batches
        self._group.run.max_iter = int(steps) if 0 <= steps < math.inf else None
        self._group.run.grad_accum_iter = trainer.accumulate_grad_batches
        self._group.run.loop.validates = _will_validate(trainer)
        for optimizer in trainer.optimizers:
            self._should_check_steps(optimizer)
            if trainer.gradient_clip_val:
                refuse_spikes_behind("Lightning", optimizer, "Leave gradient_clip_val out")
        for callback in self._ema_callbacks().values():
            callback.check_optimizers(self._model, trainer.optimizers)
        self._start_training(trainer.global_step)
        self._serve_requests(trainer.global_step)

    def on_train_epoch_start(self, trainer: Any, pl_module: Any) -> None:
        self._start_epoch(trainer.current_epoch, trainer.global_step)

    def on_train_batch_start(
        self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int
    ) -> None:
        self._iteration, self._announced_at = trainer.global_step, {}
        self._start_epoch(trainer.current_epoch, self._iteration)  # A resume may leave that out.
        self._start_micro_batch(batch, self._iteration)
        self._open_section = "forward"
        self._group.on_before_forward(self._iteration)

    def on_before_backward(self, trainer: Any, pl_module: Any, loss: Tensor) -> None:
        self._close_section("forward", self._iteration)
        if self._wants_loss:  # It comes divided and scaled.
            scaler = _scaler(trainer)
            loss = loss * trainer.accumulate_grad_batches
            loss = loss if scaler is None else loss / scaler.scale(loss.new_ones(()).float())
        self._before_backward(loss, self._iteration)

    def on_after_backward(self, trainer: Any, pl_module: Any) -> None:
        self._group.on_after_backward(self._model, self._iteration)

    def on_before_optimizer_step(self, trainer: Any, pl_module: Any, optimizer: Any) -> None:
        self._close_section("forward", self._iteration)
        if _only_accumulates(trainer):
            return
        # Under manual optimization one batch may step an optimizer again, as a GAN's critic.
        # LBFGS also comes here again, but within one step.
        now = trainer.global_step
        if self._announced_at.get(id(optimizer), now) < now:
            self._after_step(self._iteration)
            self._announced_at = {}
        self._announced_at = {**self._announced_at, id(optimizer): now}
        schedulers = (config.scheduler for config in trainer.lr_scheduler_configs)
        scheduler = next((each for each in schedulers if each.optimizer is optimizer), None)
        self._before_step(optimizer, scheduler, _scaler(trainer), self._iteration)

    def on_train_batch_end(
        self, trainer: Any, pl_module: Any, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        self._close_section("forward", self._iteration)
        if self._stepping is not None and hasattr(trainer.strategy, "deepspeed_engine"):
            self._record_deepspeeds_norm(trainer.strategy.deepspeed_engine)
        # Not in Lightning's own on_before_zero_grad, which comes in the next window.
        self._after_step(self._iteration)
        output, loss = _output_and_loss(outputs)
        if loss is not None and self._wants_loss:
            loss = loss * trainer.accumulate_grad_batches
        self._group.on_training_step_batch_end(self._model, batch, output, loss, self._iteration)
        if trainer.global_step > self._iteration:
            self._group.on_training_step_end(self._model, batch, output, loss, trainer.global_step)
            self._serve_requests(trainer.global_step)
            self._log_if_due(trainer.global_step)

    def on_train_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        self._end_epoch(trainer.global_step)
        if self._group.trainers_loggers.monitors_any(self._group.metrics.store.names()):
            self._group.metrics.log(trainer.global_step)

    def on_validation_start(self, trainer: Any, pl_module: Any) -> None:
        if not trainer.sanity_checking:
            loader = trainer.val_dataloaders
            if isinstance(counts := trainer.num_val_batches, list) and len(counts) > 1:
                loader = Loaders(list(loader.values() if isinstance(loader, Mapping) else loader))
            limited = isinstance(counts, list) and sum(counts) < math.inf
            self._group.run.max_val_iter = sum(counts) if limited else None
            self._group.on_validation_start(self._model, loader, self._current_iteration(trainer))

    def on_validation_batch_start(
        self, trainer: Any, pl_module: Any, batch: Any, *indices: int
    ) -> None:
        if not trainer.sanity_checking:
            self._group.on_validation_step_start(
                self._model, batch, self._current_iteration(trainer)
            )

    def on_validation_batch_end(
        self, trainer: Any, pl_module: Any, outputs: Any, batch: Any, *indices: int
    ) -> None:
        if not trainer.sanity_checking:
            self._group.on_validation_step_end(
                self._model, batch, *_output_and_loss(outputs), self._current_iteration(trainer)
            )

    def on_validation_end(self, trainer: Any, pl_module: Any) -> None:
        # Lightning runs its checkpoint callbacks last, so the raw weights are back by then.
        if not trainer.sanity_checking:
            theirs = self._group.trainers_loggers.modules_metrics()
            self._end_validation(theirs, self._current_iteration(trainer))
            self._serve_requests(trainer.global_step)

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        self._end_epoch(trainer.global_step)
        self._end_training(trainer.global_step)

    def on_fit_end(self, trainer: Any, pl_module: Any) -> None:
        """Applies the averages, also for a resume with nothing to train and no on_train_end."""
        self._apply_loaded(trainer)
        for average in self._group.averages():
            self._group.run.result.finish(average)

    def on_test_start(self, trainer: Any, pl_module: Any) -> None:
        """Swaps in the average of a fit that never reached its end."""
        if self._guard is not None:
            self._guard.enter_context(self._swapped(self._model, self._group.run.result.is_final))

    on_predict_start = on_test_start

    def on_test_end(self, trainer: Any, pl_module: Any) -> None:
        self._end()  # Before Lightning moves the model.

    on_predict_end = on_test_end

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self._end(exception)

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        if self._last_save and self._writes_later:  # Only now are all of its files written.
            _clock.delete_earlier(trainer, *self._last_save, spare=0)
        self._end()
        if stage in ("fit", "validate") and _handover.has_own_processes(trainer):
            state = _storage.embeddable({"callbacks": self._group.state_dict()}, self._group.run)
            _handover.send_state_to_parent(trainer, self._state_key(trainer), state["callbacks"])

    def receive_from_child(self, state: dict[str, Any], model: Any) -> None:
        self._group.load_state_dict(state)
        for average in self._group.averages():
            average.bind(model)
            self._group.run.result.finish(average)

    def _end(self, error: BaseException | None = None) -> None:
        guard, self._guard, self._last_save = self._guard, None, None
        with guard or ExitStack():
            super()._end(error)

    def on_save_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        self._model, state = module_utils.unwrap(pl_module), self._state_to_save
        if state is None:  # A save outside of fit and validate, which is not wrapped.
            state, averages = self._state_and_averages(trainer)
            if averages:
                with self._swapped(self._model, averages.__contains__):
                    now, live = trainer.strategy.lightning_module_state_dict(), weights_of(averages)
                    _saving.replace_weights(checkpoint["state_dict"], now, live, self._model)
        checkpoint.setdefault(embedded.KEY, {})[self._state_key(trainer)] = state

    def _state_and_averages(self, trainer: Any) -> tuple[dict[str, Any], list[Average]]:
        """Our state for a checkpoint, and the averages that its `state_dict` is to hold."""
        state = self._gather_state(trainer.optimizers)
        # DeepSpeed saves the weights by itself, in a folder that no plain load reads.
        is_deepspeed = hasattr(trainer.strategy, "deepspeed_engine")
        averages = [] if is_deepspeed else self._add_raw_weights(state)
        return _storage.embeddable(state, self._group.run), averages

    def on_load_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        """Lightning does not fire this for a weights-only file, so `_load_model` does the work."""

    def _load_model(
        self, trainer: Any, load: Callable[..., None], checkpoint: Any, *args: Any, **kwargs: Any
    ) -> None:
        if holds_an_average(self._model.parameters()):
            raise RuntimeError(
                "Loading a checkpoint inside swapped() would overwrite the average. Pass the "
                "model, and no ckpt_path."
            )
        state = checkpoint.get(embedded.KEY, {}).get(self._state_key(trainer))
        if state is not None:
            embedded.verify(state, trainer.ckpt_path)
        fitting, theirs = trainer.state.fn == "fit", None
        if fitting and "current_model_state" in checkpoint:  # Its "state_dict" is the average.
            theirs = {key: checkpoint[key] for key in ("state_dict", "averaging_state")}
            checkpoint = {**checkpoint, "state_dict": checkpoint["current_model_state"]}
        load(checkpoint, *args, **kwargs)
        if fitting or self._ema_callbacks():
            self._put_back_raw_weights(state)
        if fitting:
            self._put_back_unclaimed_raw_weights(state)
        if state is None and theirs is not None:
            for callback in self._ema_callbacks().values():
                callback.weights_loaded(self._model, theirs)
        if self._session is not None:
            self._loaded = state, checkpoint.get("global_step", 0)
        else:
            self._load_averages(state)
        # Before its first step, a fit waits for the optimizer and for the model to be moved.
        # A later load, as LearningRateFinder's, counts at once.
        if not fitting or self._statistics is not None:
            self._apply_loaded(trainer)
        if not fitting:
            self._group.run.result.follow_checkpoint(state or {}, self._group.items())
            self._finish_loading()

    def _apply_loaded(self, trainer: Any) -> None:
        loaded, self._loaded = self._loaded, None
        if loaded is not None:
            self._restore(*loaded, trainer.ckpt_path, scoring=trainer.state.fn != "fit")

    def _state_key(self, trainer: Any) -> str:
        bridges = [each for each in trainer.callbacks if isinstance(each, LightningBridge)]
        return str(bridges.index(self))

    def _current_iteration(self, trainer: Any) -> int:
        return int(trainer.global_step or self._group.run.iteration)

    def _save(self, trainer: Any, save: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        given = inspect.signature(save).bind(*args, **kwargs).arguments
        with self._pausing_validation():
            if given.get("weights_only"):  # Lightning asks no callback for that.
                self._save_weights_only(trainer, functools.partial(save, *args, **kwargs))
                return
            self._start_save(trainer.global_step)
            with ExitStack() as saving:
                saving.callback(setattr, self, "_state_to_save", None)
                self._state_to_save, averages = self._state_and_averages(trainer)
                if averages:
                    _saving.swap_during_the_save(trainer, self._model, averages, saving)
                save(*args, **kwargs)
            self._group.on_save_checkpoint_end(self._model, trainer.global_step)
            if not self._writes_later:
                self._saves.finished(trainer.global_step, given["filepath"])
                self._report_saves()

    def _save_weights_only(self, trainer: Any, save: Callable[[], None]) -> None:
        def mark(write: Callable[..., None], checkpoint: Any, *args: Any, **kwargs: Any) -> None:
            checkpoint.setdefault(embedded.KEY, {})[self._state_key(trainer)] = only_the_result()
            write(checkpoint, *args, **kwargs)

        averages = list(filter(self._group.run.result.is_saved, self._group.averages()))
        with self._swapped(self._model, averages.__contains__), ExitStack() as saving:
            if averages:
                wrap(saving, trainer.strategy, "save_checkpoint", mark)
            save()

    def _stop(self, iteration: int, requests: Requests) -> None:
        self._trainer.should_stop = True
        if self._group.run.loop.out_of_time and self._session is not None:
            _clock.end_at_once(self._trainer, self._session)

    def _serve_save(self, iteration: int, requests: Requests) -> None:
        trainer = self._trainer
        folder = getattr(trainer.checkpoint_callback, "dirpath", None) or trainer.default_root_dir
        if requests.only_to_resume:
            self._last_save = folder, str(self._saves.pins.token), iteration
            _clock.save_as_last(trainer, *self._last_save)
            _clock.delete_earlier(trainer, *self._last_save, spare=int(self._writes_later))
            return
        path = os.path.join(folder, f"requested-step={iteration}.ckpt")
        if requests.only_pinned:
            path = self._saves.pins.place_for(
                location("dirpath", folder), iteration, ".ckpt"
            ).address
        trainer.save_checkpoint(path)


def _will_validate(trainer: Any) -> bool:
    first, last = trainer.check_val_every_n_epoch or 1, trainer.max_epochs
    return bool(trainer.enable_validation) and (last in (None, -1) or first <= last)


def _only_accumulates(trainer: Any) -> bool:
    """Whether this optimizer call only accumulates, under a strategy that does so itself."""
    if not (
        trainer.strategy.handles_gradient_accumulation
        and trainer.lightning_module.automatic_optimization
    ):
        return False
    if boundary := getattr(trainer.strategy.model, "is_gradient_accumulation_boundary", None):
        return not boundary()  # DeepSpeed counts on across the end of an epoch.
    return bool(trainer.fit_loop._should_accumulate())


def _scaler(trainer: Any) -> Any:
    return getattr(trainer.precision_plugin, "scaler", None)


def _output_and_loss(outputs: Any) -> tuple[Any, Any]:
    """(output_batch, loss) from what a step returned."""
    if isinstance(outputs, Mapping):
        return outputs, outputs.get("loss", outputs.get("val_loss"))
    is_loss = isinstance(outputs, Tensor) and outputs.numel() == 1
    return ({}, outputs) if is_loss or outputs is None else (outputs, None)
