"""The EMA's update, the master copy and the optimizer step: ours, and in plain torch."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from corehooks import EMA, FusedAdamW, ops
from corehooks.cli._bench.models import filled, give_gradients, trained

DECAY, MAX_NORM = 0.999, 1.0
RATE = 0.05  # More than bf16's last place on these weights, so that a missing step shows.
Results = Mapping[str, list[Tensor]]
Grouping = Callable[[Iterable[Tensor]], list[Any]]
Blend = Callable[[list[Tensor], list[Tensor]], object]


class Recipe(NamedTuple):
    """One way to do a job, set up on a model of its own."""

    run: Callable[[], object]
    results: Callable[[], Results]
    """The tensors that it has written, by what they are."""
    is_stochastic: bool = False
    """Whether its averages follow weights that were rounded by chance."""
    waits_for_last_run: bool = False
    """Whether a run begins by reading a flag that the last one set on the device."""


def widened(tensor: Tensor) -> Tensor:
    """A copy in fp32, or in fp64 if it is that already."""
    return tensor.detach().to(torch.promote_types(tensor.dtype, torch.float32), copy=True)


def by_dtype(
    targets: Iterable[Tensor], sources: Iterable[Tensor]
) -> list[tuple[list[Tensor], list[Tensor]]]:
    """Splits two lists, since a foreach op launches once only for lists of one dtype."""
    groups: dict[object, tuple[list[Tensor], list[Tensor]]] = {}
    for target, source in zip(targets, sources, strict=True):
        own = groups.setdefault((target.dtype, source.dtype), ([], []))
        own[0].append(target.detach())
        own[1].append(source.detach())
    return list(groups.values())


def foreach_copy(targets: Iterable[Tensor], sources: Iterable[Tensor]) -> Callable[[], None]:
    groups = by_dtype(targets, sources)

    def run() -> None:
        for group in groups:
            torch._foreach_copy_(*group)

    return run


def lerp(averages: list[Tensor], sources: list[Tensor]) -> None:
    if sources[0].dtype != averages[0].dtype:
        sources = [source.float() for source in sources]
    torch._foreach_lerp_(averages, sources, 1 - DECAY)


def mul_and_add(averages: list[Tensor], sources: list[Tensor]) -> None:
    torch._foreach_mul_(averages, DECAY)
    torch._foreach_add_(averages, sources, alpha=1 - DECAY)


def lerp_each(averages: list[Tensor], sources: list[Tensor]) -> None:
    """Updates the averages one tensor at a time.

    Its casts are freed one by one, so they stay in the cache.
    """
    for average, source in zip(averages, sources, strict=True):
        average.lerp_(source.to(average.dtype), 1 - DECAY)


class KeptCast:
    """Casts into memory that it keeps, which spares a CPU the page faults of new memory."""

    def __init__(self) -> None:
        self._wide: dict[int, list[Tensor]] = {}

    def __call__(self, averages: list[Tensor], sources: list[Tensor]) -> None:
        if id(averages) not in self._wide:
            self._wide[id(averages)] = list(map(torch.empty_like, averages))
        torch._foreach_copy_(self._wide[id(averages)], sources)
        lerp(averages, self._wide[id(averages)])


class PlainAverage:
    """An EMA as users write it: fp32 averages of the sources, and copies of the buffers."""

    def __init__(self, model: nn.Module, sources: list[Tensor], blend: Blend = lerp) -> None:
        self.averages = list(map(widened, sources))
        self.buffers = [buffer.clone() for buffer in model.buffers()]
        self.copy_buffers = foreach_copy(self.buffers, model.buffers())
        self._groups, self._blend = by_dtype(self.averages, sources), blend

    def update(self) -> None:
        for averages, sources in self._groups:
            self._blend(averages, sources)
        self.copy_buffers()

    def results(self) -> Results:
        return {"averages": self.averages, "buffers": self.buffers}


def results_of(ema: EMA) -> Results:
    state = ema.state_dict()
    return {"averages": [*state["averages"]["0"].values()], "buffers": [*state["buffers"].values()]}


@torch.no_grad()
def double_weights(model: nn.Module) -> None:
    """Moves the model away from an average that has just started as its copy."""
    for tensor in (*trained(model.parameters()), *model.buffers()):
        tensor.add_(tensor)


def our_update(model: nn.Module) -> Recipe:
    ema = EMA(model, DECAY)
    double_weights(model)
    return Recipe(ema.update, lambda: results_of(ema))


def plain_update(model: nn.Module, blend: Blend) -> Recipe:
    average = PlainAverage(model, trained(model.parameters()), blend)
    double_weights(model)
    return Recipe(average.update, average.results)


def weights_and_masters(model: nn.Module) -> tuple[list[Tensor], list[Tensor]]:
    """16-bit weights, which are bf16 if the model's are wider, and masters with other values."""
    parameters = [each.detach() for each in trained(model.parameters())]
    weights = [each if each.itemsize == 2 else each.bfloat16() for each in parameters]
    masters = [torch.empty_like(each, dtype=torch.float32) for each in weights]
    return weights, [filled(master, -1 - seed) for seed, master in enumerate(masters)]


