"""Times and memory of contenders, measured in turn."""

from __future__ import annotations

import gc
import itertools
import os
import platform
import random
import re
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import torch

from corehooks import ops

T = TypeVar("T")
CPU = torch.device("cpu")
_SAMPLE_SECONDS = 0.02


class Timing(NamedTuple):
    seconds: float
    """The median."""
    spread: float
    """The range between the quartiles, over the median."""


def now(device: torch.device) -> float:
    """The time at which the device has done all that was queued."""
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return time.perf_counter()


def race(
    contenders: Mapping[str, Callable[[], object]], rounds: int, device: torch.device = CPU
) -> dict[str, Timing]:
    """Times one call of each contender. Quick ones are called many times in a row."""
    timers = {}
    for name, function in contenders.items():
        seconds = _seconds(function, 1, device)
        if seconds < _SAMPLE_SECONDS:  # That call found the caches cold.
            seconds = _seconds(function, 1, device)
        calls = max(1, int(_SAMPLE_SECONDS / seconds))
        timers[name] = partial(_seconds, function, calls, device)
    return race_timers(timers, rounds)


def race_timers(timers: Mapping[str, Callable[[], float]], rounds: int) -> dict[str, Timing]:
    """Times the contenders against each other.

    Each round asks every timer for its seconds, in a new order, so that drift hits all alike.
    """
    samples: dict[str, list[float]] = {name: [] for name in timers}
    shuffler = random.Random(0)
    for _ in range(rounds):
        for name in shuffler.sample(list(timers), len(timers)):
            samples[name].append(timers[name]())
    timings = {}
    for name, values in samples.items():
        low, median, high = statistics.quantiles(values, n=4, method="inclusive")
        timings[name] = Timing(median, (high - low) / median)
    return timings


def _seconds(function: Callable[[], object], calls: int, device: torch.device) -> float:
    start = now(device)
    for _ in range(calls):
        function()
    return (now(device) - start) / calls


def memory_of(function: Callable[[], T], device: torch.device) -> tuple[T, int, int]:
    """The function's result, the bytes of tensors that it left allocated, and its peak."""
    gc.collect()  # Or an earlier case's tensors would be freed on this one's account.
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        result = function()
        after, peak = torch.cuda.memory_allocated(device), torch.cuda.max_memory_allocated(device)
        return result, after - before, peak - before
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # The profiler is chatty.
    activities = [torch.profiler.ProfilerActivity.CPU]
    profiler: Any = torch.profiler.profile(activities=activities, profile_memory=True)
    with profiler:
        result = function()
    events = [e for e in profiler.profiler.kineto_results.events() if e.name() == "[memory]"]
    events.sort(key=lambda event: event.start_ns())
    totals = list(itertools.accumulate((event.nbytes() for event in events), initial=0))
    return result, totals[-1], max(totals)


def free_bytes(device: torch.device) -> int:
    """The memory that this process may still take."""
    if device.type == "cuda":
        return torch.cuda.mem_get_info(device)[0]
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    if available := _find("/proc/meminfo", r"MemAvailable:\s*(\d+) kB"):
        limits.append(1024 * int(available))
    if container := _find("/sys/fs/cgroup/memory.max", r"(\d+)"):
        limits.append(int(container))
    return min(limits)


def describe(device: torch.device) -> str:
    """The hardware, our backend on it, and the versions."""
    if device.type == "cuda":
        hardware = torch.cuda.get_device_name(device)
    else:
        processor = _find("/proc/cpuinfo", r"model name\s*: (.*)") or platform.machine()
        hardware = f"{processor}, {torch.get_num_threads()} threads"
    versions = f"torch {torch.__version__}, Python {platform.python_version()}"
    return f"{hardware}, {ops.backend(device)}, {versions}"


def _find(file: str, pattern: str) -> str | None:
    path = Path(file)
    found = re.search(pattern, path.read_text()) if path.exists() else None
    return found[1] if found else None


def print_table(title: str, columns: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    """Prints a table in Markdown, with the columns lined up."""
    lines = [columns, ["---"] * len(columns), *rows]
    widths = [max(len(line[index]) for line in lines) for index in range(len(columns))]
    print(f"\n### {title}\n")
    for line in lines:
        print("|", " | ".join(map(str.ljust, line, widths)), "|", flush=True)
