"""Each way to step beyond the steady one, beside what users would write for it."""

import itertools
import random
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from bench.report import Options, compare
from bench.shapes import LARGE, SMALL, layouts
from corehooks import EMA, CombinedOptimizer, FusedAdamW, MasterWeightOptimizer
from corehooks.cli._bench import cases, recipes
from corehooks.cli._bench.cases import OURS, Maker, Row
from corehooks.cli._bench.models import give_gradients
from corehooks.cli._bench.recipes import DECAY, MAX_NORM, RATE, Recipe, our_step, plain_step

TORCHS = "fused AdamW"


def layer_wise(parameters: Iterable[Tensor]) -> list[dict[str, Any]]:
    return [{"params": [p], "lr": RATE * 0.999**index} for index, p in enumerate(parameters)]


def two_groups(parameters: Iterable[Tensor]) -> list[dict[str, Any]]:
    listed = list(parameters)
    return [{"params": listed[::2]}, {"params": listed[1::2], "weight_decay": 0}]


def clip_grad_norm(optimizer: object, stepped: list[Tensor]) -> None:
    nn.utils.clip_grad_norm_(stepped, MAX_NORM, foreach=True)


def with_changing_gradients(model: nn.Module, make: Maker) -> Recipe:
    """Another half of the parameters has a gradient in each step, as with experts."""
    recipe, parameters, draw = make(model), list(model.parameters()), random.Random(0)
    halves = [[p.grad if draw.random() < 0.5 else None for p in parameters] for _ in range(17)]
    # The first step gives all their state, which they soon have in a real run.
    choices = itertools.chain([[p.grad for p in parameters]], itertools.cycle(halves))

    def run() -> None:
        for parameter, gradient in zip(parameters, next(choices), strict=True):
            parameter.grad = gradient
        recipe.run()

    return recipe._replace(run=run)


def twice(model: nn.Module, make: Maker) -> Recipe:
    recipe = make(model)
    return recipe._replace(run=lambda: (recipe.run(), recipe.run()))


def our_loop(model: nn.Module, fuses: bool, update_every: int = 1) -> Recipe:
    parameters, steps = give_gradients(model), itertools.count()
    optimizer = FusedAdamW(parameters, RATE, max_grad_norm=MAX_NORM)
    ema = EMA(model, DECAY, optimizer=optimizer)

    def run() -> None:
        if next(steps) % update_every:
            optimizer.step()
        elif fuses:
            with ema.fused_update():
                optimizer.step()
        else:
            optimizer.step()
            ema.update()

    return Recipe(
        run, lambda: {"weights": parameters, **recipes.results_of(ema)}, waits_for_last_run=fuses
    )


def master_weight_optimizer(model: nn.Module) -> Recipe:
    optimizer = MasterWeightOptimizer(model.parameters(), torch.optim.AdamW, lr=RATE, fused=True)
    recipe = recipes.fused_step(model, optimizer)

    def run() -> None:
        clip_grad_norm(optimizer, optimizer.param_groups[0]["params"])
        recipe.run()

    return recipe._replace(run=run)


def combined(model: nn.Module) -> Recipe:
    parts = [FusedAdamW([group], RATE) for group in two_groups(model.parameters())]
    return recipes.fused_step(model, CombinedOptimizer(parts, max_grad_norm=MAX_NORM))


def sharded(model: nn.Module, make: Maker) -> Recipe:
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor import DTensor, Shard

    mesh = init_device_mesh(next(model.parameters()).device.type, (1,))
    for module in model.modules():
        for name, parameter in module.named_parameters(recurse=False):
            shard = DTensor.from_local(parameter.detach(), mesh, [Shard(0)])
            module.register_parameter(name, nn.Parameter(shard))
    return make(model)


@contextmanager
def one_rank(device: torch.device) -> Iterator[None]:
    backend = "nccl" if device.type == "cuda" else "gloo"
    dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
    try:
        yield
    finally:
        dist.destroy_process_group()


def around(wrapper: Any, ours: Maker, theirs: Maker) -> dict[str, Maker]:
    return {OURS: partial(wrapper, make=ours), TORCHS: partial(wrapper, make=theirs)}


def features(label: str) -> dict[str, tuple[dict[str, Maker], float]]:
    """For weights of that dtype: the contenders, and the bytes moved over those of one step."""
    found = {
        "A group for each tensor": (
            {
                OURS: partial(our_step, grouped=layer_wise),
                TORCHS: partial(plain_step, grouped=layer_wise),
            },
            1,
        ),
        "An update in every second step": (
            around(
                twice,
                partial(our_loop, fuses=True, update_every=2),
                partial(plain_step, update_every=2),
            ),
            1.8,
        ),
        "Step, then update": ({OURS: partial(our_loop, fuses=False), TORCHS: plain_step}, 1.1),
        "CombinedOptimizer": ({OURS: combined, TORCHS: partial(plain_step, grouped=two_groups)}, 1),
    }
    if label == "fp32":
        found["Changing gradients"] = around(with_changing_gradients, our_step, plain_step), 0.65
    else:
        theirs = partial(plain_step, clip=clip_grad_norm)
        found["MasterWeightOptimizer"] = {OURS: master_weight_optimizer, TORCHS: theirs}, 1
    return found


def run(options: Options) -> Iterator[Row]:
    for layout, name, label in layouts([SMALL, LARGE]):
        step = cases.step(layout, with_compile=False)
        for title, (contenders, steps) in features(label).items():
            case = step._replace(title=title, contenders=contenders, moved=int(steps * step.moved))
            yield from compare(case, options, name, label)
    with one_rank(options.device):  # Last, as importing DTensor gives every later call more to do.
        for layout, *labels in layouts([SMALL, LARGE], "fp32"):
            contenders = around(sharded, our_step, partial(plain_step, clip=clip_grad_norm))
            step = cases.step(layout, False)._replace(
                title="Step of DTensors", contenders=contenders
            )
            yield from compare(step, options, *labels)
            theirs = partial(recipes.plain_update, blend=recipes.lerp)
            contenders = {
                OURS: partial(sharded, make=recipes.our_update),
                "_foreach_lerp_": partial(sharded, make=theirs),
            }
            update = cases.update(layout, False)
            update = update._replace(title="Update of DTensors", contenders=contenders)
            yield from compare(update, options, *labels)
