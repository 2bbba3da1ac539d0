"""A resume repeats what the run itself has changed, once."""

from functools import partial

import pytest
import torch
from torch import nn
from torch.optim.lr_scheduler import CosineAnnealingLR, LambdaLR, LinearLR, SequentialLR
from torch.utils.data import DataLoader

from corehooks import (
    CheckpointError,
    CombinedOptimizer,
    FunctionCallback,
    FusedAdamW,
    MasterWeightOptimizer,
    Trainer,
    read_weights,
)
from corehooks.callbacks import EarlyStoppingCallback, EMACallback, GradClipCallback
from corehooks.ema.decay import WarmupDecay
from tests.helpers import assert_same, batches, mse


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout(0.2), nn.Linear(4, 1))


def at_step(step, action):
    return FunctionCallback(
        on_training_step_end=lambda run, iteration: action(run) if iteration == step else None
    )


def pause(step):
    return at_step(step, lambda run: run.request_stop("pause"))


def fit(folder, callbacks, model, optimizer, max_iter=12, scheduler=None, step=mse):
    trainer = Trainer(callbacks, max_iter=max_iter, checkpoint_dir=folder)
    loader = DataLoader(batches(4), None, shuffle=True)
    trainer.fit(model, optimizer, loader, step=step, scheduler=scheduler)
    return dict(model.state_dict())


def assert_resumes(folder, script, stops=(4, 6, 7)):
    for step in stops:
        script(folder, [pause(step)])
    assert_same(script(folder, []), script(None, []))


def ramp(step):
    return 1 - step / 40


OPTIMIZERS = {
    "torch": lambda head: torch.optim.AdamW(head.parameters()),
    "ours": lambda head: FusedAdamW(head.parameters()),
    "masters": lambda head: MasterWeightOptimizer(head.parameters(), torch.optim.AdamW),
    "combined": lambda head: CombinedOptimizer(
        [torch.optim.SGD([head.weight], 0.01), FusedAdamW([head.bias])]
    ),
}
SCHEDULERS = {
    "none": lambda optimizer, length: None,
    "linear": lambda optimizer, length: LinearLR(optimizer, 1.0, 0.1, length),
    "cosine": CosineAnnealingLR,
    "function": lambda optimizer, length: LambdaLR(optimizer, ramp),
    "sequence": lambda optimizer, length: SequentialLR(
        optimizer, [LambdaLR(optimizer, ramp), CosineAnnealingLR(optimizer, length)], [8]
    ),
}


def unfreezing(
    folder, callbacks, *, kind="torch", schedule="none", when="step", length=12, function=ramp
):
    """Trains the head, and later the first layer too. Returns the weights and the last rates."""
    (model := network())[0].requires_grad_(False)
    optimizer = OPTIMIZERS[kind](model[3])
    scheduler = SCHEDULERS[schedule](optimizer, length)

    def add(*_):
        part = getattr(optimizer, "optimizers", [optimizer])[0]
        weights = model[0].requires_grad_().parameters()
        part.add_param_group({"params": weights, "lr": 1e-4, "initial_lr": 1e-4})
        for each in getattr(scheduler, "_schedulers", [scheduler] if scheduler else []):
            each.base_lrs.insert(1, 1e-4)
            getattr(each, "lr_lambdas", []).append(function)

    adding = {
        "step": at_step(4, add),
        "start": FunctionCallback(on_train_start=lambda: add()),
        "epoch": FunctionCallback(on_epoch_start=lambda epoch: add() if epoch == 1 else None),
    }[when]
    weights = fit(folder, [adding, *callbacks], model, optimizer, length, scheduler)
    assert "add_param_group" not in vars(optimizer)
    return [weights, [group["lr"] for group in optimizer.param_groups]]


@pytest.mark.parametrize("when", ["step", "start", "epoch"])
@pytest.mark.parametrize("schedule", SCHEDULERS)
@pytest.mark.parametrize("kind", OPTIMIZERS)
def test_a_run_that_adds_a_group_resumes_exactly(tmp_path, kind, schedule, when):
    assert_resumes(tmp_path, partial(unfreezing, kind=kind, schedule=schedule, when=when))


