"""Pickles from the second release name `Roster`. A group takes its contents over on loading."""

from __future__ import annotations

from typing import Any

from corehooks.core._contract import METRIC_HOOKS as METRIC_HOOKS


class Roster:
    def __init__(self, group: Any) -> None:
        self.members: dict[str, Any] = group._members
        self.listeners, self.metrics = group._listeners, group._metrics
        self.stateful, self.start_afresh = group._stateful, group._reset_callbacks

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if finish := vars(self).pop("finish_group", None):
            finish()
