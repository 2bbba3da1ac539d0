"""Rebuild an average of any length from the snapshots of an EMASnapshotCallback."""

from __future__ import annotations

import argparse

from corehooks.cli._errors import reporting
from corehooks.cli._output import check_output, write_state_dict


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("directory", help="the snapshots' folder, or its URL")
    add("--sigma-rel", type=float, required=True, help="the length, as a share of the run")
    add("--iteration", type=int, help="that of a snapshot (default: the newest)")
    add("--out", required=True, help="a .pt or .safetensors file, or its URL")


def run(arguments: argparse.Namespace) -> int:
    from corehooks.ema.posthoc import reconstruct_ema

    out = check_output(arguments.out, arguments.directory)
    with reporting(ValueError, OSError):
        state = reconstruct_ema(arguments.directory, arguments.sigma_rel, arguments.iteration)
    write_state_dict(state, out, f"the average with sigma_rel {arguments.sigma_rel}")
    return 0
