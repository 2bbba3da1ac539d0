"""The stored form of an EMA. docs/ema.md describes it."""

from __future__ import annotations

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from corehooks import _checks
from corehooks.weights._inventory import Slot
from corehooks.weights._shadow import Shadow

VERSION = 1


def pack(
    slots: Sequence[Slot], shadows: Sequence[Shadow], averages: int, num_updates: int, steps: int
) -> dict[str, Any]:
    shadowed = {shadow.slot for shadow in shadows}
    return {
        "version": VERSION,
        "num_updates": num_updates,
        "steps": steps,
        # Text keys, because torch.distributed.checkpoint turns other keys into text.
        "averages": {
            str(index): {s.name: s.values[index].detach() for s in shadows if s.averaged}
            for index in range(averages)
        },
        "buffers": {s.name: s.values[0].detach() for s in shadows if not s.averaged},
        "aliases": {alias: s.name for s in shadows for alias in s.slot.names[1:]},
        "frozen": [slot.names[0] for slot in slots if slot not in shadowed],
    }


def check(state: Mapping[str, Any], averages: int) -> None:
    _checks.state_version("an EMA's state", state, VERSION)
    saved = len(state.get("averages", ())) or averages
    if saved != averages:
        raise ValueError(
            f"The state holds {saved} averages, but this EMA keeps {averages}. "
            "Give it as many decays as the one that was saved."
        )


def tensors_of(state: Mapping[str, Any], index: int) -> dict[str, Tensor]:
    """One average under all its names. Some stores drop empty dicts, so none is required."""
    tensors = {**state.get("averages", {}).get(str(index), {}), **state.get("buffers", {})}
    aliases = state.get("aliases", {}).items()
    return tensors | {alias: tensors[name] for alias, name in aliases if name in tensors}


def unpack(
    state: Mapping[str, Any], slots: Sequence[Slot], shadows: Sequence[Shadow], averages: int
) -> dict[Slot, list[Tensor]]:
    """The saved values for each slot. Raises with every mismatch."""
    check(state, averages)
    saved = [tensors_of(state, index) for index in range(averages)]
    frozen = set(state.get("frozen", ()))
    needed = {shadow.slot for shadow in shadows if frozen.isdisjoint(shadow.slot.names)}
    names = {name for slot in slots for name in slot.names}
    found, missing, misshapen = {}, [], []
    for slot in slots:
        name = next((name for name in slot.names if all(name in each for each in saved)), None)
        if name is None:
            if slot in needed:
                missing.append(slot.names[0])
            continue
        found[slot] = [each[name] for each in saved]
        shape = tuple(slot.tensor.shape)
        shapes = {tuple(v.shape) if isinstance(v, Tensor) else "no tensor" for v in found[slot]}
        misshapen += [f"{name} (saved {other}, here {shape})" for other in shapes - {shape}]
    problems = {
        "Not in the state": missing,
        "Not in the model, or excluded": sorted({n for each in saved for n in each} - names),
        "Of another shape": misshapen,
    }
    _checks.refuse_mismatches(
        "The EMA state does not fit this model; nothing was loaded.", problems
    )
    unexplained = [s.names[0] for s in slots if s not in found and frozen.isdisjoint(s.names)]
    if unexplained and "frozen" in state:
        warnings.warn(
            f"The state has no average of {_checks.some_of(unexplained)}, which it does not list "
            "as frozen. torch.distributed.checkpoint reads only what this EMA already has: "
            "unfreeze what was unfrozen in the saved run, and load again.",
            stacklevel=4,
        )
    return found
