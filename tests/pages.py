"""Runs the examples of a page of the docs, in the current folder.

A block whose first line is a comment with a file's name is saved as that file. Shell lines that
call `corehooks`, `mypy` or `torchrun` run; CI's own targets cover `make` and `pip`.
"""

import re
import shlex
from pathlib import Path

from sybil import Sybil
from sybil.parsers.markdown import CodeBlockParser, PythonCodeBlockParser

from tests.helpers import python, torchrun

_PYTHON = PythonCodeBlockParser()


def _save(example):
    if name := re.match(r"# (\w+\.\w+)\n", example.parsed):
        Path(name[1]).write_text(example.parsed)


def _shell(example):
    for line in example.parsed.splitlines():
        words = shlex.split(line, comments=True)
        env = dict([words.pop(0).split("=")]) if words and "=" in words[0] else {}
        if words[:3] == ["torchrun", "--standalone", "--nproc-per-node"]:
            torchrun(*words[3:], **env)
        if words[:1] in (["corehooks"], ["mypy"]):
            result = python("-m", *words, check=False)
            assert result.returncode == ("# fails" in line), result.stdout + result.stderr
            example.namespace["_output"] = result.stdout


def _output(example):
    assert example.parsed.strip() in example.namespace["_output"]


def run_page(path):
    """Returns the number of examples."""
    files = [CodeBlockParser(language, _save) for language in ("yaml", "toml")]
    others = [CodeBlockParser("sh", _shell), CodeBlockParser("output", _output)]
    examples = list(Sybil([_PYTHON, *files, *others]).parse(path))
    for example in examples:
        _save(example)
        example.evaluate()
    return len(examples)
