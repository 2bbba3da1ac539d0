"""The ops of csrc/ops, each with its maths in plain torch, on one row of any device and dtype."""

from __future__ import annotations

import array
import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from corehooks.ops import _scratch, _stochastic

Cells = Sequence[Tensor]


class Op(NamedTuple):
    name: str
    columns: tuple[str, ...]
    """For messages. If the op has `averaged`, any further columns are averages of that one."""
    first_written: int
    reference: Callable[..., Tensor | None]
    sample: tuple[Sequence[torch.dtype], dict[str, Any]]
    """The dtypes and scalars of its self-check."""
    averaged: int | None = None
    per_row: tuple[int, ...] = ()
    """The columns that have one number for the whole row."""
    row_scalars: tuple[str, ...] = ()
    """The scalars that may also be lists, with a number for each row."""
    exact: bool = True
    """Whether every backend gives the same bits."""
    most_averages: int = 4
    """How many averages its kernels take. Any others need a pass of their own."""
    stochastic: bool = False
    """Whether it rounds so. The last cell of its reference then has the elements' indices."""


def _average(cells: Cells, weights: Sequence[float] = ()) -> None:
    source, *averages = (torch.view_as_real(c) if c.is_complex() else c for c in cells)
    double = any(cell.dtype == torch.float64 for cell in (source, *averages))
    source = _scratch.widened("source", source, torch.float64 if double else torch.float32)
    is_number = torch.eq(source, source, out=_scratch.like("is_number", source, torch.bool))
    for average, weight in zip(averages, weights, strict=True):
        weight = weight if double else array.array("f", [weight])[0]
        if weight == 0:
            continue
        wide, moved = _scratch.widened("average", average, source.dtype), source
        if weight != 1:
            moved, infinite = _scratch.like("mixed", wide), _scratch.like("mask", wide, torch.bool)
            torch.eq(torch.abs(wide, out=moved), _scratch.scalar(wide, math.inf), out=infinite)
            torch.sub(wide, source, out=moved).mul_(_scratch.scalar(wide, weight))
            torch.where(infinite, source, torch.sub(wide, moved, out=moved), out=moved)
        torch.where(is_number, moved, wide, out=wide)
        if wide is not average:
            average.copy_(wide)


def _copy(cells: Cells, weights: Sequence[float] = ()) -> None:
    cells[1].copy_(cells[0])
    if weights:
        _average([cells[0], *cells[2:]], weights)


def _refresh(cells: Cells, weights: Sequence[float] = ()) -> None:
    parameter, master, *averages = cells
    current = _scratch.like("mask", master, torch.bool)
    torch.eq(_scratch.like("rounded", parameter).copy_(master), parameter, out=current)
    torch.where(current, master, _scratch.widened("source", parameter, master.dtype), out=master)
    if weights:
        _average([master, *averages], weights)


def _squares(cells: Cells, factor: Tensor | float) -> Tensor:
    values = torch.view_as_real(cells[0]) if cells[0].is_complex() else cells[0]
    wide = values.to(torch.promote_types(values.dtype, torch.float32))
    return (wide * _as_scalar(factor)).square_().sum()


def _count(cells: Cells) -> None:
    cells[0].add_(1)


