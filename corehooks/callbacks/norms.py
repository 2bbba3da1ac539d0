"""The norms of each layer's weights and gradients."""

from __future__ import annotations

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from corehooks import _checks, _modules
from corehooks._optimizers import leaf_optimizers
from corehooks._tensors import is_dtensor, local, placed_like, placement
from corehooks.callbacks import _priorities
from corehooks.callbacks._attached import Attached
from corehooks.callbacks._scaling import is_unscaled, scale_of


class NormMonitorCallback(Attached):
    """Records `weight_norm/<layer>` and `grad_norm/<layer>` of trained layers at each logging step.

    Gradients are taken unscaled, before `GradClipCallback` clips them.

    Args:
        depth: Parts of a name that make a layer: 2 gives "blocks.0". By default, each module.
    """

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
        alike: dict[object, list[tuple[str, Tensor]]] = {}
        for name, weight in model.named_parameters():
            if weight.requires_grad:
                *path, own = _modules.plain_name(model, name).split(".")
                layer = ".".join(path[: self._depth]) or own
                entries = alike.setdefault((weight.device, placement(weight)), [])
                entries.append((f"weight_norm/{layer}", weight))
                if weight.grad is not None:
                    entries.append((f"grad_norm/{layer}", placed_like(weight.grad, weight)))
        squares: dict[str, Tensor] = {}
        for entries in alike.values():
            for (name, _), square in zip(entries, _squares([t for _, t in entries]), strict=True):
                squares[name] = (
                    squares[name] + square.to(squares[name]) if name in squares else square
                )
        for name, square in squares.items():
            norm = square.sqrt()
            if scale is not None and name.startswith("grad_norm/"):
                norm = norm / scale.to(norm.device)
            self._run.record(name, norm, reduce="last")


def _squares(tensors: list[Tensor]) -> Tensor:
    """They are sharded alike, so one collective for each dimension of the mesh serves them all."""
    shards = [local(t).coalesce().values() if t.is_sparse else local(t) for t in tensors]
    wide = (torch.promote_types(shard.dtype, torch.float32) for shard in shards)
    norms = [
        torch.linalg.vector_norm(s, dtype=d).float() for s, d in zip(shards, wide, strict=True)
    ]
    squares = torch.stack(norms).square()
    if is_dtensor(first := tensors[0]):
        squares = squares.to(first.device_mesh.device_type)
        for dimension, how in enumerate(first.placements):
            if not how.is_replicate():
                dist.all_reduce(squares, group=first.device_mesh.get_group(dimension))
    return squares
