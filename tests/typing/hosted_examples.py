"""The examples that need another trainer. `make test-hosts` runs this, as it has their packages."""

import subprocess

import pytest

from tests.helpers import ROOT
from tests.typing.examples import PAGES, mypy_on


@pytest.mark.parametrize(
    "page", [page for page in PAGES if page.parent.name == "hosts"], ids=lambda page: page.name
)
def test_the_examples_pass_mypy(page, tmp_path, tmp_path_factory):
    name = "olmo" if page.name == "olmo-core.md" else "hosts"
    folder = subprocess.check_output([ROOT / "scripts/env.sh", name], text=True).strip()
    said = mypy_on(page, tmp_path, tmp_path_factory.getbasetemp() / name, f"{folder}/bin/python")
    assert said.startswith("Success"), said
