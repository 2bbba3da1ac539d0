"""Which tensors hold an average in place of their own values, for those who must not touch them."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from torch import Tensor

open_swaps: dict[Any, frozenset[int]] = {}
"""Each open swap, oldest first, with the ids of its tensors. Two EMAs may swap into one model."""


def holds_an_average(tensors: Iterable[Tensor]) -> bool:
    """Whether some open swap concerns any of these tensors."""
    ids = set(map(id, tensors)) if open_swaps else set()
    return any(not each.isdisjoint(ids) for each in open_swaps.values())
