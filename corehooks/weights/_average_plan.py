"""Which tensors of an EMA's update go to the kernels, to foreach ops, or to a worker."""

from __future__ import annotations

from collections.abc import Sequence, Set

import torch
from torch import Tensor

from corehooks._optimizers import Pairs
from corehooks._tensors import has_memory, is_tracing, local, local_shards
from corehooks.ops import _native, _plain, _validate
from corehooks.ops._lerp import Lerp
from corehooks.ops._pass import Pass
from corehooks.ops._reference import AVERAGE, COPY, REFRESH
from corehooks.weights import _offload
from corehooks.weights._entries import Entry
from corehooks.weights._tracked import TrackedTensors
from corehooks.weights._watch import TensorWatch, layout


class AveragePlan:
    """Sorts the entries once. It holds for one `generation` of the tracked tensors.

    Attributes:
        fusable: The averages that an optimizer's pass may update, by the id of their parameter.
    """

    def __init__(self, tracked: TrackedTensors, own_masters: Pairs) -> None:
        self.generation, self._entries = tracked.generation, tracked.entries
        self._master_of = {id(parameter): master for parameter, master in tracked.masters}
        self._own_masters = own_masters
        self._on_gpu = any(t.is_cuda for e in self._entries for t in (e.tensor, e.values[0]))
        remote = [e for e in self._entries if _offload.is_remote(self._source(e), e.values[0])]
        self.offload = _offload.Offload(remote, self._source)
        near = [entry for entry in self._entries if entry not in self.offload.entries]

        # Buffers are looked up anew for each update, since a forward pass may rebind them.
        self._averaged_buffers = [e for e in near if e.averaged and e.is_buffer]
        # A foreach op launches once for a list only if its dtypes and devices agree.
        self._copied: dict[object, list[Entry]] = {}
        for entry in near:
            if not entry.averaged:
                self._copied.setdefault(layout(entry.tensor)[:2], []).append(entry)

        parameters = [e for e in near if e.averaged and not e.is_buffer]
        reading = Pass(AVERAGE, self._columns(parameters))
        without_kernel = {parameters[row] for row in reading.fallback_rows}
        self._is_valid = _passes_checks(reading)  # An update must say so, but a save need not.
        lerped = {e for e in without_kernel if self._is_valid and self._can_lerp(e)}
        lerped_rows = list(zip(*self._columns([e for e in parameters if e in lerped]), strict=True))
        self._lerp = Lerp(list(lerped_rows)) if lerped else None
        self._obstacles = {*_validate.obstacles(lerped_rows)}
        self._parameters = [entry for entry in parameters if entry not in lerped]
        self.fusable = {
            id(entry.parameter): local_shards(entry.values)
            for entry in parameters
            if entry not in without_kernel
        }
        self._remainder: _Remainder | None = None

    @property
    def uses_lerp(self) -> bool:
        return self._lerp is not None

    def check(self) -> None:
        """Raises for what no update can do."""
        if self._on_gpu and torch.cuda.is_current_stream_capturing():
            raise RuntimeError(
                "EMA.update() cannot be captured in a CUDA graph, which would freeze its schedule "
                "and its count. Call it after the replay, or capture ops.ema_update_."
            )
        if not self._is_valid:
            for entry in self._entries:
                _validate.check_not_freed(self._source(entry), entry.name)
            Pass(AVERAGE, self._columns(self._parameters)).check()

    def leaves_nothing(self, done: Set[int]) -> bool:
        """Whether an optimizer's pass that has updated `done` has made the whole update."""
        return len(done) == len(self._entries)

    def run(
        self,
        lerp_weights: Sequence[float],
        skip: Tensor | None,
        done: Set[int],
        only_if_finite: bool,
    ) -> bool:
        """Updates all but `done`, which an optimizer's pass has. Nothing moves if `skip` is set.

        Returns False if `only_if_finite` has prevented the update.
        """
        remainder = self._remainder_after(done)
        remainder.refresh_masters()
        if only_if_finite and not skip and not self._all_finite():
            return False
        buffers = self._averaged_buffers and Pass(AVERAGE, self._columns(self._averaged_buffers))
        if buffers:
            buffers.check()
        for reason in self._obstacles:
            _native.warn_fallback(reason)
        self.offload.start(lerp_weights, skip)
        remainder.average(lerp_weights, skip)
        if buffers:
            buffers.run(skip, weights=lerp_weights)
        if self._lerp and not skip:  # This alone waits for the device.
            self._lerp.run(lerp_weights)
        for entries in self._copied.values():
            sources, copies = self._columns(entries)
            if skip is None:
                with torch.no_grad():
                    torch._foreach_copy_(copies, sources)
            else:
                _plain.run(COPY, list(zip(sources, copies, strict=True)), skip, {})
        return True

    def prepare_to_read(self) -> None:
        """Waits for the worker, and puts back the infinities that `lerp` has turned into NaN."""
        self.offload.wait()
        if self._lerp:
            self._lerp.mend_masks()

    @torch.no_grad()
    def _all_finite(self) -> bool:
        """Whether the weights are finite. Buffers may hold infinities, as masks do, but no NaN."""
        by_device: dict[torch.device, list[Tensor]] = {}
        for entry in self._entries:
            source = self._source(entry)
            if entry.is_buffer and source.isnan().any():
                return False
            if not entry.is_buffer and source.numel():
                by_device.setdefault(source.device, []).append(source)
        # The largest magnitude cannot overflow, as a sum could.
        peaks = (torch._foreach_norm(shards, float("inf")) for shards in by_device.values())
        return all(torch.stack(each).isfinite().all() for each in peaks)

    def _source(self, entry: Entry) -> Tensor:
        """What the entry's averages move toward: this rank's shard of its master, or of itself."""
        if entry.parameter is None:
            return local(entry.tensor)
        return local(self._master_of.get(id(entry.parameter), entry.parameter))

    def _columns(self, entries: Sequence[Entry]) -> list[list[Tensor]]:
        values = zip(*(entry.values for entry in entries), strict=True)
        averages = [local_shards(list(column)) for column in values] or [[]]
        return [list(map(self._source, entries)), *averages]

    def _can_lerp(self, entry: Entry) -> bool:
        source = self._source(entry)
        wants_same_bits = _native.forced_backend() == "reference" or is_tracing()
        return (
            not wants_same_bits
            and has_memory(source)
            and source.device == local(entry.values[0]).device
            and not _native.backend_for(source.device).launcher
        )

    def _remainder_after(self, done: Set[int]) -> _Remainder:
        if self._remainder is None or not self._remainder.holds_for(done):
            left = [entry for entry in self._parameters if id(entry.parameter) not in done]
            wanted = {id(entry.parameter) for entry in self._entries} - done
            masters = [pair for pair in self._own_masters if id(pair[0]) in wanted]
            sources_are_watched = not self._master_of
            self._remainder = _Remainder(done, self._columns(left), masters, sources_are_watched)
        return self._remainder


