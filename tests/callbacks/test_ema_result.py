"""Which weights are the result of a run, and when an average is none."""

import copy
import math

import pytest
import torch
from torch import nn

from corehooks import EMA, FunctionCallback, Trainer, WarmupDecay, read_weights
from corehooks.callbacks import BestCheckpointCallback, EMACallback
from corehooks.cli import main
from tests.helpers import assert_same, batches, cloned, mse, perturb, sgd, small_model

pytestmark = pytest.mark.filterwarnings("error")


def fit(*callbacks, model=None, val_loader=None, **settings):
    torch.manual_seed(0)
    model = model or small_model()
    trainer = Trainer(callbacks, **{"max_iter": 6, **settings})
    trainer.fit(model, sgd, batches(), step=mse, val_loader=val_loader)
    return cloned(model.state_dict())


def test_an_average_that_is_mostly_its_start_leaves_the_model_its_trained_weights(tmp_path):
    with pytest.warns(UserWarning, match="more than half its starting copy.*WarmupDecay"):
        assert_same(fit(EMACallback(0.9), checkpoint_dir=tmp_path), fit())  # 0.9 ** 6 is 0.53.
    assert_same(read_weights(tmp_path), fit())


@pytest.mark.parametrize(
    "make",
    [
        lambda: EMACallback(0.89),  # 0.89 ** 6 is 0.497.
        lambda: EMACallback(WarmupDecay(0.9999)),
        lambda: EMACallback(0.9999, apply_at_end=True),
        lambda: EMACallback(0.9999, start_from=small_model()),
    ],
)
def test_any_other_average_ends_in_the_model(make):
    assert_same(fit(averaging := make()), dict(averaging.ema.model_state_dict()))


def test_the_metrics_of_a_validation_are_logged_while_the_model_has_the_average():
    def look(metrics, run):
        if "val/loss" in metrics:
            scores.append((metrics["val/loss"], mse(model, batches(1)[0]).item()))

    model, scores = small_model(), []
    looking = FunctionCallback(on_log_metrics=look)
    fit(EMACallback(0.5), looking, model=model, val_loader=batches(1), validation_iter=2)
    assert len(scores) == 3
    assert all(logged == pytest.approx(own) for logged, own in scores)


def test_a_best_checkpoint_holds_the_step_at_which_its_metric_was_recorded(tmp_path):
    def record(iteration, run):
        if iteration in (3, 7):
            run.record("fid", float(iteration))

    best, recording = (
        BestCheckpointCallback("fid", mode="min"),
        FunctionCallback(on_training_step_end=record),
    )
    fit(recording, best, checkpoint_dir=tmp_path, max_iter=10, logging_iter=5)
    assert_same(read_weights(best.path), fit(max_iter=3))


@pytest.mark.parametrize("validates", [False, True])
def test_nan_weights_are_not_hidden_by_the_average(validates):
    def diverge(model, iteration):
        if iteration == 3:
            model[0].weight.data.fill_(math.nan)

    settings = {"val_loader": batches(1), "validation_iter": 4} if validates else {}
    with pytest.raises(FloatingPointError, match="diverged"):
        fit(EMACallback(0.5), FunctionCallback(on_training_step_end=diverge), **settings)


def test_a_copied_buffer_that_is_nan_keeps_its_last_value():
    ema = EMA(model := nn.BatchNorm1d(2), 0.5)
    for values in ([1.0, 2.0], [math.nan, 3.0]):
        model.running_mean.copy_(torch.tensor(values))
        ema.update()
    assert ema.model_state_dict()["running_mean"].tolist() == [1, 3]


@pytest.mark.parametrize("applies", [None, False])
@pytest.mark.parametrize("is_the_same_module", [False, True])
def test_the_next_fold_starts_its_own_average(applies, is_the_same_module):
    model, averaging = small_model(), EMACallback(0.5, apply_at_end=applies)
    second = copy.deepcopy(model)
    perturb(second)
    fit(alone := EMACallback(0.5, apply_at_end=applies), model=copy.deepcopy(second))
    fit(averaging, model=model)
    if is_the_same_module:
        model.load_state_dict(second.state_dict())
    fit(averaging, model=model if is_the_same_module else second)
    assert_same(averaging.ema.state_dict(), alone.ema.state_dict())


@pytest.mark.parametrize("applies", [None, False])
def test_a_second_fit_of_the_same_weights_goes_on_with_the_average(applies):
    model, averaging = small_model(), EMACallback(0.5, apply_at_end=applies)
    for _ in range(2):
        fit(averaging, model=model)
    assert averaging.ema.steps == 12


def test_a_plain_file_of_a_model_and_its_average_is_exported(tmp_path, capsys):
    ema = EMA(model := small_model(), 0.5)
    perturb(model)
    ema.update()
    torch.save({"model": model.state_dict(), "ema": ema.state_dict()}, path := tmp_path / "own.pt")
    assert_same(read_weights(path, 0), dict(ema.model_state_dict()))
    assert main(["export", str(path), str(tmp_path / "raw.pt"), "--raw"]) == 0
    assert "the raw weights" in capsys.readouterr().out
    assert_same(torch.load(tmp_path / "raw.pt"), dict(model.state_dict()))


@pytest.mark.parametrize("second", [None, True])
def test_apply_at_end_on_one_part_leaves_another_part_its_own_average(second):
    def parts(first, second):
        yield EMACallback(0.5, exclude="0", apply_at_end=first)
        yield EMACallback(0.5, exclude="[1-9]*", apply_at_end=second)

    assert_same(fit(*parts(True, second)), fit(*parts(None, None)))


def test_scoring_a_checkpoint_does_not_take_an_average_that_its_run_passed_over(tmp_path):
    with pytest.warns(UserWarning, match="starting copy"):
        trained = fit(EMACallback(0.999), checkpoint_dir=tmp_path)
    model, scorer = small_model(), Trainer([EMACallback(0.999)], max_iter=1)
    scores = scorer.validate(model, batches(1), step=mse, checkpoint=tmp_path)
    assert_same(cloned(model.state_dict()), trained)
    assert scores["val/loss"] == pytest.approx(mse(model.eval(), batches(1)[0]).item())
