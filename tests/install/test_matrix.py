"""`make test-install`. It needs python3.10 and python3.13 on the PATH, or in pyenv."""

import os
import subprocess

import pytest

from tests.helpers import ROOT
from tests.install.user import User


@pytest.mark.parametrize("isolated", [False, True])
@pytest.mark.parametrize("kind", ["sdist", "git"])
def test_from_source(source, sdist, tmp_path, kind, isolated):
    # One isolated build gets the user's torch; the other, whichever pip picks.
    (tmp_path / "same.txt").write_text("torch==2.13.0")
    env = {"PIP_CONSTRAINT": str(tmp_path / "same.txt")} if kind == "sdist" else {}
    user = User(tmp_path)
    user.install(sdist if kind == "sdist" else f"git+file://{source}", isolated, **env)
    assert user.demo_is_native()


@pytest.mark.parametrize(("name", "version"), [("oldest", "3.10"), ("newest", "3.13")])
def test_one_wheel_serves_every_python_and_torch(wheel, source, tmp_path, name, version):
    env = {**os.environ, "PYTHON": f"python{version}", "PYENV_VERSION": version}
    folder = subprocess.check_output([ROOT / "scripts/env.sh", name], env=env, text=True).strip()
    user = User(tmp_path, f"{folder}/bin/python")
    user.install(wheel)
    assert user.demo_is_native()
    assert f" {version}." in user.run("corehooks", "info").stdout
    # The tests that need nothing more, run on the installed wheel.
    (tmp_path / "tests").symlink_to(source / "tests")
    cases = ["ops/test_values.py", "ops/test_arguments.py", "core/test_group.py", "test_formats.py"]
    cases += ["core/test_type_parameters.py"]
    cases += [f"weights/test_{each}.py" for each in ("ema", "masters", "swap_and_state")]
    cases += ["callbacks/test_ema.py", "train/test_trainer.py"]
    options = ["-q", "--import-mode=importlib", "--rootdir=."]
    user.run("python", "-m", "pytest", *options, *(f"tests/{case}" for case in cases))
