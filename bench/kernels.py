"""The EMA update and the master copy against torch's foreach ops and other libraries."""

from collections.abc import Iterator

import torch
from torch import nn

from bench import peers
from bench.report import Options, compare
from bench.shapes import DTYPES, LARGE, SMALL, layouts
from corehooks import EMA, ops
from corehooks.cli._bench import cases, recipes
from corehooks.cli._bench.cases import OURS, Case, Row
from corehooks.cli._bench.models import trained
from corehooks.cli._bench.recipes import DECAY, PlainAverage, Recipe


def bare_op(model: nn.Module) -> Recipe:
    def blend(averages: list[torch.Tensor], sources: list[torch.Tensor]) -> None:
        ops.ema_update_(averages, sources, DECAY)

    return recipes.plain_update(model, blend)


def our_two_averages(model: nn.Module) -> Recipe:
    ema = EMA(model, [DECAY, DECAY])
    recipes.double_weights(model)

    def results() -> recipes.Results:
        return {"averages": [t for index in range(2) for t in ema.model_state_dict(index).values()]}

    return Recipe(ema.update, results)


def plain_two_averages(model: nn.Module) -> Recipe:
    first, second = (PlainAverage(model, trained(model.parameters())) for _ in range(2))
    recipes.double_weights(model)
    return Recipe(
        lambda: (first.update(), second.update()),
        lambda: {"averages": first.averages + second.averages},
    )


def run(options: Options) -> Iterator[Row]:
    for layout, name, label in layouts([LARGE, "ResNet-50", "LoRA", SMALL]):
        case = cases.update(layout, options.compiles)
        more = {"ops.ema_update_": bare_op}
        if not options.quick:
            more |= peers.installed(DTYPES[label])
        yield from compare(case._replace(contenders=case.contenders | more), options, name, label)
    for layout, name, _ in layouts([LARGE, SMALL], "bf16"):
        yield from compare(cases.master_copy(layout, options.compiles), options, name)
    for layout, *labels in layouts([LARGE], "fp32"):
        contenders = {OURS: our_two_averages, "two _foreach_lerp_": plain_two_averages}
        case = Case("Two averages", layout, contenders, 20 * cases.count_trained(layout))
        yield from compare(case, options, *labels)
    for layout, *labels in layouts([] if options.quick else ["1.2B"], "bf16"):
        case = cases.update(layout, with_compile=False)
        names = (OURS, "lerp_, tensor by tensor")  # Any more would not fit in memory.
        case = case._replace(contenders={name: case.contenders[name] for name in names})
        yield from compare(case, options._replace(quick=True), *labels)
