"""Leaves frozen parameters out of a checkpoint, and checks that a resume has the same ones."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping
from typing import Any

from torch import Tensor, nn

from corehooks._checkpoint.checksums import crc32
from corehooks._torch import _ranks
from corehooks._torch._tensors import has_memory, is_dtensor, local, raw_bytes, whole


class Base:
    """The parameters as the script has made them, which a resume will therefore have too.

    Making it is a collective, since a checksum must not depend on the sharding.
    """

    def __init__(self, state: Mapping[str, Any], names: Collection[str] | None = None) -> None:
        self._whole: dict[str, int | None] = {}
        self._own: dict[str, int | None] = {}
        for name, value in state.items():
            if isinstance(value, nn.Parameter) and (names is None or name in names):
                self._own[name] = own = _checksum(local(value))
                self._whole[name] = _checksum(whole(value)) if is_dtensor(value) else own

    def to_leave_out(
        self, state: Mapping[str, Any], with_state: Collection[str], run: _ranks.Ranks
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
        changed = [name for name in frozen if _checksum(local(state[name])) != self._own[name]]
        anywhere = {name for each in _ranks.gather(run, changed) for name in each}
        return {name: checksum for name, checksum in frozen.items() if name not in anywhere}

    def keep_saving(self, names: Iterable[str]) -> None:
        """Has these saved though they are frozen, as this process may have trained them."""
        for name in names:
            self._whole.pop(name, None)

    def differing(self, saved: Mapping[str, int]) -> list[str]:
        return [name for name, checksum in saved.items() if self._whole.get(name) != checksum]


def _checksum(tensor: Tensor) -> int | None:
    """Of its dtype, shape and values. None if those cannot be read."""
    if has_memory(tensor) and not (tensor.is_sparse or tensor.is_quantized):
        return crc32(raw_bytes(tensor), crc32(f"{tensor.dtype}{list(tensor.shape)}".encode()))
    if not hasattr(tensor, "__tensor_flatten__"):
        return None
    parts = [_checksum(getattr(tensor, name)) for name in tensor.__tensor_flatten__()[0]]
    return None if None in parts else crc32(repr(parts).encode())
