"""The optimizer step in each format of FusedAdamW's state, beside torchao's: time and memory."""

from collections.abc import Callable, Iterator
from functools import partial
from importlib.util import find_spec
from typing import Any, NamedTuple

import torch
from torch import nn

from bench.measure import Options, Row, memory_of, print_table, race
from bench.shapes import SHAPES, model_of
from bench.step import DECAY, MAX_NORM
from corehooks import EMA, FusedAdamW


class Format(NamedTuple):
    weights: torch.dtype
    options: dict[str, Any]


_MOMENTS, _NO_MASTERS = {"moment_dtype": torch.bfloat16}, {"master_weights": False}
DEFAULT, CONTROL = "default", "torch's AdamW, all bf16"
FORMATS = {
    DEFAULT: Format(torch.bfloat16, {}),
    "bf16 moments": Format(torch.bfloat16, _MOMENTS),
    "no masters": Format(torch.bfloat16, _NO_MASTERS),
    "bf16 moments, no masters": Format(torch.bfloat16, _MOMENTS | _NO_MASTERS),
    "fp32 weights": Format(torch.float32, {}),
    "fp32 weights, bf16 moments": Format(torch.float32, _MOMENTS),
}
RATE = 0.05  # More than bf16's last place on these weights, so that every one of them must move.
Step = Callable[[], None]


def ours(model: nn.Module, **options: Any) -> Step:
    optimizer = FusedAdamW(model.parameters(), RATE, max_grad_norm=MAX_NORM, **options)
    ema = EMA(model, DECAY, optimizer=optimizer)

    def step() -> None:
        with ema.fused_update():
            optimizer.step()

    return step


def other(model: nn.Module, optimizer_class: Callable[..., torch.optim.Optimizer]) -> Step:
    """With torch's clip, and the foreach average in fp32 that needs no copy of the weights."""
    parameters = list(model.parameters())
    optimizer = optimizer_class(parameters, lr=RATE)
    averages = [parameter.float() for parameter in parameters]

    def step() -> None:
        nn.utils.clip_grad_norm_(parameters, MAX_NORM, foreach=True)
        optimizer.step()
        torch._foreach_mul_(averages, DECAY)
        torch._foreach_add_(averages, parameters, alpha=1 - DECAY)

    return step


def contenders(options: Options) -> dict[str, tuple[torch.dtype, Callable[[nn.Module], Step]]]:
    classes = {CONTROL: partial(torch.optim.AdamW, fused=True)}
    if options.compile and find_spec("torchao"):  # Its optimizers compile a kernel for each shape.
        from torchao import optim

        classes["torchao, stochastic"] = partial(optim._AdamW, bf16_stochastic_round=True)
        classes["torchao, 8-bit"] = partial(optim.AdamW8bit, bf16_stochastic_round=True)
    return {name: (f.weights, partial(ours, **f.options)) for name, f in FORMATS.items()} | {
        name: (torch.bfloat16, partial(other, optimizer_class=each))
        for name, each in classes.items()
    }


def start(
    shapes: str, dtype: torch.dtype, make: Callable[[nn.Module], Step], device: torch.device
) -> Step:
    """Builds a model with gradients, takes the first step, and checks it."""
    model = model_of(SHAPES[shapes], dtype, device)
    for parameter in model.parameters():
        parameter.grad = torch.empty_like(parameter).uniform_(0.5, 1)
    before = [parameter.flatten()[:9999].float().mean() for parameter in model.parameters()]
    (step := make(model))()
    for parameter, old in zip(model.parameters(), before, strict=True):
        # AdamW's first step is the rate, against the gradient. Weight decay adds 1.5% to it.
        if abs((old - parameter.flatten()[:9999].float().mean()) / RATE - 1) > 0.1:
            raise SystemExit(f"{shapes}: {make} took a wrong step")
    return step


@torch.no_grad()
def measure(title: str, shapes: str, options: Options) -> list[Row]:
    count = sum(torch.Size(shape).numel() for shape in SHAPES[shapes])
    steps, memory = {}, {}
    for name, (dtype, make) in contenders(options).items():
        build = partial(start, shapes, dtype, make, options.device)
        steps[name], kept, _ = memory_of(build, options.device)
        memory[name] = kept / count, (kept + memory_of(steps[name], options.device)[2]) / count
    times = race(steps, 7 if options.quick else 21, options.device)
    rows = [
        {
            "case": title,
            "contender": name,
            **time,
            "relative": time["seconds"] / times["bf16 moments, no masters"]["seconds"],
            "bytes_per_parameter": memory[name][0],
            "peak_bytes_per_parameter": memory[name][1],
        }
        for name, time in times.items()
    ]
    formats = "{contender}|{ms:.2f}|{spread:.0%}|{relative:.2f}x|{bytes_per_parameter:.2f}"
    formats += "|{peak_bytes_per_parameter:.2f}"
    lines = [formats.format(**row, ms=row["seconds"] * 1e3).split("|") for row in rows]
    columns = ["Format", "ms", "Spread", "Time / the smallest's", "Bytes a parameter", "At peak"]
    print_table(title, columns, lines)
    return rows


def run(options: Options) -> Iterator[Row]:
    for shapes in ("GPT-2", "LoRA"):
        if options.only in (title := f"Formats, {shapes}"):
            yield from measure(title, shapes, options)
