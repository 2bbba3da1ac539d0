"""Stochastic rounding to bf16 in plain torch, with the bits of csrc/engine/stochastic.h.

Its unsigned words are int32 here, whose sums and products wrap in the same way.
"""

from __future__ import annotations

import torch
from torch import Tensor

_SPREAD = 0x9E3779B9 - 2**32
_FOR_COLUMN = (0x735A2D97, 0x846CA68B - 2**32, 0x2C1B3C6D)
_LARGEST = torch.finfo(torch.bfloat16).max


def hashes(seed: Tensor, step: Tensor, indices: Tensor) -> Tensor:
    """What the columns of some elements share. The seed and the step are whole numbers."""
    key = _scramble(_scramble(seed.int() * _SPREAD + step.int()) * _SPREAD)
    return _scramble(indices * _SPREAD + key)


def rounded(values: Tensor, hashed: Tensor, column: int) -> Tensor:
    """fp32 values as bf16. Each goes to either neighbour, with the odds that keep its mean."""
    noise = _shift_right(hashed * _FOR_COLUMN[column], 16)
    bits = values.view(torch.int32)
    bits = torch.where(values.abs() < _LARGEST, bits + noise, bits)
    return (bits >> 16).to(torch.int16).view(torch.bfloat16)


def _scramble(bits: Tensor) -> Tensor:
    bits = (bits ^ _shift_right(bits, 16)) * 0x21F0AAAD
    return bits ^ _shift_right(bits, 15)


def _shift_right(bits: Tensor, places: int) -> Tensor:
    """Shifts zeros in, where `>>` would repeat the sign."""
    return (bits >> places) & ((1 << (32 - places)) - 1)
