"""Builds, tests and measures the CUDA kernels with this Python and its torch, and no network.

It works in a copy of the sources, keeps to a time limit, and writes one JSON file.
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

import torch

ROOT = Path(__file__).resolve().parent.parent
SOURCES = ("corehooks", "csrc", "tests", "bench", "setup.py", "pyproject.toml", "README.md")
OP_TESTS = [
    "tests/ops/test_values.py",
    "tests/ops/test_stochastic.py",
    "tests/weights/test_adamw_values.py",
]
OTHER_TESTS = [
    "tests/ops/test_arguments.py",
    "tests/ops/test_backends.py",
    *(f"tests/weights/test_{name}.py" for name in ("adamw", "interrupts", "surgery")),
    *(f"tests/weights/test_{name}.py" for name in ("ema", "masters", "module", "swap_and_state")),
    *(f"tests/callbacks/test_{name}.py" for name in ("ema", "low_precision", "clip_and_stop")),
    "tests/core/test_metrics.py",
    "tests/callbacks/test_monitors.py",
    "tests/train/test_trainer.py",
    "tests/train/test_on_cards.py",
]
LIMIT_SECONDS = 8 * 60 - 20


def steps(device: str) -> dict[str, tuple[list[str], dict[str, str]]]:
    """By name, each command and its environment. Any fallback fails the tests and the benchmark."""
    python, on_gpu = sys.executable, device == "cuda"
    pytest = [python, "-m", "pytest", "-q", *(["-m", "gpu"] if on_gpu else ["-k", "native"])]
    bench = [
        python,
        "-m",
        "bench",
        "--suite=kernels",
        "--suite=step",
        "--suite=formats",
        "--quick",
        "--json=bench.json",
    ]
    plan = {
        "build": (
            [python, "setup.py", "build_ext", "--inplace"],
            {"COREHOOKS_CUDA": str(int(on_gpu))},
        ),
        "tests": ([*pytest, *OP_TESTS, *OTHER_TESTS], {}),
        "benchmark": ([*bench, f"--device={device}"], {}),
    }
    toolkit = os.pathsep.join(
        [os.environ["PATH"], f"{os.getenv('CUDA_HOME', '/usr/local/cuda')}/bin"]
    )
    if on_gpu and (sanitizer := shutil.which("compute-sanitizer", path=toolkit)):
        # Without torch's cache, each tensor is an allocation whose bounds the sanitizer knows.
        command = [sanitizer, "--error-exitcode=1", *pytest, *OP_TESTS]
        plan["compute-sanitizer"] = command, {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
    return plan


def run(command: list[str], env: dict[str, str], folder: Path, seconds: float) -> dict[str, object]:
    started = time.monotonic()
    env = {**os.environ, "COREHOOKS_BACKEND": "", "PYTHONPATH": "", **env}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen(command, cwd=folder, env=env, start_new_session=True, **pipes) as process:
        try:
            output = process.communicate(timeout=max(seconds, 1))[0]
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGKILL)
            output = process.communicate()[0] + "\nStopped at the time limit."
    passed = process.returncode == 0 and not re.search(r"\d+ skipped", output)
    return {
        "passed": passed,
        "seconds": round(time.monotonic() - started),
        "output": output[-4000:],
    }


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("gpu-check.json"))
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda", help="cpu rehearses")
    arguments = parser.parse_args()
    if arguments.device == "cuda" and not torch.cuda.is_available():
        sys.exit(f"torch {torch.__version__} sees no GPU. '--device cpu' rehearses without one.")
    deadline = time.monotonic() + LIMIT_SECONDS
    card = torch.cuda.get_device_name() if arguments.device == "cuda" else "none: a CPU rehearsal"
    plan, results = steps(arguments.device), {}
    report = {"gpu": card, "torch": torch.__version__, "sanitizer": "compute-sanitizer" in plan}
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        for name in SOURCES:
            if (ROOT / name).is_dir():
                shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns("*.so"))
            else:
                shutil.copy(ROOT / name, folder)
        for name, (command, env) in plan.items():
            results[name] = result = run(command, env, folder, deadline - time.monotonic())
            print(f"{name}: {'passed' if result['passed'] else 'FAILED'} in {result['seconds']} s")
            if not result["passed"]:
                print(result["output"])
                if name == "build":
                    break
        if (folder / "bench.json").exists():
            report["benchmark"] = json.loads((folder / "bench.json").read_text())
    report |= {"passed": all(result["passed"] for result in results.values()), "steps": results}
    arguments.out.write_text(json.dumps(report, indent=1))
    print(f"Wrote {arguments.out}")
    return 0 if report["passed"] else 1


sys.exit(main())
