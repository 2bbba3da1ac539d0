"""Keeps an EMA in step with the optimizer, and validates with it."""

from __future__ import annotations

import warnings
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack
from typing import Any, Literal

import torch
from torch import nn
from torch.amp.grad_scaler import GradScaler

from corehooks import _checks, _modules
from corehooks.callbacks import _priorities
from corehooks.weights import _ema_state
from corehooks.weights.decay import DEFAULT_DECAY, Decay, as_decays
from corehooks.weights.ema import EMA

_STATE_VERSION = 1


class EMACallback:
    """The average starts as a copy of the weights at `start_iter`.

    It is then updated after every `update_iter` optimizer steps, not counting those that the
    GradScaler skipped, with the product of their decays.

    Args:
        validate_with: The index of the average to validate with, or None for the raw weights.
        backup_device: See `EMA.swapped`. The other arguments are those of `EMA`.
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
        self._pending_steps = 0
        self._idle_since: int | None = None
        self._scale: tuple[GradScaler, float] | None = None
        self._armed_at: int | None = None
        self._stepping: dict[int, Any] = {}  # The optimizers of this step.
        self._steps_several = False
        self._swap = ExitStack()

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
        if self._ema is not None and self._ema._model is not _modules.unwrap(model):
            raise RuntimeError("This EMACallback averages another model. Make a new one for each.")
        self._start_if_loaded(model)
        if self._ema is None and iteration >= self._start_iter:
            self._start(model)
        elif self._ema is None:
            # Now, rather than hours later at start_iter.
            EMA._check_arguments(model, self._options["exclude"])
        self._idle_since = iteration

    def on_before_optimizer_step(
        self, model: nn.Module, optimizer: Any, scheduler: Any, grad_scaler: Any, iteration: int = 0
    ) -> None:
        # Fused optimizers step even when the scaler says skip, so only the scale's drop tells.
        scaling = grad_scaler is not None and grad_scaler.is_enabled()
        self._scale = (grad_scaler, grad_scaler.get_scale()) if scaling else None
        # With several, as in a GAN, the one update must wait for the last of them.
        self._steps_several |= bool(self._stepping)
        self._stepping[id(optimizer)] = optimizer
        if self._ema is None or self._steps_several:
            return
        self._ema._optimizer = optimizer
        fusable = self._ema._fusable_optimizer()
        if fusable is not None and self._pending_steps + 1 >= self._update_iter:
            self._armed_at = self._ema._attempts
            self._ema._arm(fusable, self._pending_steps + 1)

    # Not in on_training_step_end: Cosmos saves before that, and would save a stale average.
    def on_before_zero_grad(
        self, model: nn.Module, optimizer: Any, scheduler: Any, iteration: int = 0
    ) -> None:
        self._idle_since = None
        stepped, self._stepping = list(self._stepping.values()), {}
        optimizer = stepped if len(stepped) > 1 else optimizer
        self._start_if_loaded(model)
        if self._ema is None:
            if iteration + 1 >= self._start_iter:
                self._start(model, optimizer)
            return
        updated = self._disarm()
        self._ema._optimizer = optimizer
        scale, self._scale = self._scale, None
        if updated:
            self._pending_steps = 0
        elif scale is None or scale[0].get_scale() >= scale[1]:
            self._pending_steps += 1
            if self._pending_steps >= self._update_iter:
                self._ema.update(self._pending_steps)
                self._pending_steps = 0

    def on_validation_start(
        self, model: nn.Module, dataloader_val: Any, iteration: int = 0
    ) -> None:
        self._start_if_loaded(model)
        self._swap.close()
        # Until its first update, the average is an old copy that the live weights have overtaken.
        if self._ema is not None and self._ema.num_updates and self._validate_with is not None:
            swap = self._ema.swapped(self._validate_with, backup_device=self._backup_device)
            self._swap.enter_context(swap)

    def on_validation_end(self, model: nn.Module, iteration: int = 0) -> None:
        self._swap.close()

    def on_train_end(self, model: nn.Module, iteration: int = 0) -> None:
        if self._idle_since is not None and iteration > self._idle_since:
            warnings.warn(
                "EMACallback never updated, because the loop does not fire on_before_zero_grad.",
                stacklevel=2,
            )

    def on_error(self, error: BaseException, iteration: int = 0) -> None:
        self.on_app_end()

    def on_app_end(self) -> None:
        self._stepping = {}
        self._disarm()
        self._swap.close()

    def state_dict(self) -> dict[str, Any]:
        ema = self._loaded if self._ema is None else self._ema.state_dict()
        return {"version": _STATE_VERSION, "pending_steps": self._pending_steps, "ema": ema}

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
        self._pending_steps = int(state["pending_steps"])

    def _start_if_loaded(self, model: nn.Module) -> None:
        if self._loaded is not None:
            self._start(model)

    def _start(self, model: nn.Module, optimizer: object = None) -> None:
        ema = EMA(model, self._decays, optimizer=optimizer, **self._options)
        if self._loaded is not None:
            ema.load_state_dict(self._loaded)
        self._ema, self._loaded = ema, None

    def _disarm(self) -> bool:
        """Returns whether the optimizer's write-back has made the update."""
        armed_at, self._armed_at = self._armed_at, None
        if armed_at is None or self._ema is None:
            return False
        if (optimizer := self._ema._fusable_optimizer()) is not None:
            optimizer._write_back_once = None
        return self._ema._attempts != armed_at
