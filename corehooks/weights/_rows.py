"""Some shadows as the columns of an op."""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor

from corehooks._tensors import is_dtensor, local_shards
from corehooks.ops._pass import Pass
from corehooks.ops._reference import AVERAGE
from corehooks.weights._shadow import Shadow


class Rows:
    """Buffers come last, and are looked up anew each time: a forward pass may rebind them."""

    def __init__(self, shadows: Sequence[Shadow], masters: dict[int, Tensor]) -> None:
        self.shadows = sorted(shadows, key=lambda shadow: shadow.slot.is_buffer)
        self._buffers = [shadow.slot for shadow in self.shadows if shadow.slot.is_buffer]
        parameters = [s.parameter for s in self.shadows if s.parameter is not None]
        self._fixed = [masters.get(id(parameter), parameter) for parameter in parameters]
        self._sharded = any(is_dtensor(shadow.values[0]) for shadow in shadows)
        values = zip(*(shadow.values for shadow in self.shadows), strict=True)
        self.averages = [local_shards(list(column)) for column in values] or [[]]

    def sources(self) -> list[Tensor]:
        sources = self._fixed + [slot.tensor for slot in self._buffers]
        return local_shards(sources) if self._sharded else sources

    def rows(self) -> list[Sequence[Tensor]]:
        return list(zip(self.sources(), *self.averages, strict=True))

    def read(self) -> Pass:
        return Pass(AVERAGE, [self.sources(), *self.averages])
