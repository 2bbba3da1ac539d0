"""A resume from a script that was edited: each change takes effect, or is reported."""

import shutil
from contextlib import nullcontext
from functools import partial
from pathlib import Path

import pytest
import torch
from torch.optim import SGD, Adagrad, AdamW, RMSprop, lr_scheduler as schedulers
from torch.optim.lr_scheduler import CosineAnnealingLR, LambdaLR, LinearLR, OneCycleLR

from corehooks import (
    CheckpointError,
    CombinedOptimizer,
    FunctionCallback,
    FusedAdamW,
    MasterWeightOptimizer,
    Trainer,
    read_weights,
)
from corehooks.callbacks import BestCheckpointCallback, EMACallback
from corehooks.train import _settings
from tests.helpers import assert_same, batches, cloned, mse, small_model

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def fit(folder, max_iter, optimizer, scheduler=None, *callbacks, model=None, **options):
    """Returns the settings of the last group at each step that it takes."""
    seen = []

    def note(optimizer):
        group = optimizer.param_groups[-1]
        seen.append({k: float(v) if torch.is_tensor(v) else v for k, v in group.items()})
        del seen[-1]["params"]

    torch.manual_seed(0)
    stack = [*callbacks, FunctionCallback(on_before_optimizer_step=note)]
    trainer = Trainer(stack, max_iter=max_iter, checkpoint_dir=folder)
    model = model or small_model()
    trainer.fit(model, optimizer, batches(), step=mse, scheduler=scheduler, **options)
    return seen


def rates(seen):
    return [each["lr"] for each in seen]


def adam(lr=0.1, **options):
    return partial(AdamW, lr=lr, **options)


def warm_cosine(optimizer, steps):
    parts = [LinearLR(optimizer, 0.1, total_iters=3), CosineAnnealingLR(optimizer, steps - 3)]
    return schedulers.SequentialLR(optimizer, parts, [3])


def chained(optimizer, steps):
    parts = [
        LinearLR(optimizer, 0.1, total_iters=3),
        schedulers.ExponentialLR(optimizer, 1 - 1 / steps),
    ]
    return schedulers.ChainedScheduler(parts)


def other_parts(optimizer, steps):
    warm_up = LinearLR(optimizer, 0.1, total_iters=3)
    then = (
        CosineAnnealingLR(optimizer, 5) if steps < 9 else schedulers.ExponentialLR(optimizer, 0.9)
    )
    return schedulers.SequentialLR(optimizer, [warm_up, then], [3])


