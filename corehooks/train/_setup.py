"""Builds what `fit` was given as factories, and checks what it was given built."""

from __future__ import annotations

import inspect
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from corehooks._torch._tensors import is_dtensor
from corehooks.run._stand_ins import ConstantSchedule


def build_optimizer(given: Optimizer | Callable[..., Optimizer], model: nn.Module) -> Optimizer:
    built: Any = given
    if callable(given) and not hasattr(given, "param_groups"):
        first = next(iter(inspect.signature(given).parameters), None)
        wants_parameters = first in ("params", "parameters")
        built = (
            given() if first is None else given(model.parameters() if wants_parameters else model)
        )
    if not hasattr(built, "param_groups"):
        raise TypeError(f"optimizer must be a torch optimizer, or return one; got {built!r}.")
    return built  # type: ignore[no-any-return]


def warn_of_lossy_accumulation(model: nn.Module, micro_batches: int) -> None:
    """From this many on, rounding the running sum can cost a tenth of each new term."""
    plain = (each for each in model.parameters() if each.requires_grad and not is_dtensor(each))
    for dtype in {each.grad_dtype or each.dtype for each in plain}:
        if dtype.itemsize == 2 and micro_batches * torch.finfo(dtype).eps >= 1 / 4:
            warnings.warn(
                f"The gradients of {micro_batches} micro-batches will be added up in {dtype}, "
                "which loses much of the later ones. Set parameter.grad_dtype = torch.float32 on "
                "each parameter, and use FusedAdamW or MasterWeightOptimizer.",
                stacklevel=3,
            )


def build_scheduler(
    given: LRScheduler | Callable[[Optimizer], LRScheduler] | None, optimizer: Optimizer
) -> LRScheduler:
    if given is None:
        return ConstantSchedule(optimizer)
    built = given if isinstance(given, LRScheduler) or not callable(given) else given(optimizer)
    if isinstance(built, ReduceLROnPlateau):
        raise TypeError(
            "ReduceLROnPlateau needs a metric. Step it from a callback's on_log_metrics."
        )
    if getattr(built, "optimizer", optimizer) is not optimizer:
        raise ValueError(
            "The scheduler drives another optimizer. If that one comes from a factory, pass the "
            "scheduler as a function of the optimizer."
        )
    return built
