"""The checksum of state that lies inside another trainer's file, which nothing else verifies."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from corehooks._checkpoint.checksums import crc32
from corehooks._checkpoint.folders import CheckpointError
from corehooks._storage.urls import without_secrets
from corehooks._torch.tensors import has_memory, raw_bytes

KEY = "corehooks"


def sealed(state: dict[str, Any]) -> dict[str, Any]:
    """The state with its checksum."""
    return {**state, "checksum": _checksum(state, 0)}


def verify(state: Mapping[str, Any], where: object) -> None:
    """Raises if the state's checksum is wrong. The first release wrote no checksum."""
    content = {key: value for key, value in state.items() if key != "checksum"}
    if "checksum" in state and state["checksum"] != _checksum(content, 0):
        raise CheckpointError(
            f"The callbacks' state in {without_secrets(str(where))} is damaged: its checksum is "
            "wrong. Use an earlier checkpoint. If you edited it, also delete its 'checksum' entry."
        )


def _checksum(value: Any, running: int) -> int:
    if type(value) is Tensor and value.layout == torch.strided and has_memory(value):
        return crc32(raw_bytes(value), _checksum((str(value.dtype), *value.shape), running))
    if isinstance(value, dict | list | tuple) and type(value).__module__ == "builtins":
        for part in value.items() if isinstance(value, dict) else value:
            running = _checksum(part, running)
        return running
    if isinstance(value, dict) and type(value).__module__ == "collections":
        return _checksum(dict(value), running)
    plain = type(value) in (str, int, float, bool, bytes, type(None))
    return crc32(ascii(value).encode(), running) if plain else running
