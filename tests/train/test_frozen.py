"""Checkpoints that leave the frozen parameters out."""

import pytest
import torch
from torch import nn

from corehooks import CheckpointError, FunctionCallback, read_weights
from corehooks.callbacks import EMACallback
from tests.helpers import assert_same
from tests.train.short_runs import fit

BASE = {"0.weight", "0.bias", "2.weight", "2.bias"}


def tuned(base_seed=0):
    torch.manual_seed(base_seed)
    base = [nn.Linear(4, 500), nn.BatchNorm1d(500, affine=False), nn.Linear(500, 500)]
    return nn.Sequential(*(layer.requires_grad_(False) for layer in base), nn.Linear(500, 1))


def run(folder, steps, *callbacks, model=None, **options):
    model, options = model or tuned(), {"save_frozen": False, **options}
    fit(folder, *callbacks, model=model, optimizer=torch.optim.AdamW, max_iter=steps, **options)
    return dict(model.state_dict())


@pytest.mark.parametrize("options", [{}, {"async_save": True}, {"save_frozen": True}])
def test_a_resume_is_exact_and_an_export_says_what_it_lacks(tmp_path, options):
    run(tmp_path, 2, EMACallback(0.5))
    assert sum(path.stat().st_size for path in tmp_path.rglob("*.distcp")) < 100_000
    with pytest.warns(UserWarning, match="only what was trained"):
        assert read_weights(tmp_path, 0).keys() == tuned().state_dict().keys() - BASE
    assert_same(run(tmp_path, 4, EMACallback(0.5), **options), run(None, 4, EMACallback(0.5)))


@pytest.mark.parametrize("save_frozen", [False, True])
def test_another_base_is_refused_before_anything_is_loaded(tmp_path, save_frozen):
    run(tmp_path, 2)
    with pytest.raises(CheckpointError, match=r"other values of 0\.weight"):
        run(tmp_path, 4, model=(other := tuned(1)), save_frozen=save_frozen)
    assert_same(other.state_dict(), tuned(1).state_dict())


@pytest.mark.filterwarnings("ignore:.*only what was trained")
def test_what_has_changed_or_has_state_is_saved_though_it_is_frozen(tmp_path):
    def meddle(model, iteration):
        if iteration == 1:
            model[0].bias.data += 1
            model[2].bias.requires_grad_(False)

    def train(folder, steps):
        (model := tuned())[2].bias.requires_grad_()
        freeze = FunctionCallback(
            on_train_start=lambda iteration: model[2].bias.requires_grad_(not iteration)
        )
        return run(
            folder, steps, freeze, FunctionCallback(on_training_step_end=meddle), model=model
        )

    train(tmp_path, 2), train(tmp_path, 3)
    assert BASE & read_weights(tmp_path).keys() == {"0.bias", "2.bias"}
    assert_same(train(tmp_path, 5), train(None, 5))


def test_what_this_process_has_trained_and_then_frozen_is_no_base(tmp_path):
    model, options = tuned().requires_grad_(), {"save_frozen": False, "keep_last": 1}
    fit(tmp_path, model=model, optimizer=torch.optim.SGD, max_iter=2, **options)
    model[0].requires_grad_(False)
    fit(tmp_path, model=model, optimizer=torch.optim.SGD, max_iter=4, **options)
    assert_same(read_weights(tmp_path), dict(model.state_dict()))
