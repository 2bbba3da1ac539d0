"""All that exists only to open the pickles of earlier releases.

Those name private classes that are gone. Inert stand-ins take their attributes, and `upgrades.py`
turns them into the state that today's `__setstate__` takes. Nothing here imports torch.
"""

from __future__ import annotations

import functools
import sys
from importlib import import_module
from types import ModuleType
from typing import Any

_REMOVED: dict[str, list[str]] = {
    "_metrics": [],
    "_metrics.ledger": ["Ledger"],
    "_metrics.standard": ["StandardMetrics"],
    "callbacks._averaging": ["Averaging"],
    "callbacks._cadence": ["Cadence"],
    "core._roster": ["Roster"],
    "core._standard_metrics": ["StandardMetrics"],
    "ops._plan": ["Sweep"],
    "weights": [],
    "weights._averager": ["Averager", "Counts"],
    "weights._inventory": ["Slot"],
    "weights._mirror": ["Mirror", "_Check"],
    "weights._mirrors": ["Mirrors"],
    "weights._shadow": ["Shadow"],
    "weights._verdict": ["Verdict"],
    "weights.masters": ["_Group"],
}
# Each old module, and those that its other names are in now.
_MOVED = {
    "_stand_ins": ["run._stand_ins"],
    "_urls": ["_storage.urls"],
    "_storage._urls": ["_storage.urls"],
    "callbacks._raw_weights": ["ema._raw_weights"],
    "core._metrics": ["run._store"],
    "core._standard_metrics": ["run._batches"],
    "core.group": ["run.group"],
    "core.hooks": ["run.hooks", "core.protocols"],
    "core.run": ["run.run", "run._batches"],
    "core.step": ["run.step"],
    "_metrics.standard": ["run._batches"],
    "_metrics.store": ["run._store"],
    "weights.adamw": ["optim.adamw"],
    "weights.combined": ["optim.combined"],
    "weights.decay": ["ema.decay"],
    "weights.ema": ["ema.average"],
    "weights.masters": ["optim.masters"],
}


class StandIn:
    """Holds the attributes of a removed class's object, and its constructor's arguments."""

    def __init__(self, *arguments: Any) -> None:
        self.arguments = arguments


class _Roster:
    """Held a group's callbacks. If a pickle reached the group through it, it is filled last."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if finish := vars(self).pop("finish_group", None):
            finish()


def _hook_that_does_nothing() -> Any:
    return functools.partial({}.get)


def register_removed_modules() -> None:
    """Lets pickle find the removed classes under their old names."""
    # _Check is a forward pre-hook, which stays in its network.
    special = {"_Check": _hook_that_does_nothing, "Roster": _Roster, "_Group": dict}
    for name, classes in _REMOVED.items():
        vars(_new_module(name)).update({each: special.get(each, StandIn) for each in classes})
    for name, homes in _MOVED.items():
        vars(_new_module(name))["__getattr__"] = functools.partial(_moved, homes)


def _new_module(name: str) -> ModuleType:
    return sys.modules.setdefault(f"corehooks.{name}", ModuleType(f"corehooks.{name}"))


def _moved(homes: list[str], name: str) -> Any:
    # Tools that go through all modules ask for names such as __path__.
    for home in [] if name.startswith("__") else homes:
        if hasattr(module := import_module(f"corehooks.{home}"), name):
            return getattr(module, name)
    raise AttributeError(name)
