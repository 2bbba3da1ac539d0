"""Keeps an EMA in step with the optimizer, and validates with it."""

from __future__ import annotations

import copy
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, Literal

import torch
from torch import nn

from corehooks import _checks
from corehooks.callbacks import _priorities
from corehooks.callbacks._attached import Attached
from corehooks.callbacks._averaging import Averaging
from corehooks.callbacks._cadence import Cadence
from corehooks.callbacks._console import say
from corehooks.callbacks._raw_weights import RawWeights
from corehooks.core.run import Run, ledger_of
from corehooks.weights import _ema_state, _loading
from corehooks.weights._inventory import check_patterns
from corehooks.weights.decay import DEFAULT_DECAY, Decay, as_decays
from corehooks.weights.ema import EMA

_STATE_VERSION = 2  # Only state with "raw" needs that, so any other is written as 1.


class EMACallback(Attached):
    """The average starts as a copy of the weights that step `start_iter` begins with.

    It is then updated after every `update_iter` optimizer steps, not counting skipped ones, with
    the product of their decays. `decay`, `buffers`, `exclude`, `device` and `skip_nonfinite` are
    those of `EMA`.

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
    ) -> None:
        Attached.__init__(self)
        _checks.choice("buffers", buffers, ("copy", "average"))
        decays = as_decays(decay)
        self._start_iter = _checks.count("start_iter", start_iter, 0)
        if (_checks.optional_count("validate_with", validate_with, 0) or 0) >= len(decays):
            raise ValueError(
                f"validate_with is {validate_with}, but there are {len(decays)} averages."
            )
        options = {
            "buffers": buffers,
            "exclude": [exclude] if isinstance(exclude, str) else list(exclude or ()),
            "device": None if device is None else torch.device(device),
            "skip_nonfinite": _checks.flag("skip_nonfinite", skip_nonfinite),
        }
        start_steps = _checks.optional_count("start_steps", start_steps, 0)
        self._averaging = Averaging(
            decays,
            options,
            Cadence(_checks.count("update_iter", update_iter)),
            validate_with,
            None if backup_device is None else torch.device(backup_device),
            _checks.flag("side_stream", side_stream),
            _checks.flag("apply_at_end", apply_at_end),
            None if start_from is None else (start_from, start_steps),
            previews=True,
        )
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
        self._idle_since: int | None = None
        self._has_started = False

    @property
    def ema(self) -> EMA:
        """The average, from `on_train_start` or `start_iter` on."""
        if self._averaging.ema is not None:
            return self._averaging.ema
        cure = ""
        if not self._has_started:
            cure = (
                " This EMACallback has seen no training start. If it was built a second time, as "
                "for a config's `${name}`, take the run's own with run.find(EMACallback)."
            )
        raise RuntimeError(
            f"There is no average until training has reached iteration {self._start_iter}.{cure}"
        )

    def on_load_checkpoint_end(
        self, model: nn.Module, iteration: int = 0, checkpoint_path: str | None = None
    ) -> None:
        self._idle_since = None
        self._averaging.start_if_loaded(model)

    def on_train_start(self, model: nn.Module, iteration: int = 0) -> None:
        averaging, self._has_started, self._idle_since = self._averaging, True, iteration
        if (
            averaging.apply_at_end
            and sum(each.apply_at_end for each in averagings_in(self._run)) > 1
        ):
            raise ValueError("Only one average can end up in the model. Set apply_at_end on one.")
        averaging.check_model(model)
        averaging.start_if_loaded(model)
        averaging.scored = averaging.previews = False
        if averaging.ema is None and iteration >= self._start_iter:
            averaging.start(model, iteration=iteration)
        elif averaging.ema is None:
            check_patterns(model, averaging.options["exclude"])  # Now, rather than hours later.
            if averaging.start_from is not None:
                _loading.check_source(model, averaging.start_from[0], averaging.options["exclude"])
        raw, averager = averaging.raw, averaging.averager
        if raw and averager and not (raw.is_back or raw.put_back(averager)):
            averaging.raw = None

    def on_before_optimizer_step(
        self, model: nn.Module, optimizer: Any, scheduler: Any, grad_scaler: Any, iteration: int = 0
    ) -> None:
        averaging = self._averaging
        if averaging.raw and averaging.averager:  # Only now is the optimizer known.
            averaging.raw.put_back_masters(averaging.averager, optimizer)
        averaging.cadence.before_step(averaging.averager, optimizer, grad_scaler)

    # Not in on_training_step_end: Cosmos saves before that, and would save a stale average.
    def on_before_zero_grad(
        self, model: nn.Module, optimizer: Any, scheduler: Any, iteration: int = 0
    ) -> None:
        averaging, self._idle_since = self._averaging, None
        averaging.raw = None
        averaging.start_if_loaded(model)
        stepped = averaging.cadence.after_step(averaging.averager, optimizer)
        if averaging.ema is None and iteration + 1 >= self._start_iter:
            averaging.start(model, stepped, iteration + 1)

    def on_validation_start(
        self, model: nn.Module, dataloader_val: Any, iteration: int = 0
    ) -> None:
        self._averaging.swap_in(model)

    def on_validation_end(self, model: nn.Module, iteration: int = 0) -> None:
        self._averaging.swap_out()

    def on_train_end(self, model: nn.Module, iteration: int = 0) -> None:
        if self._idle_since is not None and iteration > self._idle_since:
            warnings.warn(
                "EMACallback never updated, because the loop does not fire on_before_zero_grad.",
                stacklevel=2,
            )
        if self._averaging.apply_at_end:
            self._averaging.apply(model)
        elif self._averaging.scored and self._run.rank == 0:
            say(
                "Validation scored the averaged weights, but the model now has its raw ones. For "
                "the average, pass EMACallback(apply_at_end=True) or call .ema.copy_to()."
            )

    def on_error(self, error: BaseException, iteration: int = 0) -> None:
        self.on_app_end()

    def on_app_end(self) -> None:
        self._averaging.cadence.abandon_step()
        self._averaging.swap_out()
        if averager := self._averaging.averager:
            averager.wait()

    def state_dict(self) -> dict[str, Any]:
        """The EMA's state as "ema", and the steps since its last update."""
        averaging = self._averaging
        ema = averaging.loaded if averaging.ema is None else averaging.ema.state_dict()
        state = {"version": 1, "pending_steps": averaging.cadence.pending, "ema": ema}
        if ema is None and len(averaging.decays) > 1:  # So that an export can number later ones.
            state["unstarted"] = len(averaging.decays)
        return state | ({"version": 2, "raw": averaging.raw.tensors} if averaging.raw else {})

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """It may come before the model does."""
        _checks.state_version("an EMACallback's state", state, _STATE_VERSION)
        if "pending_steps" not in state:
            raise ValueError("This is not an EMACallback's state. Load an EMA's through .ema.")
        averaging, saved = self._averaging, state.get("ema")
        if saved is None:
            averaging.forget()
        elif averaging.ema is None:
            _ema_state.check(saved, len(averaging.decays))
            averaging.loaded = saved
        else:
            averaging.ema.load_state_dict(saved)
        averaging.raw = RawWeights(dict(state["raw"])) if "raw" in state else None
        averaging.cadence.reset(int(state["pending_steps"]))

    # What a bridge may ask of a callback that has weights of its own.

    def _validates_with_average(self) -> bool:
        """Whether validation swaps an average into the model."""
        return self._averaging.validate_with is not None

    def _goes_with_weights(self) -> bool:
        """Whether a load of the model's weights alone should load this average too."""
        return True

    @contextmanager
    def _scoring(self, model: nn.Module) -> Iterator[None]:
        """Swaps in what validation would, for a prediction that fires no validation hooks."""
        try:
            self._averaging.swap_in(model)
            yield
        finally:
            self._averaging.swap_out()

    def _bind_loaded_state(self, model: nn.Module) -> None:
        """Builds the average from state that was loaded before the model was known."""
        self._averaging.start_if_loaded(model)

    def _drop_average(self) -> bool:
        """Forgets the average, for weights that came without one. True if it will be missed."""
        missed = self._averaging.apply_at_end or self._averaging.ema is not None
        self._averaging.forget()
        return missed

    def _start_from_foreign(self, source: Any) -> None:
        """Starts from the average that the trainer's own averaging left in a checkpoint."""
        self._averaging.start_from = source, None

    def _apply_if_asked(self, model: nn.Module, *, again: bool = True) -> None:
        """Does what `apply_at_end` asks. Without `again`, not if the raw weights are still kept."""
        if self._averaging.apply_at_end and (again or self._averaging.raw is None):
            self._averaging.apply(model)

    def _unshare(self) -> None:
        """Makes each spawned rank build an average of its own, outside of shared memory."""
        averaging = self._averaging
        if averaging.ema is not None:
            averaging.loaded, averaging.ema = copy.deepcopy(averaging.ema.state_dict()), None

    def __corehooks_reset__(self) -> None:
        self._averaging.forget()
        self._averaging.restarts = True

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "_averaging" not in state:  # The first release's.
            cadence = Cadence(state["_update_iter"], state["_pending_steps"])
            settings = state["_decays"], state["_options"], cadence, state["_validate_with"]
            averaging = Averaging(*settings, state["_backup_device"])
            averaging.ema, averaging.loaded = state.pop("_ema"), state.pop("_loaded")
            state = {"_run": Run(), **state, "_averaging": averaging, "_has_started": True}
        vars(self).update(state)


def averaging_of(callback: EMACallback) -> Averaging:
    return callback._averaging


def averagings_in(run: Run) -> list[Averaging]:
    return [averaging_of(c) for c in ledger_of(run).callbacks() if isinstance(c, EMACallback)]
