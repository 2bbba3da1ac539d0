"""Turns the state of an old pickle of a Run or a group into today's."""

from __future__ import annotations

from typing import Any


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
        "pin_owners": {},
        "shared_pins": [],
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
