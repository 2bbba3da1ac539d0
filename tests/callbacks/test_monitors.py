import gc
import itertools
import math
import sys

import pytest
import torch
from torch import nn

from corehooks import CallbackGroup, FunctionCallback, Run, Trainer, read_weights
from corehooks.callbacks import (
    BestCheckpointCallback,
    GarbageCollectorCallback,
    GradClipCallback,
    NormMonitorCallback,
    SpeedMonitorCallback,
    TensorBoardCallback,
)
from corehooks.testing import Recorder, exercise
from tests.helpers import assert_same, batches, cloned, mse, sgd, small_model


def rows_of(*callbacks, model=None, step=mse, fit=None, **settings):
    recorder, settings = Recorder("on_log_metrics"), {"max_iter": 4, "logging_iter": 2, **settings}
    trainer = Trainer([*callbacks, recorder], **settings)
    trainer.fit(model or small_model(), sgd, batches(), step=step, **(fit or {}))
    return [call["metrics"] for call in recorder.arguments_of("on_log_metrics")]


def test_speed_leaves_out_validation_and_names_the_slow_callback(monkeypatch):
    clock = [1.0]

    def wait(seconds):
        clock[0] += seconds

    def step(model, batch):
        wait(1 if model.training else 100)
        return mse(model, batch)

    monkeypatch.setattr("corehooks.callbacks.speed.perf_counter", lambda: clock[0])
    monitor = SpeedMonitorCallback(tokens=lambda batch: 30, flops_per_token=2, peak_flops=96)
    slow = FunctionCallback(on_before_zero_grad=lambda: wait(0.5))
    settings = {"grad_accum_iter": 2, "validation_iter": 1, "fit": {"val_loader": batches(1)}}
    rows = [row for row in rows_of(monitor, slow, step=step, **settings) if "speed/mfu" in row]
    expected = {
        "speed/samples_per_second": 8 / 2.5,
        "speed/tokens_per_second": 60 / 2.5,
        "speed/mfu": 0.5,
        "timer/callbacks/FunctionCallback": 0.5,
        "timer/callbacks/Recorder": 0,
    }
    assert {name: rows[-1][name] for name in expected} == pytest.approx(expected)
    assert [row["iteration"] for row in rows] == [2, 4]


def test_without_the_monitor_nothing_is_timed(monkeypatch):
    group = CallbackGroup([monitor := SpeedMonitorCallback(), Recorder("on_before_forward")])
    group.on_before_forward()
    group.remove(monitor)
    monkeypatch.delattr("corehooks.callbacks.speed.perf_counter")
    group.on_before_forward()
    assert len(group["Recorder"].calls) == 2


@pytest.mark.gpu
def test_peak_memory():
    (row, _) = rows_of(SpeedMonitorCallback(), model=small_model().cuda())
    assert 0 < row["speed/peak_memory_bytes"] <= torch.cuda.max_memory_allocated()


@pytest.mark.parametrize(("depth", "layers"), [(None, ["0.0", "0.2"]), (1, ["0"])])
def test_norms_are_unscaled_unclipped_and_by_layer(depth, layers):
    model, expected = nn.Sequential(small_model()), {}

    def by_hand():
        for layer in layers:
            weights = list(model.get_submodule(layer).parameters())
            for kind, tensors in (("weight", weights), ("grad", [w.grad / 8 for w in weights])):
                expected[f"{kind}_norm/{layer}"] = nn.utils.get_total_norm(tensors).item()

    stack = [GradClipCallback(1e-3), NormMonitorCallback(depth)]
    scaler = {"grad_scaler": torch.amp.GradScaler("cpu", init_scale=8)}
    row = rows_of(*stack, FunctionCallback(on_after_backward=by_hand), model=model, fit=scaler)[-1]
    assert {name: row[name] for name in row if "_norm/" in name} == pytest.approx(expected)


def test_the_monitors_read_nothing_back_between_logging_steps(tmp_path):
    # A meta tensor has no value, so any synchronisation would raise.
    model, batch = small_model().to("meta"), {"input_ids": torch.ones(2, 3, device="meta")}
    speed = SpeedMonitorCallback(tokens=lambda batch: batch["input_ids"].sum())
    others = [NormMonitorCallback(), BestCheckpointCallback(), TensorBoardCallback(tmp_path)]
    group, loss = (
        CallbackGroup([speed, *others], Run(logging_iter=9)),
        torch.ones((), device="meta"),
    )
    for iteration in range(9):
        group.on_before_optimizer_step(model, sgd(model), None, None, iteration)
        group.on_training_step_batch_end(model, batch, {}, loss, iteration)
        if iteration < 8:
            group.on_training_step_end(model, batch, {}, loss, iteration + 1)
    with pytest.raises((RuntimeError, NotImplementedError), match=r"(?i)meta"):
        group.on_training_step_end(model, batch, {}, loss, 9)


