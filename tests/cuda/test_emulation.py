"""Runs the op tests on the real CUDA source, compiled for the host with ASan and UBSan."""

import subprocess
import sysconfig
from pathlib import Path

import pytest
import torch

from tests.helpers import ROOT, python

HERE = Path(__file__).parent
TORCH = Path(torch.__file__).parent


def runtime_library(name):
    return subprocess.check_output(["g++", f"-print-file-name={name}"], text=True).strip()


@pytest.mark.slow
def test_every_block_and_thread_under_the_sanitizers(tmp_path):
    library = tmp_path / "emulator.so"
    flags = "-std=c++17 -O1 -g1 -shared -fPIC -ffp-contract=off -fno-strict-aliasing -DUSE_CUDA"
    flags += " -fsanitize=address,undefined -fno-sanitize-recover=all"
    flags += " -DTORCH_TARGET_VERSION=0x020a000000000000"
    folders = HERE / "stand_in", ROOT / "csrc", TORCH / "include", sysconfig.get_path("include")
    sources = [HERE / "emulator.cpp", *(ROOT / "csrc/engine").glob("*.cpp")]
    link = [f"-L{TORCH / 'lib'}", "-ltorch_cpu", "-o", library]
    subprocess.run(
        ["g++", *flags.split(), *(f"-I{each}" for each in folders), *sources, *link], check=True
    )
    cases = ["tests/ops/test_values.py", "tests/ops/test_arguments.py", HERE / "launch_cases.py"]
    cases += ["tests/ops/test_stochastic.py", "tests/weights/test_adamw_values.py"]
    result = python(
        *["-m", "pytest", "-q", "-x", "--capture=sys", "-p", "no:cacheprovider", *cases],
        cwd=ROOT,
        COREHOOKS_TEST_EMULATOR=str(library),
        # ASan must come first, and needs libstdc++ loaded to intercept exceptions.
        LD_PRELOAD=f"{runtime_library('libasan.so')} {runtime_library('libstdc++.so')}",
        ASAN_OPTIONS="detect_leaks=0:detect_stack_use_after_return=1:alloc_dealloc_mismatch=0",
    )
    assert " passed" in result.stdout
    assert "skipped" not in result.stdout
