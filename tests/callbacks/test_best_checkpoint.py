import shutil
import warnings
from pathlib import Path

import pytest
import torch

from corehooks import FunctionCallback, Trainer
from corehooks.callbacks import BestCheckpointCallback, EarlyStoppingCallback
from tests.helpers import batches, mse, sgd, small_model

pytestmark = pytest.mark.filterwarnings("error")
LOSSES = [5, 1, 4, 3, 0, 6]


def fit(folder, steps, *callbacks):
    """The loss is best at step 2, and then at 5. The accuracy always rises."""

    def accuracy(metrics, iteration):
        metrics["val/accuracy"] = iteration

    stack = [FunctionCallback(on_before_log_metrics=accuracy), *callbacks]
    trainer = Trainer(stack, max_iter=steps, validation_iter=1, checkpoint_dir=folder, keep_last=1)
    trainer.fit(
        small_model(),
        sgd,
        batches(),
        step=mse,
        val_loader=batches(1),
        val_step=lambda model, batch: torch.tensor(LOSSES[trainer.run.iteration - 1]),
    )
    return trainer


def saved(folder):
    return sorted(int(path.name[5:]) for path in folder.glob("step-*"))


def test_two_callbacks_keep_each_others_best_also_through_a_resume(tmp_path):
    for steps, kept in ((2, [2]), (4, [2, 4]), (6, [5, 6])):
        both = BestCheckpointCallback(), BestCheckpointCallback("val/accuracy", mode="max")
        trainer = fit(tmp_path, steps, *both)
        assert saved(tmp_path) == sorted(trainer.run.kept) == kept
        assert {each.path for each in both} == {str(each) for each in tmp_path.glob("step-*")}


@pytest.mark.parametrize("ends", [[6], [3, 6]])
@pytest.mark.parametrize("at", ["on_validation_start", "on_save_checkpoint_start"])
def test_the_users_pin_outlasts_the_callbacks(tmp_path, ends, at):
    def pin(run, iteration):
        if iteration == 2:
            run.pin_checkpoint() if at == "on_validation_start" else run.pinned.add(2)

    for steps in ends:
        trainer = fit(tmp_path, steps, BestCheckpointCallback(), FunctionCallback(**{at: pin}))
    assert (saved(tmp_path), trainer.run.pinned, trainer.run.kept) == ([2, 5, 6], {2}, {2, 5})


def test_the_callbacks_pin_outlasts_the_users(tmp_path):
    def keep_only_this(run, iteration):
        run.pinned.discard(iteration - 1)
        run.pin_checkpoint()

    fit(tmp_path, 4, BestCheckpointCallback(), FunctionCallback(on_validation_end=keep_only_this))
    assert saved(tmp_path) == [2, 4]


def test_pinned_is_the_users_own_set(tmp_path):
    trainer = fit(tmp_path, 3, BestCheckpointCallback())
    trainer.run.pinned = {1, 2}
    trainer.run.pinned.discard(2)
    assert (trainer.run.pinned, trainer.run.kept) == ({1}, {1, 2})


@pytest.mark.parametrize("move", [shutil.move, shutil.copytree])
def test_the_path_follows_the_run(tmp_path, move):
    fit(tmp_path / "old", 3, BestCheckpointCallback())
    move(tmp_path / "old", tmp_path / "new")
    fit(tmp_path / "new", 4, best := BestCheckpointCallback())
    assert best.path == str(tmp_path / "new/step-00000002")
    shutil.rmtree(best.path)
    assert best.path is None


