"""Notices cheaply that tensors or dicts have changed. Results are good only for comparing."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from corehooks._tensors import address, local_shards
from corehooks.ops import _native


class Survey(NamedTuple):
    layouts: object
    """Dtypes, devices, shapes and strides."""
    addresses: object
    shards: list[Tensor]


def survey(tensors: list[Tensor]) -> Survey:
    native = _native.fingerprints()
    if native and (packed := native.tensors(tensors)):
        return Survey(packed[0], packed[1], tensors)
    shards = local_shards(tensors)
    wholes = [
        None if whole is shard else whole.shape
        for whole, shard in zip(tensors, shards, strict=True)
    ]
    layouts, addresses = (native and native.tensors(shards)) or _describe(shards)
    return Survey((wholes, layouts), addresses, shards)


def negations(found: Survey) -> list[bool]:
    """Which are lazily negated views. Asking takes longer than all the rest of the survey."""
    return list(map(Tensor.is_neg, found.shards))


def entries(dicts: list[Any]) -> object:
    """The identity of each key and value. Keep those alive, or others may take their place."""
    native = _native.fingerprints()
    return (native and native.entries(dicts)) or [
        [(key, id(value)) for key, value in each.items()] for each in dicts
    ]


def entry_types(dicts: list[Any]) -> object:
    """Like `entries`, but a value may give way to another of its type."""
    native = _native.fingerprints()
    return (native and native.entry_types(dicts)) or [
        [(key, type(value)) for key, value in each.items()] for each in dicts
    ]


def _describe(tensors: list[Tensor]) -> tuple[object, object]:
    strided = [t if isinstance(t, Tensor) and t.layout == torch.strided else None for t in tensors]
    return (
        [None if t is None else (type(t), t.dtype, t.device, t.shape, t.stride()) for t in strided],
        list(map(address, tensors)),
    )
