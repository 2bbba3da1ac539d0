import pytest

from corehooks.core._contract import HOOKS
from scripts import api_reference
from tests.helpers import ROOT, python
from tests.pages import run_page
from tests.surface import assert_surface_is_as_recorded, broken

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


@pytest.mark.slow
@pytest.mark.parametrize(
    "page", [p for p in PAGES if "```python" in p.read_text()], ids=lambda p: p.name
)
def test_the_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert run_page(page)


@pytest.mark.parametrize("suffix", ["", ".callbacks", ".ops", ".testing"])
def test_public_names_and_signatures_stay(suffix):
    assert_surface_is_as_recorded(f"corehooks{suffix}")


@pytest.mark.parametrize(
    ("now", "fits"),
    [
        ({"f": lambda a, b=1, new=2, *, other=0, c=3: None, "g": 1}, True),
        ({}, False),
        ({"f": lambda a, b=1: None}, False),
        ({"f": lambda a, b=2, *, c=3: None}, False),
        ({"f": lambda a, new=2, b=1, *, c=3: None}, False),
        ({"f": lambda a, b=1, *, c=3, needed: None}, False),
        ({"f": lambda a, *, b=1, c=3: None}, False),
    ],
)
def test_the_released_record_allows_only_additions(now, fits):
    assert (broken(["f(a, b=1, *, c=3)"], now) == []) == fits


def test_the_api_reference_follows_from_the_docstrings():
    assert "\n".join(api_reference.lines()) == (ROOT / "docs/api.md").read_text()


def test_the_page_of_hooks_follows_from_the_protocols():
    page = (ROOT / "docs/hooks.md").read_text()
    rows = [line for line in page.splitlines() if line.startswith("| `on_")]
    assert rows == [
        f"| `{str(hook).replace('self, ', '').replace('self', '')}` | {hook.declaration.__doc__} |"
        for hook in sorted(
            HOOKS.values(), key=lambda hook: hook.declaration.__code__.co_firstlineno
        )
    ]


def test_using_the_package_loads_no_extra_and_nothing_slow():
    program = """
import sys, torch
before = set(sys.modules)
from corehooks import *
import corehooks.callbacks, corehooks.bridges.cosmos
print(*sorted(set(sys.modules) - before))
"""
    loaded = python("-c", program).stdout.split()
    extras = [
        "wandb",
        "lightning",
        "transformers",
        "olmo_core",
        "omegaconf",
        "matplotlib",
        "safetensors",
        "nvtx",
        "mypy",
        "tensorboard",
    ]
    slow = ["torch._dynamo", "torch.distributed.checkpoint", "torch.distributed.tensor"]
    assert "corehooks.ema.average" in loaded
    assert not {*extras, *slow} & set(loaded)
