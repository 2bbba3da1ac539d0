"""Brings the callbacks' state back from a process that Lightning spawned or forked.

No callback runs in the parent. But it unpickles what the launcher sends home, and that can call us.
"""

from __future__ import annotations

import inspect
import os
import tempfile
from collections.abc import Callable
from typing import Any, Protocol, runtime_checkable

import lightning.pytorch as pl
import torch


def has_own_processes(trainer: Any) -> bool:
    return hasattr(trainer.strategy.launcher, "get_extra_results")


def send_state_to_parent(trainer: Any, place: str, state: dict[str, Any]) -> None:
    launcher = trainer.strategy.launcher
    collect: Callable[..., dict[str, Any]] = launcher.get_extra_results

    def with_ours(*arguments: Any) -> dict[str, Any]:
        # By a file: the parent empties the launcher's pipe only once its children have ended.
        descriptor, path = tempfile.mkstemp(".pt", "corehooks-")
        with open(descriptor, "wb") as file:
            torch.save(state, file)
        return {**collect(*arguments), f"corehooks {place}": _StateForParent(place, path)}

    launcher.get_extra_results = with_ours


@runtime_checkable
class Receiver(Protocol):
    """A bridge in the parent process, which takes the state of its copy in rank 0."""

    def receive_from_child(self, state: dict[str, Any], model: Any) -> None: ...


class _StateForParent:
    def __init__(self, place: str, path: str) -> None:
        self._contents = place, path

    def __reduce__(self) -> tuple[Any, ...]:
        return _deliver, self._contents


def _deliver(place: str, path: str) -> None:
    try:
        state = torch.load(path, weights_only=False)  # Our own child has just written it.
    finally:
        os.unlink(path)
    frame = inspect.currentframe()
    while frame is not None and not isinstance(frame.f_locals.get("trainer"), pl.Trainer):
        frame = frame.f_back
    if frame is not None:
        trainer = frame.f_locals["trainer"]
        bridges = [each for each in trainer.callbacks if isinstance(each, Receiver)]
        bridges[int(place)].receive_from_child(state, trainer.lightning_module)
