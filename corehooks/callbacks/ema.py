"""Keeps an EMA in step with the optimizer, and validates with it."""

from __future__ import annotations

import copy
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any, Literal

import torch
from torch import nn

from corehooks import _checks, _compat, _modules
from corehooks._step import StepWatch, any_of, watch_step
from corehooks.callbacks import _ema_settings, _priorities
from corehooks.callbacks._attached import Attached
from corehooks.callbacks._console import say
from corehooks.callbacks._fusing import WriteDetector, could_write_weights
from corehooks.callbacks._own_steps import OwnSteps
from corehooks.callbacks._raw_weights import RawWeights
from corehooks.callbacks._validation import ValidationSwap
from corehooks.core.run import Run
from corehooks.weights import _importers, _offload
from corehooks.weights._entries import check_patterns
from corehooks.weights._swap import SwapBlock
from corehooks.weights._update import Update
from corehooks.weights.decay import DEFAULT_DECAY, Decay, as_decays
from corehooks.weights.ema import EMA

_STATE_VERSION = 2  # Only state with "raw" needs that, so any other is written as 1.
_PICKLE_VERSION = 3
# The attributes that a pickle holds as they are, each under its name without the underscore.
_PICKLED = (
    *("decays", "ema_options", "update_iter", "start_iter", "validate_with", "side_stream"),
    *("apply_at_end", "fuse", "start_from", "keeps_start_from", "ema", "loaded"),
    *("may_preview", "has_scored", "has_started", "idle_since"),
)
_NOT_PICKLED = (
    *("raw", "loaded_pending_steps", "validation", "is_previewing", "own_steps"),
    *("write_detector", "watches", "update", "offered_to"),
)


