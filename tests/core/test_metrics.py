import copy
import gc
import math
import sys
import weakref
from unittest import mock

import pytest
import torch
from torch import nn
from torch.amp import GradScaler
from torch.utils._python_dispatch import TorchDispatchMode

from corehooks import (
    CallbackGroup,
    FunctionCallback,
    Run,
    Trainer,
)
from corehooks.callbacks import (
    IterationLoggerCallback,
    JSONLLoggerCallback,
    ProgressBarCallback,
)
from corehooks.run import _metrics as _standard_metrics
from corehooks.testing import Recorder
from tests.helpers import (
    batches,
    mse,
    sgd,
    small_model,
)

EXACT = [
    "val_objective_numerator",
    "val_objective_denominator",
    "val_token_ce_sum",
    "val_n_valid_tokens",
]


def listening(*others, **settings):
    rows = []
    logger = FunctionCallback(on_log_metrics=lambda metrics: rows.append(dict(metrics)))
    return CallbackGroup([logger, *others], Run(**{"logging_iter": 1, **settings})), rows


def step(group, iteration, *micro_batches):
    for size, output, loss in micro_batches:
        group.on_training_step_batch_end(None, {"n": 3, "x": [torch.empty(size, 0)]}, output, loss)
    group.on_training_step_end(None, None, output, loss, iteration)


@pytest.mark.parametrize("wrap", [float, torch.tensor, lambda value: torch.tensor([value])])
def test_the_reductions(backend, wrap):
    group, rows = listening()
    for value, weight in ((-1.0, 1), (-5.0, wrap(3.0)), (-4.0, 4)):
        for how in ("mean", "sum", "max", "last"):
            group.run.record(how, value if weight == 1 else wrap(value), weight, how)
    for nothing in (0, torch.tensor(0)):
        group.run.record("empty", wrap(math.nan), nothing)
        group.run.record("mean", wrap(math.nan), nothing)
    for value in (1.0, math.nan, 2.0):
        group.run.record("nan", wrap(value), reduce="max")
    for _ in range(2):
        group.on_train_end(None, 7)
    assert math.isnan(rows[0].pop("nan"))
    assert rows == [{"iteration": 7, "mean": -4, "sum": -32, "max": -1, "last": -4}]


