"""An EMACallback's settings, and what it does with a state that was saved with others."""

from __future__ import annotations

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from corehooks._step import stored_averages
from corehooks.core import _checks
from corehooks.ema._tracked import TrackedTensors
from corehooks.ema.decay import Decay

START_AFRESH = "start afresh under a new name, with None under the old: {'old': None, 'new': ...}"


@dataclass
class Settings:
    """The arguments of an EMACallback, once they are checked."""

    decays: tuple[Decay, ...]
    ema_options: dict[str, Any]
    update_iter: int
    start_iter: int
    validate_with: int | None
    backup_device: torch.device | None
    side_stream: bool
    apply_at_end: bool | None
    fuse: bool | None
    start_from: tuple[Any, int | None] | None
    """The source and its steps, until it is used."""
    keeps_start_from: bool = False
    """Whether new models keep coming, as in a search."""
    has_start_from: bool = False

    def free_start_from(self) -> None:
        """Frees `start_from` once the average exists, since it may be as large as the model."""
        self.has_start_from |= self.start_from is not None
        if not self.keeps_start_from:
            self.start_from = None


def check_count(state: Mapping[str, Any], averages: int) -> None:
    """Raises unless the state has as many averages as the callback keeps.

    Averages share their count of steps, so an average that starts later would have a wrong length.
    """
    _checks.state_version("an EMA's state", state, stored_averages.VERSION)
    if (saved := len(state.get("averages", ()))) not in (0, averages):
        raise ValueError(
            f"The state holds {saved} averages, but this EMACallback keeps {averages}. To go on, "
            f"give it {saved} decays, and any new ones a second EMACallback. Or {START_AFRESH}."
        )


def check_one_result(of_callbacks: Sequence[Settings]) -> None:
    """Raises if two callbacks insist on writing their averages into the same weights."""
    parts = [frozenset(each.ema_options["exclude"]) for each in of_callbacks if each.apply_at_end]
    if len(set(parts)) < len(parts):
        raise ValueError("Only one average can end up in the model. Set apply_at_end on one.")


def fit_to_exclude(state: Mapping[str, Any], tracked: TrackedTensors) -> Mapping[str, Any]:
    """The state without what is excluded now. What it had left out will start as a copy."""
    saved = stored_averages.tensors_of(state, 0).keys()
    included = {name for entry in tracked.included for name in entry.names}
    excluded = {name for entry in tracked.all for name in entry.names} - included
    if not saved <= included | excluded:
        return state  # It is another model's, which loading will say.
    frozen = list(state.get("frozen", ()))
    known = saved | set(frozen)
    dropped = saved & excluded
    new = [entry.name for entry in tracked.entries if known.isdisjoint(entry.names)]
    now = f"EMACallback has exclude={list(tracked.exclude)}"
    if dropped:
        warnings.warn(
            f"{now}, but the saved run averaged {_checks.some_of(sorted(dropped))}. Those averages "
            "are dropped. To keep them, take them out of exclude, and resume again.",
            stacklevel=2,
        )
    if new:
        warnings.warn(
            f"{now}, but the saved run had no average of {_checks.some_of(new)}. Theirs start now, "
            "as copies of the weights. To go on as before, exclude them.",
            stacklevel=2,
        )

    def kept(by_name: Mapping[str, Any]) -> dict[str, Any]:
        return {name: value for name, value in by_name.items() if name not in dropped}

    return {
        **state,
        "averages": {index: kept(each) for index, each in state.get("averages", {}).items()},
        "buffers": kept(state.get("buffers", {})),
        "aliases": kept(state.get("aliases", {})),
        **({"frozen": frozen + new} if new else {}),
    }


def warn_if_it_began_early(start_iter: int, iteration: int, steps_seen: int) -> None:
    """Warns if the saved average began before `start_iter`.

    An average that has seen more steps than this run took is from an earlier fit, and is fine.
    """
    if 0 < steps_seen <= iteration < start_iter:
        warnings.warn(
            f"EMACallback has start_iter={start_iter}, but the saved average began by iteration "
            f"{iteration - steps_seen}, and goes on. For one from {start_iter}, {START_AFRESH}.",
            stacklevel=2,
        )
