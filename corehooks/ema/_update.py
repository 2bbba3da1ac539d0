"""Moves an EMA's averages toward the weights."""

from __future__ import annotations

from collections.abc import Sequence, Set
from itertools import compress

import torch
from torch import Tensor

from corehooks._step.fused import FusableAverages
from corehooks._torch.optimizers import Pairs
from corehooks._torch.tensors import any_dtensor, has_memory, local, local_shards
from corehooks.ema import _offload
from corehooks.ema._entries import Entry, LiveTensors
from corehooks.ops import _plain, _validate
from corehooks.ops._copy import copy_with_kernels, refresh_masters
from corehooks.ops._pass import Pass
from corehooks.ops._reference import AVERAGE, COPY, REFRESH, Op


class _Parameters:
    """The parameters that one op averages."""

    def __init__(self, op: Op, entries: list[Entry], columns: list[list[Tensor]]) -> None:
        self._op, self._ids, self._columns = op, _ids(entries), columns
        self._last: Pass | None = None

    def read(self, done: Set[int]) -> Pass | None:
        """A pass over the parameters that are not done, if there are any."""
        columns = self._columns
        if done:
            is_due = [each not in done for each in self._ids]
            columns = [list(compress(column, is_due)) for column in columns]
        last, self._last = self._last, None
        if columns[0]:
            self._last = Pass.after(last, self._op, columns)
        return self._last


class _Buffers:
    """The buffers that one op averages or copies.

    They are looked up each time, as a forward pass may rebind them.
    """

    def __init__(self, op: Op, entries: list[Entry]) -> None:
        self._op, self.entries, self._values = op, entries, _values(entries)
        self._live = LiveTensors(entries)
        self._is_sharded = any_dtensor(self._live.get())
        self._last: Pass | None = None

    def read(self) -> Pass | None:
        last, self._last = self._last, None
        if self.entries:
            sources = local_shards(self._live.get()) if self._is_sharded else self._live.get()
            self._last = Pass.after(last, self._op, [sources, *self._values])
        return self._last


