"""A loop whose body the user writes, with `Trainer.loop`."""

import os
import re
import signal
import warnings
from functools import partial
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

from corehooks import FunctionCallback, FusedAdamW, Trainer, read_weights
from corehooks.callbacks import BestCheckpointCallback, EMACallback
from corehooks.testing import Recorder
from tests.helpers import assert_same, batches, cloned, mse, sgd, small_model, torchrun

pytestmark = pytest.mark.filterwarnings("error")
ADAMW = partial(FusedAdamW, lr=0.01)


def new_model():
    torch.manual_seed(0)
    return small_model().insert(1, nn.Dropout(0.2))


def shuffled():
    return DataLoader(batches(5), None, shuffle=True)


def draw():
    return torch.randn(4, 4), torch.randn(4, batches(1)[0][1].shape[1])


def validate(loop, model):
    with loop.validating(batches(2)) as given:
        for batch in given:
            loop.score(mse(model, batch))


def train(folder=None, *callbacks, source=shuffled, before=None, after=None, **settings):
    """`before` and `after` get the loop around each `step`, and may answer what to do."""
    model = new_model()
    settings = {"max_iter": 8, "grad_accum_iter": 2, "checkpoint_dir": folder, **settings}
    trainer = Trainer([EMACallback(0.5), *callbacks], **settings)
    with trainer.loop(model, ADAMW, source()) as loop:
        for batch in loop:
            loop.optimizer.param_groups[0]["lr"] = 0.05 / (1 + loop.iteration)
            if (answer := before and before(loop, model)) == "break":
                break
            if answer == "continue":
                continue
            loop.step(mse(model, batch))
            if loop.validation_is_due:
                validate(loop, model)
            if after and after(loop, model) == "break":
                break
    return cloned(model.state_dict()), trainer


def on_call(number, answer):
    calls = iter(range(1, 10**6))
    return lambda loop, model: answer if next(calls) == number else None


@pytest.mark.parametrize("autocast", [None, torch.bfloat16])
def test_it_equals_fit_in_every_bit_and_hook(autocast):
    settings = {"max_iter": 6, "grad_accum_iter": 3, "validation_iter": 2, "autocast": autocast}
    fitted, fits = new_model(), Recorder()
    Trainer([EMACallback(0.5), fits], **settings).fit(
        fitted, ADAMW, shuffled(), step=mse, val_loader=batches(2)
    )
    model, own = new_model(), Recorder()
    with Trainer([EMACallback(0.5), own], **settings).loop(model, ADAMW, shuffled()) as loop:
        for batch in loop:
            assert torch.is_autocast_enabled("cpu") == bool(autocast)
            loop.step(mse(model, batch))
            assert not torch.is_autocast_enabled("cpu")
            if loop.validation_is_due:
                validate(loop, model)
    assert_same(model.state_dict(), fitted.state_dict())
    assert own.hooks == fits.hooks


@pytest.mark.parametrize("source", [shuffled, lambda: draw], ids=["a loader", "a function"])
@pytest.mark.parametrize(
    ("place", "call", "steps"), [("before", 7, 3), ("after", 7, 3), ("after", 8, 4)]
)
def test_a_break_saves_the_last_whole_step_and_resumes_exactly(
    tmp_path, source, place, call, steps
):
    _, trainer = train(tmp_path, source=source, **{place: on_call(call, "break")})
    assert trainer.stop_reason == "the loop was left"
    assert [path.name for path in tmp_path.iterdir()] == [f"step-{steps:08d}"]
    resumed, trainer = train(tmp_path, source=source)
    assert trainer.stop_reason is None
    assert_same(resumed, train(source=source)[0])


def test_a_break_leaves_no_autocast_and_no_gradient():
    model = new_model()
    trainer = Trainer(max_iter=2, grad_accum_iter=3, autocast=torch.bfloat16)
    with trainer.loop(model, sgd, batches()) as loop:
        for index, batch in enumerate(loop):
            if index:
                break
            loop.step(mse(model, batch))
        assert not torch.is_autocast_enabled("cpu")
    assert all(each.grad is None for each in model.parameters())


def test_the_users_own_autocast_around_a_step_does_not_leak():
    model = new_model()
    with Trainer(max_iter=2, autocast=torch.bfloat16).loop(model, sgd, batches()) as loop:
        for batch in loop:
            with torch.autocast("cpu"):
                loop.step(mse(model, batch))
    assert not torch.is_autocast_enabled("cpu")


def test_continue_passes_over_a_batch():
    data = batches(20)
    passed_over, _ = train(source=lambda: data, before=on_call(4, "continue"))
    assert_same(passed_over, train(source=lambda: data[:3] + data[4:])[0])


