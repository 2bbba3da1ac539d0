import argparse
import dataclasses
import json
import socket
from unittest import mock

import pytest
import torch
from omegaconf import OmegaConf

from corehooks import FunctionCallback, Trainer
from corehooks.callbacks import WandBCallback
from corehooks.cli import main
from tests.callbacks.wandb_files import as_dict, history, written
from tests.helpers import batches, mse, sgd, small_model

pytestmark = pytest.mark.usefixtures("offline_wandb")


def fit(*callbacks, step=mse, **settings):
    trainer = Trainer(callbacks, **{"max_iter": 4, "logging_iter": 2, **settings})
    trainer.fit(small_model(), sgd, batches(), step=step)


@pytest.mark.parametrize(
    "config",
    [
        OmegaConf.create({"sent": {"lr": 0.1}, "webhook": "MADEUP"}).sent,
        argparse.Namespace(lr=0.1),
        dataclasses.make_dataclass("Config", ["lr"])(0.1),
    ],
)
def test_what_is_written(tmp_path, caplog, config):
    callback = WandBCallback(project="p", config=config, log_train_loss_to_console=True)
    fit(callback, config={"storage": "AccountKey=MADEUP"})
    run = written(tmp_path, "run")[0]
    assert run.project == "p"
    assert as_dict(run.config.update).items() >= {"lr": 0.1}.items()
    assert not any(b"MADEUP" in path.read_bytes() for path in tmp_path.rglob("*.wandb"))
    rows = history(tmp_path)
    assert [(row["iteration"], row["optim/lr"]) for row in rows] == [(2, 0.1), (4, 0.1)]
    assert f"train/loss {rows[1]['train/loss']:.5g}" in caplog.text
    assert ("*", "iteration") in [(m.glob_name, m.step_metric) for m in written(tmp_path, "metric")]
    assert written(tmp_path, "exit")[0].exit_code == 0


def test_an_aborted_run_is_failed_and_resumed_under_its_id_with_no_row_lost(
    tmp_path, offline_wandb
):
    def own_log(iteration):
        offline_wandb.log({"mine": iteration})
        if iteration == 5 and not (tmp_path / "failed").exists():
            (tmp_path / "failed").touch()
            raise KeyboardInterrupt

    settings = {"max_iter": 6, "logging_iter": 1, "checkpoint_dir": tmp_path / "c", "save_iter": 2}
    mine = FunctionCallback(on_before_forward=own_log)
    with pytest.raises(KeyboardInterrupt):
        fit(WandBCallback(), mine, **settings)
    (tmp_path / "second").mkdir()
    fit(WandBCallback(dir=tmp_path / "second"), mine, **settings)
    folders = (tmp_path, tmp_path / "second")
    assert len({written(folder, "run")[0].run_id for folder in folders}) == 1
    assert [written(folder, "exit")[0].exit_code for folder in folders] == [1, 0]
    rows = [row for folder in folders for row in history(folder)]
    assert [row["iteration"] for row in rows if "train/loss" in row] == [1, 2, 3, 4, 5, 5, 6]
    assert [row["mine"] for row in rows if "mine" in row] == [0, 1, 2, 3, 4, 5, 4, 5]


def test_the_users_own_run_is_used_and_left_open(tmp_path, offline_wandb):
    with offline_wandb.init() as run:
        fit(WandBCallback())
        run.log({"after": 1})
    assert ["after" in row for row in history(tmp_path)] == [False, False, True]


def test_training_goes_on_when_wandb_fails(offline_wandb):
    steps = []
    closer = FunctionCallback(on_before_forward=lambda: steps.append(offline_wandb.finish()))
    with pytest.warns(UserWarning, match="training goes on") as caught:
        fit(WandBCallback(), closer)
    assert (len(steps), sum("W&B failed" in str(each.message) for each in caught)) == (4, 1)


