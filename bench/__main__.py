import argparse
import json
import warnings
from importlib import import_module
from pathlib import Path

import torch

from bench import chart
from bench.report import Options
from corehooks import ops
from corehooks._storage.local import LocalPath
from corehooks.cli._bench.measure import describe

SUITES = ("step", "formats", "kernels", "averages", "optimizers", "trainers", "checkpoints")
SUITES += ("dispatch", "loop", "ranks", "fallback")
PAGE = "bench/README.md"


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m bench", description=import_module("bench").__doc__
    )
    parser.add_argument(
        "--suite", action="append", choices=[*SUITES, "quality"], help="by default, all but quality"
    )
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument(
        "--quick", action="store_true", help="few rounds; no torch.compile, other libraries or 1.2B"
    )
    parser.add_argument("--only", default="", help="just the cases whose title has this text")
    parser.add_argument("--place", help="the folder or URL in which to time checkpoints")
    parser.add_argument("--json", type=Path, help="write the results here, each as it comes")
    parser.add_argument("--chart", type=Path, help="draw the chart here")
    arguments = parser.parse_args()
    if arguments.device.type == "cuda" and not torch.cuda.is_available():
        parser.error(
            f"torch {torch.__version__} sees no GPU. Leave out --device to measure the CPU, or "
            f"see {PAGE} for how to use your own torch"
        )
    warnings.simplefilter("error", ops.FallbackWarning)
    torch.manual_seed(0)
    print(machine := describe(arguments.device))
    options, rows = Options(arguments.device, arguments.quick, arguments.only, arguments.place), []
    for suite in arguments.suite or SUITES:
        for row in import_module(f"bench.{suite}").run(options):
            rows.append(row)
            if arguments.json:  # Now, as the run may be cut short.
                with LocalPath(arguments.json).replacing() as partial:
                    partial.write_text(json.dumps({"machine": machine, "results": rows}, indent=1))
    if not rows:
        parser.error(f"no case of these suites has {arguments.only!r} in its title")
    if arguments.chart:
        chart.draw(rows, machine, arguments.chart)


main()
