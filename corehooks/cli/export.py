"""Write a checkpoint's scored, raw or averaged weights as a plain state dict."""

from __future__ import annotations

import argparse

from corehooks.cli._errors import UsageError, reporting
from corehooks.cli._output import check_output, write_state_dict


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "checkpoint",
        help="a path or URL: one of any trainer, or a folder of them for its newest",
    )
    add("out", help="a .pt or .safetensors file, or its URL")
    add("--ema", nargs="?", const=0, type=int, metavar="INDEX", help="this average (default: 0)")
    add("--raw", action="store_true", help="the raw weights, and not those that were scored")
    add("--masters", action="store_true", help="the fp32 masters of the raw weights")
    add("--dtype", help="cast to float32, bfloat16, float16 or float64")


def run(arguments: argparse.Namespace) -> int:
    from corehooks import CheckpointError
    from corehooks._checkpoint.export.weights import export

    out = check_output(arguments.out, arguments.checkpoint)
    if arguments.ema is not None and arguments.ema < 0:
        raise UsageError(f"there is no average {arguments.ema}: they are numbered from 0.")
    with reporting(CheckpointError, ValueError):
        options = {"raw": arguments.raw, "masters": arguments.masters, "dtype": arguments.dtype}
        state, which = export(arguments.checkpoint, arguments.ema, **options)
    write_state_dict(state, out, which)
    return 0
