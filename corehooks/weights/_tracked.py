"""Which tensors of a model an EMA tracks, their averages, and whether the model has changed."""

from __future__ import annotations

import warnings
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from corehooks import _checks, _modules
from corehooks._optimizers import Pairs
from corehooks._tensors import (
    address,
    has_memory,
    local,
    placement,
    shard_for,
    sharded_like,
)
from corehooks.ops._pass import Pass
from corehooks.ops._reference import REFRESH
from corehooks.ops._validate import check_not_freed, is_whole
from corehooks.weights._entries import Entry, is_excluded, match_entries, scan
from corehooks.weights._watch import Change, ModelWatch


class TrackedTensors:
    """The entries of one model. `sync` is the one place that follows changes to that model.

    Attributes:
        all: Every parameter and persistent buffer.
        included: Those of `all` that are not excluded.
        entries: Those of `included` that have values: all but the frozen parameters.
        parameters: The parameters of `entries`.
        generation: Rises whenever lists of the entries or of their addresses go out of date.
    """

    def __init__(
        self,
        model: nn.Module,
        averages: int,
        average_buffers: bool,
        exclude: Sequence[str],
        device: torch.device | None,
    ) -> None:
        self.model, self.averages, self.average_buffers = model, averages, average_buffers
        self.exclude, self.device = exclude, device
        self.all: list[Entry] = []
        self.included: list[Entry] = []
        self.entries: list[Entry] = []
        self.sharded_modules: list[nn.Module] = []
        self.masters: Pairs = ()
        self.parameters: list[Tensor] = []
        self.parameter_ids: frozenset[int] = frozenset()
        self._buffers: list[Entry] = []
        self.generation, self._generation_found_whole = 0, -1
        self._watch: ModelWatch | None = None

    def is_current(self, masters: Pairs, *, thorough: bool = False) -> bool:
        """Whether the entries still describe the model. If not, `sync` must come before a use.

        Parameters that have only moved in memory raise `generation`, so that plans are made anew.
        """
        if self._watch is None or not _are_same_pairs(masters, self.masters):
            return False
        parameters, buffers = self._watch.changes(thorough)
        if Change.LAYOUT in (parameters, buffers):
            return False
        if Change.ADDRESS in (parameters, buffers):
            if self._shares_memory_with_model(buffers_only=parameters is Change.NONE):
                return False
            self._watch.note_addresses()
            if parameters is Change.ADDRESS:
                self.generation += 1
        return True

    def has_new_tensors(self) -> bool:
        """Whether the model may have gained or unfrozen some. This reads no tensor's layout."""
        return self._watch is None or self._watch.has_other_tensors()

    def was_converted(self) -> bool:
        """Whether the model was cast or moved, going by one tensor, or state was loaded.

        Unlike `is_current`, this may be asked in the middle of a forward pass under FSDP2.
        """
        return self._watch is None or self._watch.first_tensor_was_converted()

    def sync(self, masters: Pairs, *, start_new: bool = True) -> None:
        """Matches the averages to the model as it is now, and starts those of new tensors."""
        found = scan(self.model)
        included = [entry for entry in found if not is_excluded(entry, self.exclude)]
        earlier, kept, held_back = match_entries(included, self.entries), set(), False
        master_of = {id(parameter): master for parameter, master in masters}
        for entry in included:
            if old := earlier.get(entry):
                self._carry_over(entry, old, reuse=old not in kept)
                kept.add(old)
            elif entry.parameter is None or _is_trained(entry.parameter):
                if start_new:
                    self.start(entry, master_of.get(id(entry.parameter)))
                else:
                    held_back = True
        _warn_of_lost([entry for entry in self.entries if entry not in kept])
        self.all, self.included, self.masters = found, included, masters
        self.sharded_modules = _modules.fsdp_modules(self.model)
        self.replace_entries([entry for entry in included if entry.values])
        if not held_back:
            self._watch = ModelWatch(self.model, included)

    def replace_entries(self, entries: list[Entry]) -> None:
        """Takes entries that were loaded. The next `sync` matches them to the model."""
        self.entries, self._watch = entries, None
        self.parameters = [entry.parameter for entry in entries if entry.parameter is not None]
        self._buffers = [entry for entry in entries if entry.is_buffer]
        self.parameter_ids = frozenset(map(id, self.parameters))
        self.generation += 1

    def start(self, entry: Entry, master: Tensor | None = None) -> None:
        """Gives an entry its values, as copies of the model's tensor or of its master."""
        live = entry.tensor
        check_not_freed(local(live), entry.name)
        entry.averaged = self._should_average(entry)
        starts = [live if master is None else master] * (self.averages if entry.averaged else 1)
        entry.values = laid_out_like(starts, live, self.device, reuse=False)
        if master is not None and live.dtype != master.dtype:
            for value in entry.values:  # The weights may have been loaded since it was made.
                Pass(REFRESH, [[live], [value]]).run()

    def check_not_freed(self) -> None:
        """Raises if offloading has freed the memory of a tensor. That would raise `generation`."""
        is_new = self._generation_found_whole != self.generation
        for entry in self.entries if is_new else self._buffers:
            check_not_freed(local(entry.tensor), entry.name)
        self._generation_found_whole = self.generation

    def frozen(self) -> list[Entry]:
        return [entry for entry in self.included if not entry.values]

    def versions_of_averages(self) -> dict[int, int]:
        """The version counter of each parameter's first average, by its address."""
        averages = (local(entry.values[0]) for entry in self.entries if not entry.is_buffer)
        return {address(average): average._version for average in averages}

    def averages_equal_weights(self) -> bool:
        """Buffers do not count, as a forward pass changes them."""
        pairs = ((local(e.tensor), local(e.values[0])) for e in self.entries if not e.is_buffer)
        return all(
            torch.equal(average.to(weight), weight)
            for weight, average in pairs
            if has_memory(weight) and has_memory(average)
        )

    def weights_have_moved(self) -> bool:
        """Whether they differ from the first average, going by a few elements."""
        parameters = [entry for entry in self.entries if not entry.is_buffer]
        return any(map(_has_moved, parameters[:4] + parameters[-4:]))

    def _carry_over(self, entry: Entry, old: Entry, *, reuse: bool) -> None:
        entry.averaged = self._should_average(entry)
        starts = [old.value(index) for index in range(self.averages if entry.averaged else 1)]
        reuse = reuse and old.averaged == entry.averaged
        entry.values = laid_out_like(starts, entry.tensor, self.device, reuse=reuse)

    def _should_average(self, entry: Entry) -> bool:
        is_fractional = entry.tensor.is_floating_point() or entry.tensor.is_complex()
        is_wanted = self.average_buffers or not entry.is_buffer
        return is_fractional and is_wanted and not entry.is_unit_vector

    def _shares_memory_with_model(self, *, buffers_only: bool) -> bool:
        """Whether a tensor is a view of its own average, as after `p.data = average`."""
        return any(
            0 != address(local(entry.tensor)) == address(local(value))
            for entry in self.entries
            if entry.is_buffer or not buffers_only
            for value in entry.values
        )