class _Remainder:
    """The passes over the parameters that an optimizer's own pass has left: without one, all."""

    def __init__(
        self, done: Set[int], columns: list[list[Tensor]], masters: Pairs, sources_are_watched: bool
    ) -> None:
        self._done, self._has_rows = done, bool(columns[0])
        self._pass = Pass(AVERAGE, columns).check()
        self._refresh = refresh_pass(masters) if masters else None
        # TrackedTensors watches the parameters. Averages and masters can be moved too.
        unwatched = columns[1:] if sources_are_watched else columns
        self._tensors = [tensor for column in unwatched for tensor in column]
        in_columns = set(map(id, self._tensors))
        self._tensors += [local(m) for _, m in masters if id(local(m)) not in in_columns]
        self._watch = TensorWatch(self._tensors)

    def holds_for(self, done: Set[int]) -> bool:
        return (done is self._done or done == self._done) and not self._watch.change(self._tensors)

    def refresh_masters(self) -> None:
        if self._refresh:
            self._refresh.run()

    def average(self, lerp_weights: Sequence[float], skip: Tensor | None) -> None:
        if self._has_rows:
            self._pass.run(skip, weights=lerp_weights)


def refresh_pass(masters: Pairs) -> Pass:
    """The pass in which masters take over what was written to their parameters since the step."""
    # A model that was cast or moved is for the optimizer's step to deal with.
    pairs = [(p, m) for p, m in masters if (p.shape, p.device) == (m.shape, m.device)]
    return Pass(REFRESH, [[parameter for parameter, _ in pairs], [master for _, master in pairs]])


def _passes_checks(reading: Pass) -> bool:
    try:
        reading.check()
    except ValueError:
        return False
    return True
