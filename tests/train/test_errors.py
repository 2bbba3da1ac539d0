"""An error does not cost the training."""

import argparse
import math
import threading
from contextlib import nullcontext

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

from corehooks import CheckpointError, FunctionCallback, FusedAdamW, Trainer, read_weights
from corehooks.callbacks import (
    BestCheckpointCallback,
    EarlyStoppingCallback,
    EMACallback,
    SamplingCallback,
)
from corehooks.testing import Recorder
from tests.helpers import assert_same, batches, mse, no_waiting, small_model
from tests.train.short_runs import fit, saved


def train(folder, *callbacks, optimizer=FusedAdamW, **settings):
    torch.manual_seed(0)
    model, averaging = nn.Sequential(nn.Dropout(0.2), small_model()), EMACallback(0.5)
    recorder = Recorder("on_validation_end")
    settings = {"max_iter": 8, "grad_accum_iter": 2, "validation_iter": 4, **settings}
    loader = DataLoader(batches(7), None, shuffle=True)
    trainer = Trainer([averaging, recorder, *callbacks], checkpoint_dir=folder, **settings)
    trainer.fit(model, optimizer, loader, step=mse, val_loader=batches(2))
    validated = [call.arguments["iteration"] for call in recorder.calls]
    return [dict(model.state_dict()), averaging.state_dict()], validated


def failing(hook, at):
    def fail(run):
        if run.iteration == at:
            raise KeyError("planned")

    return FunctionCallback(**{hook: fail})


@pytest.mark.parametrize("async_save", [False, True])
@pytest.mark.parametrize(
    ("hook", "at", "whole", "validated"),
    [
        ("on_before_dataloading", 3, 3, [4, 8]),
        ("on_epoch_start", 3, 3, [4, 8]),
        ("on_after_backward", 4, 4, [8]),
        ("on_before_optimizer_step", 3, 3, [4, 8]),
        ("on_before_zero_grad", 3, 4, [4, 8]),
        ("on_training_step_end", 4, 4, [4, 8]),
        ("on_validation_step_end", 4, 4, [4, 8]),
        ("on_validation_end", 8, 8, [8]),
        ("on_save_checkpoint_start", 8, 8, []),
    ],
)
def test_the_last_whole_step_is_saved_and_resumes_exactly(
    tmp_path, hook, at, whole, validated, async_save
):
    with pytest.raises(KeyError, match="planned") as caught:
        train(tmp_path, failing(hook, at), async_save=async_save)
    assert saved(tmp_path) == [str(whole)]
    assert f"Iteration {whole} is saved" in caught.value.__notes__[-1]
    resumed, found = train(tmp_path)
    assert_same(resumed[0], train(None)[0][0])
    assert found == validated


def test_a_sample_that_fails_with_the_average_in_the_model_leaves_the_raw_weights(tmp_path):
    calls = []
    sampling = SamplingCallback(lambda model: str(1 / (1 - len(calls.append(0) or calls[1:]))), 3)
    with pytest.raises(ZeroDivisionError):
        train(tmp_path, sampling, Recorder("on_log_media"))
    assert saved(tmp_path) == ["3"]
    assert_same(train(tmp_path)[0], train(None)[0])


def test_an_optimizer_that_stops_halfway_and_ctrl_c_save_nothing(tmp_path):
    class Halfway(torch.optim.SGD):
        def step(self):
            super().step()
            self.steps = getattr(self, "steps", 0) + 1
            assert self.steps < 3

    def interrupt(iteration):
        if iteration == 3:
            raise KeyboardInterrupt

    with pytest.raises(AssertionError):
        train(tmp_path, optimizer=Halfway)
    with pytest.raises(KeyboardInterrupt):
        train(tmp_path, FunctionCallback(on_training_step_end=interrupt))
    assert saved(tmp_path) == []


class Keeping:
    def __init__(self, state):
        self.state, self.loaded = state, None

    def on_app_end(self): ...

    def state_dict(self):
        return self.state()

    def load_state_dict(self, state):
        self.loaded = state


