"""Leaves frozen parameters out of a checkpoint, and checks that a resume has the same ones."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from corehooks._checkpoint.checksums import crc32
from corehooks._torch import collectives
from corehooks._torch.tensors import has_memory, is_dtensor, local, raw_bytes, whole

_WORDS_AT_A_TIME = 1 << 22


class FrozenWeights:
    """Checksums of the parameters as the script made them, which a resume makes again.

    Making it is a collective, since a checksum must not depend on the sharding.
    """

    def __init__(self, state: Mapping[str, Any], names: Collection[str] | None = None) -> None:
        self._whole: dict[str, int | None] = {}
        self._own: dict[str, int | None] = {}
        for name, value in state.items():
            has_values = isinstance(value, nn.Parameter) and not nn.parameter.is_lazy(value)
            if has_values and (names is None or name in names):
                self._own[name] = own = _checksum(local(value), _hash_on_its_device)
                is_same = value.is_cpu and not is_dtensor(value)
                self._whole[name] = own if is_same else _checksum(whole(value), _crc)

    def to_leave_out(
        self, state: Mapping[str, Any], with_state: Collection[str], run: collectives.Ranks
    ) -> dict[str, int]:
        """The checksums of the frozen parameters that are still as they were. A collective.

        `with_state` names those that have an average or optimizer state.
        """
        needed = {id(state[name]) for name in with_state if name in state}
        frozen = {
            name: checksum
            for name, checksum in self._whole.items()
            if checksum is not None and name in state
            if not (state[name].requires_grad or id(state[name]) in needed)
        }
        now = {name: _checksum(local(state[name]), _hash_on_its_device) for name in frozen}
        # A model that has moved to another kind of device is saved whole.
        changed = [name for name in frozen if now[name] != self._own[name]]
        anywhere = {name for each in collectives.gather(run, changed) for name in each}
        return {name: checksum for name, checksum in frozen.items() if name not in anywhere}

    def keep_saving(self, names: Iterable[str]) -> None:
        """Keeps these parameters in checkpoints, even if frozen: they may have been trained."""
        for name in names:
            self._whole.pop(name, None)

    def differing(self, saved: Mapping[str, int]) -> list[str]:
        """The names of the parameters whose checksums differ from the saved checksums."""
        return [name for name, checksum in saved.items() if self._whole.get(name) != checksum]


def _checksum(tensor: Tensor, of_plain: Callable[[Tensor, int], int]) -> int | None:
    """The checksum of a tensor's dtype, shape and values. It is None if they cannot be read."""
    if has_memory(tensor) and not (tensor.is_sparse or tensor.is_quantized):
        return of_plain(tensor, crc32(f"{tensor.dtype}{list(tensor.shape)}".encode()))
    if not hasattr(tensor, "__tensor_flatten__"):
        return None
    parts = [_checksum(getattr(tensor, name), of_plain) for name in tensor.__tensor_flatten__()[0]]
    return None if None in parts else crc32(repr(parts).encode())


def _crc(tensor: Tensor, start: int) -> int:
    """The checksum that is stored. It copies the tensor to the host."""
    return crc32(raw_bytes(tensor), start)


def _hash_on_its_device(tensor: Tensor, start: int) -> int:
    """Hashes a tensor's values and order on its device, and copies only sums to the host."""
    if tensor.is_cpu:
        return _crc(tensor, start)
    word = {1: torch.int8, 2: torch.int16}.get(tensor.itemsize, torch.int32)
    words = tensor.detach().contiguous().view(-1).view(word)
    # An odd multiplier for each place, which looks random. The products wrap around.
    factors = torch.arange(1, 1 + min(len(words), _WORDS_AT_A_TIME), device=tensor.device)
    for _ in range(2):
        factors.mul_(0x2545F4914F6CDD1D).bitwise_xor_(factors >> 31)
    factors.bitwise_or_(1)
    sums = [(piece * factors[: len(piece)]).sum() for piece in torch.split(words, _WORDS_AT_A_TIME)]
    return hash((start, *torch.stack(sums).tolist()))
