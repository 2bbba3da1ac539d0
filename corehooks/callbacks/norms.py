"""The norms of each layer's weights and gradients."""

from __future__ import annotations

from importlib import import_module
from typing import Any

import torch
from torch import Tensor, nn

from corehooks._torch import module_utils
from corehooks._torch.optimizers import is_deepspeeds, is_unscaled, leaf_optimizers, scale_of
from corehooks._torch.tensors import placed_like
from corehooks.callbacks import _priorities
from corehooks.callbacks._attached import Attached
from corehooks.core import _checks
from corehooks.optim._norm import norms_of, refuse_fsdp1


class NormMonitorCallback(Attached):
    """Records `weight_norm/<layer>` and `grad_norm/<layer>` of trained layers at each logging step.

    Gradients are taken unscaled, before `GradClipCallback` clips them.

    Args:
        depth: Parts of a name that make a layer: 2 gives "blocks.0". By default, each module.
    """

    needed_hooks = ("on_before_optimizer_step",)

    def __init__(self, depth: int | None = None) -> None:
        super().__init__()
        self._depth = _checks.optional_count("depth", depth)
        self._last: int | None = None
        self._stride = 1
        self.priority: dict[str, float] = {"on_before_optimizer_step": _priorities.CLIP + 1}

    @torch.no_grad()
    def on_before_optimizer_step(
        self, model: nn.Module, optimizer: Any, scheduler: Any, grad_scaler: Any, iteration: int = 0
    ) -> None:
        # Lightning counts a step for each optimizer, so a GAN's iteration rises by two.
        if self._last is not None and iteration > self._last:
            self._stride = iteration - self._last
        self._last, every = iteration, self._run.logging_iter
        if (iteration + self._stride) // every == iteration // every:
            return
        scale = scale_of(grad_scaler)
        stepped = [optimizer, *leaf_optimizers(optimizer)]
        if scale is not None and any(is_unscaled(grad_scaler, each) for each in stepped):
            scale = None
        weights: dict[str, list[Tensor]] = {}
        for name, weight in model.named_parameters():
            if weight.requires_grad:
                *path, own = module_utils.plain_name(model, name).split(".")
                weights.setdefault(".".join(path[: self._depth]) or own, []).append(weight)
        gradients = {
            layer: [placed_like(w.grad, w) for w in each if w.grad is not None]
            for layer, each in weights.items()
        }
        trained = [weight for each in weights.values() for weight in each]
        if not trained:
            return
        refuse_fsdp1(trained, "NormMonitorCallback")
        if is_deepspeeds(optimizer):
            self._record_under_deepspeed(weights, optimizer)
            return
        for kind, layers, factor in (
            ("weight_norm", weights, 1.0),
            ("grad_norm", gradients, 1.0 if scale is None else scale.reciprocal()),
        ):
            found = norms_of(list(layers.values()), trained, factor)
            for (layer, tensors), norm in zip(layers.items(), found, strict=True):
                if tensors:
                    self._run.record(f"{kind}/{layer}", norm, reduce="last")

    def _record_under_deepspeed(self, weights: dict[str, list[Tensor]], optimizer: Any) -> None:
        """Records the layers' norms under DeepSpeed.

        Each rank has only a part of the gradients, so all gather them, a tensor at a time.
        """
        utils = import_module("deepspeed.utils")

        def whole_weight(weight: Tensor) -> Any:  # Under ZeRO-3 the weights are in parts too.
            return utils.safe_get_full_fp32_param(weight) if hasattr(weight, "ds_id") else weight

        for kind, gather, scale in (
            ("weight_norm", whole_weight, 1),
            ("grad_norm", utils.safe_get_full_grad, getattr(optimizer, "loss_scale", 1)),
        ):
            for layer, tensors in weights.items():
                whole = (tensor for tensor in map(gather, tensors) if tensor is not None)
                if norms := [tensor.float().norm() for tensor in whole]:
                    norm = torch.stack(norms).norm() / scale
                    self._run.record(f"{kind}/{layer}", norm, reduce="last")
