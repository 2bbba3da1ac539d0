"""How a run ends: its reason, its last validation, and the clock."""

import itertools
import pickle
import re
import signal
from contextlib import nullcontext
from datetime import timedelta

import pytest

from corehooks import FunctionCallback, Trainer
from corehooks.callbacks import BestCheckpointCallback, ClockCallback
from corehooks.testing import Recorder
from tests.helpers import ROOT, assert_same, batches, mse, sgd, small_model, torchrun

pytestmark = pytest.mark.filterwarnings("error")


def fit(*callbacks, step=mse, val_loader=None, model=None, **settings):
    recorder = Recorder("on_validation_end", "on_save_checkpoint_success")
    trainer = Trainer([*callbacks, recorder], **{"max_iter": 5, **settings})
    trainer.fit(model or small_model(), sgd, batches(), step=step, val_loader=val_loader)
    trainer.validated, trainer.saved = (
        [call["iteration"] for call in recorder.arguments_of(hook)]
        for hook in ("on_validation_end", "on_save_checkpoint_success")
    )
    return trainer


def at(step, action):
    def act(run, iteration):
        if iteration == step:
            action(run)

    return FunctionCallback(on_training_step_end=act)


def test_the_reason_of_a_stop(tmp_path):
    assert fit().stop_reason is None
    assert fit(at(5, lambda run: run.request_stop("late"))).stop_reason is None
    assert fit(at(2, lambda run: run.request_stop())).stop_reason == "a callback asked to stop"
    both = at(2, lambda run: run.request_stop("first")), at(2, lambda run: run.request_stop("next"))
    assert ((trainer := fit(*both)).stop_reason, trainer.interrupted) == ("first", False)
    at_once = FunctionCallback(on_train_start=lambda run: run.request_stop("no"))
    assert fit(at_once).stop_reason == "no"
    with pytest.warns(UserWarning, match="SIGUSR1 ended training"):
        interrupt = at(2, lambda run: signal.raise_signal(signal.SIGUSR1))
        trainer = fit(*both, interrupt, checkpoint_dir=tmp_path, signals="SIGUSR1")
    assert (trainer.stop_reason, trainer.interrupted) == ("SIGUSR1", True)
    trainer.fit(small_model(), sgd, batches(), step=mse)
    assert trainer.stop_reason is None


def test_a_run_that_failed_does_not_look_finished():
    trainer = Trainer(max_iter=1)
    with pytest.raises(ZeroDivisionError):
        trainer.fit(small_model(), sgd, batches(), step=lambda model, batch: 1 / 0)
    assert trainer.stop_reason.startswith("error: ZeroDivisionError")


@pytest.mark.parametrize(
    ("settings", "validated"),
    [
        ({"validation_iter": 2}, [2, 4]),
        ({"validation_iter": 2, "validate_last": True}, [2, 4, 5]),
        ({"validation_iter": 5, "validate_last": True}, [5]),
        ({"validation_iter": 9, "validate_last": True}, [5]),
        ({"validate_last": True}, [5]),
    ],
)
def test_validate_last(settings, validated):
    assert fit(val_loader=batches(1), **settings).validated == validated


def test_the_last_step_of_a_stopped_run_is_scored_and_pinned(tmp_path):
    best, stop = BestCheckpointCallback(), at(3, lambda run: run.request_stop())
    settings = {"validation_iter": 4, "validate_last": True, "checkpoint_dir": tmp_path}
    trainer = fit(best, stop, val_loader=batches(1), **settings)
    assert (trainer.validated, trainer.saved, trainer.run.kept) == ([3], [3], {3})
    assert best.path == trainer.run.last_checkpoint


@pytest.mark.parametrize("step", [2, 5])
def test_after_sigterms_save_the_process_ends(tmp_path, step):
    recorder = Recorder("on_save_checkpoint_success", "on_error", "on_app_end")
    terminate = at(step, lambda run: signal.raise_signal(signal.SIGTERM))
    warning = pytest.warns(UserWarning, match="SIGTERM ended") if step < 5 else nullcontext()
    with pytest.raises(SystemExit) as caught, warning:
        fit(terminate, recorder, checkpoint_dir=tmp_path)
    assert caught.value.code == 143
    assert [call.hook for call in recorder.calls] == ["on_save_checkpoint_success", "on_app_end"]
    assert fit(checkpoint_dir=tmp_path).saved == [5] * (step < 5)


def test_a_run_that_is_shorter_than_its_interval_validates_its_last_step(tmp_path):
    best = BestCheckpointCallback()
    trainer = fit(best, val_loader=batches(1), validation_iter=1000, checkpoint_dir=tmp_path)
    assert (trainer.validated, best.iteration) == ([5], 5)


def test_an_endless_validation_stream_gives_each_validation_its_next_batches():
    seen = Recorder("on_validation_step_start")
    fit(seen, val_loader=itertools.cycle(data := batches()), validation_iter=2, max_val_iter=3)
    assert_same([call.arguments["data"] for call in seen.calls], data)


