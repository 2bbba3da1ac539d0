"""A case is one job and the ways to do it. Each way is checked before it is timed."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from corehooks._torch.tensors import local
from corehooks.cli._bench import compiled, recipes
from corehooks.cli._bench.measure import memory_of, race
from corehooks.cli._bench.models import Layout, build, filled, flat, tensors_of, trained
from corehooks.cli._bench.recipes import Recipe

Row = dict[str, Any]
Maker = Callable[[nn.Module], Recipe]
OURS, COMPILED = "corehooks", "torch.compile"
_BANDWIDTH = "one flat add_"
_FLAT_LENGTHS = 1 << 24, 1 << 26  # The least and the most. Either is more than a cache holds.

# Relative. torch's own fp32 norm of a large tensor on a CPU, and so its clip, is off by up to 1%.
_TOLERANCES = {"weights": 1e-5, "exp_avg": 2e-2, "exp_avg_sq": 4e-2, "averages": 1e-6}
_ROUNDING = 2**-6  # Two places of bf16.


class WrongResultError(Exception):
    """A contender's result differs from that of plain torch."""


class Case(NamedTuple):
    title: str
    layout: Layout
    contenders: Mapping[str, Maker]
    """Ours is the first. All must agree with the second, which is plain torch."""
    moved: int
    """The bytes that the job has to read and write, at the least."""


def count_trained(layout: Layout) -> int:
    return sum(tensor.numel() for tensor in trained(tensors_of(layout)))


def _bytes(layout: Layout, per_element: Callable[[int], int]) -> int:
    """Adds up a function of each trained element's size."""
    return sum(t.numel() * per_element(t.itemsize) for t in trained(tensors_of(layout)))


def update(layout: Layout, with_compile: bool) -> Case:
    blends: dict[str, recipes.Blend] = {
        "_foreach_lerp_": recipes.lerp,
        "_foreach_mul_, _foreach_add_": recipes.mul_and_add,
    }
    if any(tensor.itemsize == 2 for tensor in trained(tensors_of(layout))):
        blends["lerp_, tensor by tensor"] = recipes.lerp_each
        blends["_foreach_lerp_ from a kept cast"] = recipes.KeptCast()
    contenders: dict[str, Maker] = {OURS: recipes.our_update}
    contenders |= {name: partial(recipes.plain_update, blend=b) for name, b in blends.items()}
    if with_compile:
        contenders[COMPILED] = compiled.update
    return Case("EMA update", layout, contenders, _bytes(layout, lambda size: size + 8))


def master_copy(layout: Layout, with_compile: bool) -> Case:
    contenders: dict[str, Maker] = {OURS: recipes.our_copy, "_foreach_copy_": recipes.plain_copy}
    if with_compile:
        contenders[COMPILED] = compiled.copy
    return Case("Master copy", layout, contenders, _bytes(layout, lambda size: 6))


def step(layout: Layout, with_compile: bool) -> Case:
    contenders: dict[str, Maker] = {OURS: recipes.our_step, "fused AdamW": recipes.plain_step}
    if with_compile:
        contenders[COMPILED] = compiled.step
    # The gradient is read twice. The weight, its master, moments and average are read and written.
    return Case("Step", layout, contenders, _bytes(layout, lambda size: 40))


def step_with_16_bit_state(layout: Layout, with_compile: bool) -> Case:
    """The step with 16-bit state, against fp32 state: torch's loses small steps in 16 bits."""
    contenders = {**step(layout, with_compile).contenders, OURS: recipes.our_16_bit_step}
    has_masters = any(each.dtype == torch.float16 for each in trained(tensors_of(layout)))
    moved = _bytes(layout, lambda size: 16 + 4 * (4 if has_masters else size))
    return Case("Step, 16-bit state", layout, contenders, moved)


STANDARD = (update, master_copy, step, step_with_16_bit_state)


