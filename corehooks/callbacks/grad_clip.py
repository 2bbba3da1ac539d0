"""Gradient clipping by the global norm."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from corehooks import _checks
from corehooks._optimizers import leaf_optimizers
from corehooks._tensors import local, placement, whole
from corehooks.callbacks import _priorities
from corehooks.callbacks._attached import Attached


class GradClipCallback(Attached):
    """Scales the optimizer's gradients down to `max_norm`, and records `optim/grad_norm`.

    It runs before other callbacks, which then see gradients that are unscaled and clipped.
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
        scaling = grad_scaler is not None and grad_scaler.is_enabled()
        if scaling:
            try:
                grad_scaler.unscale_(optimizer)
            except RuntimeError as error:  # The scaler has no public way to ask.
                if "already been called" not in str(error):
                    raise
        # A foreach op takes one device, and either plain tensors or DTensors of one mesh.
        alike: dict[object, list[Tensor]] = {}
        for leaf in leaf_optimizers(optimizer):
            for group in leaf.param_groups:
                for tensor in group["params"]:
                    if (gradient := tensor.grad) is not None:
                        if gradient.is_sparse:
                            tensor.grad = gradient.coalesce()
                            gradient = tensor.grad.values()
                        alike.setdefault((gradient.device, placement(gradient)), []).append(
                            gradient
                        )
        if not alike:
            return
        norms = [self._norm(gradients) for gradients in alike.values()]
        stacked = torch.stack([norm.to(norms[0].device) for norm in norms])
        total = torch.linalg.vector_norm(stacked, self._norm_type)
        factor = (self._max_norm / (total + 1e-6)).clamp(max=1.0)
        for gradients in alike.values():
            torch._foreach_mul_(list(map(local, gradients)), factor.to(gradients[0].device))
        if scaling:  # An overflow only skips the step, and must not swamp the mean.
            self._run.record("optim/grad_norm", total.nan_to_num(0, 0), total.isfinite())
        else:
            self._run.record("optim/grad_norm", total)

    def _norm(self, gradients: list[Tensor]) -> Tensor:
        norm = torch.nn.utils.get_total_norm(gradients, self._norm_type)
        return whole(norm).float()
