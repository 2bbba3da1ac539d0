"""The EMA update and the master copy against torch's foreach ops and other libraries."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import torch
from torch import Tensor

from bench import peers
from bench.measure import Row, peak_extra_bytes, print_table, race
from bench.shapes import SHAPES, model_of
from corehooks import EMA, MasterWeightOptimizer, ops

DECAYS = (0.999, 0.99)
WEIGHTS = [1 - decay for decay in DECAYS]
LIMIT = "limit: one flat add_"
_LARGEST_FLAT = 1 << 27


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


def update(shapes: str, dtype: torch.dtype, device: torch.device, thorough: bool) -> Case:
    model = model_of(SHAPES[shapes], dtype, device)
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
    if thorough:
        runs["torch.compile"] = compiled(cast_and_lerp, averages, sources)
    contenders = {name: Contender(run, [averages]) for name, run in runs.items()}
    for name, build in peers.installed().items() if thorough else ():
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


def write_back(device: torch.device, with_ema: bool, thorough: bool) -> Case:
    model = model_of(SHAPES["GPT-2"], torch.bfloat16, device)
    optimizer = MasterWeightOptimizer(model.parameters(), torch.optim.SGD)
    params = [parameter.detach() for parameter in model.parameters()]
    masters = [master.detach().uniform_(1, 2) for master in optimizer.param_groups[0]["params"]]
    if not with_ema:
        runs = {
            "ops.master_copy_": lambda: ops.master_copy_(params, masters),
            "_foreach_copy_": lambda: torch._foreach_copy_(params, masters),
        }
        if thorough:
            runs["torch.compile"] = compiled(
                lambda *lists: torch._foreach_copy_(*lists), params, masters
            )
        return Case(masters, 6, {name: Contender(run, copies=params) for name, run in runs.items()})
    ema = EMA(model, DECAYS[0], optimizer=optimizer)
    averages = averages_of(ema)
    runs = {
        # What ends optimizer.step() under fused_update(), without the step itself.
        "write-back with EMA": lambda: ema._update(1, write_back=optimizer),
        "_foreach_copy_, _foreach_lerp_": lambda: copy_and_lerp(params, averages, masters),
    }
    if thorough:
        runs["torch.compile"] = compiled(copy_and_lerp, params, averages, masters)
    return Case(masters, 14, {n: Contender(run, [averages], params) for n, run in runs.items()})


def cases(device: torch.device, quick: bool) -> Iterator[tuple[str, Callable[[], Case]]]:
    for shapes in SHAPES:
        for label, dtype in (("fp32", torch.float32), ("bf16", torch.bfloat16)):
            huge = shapes == "1.2B"
            if not huge or (label == "bf16" and not quick):
                arguments = shapes, dtype, device, not quick and not huge
                yield f"EMA, {shapes}, {label}", lambda arguments=arguments: update(*arguments)
    yield "Two averages, GPT-2, fp32", lambda: two_averages(device)
    yield "Master copy, GPT-2", lambda: write_back(device, False, not quick)
    yield "Master copy with EMA, GPT-2", lambda: write_back(device, True, not quick)


def pieces(tensor: Tensor) -> tuple[Tensor, ...]:
    """On a CPU, large temporaries cost more in page faults than the check itself."""
    return tensor.flatten().split(1 << (18 if tensor.is_cpu else 26))


def is_right(contender: Contender, sources: list[Tensor]) -> bool:
    """Sources lie in [1, 2] and averages start at 3, so every element must move by a known step."""
    for tensor in (*contender.copies, *(each for column in contender.averages for each in column)):
        tensor.fill_(3)
    contender.run()
    return all(
        (ours.double() - (3 + weight * (theirs.double() - 3))).abs().max() < 1e-6
        for column, weight in zip(contender.averages, WEIGHTS, strict=False)
        for average, source in zip(column, sources, strict=True)
        for ours, theirs in zip(pieces(average), pieces(source), strict=True)
    ) and all(
        torch.equal(copy, source.to(copy.dtype))
        for copy, source in zip(contender.copies, sources, strict=False)
    )


def limit(moved: int, device: torch.device) -> Callable[[], None]:
    """A flat op that moves as many bytes; in several goes where it would not fit in memory."""
    goes = -(-moved // (12 * _LARGEST_FLAT))
    target, other = (torch.zeros(moved // (12 * goes), device=device) for _ in range(2))

    def run() -> None:
        for _ in range(goes):
            target.add_(other)

    return run


@torch.no_grad()
def measure(title: str, case: Case, device: torch.device, rounds: int) -> list[Row]:
    ours = next(iter(case.contenders))
    right = {name: c.run for name, c in case.contenders.items() if is_right(c, case.sources)}
    wrong = [name for name in case.contenders if name not in right]
    if set(wrong) - set(peers.installed()):
        raise SystemExit(f"{title}: wrong results from {wrong}")
    moved = case.bytes_per_element * sum(source.numel() for source in case.sources)
    runs = {**right, LIMIT: limit(moved, device)}
    times = race(runs, rounds, device)
    rows = [
        {
            "case": title,
            "contender": name,
            **time,
            "relative": time["seconds"] / times[ours]["seconds"],
            "gb_per_second": moved / time["seconds"] / 1e9,
            "share_of_limit": times[LIMIT]["seconds"] / time["seconds"],
            "peak_extra_bytes": peak_extra_bytes(runs[name], device),
        }
        for name, time in times.items()
    ]
    formats = "{contender}|{ms:.3f}|{spread:.0%}|{relative:.2f}x|{gb_per_second:.1f}"
    formats += "|{share_of_limit:.0%}|{mb:.0f}"
    lines = [
        formats.format(**r, ms=r["seconds"] * 1e3, mb=r["peak_extra_bytes"] / 1e6) for r in rows
    ]
    columns = ["Contender", "ms", "Spread", "Time / ours", "GB/s", "Of the limit", "Extra MB"]
    print_table(title, columns, [line.split("|") for line in lines])
    if wrong:
        print(f"\nNot timed, because their average did not move as it should: {', '.join(wrong)}.")
    return rows + [{"case": title, "contender": name, "wrong": True} for name in wrong]


def run(device: torch.device, quick: bool, only: str) -> list[Row]:
    return [
        row
        for title, build in cases(device, quick)
        if only in title
        for row in measure(title, build(), device, 7 if quick or "1.2B" in title else 41)
    ]
