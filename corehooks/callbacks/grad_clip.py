"""Gradient clipping by the global norm."""

from __future__ import annotations

import inspect
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from corehooks import _checks
from corehooks._optimizers import is_deepspeeds, leaf_optimizers
from corehooks._tensors import local, placement, whole
from corehooks.callbacks import _priorities
from corehooks.callbacks._attached import Attached
from corehooks.callbacks._scaling import is_unscaled, scale_of


class GradClipCallback(Attached):
    """Scales the optimizer's gradients down to `max_norm`, and records `optim/grad_norm`.

    It runs before other callbacks, which then see gradients that are unscaled and clipped. They
    stay scaled only for an optimizer that insists on unscaling them itself.
    """

    def __init__(self, max_norm: float, norm_type: float = 2.0) -> None:
        super().__init__()
        self._max_norm = _checks.number("max_norm", max_norm)
        self._norm_type = _checks.number("norm_type", norm_type)
        if not (self._max_norm > 0 and self._norm_type > 0):
            raise ValueError(
                f"max_norm and norm_type must be above 0, not {max_norm} and {norm_type}."
            )
        self.priority: dict[str, float] = {"on_before_optimizer_step": _priorities.CLIP}

    @torch.no_grad()
    def on_before_optimizer_step(
        self, model: Any, optimizer: Any, scheduler: Any, grad_scaler: Any, iteration: int = 0
    ) -> None:
        if is_deepspeeds(optimizer):
            raise TypeError(
                "DeepSpeed keeps the gradients to itself, so GradClipCallback cannot clip them. "
                "Remove it, and set gradient_clipping in DeepSpeed's config."
            )
        scale = scale_of(grad_scaler)
        # A foreach op takes one device, and either plain tensors or DTensors of one mesh.
        alike: dict[tuple[bool, object, object], list[Tensor]] = {}
        # The scaler steps a container whole if that has groups, and otherwise each of its parts.
        for stepped in (
            [optimizer] if hasattr(optimizer, "param_groups") else leaf_optimizers(optimizer)
        ):
            scaled = scale is not None and not _unscale(grad_scaler, stepped)
            for gradient in _gradients(stepped):
                alike.setdefault((scaled, gradient.device, placement(gradient)), []).append(
                    gradient
                )
        if not alike:
            return
        norms = [
            self._norm(gradients, scale if key[0] else None) for key, gradients in alike.items()
        ]
        stacked = torch.stack([norm.to(norms[0].device) for norm in norms])
        total = torch.linalg.vector_norm(stacked, self._norm_type)
        factor = (self._max_norm / (total + 1e-6)).clamp(max=1.0)
        for gradients in alike.values():
            torch._foreach_mul_(list(map(local, gradients)), factor.to(gradients[0].device))
        if scale is not None:  # An overflow only skips the step, and must not swamp the mean.
            self._run.record("optim/grad_norm", total.nan_to_num(0, 0), total.isfinite())
        else:
            self._run.record("optim/grad_norm", total)

    def _norm(self, gradients: list[Tensor], scale: Tensor | None) -> Tensor:
        if scale is None:
            return whole(torch.nn.utils.get_total_norm(gradients, self._norm_type)).float()
        # In fp16 the norm of scaled gradients would overflow.
        norms = [
            torch.linalg.vector_norm(g, self._norm_type, dtype=torch.float32) for g in gradients
        ]
        total = whole(torch.linalg.vector_norm(torch.stack(norms), self._norm_type))
        return total / scale.to(total.device).reshape(())


def _gradients(optimizer: Any) -> Iterator[Tensor]:
    for leaf in leaf_optimizers(optimizer):
        for group in leaf.param_groups:
            for tensor in group["params"]:
                if tensor.grad is not None and tensor.grad.is_sparse:
                    tensor.grad = tensor.grad.coalesce()
                    yield tensor.grad.values()
                elif tensor.grad is not None:
                    yield tensor.grad


def _unscale(scaler: Any, optimizer: Any) -> bool:
    """Returns whether the gradients are now unscaled."""
    if is_unscaled(scaler, optimizer):
        return True
    # One that is handed the scaler would unscale again, and the scaler refuses fp16 gradients.
    if getattr(optimizer, "_step_supports_amp_scaling", False) and (
        "grad_scaler" in inspect.signature(optimizer.step).parameters
        or any(gradient.dtype == torch.float16 for gradient in _gradients(optimizer))
    ):
        return False
    scaler.unscale_(optimizer)
    return True
