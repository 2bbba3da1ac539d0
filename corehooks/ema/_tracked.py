"""Which tensors of a model an EMA tracks, their averages, and whether the model has changed."""

from __future__ import annotations

import operator
import warnings
from collections.abc import Sequence, Set
from typing import Any

import torch
from torch import Tensor, nn

from corehooks._torch import module_utils
from corehooks._torch.layout import laid_out_like
from corehooks._torch.optimizers import Pairs
from corehooks._torch.tensors import (
    has_memory,
    is_tracing,
    local,
)
from corehooks.core import _checks
from corehooks.ema._entries import Entry, LiveTensors, by_name, is_excluded, match_entries, scan
from corehooks.ops import _native
from corehooks.ops._copy import copy_, refresh_masters
from corehooks.ops._validate import check_not_freed, is_whole
from corehooks.ops._watch import identities, layouts_and_addresses


class TrackedTensors:
    """The entries of one model. `sync` is the one place that follows changes to that model.

    Attributes:
        all: Every parameter and persistent buffer.
        by_name: Those entries, under each of their names.
        named: The model's tensor for each of those names.
        included: The entries of `all` that are not excluded.
        entries: The entries of `included` that have values: all but the frozen parameters.
        live: The model's tensor for each of `entries`.
        sharded_modules: The modules that FSDP2 shards.
    """

    def __init__(
        self,
        model: nn.Module,
        averages: int,
        average_buffers: bool,
        exclude: Sequence[str],
        device: torch.device | None,
    ) -> None:
        self.model: nn.Module = model
        self.averages: int = averages
        self.average_buffers: bool = average_buffers
        self.exclude: Sequence[str] = exclude
        self.device: torch.device | None = device
        self._set_all_entries([])
        self.included: list[Entry] = []
        self.masters: Pairs = ()
        self.sharded_modules: list[nn.Module] = []
        self.replace_entries([])

    def is_current(self, masters: Pairs) -> bool:
        """Whether the entries still describe the model. If not, `sync` must come before a use."""
        return (
            self._signature is not None
            and _are_same_pairs(masters, self.masters)
            and self._signature == self._read_signature()
        )

    def has_new_tensors(self) -> bool:
        """Whether the model may have gained or unfrozen a tensor. This reads no layout."""
        return self._signature is None or self._signature[0] != self._members()

    def was_converted(self) -> bool:
        """Whether the model was cast or moved, going by one tensor, or state was loaded.

        Unlike `is_current`, this may be asked in the middle of a forward pass under FSDP2.
        """
        first = layouts_and_addresses(self._parameters[:1])[0]
        return self._signature is None or first != self._first_layout

    def sync(self, masters: Pairs, *, may_drop: bool = True, start_new: bool = True) -> None:
        """Matches the averages to the model as it is now, and starts the averages of new tensors.

        Without `may_drop`, an average whose tensor is gone is an error, and nothing changes.
        """
        found = scan(self.model)
        included = [entry for entry in found if not is_excluded(entry, self.exclude)]
        earlier, kept = match_entries(included, self.entries), set()
        _report_lost({*self.entries} - {*earlier.values()}, may_drop)
        master_of = {id(parameter): master for parameter, master in masters}
        for entry in included:
            if old := earlier.get(entry):
                self._reuse_averages(entry, old, reuse=old not in kept)
                kept.add(old)
            elif start_new and (entry.parameter is None or _is_trained(entry.parameter)):
                self.start(entry, master_of.get(id(entry.parameter)))
        self._set_all_entries(found)
        self.included, self.masters = included, masters
        self.sharded_modules = module_utils.fsdp_modules(self.model)
        self.replace_entries([entry for entry in included if entry.values])
        if start_new:
            self._record_signature()

    def replace_entries(self, entries: list[Entry]) -> None:
        """Takes entries that were loaded. The next `sync` matches them to the model."""
        self.entries: list[Entry] = entries
        self.live: LiveTensors = LiveTensors(entries)
        self._parameters = [entry.parameter for entry in entries if entry.parameter is not None]
        self.parameter_ids: frozenset[int] = frozenset(map(id, self._parameters))
        self._signature: tuple[object, ...] | None = None

    def start(self, entry: Entry, master: Tensor | None = None) -> None:
        """Gives an entry its values, as copies of the model's tensor or of its master."""
        live = entry.tensor
        check_not_freed(local(live), entry.name)
        entry.averaged = self._should_average(entry)
        starts = [live if master is None else master] * (self.averages if entry.averaged else 1)
        entry.values = laid_out_like(starts, live, self.device, reuse=False)
        if master is not None and live.dtype != master.dtype:
            # The weights may have been loaded since the master was made.
            for value in entry.values:
                refresh_masters([(live, value)])

    def restart(self) -> None:
        """Makes every average a copy again, in the memory that it has."""
        master_of = {id(parameter): master for parameter, master in self.masters}
        pairs = [(e, value) for e in self.entries for value in e.values]
        sources = [master_of.get(id(entry.parameter), entry.tensor) for entry, _ in pairs]
        copy_([value for _, value in pairs], sources)

    def frozen(self) -> list[Entry]:
        return [entry for entry in self.included if not entry.values]

    def weights_equal(self, index: int) -> bool:
        """Whether the parameters are that average, but for their rounding."""
        entries = (entry for entry in self.entries if not entry.is_buffer)
        pairs = ((local(entry.tensor), local(entry.value(index))) for entry in entries)
        return all(
            torch.equal(average.to(weight), weight)
            for weight, average in pairs
            if has_memory(weight) and has_memory(average) and is_whole(weight)
        )

    def _set_all_entries(self, entries: list[Entry]) -> None:
        self.all: list[Entry] = entries
        self.by_name: dict[str, Entry] = by_name(entries)
        self.named: LiveTensors = LiveTensors(list(self.by_name.values()))

    def _record_signature(self) -> None:
        modules = [module for _, module in module_utils.named_modules(self.model)]
        self._dicts: list[Any] = [d for each in modules for d in (each._modules, each._parameters)]
        self._dicts += [each._buffers for each in modules if not len(each._buffers)]
        self._buffers = _BufferWatch([each for each in modules if len(each._buffers)])
        self._kept_alive = modules  # So that no other object can take the identity of one.
        self._frozen = [entry.tensor for entry in self.frozen()]
        self._first_layout = layouts_and_addresses(self._parameters[:1])[0]
        self._signature = self._read_signature()

    def _members(self) -> object:
        return identities(self._dicts), any(map(_is_trained, self._frozen))

    def _read_signature(self) -> tuple[object, ...]:
        """The facts about the model that `sync` goes by."""
        return (
            self._members(),
            (_native.forced_backend(), is_tracing()),
            layouts_and_addresses(self._parameters),
            self._buffers.layouts(),
        )

    def _reuse_averages(self, entry: Entry, old: Entry, *, reuse: bool) -> None:
        entry.averaged = self._should_average(entry)
        starts = [old.value(index) for index in range(self.averages if entry.averaged else 1)]
        reuse = reuse and old.averaged == entry.averaged
        entry.values = laid_out_like(starts, entry.tensor, self.device, reuse=reuse)

    def _should_average(self, entry: Entry) -> bool:
        is_fractional = entry.tensor.is_floating_point() or entry.tensor.is_complex()
        is_wanted = self.average_buffers or not entry.is_buffer
        return is_fractional and is_wanted and not entry.is_unit_vector