class EMACallback(Attached):
    """Keeps an `EMA` of the model, and validates with it.

    The average starts as a copy of the weights that step `start_iter` begins with. It is updated
    after every `update_iter` steps of the optimizers that hold its weights, with the product of
    their decays. Skipped steps do not count. `decay`, `buffers`, `exclude`, `device` and
    `skip_nonfinite` are those of `EMA`.

    Args:
        validate_with: The index of the average to validate with, or None for the raw weights.
        backup_device: See `EMA.swapped`.
        side_stream: With `device="cpu"`, copy the parameters out while the next forward pass
            runs. This assumes that only the optimizer's step writes to them: no clamp, no forced
            normalisation, no load.
        apply_at_end: When training ends, write the average into the model. A checkpoint that is
            saved after that has the raw weights too, and resumes from those.
        start_from: What `EMA.load_average` takes. A resume wins over it.
        start_steps: The steps that `start_from` has seen, if it does not say.
        fuse: Whether to update inside the pass of one of our optimizers. By default, only where
            nothing writes the weights between the step and the update, so that no result changes.
    """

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
        apply_at_end: bool = False,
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
        self._apply_at_end = _checks.flag("apply_at_end", apply_at_end)
        self._fuse = None if fuse is None else _checks.flag("fuse", fuse)
        start_steps = _checks.optional_count("start_steps", start_steps, 0)
        self._start_from = None if start_from is None else (start_from, start_steps)
        # It is let go once it is used, unless new models keep coming, as in a search.
        self._keeps_start_from = False
        self._may_preview = True  # A validation before any training scores `start_from`.
        self._ema: EMA | None = None
        self._loaded: Mapping[str, Any] | None = None  # An EMA's state that came before the model.
        self._loaded_pending_steps = 0
        self._raw: RawWeights | None = (
            None  # While `apply_at_end` has put the average in the model.
        )
        self._has_started = self._has_scored = False
        self._idle_since: int | None = None
        self._set_up_helpers(None if backup_device is None else torch.device(backup_device))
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

    def _set_up_helpers(self, backup_device: torch.device | None) -> None:
        self._validation, self._is_previewing = ValidationSwap(backup_device), False
        self._own_steps, self._write_detector = OwnSteps(), WriteDetector()
        # Of the step that is under way.
        self._watches: list[StepWatch] = []
        self._update: Update | None = None
        self._offered_to: Any = None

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

    def on_load_checkpoint_end(
        self, model: nn.Module, iteration: int = 0, checkpoint_path: str | None = None
    ) -> None:
        self._idle_since = None
        self._bind_loaded_state(model)
        if self._ema is not None:
            steps = self._ema.steps + self._pending_steps()
            _ema_settings.warn_if_it_began_early(self._start_iter, iteration, steps)

    def on_train_start(self, model: nn.Module, iteration: int = 0) -> None:
        self._has_started, self._idle_since = True, iteration
        others = (each for each in self._run._callbacks() if isinstance(each, EMACallback))
        if self._apply_at_end and sum(each._apply_at_end for each in others) > 1:
            raise ValueError("Only one average can end up in the model. Set apply_at_end on one.")
        if self._ema is not None and self._ema._tracked.model is not _modules.unwrap(model):
            raise RuntimeError("This EMACallback averages another model. Make a new one for each.")
        self._bind_loaded_state(model)
        self._has_scored = self._may_preview = False
        self._own_steps = OwnSteps()
        if self._ema is None and iteration >= self._start_iter:
            self._start(model, iteration=iteration)
        elif self._ema is None:  # Now, rather than hours later.
            check_patterns(model, self._ema_options["exclude"])
            if self._start_from is not None:
                _importers.check_source(model, self._start_from[0], self._ema_options["exclude"])
        if self._raw and self._ema and not (self._raw.is_back or self._raw.put_back(self._ema)):
            self._raw = None

    def on_before_optimizer_step(
        self, model: nn.Module, optimizer: Any, scheduler: Any, grad_scaler: Any, iteration: int = 0
    ) -> None:
        ema = self._ema
        if ema is None:
            self._own_steps.add(optimizer)
            return
        if self._raw:  # Only now is the optimizer known.
            self._raw.put_back_masters(ema, optimizer)
        _offload.fence()
        if ema._copies_weights:
            ema._prepare_to_read()
            ema._stop_copying_weights()
        elif ema._tracked.has_new_tensors():
            # Averages of newly unfrozen parameters start now, so a save cannot change when they do.
            ema._sync()
        self._own_steps.announce()
        if not self._own_steps.trains(optimizer, ema._tracked):
            return
        self._own_steps.add(optimizer)
        self._watches.append(watch_step(optimizer, grad_scaler))
        if len(self._watches) == 1 and not self._own_steps.has_seen_several:
            ema._optimizer = optimizer
            self._offer_update(ema)

    # Not in on_training_step_end: Cosmos saves before that, and would save a stale average.
    def on_before_zero_grad(
        self, model: nn.Module, optimizer: Any, scheduler: Any, iteration: int = 0
    ) -> None:
        self._idle_since, self._raw = None, None
        self._bind_loaded_state(model)
        ema, watches, offered = self._ema, self._watches, self._update
        self._end_step()
        stepped = self._own_steps.take(optimizer, None if ema is None else ema._tracked)
        if ema is None:
            if iteration + 1 >= self._start_iter:
                self._start(model, stepped, iteration + 1)
            return
        if stepped is None:
            return
        ema._optimizer = stepped
        ema._stop_copying_weights()
        if offered is not None and offered.was_stepped:  # The optimizer has told it of any skip.
            self._write_detector.before_update(is_made_already=offered.is_finished)
            offered.finish()
        else:
            self._count_or_update(ema, watches or [watch_step(stepped)])

    def on_validation_start(
        self, model: nn.Module, dataloader_val: Any, iteration: int = 0
    ) -> None:
        self._swap_in(model)

    def on_validation_end(self, model: nn.Module, iteration: int = 0) -> None:
        self._swap_out()

    def on_train_end(self, model: nn.Module, iteration: int = 0) -> None:
        if self._idle_since is not None and iteration > self._idle_since:
            warnings.warn(
                "EMACallback never updated, because the loop does not fire on_before_zero_grad.",
                stacklevel=2,
            )
        self._own_steps.warn_if_none()
        self._apply_if_asked(model)
        if self._has_scored and not self._apply_at_end and self._run.rank == 0:
            say(
                "Validation scored the averaged weights, but the model now has its raw ones. For "
                "the average, pass EMACallback(apply_at_end=True) or call .ema.copy_to()."
            )

    def on_error(self, error: BaseException, iteration: int = 0) -> None:
        self.on_app_end()

    def on_app_end(self) -> None:
        self._end_step()
        self._own_steps.forget_step()
        self._swap_out()
        if self._ema is not None:
            self._ema._finish_half_made_update()
            self._ema._wait()

    def state_dict(self) -> dict[str, Any]:
        """The EMA's state as "ema", and the steps since its last update."""
        ema = self._loaded if self._ema is None else self._ema.state_dict()
        state = {"version": 1, "pending_steps": self._pending_steps(), "ema": ema}
        if ema is None and len(self._decays) > 1:  # So that an export can number later ones.
            state["unstarted"] = len(self._decays)
        return state | ({"version": 2, "raw": self._raw.tensors} if self._raw else {})

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Loads the state of `state_dict`, which may come before the model does."""
        _checks.state_version("an EMACallback's state", state, _STATE_VERSION)
        if "pending_steps" not in state:
            raise ValueError("This is not an EMACallback's state. Load an EMA's through .ema.")
        saved = state.get("ema")
        if saved is None:
            self._drop_average()
        else:
            _ema_settings.check_count(saved, len(self._decays))
            if self._ema is None:
                self._loaded = saved
            else:
                self._ema.load_state_dict(_ema_settings.fit_to_exclude(saved, self._ema._tracked))
        self._raw = RawWeights(dict(state["raw"])) if "raw" in state else None
        self._end_step()
        self._loaded_pending_steps = int(state["pending_steps"])
        self._hand_over_pending_steps()

    def __corehooks_reset__(self) -> None:
        self._drop_average()
        self._keeps_start_from = True

    def __getstate__(self) -> dict[str, Any]:
        own = {f"_{name}" for name in (*_PICKLED, *_NOT_PICKLED)}
        return {
            "pickle_version": _PICKLE_VERSION,
            **{name: getattr(self, f"_{name}") for name in _PICKLED},
            "backup_device": self._validation.backup_device,
            "pending_steps": self._pending_steps(),
            "raw": None if self._raw is None else (self._raw.tensors, self._raw.is_back),
            "attributes": {name: value for name, value in vars(self).items() if name not in own},
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "pickle_version" not in state:
            state = _compat.upgrade_ema_callback(state)
        version = {"version": state["pickle_version"]}
        _checks.state_version("a pickled EMACallback", version, _PICKLE_VERSION)
        vars(self).update({"_run": Run(), **state["attributes"]})
        vars(self).update({f"_{name}": state[name] for name in _PICKLED})
        self._raw = None if state["raw"] is None else RawWeights(*state["raw"])
        self._set_up_helpers(state["backup_device"])
        self._loaded_pending_steps = state["pending_steps"]
        # An EMA whose model holds this callback is not whole yet, and brings its own count.
        if hasattr(self._ema, "_counter"):
            self._hand_over_pending_steps()

    # The step.

    def _start(self, model: nn.Module, optimizer: object = None, iteration: int = 0) -> None:
        ema = EMA(model, self._decays, optimizer=optimizer, **self._ema_options)
        ema._side_stream = self._side_stream
        if self._loaded is not None:
            ema.load_state_dict(_ema_settings.fit_to_exclude(self._loaded, ema._tracked))
        elif self._start_from is not None:
            source, steps = self._start_from
            ema._load_average(source, None, steps, steps_if_unknown=iteration)
        elif optimizer is None:  # Other callbacks may be yet to load or initialise the weights.
            ema._copy_weights_until_first_step()
        self._ema, self._loaded = ema, None
        self._hand_over_pending_steps()
        if not (self._keeps_start_from or self._is_previewing):
            self._start_from = None

    def _offer_update(self, ema: EMA) -> None:
        """Hands a due update to one of our optimizers, which fuses as much as it may of it."""
        optimizer = ema._optimizer_to_fuse_with()
        if optimizer is None or self._fuse is False:
            return
        counts = ema._counts()
        if (steps := counts.pending_steps + 1) < self._update_iter:
            return
        if self._fuse:
            self._update = Update(ema, steps, clears_pending_steps=True)
        else:
            detector = self._write_detector
            if detector.has_found_writes() or could_write_weights(optimizer, self, self._run):
                return
            detector.before_step(counts.updates + 1)
            self._update = Update(
                ema,
                steps,
                clears_pending_steps=True,
                may_fuse=not detector.is_trial,
                after_step=partial(detector.after_step, ema._tracked.parameters),
            )
        self._offered_to = optimizer
        optimizer._add_update(self._update)

    def _count_or_update(self, ema: EMA, watches: list[StepWatch]) -> None:
        """Ends a step in which no optimizer took an update."""
        skip, counts = any_of(watch.skipped() for watch in watches), ema._counts()
        if (steps := counts.pending_steps + 1) >= self._update_iter:
            Update(ema, steps, clears_pending_steps=True).finish(skip)
        else:
            ema._counter.set(counts._replace(pending_steps=steps), unless=skip)

    def _end_step(self) -> None:
        if self._update is not None:
            self._offered_to._remove_update(self._update)
        self._watches, self._update, self._offered_to = [], None, None

    def _pending_steps(self) -> int:
        return (
            self._loaded_pending_steps if self._ema is None else self._ema._counts().pending_steps
        )

    def _hand_over_pending_steps(self) -> None:
        """Gives a loaded count to the EMA, which does the counting from then on."""
        if self._ema is not None:
            counter = self._ema._counter
            counter.set(counter.counts._replace(pending_steps=self._loaded_pending_steps))
            self._loaded_pending_steps = 0

    # Validation.

    def _swap_in(self, model: nn.Module) -> None:
        self._bind_loaded_state(model)
        self._swap_out()
        if self._may_preview and self._ema is None and self._start_from is not None:
            self._is_previewing = True
            self._start(model)
        # Until its first update, the average is an old copy that the live weights have overtaken.
        if self._ema is not None and self._ema.num_updates and self._validate_with is not None:
            self._validation.enter(self._ema, self._validate_with)
            self._has_scored = True

    def _swap_out(self) -> None:
        if self._is_previewing:  # A resume may yet come, and win.
            self._ema, self._is_previewing = None, False
        self._validation.exit()

    def _averages_to_sample(
        self, model: nn.Module
    ) -> Iterator[Callable[[], AbstractContextManager[None]]]:
        """For each average, once it has been updated, a maker of blocks that swap it in."""
        self._bind_loaded_state(model)
        if self._ema is not None and self._ema.num_updates:
            for index in range(len(self._decays)):
                # Always with a backup, as a sampler may write the weights at any time.
                backup_device = self._validation.backup_device
                make_swap = partial(self._ema._make_swap, index, backup_device, may_trade=False)
                yield partial(SwapBlock, make_swap)

    # What a bridge may ask of a callback that has weights of its own.

    def _validates_with_average(self) -> bool:
        """Whether validation swaps an average into the model."""
        return self._validate_with is not None

    def _goes_with_weights(self) -> bool:
        """Whether a load of the model's weights alone should load this average too."""
        return True

    @contextmanager
    def _scoring(self, model: nn.Module) -> Iterator[None]:
        """Swaps in what validation would, for a prediction that fires no validation hooks."""
        try:
            self._swap_in(model)
            yield
        finally:
            self._swap_out()

    def _bind_loaded_state(self, model: nn.Module) -> None:
        """Builds the average from state that was loaded before the model was known."""
        if self._loaded is not None:
            self._start(model)

    def _drop_average(self) -> bool:
        """Forgets the average, for weights that came without one. True if it will be missed."""
        is_missed = self._apply_at_end or self._ema is not None
        self._swap_out()
        self._end_step()
        self._ema = self._loaded = self._raw = None
        self._may_preview, self._loaded_pending_steps = False, 0
        self._set_up_helpers(self._validation.backup_device)
        return is_missed

    def _start_from_foreign(self, source: Any) -> None:
        """Starts from the average that the trainer's own averaging left in a checkpoint."""
        self._start_from = source, None

    def _apply_if_asked(self, model: nn.Module, *, again: bool = True) -> None:
        """Does what `apply_at_end` asks. Without `again`, not if the raw weights are still kept."""
        if not self._apply_at_end or (self._raw is not None and not again):
            return
        self._bind_loaded_state(model)
        if self._ema is not None and self._ema.num_updates:
            self._raw = self._raw or RawWeights.of(self._ema)
            self._raw.is_back = False
            self._ema.copy_to(index=self._validate_with or 0)

    def _unshare(self) -> None:
        """Makes each spawned rank build an average of its own, outside of shared memory."""
        if self._ema is not None:
            self._loaded_pending_steps = self._pending_steps()
            self._loaded, self._ema = copy.deepcopy(self._ema.state_dict()), None
