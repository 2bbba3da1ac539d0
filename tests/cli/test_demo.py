import codecs
import re
from unittest.mock import Mock

import pytest
import torch

from corehooks import ops
from corehooks.cli import _demo_model, main
from corehooks.cli._demo_model import ByteTransformer, read_text
from corehooks.ops import _native, _plain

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


@pytest.mark.gpu
@pytest.mark.parametrize("kernels", [True, False], ids=["with kernels", "without"])
def test_a_short_demo_trains_on_a_card(capsys, monkeypatch, kernels):
    monkeypatch.setenv("COREHOOKS_BACKEND", "" if kernels else "foreach")
    ops.backend("cuda")  # Gets the self-check's launches out of the way.
    engine = _native.library("cpu")
    monkeypatch.setattr(engine, "launch", launch := Mock(wraps=engine.launch))
    torch.cuda.reset_peak_memory_stats(0)
    before = torch.cuda.memory_allocated(0)
    assert main(["demo", "--steps", "30"]) == 0
    output = capsys.readouterr().out
    raw, averaged = map(float, re.findall(r"weights: +(\S+)", output))
    assert raw < 3.5 and averaged < 3.5  # They start at 5.5.
    assert raw != averaged
    weights = sum(parameter.nbytes for parameter in ByteTransformer().parameters())
    assert torch.cuda.max_memory_allocated(0) - before > 5 * weights
    assert ("Backend: cuda" in output) == kernels
    assert launch.call_count >= 30 if kernels else launch.call_count == 0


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
