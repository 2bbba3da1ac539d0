"""Runs the ops on torch's fused and foreach ops, for devices that have no kernels of ours.

The results are the kernels' but for rounding. On a CPU a look at the values costs no wait, and
spares the usual case the rules for NaN and stale masters. On a GPU those rules always run.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import increment_version

from corehooks.ops import _plain, _scratch, _stochastic
from corehooks.ops._bundles import Bundle, bundles
from corehooks.ops._reference import AVERAGE, COPY, COUNT, REFRESH, SQUARES, Op

DEVICES = ("cpu", "cuda", "mps", "xpu")
"""Those for which torch has a fused AdamW. ROCm's is "cuda"."""
_FP32 = torch.float32


@torch.inference_mode()
def run(
    op: Op,
    columns: Sequence[list[Tensor]],
    rows: list[int],
    skip: Tensor | None,
    scalars: dict[str, Any],
    same_bits: bool,
) -> list[Tensor]:
    """Runs the op on rows that a kernel could take. Returns the parts of a sum.

    With `same_bits`, averages are rounded as the kernels round them, which takes longer.
    """
    device = columns[0][rows[0]].device
    if skip is not None and not (skip.is_cuda and device.type == "cuda"):
        # Only CUDA's and ROCm's fused AdamW are known to obey a flag on the device.
        if skip:
            return []
        skip = None
    if skip is not None:
        skip = skip.to(device).reshape(()) != 0
    scalars = _plain.beside(device, scalars)
    if op is SQUARES:
        sums = [_squares(each, scalars["factor"]) for each in bundles(op, columns, rows)]
        return [torch.stack(sums)]
    for column in columns[op.first_written :]:  # Not all of torch's foreach ops do this.
        increment_version(list(map(column.__getitem__, rows)))
    if op is COUNT:
        increment = torch.ones((), dtype=_FP32, device=device) if skip is None else (~skip).float()
        torch._foreach_add_([columns[0][row] for row in rows], increment, alpha=1)
        return []
    for bundle in bundles(op, columns, rows):
        if op is COPY:
            _copy(bundle, skip)
        elif op is REFRESH:
            _refresh(bundle, 0, 1)
        elif op is not AVERAGE:
            _adamw(op, bundle, skip, scalars)
        _average(op, bundle, skip, scalars.get("weights", ()), same_bits)
    return []


def _squares(bundle: Bundle, factor: Tensor | float) -> Tensor:
    flat = _scaled(bundle, 0, factor)[0] if _scales(factor) else bundle.flat(0, _FP32)
    if not flat.is_cpu:
        return torch.dot(flat, flat)
    # On a CPU, the bits of dot() depend on the alignment, and norm() is off by up to 1%.
    return torch.mul(flat, flat, out=_scratch.like("squares", flat)).sum()


def _copy(bundle: Bundle, skip: Tensor | None) -> None:
    if skip is None:
        torch._foreach_copy_(bundle.columns[1], bundle.columns[0])
    else:
        target = bundle.flat(1)
        bundle.store(1, torch.where(skip, target, bundle.flat(0, target.dtype), out=target))


def _refresh(bundle: Bundle, parameters: int, masters: int) -> None:
    parameter = bundle.flat(parameters)
    if parameter.is_cpu and parameter.itemsize == 2:
        rounded = bundle.gather(masters, parameter.dtype)[0].view(torch.int16)
        if not rounded.bitwise_xor_(parameter.view(torch.int16)).view(torch.uint8).amax():
            return
    master = bundle.flat(masters)
    REFRESH.reference([parameter, master])
    bundle.store(masters, master)


def _average(
    op: Op, bundle: Bundle, skip: Tensor | None, weights: Sequence[float], same_bits: bool
) -> None:
    if not weights:
        return
    source = bundle.flat(op.averaged or 0, _FP32)
    for column, weight in enumerate(weights, len(op.columns)):
        if weight == 0:
            continue
        average = bundle.flat(column)
        # A finite dot product has only finite factors.
        is_finite = source.is_cpu and weight != 1 and math.isfinite(torch.dot(average, source))
        if same_bits and is_finite:
            distance = torch.sub(average, source, out=_scratch.like("mixed", source))
            average.sub_(distance.mul_(_scratch.scalar(source, weight)))
        elif same_bits:
            AVERAGE.reference([source, average], [weight])
        elif is_finite:
            average.lerp_(source, weight)
        else:
            _lerp_past_nan(average, source, weight, skip)
        bundle.store(column, average)


