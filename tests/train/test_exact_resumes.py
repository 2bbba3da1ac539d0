"""A resume gives back exactly what was saved."""

import copy
import shutil
from functools import partial

import pytest
import torch
from torch import nn
from torch.optim.lr_scheduler import StepLR

from corehooks import (
    CheckpointError,
    CombinedOptimizer,
    FusedAdamW,
    MasterWeightOptimizer,
    Trainer,
    read_weights,
)
from corehooks._checkpoint import reader
from tests.helpers import assert_same, batches, mse, small_model
from tests.train.programs import combinations
from tests.train.short_runs import fit, saved


@pytest.mark.parametrize("seed", range(150))
def test_any_combination_resumes_bit_for_bit(tmp_path, seed):
    combinations.check(seed, tmp_path)


@pytest.mark.parametrize(
    "kind",
    [
        FusedAdamW,
        partial(MasterWeightOptimizer, optimizer_class=torch.optim.AdamW, fused=True),
        lambda parameters: CombinedOptimizer([torch.optim.AdamW(parameters, fused=True)]),
    ],
)
def test_state_that_our_optimizers_load_takes_the_layout_of_the_weights(kind):
    def step(model, optimizer):
        model.weight.grad = torch.empty_like(model.weight).copy_(gradient)
        optimizer.step()
        return model.weight.detach()

    model, gradient = nn.Conv2d(3, 4, 2).bfloat16(), torch.randn(4, 3, 2, 2)
    step(model, optimizer := kind(model.parameters()))
    twin = copy.deepcopy(model).to(memory_format=torch.channels_last)
    (loaded := kind(twin.parameters())).load_state_dict(copy.deepcopy(optimizer.state_dict()))
    torch.testing.assert_close(step(twin, loaded), step(model, optimizer))
    moments = (each.state_dict()["state"][0]["exp_avg"] for each in (loaded, optimizer))
    torch.testing.assert_close(*moments)


SETTINGS = {"lr": 0.1, "step_size": 2, "max_grad_norm": 1, "batch_size": 4, "grad_accum_iter": 1}


def sweep(folder, max_iter=4, **changes):
    lr, step_size, max_grad_norm, batch_size, grad_accum_iter = (SETTINGS | changes).values()
    optimizer = FusedAdamW((model := small_model()).parameters(), lr, max_grad_norm=max_grad_norm)
    loader = torch.utils.data.DataLoader(torch.ones(32, 4), batch_size)
    Trainer(max_iter=max_iter, checkpoint_dir=folder, grad_accum_iter=grad_accum_iter).fit(
        model,
        optimizer,
        loader,
        step=lambda m, x: m(x).mean(),
        scheduler=StepLR(optimizer, step_size),
    )
    return dict(model.state_dict())


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", SETTINGS)
def test_a_fit_with_nothing_to_train_and_other_settings_is_refused(tmp_path, name):
    finished, other = sweep(tmp_path), {name: 2 * SETTINGS[name]}
    assert_same(sweep(tmp_path), finished)
    with pytest.raises(CheckpointError, match=rf"{name} is {other[name]} here.*own checkpoint_dir"):
        sweep(tmp_path, **other)
    assert_same(sweep(tmp_path, 6, **other), sweep(tmp_path, 6, **other))


@pytest.mark.parametrize("moment", ["state_of", "fill"])
@pytest.mark.parametrize("use", ["export", "validate"])
def test_a_reader_beside_a_job_takes_the_newest_again(tmp_path, monkeypatch, moment, use):
    def overtaken(*arguments):
        monkeypatch.undo()
        fit(tmp_path, model=model, max_iter=5, keep_last=1)
        return original(*arguments)

    fit(tmp_path, model=(model := small_model()))
    original = getattr(reader.Checkpoint, moment)
    monkeypatch.setattr(reader.Checkpoint, moment, overtaken)
    if use == "export":
        assert_same(read_weights(tmp_path), dict(model.state_dict()))
    else:
        scorer = Trainer(max_iter=1, checkpoint_dir=tmp_path)
        metrics = scorer.validate(small_model(), batches(1), step=mse, checkpoint="last")
        assert metrics["iteration"] == 5
    assert saved(tmp_path) == ["5"]


def test_a_checkpoint_that_has_lost_its_files_is_still_called_damaged(tmp_path):
    fit(tmp_path)
    shutil.rmtree(next(tmp_path.glob("step-*/data-*")))
    with pytest.raises(CheckpointError, match="is damaged"):
        read_weights(tmp_path)
