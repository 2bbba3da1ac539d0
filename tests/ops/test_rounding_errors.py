"""The statistics of stochastic rounding, on the CPU's kernels. All backends have their bits."""

import itertools
import math

import pytest
import torch

from corehooks.ops._reference import ADAMW
from tests.helpers import assert_same
from tests.ops.test_stochastic import BF16, clones, new_row, stepped


def test_threads_change_no_bit():
    row, results, threads = new_row(2**20), [], torch.get_num_threads()
    try:
        for count in (1, 3):
            torch.set_num_threads(count)
            results += stepped([clones(row)])
    finally:
        torch.set_num_threads(threads)
    assert_same(*results)


def errors(size, step=0, seed=0, gradient=1.3):
    """Of the weight and each moment, from a step that is the same for all elements."""
    ones = [torch.ones(size, dtype=BF16) for _ in range(3)]
    numbers = [torch.tensor(float(step)), torch.tensor(float(seed))]
    exact = [torch.tensor([gradient]), numbers[0], *(torch.ones(1) for _ in range(3))]
    # With betas of 0, the step's number changes no fp32 value.
    scalars = {"beta1": 0, "beta2": 0, "lr": 0.005, "gradient_factor": 1}
    stepped([exact], ADAMW, **scalars)
    stepped([[torch.full((size,), gradient), *numbers, *ones]], **scalars)
    return torch.stack(ones).double() - torch.stack(exact[2:])


def assert_unrelated(series):
    """Each row's mean, and each pair's correlation, is within five standard errors of 0."""
    series = series / series.square().mean(1, keepdim=True).sqrt()
    count = series.shape[1]
    correlations = (series @ series.T / count).fill_diagonal_(0)
    assert series.mean(1).abs().max() < 5 / math.sqrt(count)
    assert correlations.abs().max() < 5 / math.sqrt(count)


@pytest.mark.parametrize("gradient", [1.3, -0.011, 7e-12, 5e9])
def test_errors_have_no_bias_and_are_unrelated_across_columns_steps_and_seeds(gradient):
    keys = [(0, 0), (1, 0), (2, 0), (0, 1), (1, 1), (0, 4099), (10**6, 0), (10**6 + 1, 2**24 - 1)]
    assert_unrelated(torch.cat([errors(2**17, *key, gradient) for key in keys]))


def test_errors_are_unrelated_at_every_distance():
    found = errors(size := 2**19)
    spectra = torch.fft.rfft(found / found.std(1, keepdim=True))
    for first, second in itertools.combinations_with_replacement(range(3), 2):
        correlations = torch.fft.irfft(spectra[first] * spectra[second].conj()) / size
        # Among half a million distances, chance alone gives about five standard errors.
        assert correlations[first == second :].abs().max() < 6.5 / math.sqrt(size)


def test_one_elements_errors_have_no_bias_over_the_steps():
    found = torch.stack([errors(8, step).flatten() for step in range(1000)], dim=1)
    assert_unrelated(torch.cat([found[:, 1:], found[:, :-1]]))


def test_changes_far_below_the_last_place_add_up():
    row = new_row(2**14)
    row[0], row[3] = torch.ones_like(row[0]), torch.ones_like(row[3])
    for _ in range(200):
        stepped([row], lr=1e-4, beta1=0, beta2=0, weight_decay=0)
        row[1] += 1
    assert row[3].float().mean().item() == pytest.approx(1 - 200 * 1e-4, abs=3e-4)
