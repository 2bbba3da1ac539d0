"""The state of every global random generator, in a form that loads with weights_only=True."""

from __future__ import annotations

import itertools
import operator
import random
import sys
from types import ModuleType
from typing import Any

import torch
from torch import nn

from corehooks._torch.tensors import is_dtensor


def device_of(model: nn.Module) -> torch.device:
    """The device on which the model computes, and from whose generator it draws."""
    first = next(itertools.chain(model.parameters(), model.buffers()), None)
    if is_dtensor(first):  # FSDP2 may keep the shards on the CPU, and compute on the GPU.
        return torch.empty(0, device=first.device_mesh.device_type).device
    return torch.device("cpu") if first is None else first.device


def get_state(device: torch.device) -> dict[str, Any]:
    state = {"python": random.getstate(), "torch": torch.get_rng_state()}
    if numpy_random := sys.modules.get("numpy.random"):
        state["numpy"] = _numpy_state(numpy_random)
    if hasattr(module := getattr(torch, device.type, None), "get_rng_state"):
        state[device.type] = module.get_rng_state(device)  # type: ignore[union-attr]
    return state


def set_state(state: dict[str, Any], device: torch.device) -> None:
    random.setstate(state["python"])
    torch.set_rng_state(state["torch"])
    if "numpy" in state and (numpy := sys.modules.get("numpy")):
        saved = state["numpy"]
        kind = saved["bit_generator"] if isinstance(saved, dict) else saved[0]
        # A state means nothing to a bit generator of another kind, which the script has chosen.
        if kind == numpy.random.get_state(legacy=False)["bit_generator"]:
            numpy.random.set_state(saved)
    if device.type in state:
        getattr(torch, device.type).set_rng_state(state[device.type], device)


def differing(first: dict[str, Any], second: dict[str, Any]) -> set[str]:
    """The names of the generators whose states differ."""
    return {
        name
        for name in first.keys() & second.keys()
        if not (torch.equal if torch.is_tensor(first[name]) else operator.eq)(
            first[name], second[name]
        )
    }


def _numpy_state(numpy_random: ModuleType) -> Any:
    """NumPy's tuple for its default bit generator, and its dict for any other."""
    state = _without_arrays(numpy_random.get_state(legacy=False))
    if (kind := state["bit_generator"]) != "MT19937":
        return state
    return kind, state["state"]["key"], state["state"]["pos"], state["has_gauss"], state["gauss"]


def _without_arrays(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_arrays(each) for key, each in value.items()}
    return value.tolist() if hasattr(value, "tolist") else value
