"""Decides, on the device, what a step's gradients are multiplied by and whether it is skipped."""

from __future__ import annotations

import math
import sys
from collections.abc import Iterator
from itertools import compress
from types import FrameType, NoneType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from corehooks._step.skipping import AsyncFlag, any_of, requested_skip
from corehooks._torch.tensors import any_dtensor, placed_like
from corehooks.core import _checks
from corehooks.ops._watch import gradients_of
from corehooks.optim._norm import clip_factor, is_sharded_by_fsdp1, total_norm
from corehooks.optim._optimizer import OurOptimizer

RECENT_NORMS = "recent_grad_norms"
NORM_OPTIONS = ("max_grad_norm", "skip_nonfinite", "skip_spikes")
_WINDOW = 128
_NORMS_BEFORE_SKIPPING = _WINDOW // 2 - 1  # As OLMo-core, which counts the step's own too.
_MOST_NONFINITE = 100
_STEPS_BETWEEN_LOOKS = 10
# These hand an optimizer only a part of the gradients, as plain tensors.
_PARTITIONERS = {
    "deepspeed.runtime.zero.stage_1_and_2": "DeepSpeed's ZeRO",
    "deepspeed.runtime.zero.stage3": "DeepSpeed's ZeRO",
    "deepspeed.runtime.bf16_optimizer": "DeepSpeed's bf16 optimizer",
    "torch.distributed.optim.zero_redundancy_optimizer": "ZeroRedundancyOptimizer",
    "megatron.core.optimizer.distrib_optimizer": "Megatron's distributed optimizer",
}


class Decision(NamedTuple):
    factor: Tensor | float
    """Unscales and clips."""
    skip: Tensor | None
    """1 if the step must do nothing. None if nothing could make it so."""
    norm: Tensor | None = None
    recent_norms: Tensor | None = None


class _NonFiniteStreak:
    """Counts the steps in a row whose norm was NaN or infinite, and raises for too many."""

    def __init__(self) -> None:
        self._length = self._steps = 0
        self._on_gpu: Tensor | None = None
        self._is_too_long: AsyncFlag | None = None

    def add(self, is_nonfinite: Tensor) -> None:
        if is_nonfinite.is_cpu:
            self._length = self._length + 1 if is_nonfinite else 0
        if self._length >= _MOST_NONFINITE or self._add_on_gpu(is_nonfinite):
            raise FloatingPointError(
                f"The gradients' norm was NaN or infinite in {_MOST_NONFINITE} steps in a row, so "
                "all were skipped, and the model does not train. Look for the cause with "
                "torch.autograd.detect_anomaly()."
            )

    def _add_on_gpu(self, is_nonfinite: Tensor) -> bool:
        """Says whether the streak was too long some steps ago, which has long reached the host."""
        if is_nonfinite.is_cpu:
            return False
        if self._on_gpu is None or self._on_gpu.device != is_nonfinite.device:
            with torch.inference_mode(False):
                self._on_gpu = torch.zeros_like(is_nonfinite, dtype=torch.int64)
        self._on_gpu.add_(1).mul_(is_nonfinite)
        self._steps += 1
        is_captured = is_nonfinite.is_cuda and torch.cuda.is_current_stream_capturing()
        if is_captured or self._steps % _STEPS_BETWEEN_LOOKS:
            return False
        earlier, self._is_too_long = self._is_too_long, AsyncFlag(self._on_gpu >= _MOST_NONFINITE)
        return earlier is not None and earlier.is_set()