def test_a_missing_key_or_package_gets_its_cure(monkeypatch, tmp_path):
    with socket.socket() as unanswered:  # Whatever happens, nothing leaves this machine.
        unanswered.bind(("127.0.0.1", 0))
        monkeypatch.setenv("WANDB_BASE_URL", f"http://127.0.0.1:{unanswered.getsockname()[1]}")
        monkeypatch.setenv("WANDB_MODE", "online")
        monkeypatch.setenv("NETRC", str(tmp_path / "none"))
        monkeypatch.delenv("WANDB_API_KEY", raising=False)
        with pytest.raises(RuntimeError, match="WANDB_API_KEY"):
            fit(WandBCallback())
    monkeypatch.setattr("corehooks.callbacks.wandb.find_spec", lambda name: None)
    with pytest.raises(ImportError, match="pip install wandb"):
        WandBCallback()


def test_the_demo_logs_and_profiles(tmp_path):
    assert main(["demo", "--steps", "10", "--wandb", "--profile", str(tmp_path / "t.json")]) == 0
    assert [row["iteration"] for row in history(tmp_path)] == [10]
    events = json.loads((tmp_path / "t.json").read_text())["traceEvents"]
    assert [event.get("name") for event in events].count("microstep") == 3
    assert main(["demo", "--profile", "notes.txt"]) == 2


def test_a_state_of_format_1_loads():
    callback = WandBCallback()
    callback.load_state_dict({"version": 1, "id": "3f9kq1xz"})
    assert callback.state_dict()["id"] == "3f9kq1xz"


def test_in_a_trainers_own_run_none_of_its_rows_is_dropped(tmp_path, offline_wandb):
    def theirs(name):
        return lambda iteration: offline_wandb.log({name: iteration}, step=iteration)

    logging = FunctionCallback(
        on_training_step_end=theirs("own"), on_validation_end=theirs("score")
    )
    with offline_wandb.init():
        trainer = Trainer([WandBCallback(), logging], max_iter=4, logging_iter=1, validation_iter=2)
        trainer.fit(small_model(), sgd, batches(), step=mse, val_loader=batches(1))
    logged = {
        name: [row["_step"] for row in history(tmp_path) if name in row]
        for name in ("own", "train/loss", "score", "val/loss")
    }
    assert list(logged.values()) == [[1, 2, 3, 4], [1, 2, 3, 4], [2, 4], [2, 4]]


def test_a_setting_that_is_none_counts_as_not_given(tmp_path):
    for max_iter in (2, 4):
        (folder := tmp_path / str(max_iter)).mkdir()
        callback = WandBCallback(id=None, resume=None, dir=folder)
        fit(callback, max_iter=max_iter, checkpoint_dir=tmp_path / "run")
    assert len({written(tmp_path / name, "run")[0].run_id for name in "24"}) == 1


def test_any_text_can_name_a_sample(tmp_path):
    names = ["a cat", "a fox, " * 99, "a fox, " * 99 + "!", "狐" * 200, "../../up", "a\\b"]
    images = {name: torch.rand(1, 3, 4, 4) for name in names}
    fit(WandBCallback(), FunctionCallback(on_train_start=lambda run: run.record_media("s", images)))
    assert len(list(tmp_path.glob("wandb/offline-*/files/media/images/**/*.png"))) == len(names)
    row = history(tmp_path)[0]
    captions = [each for key, value in row.items() if "captions" in key for each in value]
    assert set(captions) == {f"s/{name}" for name in names[1:]}


def test_a_run_in_shared_mode_gets_its_rows(tmp_path, offline_wandb):
    # That mode needs W&B's server. What sets it apart is that `step` raises.
    refusing = mock.PropertyMock(side_effect=RuntimeError("Cannot read the step in shared mode."))
    with offline_wandb.init() as run, mock.patch.object(type(run), "step", refusing):
        fit(WandBCallback())
    assert [row["iteration"] for row in history(tmp_path)] == [2, 4]
