"""The command line. Each command's module has `add_arguments` and `run`."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Sequence

from corehooks import __version__
from corehooks.cli import bench, check, demo, export, info, posthoc
from corehooks.cli._errors import UsageError

__all__ = ["main"]


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="corehooks")
    parser.add_argument("--version", action="version", version=f"corehooks {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    for module in (demo, info, bench, check, export, posthoc):
        name = module.__name__.rpartition(".")[2]
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        module.add_arguments(command)
        command.set_defaults(run=module.run)
    parsed = parser.parse_args(arguments)
    try:
        return int(parsed.run(parsed))
    except UsageError as error:
        print(f"corehooks {parsed.command}: {error}", file=sys.stderr)
        return 2
