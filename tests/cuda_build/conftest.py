"""`make test-cuda` runs these beside CUDA builds of torch."""

import os
import shutil

import pytest

from tests.helpers import ROOT, python


@pytest.fixture(scope="session")
def without_nvcc():
    """The environment of someone who has no toolkit on the PATH."""
    folders = os.environ["PATH"].split(os.pathsep)
    return {"PATH": os.pathsep.join(f for f in folders if not shutil.which("nvcc", path=f))}


@pytest.fixture(scope="session")
def checkout(tmp_path_factory, without_nvcc):
    folder = tmp_path_factory.mktemp("checkout")
    built = shutil.ignore_patterns("*.so", "__pycache__")
    for name in ("corehooks", "csrc", "tests"):
        shutil.copytree(ROOT / name, folder / name, ignore=built)
    for name in ("setup.py", "pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, folder)
    build = ["setup.py", "build_ext", "--inplace"]
    result = python(*build, cwd=folder, COREHOOKS_CUDA="1", timeout=900, **without_nvcc)
    (folder / "build.log").write_text(result.stdout)
    return folder
