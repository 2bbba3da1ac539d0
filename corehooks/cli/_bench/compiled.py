"""The same jobs under torch.compile, which is the fastest peer on a CPU.

Each is one small function that is called for each tensor. So it compiles in seconds, where one
graph of all the tensors takes minutes.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from corehooks.cli._bench.models import flat, give_gradients
from corehooks.cli._bench.recipes import (
    DECAY,
    MAX_NORM,
    RATE,
    PlainAverage,
    Recipe,
    Results,
    gradients_of,
    plain_update,
    weights_and_masters,
    widened,
)

_BETA1, _BETA2, _EPS, _WEIGHT_DECAY = 0.9, 0.999, 1e-8, 1e-2  # AdamW's defaults.


def _for_each(
    function: Callable[..., Any], *columns: Sequence[Tensor | None]
) -> Callable[..., list[Any]]:
    """Calls the compiled function on each row, with any further arguments."""
    rows = [[None if t is None else flat(t) for t in row] for row in zip(*columns, strict=True)]
    # The first call's size decides whether the loops get threads.
    rows.sort(key=lambda row: -max(len(cell) for cell in row if cell is not None))
    compiled = torch.compile(function, dynamic=True)
    return lambda *scalars: [compiled(*row, *scalars) for row in rows]


def _blend(average: Tensor, source: Tensor) -> None:
    average.lerp_(source.to(average.dtype), 1 - DECAY)


def _copy(weight: Tensor, master: Tensor) -> None:
    weight.copy_(master)


def _sum_of_squares(gradient: Tensor) -> Tensor:
    return gradient.float().square().sum()


def _step(
    gradient: Tensor,
    parameter: Tensor,
    master: Tensor | None,
    mean: Tensor,
    square: Tensor,
    average: Tensor,
    scalars: Tensor,
) -> None:
    factor, step_size, inverse_root_bias2 = scalars.unbind()
    weight = parameter if master is None else master
    gradient = gradient.to(weight.dtype) * factor
    mean.lerp_(gradient, 1 - _BETA1)
    square.lerp_(gradient * gradient, 1 - _BETA2)
    change = step_size * mean / (square.sqrt() * inverse_root_bias2 + _EPS)
    weight.copy_(weight * (1 - RATE * _WEIGHT_DECAY) - change)
    if master is not None:
        parameter.copy_(master)
    average.lerp_(weight, 1 - DECAY)


def update(model: nn.Module) -> Recipe:
    torch.compiler.reset()
    compiled: dict[int, Callable[[], object]] = {}

    def blend(averages: list[Tensor], sources: list[Tensor]) -> None:
        if id(averages) not in compiled:
            compiled[id(averages)] = _for_each(_blend, averages, sources)
        compiled[id(averages)]()

    return plain_update(model, blend)


def copy(model: nn.Module) -> Recipe:
    torch.compiler.reset()
    weights, masters = weights_and_masters(model)
    return Recipe(_for_each(_copy, weights, masters), lambda: {"copies": weights})


def step(model: nn.Module) -> Recipe:
    torch.compiler.reset()
    parameters = give_gradients(model)
    gradients, average = gradients_of(parameters), PlainAverage(model, parameters)
    masters = [widened(each) if each.itemsize == 2 else None for each in parameters]
    means, squares = (list(map(torch.zeros_like, average.averages)) for _ in range(2))
    sums = _for_each(_sum_of_squares, gradients)
    step_all = _for_each(_step, gradients, parameters, masters, means, squares, average.averages)
    steps = itertools.count(1)

    def run() -> None:
        t = next(steps)
        factor = (MAX_NORM / (torch.stack(sums()).sum().sqrt() + 1e-6)).clamp(max=1)
        others = RATE / (1 - _BETA1**t), (1 - _BETA2**t) ** -0.5
        step_all(torch.stack([factor, *(torch.full_like(factor, each) for each in others)]))
        average.copy_buffers()

    def results() -> Results:
        return {"weights": parameters, "exp_avg": means, "exp_avg_sq": squares, **average.results()}

    return Recipe(run, results)
