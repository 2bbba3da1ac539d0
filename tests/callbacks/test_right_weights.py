"""What is scored, saved and trained on is what the user takes it for."""

import copy
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.amp import GradScaler

from corehooks import (
    EMA,
    CallbackGroup,
    CheckpointError,
    FunctionCallback,
    FusedAdamW,
    MasterWeightOptimizer,
    Run,
    Trainer,
    read_weights,
)
from corehooks._optimizers import leaf_optimizers
from corehooks.callbacks import EMACallback, GradClipCallback
from corehooks.testing import Recorder
from tests.helpers import (
    MastersOnlySGD,
    assert_same,
    batches,
    cloned,
    mse,
    perturb,
    sgd,
    small_model,
)


@pytest.mark.parametrize(
    "use", [EMA.model_state_dict, EMA.copy_to, lambda e: e.swapped().__enter__()]
)
def test_an_average_that_was_never_updated_warns_once_the_weights_have_moved(use):
    ema = EMA(model := small_model())
    perturb(model)
    with pytest.warns(RuntimeWarning, match="never updated"):
        use(ema)


@pytest.mark.parametrize("norm", [nn.utils.spectral_norm, nn.utils.parametrizations.spectral_norm])
def test_spectral_norms_vectors_are_copied_and_stay_of_length_one(norm):
    model = nn.Sequential(norm(nn.Linear(4, 4)), nn.BatchNorm1d(4))
    ema = EMA(model, 0.5, buffers="average")
    for _ in range(5):
        perturb(model)
        model(torch.randn(8, 4))
        ema.update()
    average, live = ema.model_state_dict(), model.state_dict()
    same = [name[-2:] for name, t in live.items() if t.ndim and torch.equal(t, average[name])]
    assert same == ["_u", "_v"]


@pytest.mark.parametrize("priority", [-9999, 9999])
@pytest.mark.parametrize("hook", ["on_train_start", "on_epoch_start", "on_training_step_start"])
def test_the_average_starts_from_the_weights_that_the_first_step_begins_with(hook, priority):
    pretrained, model, averaging = small_model().state_dict(), small_model(), EMACallback(0.9)

    def load(model):
        for name, parameter in model.named_parameters():
            parameter.data.copy_(pretrained[name])  # No version counter sees that.

    loading = FunctionCallback(**{hook: load})
    loading.priority = priority
    Trainer([averaging, loading], max_iter=1).fit(model, sgd, batches(), step=mse)
    expected = {name: t.lerp(pretrained[name], 0.9) for name, t in model.state_dict().items()}
    torch.testing.assert_close(dict(averaging.ema.model_state_dict()), expected)


def averages_after_validations(write, from_iteration):
    """The average after each of three steps, each of which is followed by a validation."""
    torch.manual_seed(0)
    averaging, seen = EMACallback(0.5), []

    def meddle(model, iteration):
        if iteration >= from_iteration:
            write(model[0].weight)

    def look():
        seen.append(averaging.ema.model_state_dict()["0.weight"].clone())

    meddling = FunctionCallback(on_validation_step_start=meddle, on_training_step_end=look)
    trainer = Trainer([averaging, meddling], max_iter=3, validation_iter=1)
    trainer.fit(small_model(), sgd, batches(), step=mse, val_loader=batches(1))
    look()
    return seen


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("write", [lambda w: w.clamp_(-0.1, 0.1), lambda w: w.data.zero_()])
def test_a_model_that_writes_its_weights_in_validation_leaves_the_average_alone(write):
    assert_same(averages_after_validations(write, 0), averages_after_validations(write, 99))


def test_a_write_that_starts_in_a_later_validation_is_reported_and_does_no_more_harm():
    with pytest.warns(RuntimeWarning, match="wrote to the weights during validation"):
        seen = averages_after_validations(lambda weight: weight.clamp_(-0.1, 0.1), 2)
    assert_same(seen[3], seen[2])


OPTIMIZERS = [
    (torch.float32, sgd),
    (torch.bfloat16, FusedAdamW),
    (torch.bfloat16, partial(MasterWeightOptimizer, optimizer_class=torch.optim.AdamW)),
]


