"""Every native source compiles against the headers of every supported torch."""

import importlib.util
import os
import re
import subprocess
import sysconfig
import tempfile
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

from tests.helpers import ROOT, python

VERSIONS = re.findall(r"torch==(\S+)", (ROOT / "requirements/headers.txt").read_text())
CACHE = Path(sysconfig.get_path("data")).parent  # Beside the environments.
NVCC = Path(importlib.util.find_spec("nvidia").submodule_search_locations[0], "cu13/bin/nvcc")
FLAGS = ["-std=c++20", "-DTORCH_TARGET_VERSION=0x020a000000000000", "-DUSE_CUDA"]


def headers_of(version):
    kept = CACHE / f"torch-{version}-headers"
    if not kept.exists():
        with tempfile.TemporaryDirectory(dir=CACHE) as folder:
            options = ["--quiet", "--no-deps", "--no-cache-dir", "--dest", folder]
            python("-m", "pip", "download", *options, f"torch=={version}", timeout=1200)
            with zipfile.ZipFile(next(Path(folder).glob("*.whl"))) as wheel:
                names = [name for name in wheel.namelist() if name.startswith("torch/include/")]
                wheel.extractall(folder, names)
            Path(folder, "torch/include").rename(kept)
    return kept


def complaints(source, headers):
    if source.suffix == ".cu":
        command = [
            NVCC,
            "--ptx",
            "-fdevice-syntax-only",
            "--expt-relaxed-constexpr",
            "-o",
            os.devnull,
        ]
    else:
        command = ["g++", "-fsyntax-only", "-DPy_LIMITED_API=0x030A0000"]
    includes = [f"-I{headers}", f"-I{sysconfig.get_path('include')}"]
    result = subprocess.run([*command, *FLAGS, *includes, source], capture_output=True, text=True)
    return result.stderr if result.returncode else ""


def test_no_version_is_left_out():
    newest = VERSIONS[-1].split(".")
    reader = (ROOT / "csrc/engine/tensor.cpp").read_text()
    assert f"kNewestCheckedTorch{{{newest[0]}, {newest[1]}}}" in reader
    minors = [int(version.split(".")[1]) for version in VERSIONS]
    assert minors == list(range(10, int(torch.__version__.split(".")[1]) + 1))


@pytest.mark.parametrize("version", VERSIONS)
def test_every_source_compiles(version):
    headers, sources = headers_of(version), [*ROOT.glob("csrc/*/*.cu"), *ROOT.glob("csrc/*/*.cpp")]
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        assert "".join(pool.map(complaints, sources, [headers] * len(sources))) == ""


def test_a_missing_include_is_noticed(tmp_path):
    text = (
        (ROOT / "csrc/cuda/launch.cu")
        .read_text()
        .replace('#include "', f'#include "{ROOT}/csrc/cuda/')
    )
    (tmp_path / "launch.cu").write_text(re.sub(r"#include <.*Exception.h>", "", text))
    assert "STD_TORCH_CHECK" in complaints(tmp_path / "launch.cu", headers_of("2.11.0"))


@pytest.mark.parametrize("version", VERSIONS)
def test_what_the_reader_of_tensors_assumes(version):
    """csrc/engine/tensor.cpp leans on these, and torch does not promise them."""
    facts = {
        "torch/csrc/autograd/python_variable.h": r"PyObject_HEAD\s+(//.*\s+)?at::Tensor cdata;",
        "torch/csrc/inductor/aoti_torch/utils.h": r"reinterpret_cast<at::Tensor\*>\(handle\);",
        "torch/csrc/autograd/variable.h": r"TORCH_API void bump_version\(const Variable&",
        "ATen/ops/is_inference_native.h": r"TORCH_API bool is_inference\(const at::Tensor &",
        "ATen/ops/is_neg_native.h": r"TORCH_API bool is_neg\(const at::Tensor & self\);",
    }
    for name, pattern in facts.items():
        assert re.search(pattern, (headers_of(version) / name).read_text()), name
