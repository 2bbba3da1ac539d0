"""Write a checkpoint's raw or averaged weights as a plain state dict."""

from __future__ import annotations

import argparse
from pathlib import Path
from typing import Any

from corehooks import _checks
from corehooks.cli._errors import UsageError, reporting
from corehooks.cli._output import check_output, write_state_dict


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("checkpoint", type=Path, help="one checkpoint, or a checkpoint_dir for its newest")
    add("out", type=Path, help="a .pt or .safetensors file")
    add("--ema", nargs="?", const=0, type=int, metavar="INDEX", help="this average (default: 0)")


def run(arguments: argparse.Namespace) -> int:
    from corehooks.train import _folders
    from corehooks.train._store import Stored

    given: Path = arguments.checkpoint
    check_output(arguments.out, given)
    folder = (_folders.checkpoints_in(given) or [given])[-1]
    if not (folder / _folders.MANIFEST).exists() and folder not in _folders.checkpoints_in(
        folder.parent
    ):
        raise UsageError(f"there is no checkpoint in {given}. Name a folder like step-00000100.")
    with reporting(_folders.CheckpointError, ValueError):
        _folders.verify(folder)
        with _folders.reading(folder):
            stored = Stored(folder, rank=0)
        weights = stored.skeleton["model"]
        if arguments.ema is not None:
            average = _average(stored.skeleton["callbacks"]["callbacks"], arguments.ema)
            if strays := [name for name in average if name not in weights]:
                raise UsageError(
                    f"the model stores {_checks.some_of(strays)} in another form, which takes its "
                    "code to make. Resume the run, and save ema.model_state_dict()."
                )
            weights = {name: average.get(name, raw) for name, raw in weights.items()}
        with _folders.reading(folder):
            state = stored.read(weights, model={})
    write_state_dict(state, arguments.out)
    return 0


def _average(callbacks: dict[str, Any], index: int) -> dict[str, Any]:
    """The averages are numbered through: those of EMACallbacks, then those kept for snapshots."""
    from corehooks.weights import _ema_state

    states = [each for each in callbacks.values() if isinstance(each, dict)]
    states.sort(key=lambda each: "snapshots" in each)
    emas = [each["ema"] for each in states if "pending_steps" in each and each.get("ema")]
    for ema in emas:
        _checks.state_version("an EMA's state", ema, _ema_state.VERSION)
    averages = [(ema, int(key)) for ema in emas for key in ema["averages"]]
    if not averages:
        raise UsageError(
            "this checkpoint has no average: it had no EMACallback, or none had started."
        )
    if not 0 <= index < len(averages):
        raise UsageError(f"there is no average {index}: choose from 0 to {len(averages) - 1}.")
    return _ema_state.tensors_of(*averages[index])
