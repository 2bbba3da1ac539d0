"""The state of every global random generator, in a form that loads with weights_only=True."""

from __future__ import annotations

import random
import sys
from typing import Any

import torch


def get_state(device: torch.device) -> dict[str, Any]:
    state = {"python": random.getstate(), "torch": torch.get_rng_state()}
    if numpy_random := sys.modules.get("numpy.random"):
        kind, keys, *rest = numpy_random.get_state()
        state["numpy"] = (kind, keys.tolist(), *rest)
    if hasattr(module := getattr(torch, device.type, None), "get_rng_state"):
        state[device.type] = module.get_rng_state(device)  # type: ignore[union-attr]
    return state


def set_state(state: dict[str, Any], device: torch.device) -> None:
    random.setstate(state["python"])
    torch.set_rng_state(state["torch"])
    if "numpy" in state and (numpy := sys.modules.get("numpy")):
        numpy.random.set_state(state["numpy"])
    if device.type in state:
        getattr(torch, device.type).set_rng_state(state[device.type], device)
