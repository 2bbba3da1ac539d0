"""`make test-wheel`: the installs that are quick enough for every change."""

import re
import shutil
import zipfile

from tests.cli.models import NET
from tests.install.user import User


def test_the_wheel_runs_the_demo_and_the_benchmark_on_a_native_backend(wheel, tmp_path):
    assert "-cp310-abi3-" in wheel.name
    needed = ("py.typed", "ops/_cpu.abi3.so")
    assert {f"corehooks/{name}" for name in needed} <= set(zipfile.ZipFile(wheel).namelist())
    user = User(tmp_path)
    user.install(wheel)
    assert user.demo_is_native()
    assert str(tmp_path) in user.run("corehooks", "info").stdout
    (tmp_path / "net.py").write_text(NET)
    assert "plain torch. Backend: cpu-" in user.run("corehooks", "bench", "net:build").stdout


def test_without_a_compiler_the_install_succeeds_and_says_so(sdist, tmp_path):
    user = User(tmp_path)
    user.install(sdist, CC="no-such-compiler", CXX="no-such-compiler")
    demo = user.demo()
    assert "Backend: reference" in demo.stdout
    assert demo.stderr.count("FallbackWarning") == 1
    assert re.search("compiling failed: .*no-such-compiler", demo.stderr)


def test_a_cuda_build_that_is_demanded_but_impossible_is_an_error(sdist, tmp_path):
    result = User(tmp_path).install(sdist, check=False, COREHOOKS_CUDA="1", PATH="/nowhere")
    assert result.returncode != 0
    assert "COREHOOKS_CUDA=1, but" in result.stdout + result.stderr


def test_mypy_finds_an_editable_install(source, tmp_path):
    shutil.copytree(source, tmp_path / "clone", ignore=shutil.ignore_patterns("dist", ".git"))
    user = User(tmp_path)
    user.install(f"--editable={tmp_path / 'clone'}", CC="false", CXX="false")
    (tmp_path / "mypy.ini").write_text("[mypy]\nplugins = corehooks.mypy\n")
    shutil.copy(source / "tests/typing/programs/without_import.py", tmp_path)
    said = user.run("python", "-m", "mypy", "without_import.py", check=False).stdout
    assert "on_trian_end is not a hook" in said
    assert "Found 1 error" in said
