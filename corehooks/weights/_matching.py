"""Finds each tensor's average after the model has changed."""

from __future__ import annotations

from collections.abc import Sequence

from corehooks.weights._inventory import Slot
from corehooks.weights._shadow import Shadow


def match(slots: Sequence[Slot], shadows: Sequence[Shadow]) -> dict[Slot, Shadow]:
    """By identity and then by name, never by position. Weights that were tied share one."""
    by_identity = {_identity(shadow.slot, shadow.parameter): shadow for shadow in shadows}
    found = {
        slot: by_identity[identity]
        for slot in slots
        if (identity := _identity(slot, slot.tensor)) in by_identity
    }
    # Inserting a layer renames those after it, and their averages go with them.
    renamed = {shadow for slot, shadow in found.items() if {*slot.names} - {*shadow.slot.names}}
    by_name = {name: s for s in shadows if s not in renamed for name in s.slot.names}
    for slot in slots:
        for name in slot.names:
            if name in by_name:
                found.setdefault(slot, by_name[name])
    return {slot: shadow for slot, shadow in found.items() if _still_applies(shadow, slot)}


def _identity(slot: Slot, parameter: object) -> object:
    holder, key = slot.places[0]
    return (id(holder), key) if slot.is_buffer else id(parameter)


def _still_applies(shadow: Shadow, slot: Slot) -> bool:
    average = shadow.values[0]
    return (
        average.shape == slot.tensor.shape
        and not average.is_meta
        and _is_parametrized(shadow.slot) == _is_parametrized(slot)
    )


def _is_parametrized(slot: Slot) -> bool:
    """torch keeps the Parameter when it adds or removes a parametrization, but not its meaning."""
    return any(".parametrizations." in f".{name}" for name in slot.names)
