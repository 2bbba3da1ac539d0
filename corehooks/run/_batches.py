"""The length of a data loader, and the size of a batch."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from torch import Tensor


def length_of(loader: Any) -> int | None:
    """Its number of batches, if it has one. A DataLoader has `__len__` either way."""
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