@pytest.mark.parametrize(("dtype", "optimizer"), OPTIMIZERS)
def test_apply_at_end_gives_the_average_and_training_still_goes_on_exactly(
    tmp_path, dtype, optimizer
):
    def run(folder, max_iter, **options):
        torch.manual_seed(0)
        model, averaging = small_model(dtype), EMACallback(0.5, **options)
        trainer = Trainer([averaging], max_iter=max_iter, checkpoint_dir=folder)
        trainer.fit(model, optimizer, batches(dtype=dtype), step=mse)
        return dict(model.state_dict()), dict(averaging.ema.model_state_dict())

    raw, average = run(None, 6)
    run(tmp_path, 3, apply_at_end=True)
    for _ in ("goes on", "has nothing left to do"):
        ended = run(tmp_path, 6, apply_at_end=True)
        assert_same(ended, ({name: t.to(dtype) for name, t in average.items()}, average))
    assert_same(read_weights(tmp_path), raw)


@pytest.mark.parametrize("options", [{}, {"apply_at_end": True}, {"validate_with": None}])
def test_the_default_says_once_that_the_scores_were_the_averages(caplog, options):
    trainer = Trainer([EMACallback(**options)], max_iter=4, validation_iter=2)
    trainer.fit(small_model(), sgd, batches(), step=mse, val_loader=batches(1))
    assert caplog.text.count("apply_at_end=True") == (not options)


@pytest.mark.parametrize("decays", [(0.5, 0.9), (0.9, 0.5)])
def test_of_two_averages_the_last_in_the_list_is_validated(decays):
    averages, scored = [EMACallback(decay) for decay in decays], []

    def val_step(model, batch):
        scored.append(cloned(model.state_dict()))
        return mse(model, batch)

    Trainer(averages, max_iter=3).fit(
        small_model(), sgd, batches(), step=mse, val_loader=batches(1), val_step=val_step
    )
    assert_same(scored, [dict(averages[-1].ema.model_state_dict())])


def test_two_averages_cannot_both_end_in_the_model():
    trainer = Trainer([EMACallback(apply_at_end=True) for _ in range(2)], max_iter=1)
    with pytest.raises(ValueError, match="Only one average"):
        trainer.fit(small_model(), sgd, batches(), step=mse)


class TakesTheScaler(torch.optim.SGD):
    """As Cosmos's and apex's FusedAdam, which need a GPU: it unscales whatever came before."""

    _step_supports_amp_scaling = True

    def step(self, closure=None, grad_scaler=None):
        grad_scaler._check_inf_per_device(self)
        for parameter in self.param_groups[0]["params"]:
            parameter.grad /= grad_scaler.get_scale()
        super().step()


@pytest.mark.filterwarnings("ignore:GradScaler is going to stop passing itself")
def test_an_optimizer_that_unscales_by_itself_gets_the_clipped_gradient():
    model, recorder = nn.Linear(1, 1, bias=False), Recorder("on_log_metrics")
    nn.init.zeros_(model.weight)
    Trainer([GradClipCallback(0.5), recorder], max_iter=1).fit(
        model,
        TakesTheScaler(model.parameters(), lr=1),
        [torch.full((1, 1), 3.0)],
        step=lambda model, batch: model(batch).sum(),
        grad_scaler=GradScaler("cpu"),
    )
    assert model.weight.item() == pytest.approx(-0.5)
    assert recorder.calls[0].arguments["metrics"]["optim/grad_norm"] == pytest.approx(3)


class Chained:
    """Megatron's, which needs a GPU."""

    def __init__(self, *optimizers):
        self.chained_optimizers = [SimpleNamespace(optimizer=each) for each in optimizers]

    @property
    def optimizer(self):
        raise AssertionError("It has more than one.")


class Phases:
    """Cosmos's PhaseOptimizer, which is no dict."""

    def __init__(self, *optimizers):
        self.items = dict(enumerate(optimizers)).items


