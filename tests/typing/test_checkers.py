"""Type-checks the programs beside this file against the package as it is installed."""

import inspect
import json
import re
import shutil
import tokenize
from pathlib import Path

import pytest
import torch

from corehooks import Callback, CallbackError, CallbackGroup, check_callback, missing_hooks
from corehooks.testing import Recorder
from tests.helpers import python
from tests.typing.programs import table
from tests.typing.projects import make_project, tool

PROGRAMS = Path(__file__).parent / "programs"


def comments(name):
    with (PROGRAMS / name).open("rb") as file:
        tokens = [t for t in tokenize.tokenize(file.readline) if t.type == tokenize.COMMENT]
    return {t.start[0]: t.string[2:] for t in tokens if "type: ignore" not in t.string}


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    """A user's folder, with corehooks in the site-packages of its environment."""
    folder = make_project(tmp_path_factory.mktemp("project"))
    shutil.copytree(PROGRAMS, folder, dirs_exist_ok=True)
    (folder / "plugin.ini").write_text("[mypy]\nplugins = corehooks.mypy\n")
    return folder


def mypy_errors(project, mypy, *arguments):
    result = tool(project, "mypy", "--strict", *arguments, **mypy)
    assert result.returncode == 1, result.stdout + result.stderr
    errors = {}
    for name, line, message in re.findall(r"(?m)^(\S+):(\d+): error: (.*)", result.stdout):
        errors.setdefault(name, {}).setdefault(int(line), []).append(message)
    return errors


def lines_of_refused_classes():
    for build in table.handed_over():
        cls = getattr(table, build.__code__.co_names[1], None)
        if build.__code__.co_firstlineno in comments("table.py") and cls not in (
            None,
            table.OneHook,
        ):
            lines, first = inspect.getsourcelines(cls)
            yield from range(first, first + len(lines))


@pytest.mark.slow
def test_the_plugin_reports_what_it_should_and_nothing_else(project, mypy):
    names = ["batches.py", "table.py", "with_plugin.py", "without_import.py"]
    for _ in ("cold", "from the cache"):
        errors = mypy_errors(project, mypy, "--config-file=plugin.ini", *names)
        assert sorted(errors) == names
        for line in lines_of_refused_classes():
            errors["table.py"].pop(line, None)
        for name in names:
            expected = comments(name)
            assert {n: e for n, e in errors[name].items() if n not in expected} == {}
            for line, words in expected.items():
                assert words in " ".join(errors[name].get(line, [])), (name, line)
            with (project / name).open("a") as file:
                file.write("\n")


@pytest.mark.parametrize("build", table.handed_over(), ids=lambda f: f.__code__.co_names[1])
def test_the_run_time_checker_agrees(build):
    if words := comments("table.py").get(build.__code__.co_firstlineno):
        with pytest.raises(CallbackError, match=re.escape(words)):
            build()
    else:
        assert isinstance(build(), CallbackGroup)


@pytest.mark.slow
def test_plain_mypy(project, mypy):
    assert set(mypy_errors(project, mypy, "plain.py")["plain.py"]) == set(comments("plain.py"))


@pytest.mark.slow
def test_pyright(project):
    report = json.loads(tool(project, "pyright", "--outputjson", "plain.py").stdout)
    errors = [each for each in report["generalDiagnostics"] if each["severity"] == "error"]
    assert {each["range"]["start"]["line"] + 1 for each in errors} == set(comments("plain.py")), (
        errors
    )


@pytest.mark.slow
def test_no_public_name_is_untyped(project):
    result = tool(
        project, "pyright", "--outputjson", "--ignoreexternal", "--verifytypes", "corehooks"
    )
    symbols = json.loads(result.stdout)["typeCompleteness"]["symbols"]
    exported = [symbol for symbol in symbols if symbol["isExported"]]
    # A name that is exported from a private module has its diagnostics there.
    reasons = {
        symbol["name"].rpartition(".")[2]: symbol["diagnostics"][0]["message"]
        for symbol in symbols
        if symbol["diagnostics"]
    }
    unknown = {
        (name := symbol["name"].rpartition(".")[2]): reasons.get(name, "A member's type")
        for symbol in exported
        if not (symbol["isTypeKnown"] or symbol["isTypeAmbiguous"])
    }
    assert len(exported) > 100
    # These inherit from hosts, which this environment lacks.
    hosted = ["HFBridge", "LightningBridge", "ModelCallback", "OlmoBridge"]
    assert unknown == dict.fromkeys(hosted, "Type of metaclass unknown")


def test_the_plugin_imports_no_torch():
    program = "import sys, corehooks.mypy; print('torch' in sys.modules)"
    assert python("-c", program).stdout == "False\n"


def test_every_problem_is_listed_at_once():
    class Worst(table.TooFew, table.Async, table.Typo):
        priority = {"on_trian_end": 1, "on_app_end": "high"}  # noqa: RUF012

        def on_attach(): ...

    with pytest.raises(TypeError) as caught:
        check_callback(Worst())
    assert str(caught.value).count("\n  - ") == 6
    assert "def on_train_end(self, model, iteration=0)" in str(caught.value)


def test_missing_hooks():
    assert missing_hooks(table.Subclass()) == []
    missing = missing_hooks(table.NotCallable())
    assert (len(missing), missing == sorted(missing), "on_app_end" in missing) == (27, True, True)


def test_a_mixins_hook_fires_behind_our_no_op():
    class Mixin:
        def on_train_end(self, model, *, iteration):
            fired.append(iteration)

    class Plain(Callback, Mixin): ...

    class Overriding(Callback, Mixin):
        def on_train_end(self, model, iteration=0):
            super().on_train_end(model, iteration=iteration + 1)

    fired, group = [], CallbackGroup([Plain(), Overriding()])
    group.on_train_end(None, 5)
    assert fired == [5, 6]
    assert not group.has_listeners("on_train_start")


def test_accepted_decorators_run():
    members = [table.BareNoGrad(), table.Supplied(), table.Dispatching(), table.Awaited()]
    with CallbackGroup(members) as group:
        group.on_train_end(None, 1)
    assert [len(group.listeners(hook)) for hook in ("on_train_end", "on_app_end")] == [3, 1]


def test_what_a_hook_without_annotations_returns_is_ignored():
    class Changing:
        def __init__(self, change):
            self.change = change

        def on_before_backward(self, model, loss, iteration=0):
            return self.change(loss)

    for change in (lambda loss: True, lambda loss: {}, lambda loss: 2 * loss):
        group = CallbackGroup([Changing(change), later := Recorder("on_before_backward")])
        group.on_before_backward(None, torch.ones(()))
        assert later.arguments_of("on_before_backward")[0]["loss"] == 1
