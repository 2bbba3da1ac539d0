"""The optimizer step: clip, AdamW, write-back and one average."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn

from bench.measure import Options, Row, compare
from bench.shapes import DTYPES, SHAPES, model_of
from corehooks import EMA, FusedAdamW, MasterWeightOptimizer

DECAY, MAX_NORM = 0.999, 1.0
# The norm reads the gradient. Then it is read again, and five other columns are read and written.
BYTES_PER_PARAMETER = 40


class Recipe(NamedTuple):
    run: Callable[[], None]
    results: Callable[[], list[Tensor]]


def ours(model: nn.Module, with_masters: bool = False) -> Recipe:
    parameters = list(model.parameters())
    if with_masters:
        optimizer = MasterWeightOptimizer(parameters, torch.optim.AdamW, fused=True)
    else:
        optimizer = FusedAdamW(parameters, max_grad_norm=MAX_NORM)
    ema = EMA(model, DECAY, optimizer=optimizer)

    def run() -> None:
        if with_masters:
            nn.utils.clip_grad_norm_(optimizer.param_groups[0]["params"], MAX_NORM, foreach=True)
        with ema.fused_update():
            optimizer.step()

    def results() -> list[Tensor]:
        moments = [optimizer.state[parameter]["exp_avg"] for parameter in parameters]
        return [*parameters, *moments, *ema.model_state_dict().values()]

    return Recipe(run, results)


def plain(model: nn.Module, folded: bool) -> Recipe:
    """With `folded`, the clip rides on the `grad_scale` of torch's fused AdamW."""
    parameters = masters = list(model.parameters())
    gradients = wide = [parameter.grad for parameter in parameters]
    if parameters[0].dtype != torch.float32:
        masters = [parameter.detach().float() for parameter in parameters]
        wide = [torch.empty_like(master) for master in masters]
        for master, gradient in zip(masters, wide, strict=True):
            master.grad = gradient
    optimizer = torch.optim.AdamW(masters, fused=True)
    averages = [master.detach().clone() for master in masters]

    def run() -> None:
        if wide is not gradients:
            torch._foreach_copy_(wide, gradients)
        if folded:
            norm = torch.linalg.vector_norm(torch.stack(torch._foreach_norm(wide)))
            optimizer.grad_scale = ((norm + 1e-6) / MAX_NORM).clamp(min=1)
        else:
            nn.utils.clip_grad_norm_(masters, MAX_NORM, foreach=True)
        optimizer.step()
        if masters is not parameters:
            torch._foreach_copy_(parameters, masters)
        torch._foreach_lerp_(averages, masters, 1 - DECAY)

    def results() -> list[Tensor]:
        return [*parameters, *(optimizer.state[each]["exp_avg"] for each in masters), *averages]

    return Recipe(run, results)


def build(make: Callable[[nn.Module], Recipe], shapes: str, dtype: torch.dtype, device) -> Recipe:
    torch.manual_seed(0)
    model = model_of(SHAPES[shapes], dtype, device)
    for parameter in model.parameters():
        parameter.grad = torch.empty_like(parameter).uniform_(-1, 1)
    recipe = make(model)
    recipe.run()
    return recipe


@torch.no_grad()
def measure(title: str, shapes: str, dtype: torch.dtype, options: Options) -> list[Row]:
    makers = {
        "FusedAdamW": ours,
        "torch, clip folded into grad_scale": partial(plain, folded=True),
        "torch, clip_grad_norm_": partial(plain, folded=False),
    }
    if dtype != torch.float32:
        makers["MasterWeightOptimizer, clip_grad_norm_"] = partial(ours, with_masters=True)
    recipes = {name: build(make, shapes, dtype, options.device) for name, make in makers.items()}
    expected = recipes["FusedAdamW"].results()
    for name, recipe in recipes.items():
        # torch's fp32 norm of a large tensor on a CPU is itself off by some thousandths.
        for index, (found, wanted) in enumerate(zip(recipe.results(), expected, strict=True)):
            tolerance = 1e-2 if index < 2 * len(expected) / 3 else 3e-7
            if not torch.allclose(found.flatten()[:9999], wanted.flatten()[:9999], tolerance, 0):
                raise SystemExit(f"{title}: {name} and FusedAdamW disagree")
    moved = BYTES_PER_PARAMETER * sum(torch.Size(shape).numel() for shape in SHAPES[shapes])
    runs = {name: recipe.run for name, recipe in recipes.items()}
    return compare(title, runs, moved, 7 if options.quick else 21, options.device)


@torch.no_grad()
def measure_guard(title: str, shapes: str, options: Options) -> list[Row]:
    """What `skip_spikes` adds to a step that clips. One optimizer, so that memory lies alike."""
    model = model_of(SHAPES[shapes], torch.bfloat16, options.device)
    for parameter in model.parameters():
        parameter.grad = torch.empty_like(parameter).uniform_(-1, 1)
    optimizer = FusedAdamW(model.parameters(), max_grad_norm=MAX_NORM)
    ema = EMA(model, DECAY, optimizer=optimizer)

    def step(skip_spikes: float | None) -> None:
        optimizer.skip_spikes = skip_spikes
        with ema.fused_update():
            optimizer.step()

    moved = BYTES_PER_PARAMETER * sum(parameter.numel() for parameter in model.parameters())
    runs = {"FusedAdamW": partial(step, None), "with skip_spikes": partial(step, 6)}
    rows = compare(title, runs, moved, 7 if options.quick else 101, options.device)
    if optimizer.skipped_steps:
        raise SystemExit(f"{title}: a step was skipped, which takes no time")
    return rows


def run(options: Options) -> Iterator[Row]:
    for shapes in ("GPT-2", "LoRA", "600 x 256"):
        for label, dtype in DTYPES.items():
            if options.only in (title := f"Step, {shapes}, {label}"):
                yield from measure(title, shapes, dtype, options)
    for shapes in ("GPT-2", "600 x 256"):
        if options.only in (title := f"Guard, {shapes}, bf16"):
            yield from measure_guard(title, shapes, options)
