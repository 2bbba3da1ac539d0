"""A group's members and who listens to what. It is the group's interface within the package."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Mapping
from typing import Any

from corehooks._metrics.standard import RankCheck, StandardMetrics
from corehooks.core._contract import Hook
from corehooks.core.check import Listener, class_name, examine
from corehooks.core.run import Run, ledger_of

METRIC_HOOKS = ("on_before_log_metrics", "on_log_metrics")


class Roster:
    def __init__(self, run: Run, hooks: Mapping[str, Hook], metrics: StandardMetrics) -> None:
        self.run, self.hooks, self.metrics = run, hooks, metrics
        self.members: dict[str, Any] = {}
        self._ids: set[int] | None = set()
        self._found: dict[str, dict[str, Listener]] = {}
        self._numbers: Counter[str] = Counter()
        ledger_of(run).enrol(self, metrics.store)

    def free_name(self, member: object) -> str:
        """Its class's name, with a number after it if that is taken."""
        plain = class_name(member)
        for number in itertools.count(self._numbers[plain] + 1):
            if (name := plain if number == 1 else f"{plain}_{number}") not in self.members:
                break
        self._numbers[plain] = number
        return name

    def add(self, name: str, member: object) -> None:
        self.members[name] = member
        self._identities().add(id(member))

    def has(self, member: object) -> bool:
        return id(member) in self._identities()

    def remove(self, name: str) -> None:
        del self.members[name]
        self._ids = None
        self._found.pop(name, None)
        self._numbers.clear()
        self.metrics.heard = any(map(self.listeners, METRIC_HOOKS))

    def listeners_of(self, name: str, *, anew: bool = False) -> dict[str, Listener]:
        if anew or name not in self._found:
            self._found[name] = examine(self.members[name], name, self.hooks).listeners
        return self._found[name]

    def listeners(self, hook: str) -> list[Listener]:
        """Higher priority first, and ties in their order."""
        found = map(self.listeners_of, self.members)
        return by_priority([each[hook] for each in found if hook in each])

    def observers(self) -> list[dict[str, Listener]]:
        """Our own listeners, which are part of every group."""
        own = [RankCheck(self.metrics), *[self.metrics] * self.metrics.store.enabled]
        return [examine(o, f"corehooks {class_name(o)}", self.hooks).listeners for o in own]

    def start_afresh(self, *names: str) -> None:
        """Has those built-ins that can forget a run forget it."""
        for name in names or self.members:
            getattr(self.members[name], "__corehooks_reset__", lambda: None)()

    def stateful(self) -> dict[str, Any]:
        members = self.members.items()
        return {name: each for name, each in members if callable(getattr(each, "state_dict", None))}

    def _identities(self) -> set[int]:
        if self._ids is None:
            self._ids = set(map(id, self.members.values()))
        return self._ids

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_found": {}, "_ids": None}


def by_priority(listeners: list[Listener]) -> list[Listener]:
    return sorted(listeners, key=lambda each: -each.priority)
