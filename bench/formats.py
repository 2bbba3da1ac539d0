"""The optimizer step in each format of FusedAdamW's state, beside torchao's: time and memory."""

from collections.abc import Callable, Iterator
from functools import partial
from importlib.util import find_spec
from typing import Any, NamedTuple

import torch
from torch import nn

from bench.report import Options, compare
from bench.shapes import LARGE, layouts
from corehooks.cli._bench import cases, recipes
from corehooks.cli._bench.cases import Maker, Row
from corehooks.cli._bench.models import give_gradients
from corehooks.cli._bench.recipes import MAX_NORM, RATE, PlainAverage, Recipe


class Format(NamedTuple):
    weights: torch.dtype
    options: dict[str, Any]


_MOMENTS, _NO_MASTERS = {"moment_dtype": torch.bfloat16}, {"master_weights": False}
DEFAULT, SMALLEST, CONTROL = "default", "bf16 moments, no masters", "torch's AdamW, all bf16"
FORMATS = {
    DEFAULT: Format(torch.bfloat16, {}),
    "bf16 moments": Format(torch.bfloat16, _MOMENTS),
    "no masters": Format(torch.bfloat16, _NO_MASTERS),
    SMALLEST: Format(torch.bfloat16, _MOMENTS | _NO_MASTERS),
    "fp32 weights": Format(torch.float32, {}),
    "fp32 weights, bf16 moments": Format(torch.float32, _MOMENTS),
}


def ours(model: nn.Module, form: Format) -> Recipe:
    return recipes.our_step(model.to(form.weights), **form.options)


def all_in_bf16(model: nn.Module, optimizer_class: Callable[..., torch.optim.Optimizer]) -> Recipe:
    """With torch's clip, and the foreach average in fp32 that needs no copy of the weights."""
    parameters = give_gradients(model)
    optimizer = optimizer_class(parameters, lr=RATE)
    average = PlainAverage(model, parameters, recipes.mul_and_add)

    def step() -> None:
        nn.utils.clip_grad_norm_(parameters, MAX_NORM, foreach=True)
        optimizer.step()
        average.update()

    return Recipe(step, lambda: {"weights": parameters, **average.results()}, is_stochastic=True)


def others(options: Options) -> dict[str, Maker]:
    classes = {CONTROL: partial(torch.optim.AdamW, fused=True)}
    if options.compiles and find_spec("torchao"):  # Its optimizers compile a kernel for each shape.
        from torchao import optim

        classes["torchao, stochastic"] = partial(optim._AdamW, bf16_stochastic_round=True)
        classes["torchao, 8-bit"] = partial(optim.AdamW8bit, bf16_stochastic_round=True)
    return {name: partial(all_in_bf16, optimizer_class=each) for name, each in classes.items()}


def run(options: Options) -> Iterator[Row]:
    formats = {name: partial(ours, form=form) for name, form in FORMATS.items()}
    for layout, name, _ in layouts([LARGE, "LoRA"], "bf16"):
        case = cases.step_with_16_bit_state(layout, with_compile=False)
        first = {SMALLEST: formats[SMALLEST], "fused AdamW": recipes.plain_step}
        for title, contenders in (("Formats", formats), ("Other 16-bit state", others(options))):
            titled = case._replace(title=title, contenders=first | contenders)
            yield from compare(titled, options, name)
