import subprocess
from pathlib import Path

import pytest

from tests.helpers import ROOT


@pytest.fixture(scope="session", params=["newest", "oldest"])
def mypy(request):
    """The environment variables under which `python -m mypy` is that version."""
    if request.param == "newest":
        return {}
    folder = subprocess.check_output([ROOT / "scripts/env.sh", "mypy"], text=True).strip()
    (packages,) = Path(folder).glob("lib/*/site-packages")
    return {"PYTHONPATH": str(packages)}
