import math
import warnings
from functools import partial

import pytest
import torch
from torch.amp import GradScaler

from corehooks import (
    CallbackGroup,
    FunctionCallback,
    FusedAdamW,
    MasterWeightOptimizer,
    Run,
    Trainer,
)
from corehooks.callbacks import EMACallback
from corehooks.run.step import StepCheck
from corehooks.testing import Recorder, exercise
from tests.helpers import assert_same, batches, mse, no_waiting, sgd, small_model

OPTIMIZERS = {
    "sgd": partial(torch.optim.SGD, lr=0.1, momentum=0.9, weight_decay=0.1),
    "adamw": torch.optim.AdamW,
    "torch's fused": partial(torch.optim.AdamW, fused=True),
    "ours": FusedAdamW,
    "masters": partial(MasterWeightOptimizer, optimizer_class=torch.optim.AdamW),
}


class SkipLargeLosses:
    def on_check_step(self, model, step, iteration=0):
        step.skip(~(step.loss < 100))


def poisoned(data, *indices):
    factors = dict(zip(indices, (1e3, math.nan), strict=False))
    return [[x, y * factors.get(index, 1)] for index, (x, y) in enumerate(data)]


def train(data, optimizer, *others, scaler=None, device="cpu", **settings):
    torch.manual_seed(0)
    model, averaging = small_model().to(device), EMACallback(0.5, apply_at_end=False)
    optimizer, recorder = optimizer(model.parameters()), Recorder("on_log_metrics")
    steps = len(data) // settings.get("grad_accum_iter", 1)
    trainer = Trainer([averaging, recorder, *others], max_iter=steps, **settings)
    trainer.fit(model, optimizer, data, step=mse, grad_scaler=scaler)
    ema = averaging.ema
    state = [model.state_dict(), optimizer.state_dict()["state"], ema.model_state_dict()]
    rows = [call["metrics"] for call in recorder.arguments_of("on_log_metrics")]
    return [*state, ema.num_updates], rows


@pytest.mark.parametrize("kind", OPTIMIZERS)
@pytest.mark.parametrize("scaled", [False, True])
def test_a_skipped_step_is_as_if_its_batches_had_never_come(kind, scaled):
    data = batches(10)
    options = {"grad_accum_iter": 2, "scaler": GradScaler("cpu", 4, enabled=scaled)}
    clean, (clean_row,) = train(data[2:4] + data[6:], OPTIMIZERS[kind], **options)
    # The very first step, and the first micro-batch of a later one.
    skipped, (row,) = train(poisoned(data, 1, 4), OPTIMIZERS[kind], SkipLargeLosses(), **options)
    assert_same([skipped[0], *skipped[2:]], [clean[0], *clean[2:]])
    assert_same(skipped[1], clean[1])
    assert (row["train/loss"], row["optim/skipped_steps"]) == (clean_row["train/loss"], 2)


def test_it_fires_once_a_step_with_the_mean_loss_and_the_schedule_goes_on():
    recorder = Recorder("on_after_backward", "on_check_step", "on_before_optimizer_step")
    losses = iter([1.0, 256.0, 3.0, 4.0])
    optimizer = sgd(model := small_model())
    skip_first = FunctionCallback(on_check_step=lambda step, iteration: step.skip(iteration == 0))
    Trainer([recorder, skip_first], max_iter=2, grad_accum_iter=2).fit(
        model,
        optimizer,
        batches(),
        step=lambda model, batch: (mse(model, batch) * 0 + next(losses)).bfloat16(),
        scheduler=torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5),
        grad_scaler=GradScaler("cpu", 8),
    )
    one_step = ["on_after_backward"] * 2 + ["on_check_step", "on_before_optimizer_step"]
    assert recorder.hooks == one_step * 2
    checks = recorder.arguments_of("on_check_step")
    assert [(c["iteration"], c["step"].loss.item()) for c in checks] == [(0, 128.5), (1, 3.5)]
    assert optimizer.param_groups[0]["lr"] == 0.025
    with pytest.raises(RuntimeError, match="too late"):
        checks[1]["step"].skip()


@pytest.mark.parametrize("kind", ["adamw", "ours"])
@pytest.mark.parametrize("scaled", [False, True])
def test_in_a_loop_of_your_own(kind, scaled):
    data, scaler = poisoned(batches(4), 1, 2), GradScaler("cpu", 4, enabled=scaled)
    torch.manual_seed(0)
    optimizer = OPTIMIZERS[kind]((model := small_model()).parameters())
    group = CallbackGroup({"ema": EMACallback(0.5), "skip": SkipLargeLosses()})
    group.on_train_start(model)
    for iteration, batch in enumerate(data):
        scaler.scale(loss := mse(model, batch)).backward()
        group.on_check_step(model, StepCheck(optimizer, loss, scaler), iteration)
        group.on_before_optimizer_step(model, optimizer, None, scaler, iteration)
        scaler.step(optimizer)
        scaler.update()
        group.on_before_zero_grad(model, optimizer, None, iteration)
        optimizer.zero_grad()
    (weights, _, average, _), _ = train([data[0], data[3]], OPTIMIZERS[kind])
    assert_same([model.state_dict(), group["ema"].ema.model_state_dict()], [weights, average])


