"""Stochastic rounding to bf16 in plain torch, with the bits of csrc/engine/stochastic.h.

Its unsigned words are int32 here, whose sums and products wrap in the same way.
"""

from __future__ import annotations

import torch
from torch import Tensor

from corehooks.ops import _scratch

_SPREAD = 0x9E3779B9 - 2**32
_FOR_COLUMN = (0x735A2D97, 0x846CA68B - 2**32, 0x2C1B3C6D)
_LARGEST = 0x7F7F0000  # The bits of the largest bf16, as a float32.


def keys(seeds: Tensor, steps: Tensor) -> Tensor:
    """What the elements of a row share in one step. Its seed and step are whole numbers."""
    return _scramble_(_scramble_(seeds.int() * _SPREAD + steps.int()) * _SPREAD)


def hashes(keys: Tensor, indices: Tensor, start: int = 0) -> Tensor:
    """What the columns of an element share. Its place in its row is `start` plus its index."""
    offset = (start * _SPREAD + 2**31) % 2**32 - 2**31
    hashed = torch.mul(indices, _SPREAD, out=_scratch.like("hashes", indices))
    return _scramble_(hashed.add_(keys + offset))


def round_(values: Tensor, hashed: Tensor, column: int) -> Tensor:
    """Rounds fp32 values in place to either neighbour in bf16, with the odds that keep the mean."""
    bits, spare = values.view(torch.int32), _scratch.like("noise", hashed)
    noise = _shift_right(torch.mul(hashed, _FOR_COLUMN[column], out=spare), 16)
    # Noise would turn the largest numbers into infinity, and some NaNs into zero.
    # So it is masked by the sign of their excess over the largest bf16.
    excess = torch.bitwise_and(bits, 0x7FFFFFFF, out=spare).sub_(_LARGEST)
    bits.add_(noise.bitwise_and_(excess.bitwise_right_shift_(31))).bitwise_and_(-1 << 16)
    return values


def _scramble_(bits: Tensor) -> Tensor:
    bits.bitwise_xor_(_shift_right(bits, 16)).mul_(0x21F0AAAD)
    return bits.bitwise_xor_(_shift_right(bits, 15))


def _shift_right(bits: Tensor, places: int) -> Tensor:
    """Shifts zeros in, where `>>` would repeat the sign."""
    shifted = torch.bitwise_right_shift(bits, places, out=_scratch.like("shifted", bits))
    return shifted.bitwise_and_((1 << (32 - places)) - 1)