def _lerp_past_nan(average: Tensor, source: Tensor, weight: float, skip: Tensor | None) -> None:
    """Moves an average by the kernels' rules for a NaN source, a skip and an infinity.

    A NaN or a skip leaves the average as it is, and an infinite average takes the source.
    """
    mask = _scratch.like("mask", source, torch.bool)
    # Every number is at least -inf, and none is at least NaN.
    least = -math.inf if skip is None else torch.where(skip, math.nan, -math.inf)
    target = _scratch.like("target", source)
    torch.where(torch.ge(source, least, out=mask), source, average, out=target)
    average.lerp_(target, weight)
    torch.where(torch.eq(average, average, out=mask), average, target, out=average)


def _adamw(op: Op, bundle: Bundle, skip: Tensor | None, given: dict[str, Any]) -> None:
    weights, has_master = op.columns.index("weights"), "params" in op.columns
    if has_master:
        _refresh(bundle, op.columns.index("params"), weights)
    gradients = bundle.columns[0]
    if _scales(given["gradient_factor"]) or gradients[0].dtype != _FP32:
        gradients = _scaled(bundle, 0, given["gradient_factor"])[1]
    all_steps, steps = bundle.gather(op.columns.index("steps"), _FP32)
    hashes = _hashes(bundle, bundle.flat(2), all_steps) if op.stochastic else None
    all_steps.add_(1)  # The count of the state is raised by a pass of its own.
    state = bundle.columns[weights : weights + 3]
    widened: dict[int, Tensor] = {}
    for place, column in enumerate(state):
        if column[0].dtype != _FP32:
            widened[place], state[place] = bundle.gather(weights + place, _FP32)

    for (rate, decay), places in _by_settings(bundle, given).items():
        lists = [state[0], gradients, state[1], state[2], steps]
        if len(places) < len(gradients):
            lists = [[each[place] for place in places] for each in lists]
        _fused_adamw(lists, rate * _as_scalar(given["lr_factor"]), decay, skip, given)

    if has_master:
        torch._foreach_copy_(bundle.columns[op.columns.index("params")], state[0])
    for place, values in widened.items():
        assert hashes is not None
        bundle.store(weights + place, _stochastic.round_(values, hashes, place))


def _fused_adamw(
    lists: list[list[Tensor]], rate: Any, decay: float, skip: Tensor | None, given: dict[str, Any]
) -> None:
    weights, gradients, means, squares, steps = lists
    if decay and not weights[0].is_cpu:
        # There torch subtracts a share of the weight, which turns a mask's infinity into NaN.
        torch._foreach_mul_(weights, 1 - rate * decay * (1 if skip is None else (~skip).float()))
        decay = 0.0
    torch._fused_adamw_(
        *(weights, gradients, means, squares, [], steps),
        lr=rate,
        weight_decay=decay,
        **{name: given[name] for name in ("beta1", "beta2", "eps")},
        amsgrad=False,
        maximize=False,
        found_inf=None if skip is None else skip.float(),
    )


def _by_settings(bundle: Bundle, given: dict[str, Any]) -> dict[tuple[float, float], Sequence[int]]:
    """The places in the bundle of the rows that have each learning rate and weight decay."""
    rates, decays = given["lr"], given["weight_decay"]
    if not isinstance(rates, list):
        return {(rates, decays): range(len(bundle.rows))}
    places: dict[tuple[float, float], Any] = {}
    for place, row in enumerate(bundle.rows):
        places.setdefault((rates[row], decays[row]), []).append(place)
    return places


def _hashes(bundle: Bundle, seeds: Tensor, steps: Tensor) -> Tensor:
    """The random bits of each element, as a kernel makes them."""
    keys, sizes = _stochastic.keys(seeds, steps), list(map(Tensor.numel, bundle.columns[0]))
    indices = torch.arange(max(sizes), dtype=torch.int32, device=bundle.device)
    if len(sizes) > 1:
        indices = torch.cat([indices[:size] for size in sizes])
        keys = keys.index_select(0, (indices == 0).cumsum(0).sub_(1))
    return _stochastic.hashes(keys, indices, bundle.start)


def _scales(factor: Tensor | float) -> bool:
    return isinstance(factor, Tensor) or factor != 1


def _scaled(bundle: Bundle, column: int, factor: Tensor | float) -> tuple[Tensor, list[Tensor]]:
    """The column times the factor, in its scratch memory. torch's own scaling would write to it."""
    flat, views = bundle.scratch(column, _FP32)
    values = bundle.flat(column, _FP32)
    if _scales(factor) or values is bundle.columns[column][0]:
        torch.mul(values, _as_scalar(factor), out=flat)
    return flat, views


def _as_scalar(scalar: Tensor | float) -> Tensor | float:
    return scalar.reshape(()) if isinstance(scalar, Tensor) else scalar