class ClippingOptimizer(OurOptimizer):
    """An optimizer with one norm over all its gradients, by which it clips and skips."""

    _step_supports_amp_scaling = True  # GradScaler leaves `grad_scale` and `found_inf` to us.

    def _set_up_clipping(
        self, max_grad_norm: float | None, skip_nonfinite: bool, skip_spikes: float | None
    ) -> None:
        for name, value in (("max_grad_norm", max_grad_norm), ("skip_spikes", skip_spikes)):
            if value is not None and not _checks.number(name, value) > 0:
                raise ValueError(f"{name} must be above 0 or None, not {value}.")
        self._set_up_stepping()
        self.max_grad_norm: float | None = max_grad_norm
        self.skip_nonfinite: bool = _checks.flag("skip_nonfinite", skip_nonfinite)
        self.skip_spikes: float | None = skip_spikes
        self.grad_norm: Tensor | None = None
        self.skipped_steps: Tensor = torch.zeros((), dtype=torch.int64, device="cpu")
        self._recent_norms: Tensor | None = None  # Oldest first, and NaN where there is none yet.
        self._streak = _NonFiniteStreak()

    def norm_options(self) -> dict[str, Any]:
        options = {name: getattr(self, name) for name in NORM_OPTIONS}
        return {name: value for name, value in options.items() if value not in (None, False)}

    def _decide(self, gradients: list[Tensor], parameters: list[Tensor]) -> Decision:
        """Decides the gradients' factor, and whether the step is skipped. No other place does.

        It changes no state until `_commit`.
        """
        scale, overflow = getattr(self, "grad_scale", None), getattr(self, "found_inf", None)
        factor: Tensor | float = 1.0 if scale is None else scale.float().reciprocal()
        # The scaler gives a plain 0 if there was no gradient.
        skip = any_of([overflow if isinstance(overflow, Tensor) else None, requested_skip(self)])
        if self._is_probe_by_value(gradients, parameters):
            is_probe = total_norm(gradients, parameters) == 0
            skip = any_of([is_probe, skip])
        is_limited = self.max_grad_norm is not None or self.skip_spikes is not None
        if not (parameters and (is_limited or self.skip_nonfinite)):
            return Decision(factor, skip)

        self._refuse_partial_gradients(parameters)
        norm, recent = total_norm(gradients, parameters, factor), None
        if self.max_grad_norm is not None and self.max_grad_norm < math.inf:
            clip = clip_factor(norm, self.max_grad_norm)
            factor = clip * factor.to(norm.device) if isinstance(factor, Tensor) else clip
        self._streak.add(is_nonfinite := ~(norm < math.inf))
        skip = any_of([is_nonfinite, skip])
        if self.skip_spikes is not None:
            assert skip is not None
            before = self._window_on_device_of(norm)
            # A spike enters the window, so that a lasting rise is not skipped for good.
            recent = torch.where(skip != 0, before, torch.cat([before[1:], norm.reshape(1)]))
            skip = any_of([_is_spike(norm, before, self.skip_spikes), skip])
        return Decision(factor, skip, norm, recent)

    def _commit(self, decision: Decision) -> None:
        """Counts a skipped step and keeps the norm. In place, for a CUDA graph's sake."""
        if decision.norm is not None:
            self.grad_norm = decision.norm
        if decision.recent_norms is not None:
            self._recent_norms = self._window_on_device_of(decision.recent_norms)
            self._recent_norms.copy_(decision.recent_norms)
        if (skip := decision.skip) is not None:
            if self.skipped_steps.device != skip.device:
                with torch.inference_mode(False):
                    count = int(self.skipped_steps)
                    self.skipped_steps = torch.full((), count, device=skip.device)
            self.skipped_steps += skip.long()

    def _window_on_device_of(self, norm: Tensor) -> Tensor:
        with torch.inference_mode(False):
            if self._recent_norms is None:
                return torch.full((_WINDOW,), math.nan, dtype=torch.float32, device=norm.device)
            return self._recent_norms.to(norm.device)

    # A probe is a step with zero gradients at a rate of 0, whose only purpose is to make the state
    # that a distributed checkpoint is then loaded into. It must not count.

    def _is_probe(self) -> bool:
        """Whether torch's `get_state_dict`, or OLMo-core's, is making this step."""
        return self._all_rates_are_zero() and any(
            frame.f_code.co_name.endswith("init_optim_state") for frame in _callers()
        )

    def _is_probe_by_value(self, gradients: list[Tensor], parameters: list[Tensor]) -> bool:
        """Whether this first step is a user's own probe, if its gradients turn out to be 0.

        Never for shards: this rank's own state would decide whether a collective runs.
        """
        return (
            not self.state
            and self._all_rates_are_zero()
            and not any_dtensor(parameters)
            and any(map(Tensor.numel, gradients))
        )

    def _all_rates_are_zero(self) -> bool:
        rates = (group.get("lr", 1.0) for group in self.param_groups)
        return all(getattr(rate, "is_cpu", True) and not rate for rate in rates)

    def _refuse_partial_gradients(self, parameters: list[Tensor]) -> None:
        modules = (frame.f_globals.get("__name__") for frame in _callers())
        owner = next((_PARTITIONERS[name] for name in modules if name in _PARTITIONERS), None)
        if is_sharded_by_fsdp1(parameters):
            owner = "FullyShardedDataParallel (FSDP1)"
        if owner is not None:
            raise ValueError(
                f"{owner} shows {type(self).__name__} only a part of the gradients, so its "
                "max_grad_norm, skip_nonfinite and skip_spikes would go by the wrong norm. Leave "
                "them out and use the trainer's own clipping, or shard with FSDP2."
            )

    # The window is stored in the first group, which distributed checkpoints and torch's
    # `set_state_dict` keep. The latter restores only the keys that the live group has.

    def _reserve_window_key(self) -> None:
        if self.skip_spikes is not None:
            self.param_groups[0][RECENT_NORMS] = ()

    def _save_window(self, groups: list[dict[str, Any]]) -> None:
        if self.skip_spikes is not None:
            norms = [] if self._recent_norms is None else self._recent_norms.tolist()
            groups[0][RECENT_NORMS] = tuple(norm for norm in norms if not math.isnan(norm))

    def _load_window(self, norms: Any) -> None:
        padded = [*[math.nan] * _WINDOW, *map(float, norms)][-_WINDOW:]
        with torch.inference_mode(False):
            window = torch.tensor(padded, dtype=torch.float32, device="cpu")
            parameters = self.model_parameters()
            self._recent_norms = window.to(parameters[0].device) if norms and parameters else None
        self._reserve_window_key()

    def _clipping_for_pickle(self) -> dict[str, Any]:
        names = (*NORM_OPTIONS, "grad_norm", "skipped_steps")
        return {"recent_norms": self._recent_norms} | {name: getattr(self, name) for name in names}

    def _clipping_from_pickle(self, state: dict[str, Any]) -> None:
        """Takes what `_clipping_for_pickle` gave out of the state. Older pickles have less."""
        options = state.pop("max_grad_norm"), state.pop("skip_nonfinite")
        self._set_up_clipping(*options, state.pop("skip_spikes", None))
        self.grad_norm, self._recent_norms = state.pop("grad_norm"), state.pop("recent_norms", None)
        self.skipped_steps = state.pop("skipped_steps", self.skipped_steps)


def with_gradients(parameters: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
    """The parameters that have a gradient, and those gradients, sharded as their parameters are."""
    gradients = gradients_of(parameters)
    kinds = set(map(type, gradients))
    if NoneType in kinds:
        present = [gradient is not None for gradient in gradients]
        parameters, gradients = (list(compress(each, present)) for each in (parameters, gradients))
    if kinds - {Tensor, NoneType}:
        gradients = list(map(placed_like, gradients, parameters))
    return parameters, gradients


def _is_spike(norm: Tensor, window: Tensor, deviations: float) -> Tensor:
    """Whether the norm is that many sample standard deviations above the window's mean."""
    norms = window if window.device.type == "mps" else window.double()
    count = (~norms.isnan()).sum()
    mean = norms.nansum() / count
    deviation = ((norms - mean).square().nansum() / (count - 1)).sqrt()
    return (count >= _NORMS_BEFORE_SKIPPING) & (norm - mean > deviations * deviation)


def _callers() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        yield frame
        frame = frame.f_back
