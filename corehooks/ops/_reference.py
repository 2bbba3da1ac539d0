"""The ops in plain torch, for every device, dtype and layout, with the bits of csrc/element.h."""

from __future__ import annotations

import array
import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

# Elements worked on at a time. On a CPU they stay in the cache; elsewhere launches cost more.
_CPU_PIECE = 1 << 17
_DEVICE_PIECE = 1 << 22


class Reference:
    """Keeps its scratch memory, so that only the first call allocates."""

    def __init__(self) -> None:
        self._scratch: dict[tuple[str, torch.device, torch.dtype], Tensor] = {}

    @torch.no_grad()
    def sweep(
        self,
        source: Tensor,
        copy: Tensor | None,
        averages: Sequence[Tensor],
        weights: Sequence[float],
    ) -> None:
        if not averages:
            if copy is not None:
                copy.copy_(source)
            return
        tensors = [source, *averages, *([] if copy is None else [copy])]
        if source.is_complex():
            tensors = [torch.view_as_real(tensor) for tensor in tensors]
        double = any(tensor.dtype == torch.float64 for tensor in tensors)
        dtype = torch.float64 if double else torch.float32
        for piece, *targets in _pieces(tensors):
            wide = self._widened("source", piece, dtype)
            if copy is not None:
                targets.pop().copy_(piece)
            for average, weight in zip(targets, weights, strict=True):
                self._blend(average, wide, weight)

    @torch.no_grad()
    def refresh(self, parameter: Tensor, master: Tensor) -> None:
        for parameter_piece, master_piece in _pieces([parameter, master]):
            rounded = self._like("rounded", parameter_piece).copy_(master_piece)
            current = self._like("mask", master_piece, torch.bool)
            torch.eq(rounded, parameter_piece, out=current)
            wide = self._widened("source", parameter_piece, master.dtype)
            torch.where(current, master_piece, wide, out=master_piece)

    def scratch_beside(self, tensor: Tensor, dtype: torch.dtype) -> Tensor:
        """Memory on the tensor's device and in its order, which is good until the next call."""
        strides = torch.empty_like(tensor, device="meta").stride()
        memory = self._memory("staging", tensor.device, dtype, tensor.numel())
        return memory.as_strided(tensor.shape, strides)

    def _blend(self, average: Tensor, source: Tensor, weight: float) -> None:
        if source.dtype == torch.float32:
            weight = _to_float32(weight)
        if weight == 1:
            average.copy_(source)
        elif weight != 0:
            wide = self._widened("average", average, source.dtype)
            mixed, infinite = self._like("mixed", wide), self._like("mask", wide, torch.bool)
            torch.eq(torch.abs(wide, out=mixed), self._scalar("inf", wide, math.inf), out=infinite)
            torch.sub(wide, source, out=mixed).mul_(self._scalar("weight", wide, weight))
            torch.where(infinite, source, torch.sub(wide, mixed, out=mixed), out=wide)
            if wide is not average:
                average.copy_(wide)

    def _scalar(self, role: str, like: Tensor, value: float) -> Tensor:
        # torch would allocate a tensor for a Python number at each use.
        return self._memory(role, like.device, like.dtype, 1).view(()).fill_(value)

    def _widened(self, role: str, tensor: Tensor, dtype: torch.dtype) -> Tensor:
        return tensor if tensor.dtype == dtype else self._like(role, tensor, dtype).copy_(tensor)

    def _like(self, role: str, like: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        return self._memory(role, like.device, dtype or like.dtype, like.numel()).view(like.shape)

    def _memory(self, role: str, device: torch.device, dtype: torch.dtype, size: int) -> Tensor:
        memory = self._scratch.get((role, device, dtype))
        if memory is None or len(memory) < size:
            with torch.inference_mode(False):
                memory = torch.empty(size, dtype=dtype, device=device)
            self._scratch[role, device, dtype] = memory
        return memory[:size]


def _to_float32(value: float) -> float:
    return array.array("f", [value])[0]


def _pieces(tensors: Sequence[Tensor]) -> Iterator[Sequence[Tensor]]:
    """Cuts tensors of one shape alike into views of a bounded size."""
    first = tensors[0]
    limit = _CPU_PIECE if first.is_cpu else _DEVICE_PIECE
    if first.numel() <= limit:
        yield tensors
        return
    outermost = max((d for d in range(first.dim()) if first.size(d) > 1), key=first.stride)
    step = max(1, limit // (first.numel() // first.size(outermost)))
    for parts in zip(*(torch.split(tensor, step, outermost) for tensor in tensors), strict=True):
        yield from _pieces(parts)
