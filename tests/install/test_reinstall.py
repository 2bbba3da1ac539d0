"""`make test-wheel`: a second install builds again. A missing compiler's name tells them apart."""

import os
import re
import subprocess

import pytest

from corehooks.ops import _native
from tests.install.manual import line_of
from tests.install.user import User

FIRST, SECOND = ({"CC": name, "CXX": name} for name in ("first-compiler", "second-compiler"))


@pytest.fixture
def user(tmp_path):
    user = User(tmp_path)
    user.borrow()
    user.run("pip", "uninstall", "--yes", "setuptools")  # The venv's own may be too old.
    return user


def test_the_advice_gets_past_pips_cached_wheel(user, source, tmp_path):
    commit = subprocess.check_output(["git", "rev-parse", "HEAD"], cwd=source, text=True).strip()
    url, cache = f"git+{source.as_uri()}@{commit}#egg=corehooks", tmp_path / "cache"
    install = "pip", "install", "--no-build-isolation", "--no-deps", url
    user.run(*install, PIP_CACHE_DIR=str(cache), **FIRST)
    assert list(cache.rglob("corehooks-*.whl"))
    advice = re.search(r"first-compiler.*'(pip install [^']*) \.'", user.info())[1]
    user.type(f"{advice} '{url}'", tmp_path, PIP_CACHE_DIR=str(cache), **SECOND)
    assert "second-compiler" in user.info()


def test_the_manual_and_the_warning_for_cuda_give_the_same_advice():
    line = line_of("docs/building.md", "pip install .*--force-reinstall.*")
    assert f"'{line}'" in _native._REBUILD["cpu"]
    assert f"'COREHOOKS_CUDA=1 {line}'" in _native._REBUILD["cuda"]


def test_uvs_lines_install_and_build_again(user, clone, uv_folder, tmp_path):
    env = {"PATH": uv_folder + os.pathsep + os.environ["PATH"], "UV_CACHE_DIR": f"{tmp_path}/cache"}
    install = line_of("docs/building.md", r"uv pip install --no-build-isolation \.")
    user.type(f"{install} --no-deps", clone, **env, **FIRST)  # uv does not see a borrowed torch.
    assert "first-compiler" in user.info()
    user.type(line_of("docs/building.md", "uv pip .*--reinstall.*"), clone, **env, **SECOND)
    assert "second-compiler" in user.info()
