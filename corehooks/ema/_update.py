"""Moves an EMA's averages toward the weights."""

from __future__ import annotations

from collections.abc import Sequence, Set

import torch
from torch import Tensor

from corehooks._torch._optimizers import Pairs
from corehooks._torch._tensors import has_memory, is_tracing, local, local_shards
from corehooks.ema import _offload
from corehooks.ema._entries import Entry
from corehooks.ops import _native, _plain, _validate
from corehooks.ops._copy import refresh_masters
from corehooks.ops._lerp import Lerp
from corehooks.ops._pass import Pass
from corehooks.ops._reference import AVERAGE, COPY


class UpdatePlan:
    """The entries of one `sync`, sorted by how they are updated. It keeps no address.

    Attributes:
        fusable: The averages that an optimizer's pass may update, by the id of their parameter.
    """

    def __init__(self, entries: list[Entry], masters: Pairs, own_masters: Pairs) -> None:
        self.entries = entries
        self._master_of = {id(parameter): master for parameter, master in masters}
        ids = {id(entry.parameter) for entry in entries}
        self._own_masters = [pair for pair in own_masters if id(pair[0]) in ids]
        self._on_gpu = any(t.is_cuda for e in entries for t in (e.tensor, e.values[0]))
        remote = [e for e in entries if _offload.is_remote(self._source(e), e.values[0])]
        self.offload = _offload.Offload(remote, self._source)
        near = [entry for entry in entries if entry not in self.offload.entries]
        # Buffers are looked up anew for each update, since a forward pass may rebind them.
        self._buffers = [entry for entry in near if entry.averaged and entry.is_buffer]
        self._copied = [entry for entry in near if not entry.averaged]
        parameters = [entry for entry in near if entry.averaged and not entry.is_buffer]
        without_kernel = {
            parameters[r] for r in Pass(AVERAGE, self._rows(parameters)).fallback_rows
        }
        self._lerped = [entry for entry in parameters if self._needs_lerp(entry)]
        self._lerp: Lerp | None = None
        self._parameters = [entry for entry in parameters if not self._needs_lerp(entry)]
        self._columns = self._rows(self._parameters)
        self.fusable = {
            id(e.parameter): local_shards(e.values) for e in parameters if e not in without_kernel
        }

    def refuse_capture(self) -> None:
        if self._on_gpu and torch.cuda.is_current_stream_capturing():
            raise RuntimeError(
                "EMA.update() cannot be captured in a CUDA graph, which would freeze its schedule "
                "and its count. Call it after the replay, or capture ops.ema_update_."
            )

    def run(self, lerp_weights: Sequence[float], skip: Tensor | None, done: Set[int]) -> None:
        """Updates all but `done`, which an optimizer's pass has. Nothing moves if `skip` is set."""
        columns = self._columns
        if done:
            columns = self._rows([e for e in self._parameters if id(e.parameter) not in done])
        passes = [Pass(AVERAGE, c).check() for c in (columns, self._rows(self._buffers)) if c[0]]
        if self._lerped and self._lerp is None:
            Pass(AVERAGE, columns := self._rows(self._lerped)).check()
            self._lerp = Lerp(list(zip(*columns, strict=True)))
            _native.warn_fallback(_native.backend_for(columns[0][0].device).problem)
        refresh_masters([pair for pair in self._own_masters if id(pair[0]) not in done])
        self.offload.start(lerp_weights, skip)
        for each in passes:
            each.run(skip, weights=lerp_weights)
        if self._lerp and not skip:  # This alone waits for the device.
            self._lerp.run(lerp_weights)
        self._copy_buffers(skip)

    def settle(self) -> None:
        """Waits for the worker, and puts back the infinities that `lerp` has turned into NaN."""
        self.offload.wait()
        if self._lerp:
            self._lerp.mend_masks()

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

    def _copy_buffers(self, skip: Tensor | None) -> None:
        # A foreach op launches once for a list only if its dtypes and devices agree.
        alike: dict[object, list[Entry]] = {}
        for entry in self._copied:
            _validate.check_not_freed(tensor := self._source(entry), entry.name)
            alike.setdefault((tensor.dtype, tensor.device), []).append(entry)
        for sources, copies in map(self._rows, alike.values()):
            if skip is None:
                with torch.no_grad():
                    torch._foreach_copy_(copies, sources)
            else:
                _plain.run(COPY, list(zip(sources, copies, strict=True)), skip, {})

    def _source(self, entry: Entry) -> Tensor:
        """What the entry's averages move toward: this rank's shard of its master, or of itself."""
        if entry.parameter is None:
            return local(entry.tensor)
        return local(self._master_of.get(id(entry.parameter), entry.parameter))

    def _rows(self, entries: Sequence[Entry]) -> list[list[Tensor]]:
        values = zip(*(entry.values for entry in entries), strict=True)
        averages = [local_shards(list(column)) for column in values] or [[]]
        return [list(map(self._source, entries)), *averages]

    def _needs_lerp(self, entry: Entry) -> bool:
        source = self._source(entry)
        wants_same_bits = _native.forced_backend() == "reference" or is_tracing()
        return (
            not wants_same_bits
            and has_memory(source)
            and source.device == local(entry.values[0]).device
            and not _native.backend_for(source.device).launcher
        )
