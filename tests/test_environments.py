import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tests.helpers import ROOT, environment


def test_an_environment_that_two_ask_for_at_once_is_made_once(tmp_path):
    script = shutil.copytree(ROOT / "scripts", tmp_path / "scripts") / "env.sh"
    (tmp_path / "requirements").mkdir()
    (tmp_path / "requirements/empty.txt").touch()
    env = environment(PYTHON=sys.executable, COREHOOKS_CACHE=str(tmp_path / "a cache"))

    def ask(_):
        return subprocess.run([script, "empty"], env=env, capture_output=True, text=True)

    with ThreadPoolExecutor() as pool:
        first, second = pool.map(ask, range(2))
    assert (first.returncode, second.returncode) == (0, 0), first.stderr + second.stderr
    assert (first.stderr + second.stderr).count("Making") == 1
    assert first.stdout == second.stdout
    assert Path(first.stdout.strip(), "bin/python").exists()
