"""Cosmos's own kinds of EMA: a module in `model.ema`, and a second network."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from corehooks import ops
from corehooks._torch import module_utils
from corehooks._torch.tensors import local
from corehooks.core import _checks


class EMAModelCallback:
    """Calls `model.ema.update_average(model, iteration)` after each optimizer step."""

    def __init__(self) -> None:
        self._stepped = False

    def on_train_start(self, model: Any, iteration: int = 0) -> None:
        enabled, present = model.config.ema.enabled, getattr(model, "ema", None) is not None
        if enabled != present:
            raise ValueError(
                f"model.config.ema.enabled is {enabled}, but the model has "
                f"{'an' if present else 'no'} ema. Build model.ema exactly when it is enabled."
            )
        if enabled:
            model.ema = model.ema.to(dtype=torch.float32)

    def on_before_zero_grad(
        self, model: Any, optimizer: Any, scheduler: Any, iteration: int = 0
    ) -> None:
        self._stepped = True

    # After every callback's master copy, wherever it stands, and before Cosmos saves.
    def on_training_step_batch_end(
        self, model: Any, data_batch: Any, output_batch: Any, loss: Any, iteration: int = 0
    ) -> None:
        stepped, self._stepped = self._stepped, False
        if stepped and model.config.ema.enabled:
            model.ema.update_average(model, iteration + 1)


class FusedEMAUpdater:
    """Stands in for Cosmos's updaters of a second network, and pairs parameters by name."""

    def __init__(self) -> None:
        self._cached: list[Tensor] | None = None

    @property
    def is_cached(self) -> bool:
        return self._cached is not None

    def update_average(
        self, src_model: nn.Module, tgt_model: nn.Module, beta: float = 0.9999
    ) -> None:
        sources, targets = _paired(src_model, tgt_model)
        if narrow := {target.dtype for target in targets if target.itemsize < 4}:
            raise TypeError(
                f"An average in {narrow.pop()} would not move. Keep tgt_model in float32."
            )
        ops.ema_update_(targets, sources, beta)

    def copy_to(self, src_model: nn.Module, tgt_model: nn.Module) -> None:
        sources, targets = _paired(src_model, tgt_model)
        _copy(targets, sources)

    def cache(self, parameters: Iterable[Tensor], is_cpu: bool = False) -> None:
        if self._cached is not None:
            raise RuntimeError("The parameters are cached already. Call restore() first.")
        shards = (local(parameter).detach() for parameter in parameters)
        self._cached = [shard.to("cpu" if is_cpu else shard.device, copy=True) for shard in shards]

    def restore(self, parameters: Iterable[Tensor]) -> None:
        if self._cached is None:
            raise RuntimeError("No parameters are cached. Call cache() first.")
        _copy(list(parameters), self._cached)
        self._cached = None


@torch.no_grad()
def _copy(targets: list[Tensor], sources: list[Tensor]) -> None:
    for target, source in list(zip(targets, sources, strict=True)):
        local(target).copy_(local(source))
    torch.clear_autocast_cache()


def _paired(source: nn.Module, target: nn.Module) -> tuple[list[Tensor], list[Tensor]]:
    named = []
    for model in (source, target):
        module_utils.reshard(model)
        named.append({module_utils.plain_name(model, n): p for n, p in model.named_parameters()})
    sources, targets = named
    if unmatched := sorted(sources.keys() ^ targets.keys()):
        raise ValueError(f"Only one of the two networks has {_checks.some_of(unmatched)}.")
    return [sources[name] for name in targets], list(targets.values())
