"""The clock under Lightning, which has its own ideas of when a run may end."""

import lightning.pytorch as pl
import pytest
import torch
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from lightning.pytorch.plugins import AsyncCheckpointIO

from corehooks import FunctionCallback
from corehooks.bridges.lightning import LightningBridge
from corehooks.callbacks import ClockCallback
from corehooks.testing import Recorder
from tests.bridges.in_lightning import QUIET, Module, loader


@pytest.fixture
def fit(tmp_path, monkeypatch):
    """A step takes 10 s."""
    now = [0.0]
    monkeypatch.setattr("corehooks.callbacks.clock.monotonic", lambda: now[0])

    def tick():
        now[0] += 10

    def fit(clock, *theirs, ckpt_path=None, model=None, **settings):
        recorder = Recorder("on_train_start", "on_validation_start", "on_save_checkpoint_start")
        ours = [FunctionCallback(on_training_step_end=tick), ClockCallback(**clock), recorder]
        callbacks = [LightningBridge(ours), ModelCheckpoint(tmp_path, save_last=True), *theirs]
        trainer = pl.Trainer(callbacks=callbacks, max_epochs=3, **QUIET, **settings)
        trainer.fit(model or Module(), loader(20), loader(2), ckpt_path=ckpt_path)
        return trainer, lambda hook: [call["iteration"] for call in recorder.arguments_of(hook)]

    return fit


@pytest.mark.parametrize("settings", [{}, {"min_epochs": 2}, {"min_steps": 30}])
def test_when_time_is_up_it_saves_once_and_does_not_validate(fit, tmp_path, settings):
    trainer, fired = fit({"stop_after": 35}, EarlyStopping("score"), **settings)
    assert (trainer.global_step, fired("on_save_checkpoint_start")) == (3, [3])
    assert fired("on_validation_start") == []
    assert len(list(tmp_path.glob("*.ckpt"))) == 1
    for name, value in settings.items():
        assert getattr(trainer, name) == value


@pytest.mark.parametrize("plugins", [list, lambda: [AsyncCheckpointIO()]])
def test_last_finds_the_newest_save_and_older_ones_go(fit, tmp_path, plugins):
    trainer, fired = fit({"save_every": 15, "stop_after": 95}, plugins=plugins())
    assert fired("on_save_checkpoint_start") == [2, 4, 6, 8, 9]
    assert [path.name[-11:] for path in tmp_path.glob("*.ckpt")] == ["step=9.ckpt"]
    trainer, fired = fit({"stop_after": 25}, ckpt_path="last")
    assert (fired("on_train_start"), trainer.global_step) == ([9], 11)
    assert [path.name[-12:] for path in tmp_path.glob("*.ckpt")] == ["step=11.ckpt"]


def test_a_plateau_schedule_does_not_miss_the_validation_that_had_no_time(fit):
    class OnPlateau(Module):
        def configure_optimizers(self):
            optimizer = torch.optim.SGD(self.parameters())
            scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer)
            return [optimizer], [{"scheduler": scheduler, "monitor": "score"}]

    trainer, fired = fit({"stop_after": 205}, model=OnPlateau())
    assert (trainer.global_step, fired("on_validation_start")) == (20, [])
