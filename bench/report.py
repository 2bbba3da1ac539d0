"""What the suites share: their options, and running and printing a case."""

from collections.abc import Iterator
from typing import NamedTuple

import torch

from corehooks.cli._bench import cases
from corehooks.cli._bench.cases import Case, Row
from corehooks.cli._bench.measure import Timing, print_table


class Options(NamedTuple):
    device: torch.device
    quick: bool
    only: str
    place: str | None

    @property
    def rounds(self) -> int:
        return 7 if self.quick else 21

    @property
    def compiles(self) -> bool:
        return not self.quick


def compare(case: Case, options: Options, *labels: str) -> Iterator[Row]:
    """Runs the case if its title, with the labels, is wanted."""
    title = ", ".join([case.title, *labels])
    if options.only not in title:
        return
    rows = cases.measure(case._replace(title=title), options.device, options.rounds)
    formats = "{contender}|{ms:.3f}|{spread:.0%}|{relative:.2f}x|{share_of_bandwidth:.0%}"
    formats += "|{bytes_per_parameter:.1f}|{peak_bytes_per_parameter:.1f}"
    lines = [formats.format(**row, ms=row["seconds"] * 1e3).split("|") for row in rows]
    columns = ["Contender", "ms", "Spread", "Time / ours", "Of bandwidth", "Bytes a parameter"]
    print_table(title, [*columns, "At peak"], lines)
    yield from rows


def report(title: str, timings: dict[str, Timing]) -> list[Row]:
    """Prints the times of contenders that timed themselves. The first is ours."""
    ours = next(iter(timings.values())).seconds
    rows = [
        {"case": title, "contender": name, **timing._asdict(), "relative": timing.seconds / ours}
        for name, timing in timings.items()
    ]
    formats = "{contender}|{ms:.3f}|{spread:.0%}|{relative:.2f}x"
    lines = [formats.format(**row, ms=row["seconds"] * 1e3).split("|") for row in rows]
    print_table(title, ["Contender", "ms", "Spread", "Time / ours"], lines)
    return rows
