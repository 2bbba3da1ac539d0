"""Decay schedules: called with the step t, from 1, they give its decay."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

from corehooks import _checks

Decay = float | Callable[[int], float]

_MAX_SIGMA_REL = 12**-0.5


def power_exponent(sigma_rel: float) -> float:
    """The exponent of the power profile of relative width `sigma_rel` (Karras et al., 2312.02696).

    It is the largest real root of g^3 + 7g^2 + (16 - s^-2)g + 12 - s^-2.
    """
    sigma_rel = _checks.number("sigma_rel", sigma_rel)
    if not 0 < sigma_rel < _MAX_SIGMA_REL:
        raise ValueError(
            f"sigma_rel must lie between 0 and {_MAX_SIGMA_REL:.4f}, but is {sigma_rel}. It is the "
            "average's width as a share of the run, not a decay: 0.05 to 0.15 is usual."
        )
    # With g = x - 7/3 the cubic is x^3 + px + q, whose three real roots are cosines.
    inverse = sigma_rel**-2
    p, q = -1 / 3 - inverse, 2 / 27 + 4 / 3 * inverse
    radius = 2 * math.sqrt(-p / 3)
    return radius * math.cos(math.acos(3 * q / (p * radius)) / 3) - 7 / 3


# Neither schedule is a dataclass, which OmegaConf would take apart in a config's list.
class PowerDecay:
    """Power-function EMA, whose length is the share `sigma_rel` of the run so far."""

    def __init__(self, sigma_rel: float) -> None:
        self.gamma: float = power_exponent(sigma_rel)
        self.sigma_rel: float = float(sigma_rel)

    def __call__(self, t: int) -> float:
        return math.pow(1 - 1 / _checks.count("t", t), self.gamma + 1)

    def __repr__(self) -> str:
        return f"PowerDecay({self.sigma_rel})"


class WarmupDecay:
    """`min(decay, (1 + t) / (warmup + t))`, which forgets the initial weights sooner."""

    def __init__(self, decay: float, warmup: float = 10) -> None:
        self.decay: float = _checks.fraction("decay", decay)
        self.warmup: float = _checks.number("warmup", warmup)
        if not self.warmup >= 0:
            raise ValueError(f"warmup must not be negative, but is {warmup}.")

    def __call__(self, t: int) -> float:
        return min(self.decay, (1 + _checks.count("t", t)) / (self.warmup + t))

    def __repr__(self) -> str:
        return f"WarmupDecay({self.decay}, warmup={self.warmup:g})"


DEFAULT_DECAY = PowerDecay(0.1)


def as_decays(decay: Decay | Sequence[Decay]) -> tuple[Decay, ...]:
    """One checked decay for each average."""
    several = isinstance(decay, Sequence) and not isinstance(decay, str | bytes)
    decays: list[Any] = list(decay) if several else [decay]  # type: ignore[arg-type]
    if not decays:
        raise ValueError("decay is an empty list. Give one decay for each average.")
    for each in decays:
        if isinstance(each, type):
            raise TypeError(f"decay is the class {each.__name__}. Pass an instance of it.")
    return tuple(each if callable(each) else _checks.fraction("decay", each) for each in decays)


def decay_over(decay: Decay, first: int, last: int) -> float:
    """The decay of one update that stands for the steps `first` to `last`: their product."""
    if not callable(decay):
        return decay ** (last - first + 1)
    return math.prod(
        _checks.fraction(f"The schedule's decay for step {t}", decay(t))
        for t in range(first, last + 1)
    )
