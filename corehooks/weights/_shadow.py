"""The averages of one tensor."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from corehooks._tensors import address, has_memory, local, placement, shard_for, sharded_like
from corehooks.ops._validate import is_whole
from corehooks.weights._inventory import Slot


@dataclass(eq=False)
class Shadow:
    slot: Slot
    averaged: bool
    """If not, it is a buffer that is copied, once for all the averages."""
    values: list[Tensor]
    """One for each average, sharded as the model's tensor is."""
    parameter: Tensor | None
    """What it was made for, so that it can follow a parameter that is renamed."""

    @property
    def name(self) -> str:
        return self.slot.names[0]

    def value(self, index: int) -> Tensor:
        return self.values[index if self.averaged else 0]


def is_fractional(tensor: Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def _average_dtype(tensor: Tensor) -> torch.dtype:
    # In 16 bits, an average with a long memory never moves.
    if tensor.is_complex():
        return torch.complex128 if tensor.dtype == torch.complex128 else torch.complex64
    if tensor.is_floating_point():
        return torch.float64 if tensor.dtype == torch.float64 else torch.float32
    return tensor.dtype


def conformed(
    values: Sequence[Tensor], like: Tensor, device: torch.device | None, *, reuse: bool
) -> list[Tensor]:
    """The values in the dtype, device, strides and sharding that an average of `like` needs."""
    target = local(like)
    dtype, device = _average_dtype(target), device or target.device
    strides = torch.empty_like(target, device="meta").stride()
    result = []
    for value in values:
        shard = shard_for(value.detach(), like)
        alike = (shard.dtype, shard.device, shard.stride()) == (dtype, device, strides)
        # Assigning model_state_dict() to the model makes its weights views of the average.
        if not reuse or not alike or 0 != address(shard) == address(target):
            memory = torch.empty_strided(target.shape, strides, dtype=dtype, device=device)
            shard = memory if shard.is_meta else memory.copy_(shard)
        elif placement(value) == placement(like) and not value.requires_grad:
            result.append(value)
            continue
        result.append(sharded_like(shard, like))
    return result


def versions_of(shadows: Sequence[Shadow]) -> dict[int, int]:
    averages = (local(shadow.values[0]) for shadow in shadows if shadow.parameter is not None)
    return {address(average): average._version for average in averages}


def is_copy_of_its_weights(shadow: Shadow) -> bool:
    """Buffers do not count, as a forward pass changes them."""
    live, average = local(shadow.slot.tensor), local(shadow.values[0])
    if shadow.slot.is_buffer or not (has_memory(live) and has_memory(average)):
        return True
    return torch.equal(average.to(live), live)


def has_drifted(shadow: Shadow) -> bool:
    """By its first and last element, which allocates nothing."""
    live, average = local(shadow.slot.tensor), local(shadow.values[0])
    if not (live.numel() and has_memory(live) and has_memory(average) and is_whole(live)):
        return False
    kind = torch.finfo(live.dtype)
    pairs = (
        (live[(end,) * live.dim()].item(), average[(end,) * live.dim()].item()) for end in (0, -1)
    )
    return any(abs(ours - theirs) > kind.eps * (abs(theirs) + kind.tiny) for ours, theirs in pairs)
