"""Builds what a Trainer was given as factories, and checks what it was given built."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from typing import Any

from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from corehooks._torch import module_utils
from corehooks._torch.optimizers import leaf_optimizers, parameters_of
from corehooks.run._stand_ins import ConstantSchedule
from corehooks.train._data import is_a_function


def check(step: object, val_loader: object, max_val_iter: int | None) -> None:
    if not callable(step):
        raise TypeError(f"step must be a function of the model and a batch, not {step!r}.")
    check_validation_loader(val_loader)
    if is_a_function(val_loader) and max_val_iter is None:
        raise TypeError("val_loader is a function, which never ends. Pass Trainer(max_val_iter=).")


def check_validation_loader(val_loader: object) -> None:
    if isinstance(val_loader, Mapping):
        raise TypeError(
            "val_loader is a dict, but Trainer validates on one loader. Join the data sets, as "
            "with ConcatDataset, or use a trainer that takes several."
        )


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


def put_in_train_mode(wrapped: nn.Module, optimizer: Optimizer) -> None:
    """Puts a model that is in eval mode in train mode. In any other, parts stay as they were set.

    Only the Hugging Face models that the optimizer trains do not: those arrive in eval mode, and
    peft wraps them in a module that is in train mode.
    """
    if not module_utils.unwrap(wrapped).training:
        wrapped.train()
        return
    held = (each for leaf in leaf_optimizers(optimizer) for each in parameters_of(leaf))
    trained, waiting = {id(each) for each in held if each.requires_grad}, [wrapped]
    while waiting:
        if (module := waiting.pop()).training:
            waiting += module.children()
        elif _is_hugging_faces(module) and not trained.isdisjoint(map(id, module.parameters())):
            staying = [part for part in module.modules() if _stays_in_eval_mode(part, trained)]
            module.train()
            for part in staying:
                part.eval()


def _is_hugging_faces(module: nn.Module) -> bool:
    return hasattr(type(module), "save_pretrained")


def _stays_in_eval_mode(part: nn.Module, trained: set[int]) -> bool:
    """Whether the part is a norm, or a frozen Hugging Face model, that is in eval mode.

    Such a norm keeps its statistics, which users ask for while they train it. A mere layer that is
    frozen still needs its dropout.
    """
    if part.training:
        return False
    return hasattr(part, "running_mean") or (
        _is_hugging_faces(part) and trained.isdisjoint(map(id, part.parameters()))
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
