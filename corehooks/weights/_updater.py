"""One EMA update: which tensors go to the kernels, to foreach ops, or to a worker."""

from __future__ import annotations

import operator
from collections.abc import Sequence, Set
from itertools import chain

import torch
from torch import Tensor

from corehooks._optimizers import Pairs
from corehooks._tensors import address, has_memory, is_tracing
from corehooks.ops import _native, _plain, _validate
from corehooks.ops._lerp import Lerp
from corehooks.ops._pass import Pass
from corehooks.ops._reference import COPY
from corehooks.weights import _offload
from corehooks.weights._inventory import layout
from corehooks.weights._rows import Rows
from corehooks.weights._shadow import Shadow

_bytes = operator.attrgetter("nbytes")


class Updater:
    """Sorts the tensors once. The kernels read theirs anew each time, and the rest is watched."""

    def __init__(self, shadows: Sequence[Shadow], pairs: Pairs) -> None:
        self._mode, self._pairs = (_native.forced_backend(), is_tracing()), pairs
        self._masters = masters = {id(parameter): master for parameter, master in pairs}
        self._on_gpu = any(t.is_cuda for s in shadows for t in (s.slot.tensor, s.values[0]))
        self._all = Rows([shadow for shadow in shadows if shadow.averaged], masters)
        reading = self._all.read()
        try:
            self._usable = bool(reading.check())
        except ValueError:  # An update must say so, but a save can do without the weights.
            self._usable = False
        others, kinds = set(reading.others), dict[object, list[Shadow]]()
        for index, (shadow, row) in enumerate(
            zip(self._all.shadows, self._all.rows(), strict=True)
        ):
            kinds.setdefault(self._kind(shadow, row, index not in others), []).append(shadow)
        self._fused, self._lerped, self._odd, remote = (
            Rows(kinds.get(kind, []), masters) for kind in ("fused", "lerp", "odd", "remote")
        )
        self._fused_buffers = Rows([s for s in self._fused.shadows if s.slot.is_buffer], {})
        self._nothing = Rows([], {}).read()
        self._lerp = Lerp(self._lerped.rows())
        self._obstacles = {*_validate.obstacles(self._lerped.rows())}
        # foreach ops launch once for a list only if its dtypes and devices agree.
        copied: dict[object, list[Shadow]] = {}
        for shadow in (shadow for shadow in shadows if not shadow.averaged):
            far = _offload.is_remote(shadow.slot.tensor, shadow.values[0])
            copied.setdefault(far or layout(shadow.slot.tensor)[:2], []).append(shadow)
        self._remote = [remote, Rows(copied.pop(True, []), {})]
        self.offload = _offload.Offload(*self._remote)
        self._copied = [Rows(group, {}) for group in copied.values()]
        rows = zip(self._fused.shadows, *self._fused.averages, strict=True)
        self.fusable = {id(s.parameter): row for s, *row in rows if s.parameter is not None}
        """The averages that an optimizer's pass may update, by the id of their parameter."""
        self._all_fused = len(self._fused.shadows) == len(shadows)
        self._known = self._watched()

    def read(self, pairs: Pairs) -> Pass | None:
        """What `run` needs, or None if the tensors are no longer as they were sorted."""
        if self._mode != (_native.forced_backend(), is_tracing()) or not _same(pairs, self._pairs):
            return None
        reading = self._fused.read() if self._fused.shadows else self._nothing
        shared = self._fused.shadows and (reading.doubtful or reading.in_place)
        if not self._usable or shared or reading.others or self._watched() != self._known:
            return None
        return reading

    def read_or_raise(self) -> Pass:
        """For an updater that is new."""
        if not self._usable:
            for shadow, source in zip(self._all.shadows, self._all.sources(), strict=True):
                _validate.check_not_freed(source, shadow.name)
            self._all.read().check()
        return self._fused.read()

    def settle(self) -> None:
        """Makes the averages fit to be read."""
        self.offload.wait()
        self._lerp.mend_masks()

    def is_capturing(self) -> bool:
        return self._on_gpu and torch.cuda.is_current_stream_capturing()

    def run(
        self, reading: Pass, weights: Sequence[float], skip: Tensor | None, done: Set[int]
    ) -> None:
        """`done` has those of `fusable` that an optimizer's pass has updated."""
        if done and self.fusable.keys() <= done:
            reading = self._fused_buffers.read() if self._fused_buffers.shadows else self._nothing
        elif done:
            left = [s for s in self._fused.shadows if id(s.parameter) not in done]
            reading = Rows(left, self._masters).read()
        for reason in self._obstacles:
            _native.warn_fallback(reason)
        self.offload.start(weights, skip)
        if self._odd.shadows:
            self._odd.read().run(skip, weights=weights)
        if reading is not self._nothing:
            reading.run(skip, weights=weights)
        if self._lerped.shadows and not skip:  # This alone waits for the device.
            self._lerp.run(weights)
        for group in self._copied:
            if skip is None:
                with torch.no_grad():
                    torch._foreach_copy_(group.averages[0], group.sources())
            else:
                _plain.run(COPY, group.rows(), skip, {})

    @torch.no_grad()
    def all_finite(self) -> bool:
        """Buffers may hold infinities, as masks do, but no NaN."""
        by_device: dict[torch.device, list[Tensor]] = {}
        for rows in (self._all, self._remote[1], *self._copied):
            for shadow, source in zip(rows.shadows, rows.sources(), strict=True):
                if shadow.slot.is_buffer and source.isnan().any():
                    return False
                if not shadow.slot.is_buffer and source.numel():
                    by_device.setdefault(source.device, []).append(source)
        # The largest magnitude cannot overflow, as a sum could.
        peaks = (torch._foreach_norm(shards, float("inf")) for shards in by_device.values())
        return all(torch.stack(each).isfinite().all() for each in peaks)

    def _kind(self, shadow: Shadow, row: Sequence[Tensor], has_kernel: bool) -> str:
        if _offload.is_remote(row[0], row[1]):
            return "remote"
        if has_kernel:
            return "fused"
        plain = has_memory(row[0]) and not (shadow.slot.is_buffer or _validate.spans_devices(row))
        exact = self._mode[0] == "reference" or self._mode[1] or not self._usable
        lerps = plain and not exact and not _native.backend_for(row[0].device).launcher
        return "lerp" if lerps else "odd"

    def _watched(self) -> list[object]:
        if self._all_fused:
            return []
        # Asking for more would take as long as the lerp itself.
        lerped = self._lerped.sources()
        facts: list[object] = [list(map(Tensor.data_ptr, lerped)), list(map(_bytes, lerped))]
        for rows in (self._odd, self._remote[0]):
            facts += (
                (layout(source), source.stride(), shadow.slot.is_buffer or address(source))
                for shadow, source in zip(rows.shadows, rows.sources(), strict=True)
            )
        return facts + [list(map(layout, r.sources())) for r in (self._remote[1], *self._copied)]


def _same(pairs: Pairs, others: Pairs) -> bool:
    return pairs is others or (
        len(pairs) == len(others) and all(map(operator.is_, chain(*pairs), chain(*others)))
    )
