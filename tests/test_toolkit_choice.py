"""Which CUDA toolkit setup.py takes. The versions are ones that no machine has a toolkit for."""

import json
import os

import pytest

from tests.helpers import ROOT, python

pytestmark = pytest.mark.slow
PROGRAM = """
import json, os, runpy, sys, setuptools, torch
from torch.utils import cpp_extension

torch.version.cuda = sys.argv[1]
setuptools.setup = lambda **options: None
cpp_extension.CUDAExtension = lambda name, sources, **options: setuptools.Extension(name, sources)
not_built = runpy.run_path("setup.py")["not_built"]
print(json.dumps(not_built.get("corehooks.ops._cuda") or os.environ["CUDA_HOME"]))
"""


def make_toolkit(home, version):
    (home / "bin").mkdir(parents=True)
    lines = [f"echo '#$ _HERE_={home}/bin' >&2", f"echo 'Cuda tools, release {version}, V0'"]
    (home / "bin/nvcc").write_text("\n".join(["#!/bin/sh", *lines]))
    (home / "bin/nvcc").chmod(0o755)


def outcome(folder, torchs, **versions):
    """The place of the toolkit that the build takes, or why it takes none."""
    homes = {place: folder / place for place in ("named", "path", "later_on_path")}
    homes["pip"] = folder / "nvidia/cu99"
    for place, version in versions.items():
        make_toolkit(homes[place], version)
    path = [f"{homes['path']}/bin", f"{homes['later_on_path']}/bin", os.environ["PATH"]]
    env = {"PATH": os.pathsep.join(path), "PYTHONPATH": str(folder), "COREHOOKS_CUDA": ""}
    result = python("-c", PROGRAM, torchs, cwd=ROOT, CUDA_HOME=str(homes["named"]), **env)
    said = json.loads(result.stdout.splitlines()[-1])
    return next((place for place, home in homes.items() if str(home) == said), said)


@pytest.mark.parametrize(
    ("versions", "chosen"),
    [
        ({"path": "98.8", "pip": "99.2"}, "pip"),
        ({"path": "99.0", "pip": "99.2"}, "pip"),
        ({"path": "99.2", "pip": "99.2"}, "path"),
        ({"path": "98.8", "later_on_path": "99.0"}, "later_on_path"),
        ({"named": "99.0", "pip": "99.2"}, "named"),
        ({"named": "98.8", "pip": "99.2"}, "pip"),
    ],
)
def test_it_takes_the_one_that_fits_torch(tmp_path, versions, chosen):
    assert outcome(tmp_path, "99.2", **versions) == chosen


def test_where_none_fits_it_names_those_it_found_and_the_release_that_torch_pins(tmp_path):
    (tmp_path / "cuda_toolkit-99.2.7.dist-info").mkdir()
    (tmp_path / "cuda_toolkit-99.2.7.dist-info/METADATA").write_text("Version: 99.2.7")
    reason = outcome(tmp_path, "99.2", path="98.8")
    assert f"no toolkit for torch's CUDA 99.2 was found, only 98.8 in {tmp_path}/path" in reason
    assert reason.endswith('pip install "cuda-toolkit[nvcc,cccl]==99.2.7"')


def test_for_a_cuda_that_pip_has_no_nvcc_for_it_names_condas(tmp_path):
    assert outcome(tmp_path, "1.8").endswith("conda install -c conda-forge cuda-nvcc=1.8")
