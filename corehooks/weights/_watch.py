"""Notices changes to dicts, tensors or a model. With the engine, no Python runs for each tensor."""

from __future__ import annotations

import enum
import operator
from types import NoneType
from typing import Any

from torch import Tensor, nn

from corehooks import _modules
from corehooks._tensors import address, any_dtensor, is_tracing, local_shards
from corehooks.ops import _native
from corehooks.weights._entries import Entry

layout = operator.attrgetter("dtype", "device", "shape")
_nbytes = operator.attrgetter("nbytes")
_requires_grad = operator.attrgetter("requires_grad")
_gradient = operator.attrgetter("grad")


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


class ModelWatch:
    """Tells how a model differs from what it was when `included` was listed."""

    def __init__(self, model: nn.Module, included: list[Entry]) -> None:
        modules = [module for _, module in _modules.named_modules(model)]
        self._backend = _native.forced_backend(), is_tracing()
        # A forward pass may rebind a buffer, so of those only the names and types count.
        self._with_buffers = [module for module in modules if len(module._buffers)]
        self._buffer_names = self._describe_buffers()
        self._dicts = DictWatch(
            [each for module in modules for each in (module._modules, module._parameters)]
            + [module._buffers for module in modules if not len(module._buffers)]
        )
        entries = [entry for entry in included if entry.values]
        self._frozen = [entry.tensor for entry in included if not entry.values]
        self._parameters = [entry.parameter for entry in entries if entry.parameter is not None]
        self._buffers = [entry for entry in entries if entry.is_buffer]
        self._is_sharded = any_dtensor(self._parameters)
        self._first = [(entry.tensor, layout(entry.tensor)) for entry in entries[:1]]
        self.note_addresses()

    def note_addresses(self) -> None:
        self._parameter_watch = TensorWatch(self._parameter_shards())
        self._buffer_watch = TensorWatch(self._buffer_shards())

    def has_other_tensors(self) -> bool:
        return (
            not self._dicts.is_unchanged()
            or self._describe_buffers() != self._buffer_names
            or any(map(_requires_grad, self._frozen))
            or not set(map(type, map(_gradient, self._frozen))) <= {NoneType}
        )

    def changes(self, thorough: bool) -> tuple[Change, Change]:
        """That of the parameters, and that of the buffers."""
        if self._backend != (_native.forced_backend(), is_tracing()) or self.has_other_tensors():
            return Change.LAYOUT, Change.LAYOUT
        parameters = self._parameter_watch.change(self._parameter_shards(), thorough=thorough)
        if not self._buffers:
            return parameters, Change.NONE
        return parameters, self._buffer_watch.change(self._buffer_shards(), thorough=thorough)

    def first_tensor_was_converted(self) -> bool:
        return any(layout(tensor) != before for tensor, before in self._first)

    def _parameter_shards(self) -> list[Tensor]:
        return local_shards(self._parameters) if self._is_sharded else self._parameters

    def _buffer_shards(self) -> list[Tensor]:
        return local_shards([entry.tensor for entry in self._buffers])

    def _describe_buffers(self) -> list[tuple[str, type, bool]]:
        return [
            (key, type(value), key in module._non_persistent_buffers_set)
            for module in self._with_buffers
            for key, value in module._buffers.items()
        ]


def _layouts(tensors: list[Tensor]) -> list[object]:
    return [(layout(t), t.is_sparse or t.stride()) for t in tensors]


def _addresses_and_sizes(tensors: list[Tensor]) -> object:
    if is_tracing() or not set(map(type, tensors)) <= {Tensor, nn.Parameter}:
        return list(map(address, tensors)), _layouts(tensors)
    return list(map(Tensor.data_ptr, tensors)), list(map(_nbytes, tensors))