def bytes_needed(layout: Layout, with_compile: bool, device: torch.device) -> int:
    """The most memory that a standard case takes. That is the step, for each contender."""
    copies = 2 + with_compile + (device.type == "cuda")  # A card has ours twice.
    steps = _bytes(layout, lambda size: 6 * max(size, 4)) * copies
    buffers = sum(each.nbytes for each in tensors_of(layout) if not isinstance(each, nn.Parameter))
    return steps + 12 * buffers + 8 * _FLAT_LENGTHS[1]


@torch.no_grad()
def measure(case: Case, device: torch.device, rounds: int) -> list[Row]:
    """A row for each contender. `relative` is its time over ours."""
    length = sorted([*_FLAT_LENGTHS, case.moved // 12])[1]
    # Not zeros, which some hardware moves faster.
    target, other = (filled(torch.empty(length, device=device), seed) for seed in range(2))
    started, kept = {}, {}
    for name, make in case.contenders.items():
        start = partial(_start, make, case.layout, device)
        started[name], kept[name], _ = memory_of(start, device)
    _check(case.title, started)
    runs = {name: recipe.run for name, recipe in started.items()}
    extra = {name: memory_of(run, device)[2] for name, run in runs.items()}
    for name, recipe in started.items():
        if recipe.waits_for_last_run and device.type == "cuda":
            runs[name] = _in_turn(recipe, _start(case.contenders[name], case.layout, device))

    times = race({**runs, _BANDWIDTH: lambda: target.add_(other)}, rounds, device)
    at_bandwidth = times.pop(_BANDWIDTH).seconds * case.moved / (12 * length)
    ours, count = next(iter(times.values())).seconds, count_trained(case.layout)
    return [
        {
            "case": case.title,
            "contender": name,
            **timing._asdict(),
            "relative": timing.seconds / ours,
            "share_of_bandwidth": at_bandwidth / timing.seconds,
            "bytes_per_parameter": kept[name] / count,
            "peak_bytes_per_parameter": (kept[name] + extra[name]) / count,
        }
        for name, timing in times.items()
    ]


def _start(make: Maker, layout: Layout, device: torch.device) -> Recipe:
    recipe = make(build(layout, device))
    recipe.run()
    return recipe


def _in_turn(first: Recipe, second: Recipe) -> Callable[[], object]:
    """Runs one of them at each call, so that a card has work while the host waits for the other.

    In training, the forward and backward passes are that work. With none, the card would idle from
    the end of one step until the host had launched the next.
    """
    turns = itertools.cycle([first, second])
    return lambda: next(turns).run()


def _check(title: str, started: Mapping[str, Recipe]) -> None:
    reference = list(started)[1]
    expected = started[reference].results()
    for name, recipe in started.items():
        if name != reference and (kind := first_difference(recipe, expected)):
            raise WrongResultError(f"{title}: the {kind} of {name} differ from {reference}'s.")


def first_difference(recipe: Recipe, expected: recipes.Results) -> str | None:
    """Which of its results is not as expected, if any."""
    for kind, tensors in recipe.results().items():
        tolerance = _TOLERANCES.get(kind, 0.0)
        if kind == "averages" and recipe.is_stochastic:
            tolerance += (1 - recipes.DECAY) * _ROUNDING
        pairs = zip(tensors, expected[kind], strict=True)
        if not all(_is_close(local(found), local(wanted), tolerance) for found, wanted in pairs):
            return kind
    return None


def _is_close(found: Tensor, wanted: Tensor, tolerance: float) -> bool:
    if not tolerance:
        return torch.equal(found.to(wanted.dtype), wanted)
    if 2 in (found.itemsize, wanted.itemsize):
        tolerance += _ROUNDING
    # On a CPU, large temporaries cost more in page faults than the check itself.
    size = 1 << (18 if found.is_cpu else 26)
    pieces = zip(torch.split(flat(found), size), torch.split(flat(wanted), size), strict=True)
    return all(
        (ours.float() / theirs.float()).sub_(1).abs_().max() <= tolerance
        for ours, theirs in pieces
        if len(ours)
    )
