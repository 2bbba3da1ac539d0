"""The EMA update and the master copy against torch's foreach ops and other libraries."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import Tensor

from bench import peers
from bench.measure import Options, Row, compare
from bench.shapes import DTYPES, SHAPES, model_of
from corehooks import EMA, MasterWeightOptimizer, ops
from corehooks.ops._pass import Pass
from corehooks.ops._reference import COPY

DECAYS = (0.999, 0.99)
WEIGHTS = [1 - decay for decay in DECAYS]


@dataclass
class Contender:
    run: Callable[[], object]
    averages: list[list[Tensor]] = field(default_factory=list)
    copies: list[Tensor] = field(default_factory=list)


@dataclass
class Case:
    """Its first contender is ours, and the others are compared with it."""

    sources: list[Tensor]
    bytes_per_element: int
    contenders: dict[str, Contender]


def averages_of(ema: EMA, index: int = 0) -> list[Tensor]:
    return list(ema.model_state_dict(index).values())


def compiled(function: Callable[..., None], *lists: list[Tensor]) -> Callable[[], None]:
    torch.compiler.reset()
    fast = torch.compile(function, dynamic=False)
    return lambda: fast(*lists)


def cast_and_lerp(averages: list[Tensor], sources: list[Tensor]) -> None:
    torch._foreach_lerp_(averages, [source.float() for source in sources], WEIGHTS[0])


def copy_and_lerp(params: list[Tensor], averages: list[Tensor], masters: list[Tensor]) -> None:
    torch._foreach_copy_(params, masters)
    torch._foreach_lerp_(averages, masters, WEIGHTS[0])


def update(shapes: str, dtype: torch.dtype, options: Options) -> Case:
    model = model_of(SHAPES[shapes], dtype, options.device)
    ema = EMA(model, DECAYS[0])
    averages, sources = averages_of(ema), [parameter.detach() for parameter in model.parameters()]

    def mul_and_add() -> None:
        torch._foreach_mul_(averages, DECAYS[0])
        torch._foreach_add_(averages, sources, alpha=WEIGHTS[0])

    def tensor_by_tensor() -> None:
        for average, source in zip(averages, sources, strict=True):
            average.lerp_(source.float(), WEIGHTS[0])

    runs = {
        "EMA.update()": ema.update,
        "ops.ema_update_": lambda: ops.ema_update_(averages, sources, DECAYS[0]),
        "_foreach_mul_, _foreach_add_": mul_and_add,
    }
    if dtype == torch.float32:
        runs["_foreach_lerp_"] = lambda: torch._foreach_lerp_(averages, sources, WEIGHTS[0])
    else:
        runs["cast, _foreach_lerp_"] = lambda: cast_and_lerp(averages, sources)
        runs["cast, lerp_, tensor by tensor"] = tensor_by_tensor
    if shapes == "1.2B":  # It is there to show how ours scales, and the others take minutes.
        runs = {name: runs[name] for name in ("EMA.update()", "ops.ema_update_")}
    elif options.compile:
        runs["torch.compile"] = compiled(cast_and_lerp, averages, sources)
    contenders = {name: Contender(run, [averages]) for name, run in runs.items()}
    libraries = {} if options.quick or shapes == "1.2B" else peers.installed(dtype)
    for name, build in libraries.items():
        run, theirs = build(model, DECAYS[0])
        contenders[name] = Contender(run, [theirs])
    return Case(sources, 8 + dtype.itemsize, contenders)


def two_averages(device: torch.device) -> Case:
    model = model_of(SHAPES["GPT-2"], torch.float32, device)
    ema, sources = EMA(model, DECAYS), [parameter.detach() for parameter in model.parameters()]
    averages = [averages_of(ema, index) for index in range(2)]

    def two_lerps() -> None:
        for column, weight in zip(averages, WEIGHTS, strict=True):
            torch._foreach_lerp_(column, sources, weight)

    runs = {"EMA.update()": ema.update, "two _foreach_lerp_": two_lerps}
    return Case(sources, 20, {name: Contender(run, averages) for name, run in runs.items()})


def write_back(device: torch.device, with_ema: bool, compiles: bool) -> Case:
    model = model_of(SHAPES["GPT-2"], torch.bfloat16, device)
    optimizer = MasterWeightOptimizer(model.parameters(), torch.optim.SGD)
    params = [parameter.detach() for parameter in model.parameters()]
    masters = [master.detach().uniform_(1, 2) for master in optimizer.param_groups[0]["params"]]
    if not with_ema:
        runs = {
            "ops.master_copy_": lambda: ops.master_copy_(params, masters),
            "_foreach_copy_": lambda: torch._foreach_copy_(params, masters),
        }
        if compiles:
            runs["torch.compile"] = compiled(
                lambda *lists: torch._foreach_copy_(*lists), params, masters
            )
        return Case(masters, 6, {name: Contender(run, copies=params) for name, run in runs.items()})
    ema = EMA(model, DECAYS[0], optimizer=optimizer)
    averages = averages_of(ema)
    runs = {
        # What ends optimizer.step() under fused_update(), without the step itself.
        "write-back with EMA": lambda: Pass(COPY, [masters, params, averages]).run(
            weights=WEIGHTS[:1]
        ),
        "_foreach_copy_, _foreach_lerp_": lambda: copy_and_lerp(params, averages, masters),
    }
    if compiles:
        runs["torch.compile"] = compiled(copy_and_lerp, params, averages, masters)
    return Case(masters, 14, {n: Contender(run, [averages], params) for n, run in runs.items()})


def cases(options: Options) -> Iterator[tuple[str, Callable[[], Case]]]:
    device = options.device
    for shapes in SHAPES:
        for label, dtype in DTYPES.items():
            if shapes != "1.2B" or (label == "bf16" and not options.quick):
                yield f"EMA, {shapes}, {label}", partial(update, shapes, dtype, options)
    yield "Two averages, GPT-2, fp32", lambda: two_averages(device)
    yield "Master copy, GPT-2", lambda: write_back(device, False, options.compile)
    yield "Master copy with EMA, GPT-2", lambda: write_back(device, True, options.compile)


def pieces(tensor: Tensor) -> tuple[Tensor, ...]:
    """On a CPU, large temporaries cost more in page faults than the check itself."""
    return tensor.flatten().split(1 << (18 if tensor.is_cpu else 26))


def has_moved(averages: list[Tensor], sources: list[Tensor], weight: float) -> bool:
    """From 3, by a step of about 0.0015. A bf16 average can take that only in the mean."""
    errors = (
        ours.double() - (3 + weight * (theirs.double() - 3))
        for average, source in zip(averages, sources, strict=True)
        for ours, theirs in zip(pieces(average), pieces(source), strict=True)
    )
    if averages[0].dtype == torch.bfloat16:
        return abs(sum(error.sum() for error in errors)) < 1e-4 * sum(map(Tensor.numel, sources))
    return all(error.abs().max() < 1e-6 for error in errors)


def is_right(contender: Contender, sources: list[Tensor]) -> bool:
    """Sources lie in [1, 2] and averages start at 3, so each must move by a known step."""
    for tensor in (*contender.copies, *(each for column in contender.averages for each in column)):
        tensor.fill_(3)
    contender.run()
    return all(
        has_moved(column, sources, weight)
        for column, weight in zip(contender.averages, WEIGHTS, strict=False)
    ) and all(
        torch.equal(copy, source.to(copy.dtype))
        for copy, source in zip(contender.copies, sources, strict=False)
    )


@torch.no_grad()
def measure(title: str, case: Case, device: torch.device, rounds: int) -> list[Row]:
    right = {name: c.run for name, c in case.contenders.items() if is_right(c, case.sources)}
    wrong = [name for name in case.contenders if name not in right]
    if set(wrong) - set(peers.installed(case.sources[0].dtype)):
        raise SystemExit(f"{title}: wrong results from {wrong}")
    moved = case.bytes_per_element * sum(source.numel() for source in case.sources)
    rows = compare(title, right, moved, rounds, device)
    if wrong:
        print(f"\nNot timed, because their average did not move as it should: {', '.join(wrong)}.")
    return rows + [{"case": title, "contender": name, "wrong": True} for name in wrong]


def run(options: Options) -> Iterator[Row]:
    for title, build in cases(options):
        if options.only in title:
            rounds = 7 if options.quick or "1.2B" in title else 41
            yield from measure(title, build(), options.device, rounds)
