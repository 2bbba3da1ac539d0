"""The README's chart: how long others take, in multiples of our time."""

import re
from pathlib import Path

from corehooks.cli._bench.cases import COMPILED, Row

_CASES = {
    "Step, GPT-2, bf16": "Optimizer step, bf16, GPT-2",
    "Step, GPT-2, fp32": "Optimizer step, fp32, GPT-2",
    "Step, 16-bit state, GPT-2, bf16": "Step with 16-bit state, GPT-2",
    "EMA update, GPT-2, bf16": "EMA of bf16 weights, GPT-2",
    "EMA update, GPT-2, fp32": "EMA of fp32 weights, GPT-2",
    "EMA update, LoRA, fp32": "EMA of 448 fp32 LoRA tensors",
    "Master copy, GPT-2": "Master copy, GPT-2",
}
_SERIES = {"corehooks": "#1b6ca8", "best plain torch": "#e08e0b", "torch.compile": "#8a8f98"}


def draw(rows: list[Row], machine: str, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 4.4), layout="constrained")
    axes = figure.subplots()
    times = {
        label: {
            r["contender"]: r["relative"] for r in rows if r["case"] == case and "relative" in r
        }
        for case, label in _CASES.items()
    }
    times = {label: found for label, found in times.items() if found}
    for place, found in enumerate(times.values()):
        eager = min(time for name, time in found.items() if re.search("foreach|lerp_|AdamW", name))
        bars = zip(_SERIES.items(), (1, eager, found.get(COMPILED)), strict=True)
        for offset, ((name, colour), time) in enumerate(bars, -1):
            if time is not None:
                label = name if place == 0 else None
                bar = axes.barh(place + 0.27 * offset, time, 0.25, color=colour, label=label)
                axes.bar_label(bar, fmt="%.2f", padding=3, fontsize=8)
    axes.set_yticks(range(len(times)), list(times))
    axes.invert_yaxis()
    axes.set_xlabel("Time, as a multiple of corehooks's (shorter is faster)")
    axes.set_title(machine, fontsize=10)
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside lower center", ncols=3, frameon=False)
    figure.savefig(path, dpi=110)
