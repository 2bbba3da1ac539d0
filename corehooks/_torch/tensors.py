"""Shards of DTensors, and the memory behind a tensor."""

from __future__ import annotations

import ctypes
import math
import sys
from collections.abc import Iterable, Mapping
from itertools import repeat
from typing import TYPE_CHECKING, Any, TypeGuard, cast

import torch
from torch import Tensor

if TYPE_CHECKING:
    from torch.distributed.tensor import DTensor

_PRE_DISPATCH = torch._C.DispatchKey.PreDispatch


def is_dtensor(tensor: object) -> TypeGuard[DTensor]:
    # Importing it is slow, and until someone has there can be none.
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(tensor, module.DTensor)


def local(tensor: Tensor) -> Tensor:
    """This rank's shard of a DTensor. Any other tensor is returned as it is."""
    return tensor._local_tensor if is_dtensor(tensor) else tensor


def local_shards(tensors: list[Tensor]) -> list[Tensor]:
    """`local` for each. A list with no DTensor is returned as it is."""
    if not any_dtensor(tensors):
        return tensors
    return list(map(getattr, tensors, repeat("_local_tensor"), tensors))


def any_dtensor(tensors: Iterable[Tensor]) -> bool:
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and any(
        issubclass(t, module.DTensor) for t in set(map(type, tensors))
    )


def whole(tensor: Tensor) -> Tensor:
    """Gathers the shards of a DTensor, which is a collective.

    Any other tensor is returned as it is.
    """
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


def check_own_shard(name: object, value: object) -> None:
    """Raises for a shard that another rank has saved, which a DTensor's pickle remembers."""
    if not is_dtensor(value):
        return
    mesh = value.device_mesh
    places = (mesh.mesh == torch.distributed.get_rank()).nonzero().tolist()
    axes = zip(value.placements, mesh.get_coordinate() or (), *places[:1], strict=False)
    if not places or any(saved != own for how, saved, own in axes if not how.is_replicate()):
        raise ValueError(
            f"The saved {name} is another rank's shard; nothing was loaded. Have each rank save "
            "and load its own state, or use torch.distributed.checkpoint."
        )


def placement(tensor: Tensor) -> object:
    return (tensor.device_mesh, tensor.placements) if is_dtensor(tensor) else None


def has_memory(tensor: Tensor) -> bool:
    return (
        type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__
        and not tensor.is_meta
        and not torch._C._functorch.is_functorch_wrapped_tensor(tensor)
    )


def is_tracing() -> bool:
    """Whether make_fx, torch.export, a fake mode or torch.jit.trace is recording ops."""
    if torch._C._len_torch_dispatch_stack():
        keys = torch._C._TorchDispatchModeKey
        if any(map(torch._C._get_dispatch_mode, (keys.PROXY, keys.FAKE, keys.FUNCTIONAL))):
            return True
    return torch._C._is_tracing() or torch._C._dispatch_tls_is_dispatch_key_included(_PRE_DISPATCH)


def address(tensor: Tensor) -> int:
    """The address of the tensor's first element, or 0 if it has no plain memory."""
    plain = isinstance(tensor, Tensor) and tensor.layout == torch.strided and has_memory(tensor)
    return tensor.data_ptr() if plain else 0


def raw_bytes(tensor: Tensor) -> memoryview:
    """The tensor's bytes in row-major order, without numpy.

    For a contiguous CPU tensor, its own memory.
    """
    values = tensor.cpu().resolve_conj().resolve_neg().contiguous()
    if not values.nbytes:
        return memoryview(bytearray())
    if not values.data_ptr():
        raise TypeError(f"A {type(tensor).__name__} has no bytes of its own. Store a plain tensor.")
    memory = (ctypes.c_ubyte * values.nbytes).from_address(values.data_ptr())
    memory.owner = values  # type: ignore[attr-defined]
    return memoryview(memory).cast("B")


def is_finite(tensor: Tensor) -> bool:
    """Whether the tensor is finite, found in one pass with no temporaries.

    What cannot be looked at counts as finite.
    """
    if not (tensor.is_floating_point() and has_memory(tensor) and tensor.itemsize > 1):
        return True
    return not tensor.numel() or all(map(math.isfinite, map(float, tensor.detach().aminmax())))


def has_nan(tensor: Tensor) -> bool:
    """Whether the tensor holds a NaN."""
    return not is_finite(tensor) and bool(tensor.isnan().any())


def not_finite(tensors: Mapping[str, Tensor]) -> list[str]:
    """The names of the tensors that hold NaN or infinity. It waits once for each device."""
    sums: dict[torch.device, dict[str, Tensor]] = {}
    for name, tensor in tensors.items():
        if tensor.is_floating_point() and tensor.itemsize > 1 and has_memory(tensor):
            sums.setdefault(tensor.device, {})[name] = tensor.detach().sum()
    # A finite sum has only finite terms. Any other may have overflowed.
    doubtful = (
        name
        for own in sums.values()
        for name, is_ok in zip(own, torch.stack([*own.values()]).isfinite().tolist(), strict=True)
        if not is_ok
    )
    return [name for name in doubtful if not is_finite(tensors[name])]


def placed_like(gradient: Tensor, parameter: Tensor) -> Tensor:
    """The gradient, sharded as its parameter is. Tensor parallelism leaves partial sums."""
    if (
        is_dtensor(parameter)
        and is_dtensor(gradient)
        and placement(gradient) != placement(parameter)
    ):
        shard: Any = local(gradient.redistribute(placements=parameter.placements))
        return sharded_like(shard.wait() if hasattr(shard, "wait") else shard, parameter)
    return gradient
