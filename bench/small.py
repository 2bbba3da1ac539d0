"""What the host costs, on tensors so small that nothing else does; and the path without kernels."""

import itertools
import os
from collections.abc import Callable, Iterator
from functools import partial
from unittest import mock

import torch

from bench.kernels import DECAYS, WEIGHTS, measure, update
from bench.measure import Options, Row, compare
from bench.shapes import DTYPES, SHAPES, model_of
from corehooks import EMA, ops

TINY = "600 x 256"
Runs = dict[str, Callable[[], object]]


def moving_sources(dtype: torch.dtype, device: torch.device) -> Runs:
    """As gradients are: other tensors at other addresses on each call."""
    averages = [torch.zeros(shape, device=device) for shape in SHAPES[TINY]]
    pool = itertools.cycle([[torch.rand_like(each) for each in averages] for _ in range(16)])
    ops.ema_update_(averages, first := next(pool), 0)
    if not all(map(torch.equal, averages, first)):
        raise SystemExit("ops.ema_update_ is wrong")
    return {
        "ops.ema_update_": lambda: ops.ema_update_(averages, next(pool), DECAYS[0]),
        "_foreach_lerp_": lambda: torch._foreach_lerp_(averages, next(pool), WEIGHTS[0]),
    }


def swap(shapes: str, dtype: torch.dtype, device: torch.device) -> Runs:
    model = model_of(SHAPES[shapes], dtype, device)
    ema, parameters = EMA(model), [parameter.detach() for parameter in model.parameters()]
    averages, kept = list(ema.model_state_dict().values()), [each.clone() for each in parameters]
    ema.update()
    torch._foreach_zero_(averages)
    with ema.swapped():
        swapped_in = not any(map(torch.any, parameters))
    if not (swapped_in and all(map(torch.equal, parameters, kept))):
        raise SystemExit("swapped() is wrong")

    def ours() -> None:
        with ema.swapped():
            pass

    def by_copies(fresh: bool) -> None:
        backups = list(map(torch.empty_like, parameters)) if fresh else kept
        for targets, sources in (
            (backups, parameters),
            (parameters, averages),
            (parameters, backups),
        ):
            torch._foreach_copy_(targets, sources)

    return {
        "EMA.swapped()": ours,
        "_foreach_copy_, a new backup": partial(by_copies, True),
        "_foreach_copy_, a backup that is kept": partial(by_copies, False),
    }


def run(options: Options) -> Iterator[Row]:
    rounds = 7 if options.quick else 41
    cases = [(f"Moving sources, {TINY}, fp32", TINY, 12, moving_sources, torch.float32)]
    for shapes, (label, dtype) in itertools.product((TINY, "GPT-2"), DTYPES.items()):
        moved = 32 if dtype == torch.float32 else 14
        cases.append(
            (f"Swap in and out, {shapes}, {label}", shapes, moved, partial(swap, shapes), dtype)
        )
    for title, shapes, moved, build, dtype in cases:
        if options.only in title:
            size = sum(torch.Size(shape).numel() for shape in SHAPES[shapes])
            yield from compare(
                title, build(dtype, options.device), moved * size, rounds, options.device
            )
    for shapes, (label, dtype) in itertools.product((TINY, "ResNet-50"), DTYPES.items()):
        if options.only in (title := f"EMA without kernels, {shapes}, {label}"):
            with mock.patch.dict(os.environ, COREHOOKS_BACKEND="foreach"):
                case = update(shapes, dtype, options._replace(quick=True, compile=False))
                del case.contenders["ops.ema_update_"]
                yield from measure(title, case, options.device, rounds)
