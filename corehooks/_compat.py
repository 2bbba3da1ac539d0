"""All that exists only to open the pickles of earlier releases.

Those name private classes that are gone. Inert stand-ins take their attributes, and an `upgrade_`
function turns them into the state that today's `__setstate__` takes. Nothing here imports torch.
"""

from __future__ import annotations

import functools
import sys
from types import ModuleType
from typing import Any

_REMOVED = {
    "callbacks._averaging": ["Averaging"],
    "callbacks._cadence": ["Cadence"],
    "ops._plan": ["Sweep"],
    "weights._averager": ["Averager", "Counts"],
    "weights._inventory": ["Slot"],
    "weights._mirror": ["Mirror", "_Check"],
    "weights._mirrors": ["Mirrors"],
    "weights._shadow": ["Shadow"],
    "weights._verdict": ["Verdict"],
}


class _StandIn:
    """Holds the attributes of a removed class's object, and its constructor's arguments."""

    def __init__(self, *arguments: Any) -> None:
        self.arguments = arguments


def _hook_that_does_nothing() -> Any:
    return functools.partial({}.get)


def register_removed_modules() -> None:
    """Lets pickle find the removed classes under their old names."""
    for name, classes in _REMOVED.items():
        module = sys.modules.setdefault(f"corehooks.{name}", ModuleType(f"corehooks.{name}"))
        for each in classes:
            # _Check is a forward pre-hook, which stays in its network.
            setattr(module, each, _hook_that_does_nothing if each == "_Check" else _StandIn)


def upgrade_ema(state: dict[str, Any]) -> dict[str, Any]:
    state = dict(state)
    options = ["model", "optimizer", "decays", "average_buffers", "exclude", "device"]
    options.append("skip_nonfinite")
    if "_averager" in state:  # ce6fc47
        old = vars(state.pop("_averager"))
        counts = vars(_unless_skipped(old["_counts"], old["_unsure"]))
        mirrors, waiting = old["mirrors"].all, old["mirrors"]._waiting
    else:  # aa3aa77
        names = (*options, "shadows", "num_updates", "steps", "attempts", "swaps", "planned")
        old = {name: state.pop(f"_{name}", None) for name in names}
        counts = {"updates": old["num_updates"], "steps": old["steps"]}
        mirrors, waiting = [], {}
    return {
        "pickle_version": 3,
        **{name: old[name] for name in options},
        "side_stream": old.get("side_stream", False),
        "counts": counts,
        "copies_weights": old.get("_provisional") is not None,
        "entries": [
            {
                "names": shadow.slot.names,
                "places": shadow.slot.places,
                "parameter": shadow.parameter,
                "averaged": shadow.averaged,
                "values": shadow.values,
            }
            for shadow in old["shadows"]
        ],
        "teachers": [
            (each.network, each.index, each.own_buffers, each.is_ours, each._follows_casts)
            for each in mirrors
        ],
        "buffers_for_teachers": waiting,
        "attributes": state,
    }


def upgrade_ema_callback(state: dict[str, Any]) -> dict[str, Any]:
    state = dict(state)
    if "_averaging" in state:  # ce6fc47
        old = dict(vars(state.pop("_averaging")))
        cadence = old["cadence"]
        old["update_iter"] = cadence._every
        old["pending_steps"] = _unless_skipped(cadence._pending, cadence._unsure)
    else:  # aa3aa77
        names = ["decays", "options", "update_iter", "validate_with", "backup_device", "ema"]
        names += ["loaded", "pending_steps"]
        old = {name: state.pop(f"_{name}") for name in names}
        for transient in ("_scale", "_armed_at", "_stepping", "_steps_several", "_swap"):
            state.pop(transient, None)
    raw = old.get("raw")
    return {
        "pickle_version": 3,
        "decays": old["decays"],
        "ema_options": old["options"],
        "update_iter": old["update_iter"],
        "start_iter": state.pop("_start_iter"),
        "validate_with": old["validate_with"],
        "backup_device": old["backup_device"],
        "side_stream": old.get("side_stream", False),
        "apply_at_end": old.get("apply_at_end", False),
        "fuse": None,
        "start_from": old.get("start_from"),
        "keeps_start_from": old.get("restarts", False),
        "ema": old["ema"],
        "loaded": old["loaded"],
        "pending_steps": old["pending_steps"],
        "raw": None if raw is None else (raw.tensors, raw.is_back),
        "may_preview": old.get("previews", False),
        "has_scored": old.get("scored", False),
        "has_started": state.pop("_has_started", True),
        "idle_since": state.pop("_idle_since"),
        "attributes": state,
    }


def upgrade_inner_optimizer(inner: Any) -> None:
    """aa3aa77 left a MasterWeightOptimizer's own kind of groups in its inner optimizer."""
    for index, group in enumerate(inner.param_groups):
        if type(group).__module__ == "corehooks.weights.masters":
            inner.param_groups[index] = dict(group.items())


def _unless_skipped(before: Any, unsure: tuple[_StandIn, Any] | None) -> Any:
    """Settles a step that was pickled before anyone had read whether it was skipped."""
    if unsure is None:
        return before
    verdict, after = unsure
    return before if verdict.arguments[0] else after
