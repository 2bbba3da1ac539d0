import json
import sys

import pytest

from tests.helpers import ROOT
from tests.typing.examples import PAGES, mypy_on, write_examples
from tests.typing.projects import make_project, tool

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def cache(tmp_path_factory):
    return tmp_path_factory.mktemp("cache")


@pytest.mark.parametrize(
    "page", [page for page in PAGES if page.parent.name != "hosts"], ids=lambda page: page.name
)
def test_the_examples_pass_mypy(page, tmp_path, cache):
    said = mypy_on(page, tmp_path, cache, sys.executable)
    assert said.startswith("Success"), said


def test_a_wrong_example_is_reported_at_its_line(tmp_path, cache):
    blocks = ["from corehooks import FunctionCallback", "FunctionCallback(on_trian_end=print)"]
    page = tmp_path / "page.md"
    page.write_text("".join(f"Text.\n```python\n{block}\n```\n" for block in blocks))
    assert "page.py:7: error: on_trian_end" in mypy_on(page, tmp_path, cache, sys.executable)


def test_pyright_finds_what_the_manual_says(tmp_path):
    write_examples(ROOT / "docs/typing.md", make_project(tmp_path))
    right = (tmp_path / "for_pyright.py").read_text()
    wrong = {
        "name.py": right.replace("on_training_step_start", "on_trainig_step_start"),
        "signature.py": right.replace(", iteration: int = 0", ""),
        "batch.py": right.replace("data: Batch", "data: dict[str, nn.Parameter]"),
        "call.py": right + "group.on_training_step_start(nn.Tanh(), (1, 2))\n",
    }
    for name, source in wrong.items():
        (tmp_path / name).write_text(source)
    report = json.loads(tool(tmp_path, "pyright", "--outputjson", "for_pyright.py", *wrong).stdout)
    errors = [each for each in report["generalDiagnostics"] if each["severity"] == "error"]
    assert {each["file"].rpartition("/")[2] for each in errors} == set(wrong), errors
