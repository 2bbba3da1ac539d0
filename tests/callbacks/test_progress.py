import io
import re
import sys

import pytest

from corehooks import CallbackGroup, Run, Trainer
from corehooks.callbacks import ProgressBarCallback, progress
from tests.helpers import ROOT, batches, mse, sgd, small_model


class Terminal(io.StringIO):
    def isatty(self):
        return True


def fit(loader=None):
    trainer = Trainer([ProgressBarCallback()], max_iter=4, grad_accum_iter=2, max_val_iter=3)
    trainer.fit(small_model(), sgd, batches(), step=mse, val_loader=loader or batches())


@pytest.mark.parametrize("loader", [batches(), iter(batches())])
def test_a_terminal_gets_both_bars_and_the_loss(monkeypatch, loader):
    monkeypatch.setattr(sys, "stderr", terminal := Terminal())
    fit(loader)
    assert re.search(r"Validation: .* 0/3", terminal.getvalue())
    assert re.search(r"Training: 100%.* 4/4 .*loss=\d.*val_loss=\d", terminal.getvalue())


@pytest.mark.parametrize(("seconds", "lines"), [(30, 2), (0, 6)])
def test_a_file_gets_occasional_plain_lines(capsys, monkeypatch, seconds, lines):
    monkeypatch.setattr(progress, "_SECONDS_BETWEEN_LINES", seconds)
    fit()
    text = capsys.readouterr().err
    assert text.count("Training") == lines
    assert not set(text) & {"\r", "\x1b"}


def test_position_and_rate_after_a_resume(capsys, monkeypatch):
    clock = [0.0]
    monkeypatch.setattr("tqdm.std.time", lambda: clock[0])
    with CallbackGroup([ProgressBarCallback()], Run(max_iter=1000)) as group:
        group.on_train_start(None, iteration=900)
        for iteration in range(901, 911):
            clock[0] += 0.5
            group.on_training_step_end(None, None, None, None, iteration)
    first, last = capsys.readouterr().err.splitlines()
    assert "900/1000" in first
    assert re.search(r"910/1000 \[00:05<00:45, +2.00it/s", last)


def test_a_batch_job_that_imports_ipykernel_is_no_notebook(capsys):
    import ipykernel  # noqa: F401

    fit()
    assert not set(capsys.readouterr().err) & {"\r", "\x1b"}


@pytest.mark.slow
def test_a_notebook_without_widgets_gets_no_line_for_each_update():
    import nbclient
    from nbformat import v4

    cell = v4.new_code_cell("""
import sys, time, torch
sys.modules["ipywidgets"] = None
from corehooks import Trainer
from corehooks.callbacks import ProgressBarCallback
step, data = lambda model, x: time.sleep(0.03) or model(x).mean(), torch.ones(20, 1)
trainer = Trainer([ProgressBarCallback()], max_iter=10, validation_iter=5)
trainer.fit(torch.nn.Linear(1, 1), torch.optim.SGD, data, step=step, val_loader=data)
""")
    nbclient.execute(v4.new_notebook(cells=[cell]), cwd=str(ROOT))
    text = "".join(output.get("text", "") for output in cell.outputs)
    assert "Validation" in text
    assert "\x1b[A" not in text
    assert text.count("\n") <= 5