def test_a_body_that_never_steps_is_told_so():
    with (
        pytest.raises(UserWarning, match=r"1000 batches in a row got no loop\.step"),
        Trainer(max_iter=1).loop(new_model(), sgd, batches()) as loop,
    ):
        list(loop)


def test_fit_takes_functions_too_and_winds_none_forward(tmp_path):
    def counted():
        calls.append(1)
        return draw()

    def fit(folder, max_iter):
        trainer = Trainer(max_iter=max_iter, checkpoint_dir=folder, max_val_iter=2)
        trainer.fit(model := new_model(), ADAMW, counted, step=mse, val_loader=draw)
        return model.state_dict()

    calls = []
    fit(tmp_path, 4)
    resumed = fit(tmp_path, 6)
    assert len(calls) == 6
    assert_same(resumed, fit(None, 6))
    with pytest.raises(TypeError, match="max_val_iter"):
        Trainer(max_iter=1).fit(new_model(), sgd, draw, step=mse, val_loader=draw)


def test_sigterm_saves_and_the_next_job_makes_the_validation_that_was_due(tmp_path):
    def kill(iteration):
        if iteration == 4:
            os.kill(os.getpid(), signal.SIGTERM)

    killing, recorder = FunctionCallback(on_training_step_end=kill), Recorder("on_validation_end")
    with pytest.raises(SystemExit), pytest.warns(UserWarning, match="SIGTERM"):
        train(tmp_path, killing, recorder, validation_iter=4)
    assert not recorder.hooks
    resumed, _ = train(tmp_path, recorder, validation_iter=4)
    assert [call["iteration"] for call in recorder.arguments_of("on_validation_end")] == [5, 8]
    assert_same(resumed, train(validation_iter=4)[0])


def test_an_error_in_the_body_costs_no_step(tmp_path):
    with pytest.raises(ZeroDivisionError):
        train(tmp_path, before=lambda loop, model: 1 / (loop.iteration != 5))
    assert (tmp_path / "step-00000005").exists()
    assert_same(train(tmp_path)[0], train()[0])


@pytest.mark.parametrize("place", ["before", "after"])
@pytest.mark.parametrize("autocast", [None, torch.bfloat16])
def test_a_score_without_a_loader_keeps_its_own_step(tmp_path, place, autocast):
    def sample(loop, model):
        if loop.iteration in (3, 5) and loop.iteration not in scored:
            with loop.validating():
                assert not model.training
                scored[loop.iteration] = cloned(model.state_dict())
                runs[-1].record("fid", loop.iteration)

    scored, runs, best = {}, [], BestCheckpointCallback("fid", mode="min")
    noting = FunctionCallback(on_train_start=lambda run: runs.append(run))
    ended, _ = train(tmp_path, best, noting, autocast=autocast, **{place: sample})
    assert best.iteration == 3
    assert_same(read_weights(best.path), dict(scored[3]))
    assert_same(ended, train(autocast=autocast)[0])
    (tmp_path / "step-00000008").rename(tmp_path / "away")
    scored.clear()
    again = BestCheckpointCallback("fid", mode="min")
    assert_same(train(tmp_path, again, noting, autocast=autocast)[0], ended)


def test_a_request_of_the_body_is_met_at_its_own_step(tmp_path):
    model, trainer = new_model(), Trainer(max_iter=9, checkpoint_dir=tmp_path)
    with trainer.loop(model, sgd, batches()) as loop:
        for batch in loop:
            loop.step(mse(model, batch))
            if loop.iteration == 2:
                trainer.run.pin_checkpoint()
            if loop.iteration == 4:
                trainer.run.request_stop("enough")
    assert sorted(path.name[-1] for path in tmp_path.iterdir()) == ["2", "4"]
    assert trainer.stop_reason == "enough"


def step_twice(loop, model, batch):
    for _ in range(2):
        loop.step(mse(model, batch))


def step_in_a_validation(loop, model, batch):
    with loop.validating():
        loop.step(mse(model, batch))


def score_twice(loop, model, batch):
    with loop.validating([batch]) as given:
        loss = mse(model, next(given))
        for _ in range(2):
            loop.score(loss)


def validate_in_a_validation(loop, model, batch):
    with loop.validating():
        validate(loop, model)


