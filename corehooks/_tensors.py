"""Shards of DTensors, and noticing cheaply that tensors have changed."""

from __future__ import annotations

import ctypes
import sys
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, TypeGuard, cast

import torch
from torch import Tensor

if TYPE_CHECKING:
    from torch.distributed.tensor import DTensor


def is_dtensor(tensor: object) -> TypeGuard[DTensor]:
    # Importing it is slow, and until someone has there can be none.
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(tensor, module.DTensor)


def local(tensor: Tensor) -> Tensor:
    """This rank's shard of a DTensor. Any other tensor is returned as it is."""
    return tensor._local_tensor if is_dtensor(tensor) else tensor


def whole(tensor: Tensor) -> Tensor:
    """All of a DTensor, which is a collective. Any other tensor is returned as it is."""
    if not is_dtensor(tensor):
        return tensor
    on_mesh = sharded_like(local(tensor).detach().to(tensor.device_mesh.device_type), tensor)
    return cast("DTensor", on_mesh).full_tensor()


def sharded_like(shard: Tensor, like: Tensor) -> Tensor:
    """`shard` as this rank's part of a tensor that is laid out over the ranks as `like` is."""
    if not is_dtensor(like):
        return shard
    from torch.distributed.tensor import DTensor
    from torch.distributed.tensor._dtensor_spec import DTensorSpec, TensorMeta

    # Shards may be uneven, so the global shape is given. DTensor.from_local would move a shard
    # that is kept on the CPU to the mesh's device.
    meta = TensorMeta(like.shape, like.stride(), shard.dtype)
    spec = DTensorSpec(like.device_mesh, like.placements, meta)
    return DTensor(shard, spec, requires_grad=False)


def shard_for(value: Tensor, like: Tensor) -> Tensor:
    """The part of `value` that this rank holds of `like`.

    This is a collective only where `value` is a DTensor that is sharded in another way.
    """
    if is_dtensor(value):
        if is_dtensor(like) and placement(value) == placement(like):
            return local(value)
        value = whole(value)
    if not is_dtensor(like):
        return value
    from torch.distributed.tensor import distribute_tensor

    return local(distribute_tensor(value, like.device_mesh, like.placements, src_data_rank=None))


def placement(tensor: Tensor) -> object:
    return (tensor.device_mesh, tensor.placements) if is_dtensor(tensor) else None


def raw_bytes(tensor: Tensor) -> memoryview:
    """Its bytes in row-major order, without numpy. For a contiguous CPU tensor, its own memory."""
    values = tensor.detach().cpu().resolve_conj().contiguous()
    if not values.nbytes:
        return memoryview(bytearray())
    if not values.data_ptr():
        raise TypeError(f"A {type(tensor).__name__} has no bytes of its own. Store a plain tensor.")
    memory = (ctypes.c_ubyte * values.nbytes).from_address(values.data_ptr())
    memory.owner = values  # type: ignore[attr-defined]
    return memoryview(memory).cast("B")


class Layouts:
    """Remembers all about some tensors but their values and addresses, and keeps none alive."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self._count = len(tensors)
        self._sharded = [index for index, tensor in enumerate(tensors) if is_dtensor(tensor)]
        tensors = self._with_shards(tensors)
        self._described = _describe(tensors)
        self._guard = _compiled_guard(tensors)

    def match(self, tensors: Sequence[Tensor]) -> bool:
        if len(tensors) != self._count:
            return False
        if self._sharded:
            tensors = self._with_shards(tensors)
        # The guard also fails on thread state such as autocast, so its "no" is not final.
        return self._guard(*tensors) or _describe(tensors) == self._described

    def _with_shards(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        return [*tensors, *(local(tensors[index]) for index in self._sharded)]


def _describe(tensors: Sequence[Tensor]) -> list[object]:
    return [
        (type(t), t.dtype, t.device, t.shape, t.stride(), t.requires_grad, t.is_neg())
        if isinstance(t, Tensor) and t.layout == torch.strided
        else None
        for t in tensors
    ]


def _compiled_guard(tensors: Sequence[Tensor]) -> Callable[..., bool]:
    """torch.compile's own check of the same facts, which takes a sixth of the time.

    It is private to torch, so nothing but speed depends on it.
    """
    try:
        guards = torch._C._dynamo.guards.TensorGuards(
            *tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None
        )
        return guards.check
    except (AttributeError, TypeError, RuntimeError):
        return lambda *tensors: False
