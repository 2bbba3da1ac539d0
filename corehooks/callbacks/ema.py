"""Keeps an EMA in step with the optimizer, and validates with it."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, Literal

import torch
from torch import nn

from corehooks._compat import upgrades
from corehooks._step.stored_averages import is_of_ema_callback
from corehooks._torch.optimizers import fusing_optimizer
from corehooks.callbacks import _ema_settings, _fusing, _priorities, _steps
from corehooks.callbacks._attached import Attached
from corehooks.callbacks._ema_lifecycle import (
    Averaging,
    Lifecycle,
    Loaded,
    Stage,
    ValidationSwap,
    Waiting,
    stage_in,
)
from corehooks.callbacks._ema_settings import Settings
from corehooks.core import _checks
from corehooks.ema._raw_weights import RawWeights
from corehooks.ema.average import EMA
from corehooks.ema.decay import DEFAULT_DECAY, Decay, as_decays
from corehooks.run.run import Run

_STATE_VERSION = 2  # Only state with "raw" needs that, so any other is written as 1.
_PICKLE_VERSION = 3
_OWN_ATTRIBUTES = {"_settings", "_life", "_counter", "_validation", "_has_started", "_idle_since"}


class EMACallback(Attached):
    """Keeps an `EMA` of the model, and validates with it.

    The average starts as a copy of the weights that step `start_iter` begins with. It is updated
    after every `update_iter` steps of the optimizers that hold its weights, with the product of
    their decays. Skipped steps do not count. `decay`, `buffers`, `exclude`, `device` and
    `skip_nonfinite` are those of `EMA`.

    Args:
        validate_with: The index of the average to validate with, or None for the raw weights.
        backup_device: Where the raw weights wait during validation. By default, on the CPU.
        side_stream: With `device="cpu"`, copy the parameters out while the next forward pass
            runs. This assumes that only the optimizer's step writes to them: no clamp, no forced
            normalisation, no load.
        apply_at_end: By default, checkpoints give the average that validation uses, and the model
            ends with it, unless it is still more than half its starting copy. With True the model
            ends with it in any case. False keeps the raw weights everywhere but in a validation.
        start_from: What `EMA.load_average` takes. A resume wins over it.
        start_steps: The steps that `start_from` has seen, if it does not say.
        fuse: Update inside the pass of one of our optimizers, which is faster. The average then
            misses whatever writes the weights after the step, such as a clamp. By default, only
            under our `Trainer`, and only if no hook or callback of yours runs in between.
    """

    needed_hooks: tuple[str, ...] = ("on_before_zero_grad",)
    optional_hooks = ("on_training_step_start", "on_before_optimizer_step", "on_error")

    def __init__(
        self,
        decay: Decay | Sequence[Decay] = DEFAULT_DECAY,
        update_iter: int = 1,
        start_iter: int = 0,
        *,
        buffers: Literal["copy", "average"] = "copy",
        exclude: str | Iterable[str] = (),
        device: torch.device | str | None = None,
        skip_nonfinite: bool = False,
        validate_with: int | None = 0,
        backup_device: torch.device | str | None = None,
        side_stream: bool = False,
        apply_at_end: bool | None = None,
        start_from: Any = None,
        start_steps: int | None = None,
        fuse: bool | None = None,
    ) -> None:
        Attached.__init__(self)
        _checks.choice("buffers", buffers, ("copy", "average"))
        decays, start_steps = (
            as_decays(decay),
            _checks.optional_count("start_steps", start_steps, 0),
        )
        if (_checks.optional_count("validate_with", validate_with, 0) or 0) >= len(decays):
            raise ValueError(
                f"validate_with is {validate_with}, but there are {len(decays)} averages."
            )
        settings = Settings(
            decays=decays,
            ema_options={
                "buffers": buffers,
                "exclude": [exclude] if isinstance(exclude, str) else list(exclude or ()),
                "device": None if device is None else torch.device(device),
                "skip_nonfinite": _checks.flag("skip_nonfinite", skip_nonfinite),
            },
            update_iter=_checks.count("update_iter", update_iter),
            start_iter=_checks.count("start_iter", start_iter, 0),
            validate_with=_checks.optional_count("validate_with", validate_with, 0),
            backup_device=None if backup_device is None else torch.device(backup_device),
            side_stream=_checks.flag("side_stream", side_stream),
            apply_at_end=_checks.optional_flag("apply_at_end", apply_at_end),
            fuse=_checks.optional_flag("fuse", fuse),
            start_from=None if start_from is None else (start_from, start_steps),
        )
        self._set_up(settings, Waiting(may_preview=True))
        self.priority: dict[str, float] = {
            "on_load_checkpoint_end": _priorities.EMA_UPDATE,
            "on_train_start": _priorities.EMA_UPDATE,
            "on_before_optimizer_step": _priorities.EMA_ARM,
            "on_before_zero_grad": _priorities.EMA_UPDATE,
            "on_validation_start": _priorities.EMA_SWAP_IN,
            "on_validation_end": _priorities.EMA_SWAP_OUT,
            "on_train_end": _priorities.EMA_UPDATE,
            "on_error": _priorities.EMA_SWAP_IN,  # Whoever saves on an error gets the raw weights.
            "on_app_end": _priorities.EMA_SWAP_IN,
        }

    def _set_up(self, settings: Settings, stage: Stage) -> None:
        self._settings, self._life = settings, Lifecycle(settings, stage)
        self._counter = _steps.StepCounter(settings.update_iter)
        self._validation = ValidationSwap(self._life)
        self._has_started = False
        self._idle_since: int | None = None  # The start of a run that has counted no step yet.

    @property
    def ema(self) -> EMA:
        """The average, from `on_train_start` or `start_iter` on."""
        if (ema := self._life.ema) is not None:
            return ema
        message = (
            f"There is no average until training has reached iteration {self._settings.start_iter}."
        )
        if not self._has_started:
            message += (
                " This EMACallback has seen no training start. If it was built a second time, as "
                "for a config's `${name}`, take the run's own with run.find(EMACallback)."
            )
        raise RuntimeError(message)

    def on_load_checkpoint_start(self, model: nn.Module) -> None:
        if self._life.averages_another(model):  # The state that follows is not the earlier model's.
            self._drop_average()

    def on_load_checkpoint_end(
        self, model: nn.Module, iteration: int = 0, checkpoint_path: str | None = None
    ) -> None:
        self._idle_since = None
        if (ema := self._life.bind(model)) is not None:
            steps = ema.steps + self._counter.pending
            _ema_settings.warn_if_it_began_early(self._settings.start_iter, iteration, steps)

    def on_train_start(self, model: nn.Module, iteration: int = 0) -> None:
        life = self._life
        self._has_started, self._idle_since = True, iteration
        self._check_neighbours()
        if iteration == 0 and life.was_left_with_other_weights(model, self._run):
            self._drop_average()  # A new run, as for the next fold.
        if life.averages_another(model):
            raise RuntimeError("This EMACallback averages another model. Make a new one for each.")
        if life.bind(model) is None and not life.start_if_due(model, iteration):
            life.check_before_waiting(model)
        life.begin_training()
        self._counter.await_first_step(life.ema)

    def on_training_step_start(self, model: nn.Module, data: Any, iteration: int = 0) -> None:
        self._counter.before_forward()

    def on_before_optimizer_step(
        self, model: nn.Module, optimizer: Any, scheduler: Any, grad_scaler: Any, iteration: int = 0
    ) -> None:
        life, fuse = self._life, self._settings.fuse
        if life.is_training:
            life.start_if_due(model, iteration)  # Lazy layers have their values only now.
        if life.ema is not None and life.raw is not None:  # Only now is the optimizer known.
            life.raw.put_back_masters(life.ema, optimizer)

        def fuses() -> bool:
            if fuse is False or fusing_optimizer(self.ema.optimizer) is None:
                return False
            steppers = optimizer, scheduler, grad_scaler
            return fuse or _fusing.nothing_runs_in_between(self, self._run, *steppers)

        self._counter.before_step(life.ema, optimizer, grad_scaler, fuses)

    # Not in on_training_step_end: Cosmos saves before that, and would save a stale average.
    def on_before_zero_grad(
        self, model: nn.Module, optimizer: Any, scheduler: Any, iteration: int = 0
    ) -> None:
        ema = self._life.bind(model)
        self._life.forget_raw_weights()
        if stepped := self._counter.after_step(ema, optimizer):
            self._idle_since = None
        if self._life.start_if_due(model, iteration + 1, stepped):
            self._counter.await_first_step(self._life.ema)

    def on_validation_start(
        self, model: nn.Module, dataloader_val: Any, iteration: int = 0
    ) -> None:
        self._check_neighbours()
        self._validation.end()
        self._life.bind(model)
        if self._run.result.is_scored(self._life):
            self._run.result.refuse_nan(self._life)
            self._validation.begin(model)

    def on_validation_end(self, model: nn.Module, iteration: int = 0) -> None:
        self._validation.end()

    def on_train_end(self, model: nn.Module, iteration: int = 0) -> None:
        life = self._life
        life.end_training()
        is_idle = self._idle_since is not None and iteration > self._idle_since
        if is_idle and not (life.ema and life.ema.tracked.weights_equal(0)):
            raise RuntimeError(
                "EMACallback never updated: the loop does not fire on_before_zero_grad, or no "
                "optimizer that stepped holds any of the weights that it averages. If yours steps "
                "copies of them, use MasterWeightOptimizer, or call EMA.update() yourself."
            )
        self._run.result.finish(life)

    def on_error(self, error: BaseException, iteration: int = 0) -> None:
        self._counter.close()
        self._validation.end()

    def on_app_end(self) -> None:
        self._counter.close()
        self._validation.end()
        self._life.end_training()

    def state_dict(self) -> dict[str, Any]:
        """The EMA's state as "ema", and the steps since its last update."""
        life, pending = self._life, self._counter.pending
        life.follow_the_model()
        loaded = life.stage.state if isinstance(life.stage, Loaded) else None
        ema = loaded if life.ema is None else life.ema.state_dict()
        state = {"version": 1, "pending_steps": pending, "ema": ema}
        if ema is None and (count := len(self._settings.decays)) > 1:
            state["unstarted"] = count  # So that an export can number later ones.
        if ema is not None and self._counter.has_begun and not (ema["num_updates"] or pending):
            state["has_begun"] = True  # All of its steps were skipped.
        return state | ({"version": 2, "raw": life.raw.tensors} if life.raw else {})

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Loads the state of `state_dict`, which may come before the model does."""
        _checks.state_version("an EMACallback's state", state, _STATE_VERSION)
        if not is_of_ema_callback(state):
            raise ValueError("This is not an EMACallback's state. Load an EMA's through .ema.")
        if state.get("ema") is None:
            self._drop_average()
        else:
            self._life.load(
                state["ema"], RawWeights(dict(state["raw"])) if "raw" in state else None
            )
        self._count_from(state)

    # What a bridge may ask, and SamplingCallback.

    def average(self) -> Lifecycle:
        """The average as `Result` sees it."""
        return self._life

    def weights_loaded(self, model: nn.Module, state: Mapping[str, Any] | None) -> None:
        """Takes the average of weights that were loaded without the rest of their run.

        `state` is this callback's, another library's to start from, or None.
        """
        self.on_load_checkpoint_start(model)
        if state is None:
            self._drop_average()
        elif is_of_ema_callback(state):
            self.load_state_dict(state)
            self._life.bind(model)
        else:
            self._settings.start_from = state, None

    def check_optimizers(self, model: nn.Module, optimizers: Sequence[Any]) -> None:
        """Raises if it averages the weights of several of a trainer's optimizers."""
        _steps.refuse_several(model, self._settings.ema_options["exclude"], optimizers)

    def swaps(self, model: nn.Module) -> list[AbstractContextManager[None] | None]:
        """For each average, a block that swaps it in, or None until it has been updated."""
        indices, is_updated = range(len(self._settings.decays)), self._life.parameter_ids()
        return [self._life.swapped(model, index) if is_updated else None for index in indices]

    def pausing_validation(self, model: nn.Module) -> AbstractContextManager[None]:
        """A block without the average that a validation has swapped in."""
        return self._validation.paused(model)

    def forget_run(self) -> None:
        self._drop_average()
        self._settings.keeps_start_from = True

    def __getstate__(self) -> dict[str, Any]:
        stage, raw = self._life.stage, self._life.raw
        return {
            "pickle_version": _PICKLE_VERSION,
            **vars(self._settings),
            "ema": self._life.ema,
            "loaded": stage.state if isinstance(stage, Loaded) else None,
            "raw": None if raw is None else (raw.tensors, raw.is_back),
            "may_preview": isinstance(stage, Waiting) and stage.may_preview,
            "left_with": stage.left_with if isinstance(stage, Averaging) else None,
            "was_passed_over": isinstance(stage, Averaging) and stage.was_passed_over,
            "pending_steps": self._counter.pending,
            "has_begun": self._counter.has_begun,
            "has_started": self._has_started,
            "idle_since": self._idle_since,
            "attributes": {k: v for k, v in vars(self).items() if k not in _OWN_ATTRIBUTES},
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "pickle_version" not in state:
            state = upgrades.upgrade_ema_callback(state)
        version = {"version": state["pickle_version"]}
        _checks.state_version("a pickled EMACallback", version, _PICKLE_VERSION)
        vars(self).update({"_run": Run(), **state["attributes"]})
        if isinstance(self.priority, dict):  # Earlier releases swapped out before the metrics.
            self.priority["on_validation_end"] = _priorities.EMA_SWAP_OUT
        names = (field.name for field in dataclasses.fields(Settings))
        self._set_up(Settings(**{n: state[n] for n in names if n in state}), stage_in(state))
        self._has_started, self._idle_since = state["has_started"], state["idle_since"]
        self._count_from(state)

    def _count_from(self, state: Mapping[str, Any]) -> None:
        self._counter.close()
        pending, has_begun = int(state.get("pending_steps", 0)), state.get("has_begun", False)
        self._counter = _steps.StepCounter(self._settings.update_iter, pending, has_begun=has_begun)

    def _drop_average(self) -> None:
        self._count_from({})
        self._validation.end()
        self._life.stage = Waiting()

    def _check_neighbours(self) -> None:
        if self._settings.validate_with is not None and (theirs := self._run.loop.trainers_average):
            raise ValueError(
                f"{theirs} and EMACallback would both put their average into the model to "
                "validate. Switch one off, or pass EMACallback(validate_with=None)."
            )
        others = (each for each in self._run.callbacks if isinstance(each, EMACallback))
        _ema_settings.check_one_result([each.average().settings for each in others])
