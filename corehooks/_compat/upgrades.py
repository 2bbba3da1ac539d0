"""Turns the attributes in an earlier release's pickle into today's state."""

from __future__ import annotations

from typing import Any

from corehooks._compat import StandIn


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
        "has_started": state.pop("_has_started", True),
        "idle_since": state.pop("_idle_since"),
        "attributes": state,
    }


def upgrade_run(old: dict[str, Any]) -> dict[str, Any]:
    if "_ledger" in old:
        requested = old["_requested"]
    else:  # The first release's.
        requested = {name for name in ("stop", "checkpoint") if old[f"_{name}"]}
    gone = ("_ledger", "_requested", "_stop", "_checkpoint", "_blockers", "pinned")
    return {
        "version": 1,
        "attributes": {name: value for name, value in old.items() if name not in gone},
        "requested": sorted(requested),
        "stops": [],
        "blockers": old["_blockers"],
        "pinned": sorted(old.get("pinned", ())),
    }


def load_old_group(group: Any, old: dict[str, Any]) -> None:
    roster = old.get("_roster")
    if roster is not None and not vars(roster):
        # The pickle reached the group through its roster, which is therefore still empty.
        roster.finish_group = lambda: load_old_group(group, old)
        return
    # In the first release, the Run held the metrics.
    store = vars(old["run"]).pop("_metrics", None) if roster is None else roster.metrics.store
    gone = ("_roster", "_members", "_hooks", "_require", "_compiled", "_ended", "_metrics")
    state = {
        "version": 1,
        "attributes": {name: value for name, value in old.items() if name not in gone},
        "callbacks": old["_members"] if roster is None else roster.members,
        "require": old["_require"],
        "hooks": {name: hook.declaration for name, hook in old["_hooks"].items()},
        "ended": sorted(old["_ended"]),
        "metrics": {} if store is None else store.totals(),
    }
    group.__setstate__(state)


def _unless_skipped(before: Any, unsure: tuple[StandIn, Any] | None) -> Any:
    """Settles a step that was pickled before anyone had read whether it was skipped."""
    if unsure is None:
        return before
    verdict, after = unsure
    return before if verdict.arguments[0] else after
