"""Finds the average, and its step count, in what other libraries keep."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor, nn

from corehooks import _checks, _modules
from corehooks.weights import _ema_state
from corehooks.weights._inventory import Slot


class Found(NamedTuple):
    averages: list[Mapping[str, Any]]
    steps: int | None


def find(source: Any, slots: Sequence[Slot]) -> Found:
    if isinstance(source, str | os.PathLike):
        raise TypeError("Pass what the file holds, as from torch.load or corehooks.read_weights.")
    if isinstance(source, nn.Module):
        source = _modules.plain_state(_modules.unwrap(source))
    elif not isinstance(source, Mapping) and callable(getattr(source, "state_dict", None)):
        source = source.state_dict()
    if not isinstance(source, Mapping):
        raise TypeError(
            f"An average must be a module or a state dict, not a {type(source).__name__}."
        )
    names = {name for slot in slots for name in slot.names}
    if not names.isdisjoint(source.keys() - {"step", "version"}):
        return Found([source], None)
    if "pending_steps" in source:  # An EMACallback's.
        if source.get("ema") is None:
            raise ValueError("That EMACallback had not started, so it has no average.")
        source = source["ema"]
    if {"version", "averages"} <= source.keys():
        _checks.state_version("an EMA's state", source, _ema_state.VERSION)
        count = len(source["averages"])
        return Found([_ema_state.tensors_of(source, i) for i in range(count)], source["steps"])
    if "shadow_params" in source:  # diffusers
        return Found([_by_position(source["shadow_params"], slots)], source["optimization_step"])
    if "averaging_state" in source:  # A checkpoint of Lightning's WeightAveraging.
        return Found([source["state_dict"]], int(source["averaging_state"]["n_averaged"]))
    if "initted" in source:  # ema-pytorch
        return Found([_under("ema_model.", source, names)], int(source["step"]))
    if "latest_update_step" in source or "pytorch-lightning_version" in source:
        raise ValueError(
            "That has no average. Pass the checkpoint that WeightAveraging took part in."
        )
    # timm's checkpoint or module, or torch's AveragedModel.
    source, count = source.get("state_dict_ema", source), source.get("n_averaged")
    wrapped = any(name.startswith("module.") for name in map(str, source.keys() - names))
    return Found(
        [_under("module." * wrapped, source, names)], None if count is None else int(count)
    )


def _under(prefix: str, state: Mapping[str, Any], names: set[str]) -> dict[str, Any]:
    inside = {str(k)[len(prefix) :]: v for k, v in state.items() if str(k).startswith(prefix)}
    return {_unwrapped(key, names): value for key, value in inside.items()}


def _unwrapped(key: str, names: set[str]) -> str:
    """The other library may have been given a compiled model, or one inside DDP."""
    plain = _modules.without_wrappers(key)
    return next(
        (name for name in (key, plain, plain.removeprefix("module.")) if name in names), plain
    )


def _by_position(tensors: Sequence[Tensor], slots: Sequence[Slot]) -> dict[str, Tensor]:
    """diffusers is given `model.parameters()`, or only those that train."""
    parameters = [slot for slot in slots if not slot.is_buffer]
    trained = [slot for slot in parameters if slot.tensor.requires_grad]
    for order in (parameters, trained):
        if len(order) == len(tensors):
            return {slot.names[0]: tensor for slot, tensor in zip(order, tensors, strict=True)}
    raise ValueError(
        f"The state has {len(tensors)} tensors without names, but the model has {len(parameters)} "
        f"parameters, of which {len(trained)} train. Pass a dict that has their names."
    )


def match(
    tensors: Mapping[str, Any], slots: Sequence[Slot], needed: Sequence[Slot]
) -> dict[Slot, Tensor]:
    """Raises with every mismatch."""
    found = {s: tensors[name] for s in slots for name in reversed(s.names) if name in tensors}
    names = {name for slot in slots for name in slot.names}
    problems = {
        "Not in the source": [slot.names[0] for slot in needed if slot not in found],
        "Not in the model": [
            str(n) for n in tensors if n not in names and not str(n).endswith("_extra_state")
        ],
        "Of another shape": [
            f"{slot.names[0]} (given {tuple(getattr(value, 'shape', ()))}, "
            f"here {tuple(slot.tensor.shape)})"
            for slot, value in found.items()
            if not isinstance(value, Tensor) or value.shape != slot.tensor.shape
        ],
        "Without values": [s.names[0] for s, v in found.items() if getattr(v, "is_meta", False)],
    }
    _checks.refuse_mismatches("That average does not fit this model; nothing was loaded.", problems)
    return found