def test_garbage_is_collected_at_its_steps_alone_and_an_error_switches_it_back_on():
    collected, run = [], {}

    def watch(phase, details):
        if phase == "start" and run.get("iteration"):
            collected.append(run["iteration"])

    def litter(iteration):
        run["iteration"] = iteration + 1 if iteration < 7 else 0
        run["litter"] = [[] for _ in range(5000)]
        return 1 / (7 - iteration)

    gc.callbacks.append(watch)
    try:
        with pytest.raises(ZeroDivisionError):
            stack = GarbageCollectorCallback(3, 0), FunctionCallback(on_before_forward=litter)
            rows_of(*stack, max_iter=9)
    finally:
        gc.callbacks.remove(watch)
    assert (collected, gc.isenabled()) == ([3, 6], True)


SCORES = [5, 3, math.nan, 4, 1, 6, 2, 7]


@pytest.mark.parametrize("async_save", [False, True])
@pytest.mark.parametrize("stops", [(8,), (2, 5, 6, 8)])
@pytest.mark.parametrize(("mode", "best", "kept"), [("min", 5, "578"), ("max", 8, "68")])
def test_the_best_outlast_keep_last_and_resumes(tmp_path, mode, best, kept, stops, async_save):
    weights = {}

    def score(model, batch):
        weights[trainer.run.iteration] = cloned(model.state_dict())
        return torch.tensor(float(SCORES[trainer.run.iteration - 1]))

    for stop in stops:
        callback = BestCheckpointCallback(keep=2, mode=mode)
        settings = {"validation_iter": 1, "save_iter": 2, "keep_last": 1, "async_save": async_save}
        trainer = Trainer([callback], max_iter=stop, checkpoint_dir=tmp_path, **settings)
        trainer.fit(small_model(), sgd, batches(), step=mse, val_loader=batches(1), val_step=score)
    assert (callback.iteration, callback.best) == (best, SCORES[best - 1])
    assert sorted(path.name[-1] for path in tmp_path.iterdir()) == list(kept)
    assert_same(read_weights(callback.path), weights[best])


def test_a_metric_that_is_never_logged_is_named(tmp_path):
    with pytest.raises(ValueError, match="Did you mean 'val/loss'"):
        rows_of(
            BestCheckpointCallback("val_loss"),
            checkpoint_dir=tmp_path,
            fit={"val_loader": batches(1)},
        )


def test_tensorboard_shows_each_step_once_after_a_resume(tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    def run(step):
        settings = {"max_iter": 6, "logging_iter": 1, "checkpoint_dir": tmp_path, "save_iter": 3}
        return rows_of(TensorBoardCallback(tmp_path / "board"), step=step, **settings)

    count = itertools.count(-5)
    with pytest.raises(SystemExit):  # As after a kill, the steps since the save are run again.
        run(lambda model, batch: mse(model, batch) if next(count) else sys.exit(1))
    rows = run(mse)
    points = EventAccumulator(str(tmp_path / "board")).Reload().Scalars("train/loss")
    assert [point.step for point in points] == [1, 2, 3, 4, 5, 6]
    assert [p.value for p in points[3:]] == pytest.approx([row["train/loss"] for row in rows])


@pytest.mark.parametrize("make", [NormMonitorCallback, GarbageCollectorCallback])
def test_they_pass_our_own_drill(make):
    exercise(make)


def test_norms_are_logged_where_each_batch_counts_as_two_steps():
    model, recorder = small_model(), Recorder("on_log_metrics")
    optimizer, scaler = sgd(model), torch.amp.GradScaler(enabled=False)
    with CallbackGroup([NormMonitorCallback(), recorder], Run(logging_iter=4)) as group:
        for iteration in range(0, 8, 2):
            group.on_before_optimizer_step(model, optimizer, None, scaler, iteration)
            group.on_training_step_end(model, torch.ones(1), {}, torch.ones(()), iteration + 2)
    assert ["weight_norm/0" in call.arguments["metrics"] for call in recorder.calls] == [True] * 2
