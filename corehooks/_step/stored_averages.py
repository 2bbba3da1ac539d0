"""Reads averages out of stored state, for the EMA, checkpoints and exports alike."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from torch import Tensor

VERSION = 1
"""Of an EMA's state."""


def is_of_ema_callback(state: object) -> bool:
    return isinstance(state, Mapping) and "pending_steps" in state


def is_for_snapshots(state: Mapping[str, Any]) -> bool:
    return "snapshots" in state


def tensors_of(state: Mapping[str, Any], index: int) -> dict[str, Tensor]:
    """One average under all its names. Some stores drop empty dicts, so none is required."""
    tensors = {**state.get("averages", {}).get(str(index), {}), **state.get("buffers", {})}
    aliases = state.get("aliases", {}).items()
    return tensors | {alias: tensors[name] for alias, name in aliases if name in tensors}


def result_in(state: Mapping[str, Any]) -> dict[str, Tensor]:
    """The averages that a checkpoint of a Trainer or a bridge records as its result."""
    callbacks = state["callbacks"]["callbacks"]
    tensors: dict[str, Tensor] = {}
    for name, index in state.get("result", {}).items():
        if name in callbacks:  # Unless it could not be saved.
            tensors |= tensors_of(callbacks[name]["ema"], index)
    return tensors
