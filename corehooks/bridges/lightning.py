"""corehooks callbacks inside Lightning."""

from __future__ import annotations

import functools
import inspect
import math
import os
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import Any

import lightning.pytorch as pl
from lightning.pytorch.plugins import AsyncCheckpointIO
from torch import Tensor

from corehooks import _checks, _modules
from corehooks.bridges import _storage
from corehooks.bridges._base import BACKWARD_HOOKS, LOADING_HOOKS, STEP_HOOKS, Bridge, Loaders, wrap
from corehooks.callbacks._binding import MODEL, RUN, Binding
from corehooks.callbacks._compiling import Compiler
from corehooks.core.check import CallbackError
from corehooks.core.hooks import M
from corehooks.weights._swap import holds_an_average

__all__ = ["LightningBridge", "ModelCallback"]

_KEY = "corehooks"


class LightningBridge(Bridge[M], pl.Callback):  # type: ignore[misc]
    """`Trainer(callbacks=[LightningBridge([...])])`. It serves `fit` and `validate`."""

    _HOST = "Lightning"
    _loaded: tuple[Any, int] | None = None
    _iteration = 0  # At the start of the micro-batch: global_step rises within it.
    _guard: ExitStack | None = None
    _in_forward = _wants_loss = False

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self._guard = ExitStack()
        if holds_an_average(pl_module.parameters()):
            wrap(self._guard, trainer.strategy, "load_model_state_dict", _refuse_to_load)
        if stage not in ("fit", "validate"):
            return
        self._model = _modules.unwrap(pl_module)
        self._configure(trainer.log_every_n_steps, dict(pl_module.hparams))
        self._writes_later = isinstance(trainer.strategy.checkpoint_io, AsyncCheckpointIO)
        self._warn_of(*LOADING_HOOKS)
        if self._writes_later:
            self._warn_of("on_save_checkpoint_success")
        self._wants_loss = self._wants(*BACKWARD_HOOKS, *STEP_HOOKS)
        wrap(self._begin(), trainer, "save_checkpoint", functools.partial(self._save, trainer))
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
        self._group.on_train_start(self._model, trainer.global_step)
        self._follow_requests(trainer)

    def on_train_epoch_start(self, trainer: Any, pl_module: Any) -> None:
        self._start_epoch(trainer.current_epoch, trainer.global_step)

    def on_train_batch_start(
        self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int
    ) -> None:
        self._iteration = trainer.global_step
        self._start_epoch(trainer.current_epoch, self._iteration)  # A resume may leave that out.
        self._start_micro_batch(batch, self._iteration)
        self._in_forward = True
        self._group.on_before_forward(self._iteration)

    def on_before_backward(self, trainer: Any, pl_module: Any, loss: Tensor) -> None:
        self._end_forward()
        if self._wants_loss:  # It comes divided and scaled.
            scaler = _scaler(trainer)
            loss = loss * trainer.accumulate_grad_batches
            loss = loss if scaler is None else loss / scaler.scale(loss.new_ones(()).float())
        self._group.on_before_backward(self._model, loss, self._iteration)

    def on_after_backward(self, trainer: Any, pl_module: Any) -> None:
        self._group.on_after_backward(self._model, self._iteration)

    def on_before_optimizer_step(self, trainer: Any, pl_module: Any, optimizer: Any) -> None:
        self._end_forward()
        schedulers = (config.scheduler for config in trainer.lr_scheduler_configs)
        scheduler = next((each for each in schedulers if each.optimizer is optimizer), None)
        self._before_step(optimizer, scheduler, _scaler(trainer), self._iteration)

    def on_train_batch_end(
        self, trainer: Any, pl_module: Any, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        self._end_forward()
        # Not in Lightning's own on_before_zero_grad, which comes in the next window.
        self._after_step(self._iteration)
        output, loss = _split(outputs)
        if loss is not None and self._wants_loss:
            loss = loss * trainer.accumulate_grad_batches
        self._group.on_training_step_batch_end(self._model, batch, output, loss, self._iteration)
        if trainer.global_step > self._iteration:
            self._group.on_training_step_end(self._model, batch, output, loss, trainer.global_step)
            self._follow_requests(trainer)

    def on_train_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        self._end_epoch(trainer.global_step)

    def on_validation_start(self, trainer: Any, pl_module: Any) -> None:
        if not trainer.sanity_checking:
            loader = trainer.val_dataloaders
            if isinstance(counts := trainer.num_val_batches, list) and len(counts) > 1:
                loader = Loaders(list(loader.values() if isinstance(loader, Mapping) else loader))
            limited = isinstance(counts, list) and sum(counts) < math.inf
            self._group.run.max_val_iter = sum(counts) if limited else None
            self._group.on_validation_start(self._model, loader, self._now(trainer))

    def on_validation_batch_start(
        self, trainer: Any, pl_module: Any, batch: Any, *indices: int
    ) -> None:
        if not trainer.sanity_checking:
            self._group.on_validation_step_start(self._model, batch, self._now(trainer))

    def on_validation_batch_end(
        self, trainer: Any, pl_module: Any, outputs: Any, batch: Any, *indices: int
    ) -> None:
        if not trainer.sanity_checking:
            self._group.on_validation_step_end(
                self._model, batch, *_split(outputs), self._now(trainer)
            )

    def on_validation_end(self, trainer: Any, pl_module: Any) -> None:
        # Lightning runs its checkpoint callbacks last, so the raw weights are back by then.
        if not trainer.sanity_checking:
            self._record_all(trainer.callback_metrics)
            self._group.on_validation_end(self._model, self._now(trainer))
            self._follow_requests(trainer)

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        self._end_epoch(trainer.global_step)
        self._group.on_train_end(self._model, trainer.global_step)

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self._end(exception)

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self._end()

    def _end(self, error: BaseException | None = None) -> None:
        guard, self._guard = self._guard, None
        with guard or ExitStack():
            super()._end(error)

    def on_save_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        self._model = _modules.unwrap(pl_module)
        state = _storage.embeddable(self._gather_state(), self._group.run)
        checkpoint.setdefault(_KEY, {})[self._place(trainer)] = state

    def on_load_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        if self._session is not None:
            self._loaded = (
                checkpoint.get(_KEY, {}).get(self._place(trainer)),
                checkpoint["global_step"],
            )
        # In a fit, that waits for the optimizer and for the model to reach its device.
        if trainer.state.fn == "validate":
            self._apply_loaded(trainer)

    def _apply_loaded(self, trainer: Any) -> None:
        loaded, self._loaded = self._loaded, None
        if loaded is not None:
            self._restore(*loaded, trainer.ckpt_path)

    def _place(self, trainer: Any) -> str:
        bridges = [each for each in trainer.callbacks if isinstance(each, LightningBridge)]
        return str(bridges.index(self))

    def _now(self, trainer: Any) -> int:
        return int(trainer.global_step or self._group.run.iteration)

    def _end_forward(self) -> None:
        if self._in_forward:
            self._in_forward = False
            self._group.on_after_forward(self._iteration)

    def _save(self, trainer: Any, save: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        given = inspect.signature(save).bind(*args, **kwargs).arguments
        if given.get("weights_only"):  # That is no checkpoint to resume from.
            save(*args, **kwargs)
            return
        self._start_save(trainer.global_step)
        save(*args, **kwargs)
        self._group.on_save_checkpoint_end(self._model, trainer.global_step)
        if not self._writes_later:
            self._note_saved(trainer.global_step, given["filepath"])
            self._report_saves()

    def _follow_requests(self, trainer: Any) -> None:
        requests = self._group.run.poll()
        trainer.should_stop |= requests.stop
        if requests.checkpoint:
            folder = (
                getattr(trainer.checkpoint_callback, "dirpath", None) or trainer.default_root_dir
            )
            trainer.save_checkpoint(
                os.path.join(folder, f"requested-step={trainer.global_step}.ckpt")
            )


def _refuse_to_load(*arguments: Any, **keywords: Any) -> None:
    raise RuntimeError(
        "Loading a checkpoint inside swapped() would overwrite the average. Pass the model, and "
        "no ckpt_path."
    )


def _scaler(trainer: Any) -> Any:
    return getattr(trainer.precision_plugin, "scaler", None)


def _split(outputs: Any) -> tuple[Any, Any]:
    """(output_batch, loss) from what a step returned."""
    if isinstance(outputs, Mapping):
        return outputs, outputs.get("loss", outputs.get("val_loss"))
    is_loss = isinstance(outputs, Tensor) and outputs.numel() == 1
    return ({}, outputs) if is_loss or outputs is None else (outputs, None)


def _lightning_hooks() -> dict[str, inspect.Signature]:
    functions = inspect.getmembers(pl.Callback, inspect.isfunction)
    signatures = {name: inspect.signature(function) for name, function in functions}
    return {name: each for name, each in signatures.items() if "pl_module" in each.parameters}


class ModelCallback(pl.Callback):  # type: ignore[misc]
    """`ModelCallback(on_train_start=function, ...)`, for any hook of Lightning's own.

    Functions are bound as those of `FunctionCallback` are. `trainer` is Lightning's.
    """

    def __init__(self, **functions: Callable[..., object] | None) -> None:
        self._signatures = _lightning_hooks()
        self._compiler = Compiler(steps_only=True)
        self._bindings: dict[str, Binding] = {}
        names = {hook: list(each.parameters)[1:] for hook, each in self._signatures.items()}
        elsewhere = {name for parameters in names.values() for name in parameters}
        for hook, function in functions.items():
            if hook not in names:
                raise CallbackError(
                    f"{hook} is no hook of Lightning's.{_checks.nearest(hook, names, 0)}"
                )
            if function is not None:
                self._bindings[hook] = Binding(hook, function, names[hook], elsewhere)
        for hook in (*self._bindings, "teardown", "on_exception"):
            setattr(self, hook, functools.partial(self._call, hook))

    def _call(self, hook: str, /, *args: Any, **kwargs: Any) -> None:
        try:
            if binding := self._bindings.get(hook):
                bound = self._signatures[hook].bind(self, *args, **kwargs)
                bound.apply_defaults()
                model, trainer = bound.arguments["pl_module"], bound.arguments["trainer"]
                result = binding({**bound.arguments, MODEL: model, RUN: trainer})
                self._compiler.take_result(hook, model, result)
        finally:
            if hook in ("teardown", "on_exception"):
                self._compiler.undo()