@pytest.mark.parametrize(
    ("optimizer", "scaled"),
    [
        (partial(FusedAdamW, skip_nonfinite=True), False),
        (FusedAdamW, True),
        (torch.optim.SGD, True),
    ],
)
def test_the_metrics_count_skips_of_any_cause(optimizer, scaled):
    data, options = batches(4), {"scaler": GradScaler("cpu", 4, enabled=scaled), "logging_iter": 2}
    data[1][1] = data[1][1] * math.inf
    _, rows = train(data, optimizer, **options)
    _, (first,) = train(data[:1], optimizer)
    assert [row["optim/skipped_steps"] for row in rows] == [1, 0]
    assert rows[0]["train/loss"] == first["train/loss"]
    assert math.isfinite(rows[0].get("optim/grad_norm", 0))


def test_where_nothing_can_skip_a_nan_shows_and_nothing_is_counted():
    _, (row,) = train(poisoned(batches(2), 5, 1), torch.optim.SGD)
    assert math.isnan(row["train/loss"])
    assert "optim/skipped_steps" not in row


def test_a_whole_interval_of_skips_warns_once_until_training_has_moved_again():
    skips = {2, 4, 5, 6, 7, 8, 9, 13}
    skip = FunctionCallback(on_check_step=lambda step, iteration: step.skip(iteration + 1 in skips))
    with pytest.warns(RuntimeWarning) as caught:
        _, rows = train(batches(13), torch.optim.SGD, skip, logging_iter=3)
    assert [str(each.message).split("(")[1].split(")")[0] for each in caught] == [
        "steps 4 to 6",
        "step 13",
    ]
    assert [row["optim/skipped_steps"] for row in rows] == [1, 3, 3, 0, 1]
    assert ["train/loss" in row for row in rows] == [True, False, False, True, False]


def test_that_warning_needs_no_logger():
    optimizer, data = partial(FusedAdamW, skip_nonfinite=True), poisoned(batches(2), 5, 1)
    with pytest.warns(RuntimeWarning, match="Every step of a logging interval was skipped"):
        Trainer(max_iter=2).fit(small_model(), optimizer, data[1:], step=mse)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        Trainer(max_iter=2).fit(small_model(), optimizer, data, step=mse)


def test_without_a_listener_no_step_is_checked(monkeypatch):
    monkeypatch.delattr(StepCheck, "__init__")
    assert train(batches(2), FusedAdamW)[0][-1] == 2


def test_bad_arguments():
    optimizer = sgd(small_model())
    step = StepCheck(optimizer, torch.ones(1))
    for action, message in [
        (lambda: step.skip(torch.ones(2)), r"\.any\(\)"),
        (lambda: step.skip("no"), "a bool or a tensor"),
        (lambda: step.skip(None), "a bool or a tensor"),
        (lambda: StepCheck(optimizer, 1.0), "loss must be a tensor"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            action()


def test_exercise_fires_the_hook():
    class Forgetful:
        checked = 0

        def on_check_step(self, model, step, iteration=0):
            self.checked += 1
            step.skip(self.checked == 2)

    exercise(SkipLargeLosses)
    with pytest.raises(AssertionError, match="checked is 3, not 6"):
        exercise(Forgetful)


def test_the_norm_of_optimizers_in_a_container_is_logged():
    model, recorder = small_model(), Recorder("on_log_metrics")
    parts = [FusedAdamW(layer.parameters(), max_grad_norm=1e9) for layer in model[::2]]
    mse(model, batches(1)[0]).backward()
    expected = torch.nn.utils.get_total_norm([each.grad for each in model.parameters()])
    group = CallbackGroup([recorder], Run(logging_iter=1))
    for part in parts:
        part.step()
    group.on_before_zero_grad(model, parts, None)
    group.on_training_step_end(model, None, {}, None, 1)
    assert recorder.calls[0].arguments["metrics"]["optim/grad_norm"] == pytest.approx(expected)


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["ours", "torch's fused"])
@pytest.mark.parametrize("logs", [False, True])
def test_on_a_card_nothing_waits_for_the_verdict(kind, logs):
    data = [[x.cuda(), y.cuda()] for x, y in poisoned(batches(6), 2, 3)]
    model, recorder = small_model().cuda(), Recorder("on_log_metrics")
    optimizer = OPTIMIZERS[kind](model.parameters())
    stack = [SkipLargeLosses(), recorder if logs else None]
    Trainer(stack, max_iter=1).fit(model, optimizer, data, step=mse)  # Sets the kernels up.
    stack.append(FunctionCallback(on_train_end=lambda: torch.cuda.set_sync_debug_mode("default")))
    trainer = Trainer(stack, max_iter=6, logging_iter=9 if logs else 2)
    with warnings.catch_warnings(record=True) as caught, no_waiting():
        warnings.simplefilter("always")
        trainer.fit(model, optimizer, data, step=mse)
    assert all(each.isfinite().all() for each in model.parameters())
    if logs:
        assert recorder.calls[-1].arguments["metrics"]["optim/skipped_steps"] == 2
    else:
        assert any("(steps 3 to 4)" in str(each.message) for each in caught)


def test_a_loop_that_would_hide_its_skips_from_the_average_is_refused():
    optimizer, group = sgd(model := small_model()), CallbackGroup([SkipLargeLosses()])
    group.on_check_step(model, StepCheck(optimizer, torch.ones(())))
    with pytest.raises(RuntimeError, match="but not on_before_optimizer_step"):
        group.on_before_zero_grad(model, optimizer, None)
