"""Our callbacks as one of the Trainer's."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from transformers import Trainer, TrainerCallback
from transformers.trainer_utils import get_last_checkpoint
from typing_extensions import Self

from corehooks._storage.local import LocalPath
from corehooks._torch import collectives, module_utils
from corehooks._torch.optimizers import has_train_and_eval, is_ours, leaf_optimizers
from corehooks.bridges import _base, _storage
from corehooks.bridges._base import Bridge, Loaders
from corehooks.bridges._wrapping import wrap
from corehooks.bridges.hf import _arguments
from corehooks.bridges.hf._loggers import HFLoggers
from corehooks.core.protocols import B, M, Opt
from corehooks.run._protocols import Average
from corehooks.run.run import Requests

_FOLDER = "corehooks"


class HFBridge(Bridge[M, B, Opt], TrainerCallback):  # type: ignore[misc]
    """`Trainer(callbacks=[HFBridge([...])])`, or `HFBridge([...]).attach(trainer)` afterwards.

    The Trainer's own callbacks see no batch, loss, error or start of an evaluation. So this wraps
    its `train`, `evaluate`, `predict` and `save_model` until `detach`, and others while those run.
    """

    _HOST = "Hugging Face"
    _trainer: Any = None
    _resume_from: str | None = None
    _saving_to: Path | None = None
    _micro_batch: tuple[Any, Any, Any] = (None, None, None)  # The batch, output and loss.
    _in_step = _validating = False

    def attach(self, trainer: Trainer) -> Self:
        """Adds this bridge to a trainer that was built without it."""
        if trainer is self._trainer:
            return self
        if self._trainer is not None:
            raise RuntimeError(
                "This HFBridge serves another trainer. Detach it, or make a new one."
            )
        if self not in trainer.callback_handler.callbacks:
            trainer.add_callback(self)
        self._trainer, self._attachment = trainer, ExitStack()
        wrap(self._attachment, trainer, "train", self._train)
        wrap(self._attachment, trainer, "evaluate", self._evaluate)
        wrap(self._attachment, trainer, "predict", self._wrap_predict)
        # The first thing that a save does. Its callback comes after old checkpoints are gone.
        wrap(self._attachment, trainer, "save_model", self._save_model)
        return self

    def detach(self) -> None:
        """Leaves the trainer as it was."""
        trainer, self._trainer = self._trainer, None
        if trainer is not None:
            self._attachment.close()
            trainer.remove_callback(self)

    def on_init_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        # The Trainer never hands itself to a callback, but its constructor is calling this one.
        frame = inspect.currentframe()
        while frame is not None and not self._belongs_to(frame.f_locals.get("self")):
            frame = frame.f_back
        if frame is not None:
            self.attach(frame.f_locals["self"])

    def _belongs_to(self, trainer: object) -> bool:
        """Whether this bridge is among the trainer's callbacks.

        One trainer may be built within a method of another.
        """
        handler = (
            getattr(trainer, "callback_handler", None) if isinstance(trainer, Trainer) else None
        )
        return any(each is self for each in getattr(handler, "callbacks", ()))

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self._session is None:
            raise RuntimeError("Use HFBridge([...]).attach(trainer) in place of add_callback.")
        self._model, iteration = module_utils.unwrap(self._trainer.model), state.global_step
        settings = {
            "max_iter": state.max_steps,
            "grad_accum_iter": args.gradient_accumulation_steps,
        }
        self._group.run.loop.validates = args.eval_strategy != "no" or args.eval_on_start
        self._configure(state.logging_steps, args.to_dict(), **settings)
        # Only now: a search makes a new accelerator for each trial, and DeepSpeed's engine is late.
        if self._has_listeners_for(*_base.LOSS_HOOKS):
            wrap(self._session, self._trainer.accelerator, "backward", self._backward)
        if self._trainer.is_deepspeed_enabled:
            wrap(self._session, self._trainer.deepspeed, "step", self._deepspeed_step)
        if self._resume_from is not None:
            folder = LocalPath(self._resume_from, _FOLDER)
            saved = _storage.read_folder(folder, self._model, self._group.run, iteration)
            self._put_back_raw_weights(saved)
            self._restore(saved, iteration, self._resume_from)
        _, options = self._trainer.optimizer_cls_and_kwargs or (None, None)
        for leaf in filter(is_ours, leaf_optimizers(self._optimizer)):
            _arguments.check(leaf, options, args)
        if not self._trainer.is_deepspeed_enabled:  # That refuses a clip of ours.
            _arguments.leave_the_clip_to_ours(args, self._optimizer, self._group, self._session)
        self._should_check_steps(self._optimizer)
        self._start_training(iteration)
        self._serve_requests(self._iteration)

    def on_epoch_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._save_if_due()  # After eval_on_start.
        self._start_epoch(int(state.epoch or 0), state.global_step)

    def on_substep_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._group.on_training_step_batch_end(self._model, *self._micro_batch, state.global_step)

    def on_pre_optimizer_step(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if not self._trainer.is_deepspeed_enabled:
            self._announce_step()

    def _announce_step(self) -> None:
        trainer = self._trainer
        self._before_step(
            self._optimizer, trainer.lr_scheduler, trainer.accelerator.scaler, self._iteration
        )

    def _deepspeed_step(self, step: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        """Fires the optimizer's hooks around DeepSpeed's step.

        It comes within `backward`, before the Trainer speaks of a step.
        """
        self._close_section("backward", self._iteration)
        self._announce_step()
        step(*args, **kwargs)
        self._record_deepspeeds_norm(self._trainer.deepspeed)

    def on_optimizer_step(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._after_step(state.global_step)
        self.on_substep_end(args, state, control)

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._group.on_training_step_end(self._model, *self._micro_batch, state.global_step)
        self._serve_requests(self._iteration)
        self._log_if_due(self._iteration)

    def on_save(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._group.on_save_checkpoint_end(self._model, state.global_step)
        if state.global_step in self._group.run.kept:
            collectives.gather(self._group.run, None)  # Each rank has a file of its own to finish.
        self._saves.finished(state.global_step, self._saving_to)
        self._report_saves()

    def on_epoch_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._end_epoch(state.global_step)
        if control.should_training_stop:  # Some loggers close before our on_train_end.
            self._log_for_the_trainer(state.global_step)
        if self._group.run.loop.out_of_time:  # This step is saved already.
            control.should_evaluate = control.should_save = False

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if args.load_best_model_at_end and state.best_model_checkpoint is not None:
            self._load_best_averages(LocalPath(state.best_model_checkpoint))
        self._end_training(state.global_step)

    def _load_best_averages(self, checkpoint: LocalPath) -> None:
        """Loads the averages of the best checkpoint. The Trainer loads only its weights."""
        if self._ema_callbacks():
            iteration = int(checkpoint.name.rpartition("-")[2])
            run = self._group.run
            saved = _storage.read_folder(checkpoint / _FOLDER, self._model, run, iteration)
            self._put_back_raw_weights(saved)
            self._load_averages(saved)
            self._finish_loading()

    @contextmanager
    def _running(self) -> Iterator[ExitStack]:
        try:
            yield self._begin(HFLoggers(self._trainer, self._group.run))
        except BaseException as error:
            self._end(error)
            raise
        self._end()

    def _train(self, train: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        trainer = self._trainer
        resume = args[0] if args else kwargs.get("resume_from_checkpoint")
        self._resume_from = (
            get_last_checkpoint(trainer.args.output_dir) if resume is True else resume or None
        )
        if trainer.model_init is not None:  # Each call trains a new model, as in a search.
            self._group.reset_callbacks()
        wrappers = [
            (_base.OPTIMIZER_INIT_HOOKS, trainer, "create_optimizer", self._create_optimizer),
            (_base.OPTIMIZER_INIT_HOOKS, trainer, "create_scheduler", self._create_scheduler),
            (_base.LOADING_HOOKS, trainer, "get_batch_samples", self._fetch),
            ((*_base.STEP_HOOKS, *_base.FORWARD_HOOKS), trainer, "training_step", self._step),
            (_base.FORWARD_HOOKS, trainer, "compute_loss", self._forward),
        ]
        with self._running() as session:
            if trainer.args.save_strategy == "best":
                wrap(session, trainer, "_maybe_log_save_evaluate", self._end_step)
            for hooks, owner, name, around in wrappers:
                if self._has_listeners_for(*hooks):
                    wrap(session, owner, name, around)
            return train(*args, **kwargs)

    def _end_step(self, end: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        end(*args, **kwargs)
        self._save_if_due()

    def _save_if_due(self) -> None:
        """Makes a requested save that the Trainer would drop.

        It drops a request before the first step, and with save_strategy="best".
        """
        if self._saves.due:
            trainer = self._trainer
            trainer._save_checkpoint(trainer.model_wrapped, trainer._trial)
            trainer.control = trainer.callback_handler.on_save(
                trainer.args, trainer.state, trainer.control
            )

    def _create_optimizer(self, create: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self._group.on_optimizer_init_start()
        return create(*args, **kwargs)

    def _create_scheduler(self, create: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        scheduler = create(*args, **kwargs)
        self._group.on_optimizer_init_end()
        return scheduler

    def _fetch(self, fetch: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self._group.on_before_dataloading(self._iteration)
        window = fetch(*args, **kwargs)
        self._group.on_after_dataloading(self._iteration)
        return window

    def _step(
        self, step: Callable[..., Any], model: Any, inputs: Any, *args: Any, **kwargs: Any
    ) -> Any:
        self._start_micro_batch(inputs, self._iteration)
        self._in_step = True
        try:
            share = step(model, inputs, *args, **kwargs)
        finally:
            self._in_step = False
        self._micro_batch = inputs, {}, self._undivided(share)
        return share

    def _forward(self, compute_loss: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if not self._in_step:  # Evaluation calls it too.
            return compute_loss(*args, **kwargs)
        self._group.on_before_forward(self._iteration)
        loss = compute_loss(*args, **kwargs)
        self._group.on_after_forward(self._iteration)
        return loss

    def _backward(self, backward: Callable[..., None], loss: Any, **kwargs: Any) -> None:
        self._before_backward(self._undivided(loss), self._iteration)
        self._open_section = "backward"
        backward(loss, **kwargs)
        self._close_section("backward", self._iteration)

    def _undivided(self, share: Any) -> Any:
        return share * self._trainer.current_gradient_accumulation_steps

    def _evaluate(self, evaluate: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if self._validating:  # It calls itself for each of several data sets.
            return evaluate(*args, **kwargs)
        trainer, group, training = self._trainer, self._group, self._session is not None
        given = args[0] if args else kwargs.get("eval_dataset")
        data = trainer.eval_dataset if given is None else given
        with ExitStack() as stack:
            if not training:
                self._model = module_utils.unwrap(trainer.model)
                stack.enter_context(self._running())
            if self._has_listeners_for(*_base.VALIDATION_STEP_HOOKS):
                wrap(stack, trainer, "prediction_step", self._predict)
            self._validating = True
            stack.callback(setattr, self, "_validating", False)
            if isinstance(data, dict):
                parts = data if given is None else data.values()
                loader = Loaders([trainer.get_eval_dataloader(part) for part in parts])
            else:
                loader = trainer.get_eval_dataloader(given)
            self._set_optimizer_to_eval_mode()
            prefix = args[2] if len(args) > 2 else kwargs.get("metric_key_prefix", "eval")
            loggers: Any = group.trainers_loggers
            with loggers.evaluating(prefix, group.metrics.store.names()) as metrics:
                group.on_validation_start(self._model, loader, self._iteration)
                metrics.update(evaluate(*args, **kwargs))
                self._end_validation(dict(metrics), self._iteration)
        if training:
            self._serve_requests(self._iteration)
        return metrics

    def _wrap_predict(self, predict: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Predicts with the weights that `evaluate` scores, but fires no validation hook."""
        if self._validating:
            return predict(*args, **kwargs)
        self._set_optimizer_to_eval_mode()
        with self._swapped(self._trainer.model, self._group.run.result.is_scored):
            return predict(*args, **kwargs)

    def _set_optimizer_to_eval_mode(self) -> None:
        """Sets a schedule-free optimizer to eval mode before the average is swapped in."""
        if has_train_and_eval(self._trainer.optimizer):
            self._trainer.optimizer.eval()

    def _predict(
        self, predict: Callable[..., Any], model: Any, inputs: Any, *args: Any, **kwargs: Any
    ) -> Any:
        self._group.on_validation_step_start(self._model, inputs, self._iteration)
        result = loss, logits, labels = predict(model, inputs, *args, **kwargs)
        output = {"logits": logits, "labels": labels}
        self._group.on_validation_step_end(self._model, inputs, output, loss, self._iteration)
        return result

    def _save_model(
        self, save: Callable[..., None], output_dir: Any = None, *args: Any, **kwargs: Any
    ) -> None:
        iteration, folder = self._iteration, LocalPath(output_dir or "")
        is_checkpoint = kwargs.get("_internal_call") and folder.name == f"checkpoint-{iteration}"
        result = self._group.run.result
        is_scored = is_checkpoint or self._validating
        which: Callable[[Any], bool] = result.is_saved if is_scored else result.is_final
        with self._pausing_validation():
            if is_checkpoint and self._session is not None:
                which = self._save_our_state(folder).__contains__
            with self._swapped(self._trainer.model, which):
                save(output_dir, *args, **kwargs)

    def _save_our_state(self, checkpoint: LocalPath) -> list[Average]:
        """Writes our part of a checkpoint. Returns the averages that the Trainer's is to hold."""
        self._saving_to = checkpoint
        self._start_save(self._iteration)
        state = self._gather_state([self._optimizer])
        # Its files may have other names, and lack tied ones, which an export must know.
        if "names" not in state:
            state["names"] = module_utils.first_names(module_utils.plain_state(self._model))
        averages = self._add_raw_weights(state)
        if self._trainer.args.save_only_model:
            if not averages:
                return []
            state = _base.only_the_result()
        folder, run = checkpoint / _FOLDER, self._group.run
        _storage.write_folder(state, folder, self._model, run, self._iteration)
        return averages

    @property
    def _optimizer(self) -> Any:
        """The trainer's optimizer, without accelerate's wrapper."""
        return getattr(self._trainer.optimizer, "optimizer", self._trainer.optimizer)

    @property
    def _iteration(self) -> int:
        return int(self._trainer.state.global_step)

    def _stop(self, iteration: int, requests: Requests) -> None:
        self._trainer.control.should_training_stop = True
        if self._group.run.loop.out_of_time:
            self._trainer.control.should_evaluate = False

    def _serve_save(self, iteration: int, requests: Requests) -> None:
        self._trainer.control.should_save = True
