"""Keeps an EMA in step with the optimizer, and validates with it."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence, Set
from contextlib import AbstractContextManager, ExitStack, contextmanager
from itertools import takewhile
from typing import Any, Literal

import torch
from torch import nn

from corehooks._compat import upgrades
from corehooks._torch import _modules
from corehooks._torch._optimizers import fusing_optimizer, rest, resting
from corehooks._torch._skipping import StepWatch, UnlessSkipped, any_of
from corehooks._torch._stored_averages import is_of_ema_callback
from corehooks.callbacks import _ema_settings, _fusing, _priorities, _steps
from corehooks.callbacks._attached import Attached
from corehooks.core import _checks
from corehooks.ema import _importers
from corehooks.ema._entries import check_patterns
from corehooks.ema._raw_weights import RawWeights
from corehooks.ema.average import EMA
from corehooks.ema.decay import DEFAULT_DECAY, Decay, as_decays
from corehooks.run.run import Run

_STATE_VERSION = 2  # Only state with "raw" needs that, so any other is written as 1.
_PICKLE_VERSION = 3
# The attributes that a pickle holds as they are, each under its name without the underscore.
_PICKLED = (
    *("decays", "ema_options", "update_iter", "start_iter", "validate_with", "side_stream"),
    *("apply_at_end", "fuse", "start_from", "keeps_start_from", "ema", "loaded", "backup_device"),
    *("may_preview", "has_started", "idle_since"),
)
_NOT_PICKLED = (
    "raw",
    "pending_steps",
    "watches",
    "fused_update",
    "validation",
    "turns",
    "first_step",
    "is_training",
)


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
        apply_at_end: By default, the model ends with the average that validation uses. With False
            it keeps its raw weights. Training goes on from those either way.
        start_from: What `EMA.load_average` takes. A resume wins over it.
        start_steps: The steps that `start_from` has seen, if it does not say.
        fuse: Update inside the pass of one of our optimizers, which is faster. The average then
            misses whatever writes the weights after the step, such as a clamp. By default, only
            under our `Trainer`, and only if no hook or callback of yours runs in between.
    """

    needed_hooks: tuple[str, ...] = ("on_before_zero_grad",)
    optional_hooks = ("on_training_step_start", "on_error")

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
        self._decays = as_decays(decay)
        self._ema_options: dict[str, Any] = {
            "buffers": buffers,
            "exclude": [exclude] if isinstance(exclude, str) else list(exclude or ()),
            "device": None if device is None else torch.device(device),
            "skip_nonfinite": _checks.flag("skip_nonfinite", skip_nonfinite),
        }
        self._update_iter = _checks.count("update_iter", update_iter)
        self._start_iter = _checks.count("start_iter", start_iter, 0)
        self._validate_with = _checks.optional_count("validate_with", validate_with, 0)
        if (self._validate_with or 0) >= len(self._decays):
            raise ValueError(
                f"validate_with is {validate_with}, but there are {len(self._decays)} averages."
            )
        self._side_stream = _checks.flag("side_stream", side_stream)
        self._apply_at_end = _checks.optional_flag("apply_at_end", apply_at_end)
        self._fuse = _checks.optional_flag("fuse", fuse)
        start_steps = _checks.optional_count("start_steps", start_steps, 0)
        self._start_from = None if start_from is None else (start_from, start_steps)
        # It is let go once it is used, unless new models keep coming, as in a search.
        self._keeps_start_from = False
        self._may_preview = True  # A validation before any training scores `start_from`.
        self._ema: EMA | None = None
        self._loaded: Mapping[str, Any] | None = None  # An EMA's state that came before the model.
        self._raw: RawWeights | None = None  # While `apply_at_end` has put the average in.
        self._has_started = False
        self._idle_since: int | None = None  # The start of a run that has counted no step yet.
        self._backup_device = None if backup_device is None else torch.device(backup_device)
        self._set_up_step(pending_steps=0)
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

    def _set_up_step(self, pending_steps: int) -> None:
        self._pending_steps = UnlessSkipped(pending_steps)  # Those since the last update.
        self._watches: list[StepWatch] = []  # One for each optimizer of the step that is under way.
        self._fused_update: ExitStack | None = None
        self._validation = ExitStack()
        self._turns = _steps.Turns()
        self._is_training = False
        self._first_step: _steps.FirstStep | None = None  # While a new average awaits it.

    @property
    def ema(self) -> EMA:
        """The average, from `on_train_start` or `start_iter` on."""
        if self._ema is not None:
            return self._ema
        fix = ""
        if not self._has_started:
            fix = (
                " This EMACallback has seen no training start. If it was built a second time, as "
                "for a config's `${name}`, take the run's own with run.find(EMACallback)."
            )
        raise RuntimeError(
            f"There is no average until training has reached iteration {self._start_iter}.{fix}"
        )

    def on_load_checkpoint_start(self, model: nn.Module) -> None:
        if self._averages_another(model):  # The state that follows is not the earlier model's.
            self._drop_average()

    def on_load_checkpoint_end(
        self, model: nn.Module, iteration: int = 0, checkpoint_path: str | None = None
    ) -> None:
        self._idle_since = None
        self._bind_loaded_state(model)
        if self._ema is not None:
            steps = self._ema.steps + self._pending_steps.value
            _ema_settings.warn_if_it_began_early(self._start_iter, iteration, steps)

    def on_train_start(self, model: nn.Module, iteration: int = 0) -> None:
        self._has_started, self._is_training, self._idle_since = True, True, iteration
        self._check_neighbours()
        if self._averages_another(model):
            raise RuntimeError("This EMACallback averages another model. Make a new one for each.")
        self._bind_loaded_state(model)
        self._may_preview = False
        if self._ema is None and iteration >= self._start_iter:
            self._start(model, iteration)
        elif self._ema is None:  # Now, rather than hours later.
            check_patterns(model, self._ema_options["exclude"])
            if self._start_from is not None:
                _importers.check_source(model, self._start_from[0], self._ema_options["exclude"])
        if self._raw and self._ema and not self._raw.is_back:
            self._raw.put_back(self._ema)
            if not self._raw.is_back:  # Other weights have been loaded, and those train on.
                self._raw = None
        self._await_first_step()

    def on_training_step_start(self, model: nn.Module, data: Any, iteration: int = 0) -> None:
        if self._first_step is not None:
            self._first_step.copy_weights()  # A teacher may run in the forward pass.

    def on_before_optimizer_step(
        self, model: nn.Module, optimizer: Any, scheduler: Any, grad_scaler: Any, iteration: int = 0
    ) -> None:
        self._watches.append(StepWatch(optimizer, grad_scaler))
        if (ema := self._ema) is None:
            return
        if self._raw:  # Only now is the optimizer known.
            self._raw.put_back_masters(ema, optimizer)
        if self._fused_update is not None or not self._trains_the_average(optimizer):
            return
        # The average follows the masters of the last step's optimizers, and now of this one too.
        known = ema.optimizer if isinstance(ema.optimizer, list) else []
        ema.optimizer = known if any(each is optimizer for each in known) else [*known, optimizer]
        if self._first_step is not None:
            self._first_step.begins(optimizer)
        ema.before_step()
        steps = self._pending_steps.value + 1
        if steps >= self._update_iter and self._fuses(optimizer, scheduler, grad_scaler):
            self._fused_update = ExitStack()
            self._fused_update.enter_context(ema.fused_update(steps))

    # Not in on_training_step_end: Cosmos saves before that, and would save a stale average.
    def on_before_zero_grad(
        self, model: nn.Module, optimizer: Any, scheduler: Any, iteration: int = 0
    ) -> None:
        self._raw = None
        self._bind_loaded_state(model)
        watches = self._watches or [StepWatch(optimizer)]  # A loop may fire this hook alone.
        try:
            if watches := [each for each in watches if self._trains_the_average(each.optimizer)]:
                self._idle_since = None
                self._count_step(watches)
        finally:
            self._end_step()
        if self._ema is None and iteration + 1 >= self._start_iter:
            self._start(model, iteration + 1, [watch.optimizer for watch in watches])
            self._await_first_step()

    def on_validation_start(
        self, model: nn.Module, dataloader_val: Any, iteration: int = 0
    ) -> None:
        self._check_neighbours()
        self._validation.close()
        self._swap_in(model, self._validation)

    def on_validation_end(self, model: nn.Module, iteration: int = 0) -> None:
        self._validation.close()

    def on_train_end(self, model: nn.Module, iteration: int = 0) -> None:
        self._is_training = False
        is_idle = self._idle_since is not None and iteration > self._idle_since
        if is_idle and not (self._ema and self._ema.tracked.weights_equal(0)):
            raise RuntimeError(
                "EMACallback never updated: the loop does not fire on_before_zero_grad, or no "
                "optimizer that stepped holds any of the weights that it averages. If yours steps "
                "copies of them, use MasterWeightOptimizer, or call EMA.update() yourself."
            )
        self.finish(model)

    def on_error(self, error: BaseException, iteration: int = 0) -> None:
        self.on_app_end()

    def on_app_end(self) -> None:
        self._is_training = False
        self._close()

    def state_dict(self) -> dict[str, Any]:
        """The EMA's state as "ema", and the steps since its last update."""
        self._follow_the_model()
        ema = self._loaded if self._ema is None else self._ema.state_dict()
        state = {"version": 1, "pending_steps": self._pending_steps.value, "ema": ema}
        if ema is None and len(self._decays) > 1:  # So that an export can number later ones.
            state["unstarted"] = len(self._decays)
        return state | ({"version": 2, "raw": self._raw.tensors} if self._raw else {})

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Loads the state of `state_dict`, which may come before the model does."""
        _checks.state_version("an EMACallback's state", state, _STATE_VERSION)
        if not is_of_ema_callback(state):
            raise ValueError("This is not an EMACallback's state. Load an EMA's through .ema.")
        saved = state.get("ema")
        if saved is None:
            self._drop_average()
        else:
            _ema_settings.check_count(saved, len(self._decays))
            if self._ema is None:
                self._loaded = saved
            else:
                self._ema.load_state_dict(_ema_settings.fit_to_exclude(saved, self._ema.tracked))
        self._raw = RawWeights(dict(state["raw"])) if "raw" in state else None
        self._end_step()
        self._pending_steps.set(int(state["pending_steps"]))

    def __corehooks_reset__(self) -> None:
        self._drop_average()
        self._keeps_start_from = True

    def __getstate__(self) -> dict[str, Any]:
        own = {f"_{name}" for name in (*_PICKLED, *_NOT_PICKLED)}
        return {
            "pickle_version": _PICKLE_VERSION,
            **{name: getattr(self, f"_{name}") for name in _PICKLED},
            "pending_steps": self._pending_steps.value,
            "raw": None if self._raw is None else (self._raw.tensors, self._raw.is_back),
            "attributes": {name: value for name, value in vars(self).items() if name not in own},
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "pickle_version" not in state:
            state = upgrades.upgrade_ema_callback(state)
        version = {"version": state["pickle_version"]}
        _checks.state_version("a pickled EMACallback", version, _PICKLE_VERSION)
        vars(self).update({"_run": Run(), **state["attributes"]})
        vars(self).update({f"_{name}": state[name] for name in _PICKLED})
        self._raw = None if state["raw"] is None else RawWeights(*state["raw"])
        self._set_up_step(state["pending_steps"])

    # What a bridge may ask, and SamplingCallback.

    def weights_loaded(self, model: nn.Module, state: Mapping[str, Any] | None) -> None:
        """Takes the average of weights that were loaded without the rest of their run.

        `state` is this callback's, another library's to start from, or None.
        """
        self.on_load_checkpoint_start(model)
        if state is None:
            self._drop_average()
        elif is_of_ema_callback(state):
            self.load_state_dict(state)
            self._bind_loaded_state(model)
        else:
            self._start_from = state, None

    @contextmanager
    def scoring(self, model: nn.Module, *, as_result: bool = False) -> Iterator[None]:
        """Swaps in what validation would, for a use that fires no validation hooks.

        With `as_result`, it does so only if the model is to end with that, and has not yet.
        """
        self._bind_loaded_state(model)
        with ExitStack() as swaps:
            if not as_result or (self._ends_in_the_model() and not self._is_applied()):
                self._swap_in(model, swaps)
            yield

    def finish(self, model: nn.Module) -> None:
        """Does what `apply_at_end` asks, unless that has been done."""
        self._bind_loaded_state(model)
        if self._ema is None or not self._ema.num_updates or self._is_applied():
            return
        if self._ends_in_the_model():
            rest(self._ema.optimizer)  # Or its eval() would later rewrite the average.
            self._raw = self._raw or RawWeights.of(self._ema)
            self._raw.apply(self._ema, self._validate_with or 0)

    def check_optimizers(self, model: nn.Module, optimizers: Sequence[Any]) -> None:
        """Raises if it averages the weights of several of a trainer's optimizers."""
        _steps.refuse_several(model, self._ema_options["exclude"], optimizers)

    def swaps(self, model: nn.Module) -> list[AbstractContextManager[None] | None]:
        """For each average, a block that swaps it in, or None until it has been updated."""
        self._bind_loaded_state(model)
        if self._ema is None or not self._ema.num_updates:
            return [None] * len(self._decays)
        return [self._swapped(self._ema, index) for index in range(len(self._decays))]

    @property
    def apply_at_end(self) -> bool | None:
        """As it was given."""
        return self._apply_at_end

    def scored_ids(self) -> Set[int]:
        """The ids of the parameters for which it gives validation an average."""
        if self._ema is None or not self._ema.num_updates or self._validate_with is None:
            return frozenset()
        return self._ema.tracked.parameter_ids

    # Starting.

    def _check_neighbours(self) -> None:
        if self._validate_with is not None and (theirs := self._run.trainers_average):
            raise ValueError(
                f"{theirs} and EMACallback would both put their average into the model to "
                "validate. Switch one off, or pass EMACallback(validate_with=None)."
            )
        if sum(bool(each.apply_at_end) for each in self._neighbours()) > 1:
            raise ValueError("Only one average can end up in the model. Set apply_at_end on one.")

    def _averages_another(self, model: nn.Module) -> bool:
        return self._ema is not None and self._ema.tracked.model is not _modules.unwrap(model)

    def _neighbours(self) -> list[EMACallback]:
        """All of the run, with this one."""
        return [each for each in self._run.callbacks if isinstance(each, EMACallback)]

    def _start(self, model: nn.Module, iteration: int = 0, optimizer: object = None) -> None:
        self._ema, self._loaded = self._build(model, optimizer, iteration), None
        if not self._keeps_start_from:
            self._start_from = None

    def _build(self, model: nn.Module, optimizer: object = None, iteration: int = 0) -> EMA:
        ema = EMA(model, self._decays, optimizer=optimizer, **self._ema_options)
        ema.side_stream = self._side_stream
        if self._loaded is not None:
            ema.load_state_dict(_ema_settings.fit_to_exclude(self._loaded, ema.tracked))
        elif self._start_from is not None:
            source, steps = self._start_from
            ema.import_average(source, None, steps, steps_if_unknown=iteration)
        return ema

    def _bind_loaded_state(self, model: nn.Module) -> None:
        """Builds the average from state that was loaded before the model was known."""
        if self._loaded is not None:
            self._start(model)

    def _await_first_step(self) -> None:
        self._stop_awaiting()
        if self._ema is not None and not (self._ema.num_updates or self._pending_steps.value):
            self._first_step = _steps.FirstStep(self._ema)

    def _stop_awaiting(self) -> None:
        first_step, self._first_step = self._first_step, None
        if first_step is not None:
            first_step.close()

    def _close(self) -> None:
        self._end_step()
        self._stop_awaiting()
        self._validation.close()

    def _drop_average(self) -> None:
        self._close()
        self._ema = self._loaded = self._raw = None
        self._may_preview = False
        self._pending_steps.set(0)

    # Stepping.

    def _trains_the_average(self, optimizer: Any) -> bool:
        return self._ema is None or _steps.trains(optimizer, self._ema.tracked.parameter_ids)

    def _fuses(self, optimizer: Any, scheduler: Any, scaler: Any) -> bool:
        if self._fuse is False or fusing_optimizer(self.ema.optimizer) is None:
            return False
        return self._fuse or _fusing.nothing_runs_in_between(
            self, self._run, optimizer, scheduler, scaler
        )

    def _count_step(self, watches: list[StepWatch]) -> None:
        if (ema := self._ema) is None:
            return
        self._stop_awaiting()
        ema.optimizer = stepped = [watch.optimizer for watch in watches]
        self._turns.check(stepped, ema.tracked.parameter_ids)
        skip, steps = any_of(watch.skipped() for watch in watches), self._pending_steps.value + 1
        is_due = steps >= self._update_iter
        if is_due and self._fused_update is None:
            ema.update(steps, skip=skip)
        if self._update_iter > 1 or steps > 1:
            self._pending_steps.set(0 if is_due else steps, unless=skip)

    def _follow_the_model(self) -> None:
        """During training, a save or a validation takes a changed model as an update does."""
        if self._ema is not None and self._is_training:
            self._ema.settle()

    def _end_step(self) -> None:
        fused_update, self._fused_update, self._watches = self._fused_update, None, []
        if fused_update is not None:
            fused_update.close()

    # Validating and ending.

    def _swap_in(self, model: nn.Module, until: ExitStack) -> None:
        self._bind_loaded_state(model)
        ema = self._ema
        if ema is None and self._may_preview and self._start_from is not None:
            ema = self._build(model)  # Only for now, as a resume may yet come, and win.
        # Until its first update, the average is an old copy that the live weights have overtaken.
        if ema is None or not ema.num_updates or self._validate_with is None:
            return
        if self._raw and self._is_applied() and not self._raw.model_has_an_average(ema):
            return  # The weights were changed after training, and are to be scored as they are.
        # A schedule-free optimizer rewrites the weights in eval(), so that must come first.
        until.enter_context(resting(ema.optimizer))
        until.enter_context(self._swapped(ema, self._validate_with))

    def _swapped(self, ema: EMA, index: int) -> AbstractContextManager[None]:
        self._follow_the_model()
        return ema.swapped(index, backup_device=self._backup_device or "cpu")

    def _is_applied(self) -> bool:
        return self._raw is not None and not self._raw.is_back

    def _ends_in_the_model(self) -> bool:
        if self._apply_at_end is not None:
            return self._apply_at_end
        if any(each.apply_at_end for each in self._neighbours()):
            return False
        # Of averages of the same weights, validation scores the last, whose word therefore holds.
        own, later = self.scored_ids(), takewhile(lambda x: x is not self, self._neighbours()[::-1])
        return bool(own) and not any(own <= each.scored_ids() for each in later)