@pytest.mark.parametrize("async_save", [False, True])
@pytest.mark.parametrize(
    ("state", "error"),
    [
        (lambda: {"fine": 1, "arguments": argparse.Namespace()}, CheckpointError),
        (lambda: {"fine": 1, "lock": threading.Lock()}, CheckpointError),
        (lambda: 1 / 0, ZeroDivisionError),
    ],
)
def test_state_that_cannot_be_stored_costs_only_itself(tmp_path, state, error, async_save):
    def run(state):
        stack = Keeping(state), Keeping(lambda: {"count": 3})
        return stack, train(tmp_path, *stack, async_save=async_save)[0]

    with pytest.raises(error):
        run(state)
    with pytest.warns(UserWarning) as caught:
        (bad, good), resumed = run(dict)
    assert any("'Keeping' has no saved state" in str(each.message) for each in caught)
    assert (bad.loaded, good.loaded) == (None, {"count": 3})
    assert_same(resumed[0], train(None)[0][0])


def test_a_checkpoint_that_lacks_a_part_outdates_no_whole_one(tmp_path):
    def add(state_dict, run):
        state_dict["mine"] = argparse.Namespace() if run.iteration == 4 else 1

    with pytest.raises(CheckpointError, match=r"extras/mine is a Namespace.*All else is saved"):
        fit(tmp_path, FunctionCallback(on_save_checkpoint=add), save_iter=2, keep_last=1)
    assert saved(tmp_path) == ["2", "4"]
    assert read_weights(tmp_path).keys() == small_model().state_dict().keys()


class Opaque(torch.Tensor):
    @classmethod
    def __torch_dispatch__(cls, *arguments):
        return torch.Tensor._make_subclass(cls, torch.ones(2))


def test_a_model_that_cannot_be_stored_is_refused_before_the_first_step(tmp_path):
    (model := small_model()).register_buffer("packed", Opaque.__torch_dispatch__())
    with pytest.raises(CheckpointError, match="model/packed is a Opaque"):
        fit(tmp_path, failing("on_train_start", 0), model=model)


@pytest.mark.parametrize("kind", [BestCheckpointCallback, EarlyStoppingCallback])
@pytest.mark.parametrize("comes", [False, True])
def test_a_watched_metric_may_come_late_but_must_come(tmp_path, kind, comes):
    def score(run, iteration):
        if comes and iteration == 8:
            run.record("fid", 1)

    watching = kind("fid", mode="min")
    ending = nullcontext() if comes else pytest.raises(ValueError, match="was never logged")
    with pytest.warns(UserWarning, match="the first validation did not log") as caught, ending:
        train(tmp_path, watching, FunctionCallback(on_validation_end=score))
    assert (len(caught), saved(tmp_path), watching.best) == (1, ["8"], 1 if comes else None)


def test_a_run_whose_gradients_stay_nan_ends_with_what_it_has_trained(tmp_path):
    def poison(model, iteration):
        if iteration >= 5:
            model[0].weight.grad.fill_(math.nan)

    model, callback = small_model(), FunctionCallback(on_after_backward=poison)
    optimizer = FusedAdamW(model.parameters(), max_grad_norm=1)
    with (
        pytest.raises(FloatingPointError, match="100 steps in a row"),
        pytest.warns(RuntimeWarning),
    ):
        fit(tmp_path, callback, model=model, optimizer=optimizer, max_iter=1000)
    assert saved(tmp_path) == ["104"]
    assert_same(read_weights(tmp_path), dict(model.state_dict()))


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_only_a_hundred_steps_in_a_row_whose_norm_is_not_finite_raise(device):
    def step(value, times):
        parameter.grad = torch.full_like(parameter, value)
        with no_waiting() if parameter.is_cuda else nullcontext():
            for _ in range(times):
                optimizer.step()

    parameter = nn.Parameter(torch.ones(3, device=device))
    optimizer = FusedAdamW([parameter], skip_nonfinite=True)
    for _ in range(2):
        step(1, times=1), step(math.nan, times=99)
    with pytest.raises(FloatingPointError, match="detect_anomaly"):
        step(math.inf, times=20 if parameter.is_cuda else 1)