@pytest.mark.parametrize("schedule", ["linear", "cosine", "sequence"])
@pytest.mark.parametrize("kind", OPTIMIZERS)
def test_an_added_group_follows_a_longer_schedule_from_its_own_rate(tmp_path, kind, schedule):
    script = partial(unfreezing, kind=kind, schedule=schedule)
    script(tmp_path, [])
    resumed, unbroken = (script(folder, [pause(16)], length=24)[1] for folder in (tmp_path, None))
    assert resumed == unbroken


def test_a_groups_own_function_is_refused_unless_a_hook_adds_it_again(tmp_path):
    script = partial(unfreezing, schedule="function", function=lambda step: 0.9**step)
    assert_resumes(tmp_path / "again", partial(script, when="start"))
    script(tmp_path / "once", [pause(6)])
    with pytest.raises(CheckpointError, match=r"function of its own.*add that group"):
        script(tmp_path / "once", [])


def test_an_added_parameter_outside_of_the_model_resumes_once_the_script_adds_it(tmp_path):
    def script(folder, callbacks, at_once=False):
        model, scale = network(), nn.Parameter(torch.ones(()))
        optimizer = torch.optim.AdamW(model.parameters())

        def add(*_):
            scale.grad = None
            optimizer.add_param_group({"params": scale, "lr": 0.1})

        if at_once:
            add()
        callbacks = [at_step(4, add), *callbacks]
        return [fit(folder, callbacks, model, optimizer, step=lambda *a: mse(*a) * scale), scale]

    script(tmp_path, [pause(6)])
    with pytest.raises(CheckpointError, match=r"outside of the model.*add that group"):
        script(tmp_path, [])
    assert_same(script(tmp_path, [], at_once=True), script(None, []))


def test_a_group_that_the_script_has_dropped_is_not_added(tmp_path):
    model = network()
    groups = [{"params": each.parameters()} for each in model[::3]]
    fit(tmp_path, [pause(4)], model, FusedAdamW(groups))
    with pytest.raises(CheckpointError, match="other parameters or groups"):
        fit(tmp_path, [], model, FusedAdamW(model[0].parameters()))


def test_modes_and_flags_outside_of_the_model_come_back(tmp_path):
    def script(folder, callbacks):
        model, scale = network(), nn.Parameter(torch.ones(()), requires_grad=False)
        optimizer = torch.optim.AdamW([*model.parameters(), scale])
        change = at_step(4, lambda run: (model[1].eval(), scale.requires_grad_()))
        callbacks = [change, *callbacks]
        return [fit(folder, callbacks, model, optimizer, step=lambda *a: mse(*a) * scale), scale]

    assert_resumes(tmp_path, script)


@pytest.mark.parametrize("ending", ["error", "break", "max_iter"])
@pytest.mark.parametrize("whole", [False, True])
def test_the_mode_of_an_evaluation_that_ended_the_run_does_not_come_back(tmp_path, ending, whole):
    trainer = Trainer(max_iter=4 if ending == "max_iter" else 8, checkpoint_dir=tmp_path)
    try:
        with trainer.loop(model := network(), FusedAdamW, batches()) as loop:
            for batch in loop:
                loop.step(mse(model, batch))
                if loop.iteration == 4:
                    (model if whole else model[2]).eval()
                    if ending == "error":
                        raise KeyError
                    if ending == "break":
                        break
    except KeyError:
        assert ending == "error"
    fit_again = Trainer(max_iter=8, checkpoint_dir=tmp_path)
    with fit_again.loop(model := network(), FusedAdamW, batches()) as loop:
        assert loop.iteration == 4
        assert all(part.training for part in model.modules())


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("hook", ["on_epoch_start", "on_before_forward"])
def test_an_error_in_an_epochs_first_step_does_not_end_the_epoch_twice(tmp_path, hook, workers):
    def script(folder, fails):
        optimizer = torch.optim.SGD((model := network()[2:]).parameters(), 0.1)

        def halve():
            optimizer.param_groups[0]["lr"] /= 2

        def fail(run):
            assert not (fails and run.iteration == 8), "planned"

        options = {"num_workers": workers, "persistent_workers": workers > 0}
        loader = DataLoader(batches(4), None, shuffle=True, **options)
        callback = FunctionCallback(on_epoch_end=halve, **{hook: fail})
        trainer = Trainer([callback], max_iter=14, checkpoint_dir=folder)
        trainer.fit(model, optimizer, loader, step=mse)
        return dict(model.state_dict())

    with pytest.raises(AssertionError, match="planned"):
        script(tmp_path, fails=True)
    assert_same(script(tmp_path, fails=False), script(None, fails=False))


