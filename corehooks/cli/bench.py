"""Check the kernels against plain torch, and time both on the shapes of your model."""

from __future__ import annotations

import argparse

from corehooks.cli._output import check_destination


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "model",
        nargs="*",
        metavar="MODEL",
        help="file.py:function or module:function that builds it, a save_pretrained folder, a "
        "shard index, or .safetensors, .pt or .bin files (default: GPT-2 in bf16)",
    )
    add("--device", default="cpu", help="such as cuda or cuda:1 (default: %(default)s)")
    add("--dtype", help="cast the model to float32, bfloat16 or float16")
    add("--compile", action="store_true", help="also time the same work under torch.compile")
    add("--json", metavar="FILE", help="write every contender's figures here")


def run(arguments: argparse.Namespace) -> int:
    from corehooks.cli._bench_run import benchmark  # Imports torch, which --help need not wait for.

    out = None if arguments.json is None else check_destination("--json", arguments.json)
    return benchmark(arguments, out)
