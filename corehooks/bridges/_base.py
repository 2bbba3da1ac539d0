"""What all bridges share: the group, and the hooks that come together."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any, ClassVar, Generic, Literal

import torch

from corehooks._step.running_statistics import RunningStatistics
from corehooks._step.skipping import check_can_skip
from corehooks._step.stored_averages import is_of_ema_callback
from corehooks._torch import collectives, module_utils
from corehooks._torch.optimizers import is_ours, optimized_names
from corehooks.bridges._loggers import TrainersLoggers
from corehooks.bridges._pins import Keeping, Pins
from corehooks.bridges._saves import SaveTracker
from corehooks.core import _checks
from corehooks.core.protocols import B, M, Opt
from corehooks.ops._copy import copy_
from corehooks.run._batches import length_of
from corehooks.run._protocols import Average, OwnsWeights
from corehooks.run._stand_ins import ConstantSchedule, disabled_scaler
from corehooks.run.group import METRIC_HOOKS, CallbackGroup, Callbacks
from corehooks.run.run import Requests, Run
from corehooks.run.step import StepCheck

_STATE_VERSION = 1
STEP_HOOKS = (
    *("on_training_step_start", "on_training_step_batch_start"),
    *("on_training_step_batch_end", "on_training_step_end"),
)
FORWARD_HOOKS = ("on_before_forward", "on_after_forward")
BACKWARD_HOOKS = ("on_before_backward", "on_after_backward")
LOSS_HOOKS = (*BACKWARD_HOOKS, "on_check_step")
LOADING_HOOKS = ("on_before_dataloading", "on_after_dataloading")
OPTIMIZER_INIT_HOOKS = ("on_optimizer_init_start", "on_optimizer_init_end")
VALIDATION_STEP_HOOKS = ("on_validation_step_start", "on_validation_step_end")

Section = Literal["dataloading", "forward", "backward"]


class Bridge(Generic[M, B, Opt]):
    """Takes what `CallbackGroup` takes. The group is `bridge.callbacks`.

    The trainer's settings reach `run` before `on_train_start`. A `run` that you pass keeps its
    `logging_iter` and its `config`.
    """

    _HOST: ClassVar[str]
    _KEEPING: ClassVar[Keeping] = "copy"
    # A section that has begun, and whose end the trainer does not announce.
    _open_section: Section | None = None
    _losses: tuple[torch.Tensor, ...] = ()  # Of this step's micro-batches, for `on_check_step`.
    _statistics: RunningStatistics | None = None  # While it trains.

    def __init__(
        self,
        callbacks: Callbacks[M, B, Opt] = (),
        run: Run | None = None,
        require: type | None = None,
        *,
        hooks: type | None = None,
    ) -> None:
        self.callbacks: CallbackGroup[M, B, Opt] = CallbackGroup(
            callbacks, run, require, hooks=hooks
        )
        self._run_is_given = run is not None
        self._model: Any = None
        self._epoch: int | None = None
        self._stepping: tuple[Any, Any] | None = None  # The optimizer and the scheduler.
        self._session: ExitStack | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_saves"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        outdated = ("_saves", "_saved", "_pins")  # Releases pickled their finished saves.
        vars(self).update({name: value for name, value in state.items() if name not in outdated})

    def _stop(self, iteration: int, requests: Requests) -> None:
        """Has the trainer end after this step."""
        raise NotImplementedError

    def _serve_save(self, iteration: int, requests: Requests) -> None:
        """Has the trainer make the save that `_saves` has due, now or before its next step."""
        raise NotImplementedError

    @property
    def _group(self) -> CallbackGroup:
        return self.callbacks

    @functools.cached_property
    def _saves(self) -> SaveTracker:
        return SaveTracker(Pins(self._group, self._KEEPING))

    def _ema_callbacks(self) -> dict[str, OwnsWeights]:
        return {name: each for name, each in self._group.items() if isinstance(each, OwnsWeights)}

    def _load_averages(self, state: Mapping[str, Any] | None) -> None:
        """Loads the averages of weights that were loaded without the rest of their run.

        An average must not outlive its weights.
        """
        saved = self._group.states_for_scoring(state["callbacks"]["callbacks"] if state else {})
        for name, callback in self._ema_callbacks().items():
            callback.weights_loaded(self._model, saved.get(name))

    def _swapped(
        self, model: Any, which: Callable[[Average], bool]
    ) -> AbstractContextManager[None]:
        """A block in which the model has the averages that a method of `run.result` chooses."""
        return self._group.run.result.swapped(
            module_utils.unwrap(model), self._group.averages(), which
        )

    def _finish_loading(self) -> None:
        """Leaves the model the scored weights of a checkpoint that was not loaded to train on."""
        for average in self._group.averages():
            self._group.run.result.finish_loading(average)

    @contextmanager
    def _pausing_validation(self) -> Iterator[None]:
        """A block in which the model has its raw weights, for a save during a validation."""
        with ExitStack() as pauses:
            for callback in reversed(self._ema_callbacks().values()):
                pauses.enter_context(callback.pausing_validation(self._model))
            yield

    def _add_raw_weights(self, state: dict[str, Any]) -> list[Average]:
        """Adds the raw weights to the state, for a save whose own weights are the result.

        It returns the averages that are in that result.
        """
        averages = [self._ema_callbacks()[name].average() for name in state["result"]]
        if averages:
            state["raw"] = weights_of(averages)
        return averages

    def _put_back_raw_weights(self, state: Mapping[str, Any] | None) -> None:
        """Gives the model its raw weights, after the trainer has loaded the averages of a save.

        Training must not go on from the average.
        """
        if raw := state and state.get("raw"):
            live = module_utils.live_tensors(self._model)
            names = [name for name in raw if name in live and live[name].shape == raw[name].shape]
            copy_([live[name] for name in names], [raw[name] for name in names])

    def _put_back_unclaimed_raw_weights(self, state: Mapping[str, Any] | None) -> None:
        """Gives the model the raw weights that a callback saved which this run no longer has.

        In a checkpoint from after the end of a run, each callback has them in its own state.
        """
        saved = state["callbacks"].get("callbacks", {}) if state else {}
        for name, own in saved.items():
            if is_of_ema_callback(own) and name not in self._group:
                self._put_back_raw_weights(own)

    def _configure(self, logging_iter: Any, config: Any, **settings: Any) -> None:
        run = self._group.run
        if not self._run_is_given:
            run.logging_iter = max(1, int(logging_iter or run.logging_iter))
        if run.config is None:
            run.config = config
        for name, value in settings.items():
            setattr(run, name, value)

    def _has_listeners_for(self, *hooks: str) -> bool:
        """Whether a callback or the standard metrics need any of these hooks."""
        return self._group.has_listeners(*hooks, *METRIC_HOOKS)

    def _warn_of(self, *missing: str) -> None:
        """Names each hook that a callback needs, and that the host cannot fire."""
        self._group.warn_of_missing(missing, f"{self._HOST} cannot fire")

    def _begin(self, loggers: TrainersLoggers | None = None) -> ExitStack:
        """Opens a run. Whatever is wrapped through the result is undone at its end."""
        self._session = session = ExitStack()
        self._epoch = self._open_section = None
        self._losses = ()
        self._saves.reset()
        session.callback(self._group.run.drop_requests)
        self._group.trainers_loggers = loggers
        session.callback(setattr, self._group, "trainers_loggers", None)
        session.enter_context(self._group)
        self._group.trust_the_loop()
        return session

    def _end(self, error: BaseException | None = None) -> None:
        session, self._session, self._statistics = self._session, None, None
        if session is not None and error is not None:
            session.__exit__(type(error), error, error.__traceback__)
        elif session is not None:
            session.close()

    def _start_training(self, iteration: int) -> None:
        self._saves.pins.start(iteration)
        self._group.on_train_start(self._model, iteration)
        self._saves.pins.keep()
        self._statistics = RunningStatistics(self._model)

    def _start_epoch(self, epoch: int, iteration: int) -> None:
        if self._epoch is None:
            self._epoch = epoch
            self._group.on_epoch_start(self._model, epoch, iteration)

    def _end_epoch(self, iteration: int) -> None:
        epoch, self._epoch = self._epoch, None
        if epoch is not None:
            self._group.on_epoch_end(self._model, epoch, iteration)

    def _start_micro_batch(self, batch: Any, iteration: int) -> None:
        self._group.on_training_step_start(self._model, batch, iteration)
        self._group.on_training_step_batch_start(self._model, batch, iteration)

    def _before_backward(self, loss: Any, iteration: int) -> None:
        """Fires `on_before_backward`, with a loss that is neither scaled nor divided."""
        if self._group.has_listeners("on_check_step"):
            self._losses = (*self._losses, loss.detach().float())
        self._group.on_before_backward(self._model, loss, iteration)

    def _should_check_steps(self, optimizer: Any) -> bool:
        """Whether to fire `on_check_step`. Raises if it is needed, and steps cannot be skipped."""
        if not self._group.has_listeners("on_check_step"):
            return False
        try:
            check_can_skip(optimizer)
        except TypeError:
            if self._may_skip():
                raise
            return False
        return True

    def _may_skip(self) -> bool:
        return bool(self._group.callbacks_needing("on_check_step"))

    def _before_step(self, optimizer: Any, scheduler: Any, scaler: Any, iteration: int) -> None:
        losses, self._losses = self._losses, ()
        if losses and self._should_check_steps(optimizer):
            step = StepCheck(optimizer, torch.stack(losses).mean(), scaler)
            self._group.on_check_step(self._model, step, iteration)
        self._stepping = optimizer, scheduler or ConstantSchedule(optimizer)
        scaler = scaler or disabled_scaler()
        if self._statistics is not None:
            self._statistics.before_step(optimizer, scaler)
        self._group.on_before_optimizer_step(self._model, *self._stepping, scaler, iteration)

    def _after_step(self, iteration: int) -> None:
        stepping, self._stepping = self._stepping, None
        if stepping is not None:
            if self._statistics is not None:
                self._statistics.after_step()
            self._group.on_before_zero_grad(self._model, *stepping, iteration)

    def _record_deepspeeds_norm(self, engine: Any) -> None:
        """Records DeepSpeed's gradient norm, after its step.

        Only DeepSpeed sees all parts of the gradients.
        """
        if (found := engine.get_global_grad_norm()) is not None:
            norm = torch.as_tensor(found)  # That of a step that overflowed must not swamp the mean.
            self._group.run.record("optim/grad_norm", norm.nan_to_num(0, 0), norm.isfinite())

    def _end_validation(self, theirs: Mapping[str, Any], iteration: int) -> None:
        """Adds the host's own results to the metrics, for loggers and early stopping."""
        group, loggers = self._group, self._group.trainers_loggers
        for name, value in theirs.items() if group.logs_metrics else ():
            single = isinstance(value, int | float) or getattr(value, "shape", None) == ()
            # Our train/loss may just have been logged, and the host's is that of one batch.
            if single and name != "train/loss" and name not in group.metrics.store:
                group.metrics.store.record(name, value, reduce="last")
                loggers.theirs.add(name)
        group.on_validation_end(self._model, iteration)
        self._log_for_the_trainer(iteration)

    def _end_training(self, iteration: int) -> None:
        self._group.on_train_end(self._model, iteration)
        self._log_for_the_trainer(iteration)

    def _log_if_due(self, iteration: int) -> None:
        """Logs the recorded metrics for the trainer if this step is due. Call it after a poll."""
        run = self._group.run
        is_due = iteration % run.logging_iter == 0 or iteration == run.max_iter
        if is_due and run.loop.any_rank_records:
            self._log_for_the_trainer(iteration)

    def _log_for_the_trainer(self, iteration: int) -> None:
        """Logs the metrics for the trainer's own loggers, which is a collective.

        Where no callback takes the metrics, the group would not log them.
        """
        group = self._group
        if not group.logs_metrics and any(
            collectives.gather(group.run, group.metrics.store.names())
        ):
            group.metrics.log(iteration)

    def _close_section(self, section: Section, iteration: int) -> bool:
        """Fires the hook that ends this section, if it is open. Returns whether it was."""
        if self._open_section != section:
            return False
        self._open_section = None
        if section == "backward":
            self._group.on_after_backward(self._model, iteration)
        elif section == "forward":
            self._group.on_after_forward(iteration)
        else:
            self._group.on_after_dataloading(iteration)
        return True

    def _serve_requests(self, iteration: int) -> Requests:
        """Passes the callbacks' requests on to the trainer. A collective."""
        requests = self._group.run.poll()
        self._saves.pins.note_pinned()
        if requests.stop:
            self._stop(iteration, requests)
        if requests.checkpoint:
            self._saves.request(iteration, only_pinned=requests.only_pinned)
            self._serve_save(iteration, requests)
        return requests

    def _start_save(self, iteration: int, *, ephemeral: bool = False) -> None:
        self._saves.began(iteration, ephemeral=ephemeral)
        self._group.on_save_checkpoint_start(self._model, iteration)

    def _report_saves(self) -> None:
        """Fires the hook of each save that has finished, on the training thread."""
        for iteration, elapsed, path in self._saves.reports():
            self._group.run.last_checkpoint = path or self._group.run.last_checkpoint
            self._group.on_save_checkpoint_success(iteration, elapsed)

    def _gather_state(self, optimizers: Sequence[Any] = ()) -> dict[str, Any]:
        extras: dict[str, Any] = {}
        self._group.on_save_checkpoint(self._model, extras)
        state: dict[str, Any] = {"version": _STATE_VERSION, "extras": extras}
        state["callbacks"] = self._group.state_dict()
        state["result"] = self._group.run.result.describe(self._group.items())
        state["run"] = self._saves.pins.token
        if any(map(is_ours, optimizers)):  # So that an export can name the masters.
            tensors = module_utils.live_tensors(self._model)
            state["optimized"] = [optimized_names(optimizer, tensors) for optimizer in optimizers]
            state["names"] = module_utils.first_names(module_utils.plain_state(self._model))
        return state

    def _restore(
        self,
        state: Mapping[str, Any] | None,
        iteration: int,
        path: object,
        *,
        scoring: bool = False,
    ) -> None:
        """Loads the callbacks' state, and fires the load hooks around that."""
        state = state or _empty_state()
        _checks.state_version("a bridge's state", state, _STATE_VERSION)
        self._group.on_load_checkpoint_start(self._model)
        if scoring:
            self._group.load_for_scoring(state["callbacks"].get("callbacks", {}))
        else:
            self._group.load_state_dict(state["callbacks"])
        self._group.on_load_checkpoint(self._model, state["extras"])
        self._group.on_load_checkpoint_end(
            self._model, iteration, None if path is None else str(path)
        )
        self._saves.pins.restore(state, iteration, path)


def _empty_state() -> dict[str, Any]:
    return {"version": _STATE_VERSION, "callbacks": {"version": 1, "callbacks": {}}, "extras": {}}


def only_the_result() -> dict[str, Any]:
    """The state for a save of the weights alone, which says that those weights are averages."""
    return {**_empty_state(), "lacks_raw": True}


def weights_of(averages: Sequence[Average]) -> dict[str, torch.Tensor]:
    """The model's own tensors that these averages take the place of."""
    return {name: tensor for each in averages for name, tensor in each.weights().items()}


class Loaders:
    """Several validation loaders as the one that `on_validation_start` takes."""

    def __init__(self, loaders: list[Any], lengths: list[int | None] | None = None) -> None:
        self._loaders = loaders
        self._lengths = [length_of(loader) for loader in loaders] if lengths is None else lengths

    def __iter__(self) -> Iterator[Any]:
        return itertools.chain(*self._loaders)

    def __len__(self) -> int:
        if None in self._lengths:
            raise TypeError("One of these loaders has no length.")
        return sum(filter(None, self._lengths))
