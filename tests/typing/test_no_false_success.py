"""Under other settings, an old cache or the daemon, the plugin finds a typo or says it cannot."""

import os
import re

import pytest

from tests.helpers import ROOT
from tests.typing.projects import make_project, tool

pytestmark = pytest.mark.slow

PLUGIN = "[mypy]\nplugins = corehooks.mypy\n"
# These tests need none of torch's types, which take most of mypy's time.
ONLY_OURS = """follow_imports = skip
[mypy-corehooks.*]
follow_imports = silent
[mypy-torch.*,numpy.*]
follow_imports_for_stubs = True
"""
TYPO = """from corehooks import callback
@callback
class Mine:
    def on_app_end(self) -> None: ...
    def on_trian_end(self, model: object, iteration: int = 0) -> None: ...
"""


@pytest.fixture
def project(tmp_path):
    (tmp_path / "mypy.ini").write_text(PLUGIN + ONLY_OURS)
    (tmp_path / "mine.py").write_text(TYPO)
    return make_project(tmp_path)


@pytest.fixture
def daemon(project, mypy):
    def run(*files):
        result = tool(project, "mypy.dmypy", "run", "--", *files, **mypy)
        return result.stdout + result.stderr

    yield run
    tool(project, "mypy.dmypy", "stop", **mypy)


def rewrite(file, text):
    """mypy takes a file of the same size and the same second for unchanged."""
    before = file.stat().st_mtime
    file.write_text(text)
    os.utime(file, (before + 2, before + 2))


def change_a_message(project):
    """Plays an upgrade that changes the rules, but neither a type nor the version."""
    (file,) = project.glob(".venv/lib/*/site-packages/corehooks/core/_names.py")
    rewrite(file, file.read_text().replace("is not a hook", "is unheard of"))


def test_the_manual_names_the_versions_that_are_tested(project, mypy):
    version = re.search(r"\d+\.\d+", tool(project, "mypy", "--version", **mypy).stdout)[0]
    name = "mypy" if mypy else "dev"
    assert f"mypy=={version}." in (ROOT / f"requirements/{name}.txt").read_text()
    assert version in (ROOT / "docs/typing.md").read_text()


@pytest.mark.parametrize(
    ("settings", "fix"),
    [
        ("follow_imports = skip", 'follow_imports = "silent"'),
        ("[mypy-corehooks.*]\nfollow_imports = skip", 'follow_imports = "silent"'),
        ("no_site_packages = True\nignore_missing_imports = True", "--no-site-packages"),
    ],
)
def test_it_says_when_it_cannot_see_corehooks(project, mypy, settings, fix):
    (project / "mypy.ini").write_text(PLUGIN + settings)
    result = tool(project, "mypy", "mine.py", **mypy)
    said = result.stdout + result.stderr
    assert (result.returncode, "Traceback" in said) == (2, False), said
    assert "cannot see corehooks" in said
    assert fix in said


def test_an_upgrade_drops_the_cached_verdict_of_each_file(project, mypy):
    for name in ("first.py", "second.py"):
        (project / name).write_text(TYPO.replace("on_trian_end", "finish"))
    assert "Success" in tool(project, "mypy", "first.py", "second.py", **mypy).stdout
    (file,) = project.glob(".venv/lib/*/site-packages/corehooks/core/_names.py")
    rewrite(file, file.read_text().replace("post_train on_fit_end", "post_train finish"))
    for name in ("first.py", "second.py"):
        assert "finish is not a hook" in tool(project, "mypy", name, **mypy).stdout


def test_an_upgrade_restarts_the_daemon(project, daemon):
    assert "on_trian_end is not a hook" in daemon("mine.py")
    change_a_message(project)
    assert "on_trian_end is unheard of" in daemon("mine.py")


IMPORTS = "from corehooks import CallbackGroup, callback\nfrom part import Part\n"
USERS = {
    "in a function": "def main() -> None:\n    CallbackGroup([Part()])",
    "at the top": "CallbackGroup([Part()])",
    "added": "def main() -> None:\n    group = CallbackGroup()\n    group.add(Part())",
    "as a mixin": "@callback\nclass Mine(Part):\n    def on_app_end(self) -> None: ...",
    "behind a base": "class Base(Part): ...\n@callback\nclass Mine(Base): ...",
}


def test_the_daemon_follows_a_class_in_another_file(project, daemon):
    source = "class Part:\n    def {}(self, net: object, done: int = 0) -> None: ...\n"
    source += "    def on_before_forward(self, done: int = 0) -> None: ...\n"
    (project / "part.py").write_text(source.format("on_train_end"))
    names = [f"{name.replace(' ', '_')}.py" for name in USERS]
    for name, text in zip(names, USERS.values(), strict=True):
        (project / name).write_text(IMPORTS + text)
    for hook in ("on_train_end", "on_finish", "on_train_end", "on_trian_end"):
        rewrite(project / "part.py", source.format(hook))
        said = daemon("part.py", *names)
        reported = set(re.findall(rf"(?m)^(\S+):\d+: error: \w+\.{hook} is not a hook", said))
        assert reported == (set() if hook == "on_train_end" else set(names)), said
        assert ("Success" in said) == (hook == "on_train_end"), said


def test_the_daemon_follows_a_base_that_is_added_later(project, daemon):
    part = "from mixin import Mixin\nclass Part({}):\n    def on_app_end(self) -> None: ...\n"
    (project / "part.py").write_text(part.format(""))
    (project / "mixin.py").write_text("class Mixin: ...\n")
    (project / "mine.py").write_text(f"{IMPORTS}{USERS['in a function']}\n{USERS['as a mixin']}")
    files = "mine.py", "part.py", "mixin.py"
    assert "Success" in daemon(*files)
    rewrite(project / "part.py", part.format("Mixin"))
    assert "Success" in daemon(*files)
    rewrite(project / "mixin.py", "class Mixin:\n    def on_finish(self) -> None: ...\n")
    assert set(re.findall(r"(\w+).on_finish is not a hook", daemon(*files))) == {"Part", "Mine"}
