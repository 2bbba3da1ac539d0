"""Gradient clipping by the global norm."""

from __future__ import annotations

import inspect
from typing import Any

import torch
from torch import Tensor

from corehooks._step.skipping import request_skip
from corehooks._torch.optimizers import (
    is_deepspeeds,
    is_unscaled,
    leaf_optimizers,
    refuse_spikes_behind,
    scale_of,
)
from corehooks._torch.tensors import placed_like
from corehooks.callbacks import _priorities
from corehooks.callbacks._attached import Attached
from corehooks.core import _checks
from corehooks.optim._norm import clip_factor, refuse_fsdp1, scale_gradients, total_norm


class GradClipCallback(Attached):
    """Scales the optimizer's gradients down to `max_norm`, and records `optim/grad_norm`.

    It runs before other callbacks, which then see gradients that are unscaled and clipped. They
    stay scaled only for an optimizer that insists on unscaling them itself. A step whose norm is
    NaN or infinite is skipped.
    """

    needed_hooks = ("on_before_optimizer_step",)

    def __init__(self, max_norm: float, norm_type: float = 2.0) -> None:
        super().__init__()
        self._max_norm = _checks.number("max_norm", max_norm)
        self._norm_type = _checks.number("norm_type", norm_type)
        if not (self._max_norm > 0 and self._norm_type > 0):
            raise ValueError(
                f"max_norm and norm_type must be above 0, not {max_norm} and {norm_type}."
            )
        self.priority: dict[str, float] = {"on_before_optimizer_step": _priorities.CLIP}

    def clips_to(self) -> float:
        """The norm to which the callback clips."""
        return self._max_norm

    @torch.no_grad()
    def on_before_optimizer_step(
        self, model: Any, optimizer: Any, scheduler: Any, grad_scaler: Any, iteration: int = 0
    ) -> None:
        if is_deepspeeds(optimizer):
            raise TypeError(
                "DeepSpeed keeps the gradients to itself, so GradClipCallback cannot clip them. "
                "Remove it, and set gradient_clipping in DeepSpeed's config."
            )
        refuse_spikes_behind("GradClipCallback", optimizer, "Remove it")
        scale = scale_of(grad_scaler)
        parameters: list[Tensor] = []
        norms = []
        # The scaler steps a container whole if that has groups, and otherwise each of its parts.
        for stepped in (
            [optimizer] if hasattr(optimizer, "param_groups") else leaf_optimizers(optimizer)
        ):
            is_scaled = scale is not None and not _unscale(grad_scaler, stepped)
            unscale = scale.reciprocal() if scale is not None and is_scaled else 1.0
            if own := _parameters(stepped):
                refuse_fsdp1(own, "GradClipCallback")
                parameters += own
                gradients = [placed_like(p.grad, p) for p in own if p.grad is not None]
                norms.append(total_norm(gradients, own, unscale, self._norm_type))
        if not norms:
            return
        stacked = torch.stack([norm.to(norms[0].device) for norm in norms])
        total = torch.linalg.vector_norm(stacked, self._norm_type)
        scale_gradients(parameters, clip_factor(total, self._max_norm))
        is_finite = total.isfinite()
        if any(parameter.grad is not None for parameter in parameters):
            self._run.record("optim/grad_norm", total.nan_to_num(0, 0), is_finite)
        if scale is not None:
            return  # The scaler skips such a step.
        if all(isinstance(leaf, torch.optim.Optimizer) for leaf in leaf_optimizers(optimizer)):
            request_skip(optimizer, ~is_finite)
        elif not is_finite:
            raise FloatingPointError(
                f"The gradients' norm is {total}, and a {type(optimizer).__name__} cannot skip a "
                "step. Skip such batches in your loop."
            )


def _parameters(optimizer: Any) -> list[Tensor]:
    groups = (group for leaf in leaf_optimizers(optimizer) for group in leaf.param_groups)
    return [parameter for group in groups for parameter in group["params"]]


def _unscale(scaler: Any, optimizer: Any) -> bool:
    """Returns whether the gradients are now unscaled."""
    if is_unscaled(scaler, optimizer):
        return True
    # One that is handed the scaler would unscale again, and the scaler refuses fp16 gradients.
    if getattr(optimizer, "_step_supports_amp_scaling", False) and (
        "grad_scaler" in inspect.signature(optimizer.step).parameters
        or any(getattr(p.grad, "dtype", None) == torch.float16 for p in _parameters(optimizer))
    ):
        return False
    scaler.unscale_(optimizer)
    return True