class UpdatePlan:
    """The entries of one `sync`, sorted by how they are updated.

    Attributes:
        fusable: The averages that an optimizer's pass may update, by the id of their parameter.
    """

    def __init__(self, entries: list[Entry], masters: Pairs, own_masters: Pairs) -> None:
        self.entries = entries
        self._master_of = {id(parameter): master for parameter, master in masters}
        self._on_gpu = any(t.is_cuda for e in entries for t in (e.tensor, e.values[0]))
        offloaded = [e for e in entries if _offload.is_remote(self._source(e), e.values[0])]
        self.offload = _offload.Offload(offloaded, self._source)
        on_device = [entry for entry in entries if entry not in self.offload.entries]
        self._buffers = _Buffers(AVERAGE, [e for e in on_device if e.averaged and e.is_buffer])
        copied = [entry for entry in on_device if not entry.averaged]
        # An average with a decay of 0 is a copy that a NaN leaves as it is.
        self._floats = _Buffers(AVERAGE, [entry for entry in copied if _is_plain_float(entry)])
        self._copied = _Buffers(COPY, [entry for entry in copied if not _is_plain_float(entry)])

        parameters = [entry for entry in on_device if entry.averaged and not entry.is_buffer]
        fused = _taken_by_kernels(AVERAGE, parameters, self._columns(parameters))
        self.fusable = FusableAverages({id(e.parameter): local_shards(e.values) for e in fused})

        # Our masters may be stale. Where a kernel can, it mends that in the pass that averages.
        own_ids = {id(parameter) for parameter, _ in own_masters}
        with_masters = [entry for entry in fused if id(entry.parameter) in own_ids]
        with_masters = _taken_by_kernels(
            REFRESH, with_masters, [_weights(with_masters), *self._columns(with_masters)]
        )
        others = set(with_masters)
        without_masters = [entry for entry in parameters if entry not in others]
        self._parameters = [
            _Parameters(AVERAGE, without_masters, self._columns(without_masters)),
            _Parameters(
                REFRESH, with_masters, [_weights(with_masters), *self._columns(with_masters)]
            ),
        ]
        other_ids = {*_ids(entries)} - {*_ids(with_masters)}
        self._other_masters = [pair for pair in own_masters if id(pair[0]) in other_ids]

    def refuse_capture(self) -> None:
        if self._on_gpu and torch.cuda.is_current_stream_capturing():
            raise RuntimeError(
                "EMA.update() cannot be captured in a CUDA graph, which would freeze its schedule "
                "and its count. Call it after the replay, or capture ops.ema_update_."
            )

    def run(self, lerp_weights: Sequence[float], skip: Tensor | None, done: Set[int]) -> None:
        """Updates all but `done`, which an optimizer's pass has. Nothing moves if `skip` is set."""
        found = [each.read(done) for each in self._parameters] + [self._buffers.read()]
        passes = [each.check() for each in found if each]
        floats = self._floats.read()
        refresh_masters([pair for pair in self._other_masters if id(pair[0]) not in done])
        self.offload.start(lerp_weights, skip)
        for each in passes:
            each.run(skip, weights=lerp_weights)
            each.release()  # Or a buffer would outlive its rebinding.
        if floats:
            floats.run(skip, warn=False, weights=[1.0])
            floats.release()
        if copy := self._copied.read():
            self._copy_buffers(copy, skip)
            copy.release()

    @torch.no_grad()
    def all_finite(self) -> bool:
        """Whether the weights are finite. Buffers may hold infinities, as masks do, but no NaN."""
        by_device: dict[torch.device, list[Tensor]] = {}
        for entry in self.entries:
            _validate.check_not_freed(weight := local(entry.tensor), entry.name)
            if entry.is_buffer and weight.isnan().any():
                return False
            if not entry.is_buffer and weight.numel():
                by_device.setdefault(weight.device, []).append(weight)
        # The largest magnitude cannot overflow, as a sum could.
        peaks = (torch._foreach_norm(shards, float("inf")) for shards in by_device.values())
        return all(torch.stack(each).isfinite().all() for each in peaks)

    def _copy_buffers(self, copy: Pass, skip: Tensor | None) -> None:
        # A foreach op launches once for a list only if its dtypes and devices agree.
        alike: dict[object, list[tuple[Tensor, Tensor]]] = {}
        for entry in map(self._copied.entries.__getitem__, copy_with_kernels(copy, skip)):
            _validate.check_not_freed(source := self._source(entry), entry.name)
            row = source, local(entry.values[0])
            alike.setdefault((source.dtype, source.device), []).append(row)
        for rows in alike.values():
            if skip is None:
                with torch.no_grad():
                    torch._foreach_copy_([row[1] for row in rows], [row[0] for row in rows])
            else:
                _plain.run(COPY, rows, skip, {})

    def _source(self, entry: Entry) -> Tensor:
        """What the entry's averages move toward: this rank's shard of its master, or of itself."""
        if entry.parameter is None:
            return local(entry.tensor)
        return local(self._master_of.get(id(entry.parameter), entry.parameter))

    def _columns(self, entries: Sequence[Entry]) -> list[list[Tensor]]:
        return [list(map(self._source, entries)), *_values(entries)]


def _is_plain_float(entry: Entry) -> bool:
    tensor = local(entry.tensor)
    return tensor.is_floating_point() and tensor.layout == torch.strided and has_memory(tensor)


def _ids(entries: Sequence[Entry]) -> list[int]:
    return [id(entry.parameter) for entry in entries]


def _weights(entries: Sequence[Entry]) -> list[Tensor]:
    return local_shards([entry.tensor for entry in entries])


def _values(entries: Sequence[Entry]) -> list[list[Tensor]]:
    """A column for each average."""
    columns = zip(*(entry.values for entry in entries), strict=True)
    return [local_shards(list(column)) for column in columns] or [[]]


def _taken_by_kernels(op: Op, entries: list[Entry], columns: list[list[Tensor]]) -> list[Entry]:
    fallback_rows = set(Pass(op, columns).fallback_rows)
    return [entry for row, entry in enumerate(entries) if row not in fallback_rows]
