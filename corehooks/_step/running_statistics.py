"""Keeps a bad batch out of BatchNorm's statistics, which move before a step can be skipped."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from corehooks._step.skipping import SkipDetector
from corehooks._torch.tensors import has_memory, local

_NAMES = ("running_mean", "running_var")


class RunningStatistics:
    """Keeps the last finite running mean and variance of a model's norms, to put them back."""

    def __init__(self, model: nn.Module) -> None:
        self._norms = [each for each in model.modules() if _NAMES[0] in each._buffers]
        self._finite: dict[object, Tensor] = {}
        self._detectors: list[SkipDetector] = []
        self.restore()

    def before_step(self, optimizer: Any, grad_scaler: Any) -> None:
        if self._norms:
            self._detectors.append(SkipDetector(optimizer, grad_scaler))

    def after_step(self) -> None:
        """Puts back the running statistics that are not finite, if the step could be skipped.

        It never waits.
        """
        detectors, self._detectors = self._detectors, []
        if any(detector.skipped() is not None for detector in detectors):
            self.restore()

    def restore(self) -> None:
        """Puts back the statistics that are not finite, and keeps the others for the next call."""
        alike: dict[object, list[Tensor]] = {}
        for buffer in (getattr(norm, name, None) for norm in self._norms for name in _NAMES):
            if not isinstance(buffer, Tensor) or nn.parameter.is_lazy(buffer):
                continue
            if has_memory(shard := local(buffer)) and shard.dim() == 1:
                # Through .data, as a GAN may still hold a graph that has saved them.
                alike.setdefault((shard.device, shard.dtype), []).append(shard.data)
        for kind, buffers in alike.items():
            values, earlier = torch.cat(buffers), self._finite.get(kind)
            if earlier is not None and earlier.shape == values.shape:
                values = torch.where(values.isfinite(), values, earlier)
                torch._foreach_copy_(
                    buffers, values.split_with_sizes(list(map(Tensor.numel, buffers)))
                )
            self._finite[kind] = values
