"""`make test-install`: the manual's first install, in an empty environment and with no nvcc."""

import os
import re
import shutil

import pytest

from tests.install.manual import line_of
from tests.install.user import User


@pytest.mark.parametrize(
    ("page", "command"),
    [("README.md", r"pip install \."), ("docs/building.md", r"uv pip install \.")],
    ids=["pip", "uv"],
)
def test_it_builds_both_libraries(clone, uv_folder, tmp_path, page, command):
    folders = [f for f in os.get_exec_path() if not shutil.which("nvcc", path=f)]
    env = {"PATH": os.pathsep.join([uv_folder, *folders]), "CUDA_HOME": "", "CUDA_PATH": ""}
    user = User(tmp_path)
    user.type(line_of(page, command), clone, TORCH_CUDA_ARCH_LIST="8.0", **env)
    assert re.search(r"(?s)CPU library: +loaded.*CUDA library: +loaded", user.info())
    (rules,) = clone.glob("build/temp*/build.ninja")
    assert re.search(r"(?m)^nvcc = \S+/nvidia/cu\d+/bin/nvcc", rules.read_text())
    assert "FallbackWarning" not in user.demo().stderr
