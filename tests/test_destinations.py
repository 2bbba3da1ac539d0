"""Everything that writes files finds a bad place for them before the first step."""

import errno
import os
import re
import signal
import sys
from functools import partial

import fsspec
import pytest
import torch

from corehooks import CheckpointError, Trainer, callbacks, read_weights
from corehooks.cli import main
from tests.helpers import assert_same, batches, mse, sgd, small_model

WRITERS = {
    "checkpoints": lambda place: {"checkpoint_dir": place},
    "snapshots": lambda place: {"callbacks": [callbacks.EMASnapshotCallback(place, 1)]},
    "jsonl": lambda place: {"callbacks": [callbacks.JSONLLoggerCallback(f"{place}/m.jsonl")]},
    "tensorboard": lambda place: {"callbacks": [callbacks.TensorBoardCallback(place)]},
}


def train(step=mse, **settings):
    Trainer(max_iter=1, **settings).fit(small_model(), sgd, batches(), step=step)


@pytest.fixture(autouse=True)
def _at_home(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    (tmp_path / "file").touch()


BAD = [
    ("nosuchstore://bucket/run", "nosuchstore://bucket/run"),
    ("file/run", "file is a file"),
    ("/proc/run", "cannot be written"),  # Read-only even for root.
]


@pytest.mark.parametrize("writer", WRITERS)
@pytest.mark.parametrize(("place", "message"), BAD)
def test_a_bad_place_is_refused_at_the_start(writer, place, message):
    with pytest.raises((ValueError, OSError), match=message):
        train(lambda *_: pytest.fail("It began to train."), **WRITERS[writer](place))
    assert os.listdir() == ["file"]


@pytest.mark.parametrize(("place", "message"), BAD)
def test_so_it_is_by_the_commands(place, message, capsys):
    message = message.replace("://", ":/+")  # A command may have made a Path of it.
    for words in (
        ["export", "run", f"{place}/out.pt"],
        ["posthoc", "run", "--out", f"{place}/out.pt", "--sigma-rel", "0.1"],
        ["demo", "--checkpoint-dir", place],
    ):
        assert main(words) == 2
        assert re.search(message, capsys.readouterr().err)
    assert os.listdir() == ["file"]


@pytest.mark.parametrize("writer", ["jsonl", "tensorboard"])
def test_a_logger_refuses_a_url(writer):
    with pytest.raises(ValueError, match="not the URL"):
        train(**WRITERS[writer]("memory://runs"))


@pytest.mark.parametrize("writer", WRITERS)
def test_a_tilde_is_the_home_folder(writer):
    train(**WRITERS[writer]("~/run"))
    assert sorted(os.listdir()) == ["file", "home"]
    assert os.listdir("home/run")


def test_a_full_disk_is_called_full(monkeypatch, capsys):
    def full(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    train(checkpoint_dir="~/run")
    monkeypatch.setattr(os, "fsync", full)
    for writer in ("checkpoints", "snapshots"):
        with pytest.raises((CheckpointError, OSError), match=r"the disk is full|No space left"):
            train(**WRITERS[writer](writer))
        assert not os.listdir(writer)
    assert main(["export", "~/run", "~/out.pt"]) == 2
    assert "the disk is full" in capsys.readouterr().err
    assert os.listdir("home") == ["run"]


def test_an_interrupted_export_leaves_nothing(monkeypatch):
    train(checkpoint_dir="run")
    save, stop = torch.save, partial(signal.raise_signal, signal.SIGINT)
    monkeypatch.setattr(torch, "save", lambda *given: (save(*given), stop()))
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises((KeyboardInterrupt, SystemExit)):
            main(["export", "run", "out.pt"])
    finally:
        signal.signal(signal.SIGINT, handler)
    assert sorted(os.listdir()) == ["file", "run"]


def test_an_export_clears_away_what_a_killed_one_left():
    train(checkpoint_dir="run")
    os.mkdir(".out.pt.partial")
    torch.save({}, ".out.pt.partial/out.pt")
    assert main(["export", "run", "out.pt"]) == 0
    assert sorted(os.listdir()) == ["file", "out.pt", "run"]


def test_a_store_whose_package_is_missing_is_named_with_it(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "s3fs", None)
    monkeypatch.setattr(sys.modules["fsspec.registry"], "registry", {})
    with pytest.raises(ImportError, match="pip install s3fs"):
        Trainer(max_iter=1, checkpoint_dir="s3://bucket/run")
    assert main(["export", "s3://bucket/run", "out.pt"]) == 2
    assert "pip install s3fs" in capsys.readouterr().err


@pytest.mark.parametrize("form", ["memory://{}", "file://{}", "dir://run::file://{}"])
def test_other_kinds_of_url(tmp_path, form):
    """The last has real folders, which must be made and removed."""
    url, model = form.format(tmp_path), small_model()
    for steps in (2, 4):
        snapshots = callbacks.EMASnapshotCallback(url.replace("://run", "://run/deep/er"), 1)
        trainer = Trainer([snapshots], max_iter=steps, checkpoint_dir=url, save_iter=1, keep_last=1)
        trainer.fit(model, sgd, batches(), step=mse)
    assert_same(read_weights(trainer.run.last_checkpoint), dict(model.state_dict()))
    system, path = fsspec.url_to_fs(url)
    assert len(system.glob(f"{path}/step-*")) == 1