class _BufferWatch:
    """The persistent buffers of some modules. Not their addresses: a forward may rebind them."""

    def __init__(self, modules: list[nn.Module]) -> None:
        self._holders: list[Any] = [each._buffers for each in modules]
        self._transient = [each._non_persistent_buffers_set for each in modules]
        self._lengths, self._were_transient = (
            [*map(len, self._holders)],
            [*map(set, self._transient)],
        )
        places = [
            (holder, key)
            for holder, transient in zip(self._holders, self._transient, strict=True)
            for key, _ in holder.items()
            if key not in transient
        ]
        self._places = [holder for holder, _ in places], [key for _, key in places]

    def layouts(self) -> object:
        """The buffers' layouts, which change if a buffer is added, removed, cast or resized."""
        if [*map(len, self._holders)] != self._lengths or self._transient != self._were_transient:
            return None
        try:
            buffers: list[Any] = list(map(operator.getitem, *self._places))
        except KeyError:
            return None
        return buffers and layouts_and_addresses(buffers)[0]


def _is_trained(parameter: Tensor) -> bool:
    """Whether a parameter trains. A GAN's generator may require gradients only at times."""
    return parameter.requires_grad or parameter.grad is not None


def _are_same_pairs(first: Pairs, second: Pairs) -> bool:
    return first is second or (
        len(first) == len(second)
        and all(a is c and b is d for (a, b), (c, d) in zip(first, second, strict=True))
    )


def _report_lost(dropped: Set[Entry], may_drop: bool) -> None:
    lost = sorted(e.name for e in dropped if e.averaged and not e.values[0].is_meta)
    change = f"The model has lost, resized or reparametrized {_checks.some_of(lost)}"
    if lost and not may_drop:
        raise RuntimeError(
            f"{change}, so the average no longer fits it. Call copy_to() before such a change. "
            "To train on, with those averages started again, call update() or restart() first."
        )
    if lost:
        warnings.warn(
            f"{change}. The average of a removed tensor is dropped, and any other starts again as "
            "a copy.",
            RuntimeWarning,
            stacklevel=6,
        )
