"""Scoring a model or its newest checkpoint, without training."""

import pytest
import torch

from corehooks import CheckpointError, Trainer, read_weights
from corehooks.callbacks import BestCheckpointCallback, EarlyStoppingCallback, EMACallback
from corehooks.testing import Recorder
from tests.helpers import assert_same, batches, cloned, mse, perturb, sgd, small_model

pytestmark = pytest.mark.filterwarnings("error")


def files_in(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def trained(folder, *callbacks):
    """The model, and the last validation's loss."""
    model, recorder = small_model(), Recorder("on_log_metrics")
    trainer = Trainer([*callbacks, recorder], max_iter=4, checkpoint_dir=folder)
    trainer.fit(model, sgd, batches(), step=mse, val_loader=batches(2))
    return model, recorder.arguments_of("on_log_metrics")[-1]["metrics"]["val/loss"]


def score(trainer, model, checkpoint=None):
    return trainer.validate(model, batches(2), step=mse, checkpoint=checkpoint)["val/loss"]


def test_a_model_is_scored_as_it_is():
    model = small_model()
    before = cloned(model.state_dict())
    metrics = Trainer(max_iter=1).validate(model, batches(2), step=mse)
    expected = sum(mse(model, batch).item() for batch in batches(2)) / 2
    assert metrics["val/loss"] == pytest.approx(expected)
    assert model.training
    assert_same(model.state_dict(), before)


@pytest.mark.parametrize(
    "callbacks", [list, lambda: [EMACallback(0.5), BestCheckpointCallback()]], ids=["raw", "ema"]
)
def test_the_newest_checkpoint_scores_as_in_training_and_stays_untouched(tmp_path, callbacks):
    model, loss = trained(tmp_path, *callbacks())
    before, fresh = files_in(tmp_path), small_model()
    perturb(fresh)
    trainer = Trainer(callbacks(), max_iter=4, checkpoint_dir=tmp_path)
    metrics = trainer.validate(fresh, batches(2), step=mse, checkpoint="last")
    assert (metrics["iteration"], metrics["val/loss"]) == (4, loss)
    assert_same(fresh.state_dict(), model.state_dict())
    assert files_in(tmp_path) == before


@pytest.mark.parametrize("saves", [False, True])
def test_the_trainer_that_has_just_trained_scores_the_same(tmp_path, saves):
    model, recorder = small_model(), Recorder("on_log_metrics")
    folder = tmp_path if saves else None
    trainer = Trainer([EMACallback(0.5), recorder], max_iter=4, checkpoint_dir=folder)
    trainer.fit(model, sgd, batches(), step=mse, val_loader=batches(2))
    loss = recorder.arguments_of("on_log_metrics")[-1]["metrics"]["val/loss"]
    assert trainer.validate(model, batches(2), step=mse)["val/loss"] == loss


def test_a_fit_of_no_steps_validates():
    recorder = Recorder("on_log_metrics")
    trainer = Trainer([recorder], max_iter=0)
    trainer.fit(small_model(), sgd, batches(), step=mse, val_loader=batches(2))
    (call,) = recorder.arguments_of("on_log_metrics")
    assert "val/loss" in call["metrics"]


def test_mistakes(tmp_path):
    with pytest.raises(TypeError, match="val_loader is a dict"):
        Trainer(max_iter=1).validate(small_model(), {"a": batches(1)}, step=mse)
    trained(tmp_path)
    with pytest.raises(CheckpointError, match="does not fit"):
        score(Trainer(max_iter=1, checkpoint_dir=tmp_path), torch.nn.Linear(1, 1), "last")
    with pytest.raises(ValueError, match="checkpoint_dir"):
        score(Trainer(max_iter=1), small_model(), "last")


def test_random_weights_are_not_scored_in_place_of_a_checkpoint(tmp_path):
    trainer = Trainer(max_iter=1, checkpoint_dir=tmp_path / "mistyped")
    with pytest.raises(ValueError, match="say what to score"):
        score(trainer, small_model())
    for checkpoint in ("last", tmp_path / "missing"):
        with pytest.raises(CheckpointError, match="no checkpoint"):
            score(trainer, small_model(), checkpoint)
    assert not list(tmp_path.iterdir())


def test_weights_that_were_loaded_after_training_are_scored_and_stay(tmp_path):
    model = small_model()
    trainer = Trainer([EMACallback(0.5)], max_iter=4, checkpoint_dir=tmp_path, save_iter=2)
    trainer.fit(model, sgd, batches(), step=mse)
    last, first = score(trainer, model), min(tmp_path.glob("step-*"))
    model.load_state_dict(weights := read_weights(first))
    assert score(trainer, model) == score(Trainer(max_iter=1), small_model(), first) != last
    assert_same(dict(model.state_dict()), weights)


def test_one_trainer_scores_each_new_model_with_the_checkpoints_average(tmp_path):
    _, loss = trained(tmp_path, EMACallback(0.5))
    trainer = Trainer([EMACallback(0.5)], max_iter=4, checkpoint_dir=tmp_path)
    for _ in range(2):
        assert score(trainer, small_model(), "last") == loss


def test_scoring_asks_for_no_state_and_finds_an_average_under_another_name(tmp_path):
    _, loss = trained(tmp_path, EMACallback(0.5), EarlyStoppingCallback())
    others = {"best": BestCheckpointCallback(), "renamed": EMACallback(0.5)}
    trainer = Trainer(others, max_iter=4, checkpoint_dir=tmp_path)
    assert score(trainer, small_model(), "last") == loss


def test_callbacks_that_watch_a_training_metric_do_not_miss_it():
    watchers = [BestCheckpointCallback("train/loss"), EarlyStoppingCallback("train/loss")]
    assert Trainer(watchers, max_iter=4).validate(small_model(), batches(2), step=mse)["val/loss"]
