"""Builds, tests and measures the CUDA kernels with this Python and its torch, and no network.

It works in a copy of the sources, and keeps to a time limit. Each step's whole log and the report
are written as it goes, so a run that is cut short leaves all that it had found.
"""

import argparse
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import torch

ROOT = Path(__file__).resolve().parent.parent
FOLDERS = ("corehooks", "csrc", "tests", "bench", "scripts", "docs")
FILES = ("setup.py", "pyproject.toml", "README.md")
NOT_RUN, OUT_OF_TIME = "not run", "stopped at the time limit"
# Between them they launch each op, on a few thousand elements.
SANITIZED_TESTS = [
    "tests/ops/test_values.py::test_every_kernel_gives_the_bits_of_the_reference",
    "tests/ops/test_values.py"
    "::test_refresh_replaces_only_masters_that_no_longer_round_to_their_parameter",
    "tests/ops/test_values.py::test_a_sum_over_more_tensors_than_one_launch_holds",
    "tests/ops/test_values.py::test_a_flag_on_the_device_skips_any_op",
    "tests/ops/test_stochastic.py::test_alignment_and_other_rows_change_no_bit",
    "tests/weights/test_adamw_values.py::test_a_skipped_step_moves_nothing",
    "tests/weights/test_adamw_values.py"
    "::test_averages_in_the_pass_have_the_bits_of_a_step_and_an_update",
]
# It uses nothing of ours, so a sanitizer that fails on it does not work on this machine.
TRIAL = "import torch; print('Sum:', torch.ones(3, device='cuda').sum().item())"


class Step(NamedTuple):
    command: list[str]
    env: dict[str, str]
    trial: list[str] | None = None
    """A command that shows whether the machine lets the step's tool run."""


def steps(device: str, out: Path) -> dict[str, Step]:
    """Those that tell the most come first. Any fallback fails the tests and the suites."""
    python, on_gpu = sys.executable, device == "cuda"
    pytest = [python, "-m", "pytest", "-p", "tests.without_extras", "-v", "--color=no"]
    # A rehearsal takes the CPU's twins of the GPU tests, and small models.
    pytest += ["-m", "gpu"] if on_gpu else ["-m", "not gpu", "-k", "native"]
    model = [] if on_gpu else ["corehooks.cli._demo_model:ByteTransformer"]
    bench = [python, "-m", "corehooks", "bench", *model, f"--device={device}"]
    suites = [python, "-m", "bench", "--quick", f"--device={device}"]
    suites += [f"--suite={name}" for name in ("step", "kernels", "averages", "optimizers")]
    suites += [] if on_gpu else ["--only=600 x 256, bf16"]
    build = [python, "setup.py", "build_ext", "--inplace"]
    plan = {
        "build": Step(build, {"COREHOOKS_CUDA": str(int(on_gpu))}),
        "bench": Step([*bench, f"--json={out / 'bench.json'}"], {}),
        "tests": Step(pytest, {}),
        "suites": Step([*suites, f"--json={out / 'suites.json'}"], {}),
    }
    toolkit = [os.environ["PATH"], f"{os.getenv('CUDA_HOME', '/usr/local/cuda')}/bin"]
    if on_gpu and (sanitizer := shutil.which("compute-sanitizer", path=os.pathsep.join(toolkit))):
        # Our namespace is in each kernel's name. Checking torch's too would take all the time.
        tool = [sanitizer, "--error-exitcode=1", "--kernel-name", "kns=corehooks"]
        # Without torch's cache, each tensor is an allocation whose bounds the sanitizer knows.
        env = {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
        command, trial = [*tool, *pytest, *SANITIZED_TESTS], [*tool, python, "-c", TRIAL]
        plan["compute-sanitizer"] = Step(command, env, trial)
    return plan


def run(step: Step, folder: Path, log: Path, seconds: float) -> str:
    """Returns "passed", or what went wrong."""
    env = {**os.environ, "COREHOOKS_BACKEND": "", "PYTHONPATH": "", "PYTHONUNBUFFERED": "1"}
    with log.open("w") as file:
        options = {"stdout": file, "stderr": subprocess.STDOUT, "start_new_session": True}
        with subprocess.Popen(step.command, cwd=folder, env=env | step.env, **options) as process:
            try:
                process.wait(max(seconds, 0))
            except subprocess.TimeoutExpired:
                return OUT_OF_TIME
            finally:
                if process.returncode is None:
                    os.killpg(process.pid, signal.SIGKILL)
    if process.returncode != 0:
        return f"failed with status {process.returncode}"
    found = re.search(r"\d+ skipped|Backend: reference", log.read_text(errors="replace"))
    return f"failed: {found[0]}" if found else "passed"


def run_if_allowed(step: Step, folder: Path, log: Path, deadline: float) -> str:
    """As `run`, or "not run" if the step's trial fails. The log then has the tool's reason."""
    if step.trial:
        result = run(Step(step.trial, step.env), folder, log, deadline - time.monotonic())
        if result == OUT_OF_TIME:
            return result
        if result != "passed" or "Sum: 3" not in log.read_text(errors="replace"):
            return NOT_RUN
    return run(step, folder, log, deadline - time.monotonic())


def copy_sources(folder: Path) -> None:
    for name in FOLDERS:
        shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns("*.so"))
    for name in FILES:
        shutil.copy(ROOT / name, folder)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("gpu-check"), help="a folder")
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda", help="cpu rehearses")
    parser.add_argument("--minutes", type=float, default=9, help="the limit (default: 9)")
    arguments = parser.parse_args()
    on_gpu, out = arguments.device == "cuda", arguments.out.resolve()
    if on_gpu and not torch.cuda.is_available():
        sys.exit(f"torch {torch.__version__} sees no GPU. '--device cpu' rehearses without one.")
    deadline, plan = time.monotonic() + 60 * arguments.minutes, steps(arguments.device, out)
    cards = list(map(torch.cuda.get_device_name, range(torch.cuda.device_count() * on_gpu)))
    results = dict.fromkeys(plan, "not finished")
    out.mkdir(parents=True, exist_ok=True)

    def write_report() -> bool:
        passed = set(results.values()) <= {"passed", NOT_RUN}
        report = {"gpus": cards, "torch": torch.__version__, "passed": passed, "steps": results}
        (out / "report.json").write_text(json.dumps(report, indent=1))
        return passed

    with tempfile.TemporaryDirectory() as folder:
        copy_sources(Path(folder))
        for name, step in plan.items():
            write_report()
            started, log = time.monotonic(), out / f"{name}.log"
            results[name] = run_if_allowed(step, Path(folder), log, deadline)
            print(f"{name}: {results[name]}, {time.monotonic() - started:.0f} s, {log}", flush=True)
            if results[name] != "passed":
                print(*log.read_text(errors="replace").splitlines()[-40:], sep="\n", flush=True)
                if name == "build":
                    break
    return 0 if write_report() else 1


if __name__ == "__main__":
    sys.exit(main())
