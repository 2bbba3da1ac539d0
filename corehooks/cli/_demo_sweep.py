"""The demo's held-out loss against the length of the average, rebuilt after training."""

from __future__ import annotations

from collections.abc import Callable
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

from torch import nn

from corehooks import reconstruct_ema
from corehooks.cli._errors import reporting

_LENGTHS = (0.02, 0.03, 0.05, 0.075, 0.1, 0.125, 0.15, 0.2, 0.25)


def sweep(
    snapshots: Path,
    model: nn.Module,
    evaluate: Callable[[nn.Module], float],
    raw: float,
    plot: Path,
) -> None:
    losses = []
    for state in reconstruct_ema(snapshots, _LENGTHS):
        model.load_state_dict(state)
        losses.append(evaluate(model))
    print("\nsigma_rel  held-out loss")
    for length, loss in zip(_LENGTHS, losses, strict=True):
        print(f"{length:9.3f}  {loss:.4f}{'  best' * (loss == min(losses))}")
    if find_spec("matplotlib") is None:
        print("There is no plot, as that needs matplotlib. Run: pip install matplotlib")
        return
    figure = import_module("matplotlib.figure").Figure(figsize=(6, 4), layout="constrained")
    axes = figure.subplots()
    axes.plot(_LENGTHS, losses, marker="o", label="averaged weights")
    axes.axhline(raw, color="grey", linestyle="--", label="raw weights")
    axes.set(xlabel="EMA length (sigma_rel)", ylabel="Held-out loss (nats per byte)")
    axes.legend()
    with reporting(OSError, ValueError):
        figure.savefig(plot, dpi=120)
    print(f"Wrote {plot}")