def test_a_bad_record():
    run = listening()[0].run
    run.record("a", 1)
    for arguments, message in [
        (("b", torch.ones(2)), "Reduce it"),
        (("b", "1"), "numbers or tensors"),
        (("b", 1, 1, "min"), "must be one of"),
        (("a", 1, 1, "sum"), "two names"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            run.record(*arguments)


@pytest.mark.parametrize(
    ("micro_batches", "loss"),
    [
        ([(2, {}, 0.0), (2, {}, 1.0)], 0.5),
        ([(1, {}, 0.0), (3, None, 1.0), (0, {}, math.nan)], 0.75),
        (
            [
                (1, {"train_objective_numerator": n, "train_objective_denominator": d}, 9.0)
                for n, d in ((torch.tensor(1.0), torch.tensor(7)), (2, 5))
            ],
            0.25,
        ),
    ],
)
def test_the_training_loss_is_a_weighted_mean(micro_batches, loss):
    group, rows = listening()
    step(group, 1, *((size, output, torch.tensor(value)) for size, output, value in micro_batches))
    assert rows[0]["train/loss"] == rows[0]["train/loss_avg"] == loss


def test_bf16_losses_are_detached_summed_wide_and_safe_from_later_changes():
    group, rows = listening(logging_iter=1000)
    for iteration in range(1, 1001):
        loss = torch.full((1,), 1.5, dtype=torch.bfloat16, requires_grad=True) * 1
        loss.grad_fn.metadata["witness"] = witness = torch.empty(0)
        graph = weakref.ref(witness)
        step(group, iteration, (3, {}, loss))
        loss.zero_()
        del loss, witness
        assert graph() is None
    assert [row["train/loss"] for row in rows] == [1.5]


def test_nothing_is_read_back_between_logging_steps_or_kept_without_a_listener():
    group, _ = listening(logging_iter=100)
    # A meta tensor has no value, so any synchronisation would raise.
    value = torch.ones((), device="meta")
    for iteration in range(1, 100):
        step(group, iteration, (2, {}, value))
        for how in ("mean", "sum", "max", "last"):
            group.run.record(how, value, value, how)
    with pytest.raises(NotImplementedError, match="meta tensor"):
        group.on_train_end(None, 99)
    group, rows = listening()

    class Forbid(TorchDispatchMode):
        __torch_dispatch__ = mock.Mock(side_effect=AssertionError)

    group.remove("FunctionCallback")
    with Forbid():
        group.run.record("unheard", value)
        group.on_training_step_end(None, value, {}, value, 100)
    group.add(FunctionCallback(on_log_metrics=lambda metrics: rows.append(dict(metrics))))
    group.run.record("heard", 1)
    group.on_train_end(None, 100)
    assert rows == [{"iteration": 100, "heard": 1}]


def test_what_the_trainer_logs_and_when():
    def rename(metrics):
        metrics["renamed"] = metrics.pop("timer/forward", 0)

    model, recorder = small_model(), Recorder("on_log_metrics")
    groups = [{"params": model[0].parameters()}, {"params": model[2].parameters(), "lr": 0.5}]
    optimizer = torch.optim.SGD(groups, lr=0.1)
    callbacks = [recorder, FunctionCallback(on_before_log_metrics=rename)]
    val = [*batches(1, size=1), *batches(1, size=3)]
    Trainer(callbacks, max_iter=5, logging_iter=2, validation_iter=4).fit(
        model,
        optimizer,
        batches(),
        step=mse,
        val_loader=iter(val),
        val_step=lambda model, batch: torch.tensor(float(len(batch[0]))),
        scheduler=torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5),
        grad_scaler=GradScaler("cpu", init_scale=8),
    )
    rows = [call["metrics"] for call in recorder.arguments_of("on_log_metrics")]
    assert [row["iteration"] for row in rows] == [2, 4, 4, 5]
    assert [rows[0][f"optim/{name}"] for name in ("lr", "lr_1", "grad_scale")] == [0.05, 0.25, 8]
    assert rows[2] == {"iteration": 4, "val/loss": 2.5, "val/objective": 2.5, "renamed": 0}
    assert "timer/forward" not in rows[0]


def test_timers_cover_whole_steps_after_a_resume_and_leave_validation_out(monkeypatch, tmp_path):
    clock = [1.0]
    monkeypatch.setattr(_standard_metrics, "perf_counter", lambda: clock[0])

    def taking(seconds, function):
        def timed(*arguments):
            clock[0] += seconds
            return function(*arguments)

        return timed

    def optimizer(model):
        built = sgd(model)
        built.register_step_post_hook(taking(8, lambda *_: None))
        model[0].weight.register_hook(taking(4, lambda gradient: None))
        return built

    class Loader:
        def __iter__(self):
            return map(taking(1, list), batches(99))

    for max_iter in (3, 10):
        recorder = Recorder("on_log_metrics")
        slow_save = FunctionCallback(on_save_checkpoint=lambda: taking(1000, int)())
        settings = {"checkpoint_dir": tmp_path, "save_iter": 4, "validation_iter": 5}
        Trainer([recorder, slow_save], max_iter=max_iter, grad_accum_iter=2, **settings).fit(
            small_model(), optimizer, Loader(), step=taking(2, mse), val_loader=batches()
        )
    names = ("dataloading", "forward", "backward", "optimizer_step", "iteration")
    for call in recorder.arguments_of("on_log_metrics")[:2]:
        assert [call["metrics"][f"timer/{name}"] for name in names] == [2, 4, 8, 8, 22]


def test_exact_validation_statistics():
    model, (group, rows) = nn.Identity(), listening()
    model.emits_exact_validation_stats = True
    for values in ((1, 1, 2, 3), (torch.tensor(2.0), 3, 3, torch.tensor(7))):
        group.on_validation_step_end(model, None, dict(zip(EXACT, values, strict=True)), 9.0)
    group.on_validation_end(model, 3)
    assert rows == [{"iteration": 3, "val/loss": 0.75, "val/objective": 0.75, "val/token_ce": 0.5}]
    for missing in EXACT:
        with pytest.raises(KeyError, match=missing):
            group.on_validation_step_end(model, None, {k: 1 for k in EXACT if k != missing}, 9.0)


def test_an_empty_validation_warns_and_logs_no_loss():
    group, rows = listening()
    group.on_validation_start(None, [])
    with pytest.warns(UserWarning, match="no val/loss"):
        group.on_validation_end(None)
    assert rows == []


def test_memory_stays_flat_over_100_000_steps(tmp_path):
    callbacks = [
        ProgressBarCallback(),
        IterationLoggerCallback(),
        JSONLLoggerCallback(tmp_path / "m"),
    ]
    # Half of the steps fall in one window, in which nothing may pile up either.
    group, loss, blocks = CallbackGroup(callbacks, Run(logging_iter=100)), torch.ones(()), []
    with group, mock.patch("corehooks.callbacks.iteration_logger.say", len):
        group.on_train_start(None)
        for iteration in range(1, 100_001):
            group.on_training_step_batch_end(None, None, {}, loss.clone())
            group.run.record("mine", loss, reduce="max")
            group.on_training_step_end(None, None, {}, loss, iteration)
            if iteration in (5_000, 50_000, 100_000):
                gc.collect()
                blocks.append(sys.getallocatedblocks())
                group.run.logging_iter = 100 if iteration == 5_000 else 10**6
    assert max(blocks) - blocks[0] < 200


def test_two_groups_on_one_run_each_get_all_metrics_and_a_late_log_winds_nothing_back():
    run, recorders = Run(logging_iter=1), [Recorder("on_log_metrics") for _ in range(2)]
    groups = [CallbackGroup([recorder], run) for recorder in recorders]
    run.record("mine", 2.0)
    for group in groups:
        group.on_training_step_end(None, None, {}, torch.ones(()), 5)
    assert [each.calls[0].arguments["metrics"]["mine"] for each in recorders] == [2, 2]
    groups[0].on_log_metrics({}, 3)
    assert run.iteration == 5
    assert copy.deepcopy(groups)[1].run.iteration == 5