SCHEDULES = {
    "cosine": CosineAnnealingLR,
    "linear": lambda optimizer, steps: LinearLR(optimizer, 1.0, 0.0, steps),
    "milestones": lambda optimizer, steps: schedulers.MultiStepLR(optimizer, [steps // 3]),
    "restarts": lambda optimizer, steps: schedulers.CosineAnnealingWarmRestarts(
        optimizer, steps // 3, 2
    ),
    "one cycle": lambda optimizer, steps: OneCycleLR(
        optimizer, optimizer.defaults["lr"], steps + 1
    ),
    "function": lambda optimizer, steps: LambdaLR(optimizer, lambda step: 1 - step / steps),
    "sequence": warm_cosine,
    "chain": chained,
    "other parts": other_parts,
}


@pytest.fixture(params=[3, 2], ids=["format 3", "as format 2"])
def any_format(request, monkeypatch):
    if request.param == 2:
        monkeypatch.setattr(_settings.ScriptSettings, "state_dict", lambda self: None)


@pytest.mark.parametrize("name", SCHEDULES)
def test_a_run_goes_on_as_the_new_script_would_have(tmp_path, name, any_format):
    """It is left as it is, then made longer, and then given a lower rate."""
    done = 0
    for stop, steps, rate in ((4, 8, 0.1), (8, 8, 0.1), (11, 20, 0.1), (14, 20, 0.01)):
        script = adam(rate), partial(lambda n, optimizer: SCHEDULES[name](optimizer, n), steps)
        assert fit(tmp_path, stop, *script) == fit(None, stop, *script)[done:]
        done = stop


OPTIMIZERS = {
    "torch": AdamW,
    "fused": FusedAdamW,
    "masters": partial(MasterWeightOptimizer, optimizer_class=AdamW),
    "tensor": lambda params, lr, **rest: AdamW(params, torch.tensor(lr), foreach=False, **rest),
}


@pytest.mark.parametrize("scheduler", [None, partial(CosineAnnealingLR, T_max=9)])
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_new_settings_reach_the_weights(tmp_path, name, scheduler):
    fit(tmp_path, 3, partial(OPTIMIZERS[name], lr=0.1), scheduler)
    new = {"lr": 0.0, "weight_decay": 0.5, "betas": (0.8, 0.9), "eps": 1e-3}
    before, after = small_model(), small_model()
    before.load_state_dict(read_weights(tmp_path))
    seen = fit(tmp_path, 5, partial(OPTIMIZERS[name], **new), scheduler, model=after)
    assert [{key: each[key] for key in new} for each in seen] == [new] * 2
    assert_same(after.state_dict(), before.state_dict())


def halve_at(step):
    def halve(optimizer, iteration):
        for group in optimizer.param_groups if iteration == step else ():
            group["lr"] /= 2

    return FunctionCallback(on_before_zero_grad=halve)


@pytest.mark.parametrize("scheduler", [None, partial(CosineAnnealingLR, T_max=9)])
def test_a_rate_that_a_callback_cut_outlasts_other_changes(tmp_path, scheduler):
    unbroken = rates(fit(None, 8, adam(), scheduler, halve_at(1)))
    seen = fit(tmp_path, 3, adam(), scheduler, halve_at(1))
    seen += fit(tmp_path, 5, adam(), scheduler, halve_at(1))
    seen += fit(tmp_path, 8, adam(weight_decay=0.5), scheduler, halve_at(1))
    assert (rates(seen), seen[-1]["weight_decay"]) == (unbroken, 0.5)


def test_a_new_rate_replaces_a_cut_one_with_a_warning(tmp_path):
    fit(tmp_path, 3, adam(), None, halve_at(1))
    with pytest.warns(
        UserWarning, match=r"lr is 0.07 here and was 0.05.*0.07 is used.*put 0.1 back"
    ):
        assert rates(fit(tmp_path, 4, adam(0.07))) == [0.07]
    assert rates(fit(tmp_path, 5, adam(0.07))) == [0.07]


def test_a_function_of_a_callbacks_state_stays_exact(tmp_path):
    class Plateau:
        factor = 1.0

        def on_training_step_end(self, model, data_batch, output_batch, loss, iteration=0):
            self.factor /= 2

        def state_dict(self):
            return {"factor": self.factor}

        def load_state_dict(self, state):
            self.factor = state["factor"]

    def run(folder, steps):
        plateau = Plateau()
        scheduler = partial(LambdaLR, lr_lambda=lambda step: plateau.factor)
        return rates(fit(folder, steps, adam(), scheduler, plateau))

    assert run(tmp_path, 3) + run(tmp_path, 6) == run(None, 6)


@pytest.mark.parametrize(
    ("first", "second", "message", "expected"),
    [
        (
            None,
            partial(LinearLR, start_factor=0.5, total_iters=2),
            "no scheduler.*LinearLR",
            [0.05, 0.075, 0.1, 0.1],
        ),
        (
            partial(LinearLR, start_factor=1, end_factor=0, total_iters=3),
            partial(CosineAnnealingLR, T_max=2),
            "LinearLR.*CosineAnnealingLR, which starts afresh",
            [0.1, 0.05, 0, 0.05],
        ),
        (partial(CosineAnnealingLR, T_max=3), None, "CosineAnnealingLR.*none.*lr=0.1", [0.1] * 4),
    ],
)
def test_another_kind_of_scheduler_starts_afresh(
    tmp_path, any_format, first, second, message, expected
):
    fit(tmp_path, 3, adam(), first)
    with pytest.warns(UserWarning, match=message):
        seen = fit(tmp_path, 5, adam(), second)
    assert rates(seen + fit(tmp_path, 7, adam(), second)) == pytest.approx(expected)


def test_a_schedule_that_joined_late_keeps_its_own_count_when_it_changes(tmp_path):
    fit(tmp_path, 3, adam())
    with pytest.warns(UserWarning, match="starts afresh"):
        fit(tmp_path, 5, adam(), partial(CosineAnnealingLR, T_max=3))
    seen = fit(tmp_path, 6, adam(), partial(CosineAnnealingLR, T_max=4))
    assert rates(seen) == pytest.approx([0.05])


def test_a_schedule_that_is_too_short_is_refused_before_anything_is_loaded(tmp_path):
    fit(tmp_path, 8, adam(), partial(OneCycleLR, max_lr=0.1, total_steps=9))
    before = cloned((model := small_model()).state_dict())
    with pytest.raises(CheckpointError, match="cannot take the 8 steps"):
        fit(tmp_path, 9, adam(), partial(OneCycleLR, max_lr=0.1, total_steps=5), model=model)
    assert_same(dict(model.state_dict()), before)


@pytest.mark.parametrize(
    ("kind", "key", "old", "new", "is_used"),
    [
        (AdamW, "amsgrad", False, True, False),
        (AdamW, "amsgrad", True, False, True),
        (AdamW, "fused", None, True, True),
        (RMSprop, "centered", False, True, False),
        (RMSprop, "momentum", 0, 0.9, False),
        (SGD, "momentum", 0, 0.9, True),
        (Adagrad, "initial_accumulator_value", 0, 1, False),
    ],
)
def test_a_setting_that_the_state_does_not_fit_is_reported_each_time(
    tmp_path, kind, key, old, new, is_used
):
    fit(tmp_path, 2, partial(kind, **{key: old}))
    message = f"{key} is {new} here and was {old}.*only {old}, so that is used.*new run"
    for steps in (3, 4):
        with nullcontext() if is_used else pytest.warns(UserWarning, match=message):
            (seen,) = fit(tmp_path, steps, partial(kind, **{key: new}))
        assert seen[key] == (new if is_used else old)


@pytest.mark.parametrize("name", ["cosine", "linear", "sequence", "chain"])
def test_objects_that_a_notebook_uses_again(tmp_path, name):
    def schedule(steps):
        return lambda optimizer: SCHEDULES[name](optimizer, steps)

    def fail(iteration):
        if iteration == 5:
            raise KeyboardInterrupt

    optimizer = AdamW((model := small_model()).parameters(), 0.1)
    scheduler = schedule(9)(optimizer)
    seen = fit(tmp_path, 3, optimizer, scheduler, model=model)
    with pytest.raises(KeyboardInterrupt):  # Leaves them ahead of the checkpoint.
        fit(
            tmp_path, 7, optimizer, scheduler, FunctionCallback(on_before_forward=fail), model=model
        )
    seen += fit(tmp_path, 6, optimizer, scheduler, model=model)
    seen += fit(tmp_path, 8, optimizer, schedule(9), model=model)
    assert rates(seen) == rates(fit(None, 8, adam(), schedule(9)))
    longer = fit(tmp_path, 12, optimizer, schedule(20), model=model)
    assert rates(longer) == rates(fit(None, 12, adam(), schedule(20)))[8:]


def test_a_rate_that_is_edited_between_two_fits(tmp_path):
    optimizer = AdamW((model := small_model()).parameters(), 0.1)
    fit(tmp_path, 2, optimizer, model=model)
    optimizer.param_groups[0]["lr"] = 0.01
    assert rates(fit(tmp_path, 3, optimizer, model=model)) == [0.01]


def test_the_scalers_settings_change_and_its_scale_goes_on(tmp_path):
    first = torch.amp.GradScaler("cpu", init_scale=4, growth_interval=100)
    fit(tmp_path, 3, adam(), grad_scaler=first)
    second = torch.amp.GradScaler("cpu", init_scale=1, growth_interval=2)
    fit(tmp_path, 4, adam(), grad_scaler=second)
    assert (second.get_scale(), second.get_growth_interval()) == (8, 2)


@pytest.mark.parametrize(
    ("rate", "used", "cure"), [(1e-4, 1e-4, "in the script"), (0.1, 1e-3, "on_train_start")]
)
def test_format_2_cannot_tell_a_new_rate_from_a_callbacks(tmp_path, rate, used, cure):
    folder = shutil.copytree(Path(__file__).parents[1] / "formats/2/plain", tmp_path / "run")
    model = small_model(torch.bfloat16)
    model.insert(1, torch.nn.BatchNorm1d(8).bfloat16())
    optimizer = FusedAdamW(model.parameters(), rate, max_grad_norm=1)
    trainer = Trainer(
        [EMACallback(0.9, apply_at_end=True), BestCheckpointCallback()],
        max_iter=4,
        checkpoint_dir=folder,
    )
    data = batches(dtype=torch.bfloat16)
    with pytest.warns(
        UserWarning, match=f"lr is {rate} here and was 0.001.*{used} is used.*{cure}"
    ):
        trainer.fit(model, optimizer, data, step=mse, val_loader=data)
    assert optimizer.param_groups[0]["lr"] == used


def test_a_part_of_a_combined_optimizer_keeps_a_setting_that_its_state_needs(tmp_path):
    def parts(momentum):
        def build(model):
            last = RMSprop(model[2].parameters(), momentum=momentum)
            return CombinedOptimizer([AdamW(model[0].parameters()), last])

        return build

    fit(tmp_path, 2, parts(0))
    with pytest.warns(UserWarning, match="momentum is 0.9 here and was 0 when saved"):
        assert fit(tmp_path, 3, parts(0.9))[0]["momentum"] == 0


def test_an_average_follows_another_exclude_and_says_so(tmp_path):
    unbroken, resumed, model = (
        EMACallback(0.5),
        EMACallback(0.5, exclude="2.bias", apply_at_end=False),
        small_model(),
    )
    fit(tmp_path / "unbroken", 3, adam(), None, unbroken)
    fit(tmp_path, 2, adam(), None, EMACallback(0.5, exclude="0.bias"))
    bias = read_weights(tmp_path)["0.bias"]
    with pytest.warns(UserWarning, match=r"exclude=\['2.bias'\]") as caught:
        fit(tmp_path, 3, adam(), None, resumed, model=model)
    dropped, new = (str(each.message) for each in caught)
    assert "averaged 2.bias" in dropped
    assert "no average of 0.bias" in new
    expected = dict(unbroken.ema.model_state_dict())
    expected |= {"0.bias": (bias + model[0].bias) / 2, "2.bias": model[2].bias}
    torch.testing.assert_close(dict(resumed.ema.model_state_dict()), expected)
    fit(tmp_path, 4, adam(), None, EMACallback(0.5, exclude="2.bias"))  # Now in silence.


def test_an_average_that_began_before_a_new_start_iter_goes_on_unless_it_is_renamed(tmp_path):
    fit(tmp_path, 3, adam(), None, EMACallback(0.5, start_iter=1))
    with pytest.warns(UserWarning, match=r"start_iter=6, but the saved .* by iteration 1"):
        fit(tmp_path, 4, adam(), None, later := EMACallback(0.5, start_iter=6))
    assert later.ema.num_updates == 3
    renamed = EMACallback(0.5, start_iter=6)
    trainer = Trainer({"EMACallback": None, "ema_2": renamed}, max_iter=8, checkpoint_dir=tmp_path)
    with pytest.warns(UserWarning, match=r"EMACallback|ema_2"):
        trainer.fit(small_model(), adam(), batches(), step=mse)
    assert renamed.ema.num_updates == 2


def test_another_number_of_averages_is_refused_and_a_second_callback_adds_one(tmp_path):
    fit(tmp_path, 2, adam(), None, EMACallback(0.5))
    with pytest.raises(ValueError, match=r"holds 1 averages.*keeps 2.*a second EMACallback"):
        fit(tmp_path, 3, adam(), None, EMACallback([0.5, 0.9]))
    both = EMACallback(0.5), EMACallback(0.25)
    with pytest.warns(UserWarning, match="EMACallback_2"):
        fit(tmp_path, 3, adam(), None, *both)
    assert [each.ema.num_updates for each in both] == [3, 1]
