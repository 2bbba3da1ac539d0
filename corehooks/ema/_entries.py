"""Lists the parameters and buffers of a model, and matches one such list to another."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import Any

from torch import Tensor, nn
from torch.nn.utils.parametrizations import _SpectralNorm
from torch.nn.utils.spectral_norm import SpectralNorm

from corehooks._torch import module_utils
from corehooks.core import _checks


@dataclass(eq=False)
class Entry:
    """A parameter or persistent buffer of a model, and its averages if it has any."""

    names: list[str]
    places: list[tuple[dict[str, Any], str]]
    """Each dict that holds it, and its key there."""
    parameter: Tensor | None
    """None for a buffer. By this, an average follows a parameter that is renamed."""
    is_unit_vector: bool = False
    """One of spectral norm's. An average of those is shorter, and the weights explode."""
    averaged: bool = False
    """If not, it is copied at each update, once for all the averages."""
    values: list[Tensor] = field(default_factory=list)
    """One for each average, sharded as the model's tensor is. A frozen parameter has none."""

    @property
    def name(self) -> str:
        return self.names[0]

    @property
    def is_buffer(self) -> bool:
        return self.parameter is None

    @property
    def tensor(self) -> Tensor:
        """The model's own tensor, looked up each time, as a forward pass may rebind a buffer."""
        holder, key = self.places[0]
        tensor: Tensor = holder[key]
        return tensor

    def value(self, index: int) -> Tensor:
        """The tensor of average `index`, or the model's own tensor if that average has none."""
        return self.values[index if self.averaged else 0] if self.values else self.tensor


class LiveTensors:
    """Looks up `tensor` of many entries, and runs no Python for each."""

    def __init__(self, entries: Sequence[Entry]) -> None:
        self._holders = [entry.places[0][0] for entry in entries]
        self._keys = [entry.places[0][1] for entry in entries]

    def get(self) -> list[Tensor]:
        return list(map(operator.getitem, self._holders, self._keys))


def places(model: nn.Module) -> Iterator[tuple[str, nn.Module, dict[str, Any], str, Tensor]]:
    """Each name of a parameter or persistent buffer, with its module, dict, key and tensor."""
    for prefix, module in module_utils.resharded_modules(model):
        for key, parameter in module._parameters.items():
            if parameter is not None:
                yield prefix + key, module, module._parameters, key, parameter
        for key, buffer in module._buffers.items():
            if buffer is not None and key not in module._non_persistent_buffers_set:
                yield prefix + key, module, module._buffers, key, buffer


def scan(model: nn.Module) -> list[Entry]:
    """An entry, with no values yet, for each parameter and persistent buffer."""
    entries: dict[object, Entry] = {}
    for name, module, holder, key, tensor in places(model):
        _check_has_values(name, tensor)
        is_buffer = holder is module._buffers
        new = Entry([], [], None if is_buffer else tensor, _is_unit_vector(module, key))
        # One tensor may be the initial value of two buffers that part ways later.
        entry = entries.setdefault((id(holder), key) if is_buffer else id(tensor), new)
        entry.names.append(name)
        entry.places.append((holder, key))
    return list(entries.values())


def values_of(entries: Iterable[Entry], index: int) -> list[Tensor]:
    """The `value` of each entry, without a method call for an averaged entry."""
    return [entry.values[index] if entry.averaged else entry.value(index) for entry in entries]


def by_name(entries: Sequence[Entry]) -> dict[str, Entry]:
    """Each entry under all of its names."""
    return {name: entry for entry in entries for name in entry.names}


def is_excluded(entry: Entry, patterns: Sequence[str]) -> bool:
    """Whether a pattern names the entry or a module above it. Shell wildcards work."""
    return any(
        fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}.*")
        for pattern in patterns
        for name in entry.names
    )


def check_patterns(model: nn.Module, patterns: Sequence[str]) -> None:
    """Raises for a pattern that excludes nothing."""
    entries = scan(model)
    for pattern in patterns:
        if not any(is_excluded(entry, [pattern]) for entry in entries):
            suggestion = _checks.nearest(pattern, (name for e in entries for name in e.names))
            raise ValueError(
                f"exclude has {pattern!r}, which names nothing in the model.{suggestion}"
            )


def match_entries(entries: Sequence[Entry], earlier: Sequence[Entry]) -> dict[Entry, Entry]:
    """Maps each entry to its earlier entry: by identity and then by name, never by position."""
    by_identity = {_identity(old): old for old in earlier}
    found = {e: by_identity[_identity(e)] for e in entries if _identity(e) in by_identity}
    # Inserting a layer renames those after it, and their averages go with them.
    renamed = {old for entry, old in found.items() if {*entry.names} - {*old.names}}
    named = by_name([old for old in earlier if old not in renamed])
    for entry in entries:
        for name in entry.names:
            if name in named:
                found.setdefault(entry, named[name])
    return {entry: old for entry, old in found.items() if _still_applies(old, entry)}


def refuse_mismatches(heading: str, problems: Mapping[str, list[str]]) -> None:
    if lines := [f"{title}: {', '.join(items)}" for title, items in problems.items() if items]:
        raise ValueError("\n  ".join([heading, *lines]))


def _check_has_values(name: str, tensor: Tensor) -> None:
    if nn.parameter.is_lazy(tensor):
        raise ValueError(f"{name} is not initialised yet. Run one forward pass first.")
    if hasattr(tensor, "ds_tensor"):
        raise TypeError(
            f"DeepSpeed ZeRO-3 has taken {name} out of the model, so there is nothing to average. "
            "Use ZeRO stage 1 or 2, or FSDP2."
        )


def _is_unit_vector(module: nn.Module, key: str) -> bool:
    if isinstance(module, _SpectralNorm):
        return key in ("_u", "_v")
    return key.endswith(("_u", "_v")) and any(
        isinstance(hook, SpectralNorm) and key[:-2] == hook.name
        for hook in module._forward_pre_hooks.values()
    )


def _identity(entry: Entry) -> object:
    holder, key = entry.places[0]
    return (id(holder), key) if entry.is_buffer else id(entry.parameter)


def _still_applies(old: Entry, entry: Entry) -> bool:
    return (
        old.values[0].shape == entry.tensor.shape
        and not old.values[0].is_meta
        and _is_parametrized(old) == _is_parametrized(entry)
        and (_is_pruned(entry) or not _is_pruned(old))
    )


def _is_parametrized(entry: Entry) -> bool:
    """Whether the entry is a parametrization's, which changes the meaning of its Parameter."""
    return any(".parametrizations." in f".{name}" for name in entry.names)


def _is_pruned(entry: Entry) -> bool:
    """Whether torch's pruning masks the entry. Ending that zeroes the weights, not the average."""
    return any(name.endswith("_orig") for name in entry.names)
