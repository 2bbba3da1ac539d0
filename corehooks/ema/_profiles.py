"""The maths of post-hoc EMA, in float64 (Karras et al., arXiv 2312.02696, appendix C).

An average of exponent g at step t weighs the weights at time s by (g + 1) s^g / t^(g + 1).
"""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

Profile = tuple[float, float]
"""A step t and an exponent."""


def inner_products(first: Sequence[Profile], second: Sequence[Profile]) -> Tensor:
    """The inner products of two sets of averaging profiles.

    For t_a <= t_b it is (g_a + 1)(g_b + 1)(t_a / t_b)^g_b / ((g_a + g_b + 1) t_b).
    """
    t_a, g_a = torch.tensor(first, dtype=torch.float64, device="cpu").T[:, :, None]
    t_b, g_b = torch.tensor(second, dtype=torch.float64, device="cpu").T[:, None, :]
    earlier, later = torch.minimum(t_a, t_b), torch.maximum(t_a, t_b)
    overlap = (earlier / later) ** torch.where(t_a <= t_b, g_b, g_a)
    products: Tensor = (g_a + 1) * (g_b + 1) * overlap / ((g_a + g_b + 1) * later)
    return products


def solve(stored: Sequence[Profile], wanted: Sequence[Profile]) -> tuple[Tensor, Tensor]:
    """The least-squares weights [stored, wanted], scaled to sum to 1, and their errors.

    An error is the squared distance from the wanted profile, over that profile's squared norm.
    """
    gram, targets = inner_products(stored, stored), inner_products(stored, wanted)
    weights: Tensor = torch.linalg.solve(gram, targets)
    weights = weights / weights.sum(0)
    norms = inner_products(wanted, wanted).diagonal()
    return weights, (norms + (weights * (gram @ weights - 2 * targets)).sum(0)) / norms