def go_on_after_a_failed_validation(loop, model, batch):
    loop.step(mse(model, batch))
    with pytest.raises(ZeroDivisionError), loop.validating():
        raise ZeroDivisionError


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (step_twice, "once for each batch"),
        (step_in_a_validation, "loop.step is refused inside a validation"),
        (score_twice, r"loop.score\(\) has no batch"),
        (lambda loop, model, batch: loop.score(mse(model, batch)), "has no batch to count"),
        (validate_in_a_validation, "loop.validating is refused"),
        (go_on_after_a_failed_validation, "catch it inside the block"),
        (lambda loop, model, batch: loop.step(mse(model, batch).item()), "In its place came float"),
    ],
)
def test_misuse_gets_a_clear_error(body, message):
    def run():
        with Trainer(max_iter=2).loop(model := new_model(), sgd, batches()) as loop:
            for batch in loop:
                body(loop, model, batch)

    with pytest.raises((RuntimeError, TypeError), match=message):
        run()


def test_a_loop_may_be_taken_up_again_after_a_break():
    model = new_model()
    with Trainer(max_iter=6).loop(model, sgd, shuffled()) as loop:
        for _ in range(4):
            for batch in loop:
                loop.step(mse(model, batch))
                if loop.iteration % 2 == 0:
                    break
    Trainer(max_iter=6).fit(fitted := new_model(), sgd, shuffled(), step=mse)
    assert_same(model.state_dict(), fitted.state_dict())


def test_a_loop_that_never_validates_exports_no_average_that_is_mostly_its_start(tmp_path):
    model = new_model()
    trainer = Trainer([EMACallback(0.999)], max_iter=3, checkpoint_dir=tmp_path)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*starting copy")
        with trainer.loop(model, sgd, batches()) as loop:
            for batch in loop:
                loop.step(mse(model, batch))
    assert_same(read_weights(tmp_path), dict(model.state_dict()))


def test_a_block_for_samples_does_not_cancel_the_validation_that_is_due():
    model, scored = new_model(), []
    with Trainer(max_iter=4, validation_iter=2).loop(model, sgd, batches()) as loop:
        for batch in loop:
            loop.step(mse(model, batch))
            with loop.validating():
                pass
            if loop.validation_is_due:
                scored.append(loop.iteration)
    assert scored == [2, 4]


def test_a_loop_that_misses_every_validation_is_told_so():
    def run():
        with Trainer(max_iter=4, validation_iter=2).loop(model, sgd, batches()) as loop:
            for batch in loop:
                loop.step(mse(model, batch))

    model = new_model()
    with pytest.warns(UserWarning, match="the loop made none"):
        run()


def test_a_score_after_the_last_step_is_saved_with_the_weights_that_earned_it(tmp_path):
    def run(max_iter):
        model, best = new_model(), BestCheckpointCallback("fid", mode="min")
        settings = {"max_iter": max_iter, "checkpoint_dir": tmp_path, "keep_last": 1}
        trainer = Trainer([EMACallback(0.99), best], **settings)
        warns = pytest.warns(UserWarning, match="starting copy")
        with warns, trainer.loop(model, sgd, batches()) as loop:
            for batch in loop:
                loop.step(mse(model, batch))
            with loop.validating():
                trainer.run.record("fid", max_iter)
                scored = cloned(model.state_dict())
        return best, dict(scored)

    _, scored = run(3)
    assert len(list(tmp_path.glob("*/data-*"))) == 1
    best, _ = run(6)
    assert best.iteration == 3
    assert_same(read_weights(best.path), scored)


def test_sigterm_in_the_last_step_puts_off_the_only_validation(tmp_path):
    def kill(iteration):
        if iteration == 3:
            os.kill(os.getpid(), signal.SIGTERM)

    def fit():
        killing, best = FunctionCallback(on_training_step_end=kill), BestCheckpointCallback()
        trainer = Trainer([killing, best], max_iter=3, checkpoint_dir=tmp_path)
        trainer.fit(new_model(), sgd, batches(), step=mse, val_loader=batches(1))
        return best

    with pytest.raises(SystemExit):
        fit()
    assert fit().iteration == 3


def test_an_autocast_around_the_whole_loop_trains_and_scores_as_the_trainers_does():
    def run(**settings):
        recorder = Recorder("on_validation_step_end")
        weights, _ = train(None, recorder, validation_iter=4, **settings)
        return weights, [call["loss"] for call in recorder.arguments_of("on_validation_step_end")]

    with torch.autocast("cpu", torch.bfloat16):
        outer = run()
    torch.testing.assert_close(outer, run(autocast=torch.bfloat16), atol=0.02, rtol=0.02)


@pytest.mark.slow
def test_the_manuals_loop_resumes_exactly_under_ddp_and_fsdp2(tmp_path):
    output = torchrun(2, Path(__file__).parent / "programs/own_loop.py", tmp_path).stdout
    assert re.findall(r"passed (\w+)", output) == ["ddp", "fsdp"]
