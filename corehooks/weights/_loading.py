"""Saving an EMA's state, and loading it or another library's."""

from __future__ import annotations

import math
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from corehooks import _checks, _modules
from corehooks._tensors import local, shard_for
from corehooks.weights import _ema_state, _importing
from corehooks.weights._averager import Averager, Counts
from corehooks.weights._inventory import Inventory, Slot
from corehooks.weights.decay import decay_over


def state_of(averager: Averager) -> dict[str, Any]:
    averager.refuse_while_swapped("state_dict")
    slots, counts = averager.settled().included, averager.counts
    averages = len(averager.decays)
    state = _ema_state.pack(slots, averager.shadows, averages, counts.updates, counts.steps)
    # Only when there are any, as torch.distributed.checkpoint demands each key that it finds here.
    if counts.last_decays:
        state["last_update"] = [counts.last_steps, *counts.last_decays]
    if buffers := averager.mirrors.own_buffers():
        state["module_buffers"] = buffers
    return state


def load_state(averager: Averager, state: Mapping[str, Any]) -> None:
    averager.refuse_while_swapped("load_state_dict")
    slots = averager.settled().included
    saved = _ema_state.unpack(state, slots, averager.shadows, len(averager.decays))
    last_steps, *last_decays = state.get("last_update", [0])
    counts = Counts(int(state["num_updates"]), int(state["steps"]), last_steps, tuple(last_decays))
    averager.mirrors.check_buffers(state.get("module_buffers", {}))
    _warn_of_another_decay(averager, counts)
    # The state decides what has an average: freezing may be yet to happen in this run.
    _write(averager, saved, counts)
    averager.mirrors.load_buffers(state.get("module_buffers", {}))


def load_average(
    averager: Averager, source: Any, index: int | None, steps: int | None, unknown_steps: int = 0
) -> None:
    averager.refuse_while_swapped("load_average")
    count = len(averager.decays)
    if index is not None:
        averager.check_index(index)
    inventory = averager.settled()
    found = _importing.find(source, inventory.slots)
    indices = range(count) if index is None else [index % count]
    if len(found.averages) not in (1, count):
        raise ValueError(
            f"The source has {len(found.averages)} averages, and this EMA keeps {count}. Pass one "
            "of them, as from model_state_dict(index)."
        )
    needed = [shadow.slot for shadow in averager.shadows if not shadow.slot.is_buffer]
    matched = [_importing.match(each, inventory.slots, needed) for each in found.averages]
    steps = _checks.optional_count("steps", found.steps if steps is None else steps, 0)

    known, values = {shadow.slot: shadow for shadow in averager.shadows}, {}
    for slot in inventory.included:
        given = [
            matched[i % len(matched)].get(slot) if i in indices else None for i in range(count)
        ]
        if slot in known or any(v is not None and not _equal(v, slot.tensor) for v in given):
            values[slot] = given
    old = averager.counts
    t = max(old.steps, unknown_steps) if steps is None else steps
    others = [d for i, d in enumerate(averager.decays) if i not in indices and callable(d)]
    if others and old.steps and t != old.steps:
        raise ValueError(
            f"The averages share one step count, so the source's {t} would move {others[0]} away "
            f"from its step {old.steps}. Pass steps={old.steps}, or use an EMA for each."
        )
    forgetful = [d for i in indices if callable(d := averager.decays[i]) and d(t + 1) < 0.5]
    if steps is None and forgetful:
        warnings.warn(
            f"The source has no step count, so {forgetful[0]} starts at step {t + 1}, and will "
            "forget the loaded average at once. Pass the steps that it has seen.",
            stacklevel=3,
        )
    _write(averager, values, Counts(max(old.updates, 1) if steps is None else max(steps, 1), t))
    for i in indices:
        loaded = matched[i % len(matched)].items()
        averager.mirrors.replace_buffers(i, {n: v for slot, v in loaded for n in slot.names})


def check_source(model: nn.Module, source: Any, exclude: Sequence[str]) -> None:
    """Raises what `load_average` would for a source that does not fit."""
    inventory = Inventory(_modules.unwrap(model), exclude)
    needed = [slot for slot in inventory.included if slot.tensor.requires_grad]
    for average in _importing.find(source, inventory.slots).averages:
        _importing.match(average, inventory.slots, needed)


def _write(averager: Averager, values: Mapping[Slot, Any], counts: Counts) -> None:
    known = {shadow.slot: shadow for shadow in averager.shadows}
    shadows = [known.get(slot) or averager.new_shadow(slot, None) for slot in values]
    with torch.inference_mode(False), torch.no_grad():
        for shadow in shadows:
            given = values[shadow.slot]
            # A copied buffer has one value for all the averages.
            given = given if shadow.averaged else [v for v in given if v is not None]
            for average, value in zip(shadow.values, given, strict=False):
                if value is not None:
                    local(average).copy_(shard_for(value.detach(), average))
    averager.adopt(shadows, counts)


def _equal(value: Tensor, live: Tensor) -> bool:
    return torch.equal(shard_for(value.detach(), live).to(local(live)), local(live))


def _warn_of_another_decay(averager: Averager, counts: Counts) -> None:
    for decay, saved in zip(averager.decays, counts.last_decays, strict=False):
        ours = decay_over(decay, counts.steps - counts.last_steps + 1, counts.steps)
        if not math.isclose(1 - ours, 1 - saved, rel_tol=1e-6):
            warnings.warn(
                f"The saved average had a decay of {saved:.8g} at step {counts.steps}, where "
                f"{decay} gives {ours:.8g}. It goes on with the new one.",
                stacklevel=4,
            )
