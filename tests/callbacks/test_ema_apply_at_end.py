"""The average ends up in the model, and training still goes on from the raw weights."""

import copy
from functools import partial

import pytest
import torch
from torch import nn

from corehooks import (
    FunctionCallback,
    FusedAdamW,
    MasterWeightOptimizer,
    Trainer,
    read_weights,
)
from corehooks.callbacks import EMACallback
from tests.helpers import (
    assert_same,
    batches,
    mse,
    sgd,
    small_model,
)

OPTIMIZERS = [
    (torch.float32, sgd),
    (torch.bfloat16, FusedAdamW),
    (torch.bfloat16, partial(MasterWeightOptimizer, optimizer_class=torch.optim.AdamW)),
]


@pytest.mark.parametrize(("dtype", "optimizer"), OPTIMIZERS)
def test_apply_at_end_gives_the_average_and_training_still_goes_on_exactly(
    tmp_path, dtype, optimizer
):
    def run(folder, max_iter, **options):
        torch.manual_seed(0)
        model, averaging = small_model(dtype), EMACallback(0.5, **options)
        trainer = Trainer([averaging], max_iter=max_iter, checkpoint_dir=folder)
        trainer.fit(model, optimizer, batches(dtype=dtype), step=mse)
        return dict(model.state_dict()), dict(averaging.ema.model_state_dict())

    raw, average = run(None, 6, apply_at_end=False)
    run(tmp_path, 3, apply_at_end=True)
    for _ in ("goes on", "has nothing left to do"):
        ended = run(tmp_path, 6, apply_at_end=True)
        assert_same(ended, ({name: t.to(dtype) for name, t in average.items()}, average))
    assert_same(read_weights(tmp_path, raw=True), raw)


def test_two_averages_cannot_both_end_in_the_model():
    trainer = Trainer([EMACallback(apply_at_end=True) for _ in range(2)], max_iter=1)
    with pytest.raises(ValueError, match="Only one average"):
        trainer.fit(small_model(), sgd, batches(), step=mse)


@pytest.mark.parametrize(("dtype", "optimizer"), OPTIMIZERS)
def test_a_fit_with_nothing_to_do_does_not_lose_the_raw_weights(tmp_path, dtype, optimizer):
    def run(*ends):
        torch.manual_seed(0)
        model, averaging = small_model(dtype), EMACallback(0.5, apply_at_end=True)
        built = optimizer(model if optimizer is sgd else model.parameters())
        for steps in ends:
            stop = FunctionCallback(on_train_start=lambda run, n=steps: n or run.request_stop())
            trainer = Trainer([averaging, stop], max_iter=steps or 1)
            trainer.fit(model, built, batches(1, dtype=dtype), step=mse)
        return dict(averaging.ema.model_state_dict())

    assert_same(run(2, 0, 2), run(4))


@pytest.mark.parametrize("other", [{"index": 0}, {"dtype": torch.float32}])
def test_raw_weights_come_back_under_another_validate_with_or_precision(other):
    def run(state=None, index=1, dtype=torch.bfloat16):
        model, seen = small_model(dtype), []
        averaging = EMACallback([0.5, 0.9], validate_with=index, apply_at_end=True)
        if state:
            model.load_state_dict(state[0])
            averaging.load_state_dict(state[1])
        look = FunctionCallback(on_before_forward=lambda m: seen.append(m[0].bias.data.clone()))
        trainer = Trainer([averaging, look], max_iter=3)
        trainer.fit(model, partial(FusedAdamW, lr=0.1), batches(dtype=dtype), step=mse)
        return (model.state_dict(), averaging.state_dict()), seen[0]

    state, _ = run()
    _, start = run(state, **other)
    assert_same(start, state[1]["raw"]["0.bias"].to(start.dtype))


def test_a_buffer_that_changes_between_two_fits_does_not_cost_the_raw_weights():
    def raw_weights(recalibrate):
        torch.manual_seed(0)
        model, data = small_model().insert(1, nn.BatchNorm1d(8)), batches()
        optimizer, averaging = sgd(model), EMACallback(0.9, buffers="average", apply_at_end=True)
        for steps in (5, 1):
            Trainer([averaging], max_iter=steps).fit(model, optimizer, data, step=mse)
            if recalibrate:
                torch.optim.swa_utils.update_bn(data, model)
        return [averaging.state_dict()["raw"][name] for name, _ in model.named_parameters()]

    assert_same(raw_weights(True), raw_weights(False))


@pytest.mark.parametrize(
    ("options", "ends_with"),
    [
        ([{}], 0),
        ([{"apply_at_end": False}], "raw"),
        ([{"validate_with": None}], "raw"),
        ([{}, {}], 1),
        ([{}, {"validate_with": None}], 0),
        ([{}, {"apply_at_end": False}], "raw"),
        ([{"apply_at_end": True}, {}], 0),
    ],
)
def test_by_default_the_model_ends_with_what_validation_uses(tmp_path, options, ends_with):
    stack = [EMACallback(0.5 + index / 4, **each) for index, each in enumerate(options)]
    model, trainer = small_model(), Trainer(stack, max_iter=3, checkpoint_dir=tmp_path)
    trainer.fit(model, sgd, batches(), step=mse)
    raw = ends_with == "raw"
    expected = read_weights(tmp_path) if raw else stack[ends_with].ema.model_state_dict()
    assert_same(dict(model.state_dict()), dict(expected))


@pytest.mark.parametrize("excluded", [("0", "2"), ((), "2"), ("2", ())], ids=str)
def test_averages_of_several_parts_end_as_they_were_scored_and_train_on_exactly(excluded):
    def run(*ends):
        torch.manual_seed(0)
        model, scored = small_model(), []
        stack = [EMACallback(0.5 + i / 8, exclude=each) for i, each in enumerate(excluded)]
        look = FunctionCallback(on_validation_step_start=lambda m: scored.append(copy.deepcopy(m)))
        for steps in ends:
            Trainer([*stack, look], max_iter=steps).fit(
                model, sgd, batches(1), step=mse, val_loader=batches(1)
            )
            assert_same(model.state_dict(), scored[-1].state_dict())
        return model.state_dict()

    assert_same(run(2, 3), run(5))


def test_weights_that_are_changed_after_training_are_scored_as_they_are():
    model, averaging = small_model(), EMACallback(0.5)
    trainer = Trainer([averaging], max_iter=2)
    trainer.fit(model, sgd, batches(), step=mse)
    model[0].weight.data.zero_()
    score = trainer.validate(model, batches(1), step=mse)["val/loss"]
    assert score == mse(model, batches(1)[0]).item()
    assert not model[0].weight.any()
