"""Builds both libraries for real, beside this torch."""

import os
import re

import pytest
import torch

from tests.helpers import python


def test_both_libraries_load(checkout):
    info = python("-m", "corehooks", "info", cwd=checkout).stdout
    assert re.search(r"(?s)CPU library: +loaded.*CUDA library: +loaded.*on cpu: +cpu-", info)
    toolkit = os.getenv("CUDA_HOME", "site-packages/nvidia/cu13")
    assert f"{toolkit}/bin/nvcc" in (checkout / "build.log").read_text()


def test_the_kernels_pass_their_tests_on_this_torch(checkout):
    files = ["tests/ops", "tests/weights/test_adamw.py", "tests/weights/test_swap_and_state.py"]
    others = (
        "not (avx or portable or reference or foreach or warning or library or clone or compile)"
    )
    python("-m", "pytest", "-q", "-k", others, *files, cwd=checkout)


newest_only = pytest.mark.skipif(torch.__version__ < "2.14", reason="for the newest torch")


@newest_only
def test_the_stable_way_to_read_tensors_passes_them_too(checkout):
    """A torch later than the checked ones takes it, so this one pretends to be such a torch."""
    program = "import pytest, torch; torch.__version__ = '2.99.0'; exit(pytest.main())"
    files = ["tests/ops/test_reading.py", "tests/weights/test_adamw_values.py"]
    files += ["tests/ops/test_arguments.py", "tests/weights/test_swap_and_state.py"]
    python("-c", program, "-q", "-k", "native or test_reading", *files, cwd=checkout)


@newest_only
def test_real_ranks_on_this_torch(checkout):
    chosen = ["tests/train/test_ranks.py", "-k", "test_a_case or resume_exactly"]
    python("-m", "pytest", "-q", *chosen, cwd=checkout, timeout=900)


@pytest.fixture
def rebuild(checkout, without_nvcc):
    """Builds again in place, which spares the CPU library, and then puts back what that changed."""
    names = "csrc/cuda/launch.cu", "corehooks/ops/_cuda.abi3.so", "corehooks/ops/_build.json"
    contents = {checkout / name: (checkout / name).read_bytes() for name in names}

    def build(**env):
        arguments = "setup.py", "--quiet", "build_ext", "--inplace"
        result = python(*arguments, cwd=checkout, check=False, **without_nvcc, **env)
        return result, python("-m", "corehooks", "info", cwd=checkout).stdout

    yield build
    for path, content in contents.items():
        path.write_bytes(content)


@pytest.mark.parametrize(
    ("demand", "reason"),
    [
        ("0", "COREHOOKS_CUDA=0"),
        ("", r"compiling failed: \S+launch.cu:1:\d+: error: #error first"),
        ("1", None),
    ],
)
def test_a_cuda_build_that_is_skipped_or_fails(checkout, rebuild, demand, reason):
    (checkout / "csrc/cuda/launch.cu").write_text("#error first\n#error second\n")
    # As under `make -j`, whose jobserver ninja cannot reach and says so first.
    result, info = rebuild(COREHOOKS_CUDA=demand, MAKEFLAGS=" -j2 --jobserver-auth=3,4")
    assert (result.returncode != 0) == (reason is None)
    assert ("#error second" in result.stdout) == (demand != "0")
    assert ("warning: corehooks.ops._cuda" in result.stderr) == (demand == "")
    assert reason is None or re.search(f"(?s)CPU library: +loaded.*was not built: {reason}", info)
