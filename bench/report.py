"""Times and memory of contenders, measured in turn."""

import gc
import itertools
import random
import statistics
import time
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeVar

import torch

Row = dict[str, Any]
T = TypeVar("T")
_SAMPLE_SECONDS = 0.02
CPU = torch.device("cpu")

BANDWIDTH = "memory bandwidth: one flat add_"
_LARGEST_FLAT = 1 << 27


class Options(NamedTuple):
    device: torch.device
    quick: bool
    only: str
    compile: bool


def _seconds(function: Callable[[], object], calls: int, device: torch.device) -> float:
    def now() -> float:
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        return time.perf_counter()

    start = now()
    for _ in range(calls):
        function()
    return (now() - start) / calls


def race(
    contenders: Mapping[str, Callable[[], object]], rounds: int, device: torch.device = CPU
) -> dict[str, Row]:
    """Each round times every contender once, in a new order, so that drift hits all alike.

    The spread is the range between the quartiles, over the median.
    """
    calls, samples = {}, {name: [] for name in contenders}
    for name, function in contenders.items():
        function()
        calls[name] = max(1, int(_SAMPLE_SECONDS / _seconds(function, 1, device)))
    shuffler = random.Random(0)
    for _ in range(rounds):
        for name in shuffler.sample(list(contenders), len(contenders)):
            samples[name].append(_seconds(contenders[name], calls[name], device))
    rows = {}
    for name, values in samples.items():
        low, median, high = statistics.quantiles(values, n=4, method="inclusive")
        rows[name] = {"seconds": median, "spread": (high - low) / median}
    return rows


def memory_of(function: Callable[[], T], device: torch.device) -> tuple[T, int, int]:
    """Its result, the bytes of tensors that it left allocated, and the most that it ever had."""
    gc.collect()  # Or an earlier case's tensors would be freed on this one's account.
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        result = function()
        after, peak = torch.cuda.memory_allocated(device), torch.cuda.max_memory_allocated(device)
        return result, after - before, peak - before
    activities = [torch.profiler.ProfilerActivity.CPU]
    with torch.profiler.profile(activities=activities, profile_memory=True) as profiler:
        result = function()
    events = [e for e in profiler.profiler.kineto_results.events() if e.name() == "[memory]"]
    events.sort(key=lambda event: event.start_ns())
    totals = list(itertools.accumulate((event.nbytes() for event in events), initial=0))
    return result, totals[-1], max(totals)


def peak_extra_bytes(function: Callable[[], object], device: torch.device) -> int:
    return memory_of(function, device)[2]


def print_table(title: str, columns: list[str], rows: list[list[str]]) -> None:
    lines = [columns, ["---"] * len(columns), *rows]
    widths = [max(len(line[index]) for line in lines) for index in range(len(columns))]
    print(f"\n### {title}\n")
    for line in lines:
        print("|", " | ".join(map(str.ljust, line, widths)), "|", flush=True)


def flat_add(moved: int, device: torch.device) -> Callable[[], None]:
    """A flat op that moves as many bytes; in several goes where it would not fit in memory."""
    goes = -(-moved // (12 * _LARGEST_FLAT))
    # Not zeros, which some hardware moves faster.
    target, other = (torch.randn(moved // (12 * goes), device=device) for _ in range(2))

    def run() -> None:
        for _ in range(goes):
            target.add_(other)

    return run


def compare(
    title: str,
    runs: Mapping[str, Callable[[], object]],
    moved: int,
    rounds: int,
    device: torch.device,
) -> list[Row]:
    """Races contenders that move so many bytes at the least. The first is ours."""
    ours, runs = next(iter(runs)), {**runs, BANDWIDTH: flat_add(moved, device)}
    times = race(runs, rounds, device)
    rows = [
        {
            "case": title,
            "contender": name,
            **time,
            "relative": time["seconds"] / times[ours]["seconds"],
            "gb_per_second": moved / time["seconds"] / 1e9,
            "share_of_bandwidth": times[BANDWIDTH]["seconds"] / time["seconds"],
            "peak_extra_bytes": peak_extra_bytes(runs[name], device),
        }
        for name, time in times.items()
    ]
    formats = "{contender}|{ms:.3f}|{spread:.0%}|{relative:.2f}x|{gb_per_second:.1f}"
    formats += "|{share_of_bandwidth:.0%}|{mb:.2f}"
    lines = [
        formats.format(**r, ms=r["seconds"] * 1e3, mb=r["peak_extra_bytes"] / 1e6) for r in rows
    ]
    columns = ["Contender", "ms", "Spread", "Time / ours", "GB/s", "Of bandwidth", "Extra MB"]
    print_table(title, columns, [line.split("|") for line in lines])
    return rows