@torch.inference_mode(False)
@torch.no_grad()
def laid_out_like(
    values: Sequence[Tensor],
    like: Tensor,
    device: torch.device | None,
    *,
    reuse: bool,
    dtype: torch.dtype | None = None,
) -> list[Tensor]:
    """The values in the dtype, device, strides and sharding that an average of `like` needs.

    With `reuse`, a value that is so already is not copied.
    """
    target = local(like)
    dtype, device = dtype or _average_dtype(target), device or target.device
    strides = torch.empty_like(target, device="meta").stride()
    result = []
    for value in values:
        shard = shard_for(value.detach(), like)
        alike = (shard.dtype, shard.device, shard.stride()) == (dtype, device, strides)
        # Assigning model_state_dict() to the model makes its weights views of the average.
        if not reuse or not alike or 0 != address(shard) == address(target):
            memory = torch.empty_strided(target.shape, strides, dtype=dtype, device=device)
            shard = memory if shard.is_meta else memory.copy_(shard)
        elif placement(value) == placement(like) and not value.requires_grad:
            result.append(value)
            continue
        result.append(sharded_like(shard, like))
    return result


def _average_dtype(tensor: Tensor) -> torch.dtype:
    # In 16 bits, rounded to nearest, an average with a long memory never moves.
    if tensor.is_complex():
        return torch.complex128 if tensor.dtype == torch.complex128 else torch.complex64
    if tensor.is_floating_point():
        return torch.float64 if tensor.dtype == torch.float64 else torch.float32
    return tensor.dtype


def _has_moved(entry: Entry) -> bool:
    """Compares the first and the last element, which allocates nothing."""
    live, average = local(entry.tensor), local(entry.values[0])
    if not (live.numel() and has_memory(live) and has_memory(average) and is_whole(live)):
        return False
    kind = torch.finfo(live.dtype)
    pairs = (
        (live[(end,) * live.dim()].item(), average[(end,) * live.dim()].item()) for end in (0, -1)
    )
    return any(abs(ours - theirs) > kind.eps * (abs(theirs) + kind.tiny) for ours, theirs in pairs)


def _is_trained(parameter: Tensor) -> bool:
    """A GAN's generator may require gradients only during its backward pass."""
    return parameter.requires_grad or parameter.grad is not None


def _are_same_pairs(first: Pairs, second: Pairs) -> bool:
    return first is second or (
        len(first) == len(second)
        and all(a is c and b is d for (a, b), (c, d) in zip(first, second, strict=True))
    )


def _warn_of_lost(dropped: Sequence[Entry]) -> None:
    if lost := [entry.name for entry in dropped if entry.averaged and not entry.values[0].is_meta]:
        warnings.warn(
            f"The model has lost, resized or reparametrized {_checks.some_of(lost)}. The average "
            "of a removed tensor is dropped, and any other starts again as a copy.",
            RuntimeWarning,
            stacklevel=6,
        )
