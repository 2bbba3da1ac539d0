"""Puts an average in the place of a model's weights, and takes it out again."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor, nn
from torch.autograd.graph import increment_version

from corehooks import _modules
from corehooks._tensors import local
from corehooks.ops._validate import check_not_freed
from corehooks.weights._inventory import Slot
from corehooks.weights._shadow import Shadow

_INTEGER_OF_SIZE = {4: torch.int32, 8: torch.int64}


# The swaps that are in force, oldest first. Two EMAs may swap into one model.
_active: list[Swap] = []


def is_swapped(shadows: Sequence[Shadow]) -> bool:
    return any(swap.overlaps(shadows) for swap in _active)


def holds_an_average(model: nn.Module) -> bool:
    swapped = {id(shadow.parameter) for swap in _active for shadow in swap._shadows}
    return any(id(parameter) in swapped for parameter in model.parameters())


class Swap:
    """Moves values, never pointers, so optimizers, DDP, FSDP2 and CUDA graphs see the average."""

    def __init__(
        self,
        model: nn.Module,
        shadows: Sequence[Shadow],
        index: int,
        backup_device: torch.device | None,
    ) -> None:
        self._model, self._shadows, self._index = model, shadows, index
        self._backup_device = backup_device
        self._undo: list[Callable[[], None]] = []

    def overlaps(self, shadows: Sequence[Shadow]) -> bool:
        ours = {id(shadow.parameter) for shadow in self._shadows if shadow.parameter is not None}
        return any(id(shadow.parameter) in ours for shadow in shadows)

    def put_in(self) -> None:
        _active.append(self)
        try:
            with torch.inference_mode(False), torch.no_grad():
                for shadow in self._shadows:
                    self._undo.append(self._put_in(shadow.slot, local(shadow.value(self._index))))
        except BaseException:
            self.take_out()
            raise
        # Autocast keeps its casts of the weights, whatever their version counters say.
        torch.clear_autocast_cache()

    def take_out(self) -> None:
        if self not in _active:
            return
        # Callbacks end their swaps in the order that they began, but swaps only undo in reverse.
        later = [
            each for each in _active[_active.index(self) + 1 :] if each.overlaps(self._shadows)
        ]
        for swap in reversed(later):
            swap.take_out()
        _modules.reshard(self._model)
        with torch.inference_mode(False), torch.no_grad():
            while self._undo:
                self._undo.pop()()
        _active.remove(self)
        torch.clear_autocast_cache()
        for swap in later:
            swap.put_in()

    def _put_in(self, slot: Slot, average: Tensor) -> Callable[[], None]:
        tensor = slot.tensor
        check_not_freed(local(tensor), slot.names[0])
        live = _writable(tensor)
        alike = (live.dtype, live.device, live.shape) == (
            average.dtype,
            average.device,
            average.shape,
        )
        # Buffers get a backup, since a forward pass may change them and the average must not.
        if alike and not slot.is_buffer and average.is_floating_point():
            _exchange(tensor, average)
            return partial(_exchange_back, tensor, average)
        backup = live.to(self._backup_device or live.device, copy=True)
        _write(tensor, average[tuple(map(slice, live.shape))])
        return partial(_restore, slot, tensor, backup)


def _writable(tensor: Tensor) -> Tensor:
    """The local values, with an expanded dimension cut down to the one element that it has."""
    live = local(tensor)
    if 0 in live.stride():
        return live[tuple(slice(1 if stride == 0 else None) for stride in live.stride())]
    return live


def _write(tensor: Tensor, values: Tensor) -> None:
    # A buffer that was made during inference may only be written in that mode.
    with torch.inference_mode(tensor.is_inference()), torch.no_grad():
        _writable(tensor).copy_(values)
    increment_version(tensor)


def _restore(slot: Slot, tensor: Tensor, backup: Tensor) -> None:
    _write(tensor, backup)
    if slot.is_buffer:
        for holder, key in slot.places:
            holder[key] = tensor


def _exchange(tensor: Tensor, average: Tensor) -> None:
    """Three XORs exchange the bits with no memory to spare."""
    integer = _INTEGER_OF_SIZE[average.itemsize]
    ours, theirs = local(tensor).detach().view(integer), average.view(integer)
    ours ^= theirs
    theirs ^= ours
    ours ^= theirs
    increment_version(tensor)


def _exchange_back(tensor: Tensor, average: Tensor) -> None:
    live = local(tensor)
    if (live.dtype, live.device) == (average.dtype, average.device):
        _exchange(tensor, average)
    else:  # The model was cast or moved inside the block.
        averaged = live.to(average, copy=True)
        _write(tensor, average)
        average.copy_(averaged)
