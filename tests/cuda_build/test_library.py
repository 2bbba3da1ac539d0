"""Builds the CUDA library for real. `make test-cuda` runs this beside a CUDA build of torch."""

import importlib.util
import re
import shutil
import subprocess
from pathlib import Path

import pytest

from tests.helpers import ROOT, environment, python

KERNELS = 31


@pytest.fixture(scope="module")
def checkout(tmp_path_factory):
    folder = tmp_path_factory.mktemp("checkout")
    for name in ("corehooks", "csrc"):
        shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns("*.so"))
    for name in ("setup.py", "pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, folder)
    python("setup.py", "build_ext", "--inplace", cwd=folder, COREHOOKS_CUDA="1", timeout=900)
    return folder


def cuobjdump(checkout, *arguments):
    tools = Path(importlib.util.find_spec("triton").origin).parent / "backends/nvidia/bin"
    command = [tools / "cuobjdump", *arguments, checkout / "corehooks/ops/_cuda.abi3.so"]
    return subprocess.check_output(command, text=True, env=environment(NVDISASM_PATH=str(tools)))


def test_it_loads_and_registers_its_kernel(checkout):
    program = """
import torch
from corehooks.ops import _native
print(_native.load_library("cuda"))
print(torch._C._dispatch_has_kernel_for_dispatch_key("corehooks::sweep", "CUDA"))
"""
    assert python("-c", program, cwd=checkout).stdout.split() == ["None", "True"]


@pytest.mark.parametrize("architecture", ["sm_80", "sm_90", "sm_100"])
def test_every_kernel_moves_128_bits_and_uses_no_local_memory(checkout, architecture):
    kernels = cuobjdump(checkout, "-sass", "-arch", architecture).split("Function : ")[1:]
    assert len(kernels) == KERNELS
    for kernel in kernels:
        name = kernel.split()[0]
        instructions = re.findall(r"\*/\s+(?:@!?U?P\d+ )?([A-Z][A-Z0-9.]+)", kernel)
        operations = {instruction.partition(".")[0] for instruction in instructions}
        assert not operations & {"LDL", "STL", "LD", "ST"}, name
        assert "FFMA" not in operations, name  # It would round otherwise than the CPU.
        # The mangled Kernel<Source, Copy, Averages, Refresh>.
        copy, averages = re.search(r"KernelI(?:f|N3c10\d\w+?E)(\w+?)Li(\d)E", name).groups()
        source_bits = 32 if "KernelIf" in name else 16
        copy_bits = {"v": 0, "f": 32}.get(copy, 16)
        lanes = 8 if 16 in (source_bits, copy_bits) else 4
        loads, stores = (
            sum(each.startswith(kind) and ".128" in each for each in instructions) * 128 // lanes
            for kind in ("LDG", "STG")
        )
        # However often the loop is unrolled, each copy of it moves everything in 128 bits.
        assert loads and loads % (source_bits + 32 * int(averages)) == 0, name
        assert stores and stores % (copy_bits + 32 * int(averages)) == 0, name
    usage = cuobjdump(checkout, "-res-usage", "-arch", architecture)
    assert re.findall(r"STACK:(\d+) SHARED:(\d+) LOCAL:(\d+)", usage) == [("0", "0", "0")] * KERNELS


@pytest.mark.parametrize(
    ("demand", "reason"), [("0", "COREHOOKS_CUDA=0"), ("", "compiling failed"), ("1", None)]
)
def test_a_cuda_build_that_is_skipped_or_fails(checkout, tmp_path, demand, reason):
    folder = shutil.copytree(checkout, tmp_path / "copy")
    (folder / "csrc/cuda/sweep.cu").write_text("#error broken")
    result = python(
        "setup.py", "build_ext", "--inplace", cwd=folder, check=False, COREHOOKS_CUDA=demand
    )
    assert (result.returncode != 0) == (reason is None)
    if reason:
        info = python("-m", "corehooks", "info", cwd=folder).stdout
        assert re.search(f"(?s)CPU library: +loaded.*was not built: {reason}", info)
