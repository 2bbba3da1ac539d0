import codecs
import re

import pytest

from corehooks.cli import _demo_model, main
from corehooks.cli._demo_model import ByteTransformer, read_text
from corehooks.ops import _plain

TEXT = "A line of text, naïve as it is.\n" * 200


def test_the_average_wins_and_every_element_went_through_the_kernel(
    capsys, caplog, monkeypatch, launches
):
    monkeypatch.delattr(_plain, "run")
    assert main(["demo", "--steps", "300"]) == 0
    output, errors = capsys.readouterr()
    raw, averaged = map(float, re.findall(r"weights: +([\d.]+)", output))
    assert averaged < raw < 3
    assert "Backend: cpu-" in output
    assert re.search(r"(?m)^Text from the average: The .*\b(the|is|of|and|a)\b", output)
    assert "Validation scored" not in errors + caplog.text
    elements = sum(parameter.numel() for parameter in ByteTransformer().parameters())
    # An average is the last column, after the step's own five, or alone with its source.
    averaged = [
        rows for op, rows in launches if (op, len(rows[0])) in (("average", 2), ("adamw", 6))
    ]
    assert [sum(row[-1].numel() for row in rows) for rows in averaged] == [elements] * 300


@pytest.mark.parametrize(
    "content",
    [
        codecs.BOM_UTF8 + TEXT.encode(),
        TEXT.replace("\n", "\r\n").encode(),
        TEXT.replace("\n", "\r").encode(),
    ],
    ids=["bom", "crlf", "cr"],
)
def test_text_as_people_save_it(tmp_path, content):
    (tmp_path / "a.txt").write_bytes(content)
    assert read_text(tmp_path / "a.txt") == TEXT.encode()


def test_a_small_file_trains_and_a_long_one_says_how_much_is_used(tmp_path, capsys, monkeypatch):
    (tmp_path / "my notes.txt").write_text(TEXT, encoding="utf-8")
    monkeypatch.setattr(_demo_model, "_MAXIMUM_CHARACTERS", 6000)
    assert main(["demo", str(tmp_path / "my notes.txt"), "--steps", "2"]) == 0
    output = capsys.readouterr()
    assert "after 2 steps" in output.out
    assert "first 6,000 characters" in output.err


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_another_encoding_gets_the_cure(tmp_path, capsys, encoding):
    (tmp_path / "a.txt").write_bytes(TEXT.encode(encoding))
    assert main(["demo", str(tmp_path / "a.txt")]) == 2
    assert "Save it as UTF-8" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("name", "message"), [("gone", "No such file"), ("tiny", "has 5 bytes"), ("", "directory")]
)
def test_a_bad_file_gets_one_message(tmp_path, capsys, name, message):
    (tmp_path / "tiny").write_text("hello")
    assert main(["demo", str(tmp_path / name)]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
    assert str(tmp_path) in line


def test_info(capsys, monkeypatch):
    assert main(["info"]) == 0
    assert re.search(r"(?s)CPU library: +loaded.*CUDA library.*cpu: +cpu-", capsys.readouterr().out)
    monkeypatch.setenv("COREHOOKS_BACKEND", "reference")
    main(["info"])
    assert "reference, because COREHOOKS_BACKEND" in capsys.readouterr().out
