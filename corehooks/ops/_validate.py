"""Says what is wrong with rows that the kernels did not take, before anything is written."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence

import torch
from torch import Tensor

from corehooks._torch.tensors import has_memory, is_dtensor, placement
from corehooks.ops import _native
from corehooks.ops._overlap import dense_and_alike, extent, overlaps_itself, share_memory
from corehooks.ops._reference import Cells, Op

Columns = Sequence[Sequence[Tensor]]


def _name(op: Op, column: int, row: int | None = None) -> str:
    name = op.columns[column] if column < len(op.columns) else "averages"
    return name if row is None else f"{name}[{row}]"


def check_lengths(op: Op, columns: Columns) -> None:
    for position, column in enumerate(columns):
        if len(column) != len(columns[0]):
            raise ValueError(
                f"{_name(op, position)} has {len(column)} tensors but {_name(op, 0)} has "
                f"{len(columns[0])}, so index {min(len(column), len(columns[0]))} has no partner."
            )


def check_sharding(op: Op, columns: Columns, rows: Iterable[int]) -> None:
    for row in rows:
        first = columns[0][row]
        for position in {*range(1, len(columns))} - {*op.per_row}:
            tensor = columns[position][row]
            if placement(tensor) != placement(first):
                raise ValueError(
                    f"{_name(op, position, row)} and {_name(op, 0, row)} must be sharded alike, or "
                    "not at all."
                )
            if is_dtensor(tensor):
                _check_shape(op, position, row, tensor, first)


def _check_shape(op: Op, position: int, row: int, tensor: Tensor, first: Tensor) -> None:
    if tensor.shape != first.shape and position not in op.per_row:
        raise ValueError(
            f"{_name(op, position, row)} has shape {tuple(tensor.shape)} but {_name(op, 0, row)} "
            f"has {tuple(first.shape)}. Pair tensors of the same shape."
        )


def check_rows(op: Op, columns: Columns, rows: Iterable[int]) -> None:
    for row in rows:
        source = columns[0][row]
        for position, column in enumerate(columns):
            tensor, name = column[row], _name(op, position, row)
            if not isinstance(tensor, Tensor):
                raise TypeError(f"{name} is a {type(tensor).__name__}, not a tensor.")
            if tensor.layout != torch.strided:
                raise TypeError(f"{name} is {tensor.layout}. Call .to_dense() on it.")
            _check_shape(op, position, row, tensor, source)
            if source.is_meta and not tensor.is_meta:
                raise ValueError(f"{_name(op, 0, row)} is on the meta device, and has no values.")
            fractional = tensor.is_floating_point() or tensor.is_complex()
            if position >= len(op.columns) and (
                not fractional or tensor.is_complex() != source.is_complex()
            ):
                raise TypeError(
                    f"{name} is {tensor.dtype}, which cannot hold an average of {source.dtype}. "
                    "Keep averages in float32 or wider."
                )
            if position >= op.first_written and overlaps_itself(tensor):
                raise ValueError(f"{name} overlaps itself, as an expanded tensor does. Clone it.")


def is_whole(tensor: Tensor) -> bool:
    """Offloading shrinks a storage under its tensors, and most ops then crash the process."""
    if tensor.layout != torch.strided or not has_memory(tensor) or not tensor.numel():
        return True
    end = int(tensor.storage_offset()) * tensor.itemsize + extent(tensor)
    return tensor.untyped_storage().nbytes() >= end


def check_not_freed(tensor: Tensor, name: str) -> None:
    if not is_whole(tensor):
        raise ValueError(f"The memory of {name} has been freed. Gather it first.")


def check_memory(op: Op, columns: Columns) -> None:
    spans = []
    for position, column in enumerate(columns):
        for row, tensor in enumerate(column):
            if has_memory(tensor) and tensor.numel():
                check_not_freed(tensor, _name(op, position, row))
                spans.append((tensor.data_ptr(), position, row))
    unfinished: list[tuple[int, tuple[int, int]]] = []
    for start, position, row in sorted(spans):
        unfinished = [entry for entry in unfinished if entry[0] > start]
        for _, earlier in unfinished:
            low, high = sorted((earlier, (position, row)))
            first, second = columns[low[0]][low[1]], columns[high[0]][high[1]]
            own_source = low == (0, high[1]) and _same_view(first, second)
            if high[0] >= op.first_written and not own_source and share_memory(first, second):
                raise ValueError(
                    f"{_name(op, *high)} shares memory with {_name(op, *low)}, so the result would "
                    "depend on the order of writing. List a tied tensor once."
                )
        unfinished.append((start + extent(columns[position][row]), (position, row)))


def _same_view(first: Tensor, second: Tensor) -> bool:
    return (
        first.data_ptr() == second.data_ptr()
        and first.dtype == second.dtype
        and extent(first) == extent(second)
        and (first.stride() == second.stride() or dense_and_alike([first, second]))
    )


def spans_devices(row: Cells) -> bool:
    return any(cell.device != row[0].device for cell in row)


def obstacles(rows: Iterable[Cells]) -> Iterator[str | None]:
    """Why no kernel took these rows, and the fix."""
    for row in rows:
        if spans_devices(row):
            continue  # Once its source has been brought over, one may.
        if not (backend := _native.backend_for(row[0].device)).launcher:
            yield backend.problem
        elif not all(has_memory(cell) and not cell.is_neg() for cell in row):
            yield "the kernels cannot read tensor subclasses or lazy views. Pass plain tensors."
        elif not dense_and_alike([cell for cell in row if cell.shape == row[0].shape]):
            yield (
                "some paired tensors have gaps or differ in their strides. Make them contiguous, "
                "or allocate one from the other with torch.empty_like."
            )
        else:
            targets = " and ".join(sorted({str(cell.dtype) for cell in row[1:] or row}))
            yield (
                f"no kernel takes {row[0].dtype} to {targets}. Use float32 averages and masters "
                "of float32, bfloat16 or float16 weights."
            )
