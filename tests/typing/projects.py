"""A user's folder, in which the type checkers run."""

import os
import shutil
import subprocess
import sysconfig
import venv

from tests.helpers import ROOT


def make_project(folder):
    """Gives the folder an environment with a copy of corehooks, and all else that ours has."""
    venv.create(folder / ".venv")
    (packages,) = folder.glob(".venv/lib/*/site-packages")
    (packages / "rest.pth").write_text(sysconfig.get_path("purelib"))
    shutil.copytree(ROOT / "corehooks", packages / "corehooks")
    return folder


def tool(project, *arguments, **variables):
    command = [project / ".venv/bin/python", "-m", *arguments]
    path = f"{project / '.venv/bin'}:{os.environ['PATH']}"
    env = {**os.environ, "PYTHONPATH": "", "PATH": path, "PYRIGHT_PYTHON_IGNORE_WARNINGS": "1"}
    return subprocess.run(command, cwd=project, env=env | variables, capture_output=True, text=True)
