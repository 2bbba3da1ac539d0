"""Tensor subclasses, such as quantized weights and 8-bit moments, as the bytes of their pickle."""

from __future__ import annotations

import io
import pickle
from typing import Any

import torch
from torch import Tensor, nn

from corehooks._checkpoint.folders import CheckpointError
from corehooks._torch._tensors import has_memory, raw_bytes


def serialised(value: object) -> bytes:
    buffer = io.BytesIO()
    torch.save(value, buffer)
    return buffer.getvalue()


def check_loadable(value: object, path: str) -> None:
    try:
        loaded = torch.load(io.BytesIO(serialised(value)), weights_only=True)
        if isinstance(value, Tensor) and type(loaded) is not type(value):
            raise TypeError(f"it comes back as a {type(loaded).__name__}")
    except (pickle.PickleError, TypeError, AttributeError, RuntimeError) as error:
        raise CheckpointError(
            f"The state {path} is a {type(value).__name__}, which cannot be loaded without running "
            "code. Use tensors, numbers, text, lists and dicts, or allow the type with "
            "torch.serialization.add_safe_globals."
        ) from error


def is_more_than_values(tensor: Tensor, path: str) -> bool:
    """A model's own tensor keeps its class when values are copied into it."""
    if not has_memory(tensor) or tensor.is_quantized:
        return True
    return type(tensor) not in (Tensor, nn.Parameter) and not path.startswith("model/")


def as_bytes(tensor: Tensor) -> Tensor:
    return torch.frombuffer(bytearray(serialised(tensor)), dtype=torch.uint8)


def from_bytes(content: Tensor, device: torch.device) -> Any:
    try:
        return torch.load(io.BytesIO(raw_bytes(content)), device, weights_only=True)
    except pickle.UnpicklingError as error:
        raise CheckpointError(
            "The checkpoint holds a tensor subclass. Import its package first, and allow it as the "
            f"run did that saved it. {error}"
        ) from error
