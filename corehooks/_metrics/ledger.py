"""What a Run knows of the groups that share it."""

from __future__ import annotations

import weakref
from typing import Any, Protocol

from corehooks._metrics.store import Metrics


class Group(Protocol):
    members: dict[str, Any]


class Ledger:
    """Each group has a store of its own, so none takes away what another has yet to log."""

    def __init__(self, unclaimed: Metrics | None = None) -> None:
        self.unclaimed = unclaimed
        """The store of a Run that the first release pickled, for its group to take."""
        self.stores: list[Metrics] = []
        self._groups: weakref.WeakKeyDictionary[Group, Metrics] = weakref.WeakKeyDictionary()

    def enrol(self, group: Group, store: Metrics) -> None:
        self._groups[group], self.unclaimed = store, None
        self.stores = list(self._groups.values())

    def callbacks(self) -> list[Any]:
        members = (member for group in self._groups for member in group.members.values())
        return list({id(member): member for member in members}.values())

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_groups": list(self._groups.items())}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _groups=weakref.WeakKeyDictionary(state["_groups"]))
