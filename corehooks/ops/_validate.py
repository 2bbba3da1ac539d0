"""Refuses arguments that a sweep could not handle, before anything is written."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from corehooks._tensors import has_memory, local, placement
from corehooks.ops._overlap import dense_and_alike, extent, overlaps_itself, share_memory

Columns = Sequence[Sequence[Tensor]]
"""The sources, and then each list of destinations."""


def check_columns(columns: Columns, names: Sequence[str], first_average: int) -> None:
    sources = columns[0]
    for position, (name, column) in enumerate(zip(names, columns, strict=True)):
        if len(column) != len(sources):
            raise ValueError(
                f"{name} has {len(column)} tensors but {names[0]} has {len(sources)}, so index "
                f"{min(len(column), len(sources))} has no partner."
            )
        for index, (tensor, source) in enumerate(zip(column, sources, strict=True)):
            if not isinstance(tensor, Tensor):
                raise TypeError(f"{name}[{index}] is a {type(tensor).__name__}, not a tensor.")
            if tensor.layout != torch.strided:
                raise TypeError(f"{name}[{index}] is {tensor.layout}. Call .to_dense() on it.")
            if position == 0:
                continue
            ours, theirs = f"{name}[{index}]", f"{names[0]}[{index}]"
            if tensor.shape != source.shape:
                raise ValueError(
                    f"{ours} has shape {tuple(tensor.shape)} but {theirs} has "
                    f"{tuple(source.shape)}. Pair tensors of the same shape."
                )
            if placement(tensor) != placement(source):
                raise ValueError(f"{ours} and {theirs} must be sharded alike, or not at all.")
            if source.is_meta and not tensor.is_meta:
                raise ValueError(f"{theirs} is on the meta device, and has no values to read.")
            fractional = tensor.is_floating_point() or tensor.is_complex()
            if position >= first_average and (
                not fractional or tensor.is_complex() != source.is_complex()
            ):
                raise TypeError(
                    f"{ours} is {tensor.dtype}, which cannot hold an average of {source.dtype}. "
                    "Keep averages in float32 or wider."
                )
            if overlaps_itself(local(tensor)):
                raise ValueError(f"{ours} overlaps itself, as an expanded tensor does. Clone it.")


def check_not_freed(tensor: Tensor, name: str) -> None:
    """Offloading shrinks a storage under its tensors, and most ops then crash the process."""
    if tensor.layout == torch.strided and has_memory(tensor) and tensor.numel():
        end = int(tensor.storage_offset()) * tensor.itemsize + extent(tensor)
        if tensor.untyped_storage().nbytes() < end:
            raise ValueError(f"The memory of {name} has been freed. Gather it first.")


def check_memory(
    tensors: Sequence[Tensor],
    spans: Sequence[tuple[int, int, int]],
    rows: int,
    name_of: Callable[[int], str],
) -> None:
    """`tensors` holds the columns end to end; `spans` some (start, end, index) on one device."""
    unfinished: list[tuple[int, int]] = []
    for start, end, index in sorted(spans):
        tensor = tensors[index]
        check_not_freed(tensor, name_of(index))
        unfinished = [entry for entry in unfinished if entry[0] > start]
        for _, earlier in unfinished:
            low, high = sorted((earlier, index))
            if high < rows or (high % rows == low and _same_view(tensors[low], tensors[high])):
                continue  # Two sources, or a tensor that is its own source.
            if share_memory(tensors[earlier], tensor):
                raise ValueError(
                    f"{name_of(high)} shares memory with {name_of(low)}, so the result would "
                    "depend on the order of writing. List a tied tensor once."
                )
        unfinished.append((end, index))


def _same_view(first: Tensor, second: Tensor) -> bool:
    return (
        first.data_ptr() == second.data_ptr()
        and first.dtype == second.dtype
        and extent(first) == extent(second)
        and (first.stride() == second.stride() or dense_and_alike([first, second]))
    )
