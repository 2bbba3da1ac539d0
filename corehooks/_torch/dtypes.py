"""Reads a dtype that a user has given."""

from __future__ import annotations

import torch

_SHORT_NAMES = {"bf16": "bfloat16", "fp16": "float16", "half": "float16", "fp32": "float32"}


def dtype_named(name: str, value: object, choices: tuple[str, ...]) -> torch.dtype:
    """Takes a torch.dtype or its name as people write it: "BF16", "torch.bfloat16"."""
    text = str(value).strip().lower().removeprefix("torch.")
    if (text := _SHORT_NAMES.get(text, text)) not in choices:
        raise ValueError(f"{name} must be one of {', '.join(choices)}, not {value!r}.")
    dtype: torch.dtype = getattr(torch, text)
    return dtype
