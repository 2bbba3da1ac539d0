"""corehooks callbacks inside OLMo-core."""

from __future__ import annotations

import re
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

from olmo_core.train.callbacks import Callback, CheckpointerCallback, EvaluatorCallback
from olmo_core.train.train_module import TransformerTrainModule

from corehooks._step.skipping import expect_requests
from corehooks._storage.local import LocalPath
from corehooks._torch import module_utils
from corehooks._torch.optimizers import refuse_spikes_behind
from corehooks._torch.tensors import local
from corehooks.bridges import _base, _storage
from corehooks.bridges._base import Bridge, Loaders
from corehooks.bridges._wrapping import wrap
from corehooks.core.protocols import B, M, Opt
from corehooks.run._protocols import RanksCheckpoints
from corehooks.run.run import Requests

__all__ = ["OlmoBridge"]

_MICRO_BATCH_HOOKS = (*_base.STEP_HOOKS, *_base.FORWARD_HOOKS, *_base.LOSS_HOOKS)
# OLMo-core's checkpointer has 1, and must find the step finished.
_LOWEST_PRIORITY = 2
_ROTATES_IN_A_STORE = (
    "OLMo-core deletes old checkpoints from its store. Give its CheckpointerCallback "
    "max_checkpoints=None and no ephemeral_save_interval, or save to a file system."
)


