"""Stochastic rounding in the AdamW ops, on every backend and in the emulator."""

import itertools

import pytest
import torch

from corehooks import ops
from corehooks.ops import _plain, _stochastic
from corehooks.ops._pass import Pass
from corehooks.ops._reference import (
    ADAMW,
    ADAMW_WITH_MASTERS,
    STOCHASTIC_ADAMW,
    STOCHASTIC_ADAMW_WITH_MASTERS,
)
from tests.helpers import assert_same, falls_back

FP32, BF16, FP16 = torch.float32, torch.bfloat16, torch.float16
STEP = {"lr": 0.01, "beta1": 0.9, "beta2": 0.99, "eps": 1e-8, "weight_decay": 0.1}
STEP |= {"gradient_factor": 0.7, "lr_factor": 1.0, "weights": []}
# The dtypes of the gradient, the weight, the moments, and the parameter if the weight is a master.
FORMATS = [(FP32, FP32, BF16, None)]
FORMATS += [(gradient, BF16, moment, None) for gradient in (BF16, FP32) for moment in (BF16, FP32)]
FORMATS += [(gradient, FP32, BF16, own) for own in (BF16, FP16) for gradient in (own, FP32)]
ALL_BF16 = BF16, BF16, BF16, None


def new_row(shape, dtypes=ALL_BF16, averages=0, step=3, seed=11):
    gradient, weight, moment, parameter = dtypes
    row = [torch.randn(shape).to(gradient), torch.tensor(float(step)), torch.tensor(float(seed))]
    row += [torch.randn(shape).to(weight), torch.randn(shape).to(moment)]
    row += [torch.rand(shape).to(moment), *([row[3].to(parameter)] if parameter else [])]
    return row + [torch.randn(shape) for _ in range(averages)]


def stepped(rows, op=STOCHASTIC_ADAMW, **scalars):
    Pass(op, list(map(list, zip(*rows, strict=True)))).run(**STEP | scalars)
    return rows


def clones(row):
    return [cell.clone() for cell in row]


@pytest.mark.parametrize(
    ("dtypes", "averages"),
    [(dtypes, count) for dtypes in FORMATS for count in range(2 if dtypes[3] else 3)],
    ids=str,
)
def test_it_is_the_fp32_step_with_the_references_rounding(backend, dtypes, averages):
    has_master, weights = dtypes[3] is not None, [0.5, 0.25][:averages]
    row = new_row(8192 + 2048 + 45, dtypes, averages)
    end = 6 + has_master
    wide = [row[0].float(), row[1], *(c.to(FP32, copy=True) for c in row[3:6]), *clones(row[6:end])]
    stepped([wide], ADAMW_WITH_MASTERS if has_master else ADAMW)
    hashed = _stochastic.hashes(_stochastic.keys(row[2], row[1]), torch.arange(len(row[0])).int())
    expected = [
        _stochastic.round_(values, hashed, column).to(BF16) if cell.dtype == BF16 else values
        for column, (values, cell) in enumerate(zip(wide[2:5], row[3:6], strict=True))
    ]
    expected += [*wide[5:], *clones(row[end:])]
    for average, weight in zip(expected[end - 3 :], weights, strict=True):
        ops.ema_update_([average], [expected[0]], 1 - weight)
    op = STOCHASTIC_ADAMW_WITH_MASTERS if has_master else STOCHASTIC_ADAMW
    assert_same(stepped([row], op, weights=weights)[0][3:], expected)


def test_alignment_and_other_rows_change_no_bit(backend):
    rows = [new_row(size, seed=size) for size in (1, 7, 33, 2049, 8200)]
    alone = [stepped([clones(row)])[0] for row in rows]
    for row, (column, offset) in itertools.product(rows, [(0, 1), (3, 3), (5, 2)]):
        row[column] = torch.cat([row[column].new_zeros(offset), row[column]])[offset:]
    assert_same(stepped(rows), alone)


def test_the_elements_are_numbered_as_the_weight_lies_in_memory(backend, monkeypatch):
    monkeypatch.setattr(_plain, "piece_size", lambda device: 50)
    flat = new_row(2 * 3 * 5 * 7)
    rows = [
        [cell.view(2, 5, 7, 3).permute(0, 3, 1, 2) if cell.dim() else cell for cell in clones(flat)]
        for _ in range(2)
    ]
    rows[1][0] = rows[1][0].contiguous()  # No kernel takes that, but it must get the same bits.
    with falls_back(backend, "differ in their strides"):
        stepped(rows)
    stepped([flat])
    for row in rows:
        assert_same([cell.permute(0, 2, 3, 1).flatten() for cell in row[4:]], flat[4:])


def test_what_bf16_holds_stays_as_it_is(backend):
    every = torch.arange(-(2**15), 2**15).to(torch.int16).view(BF16)
    row = new_row(len(every))
    row[0], row[3] = every.clone(), every.clone()
    # With a beta of 0 the mean is the gradient.
    stepped([row], lr=0, beta1=0, gradient_factor=1)
    torch.testing.assert_close(row[4], every, rtol=0, atol=0, equal_nan=True)
    row[0], row[3], row[4], row[5] = torch.zeros_like(every), every.clone(), *new_row(2**16)[4:]
    stepped([row], lr=0)
    torch.testing.assert_close(row[3], every, rtol=0, atol=0, equal_nan=True)


def test_finite_values_stay_finite_and_every_nan_stays_one(backend):
    patterns = [0x7F7FFFFF, 0x7F7F0001, 0x7F7EFFFF, 0x7FFFFFFF, 0x7F800001, 0x7F800000]
    values = torch.tensor(patterns, dtype=torch.int32).view(FP32)
    values = torch.cat([values, -values]).repeat(301)
    row = new_row(len(values), (FP32, BF16, BF16, None))
    row[0] = values
    mean = stepped([row], beta1=0, gradient_factor=1)[0][4]
    assert_same([mean.isfinite(), mean.isnan()], [values.isfinite(), values.isnan()])
    assert (mean[values.isfinite()].abs() > 3.37e38).all()


def test_a_skipped_step_rounds_nothing(backend):
    row = new_row(2051, averages=1)
    before = clones(row)
    assert_same(stepped([row], skip=torch.ones(()), weights=[0.5]), [before])
