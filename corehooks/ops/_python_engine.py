"""Reads rows as csrc/engine does, for an install that had no compiler. It launches nothing."""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch import Tensor, UntypedStorage, nn

from corehooks.ops._overlap import dense_and_alike
from corehooks.ops._reference import OPS

_OPS = {op.name: op for op in OPS}
_FLOATS = (torch.float32, torch.bfloat16, torch.float16)
_kind, _nbytes = operator.attrgetter("dtype", "device", "shape"), operator.attrgetter("nbytes")


class Batch(NamedTuple):
    """Rows of the same dtypes and device."""

    rows: list[int]
    read_from: object
    """The layouts of the first column, and the addresses and sizes of the others."""
    first_addresses: list[int]


def read(
    op: str, columns: list[list[Tensor]], first_written: int
) -> tuple[list[tuple[Batch, int]], list[int], bool]:
    """Each batch with one of its rows, the rows that are in none, and whether any may overlap."""
    if not all(map(are_plain, columns)):
        return [], list(range(len(columns[0]))), True
    described = _describe(columns)
    all_layouts = described[0], *map(layouts, columns[1:])
    by_kind: dict[object, list[int]] = {}
    for row, cells in enumerate(zip(*all_layouts, strict=True)):
        by_kind.setdefault(_kind_of_row(op, cells), []).append(row)
    by_kind.pop("empty", None)
    left = by_kind.pop(None, [])
    may_overlap = bool(left) or not all(map(_are_whole, columns))
    if first_written < len(columns):
        may_overlap = may_overlap or _any_overlap(list(chain.from_iterable(columns)))
    addresses = list(map(Tensor.data_ptr, columns[0]))
    return (
        [(Batch(own, described, addresses), own[0]) for own in by_kind.values()],
        left,
        may_overlap,
    )


def reread(batches: list[Batch], columns: list[list[Tensor]]) -> bool:
    """Whether the batches of one `read` describe these columns, of which the first may be new."""
    if not (batches and are_plain(columns[0]) and _describe(columns) == batches[0].read_from):
        return False
    has_moved = list(map(Tensor.data_ptr, columns[0])) != batches[0].first_addresses
    return not has_moved or _are_whole(columns[0])


def rows(batch: Batch) -> list[int]:
    return batch.rows


def are_plain(tensors: Sequence[Any]) -> bool:
    """Whether all tensors are of no subclass and have memory, unlike sparse tensors and vmap's."""
    are_plain_types = set(map(type, tensors)) <= {Tensor, nn.Parameter}
    return are_plain_types and all(map(torch._C._has_storage, tensors))


def layouts(tensors: Sequence[Tensor]) -> list[tuple[Any, ...]]:
    """The dtype, device and shape of each plain tensor, and its strides."""
    return list(zip(map(_kind, tensors), map(Tensor.stride, tensors), strict=True))


def _describe(columns: list[list[Tensor]]) -> tuple[list[Any], list[int], list[int]]:
    others = list(chain.from_iterable(columns[1:]))
    return layouts(columns[0]), list(map(Tensor.data_ptr, others)), list(map(_nbytes, others))


@functools.lru_cache(4096)
def _kind_of_row(name: str, cells: tuple[Any, ...]) -> object:
    """What the rows of one batch share. None for a row that no kernel would take."""
    op, (_, device, shape) = _OPS[name], cells[0][0]
    walked = []
    for column, ((dtype, own_device, own_shape), strides) in enumerate(cells):
        # Averages and masters, which are float32 in the op's sample, can be nothing else.
        is_wide = column >= len(op.columns) or (column and op.sample[0][column] == torch.float32)
        if dtype not in _FLOATS[: 1 if is_wide else None] or own_device != device:
            return None
        if column not in op.per_row and own_shape == shape:
            walked.append(torch.empty_strided(shape, strides, device="meta"))
        elif column not in op.per_row or own_shape.numel() != 1:
            return None
    if not shape.numel():
        return "empty"
    return (device, *(cell[0][0] for cell in cells)) if dense_and_alike(walked) else None


def _are_whole(dense: list[Tensor]) -> bool:
    """Whether each tensor's storage reaches to the tensor's end, which offloading changes."""
    storages = list(map(Tensor.untyped_storage, dense))
    starts, sizes = map(UntypedStorage.data_ptr, storages), map(UntypedStorage.nbytes, storages)
    return all(map(operator.le, _ends(dense), map(operator.add, starts, sizes)))


def _any_overlap(dense: list[Tensor]) -> bool:
    starts, ends = sorted(map(Tensor.data_ptr, dense)), sorted(_ends(dense))
    return any(map(operator.gt, ends, starts[1:]))


def _ends(dense: list[Tensor]) -> list[int]:
    return list(map(operator.add, map(Tensor.data_ptr, dense), map(_nbytes, dense)))