def test_a_run_that_cannot_validate_says_so_at_the_start():
    with pytest.raises(ValueError, match=r"validate_last is set, but fit\(\) got no val_loader"):
        fit(validate_last=True)


@pytest.fixture
def taking(monkeypatch):
    """Makes a step that takes so many seconds, one after the other, of the callback's clock."""
    now = [1000.0]
    monkeypatch.setattr("corehooks.callbacks.clock.monotonic", lambda: now[0])

    def make(*seconds):
        left = list(seconds)

        def step(model=None, batch=None):
            now[0] += left.pop(0) if len(left) > 1 else left[0]
            return batch and mse(model, batch)

        return step

    return make


@pytest.mark.parametrize(("save_iter", "saved"), [(None, [3, 6, 9, 10]), (4, [3, 4, 7, 8, 10])])
def test_the_clock_saves_so_long_after_any_save(tmp_path, taking, save_iter, saved):
    slow_save = FunctionCallback(on_save_checkpoint=lambda: taking(100)())
    stack = ClockCallback(timedelta(seconds=25)), slow_save
    trainer = fit(
        *stack, step=taking(10), max_iter=10, checkpoint_dir=tmp_path, save_iter=save_iter
    )
    assert (trainer.saved, trainer.stop_reason) == (saved, None)


def test_the_clock_stops_while_a_step_still_fits_and_the_run_resumes_exactly(
    tmp_path, taking, caplog
):
    settings = {"max_iter": 9, "validation_iter": 9, "validate_last": True}
    unbroken, model = small_model(), small_model()
    model.load_state_dict(unbroken.state_dict())
    fit(model=unbroken, val_loader=batches(1), **settings)
    settings |= {"checkpoint_dir": tmp_path, "model": model, "val_loader": batches(1)}
    clock = ClockCallback(stop_after=100)
    taking(15)()  # Setting up counts. The slow first step does not predict the others.
    trainer = fit(clock, step=taking(40, 10), **settings)
    assert (trainer.saved, trainer.validated, trainer.interrupted) == ([5], [], False)
    assert trainer.stop_reason == "the clock: the time limit of 100 s is near"
    assert "Iteration 5: stopped by the clock" in caplog.text
    trainer = fit(pickle.loads(pickle.dumps(clock)), step=taking(10), **settings)
    assert (trainer.validated, trainer.stop_reason) == ([9], None)
    assert_same(model.state_dict(), unbroken.state_dict())


def test_the_clock_leaves_room_for_a_save_and_looks_after_a_validation(tmp_path, taking):
    def slow_save(run):
        trainer.callbacks.on_save_checkpoint_success(1, elapsed_time=30)

    stack = [ClockCallback(stop_after=95), at(1, slow_save)]
    trainer = Trainer(stack, max_iter=20, checkpoint_dir=tmp_path / "a")
    trainer.fit(small_model(), sgd, batches(), step=taking(10))
    assert trainer.run.iteration == 6
    settings = {"val_loader": batches(9), "validation_iter": 2, "checkpoint_dir": tmp_path / "b"}
    assert fit(ClockCallback(stop_after=95), step=taking(10), **settings).saved == [2]


def test_when_time_is_up_the_validation_is_left_to_the_resumed_run(tmp_path, taking):
    settings = {"val_loader": batches(1), "validation_iter": 2, "checkpoint_dir": tmp_path}
    trainer = fit(ClockCallback(stop_after=25), step=taking(10), **settings)
    assert (trainer.saved, trainer.validated) == ([2], [])
    assert fit(**settings).validated == [2, 4]


def test_the_clock_leaves_room_for_a_save_in_the_background_too(taking):
    def begin(run):
        trainer.callbacks.on_save_checkpoint_start(None, 1)

    def end(run):
        trainer.callbacks.on_save_checkpoint_success(1, elapsed_time=20)

    trainer = Trainer([ClockCallback(stop_after=95), at(1, begin), at(3, end)], max_iter=20)
    trainer.fit(small_model(), sgd, batches(), step=taking(10))
    assert trainer.run.iteration == 5  # A step and two saves would end at 100 s.


def test_mistakes_with_the_clock():
    for arguments, message in [
        ((), "save_every, stop_after or both"),
        ((0,), "above 0"),
        ((None, timedelta(-1)), "above 0"),
        ((None, "4:00:00"), "seconds or a timedelta"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            ClockCallback(*arguments)
    with pytest.raises(ValueError, match="no checkpoint_dir"):
        fit(ClockCallback(60), step=lambda model, batch: 1 / 0)


@pytest.mark.slow
def test_two_ranks_skip_sample_and_stop_together(tmp_path):
    cases = [
        "one_ranks_word_holds_for_all",
        "all_ranks_sample_and_the_first_logs",
        "clocks_that_differ_save_and_stop_at_one_step",
        "an_error_of_all_ranks_saves_and_one_of_a_single_rank_waits_for_nobody",
    ]
    output = torchrun(2, ROOT / "tests/train/programs/guarded.py", tmp_path, *cases).stdout
    assert re.findall(r"passed (\w+)", output) == cases
