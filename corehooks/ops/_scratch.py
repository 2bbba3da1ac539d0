"""Memory that plain-torch ops keep between calls. It is good until its role is asked for again."""

from __future__ import annotations

import threading
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from corehooks._torch.tensors import is_tracing

_MOST_CUTS = 256
_kept = threading.local()


def _store(device: torch.device) -> dict[object, Any]:
    """The scratch tensors of a device.

    Each thread and stream has its own. What a tracer allocates is no use to anyone else.
    """
    place: object = device
    if device.type not in ("cpu", "meta") and device.type == _accelerator():
        place = device, torch.accelerator.current_stream(device).stream_id
    return {} if is_tracing() else vars(_kept).setdefault("stores", {}).setdefault(place, {})


def _accelerator() -> str | None:
    return getattr(torch.accelerator.current_accelerator(), "type", None)


def _memory(role: object, device: torch.device, dtype: torch.dtype, size: int) -> Tensor:
    store = _store(device)
    if (role, dtype) not in store or store[role, dtype].numel() < size:
        store.pop((role, dtype, "cuts"), None)
        with torch.inference_mode(False):
            store[role, dtype] = torch.empty(max(size, 1), dtype=dtype, device=device)
    memory: Tensor = store[role, dtype][:size]
    return memory


def like(role: str, tensor: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """A scratch tensor on the tensor's device, and in its shape and order."""
    memory = _memory(role, tensor.device, dtype or tensor.dtype, tensor.numel())
    if tensor.dim() == 1:
        return memory
    return memory.as_strided(tensor.shape, torch.empty_like(tensor, device="meta").stride())


def widened(role: str, tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return tensor if tensor.dtype == dtype else like(role, tensor, dtype).copy_(tensor)


def scalar(beside: Tensor, value: float) -> Tensor:
    # torch would allocate a tensor for a Python number at each use.
    return _memory("scalar", beside.device, beside.dtype, 1).view(()).fill_(value)


def cut(
    role: object, device: torch.device, dtype: torch.dtype, shapes: Sequence[torch.Size]
) -> tuple[Tensor, list[Tensor]]:
    """Flat memory, and views of it in these shapes."""
    store, key = _store(device), tuple(shapes)
    found: tuple[Tensor, list[Tensor]] | None = store.get((role, dtype, "cuts"), {}).get(key)
    if found is None:
        sizes = list(map(torch.Size.numel, shapes))
        with torch.inference_mode(False):
            flat = _memory(role, device, dtype, sum(sizes))
            found = flat, list(map(Tensor.view, flat.split_with_sizes(sizes), shapes))
        cuts = store.setdefault((role, dtype, "cuts"), {})
        if len(cuts) >= _MOST_CUTS:
            cuts.clear()
        cuts[key] = found
    return found