@pytest.mark.parametrize("reaction", ["raise", "continue"])
def test_a_bad_batch_that_the_loop_catches_leaves_no_nan_in_the_statistics(tmp_path, reaction):
    model, data = network(), batches()
    data[3] = data[3][0] * torch.nan, data[3][1]
    try:
        with Trainer(max_iter=5, checkpoint_dir=tmp_path).loop(
            model, torch.optim.SGD, data
        ) as loop:
            for batch in loop:
                if (loss := mse(model, batch)).isfinite():
                    loop.step(loss)
                elif reaction == "raise":
                    raise KeyError
    except KeyError:
        assert loop.iteration == 3
    mean = read_weights(tmp_path)["1.running_mean"]
    assert mean.isfinite().all()
    assert mean.any()


def stopping_early(folder, *callbacks, lr=0.0, patience=3):
    trainer = Trainer(
        [EarlyStoppingCallback(patience=patience), *callbacks],
        max_iter=40,
        validation_iter=2,
        checkpoint_dir=folder,
    )
    optimizer = partial(torch.optim.SGD, lr=lr)
    trainer.fit(network()[2:], optimizer, batches(), step=mse, val_loader=batches())
    return trainer.run.iteration


def test_a_validation_that_a_resume_repeats_counts_once_towards_an_early_stop(tmp_path):
    def fail(iteration):
        assert iteration != 4, "planned"

    with pytest.raises(AssertionError, match="planned"):
        stopping_early(tmp_path, FunctionCallback(on_log_metrics=fail))
    assert stopping_early(tmp_path) == stopping_early(None) == 8


def test_a_run_that_stopped_early_refuses_other_settings_unless_it_goes_on(tmp_path):
    assert stopping_early(tmp_path) == stopping_early(tmp_path) == 8
    with pytest.raises(CheckpointError, match=r"lr is 0\.1 here.*patience"):
        stopping_early(tmp_path, lr=0.1)
    assert stopping_early(tmp_path, lr=0.1, patience=4) > 8


@pytest.mark.parametrize(
    "build", [GradClipCallback, EMACallback, lambda decay: EMACallback(WarmupDecay(decay))]
)
def test_a_finished_run_refuses_another_clip_or_decay(tmp_path, build):
    def sweep(value):
        return fit(tmp_path, [build(value)], network(), FusedAdamW)

    assert_same(sweep(0.5), sweep(0.5))
    with pytest.raises(CheckpointError, match=r"0\.6.* here and was .*0\.5"):
        sweep(0.6)


def test_a_script_of_stages_resumes_in_any_stage_and_a_changed_stage_is_refused(tmp_path):
    def script(folder, callbacks, first=0.1):
        model = network()
        for max_iter, lr in ((4, first), (8, 0.01), (12, 0.001)):
            weights = fit(folder, callbacks, model, partial(FusedAdamW, lr=lr), max_iter)
        return weights

    for step in (6, 10):
        with pytest.raises(ZeroDivisionError):
            script(tmp_path / "broken", [at_step(step, lambda run: 1 / 0)])
    assert_same(script(tmp_path / "broken", []), script(tmp_path / "unbroken", []))
    with pytest.raises(CheckpointError, match=r"lr is 0\.2 here and was 0\.1"):
        script(tmp_path / "broken", [], first=0.2)
