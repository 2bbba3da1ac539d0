"""Lays values out as an average or an optimizer's state of some tensor must be."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from corehooks._torch.tensors import address, local, placement, shard_for, sharded_like

LOW_PRECISION = (torch.bfloat16, torch.float16)


def laid_out_like(
    values: Sequence[Tensor],
    like: Tensor,
    device: torch.device | None,
    *,
    reuse: bool,
    dtype: torch.dtype | None = None,
) -> list[Tensor]:
    """The values in the dtype, device, strides and sharding that an average of `like` needs.

    With `reuse`, a value that is so already is not copied.
    """
    target = local(like)
    dtype, device = dtype or _average_dtype(target), device or target.device
    if reuse and like.is_contiguous() and all(_fits(v, like, dtype, device) for v in values):
        return list(values)
    return _laid_out(values, like, dtype, device, reuse)


def restore_layouts(optimizer: Any) -> None:
    """Gives an optimizer's loaded state the strides of its parameters.

    torch's `load_state_dict` does not, and its fused kernels go by the order in memory.
    """
    for parameter, entry in getattr(optimizer, "state", {}).items():
        for name, value in entry.items() if isinstance(parameter, Tensor) else ():
            if isinstance(value, Tensor) and value.shape == parameter.shape:
                shard = local(value)
                if address(shard) and shard.stride() != local(parameter).stride():
                    (entry[name],) = _laid_out([value], parameter, shard.dtype, shard.device, True)


def _fits(value: Tensor, like: Tensor, dtype: torch.dtype, device: torch.device) -> bool:
    """Whether a plain tensor has the wanted layout already. This is the fast path."""
    return (
        type(value) is Tensor
        and (value.dtype, value.device, value.stride()) == (dtype, device, like.stride())
        and not value.requires_grad
        and 0 != address(like) != address(value)
    )


@torch.inference_mode(False)
@torch.no_grad()
def _laid_out(
    values: Sequence[Tensor], like: Tensor, dtype: torch.dtype, device: torch.device, reuse: bool
) -> list[Tensor]:
    target = local(like)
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


def _average_dtype(tensor: Tensor) -> torch.dtype:
    # In 16 bits, rounded to nearest, an average with a long memory never moves.
    if tensor.is_complex():
        return torch.complex128 if tensor.dtype == torch.complex128 else torch.complex64
    if tensor.is_floating_point():
        return torch.float64 if tensor.dtype == torch.float64 else torch.float32
    return tensor.dtype
