"""What callbacks record reaches the loggers of Lightning and Hugging Face."""

import csv
from unittest import mock

import lightning.pytorch as pl
import pytest
import torch
import transformers
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger, WandbLogger
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from transformers import integrations

from corehooks import FunctionCallback
from corehooks.bridges.hf import HFBridge
from corehooks.bridges.lightning import LightningBridge
from corehooks.callbacks import EMACallback, SamplingCallback, WandBCallback
from corehooks.run._metrics import StandardMetrics
from corehooks.testing import Recorder
from tests.bridges.in_hf import build
from tests.bridges.in_lightning import QUIET, Module, loader
from tests.callbacks.wandb_files import history

with_and_without_our_logger = pytest.mark.parametrize(
    "logger", [list, lambda: [Recorder("on_log_metrics")]], ids=["alone", "beside ours"]
)


def counting(name="mine"):
    return FunctionCallback(on_training_step_end=lambda run, iteration: run.record(name, iteration))


def scoring(name):
    """The score is best at step 2."""
    return FunctionCallback(
        on_validation_step_end=lambda run, iteration: run.record(name, abs(iteration - 2))
    )


def sampling():
    return SamplingCallback(lambda model: {"image": torch.rand(1, 3, 2, 2), "text": "a_b"}, 4)


def lightning(folder, ours, *theirs, **settings):
    settings = QUIET | {"max_steps": 6, "log_every_n_steps": 2} | settings
    trainer = pl.Trainer(
        callbacks=[*theirs, LightningBridge(ours)], default_root_dir=folder, **settings
    )
    trainer.fit(Module(), loader(10), loader(2))
    return trainer


def column(logger, name):
    with open(f"{logger.log_dir}/metrics.csv") as file:
        return [(int(row["step"]), float(row[name])) for row in csv.DictReader(file) if row[name]]


def logged_by(trainer, name):
    return [(row["step"], row[name]) for row in trainer.state.log_history if name in row]


def scalars(board, name):
    return [(each.step, each.value) for each in board.Scalars(name)]


@with_and_without_our_logger
def test_lightnings_loggers_get_metrics_and_samples_once(tmp_path, logger):
    table, events = CSVLogger(tmp_path, "csv"), TensorBoardLogger(tmp_path, "board")
    lightning(tmp_path, [counting(), sampling(), *logger()], logger=[table, events])
    board = EventAccumulator(events.log_dir).Reload()
    # Lightning counts its rows from 0.
    assert column(table, "mine") == scalars(board, "mine") == [(1, 1.5), (3, 3.5), (5, 5.5)]
    assert [each.step for each in board.Images("samples/raw/image")] == [4]
    assert any("samples/raw/text" in tag for tag in board.Tags()["tensors"])
    assert "train/loss" not in board.Tags()["scalars"]


@with_and_without_our_logger
def test_hugging_faces_loggers_get_metrics_and_samples_once(tmp_path, logger):
    from torch.utils.tensorboard import SummaryWriter

    events = integrations.TensorBoardCallback(SummaryWriter(tmp_path / "board"))
    bridge = HFBridge([counting(), sampling(), *logger()])
    trainer, plain = (
        build(tmp_path / name, *each, max_steps=6, eval_strategy="no")
        for name, each in [("with", (bridge, events)), ("without", ())]
    )
    trainer.train(), plain.train()
    board = EventAccumulator(str(tmp_path / "board")).Reload()
    expected = [(2, 1.5), (4, 3.5), (6, 5.5)]
    assert logged_by(trainer, "mine") == scalars(board, "train/mine") == expected
    assert logged_by(trainer, "loss") == logged_by(plain, "loss")
    assert [each.step for each in board.Images("samples/raw/image")] == [4]


@with_and_without_our_logger
def test_lightning_stops_early_and_picks_its_best_by_our_metric(tmp_path, logger):
    best = ModelCheckpoint(tmp_path, "{step}", monitor="distance", save_on_train_epoch_end=False)
    stopper = EarlyStopping("distance", patience=2, check_on_train_epoch_end=False)
    ours = [scoring("distance"), *logger()]
    trainer = lightning(tmp_path, ours, stopper, best, val_check_interval=1)
    assert (trainer.global_step, best.best_model_path) == (4, str(tmp_path / "step=2.ckpt"))


