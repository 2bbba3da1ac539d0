"""Where tensors lie in memory."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor


def _dimensions(tensor: Tensor) -> list[tuple[int, int]]:
    """The (stride, size) of each dimension that has a say in the layout, innermost first."""
    return sorted(pair for pair in zip(tensor.stride(), tensor.shape, strict=True) if pair[1] > 1)


def extent(tensor: Tensor) -> int:
    """The bytes from the start of its first element to the end of its last."""
    if tensor.is_contiguous() or tensor.numel() == 0:
        return tensor.nbytes
    return (1 + sum(stride * (size - 1) for stride, size in _dimensions(tensor))) * tensor.itemsize


def dense_and_alike(tensors: Sequence[Tensor]) -> bool:
    """Whether tensors of one shape can all be walked as flat arrays, in step."""
    if all(tensor.is_contiguous() for tensor in tensors):
        return True
    first = tensors[0]
    long_dims = [dim for dim in range(first.dim()) if first.size(dim) > 1]
    return (
        extent(first) == first.nbytes
        and not overlaps_itself(first)
        and all(tensor.stride(dim) == first.stride(dim) for tensor in tensors for dim in long_dims)
    )


def overlaps_itself(tensor: Tensor) -> bool:
    if tensor.is_contiguous():
        return False
    reach = 1
    for stride, size in _dimensions(tensor):
        if stride < reach:
            return stride == 0 or len(torch.unique(_addresses(tensor, 0))) < tensor.numel()
        reach += stride * (size - 1)
    return False


def share_memory(first: Tensor, second: Tensor) -> bool:
    """Whether two tensors whose extents meet have a byte in common. Column slices do not."""
    if first.device != second.device:
        return False
    if dense_and_alike([first]) and dense_and_alike([second]):
        return True
    ours = _addresses(first, first.data_ptr()).sort().values
    theirs = _addresses(second, second.data_ptr())
    starts_before_end = torch.searchsorted(ours, theirs + second.itemsize)
    ends_before_start = torch.searchsorted(ours + first.itemsize, theirs, right=True)
    return bool((starts_before_end > ends_before_start).any())


def _addresses(tensor: Tensor, start: int) -> Tensor:
    addresses = torch.tensor([start], device="cpu")
    for stride, size in _dimensions(tensor):
        steps = torch.arange(size, device="cpu") * (stride * tensor.itemsize)
        addresses = (steps[:, None] + addresses).flatten()
    return addresses
