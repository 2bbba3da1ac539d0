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
KERNEL_TESTS = ["tests/ops", "tests/weights/test_adamw_values.py"]


class Step(NamedTuple):
    command: list[str]
    env: dict[str, str]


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
        # Without torch's cache, each tensor is an allocation whose bounds the sanitizer knows.
        command = [sanitizer, "--error-exitcode=1", *pytest, *KERNEL_TESTS]
        plan["compute-sanitizer"] = Step(command, {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"})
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
                return "stopped at the time limit"
            finally:
                if process.returncode is None:
                    os.killpg(process.pid, signal.SIGKILL)
    if process.returncode != 0:
        return f"failed with status {process.returncode}"
    found = re.search(r"\d+ skipped|Backend: reference", log.read_text(errors="replace"))
    return f"failed: {found[0]}" if found else "passed"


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
        passed = set(results.values()) == {"passed"}
        report = {"gpus": cards, "torch": torch.__version__, "passed": passed, "steps": results}
        (out / "report.json").write_text(json.dumps(report, indent=1))
        return passed

    with tempfile.TemporaryDirectory() as folder:
        copy_sources(Path(folder))
        for name, step in plan.items():
            write_report()
            started, log = time.monotonic(), out / f"{name}.log"
            results[name] = run(step, Path(folder), log, deadline - started)
            print(f"{name}: {results[name]}, {time.monotonic() - started:.0f} s, {log}", flush=True)
            if results[name] != "passed":
                print(*log.read_text(errors="replace").splitlines()[-40:], sep="\n", flush=True)
                if name == "build":
                    break
    return 0 if write_report() else 1


sys.exit(main())