@pytest.mark.parametrize("pack", [Chained, Phases, lambda *each: SimpleNamespace(optimizers=each)])
def test_containers_give_their_rates_and_masters(pack):
    model, recorder = small_model(torch.bfloat16), Recorder("on_log_metrics")
    parts = [MastersOnlySGD(model[index].parameters()) for index in (0, 2)]
    container, averaging = pack(*parts), EMACallback(0.0)
    assert list(leaf_optimizers(container)) == parts
    with CallbackGroup([averaging, recorder], Run(logging_iter=1)) as group:
        group.on_train_start(model)
        (loss := mse(model, batches(dtype=torch.bfloat16)[0])).backward()
        group.on_before_optimizer_step(model, container, None, None)
        for part in parts:
            part.step()
        group.on_before_zero_grad(model, container, None)
        group.on_training_step_end(model, None, {}, loss, 1)
    assert recorder.calls[0].arguments["metrics"]["optim/lr"] == 0.1
    master = parts[1].param_groups_master[0]["params"][0]
    assert_same(averaging.ema.model_state_dict()["2.weight"], master)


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


@pytest.mark.parametrize(("dtype", "optimizer"), OPTIMIZERS)
def test_a_fit_with_nothing_to_do_does_not_lose_the_raw_weights(tmp_path, dtype, optimizer):
    def run(*ends):
        torch.manual_seed(0)
        model, averaging = small_model(dtype), EMACallback(0.5, apply_at_end=True)
        built = optimizer(model if optimizer is sgd else model.parameters())
        for steps in ends:
            stop = FunctionCallback(on_train_start=lambda run, n=steps: n or run.request_stop())
            trainer = Trainer([averaging, stop], max_iter=steps or 1)
            trainer.fit(model, built, batches(1, dtype=dtype), step=mse)
        return dict(averaging.ema.model_state_dict())

    assert_same(run(2, 0, 2), run(4))


@pytest.mark.parametrize("other", [{"index": 0}, {"dtype": torch.float32}])
def test_raw_weights_come_back_under_another_validate_with_or_precision(other):
    def run(state=None, index=1, dtype=torch.bfloat16):
        model, seen = small_model(dtype), []
        averaging = EMACallback([0.5, 0.9], validate_with=index, apply_at_end=True)
        if state:
            model.load_state_dict(state[0])
            averaging.load_state_dict(state[1])
        look = FunctionCallback(on_before_forward=lambda m: seen.append(m[0].bias.data.clone()))
        trainer = Trainer([averaging, look], max_iter=3)
        trainer.fit(model, partial(FusedAdamW, lr=0.1), batches(dtype=dtype), step=mse)
        return (model.state_dict(), averaging.state_dict()), seen[0]

    state, _ = run()
    _, start = run(state, **other)
    assert_same(start, state[1]["raw"]["0.bias"].to(start.dtype))


@pytest.mark.parametrize("update_iter", [1, 4])
def test_a_thawed_parameters_average_does_not_depend_on_the_saves(tmp_path, update_iter):
    def thaw(model, iteration):
        model[0].bias.requires_grad_(iteration >= 4)

    results = []
    for save_iter in (None, 1):
        torch.manual_seed(0)
        model, averaging = small_model(), EMACallback(0.9, update_iter)
        thaw(model, 0)
        stack = [averaging, FunctionCallback(on_training_step_end=thaw)]
        folder = tmp_path / str(save_iter)
        Trainer(stack, max_iter=8, checkpoint_dir=folder, save_iter=save_iter).fit(
            model, sgd, batches(), step=mse
        )
        results.append(dict(averaging.ema.model_state_dict()))
    assert_same(*results)


def test_an_average_that_has_not_started_keeps_its_number_in_an_export(tmp_path):
    stack = [EMACallback([0.9, 0.99], start_iter=8), started := EMACallback(0.5)]
    Trainer(stack, max_iter=3, checkpoint_dir=tmp_path).fit(small_model(), sgd, batches(), step=mse)
    assert_same(read_weights(tmp_path, 2), dict(started.ema.model_state_dict()))
    with pytest.raises(CheckpointError, match="average 1 had not started"):
        read_weights(tmp_path, 1)
