"""One EMA update, planned ahead for a model that does not change."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from itertools import chain

import torch
from torch import Tensor

from corehooks._tensors import address, local, local_shards
from corehooks.ops import _changes, _native
from corehooks.ops._plan import Plan
from corehooks.ops._validate import check_not_freed
from corehooks.weights._shadow import Shadow

Pairs = Sequence[tuple[Tensor, Tensor]]


class _Pass:
    """A plan and its tensors. Buffers are its last sources, and are looked up on each run."""

    def __init__(
        self, shadows: Sequence[Shadow], masters: dict[int, Tensor], *, write_back: bool
    ) -> None:
        shadows = sorted(shadows, key=lambda shadow: shadow.slot.is_buffer)
        self._buffers = [shadow.slot for shadow in shadows if shadow.slot.is_buffer]
        parameters = [shadow.slot.tensor for shadow in shadows if not shadow.slot.is_buffer]
        self._sources = [masters.get(id(parameter), parameter) for parameter in parameters]
        averages = [list(column) for column in zip(*(s.values for s in shadows), strict=True)]
        self._targets = [parameters, *averages] if write_back else averages
        self._plan = Plan("copy" if write_back else "average", self._columns()) if shadows else None

    def run(self, addresses: object, weights: Sequence[float]) -> None:
        if self._plan:
            self._plan.run(self._columns(), addresses, weights)

    def _columns(self) -> list[list[Tensor]]:
        return [self._sources + [slot.tensor for slot in self._buffers], *self._targets]


class Updater:
    """It may run when it is new, and after that whenever `fits` has just said so."""

    def __init__(self, shadows: Sequence[Shadow], pairs: Pairs) -> None:
        self._forced_backend = _native.forced_backend()
        self._pairs = pairs
        self._masters = {id(parameter): master for parameter, master in pairs}
        self._averaged = [shadow for shadow in shadows if shadow.averaged]
        self._buffers = [shadow.slot for shadow in shadows if shadow.slot.is_buffer]
        self._gpus = {t.device for s in shadows for t in (s.slot.tensor, s.values[0]) if t.is_cuda}
        # foreach ops launch once for a list only if its dtypes and devices agree.
        self._copied: dict[object, list[Shadow]] = {}
        for shadow in shadows:
            if not shadow.averaged:
                live = shadow.slot.tensor
                self._copied.setdefault((live.dtype, live.device), []).append(shadow)
        self._plain: _Pass | None = None
        self._fused: tuple[_Pass, _Pass, list[list[Tensor]], Plan] | None = None

        parameters = [s.slot.tensor for s in self._averaged if not s.slot.is_buffer]
        averages = local_shards([value for shadow in self._averaged for value in shadow.values])
        self._fixed = [*{id(t): t for t in chain(parameters, *pairs)}.values(), *averages]
        self._averaged_buffers = [s.slot for s in self._averaged if s.slot.is_buffer]
        self._copied_buffers = [shadow.slot for shadow in shadows if not shadow.averaged]
        found, self._layouts = self._survey()
        self._addresses, self._negations = found.addresses, _changes.negations(found)
        # A view holds its base. torch is slow to take a tensor's second reference, but not its
        # third, and an update takes two of each average.
        self._views = [average.view_as(average) for average in averages]

    def fits(self, pairs: Pairs) -> bool:
        if self._forced_backend != _native.forced_backend() or not _same(pairs, self._pairs):
            return False
        found, layouts = self._survey()
        if layouts != self._layouts:
            return False
        # Only a tensor that has moved can have become a lazily negated view, or one of an average.
        if found.addresses != self._addresses and (
            _changes.negations(found) != self._negations or self._weights_are_views()
        ):
            return False
        self._addresses = found.addresses
        return True

    def is_capturing(self) -> bool:
        return bool(self._gpus) and torch.cuda.is_current_stream_capturing()

    def run(self, weights: Sequence[float]) -> None:
        self._plain = self._plain or _Pass(self._averaged, self._masters, write_back=False)
        self._plain.run(self._addresses, weights)
        self._copy_buffers()

    def run_with_write_back(self, weights: Sequence[float]) -> None:
        """Also rounds the masters into their parameters, reading each master once."""
        if self._fused is None:
            pending = {id(parameter): (parameter, master) for parameter, master in self._pairs}
            together: list[Shadow] = []
            alone: list[Shadow] = []
            for shadow in self._averaged:
                live = shadow.slot.tensor
                if id(live) in pending and local(shadow.values[0]).device == live.device:
                    together.append(shadow)
                    del pending[id(live)]
                else:
                    alone.append(shadow)
            copies = [[m for _, m in pending.values()], [p for p, _ in pending.values()]]
            self._fused = (
                _Pass(together, self._masters, write_back=True),
                _Pass(alone, self._masters, write_back=False),
                copies,
                Plan("copy", copies),
            )
        fused, unfused, copies, copy_plan = self._fused
        fused.run(self._addresses, weights)
        if copies[0]:
            copy_plan.run(copies, self._addresses)
        unfused.run(self._addresses, weights)
        self._copy_buffers()

    @torch.no_grad()
    def all_finite(self) -> bool:
        """Buffers may hold infinities, as masks do, but no NaN."""
        parameters = ((s.name, s.slot.tensor) for s in self._averaged if not s.slot.is_buffer)
        by_device: dict[torch.device, list[Tensor]] = {}
        for name, parameter in parameters:
            if (shard := local(self._masters.get(id(parameter), parameter))).numel():
                check_not_freed(shard, name)
                by_device.setdefault(shard.device, []).append(shard)
        for device, shards in by_device.items():
            # The largest magnitude cannot overflow, as a sum could.
            peaks = torch._foreach_norm(shards, float("inf"))
            if not torch.stack([peak.to(device) for peak in peaks]).isfinite().all():
                return False
        return not any(local(slot.tensor).isnan().any() for slot in self._buffers)

    def _weights_are_views(self) -> bool:
        averages = set(map(address, self._views)) - {0}
        return any(address(local(shadow.slot.tensor)) in averages for shadow in self._averaged)

    def _survey(self) -> tuple[_changes.Survey, object]:
        """Of all that the kernels touch; and those layouts with the copied buffers'."""
        found = _changes.survey(self._fixed + [slot.tensor for slot in self._averaged_buffers])
        copied = _changes.survey([slot.tensor for slot in self._copied_buffers])
        return found, (found.layouts, copied.layouts)

    def _copy_buffers(self) -> None:
        for shadows in self._copied.values():
            with torch.no_grad():
                torch._foreach_copy_(
                    [local(shadow.values[0]) for shadow in shadows],
                    [local(shadow.slot.tensor) for shadow in shadows],
                )


def _same(pairs: Pairs, others: Pairs) -> bool:
    return len(pairs) == len(others) and all(map(operator.is_, chain(*pairs), chain(*others)))