def _adamw(cells: Cells, has_master: bool, weights: Sequence[float] = (), **given: Any) -> None:
    gradient, steps, weight, mean, square, *rest = (
        torch.view_as_real(cell) if cell.is_complex() else cell for cell in cells
    )
    if has_master:
        _refresh([rest[0], weight])
    t = steps.to(weight.dtype) + 1
    if cells[0].is_complex():
        t = t.unsqueeze(-1)
    bias1, bias2 = (-(t * _log(given[name])).expm1() for name in ("beta1", "beta2"))
    gradient = gradient.to(weight.dtype) * _as_scalar(given["gradient_factor"])
    blend1, blend2 = 1 - given["beta1"], 1 - given["beta2"]
    mean.sub_(mean * blend1).add_(gradient * blend1)
    scale = 2.0 ** (math.frexp(blend2)[1] // 2 - 1)  # See before_square in csrc/ops/adamw.h.
    torch.where(square.isinf(), square, square - square * blend2, out=square)
    square.add_((gradient * scale).square_().mul_(blend2 / scale**2))
    rate = given["lr"] * _as_scalar(given["lr_factor"])
    denominator = square.sqrt() / bias2.sqrt() + given["eps"]
    change = weight * (rate * given["weight_decay"]) + mean * (rate / bias1) / denominator
    torch.where(weight.isinf(), weight, weight - change, out=weight)
    if has_master:
        rest.pop(0).copy_(weight)
    _average([weight, *rest], weights)


def _stochastic_adamw(
    cells: Cells, has_master: bool, weights: Sequence[float] = (), **given: Any
) -> None:
    gradient, steps, seed, *written, indices = cells
    state, rest = written[:3], written[3:]
    parameter, averages = rest[:has_master], rest[has_master:]
    wide = [cell.float() if cell.dtype == torch.bfloat16 else cell for cell in state]
    _adamw([gradient, steps, *wide, *parameter], has_master, **given)
    hashed = _stochastic.hashes(_stochastic.keys(seed, steps), indices)
    for column, (cell, values) in enumerate(zip(state, wide, strict=True)):
        if values is not cell:
            cell.copy_(_stochastic.round_(values, hashed, column))
    _average([state[0], *averages], weights)


def _log(beta: float) -> float:
    return math.log(beta) if beta else -math.inf


def _as_scalar(scalar: Tensor | float) -> Tensor | float:
    return scalar.reshape(()) if isinstance(scalar, Tensor) else scalar


_FP32, _BF16 = torch.float32, torch.bfloat16
_ONE: dict[str, Any] = {"weights": [0.3]}
AVERAGE = Op("average", ("sources",), 1, _average, ([_BF16, _FP32], _ONE), averaged=0)
COPY = Op("copy", ("masters", "params"), 1, _copy, ([_FP32, _BF16, _FP32], _ONE), averaged=0)
REFRESH = Op(
    "refresh", ("params", "masters"), 1, _refresh, ([_BF16, _FP32, _FP32], _ONE), averaged=1
)
SQUARES = Op("squares", ("gradients",), 1, _squares, ([_BF16], {"factor": 0.5}), exact=False)
COUNT = Op("count", ("steps",), 0, _count, ([_FP32], {}))
_STEP = _ONE | {"lr": 0.1, "beta1": 0.9, "beta2": 0.99, "eps": 1e-8, "weight_decay": 0.1}
_STEP |= {"gradient_factor": 0.5, "lr_factor": 0.5}
_STATE = ("gradients", "steps", "weights", "exp_avg", "exp_avg_sq")
ADAMW = Op(
    name="adamw",
    columns=_STATE,
    first_written=2,
    reference=partial(_adamw, has_master=False),
    sample=([_FP32] * 6, _STEP),
    averaged=2,
    per_row=(1,),
    row_scalars=("lr", "weight_decay"),
    exact=False,
)
ADAMW_WITH_MASTERS = ADAMW._replace(
    name="adamw_with_masters",
    columns=(*_STATE, "params"),
    reference=partial(_adamw, has_master=True),
    sample=([_BF16, *[_FP32] * 4, _BF16, _FP32], _STEP),
)
STOCHASTIC_ADAMW = Op(
    name="stochastic_adamw",
    columns=("gradients", "steps", "seeds", "weights", "exp_avg", "exp_avg_sq"),
    first_written=3,
    reference=partial(_stochastic_adamw, has_master=False),
    sample=([_BF16, _FP32, _FP32, _BF16, _BF16, _BF16, _FP32], _STEP),
    averaged=3,
    per_row=(1, 2),
    row_scalars=ADAMW.row_scalars,
    exact=False,
    most_averages=2,
    stochastic=True,
)
STOCHASTIC_ADAMW_WITH_MASTERS = STOCHASTIC_ADAMW._replace(
    name="stochastic_adamw_with_masters",
    columns=(*STOCHASTIC_ADAMW.columns, "params"),
    reference=partial(_stochastic_adamw, has_master=True),
    sample=([_BF16, _FP32, _FP32, _FP32, _BF16, _BF16, _BF16, _FP32], _STEP),
    most_averages=1,
)
OPS = [AVERAGE, COPY, REFRESH, SQUARES, COUNT, ADAMW, ADAMW_WITH_MASTERS]
OPS += [STOCHASTIC_ADAMW, STOCHASTIC_ADAMW_WITH_MASTERS]