def our_copy(model: nn.Module) -> Recipe:
    weights, masters = weights_and_masters(model)
    return Recipe(lambda: ops.master_copy_(weights, masters), lambda: {"copies": weights})


def plain_copy(model: nn.Module) -> Recipe:
    weights, masters = weights_and_masters(model)
    return Recipe(foreach_copy(weights, masters), lambda: {"copies": weights})


def step_results(optimizer: torch.optim.Optimizer, stepped: list[Tensor]) -> Results:
    states = [optimizer.state[each] for each in stepped if optimizer.state.get(each)]
    return {name: [state[name] for state in states] for name in ("exp_avg", "exp_avg_sq")}


def our_step(model: nn.Module, grouped: Grouping = list, **options: Any) -> Recipe:
    optimizer = FusedAdamW(grouped(model.parameters()), RATE, max_grad_norm=MAX_NORM, **options)
    return fused_step(model, optimizer)._replace(
        is_stochastic=not options.get("master_weights", True)
    )


def fused_step(model: nn.Module, optimizer: torch.optim.Optimizer) -> Recipe:
    parameters = give_gradients(model)
    ema = EMA(model, DECAY, optimizer=optimizer)

    def run() -> None:
        with ema.fused_update():
            optimizer.step()

    def results() -> Results:
        return {"weights": parameters, **step_results(optimizer, parameters), **results_of(ema)}

    return Recipe(run, results, waits_for_last_run=True)


def our_16_bit_step(model: nn.Module) -> Recipe:
    needs_masters = any(each.dtype == torch.float16 for each in trained(model.parameters()))
    return our_step(model, moment_dtype=torch.bfloat16, master_weights=needs_masters)


class PlainMasters:
    """fp32 masters of the 16-bit parameters, with gradients of their own."""

    def __init__(self, parameters: list[Tensor]) -> None:
        self.stepped = [widened(each) if each.itemsize == 2 else each for each in parameters]
        pairs = [(p, m) for p, m in zip(parameters, self.stepped, strict=True) if p is not m]
        for _, master in pairs:
            master.grad = torch.empty_like(master)
        lows, masters = [low for low, _ in pairs], [master for _, master in pairs]
        self.upcast = foreach_copy(gradients_of(masters), gradients_of(lows))
        self.write_back = foreach_copy(lows, masters)


def gradients_of(tensors: Iterable[Tensor]) -> list[Tensor]:
    return [tensor.grad for tensor in tensors if tensor.grad is not None]


def clip_in_the_step(optimizer: Any, stepped: list[Tensor]) -> None:
    """Clips through the `grad_scale` of torch's fused AdamW, the quickest plain way."""
    norm = torch.linalg.vector_norm(torch.stack(torch._foreach_norm(gradients_of(stepped))))
    optimizer.grad_scale = ((norm + 1e-6) / MAX_NORM).clamp(min=1).float()


def plain_step(
    model: nn.Module,
    grouped: Grouping = list,
    clip: Callable[[Any, list[Tensor]], object] = clip_in_the_step,
    update_every: int = 1,
) -> Recipe:
    parameters = give_gradients(model)
    masters = PlainMasters(parameters)
    optimizer = torch.optim.AdamW(grouped(masters.stepped), RATE, fused=True)
    average, steps = PlainAverage(model, masters.stepped), itertools.count()

    def run() -> None:
        masters.upcast()
        clip(optimizer, masters.stepped)
        optimizer.step()
        masters.write_back()
        if next(steps) % update_every == 0:
            average.update()

    def results() -> Results:
        state = step_results(optimizer, masters.stepped)
        return {"weights": parameters, **state, **average.results()}

    return Recipe(run, results)
