import shutil
import subprocess

import pytest

from tests.helpers import ROOT, python


@pytest.fixture(scope="session")
def source(tmp_path_factory):
    """A git repository of the working tree, without anything that was built in it."""
    folder = tmp_path_factory.mktemp("source")
    listing = ["git", "ls-files", "--cached", "--others", "--exclude-standard"]
    for name in subprocess.check_output(listing, cwd=ROOT, text=True).splitlines():
        if (ROOT / name).exists():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / name)
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for command in (["init"], ["add", "."], [*identity, "commit", "-m", "Everything"]):
        subprocess.run(["git", *command], cwd=folder, check=True, capture_output=True)
    return folder


@pytest.fixture
def clone(source, tmp_path):
    """One that a test may build in."""
    subprocess.run(["git", "clone", "--quiet", source, tmp_path / "clone"], check=True)
    return tmp_path / "clone"


@pytest.fixture(scope="session")
def uv_folder():
    """Has the uv program."""
    return subprocess.check_output([ROOT / "scripts/env.sh", "uv"], text=True).strip() + "/bin"


@pytest.fixture(scope="session")
def sdist(source):
    options = ["--no-isolation", "--skip-dependency-check"]  # An sdist needs no CUDA toolkit.
    python("-m", "build", "--sdist", *options, cwd=source, PYTHONPATH="")
    return next(source.glob("dist/*.tar.gz"))


@pytest.fixture(scope="session")
def wheel(sdist):
    options = ["--no-deps", "--no-build-isolation", "--no-cache-dir", "-w", sdist.parent]
    compilers = {"CC": "env gcc", "CXX": "env g++"}  # Two words each, as with ccache.
    python("-m", "pip", "wheel", *options, sdist, PYTHONPATH="", **compilers)
    return next(sdist.parent.glob("*.whl"))
