"""Decay schedules: called with the step t, from 1, they give its decay."""

from __future__ import annotations

import itertools
import math
import operator
import warnings
from collections.abc import Callable, Sequence
from typing import Any

from corehooks.core import _checks

Decay = float | Callable[[int], float]

_MAX_SIGMA_REL = 12**-0.5
_MANY_AVERAGES = 16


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


# No schedule is a dataclass, which OmegaConf would take apart in a config's list.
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
    """`min(decay, (1 + t) / (warmup + t))`, which forgets the initial weights sooner.

    The first `delay` steps copy the weights, and t counts from there.
    """

    delay: int = 0

    def __init__(self, decay: float, warmup: float = 10, *, delay: int = 0) -> None:
        self.decay: float = _checks.fraction("decay", decay)
        self.warmup: float = _checks.number("warmup", warmup)
        self.delay = _checks.count("delay", delay, 0)
        if not self.warmup >= 0:
            raise ValueError(f"warmup must not be negative, but is {warmup}.")

    def __call__(self, t: int) -> float:
        t = _checks.count("t", t) - self.delay
        return min(self.decay, (1 + t) / (self.warmup + t)) if t > 0 else 0.0

    def __repr__(self) -> str:
        delay = f", delay={self.delay}" if self.delay else ""
        return f"WarmupDecay({self.decay}, warmup={self.warmup:g}{delay})"


class _Schedule:
    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(f'{k}={v}' for k, v in vars(self).items())})"


class InverseDecay(_Schedule):
    """`1 - (1 + t / inv_gamma) ** -power`, kept between `min_decay` and `decay`.

    The first `delay` steps copy the weights, and t counts from there.
    """

    def __init__(
        self,
        decay: float = 0.9999,
        *,
        inv_gamma: float = 1.0,
        power: float = 2 / 3,
        min_decay: float = 0.0,
        delay: int = 0,
    ) -> None:
        self.decay: float = _checks.fraction("decay", decay)
        self.inv_gamma: float = _checks.positive("inv_gamma", inv_gamma)
        self.power: float = _checks.positive("power", power)
        self.min_decay: float = _checks.fraction("min_decay", min_decay)
        self.delay: int = _checks.count("delay", delay, 0)

    def __call__(self, t: int) -> float:
        if (t := _checks.count("t", t) - self.delay) <= 0:
            return 0.0
        return max(
            self.min_decay, min(self.decay, 1 - math.pow(1 + t / self.inv_gamma, -self.power))
        )


class CosineDecay(_Schedule):
    """Rises from `start` to `end` along half a cosine over `steps` steps, as in BYOL and DINO."""

    def __init__(self, start: float, steps: int, end: float = 1.0) -> None:
        self.start: float = _checks.fraction("start", start)
        self.steps: int = _checks.count("steps", steps)
        self.end: float = _checks.fraction("end", end)

    def __call__(self, t: int) -> float:
        done = min(_checks.count("t", t) - 1, self.steps) / self.steps
        return self.end - (self.end - self.start) * (1 + math.cos(math.pi * done)) / 2


class HalfLifeDecay(_Schedule):
    """A step's weight halves in `half_life` steps, or in `ramp * t` while that is less."""

    def __init__(self, half_life: float, *, ramp: float | None = None) -> None:
        self.half_life: float = _checks.positive("half_life", half_life)
        self.ramp: float | None = None if ramp is None else _checks.positive("ramp", ramp)

    def __call__(self, t: int) -> float:
        ramped = (self.ramp or math.inf) * _checks.count("t", t)
        return math.pow(0.5, 1 / min(self.half_life, ramped))


class UniformDecay(_Schedule):
    """`1 - 1 / t`: the plain mean of all steps, as in stochastic weight averaging (SWA)."""

    def __call__(self, t: int) -> float:
        return 1 - 1 / _checks.count("t", t)


DEFAULT_DECAY = PowerDecay(0.1)


def as_decays(decay: Decay | Sequence[Decay]) -> tuple[Decay, ...]:
    """One checked decay for each average."""
    several = isinstance(decay, Sequence) and not isinstance(decay, str | bytes)
    decays: list[Any] = list(decay) if several else [decay]  # type: ignore[arg-type]
    if not decays:
        raise ValueError("decay is an empty list. Give one decay for each average.")
    if len(decays) > _MANY_AVERAGES and not any(map(callable, decays)):
        warnings.warn(
            f"decay has {len(decays)} numbers, and each gets a copy of the weights. For a "
            "schedule, pass a function of the step, such as lambda t: values[t - 1].",
            stacklevel=3,
        )
    for each in decays:
        if isinstance(each, type):
            raise TypeError(f"decay is the class {each.__name__}. Pass an instance of it.")
    return tuple(each if callable(each) else _checks.fraction("decay", each) for each in decays)


def describe(decay: Decay) -> str:
    """A number or a schedule of ours as it is written. A user's function has no stable text."""
    return str(decay) if not callable(decay) or type(decay).__module__ == __name__ else "a function"


def decay_over(decay: Decay, first: int, last: int) -> float:
    """The decay of one update that stands for the steps `first` to `last`: their product."""
    if not callable(decay):
        return decay ** (last - first + 1)
    return math.prod(
        _checks.fraction(f"The schedule's decay for step {t}", decay(t))
        for t in range(first, last + 1)
    )


def has_forgotten_half(decay: Decay, steps: int) -> bool:
    """Whether the product of the decays of so many steps, which is the start's share, is <= 1/2."""
    if not callable(decay):
        return decay_over(decay, 1, steps) <= 0.5
    shares = itertools.accumulate(map(decay, range(1, steps + 1)), operator.mul)
    return any(share <= 0.5 for share in shares)