@with_and_without_our_logger
def test_hugging_face_stops_early_and_picks_its_best_by_our_metric(tmp_path, logger):
    settings = {"metric_for_best_model": "distance", "greater_is_better": False}
    settings |= {"eval_steps": 1, "save_steps": 1, "load_best_model_at_end": True}
    bridge = HFBridge([scoring("distance"), *logger()])
    trainer = build(tmp_path, transformers.EarlyStoppingCallback(2), bridge, **settings)
    trainer.train()
    assert logged_by(trainer, "eval_distance") == [(1, 1), (2, 0), (3, 1), (4, 2)]
    assert trainer.state.best_model_checkpoint == str(tmp_path / "checkpoint-2")
    assert len(logged_by(trainer, "eval_loss")) == 4


@with_and_without_our_logger
def test_the_trainers_own_values_stay(tmp_path, logger):
    tables = [CSVLogger(tmp_path, name) for name in "ab"]
    for table, ours in zip(tables, ([scoring("score"), *logger()], []), strict=True):
        lightning(tmp_path, ours, logger=table, val_check_interval=3)
    assert column(tables[0], "score") == column(tables[1], "score")
    assert [value for _, value in column(tables[0], "callbacks/score")] == [1, 4]

    bridge = HFBridge([counting("learning_rate"), scoring("loss"), *logger()])
    trainer, plain = build(tmp_path / "c", bridge), build(tmp_path / "d")
    trainer.train(), plain.train()
    for name in ("learning_rate", "eval_loss"):
        assert logged_by(trainer, name) == logged_by(plain, name)
    assert logged_by(trainer, "eval_callbacks/loss")[:2] == [(3, 1), (6, 4)]
    assert logged_by(trainer, "callbacks/learning_rate")[0] == (2, 1.5)


def test_a_run_that_records_nothing_logs_nothing(tmp_path):
    with mock.patch.object(StandardMetrics, "log") as log:
        lightning(tmp_path, [EMACallback()], limit_val_batches=0)
        build(tmp_path, HFBridge([EMACallback()]), eval_strategy="no").train()
    assert not log.called


@pytest.mark.parametrize("with_ours", [False, True])
@pytest.mark.parametrize("host", ["lightning", "hf"])
def test_wandb_gets_each_value_once(tmp_path, offline_wandb, host, with_ours):
    ours = [counting(), sampling(), *([WandBCallback()] if with_ours else [])]
    with offline_wandb.init():
        if host == "lightning":
            lightning(tmp_path, ours, logger=WandbLogger(save_dir=tmp_path))
        else:
            theirs = integrations.WandbCallback()
            build(tmp_path / "run", theirs, HFBridge(ours), max_steps=6, eval_steps=6).train()
    rows = history(tmp_path)
    values = [value for row in rows for key, value in row.items() if key.endswith("mine")]
    assert values == [1.5, 3.5, 5.5]
    assert sum(any(key.startswith("samples/raw/image") for key in row) for row in rows) == 1


def at_the_ends():
    return FunctionCallback(
        on_epoch_end=lambda run, iteration: run.record("of_epoch", iteration),
        on_train_end=lambda run: run.record("final", 7),
    )


@with_and_without_our_logger
def test_lightning_gets_what_is_recorded_last(tmp_path, logger):
    lightning(tmp_path, [at_the_ends(), *logger()], logger=(table := CSVLogger(tmp_path)))
    assert [value for name in ("of_epoch", "final") for _, value in column(table, name)] == [6, 7]


@with_and_without_our_logger
def test_hugging_face_gets_what_is_recorded_last(tmp_path, logger):
    stop = FunctionCallback(
        on_training_step_end=lambda run, iteration: run.request_stop() if iteration == 3 else None
    )
    bridge = HFBridge([counting(), stop, at_the_ends(), *logger()])
    (trainer := build(tmp_path, bridge, eval_strategy="no")).train()
    assert logged_by(trainer, "mine") == [(2, 1.5), (3, 3)]
    assert logged_by(trainer, "final") == [(3, 7)]


@with_and_without_our_logger
def test_lightning_monitors_each_epochs_own_value_without_validation(tmp_path, logger):
    saver = ModelCheckpoint(tmp_path, monitor="of_epoch", save_top_k=-1)
    bridge = LightningBridge([counting(), at_the_ends(), *logger()])
    callbacks = [bridge, saver, EarlyStopping("mine", mode="max")]
    pl.Trainer(callbacks=callbacks, max_epochs=3, **QUIET).fit(Module(), loader(4))
    assert list(saver.best_k_models.values()) == [4, 8, 12]
