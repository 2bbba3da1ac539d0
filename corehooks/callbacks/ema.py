"""Keeps an EMA in step with the optimizer, and validates with it."""

from __future__ import annotations

import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal

import torch
from torch import nn

from corehooks import _checks, _modules
from corehooks.callbacks import _priorities
from corehooks.callbacks._cadence import Cadence
from corehooks.weights import _ema_state
from corehooks.weights._averager import Averager
from corehooks.weights._inventory import check_patterns
from corehooks.weights._swap import Block
from corehooks.weights.decay import DEFAULT_DECAY, Decay, as_decays
from corehooks.weights.ema import EMA, averager_of

_STATE_VERSION = 1


class EMACallback:
    """The average starts as a copy of the weights at `start_iter`.

    It is then updated after every `update_iter` optimizer steps, not counting those that the
    GradScaler skipped, with the product of their decays.

    Args:
        validate_with: The index of the average to validate with, or None for the raw weights.
        backup_device: See `EMA.swapped`.
        side_stream: With `device="cpu"`, copy the parameters out while the next forward pass
            runs. This assumes that only the optimizer's step writes to them: no clamp, no forced
            normalisation, no load. The other arguments are those of `EMA`.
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
    ) -> None:
        _checks.choice("buffers", buffers, ("copy", "average"))
        self._decays = as_decays(decay)
        self._update_iter = _checks.count("update_iter", update_iter)
        self._start_iter = _checks.count("start_iter", start_iter, 0)
        self._validate_with = _checks.optional_count("validate_with", validate_with, 0)
        if validate_with is not None and validate_with >= len(self._decays):
            raise ValueError(
                f"validate_with is {validate_with}, but there are {len(self._decays)} averages."
            )
        self._backup_device = None if backup_device is None else torch.device(backup_device)
        self._options: dict[str, Any] = {
            "buffers": buffers,
            "exclude": [exclude] if isinstance(exclude, str) else list(exclude),
            "device": None if device is None else torch.device(device),
            "skip_nonfinite": skip_nonfinite,
        }
        self.priority: dict[str, float] = {
            "on_load_checkpoint_end": _priorities.EMA_UPDATE,
            "on_train_start": _priorities.EMA_UPDATE,
            "on_before_optimizer_step": _priorities.EMA_ARM,
            "on_before_zero_grad": _priorities.EMA_UPDATE,
            "on_validation_start": _priorities.EMA_SWAP_IN,
            "on_validation_end": _priorities.EMA_SWAP_OUT,
            "on_error": _priorities.EMA_SWAP_IN,  # Whoever saves on an error gets the raw weights.
            "on_app_end": _priorities.EMA_SWAP_IN,
        }
        self._ema: EMA | None = None
        self._loaded: Mapping[str, Any] | None = None  # State that came before the model did.
        self._idle_since: int | None = None
        self._side_stream = _checks.flag("side_stream", side_stream)
        self._cadence = Cadence(self._update_iter)
        self._swap: Block | None = None

    @property
    def ema(self) -> EMA:
        if self._ema is None:
            raise RuntimeError(
                f"There is no average until training has reached iteration {self._start_iter}."
            )
        return self._ema

    def on_load_checkpoint_end(
        self, model: nn.Module, iteration: int = 0, checkpoint_path: str | None = None
    ) -> None:
        self._start_if_loaded(model)

    def on_train_start(self, model: nn.Module, iteration: int = 0) -> None:
        if self._ema is not None and averager_of(self._ema).model is not _modules.unwrap(model):
            raise RuntimeError("This EMACallback averages another model. Make a new one for each.")
        self._start_if_loaded(model)
        if self._ema is None and iteration >= self._start_iter:
            self._start(model)
        elif self._ema is None:
            # Now, rather than hours later at start_iter.
            check_patterns(model, self._options["exclude"])
        self._idle_since = iteration

    def on_before_optimizer_step(
        self, model: nn.Module, optimizer: Any, scheduler: Any, grad_scaler: Any, iteration: int = 0
    ) -> None:
        self._cadence.before_step(self._averager, optimizer, grad_scaler)

    # Not in on_training_step_end: Cosmos saves before that, and would save a stale average.
    def on_before_zero_grad(
        self, model: nn.Module, optimizer: Any, scheduler: Any, iteration: int = 0
    ) -> None:
        self._idle_since = None
        self._start_if_loaded(model)
        stepped = self._cadence.after_step(self._averager, optimizer)
        if self._ema is None and iteration + 1 >= self._start_iter:
            self._start(model, stepped)

    def on_validation_start(
        self, model: nn.Module, dataloader_val: Any, iteration: int = 0
    ) -> None:
        self._start_if_loaded(model)
        self._swap_out()
        # Until its first update, the average is an old copy that the live weights have overtaken.
        if self._ema is not None and self._ema.num_updates and self._validate_with is not None:
            self._swap = self._ema.swapped(self._validate_with, backup_device=self._backup_device)
            self._swap.__enter__()

    def on_validation_end(self, model: nn.Module, iteration: int = 0) -> None:
        self._swap_out()

    def on_train_end(self, model: nn.Module, iteration: int = 0) -> None:
        if self._idle_since is not None and iteration > self._idle_since:
            warnings.warn(
                "EMACallback never updated, because the loop does not fire on_before_zero_grad.",
                stacklevel=2,
            )

    def on_error(self, error: BaseException, iteration: int = 0) -> None:
        self.on_app_end()

    def on_app_end(self) -> None:
        self._cadence.abandon_step()
        self._swap_out()
        if self._ema is not None:
            averager_of(self._ema).wait()

    def state_dict(self) -> dict[str, Any]:
        ema = self._loaded if self._ema is None else self._ema.state_dict()
        return {"version": _STATE_VERSION, "pending_steps": self._cadence.pending, "ema": ema}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        _checks.state_version("an EMACallback's state", state, _STATE_VERSION)
        if "pending_steps" not in state:
            raise ValueError("This is not an EMACallback's state. Load an EMA's through .ema.")
        saved = state.get("ema")
        if saved is None:
            self._ema = self._loaded = None
        elif self._ema is None:
            _ema_state.check(saved, len(self._decays))
            self._loaded = saved
        else:
            self._ema.load_state_dict(saved)
        self._cadence = Cadence(self._update_iter, int(state["pending_steps"]))

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "_cadence" not in state:  # The first release's.
            cadence = Cadence(state["_update_iter"], state["_pending_steps"])
            state = {**state, "_cadence": cadence, "_swap": None, "_side_stream": False}
        vars(self).update(state)

    @property
    def _averager(self) -> Averager | None:
        return None if self._ema is None else averager_of(self._ema)

    def _start_if_loaded(self, model: nn.Module) -> None:
        if self._loaded is not None:
            self._start(model)

    def _start(self, model: nn.Module, optimizer: object = None) -> None:
        ema = EMA(model, self._decays, optimizer=optimizer, **self._options)
        averager_of(ema).side_stream = self._side_stream
        if self._loaded is not None:
            ema.load_state_dict(self._loaded)
        self._ema, self._loaded = ema, None

    def _swap_out(self) -> None:
        if self._swap is not None:
            self._swap.close()
            self._swap = None
