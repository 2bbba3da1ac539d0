import math

import pytest
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from corehooks import EMA, PowerDecay, WarmupDecay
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
