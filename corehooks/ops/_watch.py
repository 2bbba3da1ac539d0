"""Looks at many dicts or tensors, for which the engine runs no Python."""

from __future__ import annotations

from itertools import chain, compress
from operator import methodcaller
from typing import Any

from torch import Tensor

from corehooks._torch.tensors import address, any_dtensor, is_dtensor, local_shards
from corehooks.ops import _native, _python_engine

_items = methodcaller("items")


def identities(dicts: list[Any]) -> object:
    """Changes with any key or value, for as long as the caller keeps the old ones alive."""
    if (engine := _native.engine()) and (found := engine.identities(dicts)):
        return found
    lengths = list(map(len, dicts))
    items = list(chain.from_iterable(chain.from_iterable(map(_items, compress(dicts, lengths)))))
    return items[::2], list(map(id, items[1::2])), lengths


def gradients_of(tensors: list[Tensor]) -> list[Any]:
    """The `grad` of each."""
    engine = _native.engine()
    return engine.gradients(tensors) if engine else [tensor.grad for tensor in tensors]


def layouts_and_addresses(tensors: list[Tensor]) -> tuple[object, object]:
    """A layout is the dtype, device, shape and strides of this rank's shard."""
    if not (engine := _native.engine()):
        shards = local_shards(tensors)
        if _python_engine.are_plain(shards):
            return _python_engine.layouts(shards), list(map(Tensor.data_ptr, shards))
        return list(map(_layout, shards)), list(map(address, shards))
    # The engine finds DTensors unreadable, which spares the usual model a search for them.
    shards = local_shards(tensors) if tensors and is_dtensor(tensors[0]) else tensors
    layouts, addresses, unreadable = engine.describe(shards)
    if any_dtensor(shards[row] for row in unreadable):
        return layouts_and_addresses(local_shards(shards))
    return (layouts, [_layout(shards[row]) for row in unreadable]), addresses


def _layout(tensor: Tensor | None) -> object:
    if tensor is None:  # A buffer may be.
        return None
    return tensor.dtype, tensor.device, tensor.shape, tensor.is_sparse or tensor.stride()
