"""Train a small byte-level transformer, and compare its raw and averaged weights."""

from __future__ import annotations

import argparse
from pathlib import Path

from corehooks.cli._errors import UsageError
from corehooks.cli._output import check_destination


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("text_file", nargs="?", type=Path, help="by default, the documentation inside Python")
    add("--steps", type=_positive, default=600, help="optimizer steps (default: %(default)s)")
    add("--sweep", action="store_true", help="end with held-out loss against EMA length")
    add("--plot", type=Path, default=Path("sweep.png"), help="its plot (default: %(default)s)")
    add("--wandb", action="store_true", help="log to Weights & Biases; WANDB_MODE=offline works")
    add(
        "--profile",
        nargs="?",
        const=Path("trace.json"),
        type=Path,
        metavar="FILE",
        help="write a Chrome trace of three steps (default: %(const)s)",
    )
    add("--checkpoint-dir", type=Path, help="save here, and resume from here")
    add("--fsdp", action="store_true", help="under torchrun, shard with FSDP2 instead of using DDP")


def run(arguments: argparse.Namespace) -> int:
    from corehooks.cli._demo_run import train  # Imports torch, which --help need not wait for.

    # `--profile notes.txt` could be meant as the text to train on, and would overwrite it.
    if arguments.profile and arguments.profile.suffix != ".json":
        raise UsageError(f"--profile writes a .json file. Name {arguments.profile} before it.")
    for name, wanted in (("profile", arguments.profile), ("plot", arguments.sweep)):
        if wanted:
            setattr(arguments, name, check_destination(f"--{name}", getattr(arguments, name)))
    if arguments.checkpoint_dir:
        arguments.checkpoint_dir = check_destination(
            "--checkpoint-dir", arguments.checkpoint_dir / "x"
        ).parent
    train(arguments)
    return 0
