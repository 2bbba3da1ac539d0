import sys
from unittest import mock

import pytest

from corehooks.cli import main

SOURCE = """
import abc, typing
from corehooks import Callback, callback
from corehooks.callbacks import EMACallback

class Good(Callback):
    def __init__(self, path):
        raise SystemExit("a check must not run this")
    def on_train_end(self, model, iteration=0): ...

class Abstract(abc.ABC):
    @abc.abstractmethod
    def on_app_end(self): ...

class Late:
    def __init__(self):
        self.on_app_end = print

class Bad:
    def on_trian_start(self, model): ...

class Sampling(typing.Protocol):
    def on_sample(self, images): ...

@callback(hooks=Sampling)
class Marked:
    def on_sample(self, images): ...

class Unmarked:
    def on_sample(self, images): ...

class Helper: ...
"""


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    (tmp_path / "mine.py").write_text(SOURCE)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield
    sys.modules.pop("mine", None)


def test_classes(capsys):
    assert (
        main(["check", "mine:Good", "mine.py:Late", "mine:Unmarked", "--hooks", "mine:Sampling"])
        == 0
    )
    assert capsys.readouterr().out.split("\n")[:6] == [
        *["mine:Good: ok", "  on_train_end", "mine.py:Late: ok", "  on_app_end"],
        *["mine:Unmarked: ok", "  on_sample"],
    ]


def test_a_module(capsys):
    assert main(["check", "mine"]) == 1
    output = capsys.readouterr().out
    assert "mine:Bad: FAILED\n  error: on_trian_start is not a hook" in output
    assert output.endswith("4 checked, 1 with problems\n")


def test_the_built_ins(capsys):
    assert main(["check", "corehooks.callbacks"]) == 0
    assert "EMACallback: ok" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("target", "message"),
    [("mine:God", "Did you mean 'Good'"), ("mien", "no module"), ("json", "no class with a hook")],
)
def test_a_target_that_is_not_there(capsys, target, message):
    assert main(["check", target]) == 2
    assert message in capsys.readouterr().err


GOOD = "class C:\n    def on_train_start(self, model, iteration=0): ...\n"
BAD = GOOD.replace("start", "strat")


@pytest.mark.parametrize(
    ("files", "code"),
    [
        ({"a/callbacks.py": GOOD, "b/callbacks.py": BAD}, 1),
        ({"logging.py": f"import logging\nlogging.getLogger()\n{GOOD}"}, 0),
        ({"json.py": BAD}, 1),
        ({"my callbacks.v2.py": f"\ufeff{GOOD}".replace("\n", "\r\n")}, 0),
        ({"script.py": f"{BAD}raise SystemExit(0)"}, 2),
    ],
)
def test_the_very_file_that_is_named_is_checked(tmp_path, files, code):
    for name, source in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(source.encode())
    assert main(["check", *files]) == code


def test_a_missing_file_is_called_a_file(capsys):
    assert main(["check", "nope.py"]) == 2
    assert "no file nope.py" in capsys.readouterr().err


def test_lightnings_name_for_a_hook_leads_to_ours(tmp_path, capsys):
    (path := tmp_path / "theirs.py").write_text("class A:\n    def on_train_epoch_end(self): ...")
    assert main(["check", str(path)]) == 1
    assert "Did you mean 'on_epoch_end'" in capsys.readouterr().out


@pytest.mark.parametrize("has_init", [True, False])
def test_files_with_relative_imports_in_packages_of_the_same_name(tmp_path, capsys, has_init):
    for project, hook in (("one", "on_app_end"), ("two", "on_ap_end")):
        (folder := tmp_path / project / f"pkg{has_init}" / "inner").mkdir(parents=True)
        (folder.parent / "base.py").write_text(f"class Base:\n    def {hook}(self): ...")
        (folder / "cb.py").write_text("from ..base import Base\nclass Mine(Base): ...")
        for each in (folder, folder.parent) if has_init else ():
            (each / "__init__.py").touch()
    files = [f"{project}/pkg{has_init}/inner/cb.py" for project in ("one", "two")]
    assert main(["check", *files]) == 1
    output = capsys.readouterr().out
    assert "inner.cb:Mine: ok" in output
    assert "on_ap_end is not a hook" in output


@pytest.mark.parametrize("target", ["team", "team/", ".", "team.inner"])
def test_a_package_or_folder_has_all_its_problems_reported(tmp_path, capsys, target):
    (tmp_path / "mine.py").unlink()
    good = "class Base:\n    def on_app_end(self): ...\n"
    files = {
        "__init__": "from team.base import Base",
        "base": good,
        "train": "raise SystemExit('A script without a callback must not run.')",
        ".hidden/old": f"1 / 0\n{good}",
        "inner/__init__": "",
        "inner/broken": f"import not_there\n{good}",
        "inner/one": "from ..base import Base\nclass One(Base):\n    def post_step(self): ...",
        "inner/two": "from team import Base\nclass Two(Base):\n    def on_ap_end(self): ...",
        "inner/socket": "class Socket:\n    def on_message(self): ...",
    }
    for name, text in files.items():
        (path := tmp_path / f"team/{name}.py").parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    with mock.patch.dict(sys.modules):
        assert main(["check", target]) == 1
    output = capsys.readouterr().out
    assert all(each in output for each in ("not_there", "error: post_step", "error: on_ap_end"))
    assert output.endswith(f"{3 if 'inner' in target else 4} checked, 3 with problems\n")


def test_a_folders_subclasses_are_checked_though_they_add_no_hook(tmp_path, capsys):
    files = {
        "heirs_base": "class Base:\n    def on_app_end(self): ...",
        "heirs_middle": "from heirs_base import Base\nclass Middle(Base): ...",
        "heirs_last": "import heirs_middle\nclass Last(heirs_middle.Middle): priority = {'x': 1}",
        "heirs_script": "class Other(dict): ...\nraise SystemExit('must not run')",
    }
    (folder := tmp_path / "heirs").mkdir()
    for name, text in files.items():
        (folder / f"{name}.py").write_text(text)
    assert main(["check", str(folder)]) == 1
    assert "3 checked, 1 with problems" in capsys.readouterr().out
