import math

import pytest
from hypothesis import given, strategies as st
from torch import nn

from corehooks import (
    EMA,
    CosineDecay,
    HalfLifeDecay,
    InverseDecay,
    PowerDecay,
    UniformDecay,
    WarmupDecay,
)
from corehooks.callbacks import EMACallback


def test_the_exponents_of_the_paper():
    assert [round(PowerDecay(sigma).gamma, 2) for sigma in (0.05, 0.10)] == [16.97, 6.94]


@given(st.floats(1e-4, 0.2886))
def test_the_exponent_gives_the_profile_its_width(sigma):
    gamma = PowerDecay(sigma).gamma
    assert gamma > 0
    assert math.sqrt((gamma + 1) / (gamma + 3)) / (gamma + 2) == pytest.approx(sigma, rel=1e-9)


def test_the_schedules():
    power = PowerDecay(0.1)
    assert [power(1), power(10)] == [0, pytest.approx(0.9 ** (power.gamma + 1))]
    assert [WarmupDecay(0.9)(t) for t in (1, 10, 1000)] == [2 / 11, 11 / 20, 0.9]


@pytest.mark.parametrize("sigma", [0, -0.1, 12**-0.5, 0.999, math.nan, "0.1"])
def test_a_bad_width(sigma):
    with pytest.raises((ValueError, TypeError), match="sigma_rel must"):
        PowerDecay(sigma)


@pytest.mark.parametrize("build", [lambda d: EMA(nn.Linear(1, 1), d), EMACallback, WarmupDecay])
@pytest.mark.parametrize(
    ("decay", "message"),
    [(1.1, r"lie in \[0, 1\]"), (-1, "lie in"), (math.nan, "lie in"), ("0.999", "without quotes")],
)
def test_a_bad_decay(build, decay, message):
    with pytest.raises((ValueError, TypeError), match=message):
        build(decay)


@pytest.mark.parametrize(("decay", "message"), [([], "empty"), (PowerDecay, "instance")])
def test_no_schedule(decay, message):
    with pytest.raises((ValueError, TypeError), match=message):
        EMACallback(decay)


@pytest.mark.parametrize(
    ("schedule", "expected"),
    [
        (InverseDecay(0.7, power=1, min_decay=0.6, delay=1), [0, 0.6, 2 / 3, 0.7]),
        (InverseDecay(inv_gamma=2, power=2), [5 / 9, 3 / 4, 21 / 25, 8 / 9]),
        (CosineDecay(0.5, 2), [0.5, 0.75, 1, 1]),
        (HalfLifeDecay(2), [0.5**0.5] * 4),
        (HalfLifeDecay(1, ramp=0.5), [0.25, 0.5, 0.5, 0.5]),
        (UniformDecay(), [0, 1 / 2, 2 / 3, 3 / 4]),
        (WarmupDecay(0.9, delay=2), [0, 0, 2 / 11, 3 / 12]),
    ],
)
def test_the_first_decays_of_each_schedule(schedule, expected):
    assert [schedule(t) for t in (1, 2, 3, 4)] == pytest.approx(expected)
    assert repr(schedule).startswith(f"{type(schedule).__name__}(")