class OlmoBridge(Bridge[M, B, Opt], Callback):  # type: ignore[misc]
    """`TrainerConfig(...).with_callback("corehooks", OlmoBridge([...]))`.

    The metrics are OLMo-core's, with ours among them, and are logged when and where it logs.
    """

    _HOST = "OLMo-core"
    _KEEPING = "link"  # It empties a checkpoint's folder before it saves there again.
    _loaded: dict[str, Any] | None = None
    _iteration = 0  # Its own counter is raised before the step.
    _micro_batch: tuple[Any, Any, Any] = (None, None, None)  # The batch, output and loss.
    _in_step = False
    __eq__, __hash__ = object.__eq__, object.__hash__  # Its base is a dataclass with no fields.

    @property
    def priority(self) -> float:
        """The highest priority that a callback gives as a plain number, and at least 2."""
        given = [getattr(each, "priority", 0) for each in self._group]
        return max([_LOWEST_PRIORITY, *(each for each in given if isinstance(each, int | float))])

    def post_attach(self) -> None:
        module = self.trainer.train_module
        if not (hasattr(module, "model") and hasattr(module, "optim")):
            raise TypeError(
                f"OlmoBridge needs one model and optimizer, which {type(module).__name__} lacks."
            )
        self._model = module_utils.unwrap(module.model)
        self._warn_of(*_base.OPTIMIZER_INIT_HOOKS)
        if not isinstance(module, TransformerTrainModule):
            if self._may_skip():
                raise TypeError(
                    f"on_check_step needs the loss, which a {type(module).__name__} does not "
                    "show. Remove that hook, or use a TransformerTrainModule."
                )
            self._warn_of(*_base.STEP_HOOKS[:2], *_base.FORWARD_HOOKS, *_base.BACKWARD_HOOKS)

    def state_dict(self) -> dict[str, Any]:
        return _storage.embeddable(self._gather_state(), self._group.run)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._loaded = _storage.shared_from_rank_0(state_dict, self._group.run)

    def post_checkpoint_loaded(self, path: Any) -> None:
        loaded, self._loaded = self._loaded, None
        if loaded is not None or self.step:
            self._restore(loaded, self.step, path)
        else:
            self._load_averages(None)

    def pre_train(self) -> None:
        trainer, module, session = self.trainer, self.trainer.train_module, self._begin()
        self._configure(trainer.metrics_collect_interval, None, max_iter=trainer.max_steps)
        self._group.send_metrics_to(self._record)
        for name in ("save_checkpoint", "save_checkpoint_async"):
            wrap(session, trainer, name, self._save)
        if isinstance(module, TransformerTrainModule) and self._has_listeners_for(
            *_MICRO_BATCH_HOOKS
        ):
            wrap(session, module, "model_forward", self._forward)
        for callback in trainer.callbacks.values():
            if isinstance(callback, EvaluatorCallback):
                wrap(session, callback, "perform_eval", partial(self._evaluate, callback))
        self._should_check_steps(module.optim)
        expect_requests(module.optim)
        if getattr(module, "max_grad_norm", None) is not None:
            refuse_spikes_behind("OLMo-core", module.optim, "Leave its max_grad_norm at None")
        self._group.run.loop.cannot_keep = (
            _ROTATES_IN_A_STORE if self._rotates_in_a_store() else None
        )
        self._start_training(self.step)
        self._serve_requests(self.step)

    def pre_epoch(self) -> None:
        self._start_epoch(self.trainer.epoch - 1, self.step)

    def pre_load_batch(self) -> None:
        # Only now is it sure that the checkpointer will not save this step as the last.
        self._save_if_due()
        if self._open_section != "dataloading":  # Else the last fetch found the epoch's end.
            self._open_section = "dataloading"
            self._group.on_before_dataloading(self.step)

    def pre_step(self, batch: dict[str, Any]) -> None:
        self._iteration, self._micro_batch = self.step - 1, (batch, {}, None)
        self._close_section("dataloading", self._iteration)
        self._in_step = True  # The dry run and evaluation call model_forward too.

    def pre_optim_step(self) -> None:
        self._close_section("backward", self._iteration)
        self._in_step = False
        self._before_step(self.trainer.train_module.optim, None, None, self._iteration)

    def post_train_batch(self) -> None:
        group, self._in_step = self._group, False
        self._group.metrics.record_rates(self.trainer.train_module.optim)  # Set within the step.
        self._after_step(self._iteration)
        group.on_training_step_batch_end(self._model, *self._micro_batch, self._iteration)
        group.on_training_step_end(self._model, *self._micro_batch, self.step)
        self._report_saves()
        self._serve_requests(self.step)

    def post_epoch(self) -> None:
        self._end_epoch(self.step)

    def pre_log_metrics(self, step: int, metrics: dict[str, float]) -> None:
        self._group.on_before_log_metrics(metrics, step)

    def log_metrics(self, step: int, metrics: dict[str, float]) -> None:
        self._group.on_log_metrics({"iteration": step, **metrics}, step)

    def post_checkpoint_saved(self, path: Any) -> None:
        if found := re.search(r"(\d+)/?$", str(path)):
            self._saves.finished(int(found[1]), path)

    def post_train(self) -> None:
        self._close_section("dataloading", self.step)
        self._group.metrics.log(self.step)
        if self.trainer.no_checkpoints or not any(saver.enabled for saver in self._savers()):
            self._save_if_due()

    def on_error(self, exc: BaseException) -> None:
        self._group.send_metrics_to(None)
        self._end(exc)

    def close(self) -> None:
        # Not in post_train, after which the last evaluation and save are still to come.
        if self._session is None:
            return
        try:
            self._group.send_metrics_to(None)
            self._report_saves()
            self._end_epoch(self.step)
            self._group.on_train_end(self._model, self.step)
        except BaseException as error:
            self._end(error)
            raise
        self._end()

    def _record(self, metrics: dict[str, float]) -> None:
        for name, value in metrics.items():
            self.trainer.record_metric(name, value)

    def _forward(self, forward: Callable[..., Any], input_ids: Any, **kwargs: Any) -> Any:
        if not self._in_step:
            return forward(input_ids, **kwargs)
        group, iteration = self._group, self._iteration
        if self._close_section("backward", iteration):  # That micro-batch was not the last.
            group.on_training_step_batch_end(self._model, *self._micro_batch, iteration)
        batch = {"input_ids": input_ids, **kwargs}
        self._start_micro_batch(batch, iteration)
        group.on_before_forward(iteration)
        output = forward(**batch)
        group.on_after_forward(iteration)
        # It comes as a sum that is divided by the tokens of the whole window.
        loss = local(output.loss) * batch["loss_div_factor"] / self._tokens(batch["labels"])
        self._before_backward(loss, iteration)
        self._micro_batch, self._open_section = (batch, {}, loss.detach()), "backward"
        return output

    def _tokens(self, labels: Any) -> Any:
        """Counts the labelled tokens on the labels' device, as a copy to a GPU would wait."""
        counted = labels != self.trainer.train_module.label_ignore_index
        return counted.sum().clamp(min=1)

    def _evaluate(
        self, callback: Any, evaluate: Callable[..., None], *args: Any, **kwargs: Any
    ) -> None:
        if self._group.run.loop.out_of_time:
            return
        if str(args[0] if args else kwargs.get("prefix")).endswith("merged"):
            evaluate(*args, **kwargs)  # The model merger scores its own average, and not ours.
            return
        loader = Loaders(callback.evaluators, [each.total_batches for each in callback.evaluators])
        with ExitStack() as stack:
            wrap(stack, self.trainer.train_module, "eval_batch", self._evaluate_batch)
            self._group.on_validation_start(self._model, loader, self.step)
            evaluate(*args, **kwargs)
        self._group.on_validation_end(self._model, self.step)
        if any(isinstance(each, RanksCheckpoints) for each in self._group):
            # It must hear the score while these weights are still there to be saved.
            self.trainer._log_metrics()
            self.trainer._join_bookkeeping_ops()
        self._serve_requests(self.step)

    def _evaluate_batch(self, evaluate: Callable[..., Any], batch: Any, labels: Any) -> Any:
        self._group.on_validation_step_start(self._model, batch, self.step)
        seen = dict(batch)  # The train module takes entries out of it.
        output = evaluate(batch, labels=labels)
        loss = local(output.ce_loss).sum() / self._tokens(labels)
        self._group.on_validation_step_end(self._model, seen, output._asdict(), loss, self.step)
        return output

    def _save(self, save: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        ephemeral = bool(args[0] if args else kwargs.get("ephemeral"))
        try:
            self._report_saves()
            self._start_save(self.step, ephemeral=ephemeral)
            result = save(*args, **kwargs)
            self._group.on_save_checkpoint_end(self._model, self.step)
            self._report_saves()
        except BaseException as error:
            self.on_error(error)  # OLMo-core would not, for the save after training.
            raise
        self._saves.reusable_as(str(result[0] if isinstance(result, tuple) else result))
        return result

    def _savers(self) -> list[Any]:
        return [c for c in self.trainer.callbacks.values() if isinstance(c, CheckpointerCallback)]

    def _rotates_in_a_store(self) -> bool:
        return "://" in str(self.trainer.save_folder) and any(
            saver.enabled and (saver.max_checkpoints or saver.ephemeral_save_interval)
            for saver in self._savers()
        )

    def _save_if_due(self) -> None:
        if self._saves.due and not self._saves.path_of(self.step):
            path = str(self.trainer.save_checkpoint())
            if self._saves.only_pinned and "://" not in path:
                self._saves.pins.spare[self.step] = LocalPath(path)

    def _stop(self, iteration: int, requests: Requests) -> None:
        self.trainer.cancel_run("a corehooks callback asked to stop", no_sync=True)

    def _serve_save(self, iteration: int, requests: Requests) -> None:
        """Pins this step's save, if there is one. One that is due waits for `pre_load_batch`."""
        if (path := self._saves.path_of(iteration)) and iteration in self._group.run.kept:
            # It validates after it saves, and a resume from that save must find it pinned.
            for saver in self._savers():
                saver._await_last_checkpoint()
            self._saves.pins.saved(iteration, path)

    def _serve_requests(self, iteration: int) -> Requests:
        requests = super()._serve_requests(iteration)
        if requests.ephemeral_blocked:
            self.block_ephemeral_checkpoints()
        else:
            self.unblock_ephemeral_checkpoints()
        return requests
