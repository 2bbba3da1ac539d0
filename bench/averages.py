"""Each use of an average beyond the plain update, beside what users would write for it."""

from collections.abc import Iterator
from copy import deepcopy
from functools import partial

import torch
from torch import Tensor, nn

from bench.report import Options, compare
from bench.shapes import LARGE, SMALL, SMALL_WITH_BUFFERS, layouts
from corehooks import EMA, FusedAdamW
from corehooks.cli._bench import cases, recipes
from corehooks.cli._bench.cases import OURS, Case, Maker, Row
from corehooks.cli._bench.models import give_gradients
from corehooks.cli._bench.recipes import DECAY, PlainAverage, Recipe, double_weights, foreach_copy


def weights_of(model: nn.Module) -> list[Tensor]:
    return [parameter.detach() for parameter in model.parameters()]


def our_average(model: nn.Module) -> EMA:
    """One that has been updated, and whose model has moved on since."""
    ema = EMA(model, DECAY)
    ema.update()
    double_weights(model)
    return ema


def plain_average(model: nn.Module) -> PlainAverage:
    average = PlainAverage(model, weights_of(model))
    double_weights(model)
    return average


def our_teacher(model: nn.Module) -> Recipe:
    ema = EMA(model, DECAY)
    teacher = ema.module()
    double_weights(model)
    return Recipe(ema.update, lambda: {"weights": weights_of(teacher)})


def plain_teacher(model: nn.Module) -> Recipe:
    """An fp32 teacher is the average itself. A 16-bit one is rounded from it."""
    teacher, is_wide = weights_of(deepcopy(model)), weights_of(model)[0].itemsize == 4
    blend = recipes.lerp if is_wide else recipes.KeptCast()
    average = PlainAverage(model, weights_of(model), blend)
    double_weights(model)
    if is_wide:
        return Recipe(average.update, lambda: {"weights": average.averages})
    round_into_teacher = foreach_copy(teacher, average.averages)
    return Recipe(lambda: (average.update(), round_into_teacher()), lambda: {"weights": teacher})


def update_after_a_step(model: nn.Module, is_ours: bool) -> Recipe:
    optimizer = FusedAdamW(give_gradients(model), recipes.RATE)
    optimizer.step()
    masters = [state["master_weight"] for state in optimizer.state.values()]
    average = EMA(model, DECAY, optimizer=optimizer) if is_ours else PlainAverage(model, masters)
    optimizer.step()
    results = partial(recipes.results_of, average) if is_ours else average.results
    return Recipe(average.update, results)


def our_swap(model: nn.Module) -> Recipe:
    ema, weights = our_average(model), weights_of(model)
    with ema.swapped():
        inside = weights[0].clone()

    def run() -> None:
        with ema.swapped():
            pass

    return Recipe(run, lambda: {"copies": [inside, *weights]})


def plain_swap(model: nn.Module, keeps_backup: bool) -> Recipe:
    weights, averages = weights_of(model), plain_average(model).averages
    kept = list(map(torch.empty_like, weights)) if keeps_backup else None

    def run() -> None:
        backups = kept or list(map(torch.empty_like, weights))
        for targets, sources in ((backups, weights), (weights, averages), (weights, backups)):
            torch._foreach_copy_(targets, sources)

    return Recipe(run, lambda: {"copies": [averages[0].to(weights[0].dtype), *weights]})


def our_copy_to(model: nn.Module, into_another: bool) -> Recipe:
    ema = our_average(model)
    target = deepcopy(model) if into_another else model
    return Recipe(partial(ema.copy_to, target), lambda: {"copies": weights_of(target)})


def plain_copy_to(model: nn.Module) -> Recipe:
    """The target is an argument, so its parameters are listed at each call."""
    averages = plain_average(model).averages
    return Recipe(
        lambda: torch._foreach_copy_(list(model.parameters()), averages),
        lambda: {"copies": weights_of(model)},
    )


def our_load(model: nn.Module) -> Recipe:
    state = deepcopy(our_average(model).state_dict())
    ema = EMA(model, DECAY)
    return Recipe(partial(ema.load_state_dict, state), lambda: recipes.results_of(ema))


def load_into_a_copy(model: nn.Module) -> Recipe:
    """As torch's AveragedModel, timm and ema-pytorch load theirs."""
    network = deepcopy(model).float()
    state = deepcopy(network.state_dict())
    double_weights(network)
    results = {"averages": weights_of(network), "buffers": []}
    return Recipe(partial(network.load_state_dict, state), lambda: results)


def features(size: int) -> dict[str, tuple[dict[str, Maker], int]]:
    """For weights of that many bytes: the contenders, and the bytes moved for each parameter."""
    swaps = {
        "_foreach_copy_, a new backup": partial(plain_swap, keeps_backup=False),
        "_foreach_copy_, a backup that is kept": partial(plain_swap, keeps_backup=True),
    }
    found = {
        "Update with a teacher": (
            {OURS: our_teacher, "foreach": plain_teacher},
            12,
        ),
        "Swap in and out": ({OURS: our_swap, **swaps}, 4 + 5 * size),
        "copy_to()": (
            {OURS: partial(our_copy_to, into_another=False), "_foreach_copy_": plain_copy_to},
            4 + size,
        ),
        "copy_to(other)": (
            {OURS: partial(our_copy_to, into_another=True), "_foreach_copy_": plain_copy_to},
            4 + size,
        ),
        "load_state_dict": ({OURS: our_load, "into a second model": load_into_a_copy}, 8),
    }
    if size == 2:
        contenders = {
            OURS: partial(update_after_a_step, is_ours=True),
            "_foreach_lerp_": partial(update_after_a_step, is_ours=False),
        }
        found["Update that follows masters"] = contenders, 14
    return found


def run(options: Options) -> Iterator[Row]:
    for layout, *labels in layouts([SMALL_WITH_BUFFERS, "ResNet-50"]):
        case = cases.update(layout, with_compile=False)._replace(title="Update with buffers")
        yield from compare(case, options, *labels)
    for layout, name, label in layouts([SMALL, LARGE]):
        for title, (contenders, moved) in features(4 if label == "fp32" else 2).items():
            case = Case(title, layout, contenders, moved * cases.count_trained(layout))
            yield from compare(case, options, name, label)
