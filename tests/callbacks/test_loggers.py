import io
import json
import logging
import math
import re
import sys
import tracemalloc

import pytest
import torch

from corehooks import CallbackGroup, Trainer
from corehooks.callbacks import IterationLoggerCallback, JSONLLoggerCallback, ProgressBarCallback
from tests.helpers import batches, mse, python, sgd, small_model


def fit(*callbacks, max_iter=4, **settings):
    trainer = Trainer(callbacks, max_iter=max_iter, logging_iter=2, **settings)
    trainer.fit(small_model(), sgd, batches(), step=mse, val_loader=batches(1))


def rows(path):
    return [json.loads(line, parse_constant=pytest.fail) for line in path.read_text().splitlines()]


@pytest.mark.parametrize("setup", ["pass", "logging.basicConfig()"])
def test_lines_show_once_with_or_without_logging_set_up(setup):
    program = f"import logging; {setup}; from {__name__} import *; fit(IterationLoggerCallback())"
    lines = python("-c", program).stderr.splitlines()
    assert len(lines) == 3
    assert re.search(r"Iteration 2/4: [\d.e-]+ s a step, loss [\d.]+$", lines[0])
    assert re.search(r"Iteration 4/4: val/loss [\d.]+$", lines[2])


def test_a_line_does_not_tear_the_bar_and_can_be_silenced(monkeypatch):
    terminal = type("Terminal", (io.StringIO,), {"isatty": lambda self: True})()
    logger = logging.getLogger("corehooks")
    monkeypatch.setattr(sys, "stderr", terminal)
    monkeypatch.setattr(logger, "handlers", [logging.StreamHandler(terminal)])
    fit(ProgressBarCallback(), IterationLoggerCallback())
    assert len(re.findall(r"\r +\rIteration [^\r]*\n\rTraining", terminal.getvalue())) == 3
    logger.setLevel(logging.WARNING)
    try:
        fit(IterationLoggerCallback())
    finally:
        logger.setLevel(logging.NOTSET)
    assert terminal.getvalue().count("Iteration") == 3


def test_jsonl_is_valid_whatever_it_is_given(tmp_path):
    odd = 'a "b"\n\\ ü \u2028 \udc80 =1+1'
    metrics = {"nan": math.nan, "low": -math.inf, odd: 1.5, "tensor": torch.tensor(2.0), "t": "1e3"}
    CallbackGroup([JSONLLoggerCallback(tmp_path / "new/m.jsonl")]).on_log_metrics(metrics, 3)
    assert rows(tmp_path / "new/m.jsonl") == [
        {"iteration": 3, "nan": "NaN", "low": "-Infinity", odd: 1.5, "tensor": 2, "t": "1e3"}
    ]
    with pytest.raises(ValueError, match="is a folder"):
        JSONLLoggerCallback(tmp_path)


@pytest.mark.parametrize("newline", [b"\n", b"\r\n"])
def test_a_resume_leaves_no_duplicate_or_torn_row_and_loses_none(tmp_path, newline):
    path, settings = tmp_path / "m.jsonl", {"checkpoint_dir": tmp_path, "validation_iter": 99}
    fit(JSONLLoggerCallback(path), **settings)
    path.write_bytes((path.read_bytes() + b'{"iteration": 6}\n{"iterati').replace(b"\n", newline))
    fit(JSONLLoggerCallback(path), max_iter=8, **settings)
    assert [row["iteration"] for row in rows(path)] == [2, 4, 4, 6, 8, 8]  # With validations.
    abandoned = tmp_path / "m.jsonl.abandoned"
    assert abandoned.read_text() == '{"iteration": 6}\n{"iterati\n'
    fit(JSONLLoggerCallback(path), max_iter=1)
    assert (len(rows(path)), len(abandoned.read_text().splitlines())) == (1, 8)


def test_a_full_disk_does_not_end_training():
    with pytest.warns(UserWarning, match="training goes on.*No space"):
        JSONLLoggerCallback("/dev/full").on_log_metrics({"a": 1.0})


def test_resuming_a_long_log_takes_constant_memory(tmp_path):
    path = tmp_path / "m.jsonl"
    with path.open("w") as file:
        file.writelines(f'{{"iteration": {n}, "note": "{"x" * 999}"}}\n' for n in range(1, 8001))
    tracemalloc.start()
    try:
        JSONLLoggerCallback(path).on_train_start(None, 6000)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < path.stat().st_size / 20
    assert [len(rows(each)) for each in sorted(tmp_path.iterdir())] == [6000, 2000]


def test_the_iteration_logger_tells_of_a_resume(tmp_path, caplog):
    for _ in range(2):
        trainer = Trainer([IterationLoggerCallback()], max_iter=2, checkpoint_dir=tmp_path)
        trainer.fit(small_model(), sgd, batches(), step=mse)
    assert caplog.messages[-1] == f"Loaded iteration 2 from {tmp_path / 'step-00000002'}"
