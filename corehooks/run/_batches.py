"""The length of a data loader, and the size and the device of a batch."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Mapping, MutableMapping
from typing import Any

import torch
from torch import Tensor


def length_of(loader: Any) -> int | None:
    """The loader's number of batches, if it is known. A DataLoader has `__len__` either way."""
    try:
        return len(loader)
    except (TypeError, NotImplementedError):
        return None


def first_dimension(batch: Any) -> int:
    """The first dimension of the batch's first tensor that has one, or else 1."""
    size = _first_dimension(batch)
    return 1 if size is None else size


def _first_dimension(batch: Any) -> int | None:
    if isinstance(batch, Tensor):
        return batch.size(0) if batch.dim() else None
    if isinstance(batch, list | tuple):
        parts: Any = batch
    elif isinstance(batch, Mapping):
        parts = batch.values()
    else:
        parts = [getattr(batch, name) for name in getattr(batch, "__dataclass_fields__", ())]
    for part in parts:
        if (size := _first_dimension(part)) is not None:
            return size
    return None


def to_device(batch: Any, device: torch.device) -> Any:
    """The batch on `device`, in new lists and dicts: callbacks may change those in place."""
    if isinstance(batch, Tensor):
        # Toward the CPU, a non-blocking copy could be read before it has arrived.
        return batch if batch.device == device else batch.to(device, non_blocking=batch.is_cpu)
    if type(batch) in (list, tuple):
        return type(batch)([to_device(part, device) for part in batch])
    if type(batch) is dict:
        return {key: to_device(part, device) for key, part in batch.items()}
    if callable(getattr(batch, "to", None)):
        return batch.to(device)
    if isinstance(batch, tuple) and hasattr(batch, "_make"):
        return batch._make(to_device(part, device) for part in batch)
    if isinstance(batch, MutableMapping):
        moved = copy.copy(batch)
        moved.update({key: to_device(part, device) for key, part in batch.items()})
        return moved
    if dataclasses.is_dataclass(batch) and not isinstance(batch, type):
        moved_fields = copy.copy(batch)
        for field in dataclasses.fields(batch):
            object.__setattr__(
                moved_fields, field.name, to_device(getattr(batch, field.name), device)
            )
        return moved_fields
    return batch
