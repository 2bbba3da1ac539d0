"""The stored form of an EMA, which docs/formats.md describes: how to write and load it."""

from __future__ import annotations

import math
import warnings
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from corehooks._step.stored_averages import VERSION, tensors_of
from corehooks._torch.tensors import check_own_shard
from corehooks.core import _checks
from corehooks.ema._entries import Entry, refuse_mismatches
from corehooks.ema._tracked import TrackedTensors
from corehooks.ema.decay import Decay, decay_over
from corehooks.ops._copy import copy_

TeacherBuffers = Mapping[str, Mapping[str, Tensor]]
"""By the index of the average, as text, and then by name."""


class Counts(NamedTuple):
    updates: int = 0
    steps: int = 0
    """The optimizer steps that the updates stand for, which is the schedules' t."""
    last_steps: int = 0
    last_decays: tuple[float, ...] = ()


def pack(
    tracked: TrackedTensors, counts: Counts, teacher_buffers: TeacherBuffers
) -> dict[str, Any]:
    entries = tracked.entries
    state = {
        "version": VERSION,
        "num_updates": counts.updates,
        "steps": counts.steps,
        # Text keys, because torch.distributed.checkpoint turns other keys into text.
        "averages": {
            str(index): {e.name: e.values[index].detach() for e in entries if e.averaged}
            for index in range(tracked.averages)
        },
        "buffers": {e.name: e.values[0].detach() for e in entries if not e.averaged},
        "aliases": {alias: entry.name for entry in entries for alias in entry.names[1:]},
        "frozen": [entry.name for entry in tracked.frozen()],
    }
    # Only when there are any, as torch.distributed.checkpoint demands each key that it finds here.
    if counts.last_decays:
        state["last_update"] = [counts.last_steps, *counts.last_decays]
    if teacher_buffers:
        state["module_buffers"] = teacher_buffers
    return state


def check(state: Mapping[str, Any], averages: int) -> None:
    """Raises unless `state` is an EMA's state with that many averages."""
    _checks.state_version("an EMA's state", state, VERSION)
    saved = len(state.get("averages", ())) or averages
    if saved != averages:
        raise ValueError(
            f"The state holds {saved} averages, but this EMA keeps {averages}. "
            "Give it as many decays as the one that was saved."
        )


def counts_of(state: Mapping[str, Any]) -> Counts:
    last_steps, *last_decays = state.get("last_update", [0])
    return Counts(int(state["num_updates"]), int(state["steps"]), last_steps, tuple(last_decays))


def unpack(state: Mapping[str, Any], tracked: TrackedTensors) -> dict[Entry, list[Tensor]]:
    """The saved values for each entry. Raises with every mismatch."""
    check(state, tracked.averages)
    saved = [tensors_of(state, index) for index in range(tracked.averages)]
    frozen = set(state.get("frozen", ()))
    names = {name for entry in tracked.included for name in entry.names}
    found, misshapen = {}, []
    missing, unexplained = list[str](), list[str]()
    for entry in tracked.included:
        name = next((name for name in entry.names if all(name in each for each in saved)), None)
        if name is not None:
            found[entry] = [each[name] for each in saved]
            shape = tuple(entry.tensor.shape)
            shapes = {
                tuple(v.shape) if isinstance(v, Tensor) else "no tensor" for v in found[entry]
            }
            misshapen += [f"{name} (saved {other}, here {shape})" for other in shapes - {shape}]
        elif frozen.isdisjoint(entry.names):
            (missing if entry.values else unexplained).append(entry.name)
    problems = {
        "Not in the state": missing,
        "Not in the model, or excluded": sorted({n for each in saved for n in each} - names),
        "Of another shape": misshapen,
    }
    refuse_mismatches("The EMA state does not fit this model; nothing was loaded.", problems)
    if unexplained and "frozen" in state:
        raise ValueError(
            f"The state has no average of {_checks.some_of(unexplained)}, which it does not list "
            "as frozen. torch.distributed.checkpoint reads only what this EMA already has: "
            "unfreeze what was unfrozen in the saved run, and load again. Or exclude them."
        )
    return found


def check_teacher_buffers(saved: TeacherBuffers, ours: TeacherBuffers) -> None:
    for key in saved.keys() & ours.keys():
        wrong = [
            n for n, t in ours[key].items() if getattr(saved[key].get(n), "shape", None) != t.shape
        ]
        problems = {"Missing, or of another shape": wrong}
        refuse_mismatches("The saved buffers do not fit ema.module().", problems)


def warn_of_another_decay(decays: Sequence[Decay], counts: Counts) -> None:
    for decay, saved in zip(decays, counts.last_decays, strict=False):
        ours = decay_over(decay, counts.steps - counts.last_steps + 1, counts.steps)
        if not math.isclose(1 - ours, 1 - saved, rel_tol=1e-6):
            warnings.warn(
                f"The saved average had a decay of {saved:.8g} at step {counts.steps}, where "
                f"{decay} gives {ours:.8g}. It goes on with the new one.",
                stacklevel=3,
            )


@torch.inference_mode(False)
@torch.no_grad()
def write(tracked: TrackedTensors, values: Mapping[Entry, Sequence[Tensor | None]]) -> None:
    """Copies values into the averages, and makes these the entries that have averages.

    Where a value is None, that average stays.
    """
    for entry, given in values.items():
        for value in given:
            check_own_shard(f"average of {entry.name}", value)
    for entry in values:
        if not entry.values:
            tracked.start(entry)
    averages, sources = [], []
    for entry, given in values.items():
        if not entry.averaged:  # A copied buffer has one value for all the averages.
            given = [value for value in given if value is not None]
        for average, value in zip(entry.values, given, strict=False):
            if value is not None:
                averages.append(average)
                sources.append(value)
    copy_(averages, sources)
    if list(values) != tracked.entries:
        tracked.replace_entries(list(values))
