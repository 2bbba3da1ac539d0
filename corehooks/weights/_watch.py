"""Notices changes to many dicts or tensors, with no Python code for each if the engine is there."""

from __future__ import annotations

import enum
import operator
from typing import Any

from torch import Tensor, nn

from corehooks._tensors import address, is_tracing
from corehooks.ops import _native

_dtype_device_and_shape = operator.attrgetter("dtype", "device", "shape")
_nbytes = operator.attrgetter("nbytes")


class DictWatch:
    """Tells whether some dicts still hold the very same objects."""

    def __init__(self, dicts: list[Any]) -> None:
        self._dicts, self._engine = dicts, _native.engine()
        self._identities = self._engine and self._engine.identities(dicts)
        self._empty = [each for each in dicts if not len(each)]
        self._filled = [each for each in dicts if len(each)]
        # These also keep the objects alive, so that no other can take the identity of one.
        self._holders = [each for each in self._filled for _ in range(len(each))]
        self._keys = [key for each in self._filled for key, _ in each.items()]
        self._values = [value for each in self._filled for _, value in each.items()]

    def is_unchanged(self) -> bool:
        if self._engine and self._identities:
            return bool(self._engine.identities(self._dicts) == self._identities)
        return (
            not any(self._empty)
            and sum(map(len, self._filled)) == len(self._keys)
            and all(map(operator.contains, self._holders, self._keys))
            and all(
                map(operator.is_, map(operator.getitem, self._holders, self._keys), self._values)
            )
        )


class Change(enum.IntEnum):
    NONE = 0
    ADDRESS = 1
    """Some tensor is in other memory, and otherwise as it was."""
    LAYOUT = 2
    """Some tensor has another dtype, device, shape or strides, or was freed."""


class TensorWatch:
    """Tells how a list of tensors differs from the one that it was made for."""

    def __init__(self, tensors: list[Tensor]) -> None:
        self._engine = _native.engine()
        if self._engine:
            self._layouts, self._addresses = self._describe_natively(tensors)
        else:
            self._layouts, self._addresses = _layouts(tensors), _addresses_and_sizes(tensors)

    def change(self, tensors: list[Tensor], *, thorough: bool = False) -> Change:
        """Without the engine, layouts would take as long as an update. They are then compared
        only if `thorough`, or if some address or size differs.
        """
        if self._engine:
            layouts, addresses = self._describe_natively(tensors)
        else:
            addresses = _addresses_and_sizes(tensors)
            if addresses == self._addresses and not thorough:
                return Change.NONE
            layouts = _layouts(tensors)
        if layouts != self._layouts:
            return Change.LAYOUT
        return Change.NONE if addresses == self._addresses else Change.ADDRESS

    def _describe_natively(self, tensors: list[Tensor]) -> tuple[object, object]:
        assert self._engine is not None
        layouts, addresses, unreadable = self._engine.describe(tensors)
        return (layouts, _layouts([tensors[row] for row in unreadable])), addresses


def _layouts(tensors: list[Tensor]) -> list[object]:
    return [(_dtype_device_and_shape(t), t.is_sparse or t.stride()) for t in tensors]


def _addresses_and_sizes(tensors: list[Tensor]) -> object:
    if is_tracing() or not set(map(type, tensors)) <= {Tensor, nn.Parameter}:
        return list(map(address, tensors)), _layouts(tensors)
    return list(map(Tensor.data_ptr, tensors)), list(map(_nbytes, tensors))