def test_a_run_that_was_copied_without_its_best_says_so(tmp_path):
    fit(tmp_path, 3, BestCheckpointCallback())
    shutil.rmtree(tmp_path / "step-00000002")
    with pytest.warns(UserWarning, match="checkpoint of iteration 2.* is no longer in"):
        fit(tmp_path, 4, best := BestCheckpointCallback())
    assert (best.path, best.best) == (None, 1)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"mode": "max"}, "saved with mode='min', and now has mode='max'.*pass mode='min'"),
        (
            {"metric": "val/accuracy", "mode": "min"},
            "with metric='val/loss', and now has metric='val/accuracy'",
        ),
    ],
)
def test_another_metric_or_mode_starts_a_new_ranking_and_deletes_nothing(
    tmp_path, options, message
):
    fit(tmp_path, 2, BestCheckpointCallback())
    with pytest.warns(UserWarning, match=message):
        fit(tmp_path, 4, best := BestCheckpointCallback(**options))
    assert (best.iteration, saved(tmp_path)) == (3, [2, 3, 4])


def test_the_mode_of_an_older_state_is_read_off_its_ranking():
    state = {"version": 1, "metric": "val/loss", "best": [[1.0, 2, None], [3.0, 4, None]]}
    BestCheckpointCallback(keep=2).load_state_dict(state)
    with pytest.warns(UserWarning, match="saved with mode='min'"):
        BestCheckpointCallback(keep=2, mode="max").load_state_dict(state)


@pytest.mark.parametrize(("before", "after", "kept"), [(3, 1, [2, 4]), (1, 2, [2, 4])])
def test_another_keep_takes_effect(tmp_path, before, after, kept):
    fit(tmp_path, 3, BestCheckpointCallback(keep=before))
    trainer = fit(tmp_path, 4, best := BestCheckpointCallback(keep=after))
    assert (saved(tmp_path), len(trainer.run.kept)) == (kept, after)
    assert Path(best.path).name == "step-00000002"


@pytest.mark.parametrize(
    ("options", "message", "end"),
    [
        ({}, None, 4),
        ({"patience": 3}, None, 6),
        ({"patience": 1}, None, 3),
        ({"min_delta": 0.5}, "min_delta=0.0, and now has min_delta=0.5.*patience starts", 6),
        ({"mode": "max"}, "mode='min', and now has mode='max'.*forgets the best value, 1", 6),
        ({"metric": "val/accuracy", "mode": "max"}, "with metric='val/loss', mode='min'", 6),
    ],
)
def test_early_stopping_resumes_with_the_settings_that_it_is_given(tmp_path, options, message, end):
    fit(tmp_path, 3, EarlyStoppingCallback(patience=2))
    with pytest.warns(UserWarning, match=message) if message else warnings.catch_warnings():
        trainer = fit(tmp_path, 6, EarlyStoppingCallback(**{"patience": 2, **options}))
    assert trainer.run.iteration == end
    assert trainer.stop_reason == (
        "early stopping: val/loss no longer improves" if end < 6 else None
    )


@pytest.mark.parametrize("kind", [BestCheckpointCallback, EarlyStoppingCallback])
def test_having_nothing_to_score_is_said_before_the_first_step(tmp_path, kind):
    trainer = Trainer([kind()], max_iter=2, checkpoint_dir=tmp_path)
    with pytest.raises(ValueError, match="watches 'val/loss', but this run never validates"):
        trainer.fit(small_model(), sgd, batches(), step=mse)
    assert trainer.run.iteration == 0


@pytest.mark.parametrize("kind", [BestCheckpointCallback, EarlyStoppingCallback])
def test_only_a_loss_goes_without_a_mode(kind):
    for loss in ("eval_loss", "val_loss_epoch", "Loss/val", "val_loss/dataloader_idx_0"):
        kind(loss)
    for other in ("val_acc", "loss/val_acc", "loss_scale", "glossary"):
        with pytest.raises(ValueError, match="needs a mode"):
            kind(other)


def test_a_run_that_cannot_save_is_refused_before_its_first_step():
    trainer = Trainer([BestCheckpointCallback()], max_iter=2)
    with pytest.raises(ValueError, match="needs a checkpoint_dir"):
        trainer.fit(small_model(), sgd, batches(), step=mse, val_loader=batches(1))
    assert trainer.run.iteration == 0
