"""A good checkpoint is never lost, and a bad one is never loaded."""

import json
import math
import random
from contextlib import nullcontext, suppress
from functools import partial
from pathlib import Path

import pytest
import torch
from torch import nn

from corehooks import (
    CheckpointError,
    FunctionCallback,
    FusedAdamW,
    MasterWeightOptimizer,
    Trainer,
    read_weights,
    reconstruct_ema,
)
from corehooks._checkpoint import embedded, staging
from corehooks.callbacks import (
    BestCheckpointCallback,
    EMACallback,
    EMASnapshotCallback,
    GradClipCallback,
)
from tests.helpers import assert_same, batches, cloned, mse, sgd, small_model
from tests.train.short_runs import fit, saved


def poison_at(step):
    def poison(model, iteration):
        if iteration == step:
            model[0].weight.grad.fill_(math.nan)

    return FunctionCallback(on_after_backward=poison)


@pytest.mark.parametrize("async_save", [False, True])
@pytest.mark.parametrize("every", ["save_iter", "ephemeral_save_iter"])
def test_nan_weights_stop_the_run_at_a_save_and_cost_no_checkpoint(tmp_path, every, async_save):
    settings = {every: 2, "keep_last": 1, "async_save": async_save}
    with pytest.raises(FloatingPointError, match=r"iteration 6, model/0.w.*NaN"):
        fit(tmp_path, poison_at(4), max_iter=10, **settings)
    assert saved(tmp_path) == ["4"]
    fit(tmp_path, max_iter=8, **settings)
    assert saved(tmp_path) == ["8"]


def save_nans(monkeypatch, folder, first_bad_step):
    """As earlier releases did: marked as not finite."""
    found = staging.StagedState.nan_weights
    with monkeypatch.context() as patch, pytest.warns(RuntimeWarning):
        patch.setattr(staging.StagedState, "nan_weights", lambda state: [])
        patch.setattr(staging.StagedState, "nonfinite_moments", found)
        fit(folder, poison_at(first_bad_step), max_iter=10, save_iter=2)


def test_a_resume_and_an_export_pass_over_nan_checkpoints(tmp_path, monkeypatch):
    save_nans(monkeypatch, tmp_path, 4)
    with pytest.warns(UserWarning, match=r"00010 holds NaN, so .*00004 is used"):
        assert_same(read_weights(tmp_path), read_weights(tmp_path / "step-00000004"))
    with pytest.warns(RuntimeWarning, match="00010 holds NaN"):
        read_weights(tmp_path / "step-00000010")
    with pytest.warns(UserWarning, match=r"00004 is used"):
        fit(tmp_path, max_iter=8, save_iter=2, keep_last=2)
    assert saved(tmp_path) == ["6", "8", "10"]
    assert read_weights(tmp_path / "step-00000006")["0.weight"].isfinite().all()


def test_a_folder_with_only_nan_checkpoints_is_refused(tmp_path, monkeypatch):
    save_nans(monkeypatch, tmp_path, 0)
    for use in (read_weights, fit):
        with pytest.raises(CheckpointError, match="no finite checkpoint"):
            use(tmp_path)


def test_an_infinite_moment_is_reported_and_does_not_cost_the_progress_since(tmp_path):
    spike = FunctionCallback(on_after_backward=lambda model: model[0].bias.grad.fill_(1e30))
    fit(tmp_path, optimizer=torch.optim.AdamW, max_iter=1)
    with pytest.warns(RuntimeWarning, match="exp_avg_sq hold NaN or infinity"):
        fit(tmp_path, spike, optimizer=torch.optim.AdamW, max_iter=3)
    assert_same(read_weights(tmp_path), read_weights(tmp_path / "step-00000003"))


@pytest.mark.filterwarnings("error")
def test_a_masks_infinities_are_no_fault(tmp_path):
    model = small_model()
    model.register_buffer("mask", torch.tensor([0, -math.inf]))
    model.register_buffer("unset", torch.tensor(math.nan))
    fit(tmp_path, EMACallback(), model=model, save_iter=1, keep_last=1)
    assert saved(tmp_path) == ["4"]


def test_a_pin_holds_through_resumes_until_it_is_let_go(tmp_path):
    def pin(run, iteration):
        if iteration == 3:
            run.pin_checkpoint()
        if iteration == 9:
            run.pinned.discard(3)

    for max_iter, kept in ((6, ["3", "6"]), (8, ["3", "8"]), (10, ["10"])):
        pinning = FunctionCallback(on_training_step_end=pin)
        fit(tmp_path, pinning, max_iter=max_iter, save_iter=2, keep_last=1)
        assert saved(tmp_path) == kept


def flips(files, count):
    """Flips one bit at a time, and puts it back."""
    chance, contents = random.Random(0), {path: path.read_bytes() for path in files}
    for _ in range(count):
        path = chance.choice(files)
        content = bytearray(contents[path])
        content[chance.randrange(len(content))] ^= 1 << chance.randrange(8)
        path.write_bytes(content)
        yield path
        path.write_bytes(contents[path])


def test_each_of_a_thousand_flipped_bits_is_found_before_anything_is_loaded(tmp_path):
    fit(tmp_path, EMACallback(), optimizer=torch.optim.AdamW)
    model, files = small_model(), sorted(filter(Path.is_file, tmp_path.rglob("*")))
    before, trainer = cloned(model.state_dict()), Trainer(max_iter=9, checkpoint_dir=tmp_path)
    assert len(files) == 4
    exported = read_weights(tmp_path)
    for _ in flips(files, 1000):
        with pytest.raises(CheckpointError, match="damaged"):
            trainer.fit(model, torch.optim.AdamW, [None], step=mse)
        with suppress(CheckpointError):  # An export reads only what it gives.
            assert_same(read_weights(tmp_path), exported)
    assert_same(dict(model.state_dict()), before)


def test_a_manifest_that_an_editor_saved_again_still_opens(tmp_path):
    fit(tmp_path)
    path = tmp_path / "step-00000004/corehooks.json"
    text = json.dumps(json.loads(path.read_text()), indent=4, sort_keys=True)
    path.write_text(text, encoding="utf-8-sig", newline="\r\n")
    assert fit(tmp_path, max_iter=5).run.iteration == 5


def test_a_flipped_bit_in_a_snapshot_raises_or_changes_nothing(tmp_path):
    """A zip has bytes that mean nothing to us, such as its times."""
    fit(None, EMASnapshotCallback(tmp_path, 2))
    expected, raised = reconstruct_ema(tmp_path, 0.1), 0
    for _ in flips(sorted(tmp_path.iterdir()), 300):
        try:
            assert_same(reconstruct_ema(tmp_path, 0.1), expected)
        except ValueError:
            raised += 1
    assert raised > 150


@pytest.mark.parametrize("key", ["tensor", "step", "rate"])
def test_state_inside_another_trainers_file_has_its_own_checksum(key):
    state = embedded.sealed({"inner": {"tensor": torch.ones(3), "step": 10, "rate": 0.001}})
    embedded.verify(state, "here")
    state["inner"][key] = state["inner"][key] * 4
    with pytest.raises(CheckpointError, match="here is damaged"):
        embedded.verify(state, "here")


@pytest.mark.parametrize("async_save", [False, True])
def test_eight_bit_moments_and_quantized_weights_resume_exactly(tmp_path, async_save):
    from torchao.optim import AdamW8bit
    from torchao.quantization import Int8WeightOnlyConfig, quantize_

    def run(name, max_iter, seed=0):
        torch.manual_seed(seed)
        model = nn.Sequential(nn.Linear(4, 64), nn.Linear(64, 64), nn.Linear(64, 1))
        quantize_(model[0].requires_grad_(False), Int8WeightOnlyConfig())
        optimizer = AdamW8bit(model[1:].parameters())
        settings = {"max_iter": max_iter, "async_save": async_save}
        with torch.compiler.set_stance("force_eager"):
            fit(tmp_path / name, EMACallback(), model=model, optimizer=optimizer, **settings)
        moment = optimizer.state[model[1].weight]["exp_avg"]
        return [type(moment), moment.codes, model[0].weight.dequantize(), model[1].weight]

    run("b", 3)
    assert_same(run("b", 6, seed=1), run("a", 6))


class Tagged(torch.Tensor):
    pass


@pytest.mark.parametrize("allowed", [False, True])
def test_a_subclass_comes_back_as_it_was_or_is_named_at_the_save(tmp_path, allowed):
    def add(state_dict):
        state_dict["mine"] = torch.ones(2).as_subclass(Tagged)

    loaded = []
    callback = FunctionCallback(
        on_save_checkpoint=add, on_load_checkpoint=lambda state_dict: loaded.append(state_dict)
    )
    refusal = pytest.raises(CheckpointError, match=r"extras/mine is a Tagged.*add_safe_globals")
    with (
        torch.serialization.safe_globals([Tagged] * allowed),
        nullcontext() if allowed else refusal,
    ):
        fit(tmp_path, callback)
        fit(tmp_path, callback)
    assert [type(each["mine"]) for each in loaded] == [Tagged] * allowed
    assert saved(tmp_path) == ["4"]


MASTERS = partial(MasterWeightOptimizer, optimizer_class=torch.optim.AdamW)


@pytest.mark.parametrize(
    ("first", "second", "fits"),
    [
        (torch.optim.AdamW, sgd, False),
        (torch.optim.AdamW, torch.optim.Adamax, False),
        (FusedAdamW, torch.optim.AdamW, False),
        (torch.optim.AdamW, FusedAdamW, True),
        (MASTERS, FusedAdamW, True),
    ],
)
def test_another_optimizer_is_refused_unless_it_can_go_on(tmp_path, first, second, fits):
    fit(tmp_path, optimizer=first)
    with nullcontext() if fits else pytest.raises(CheckpointError, match="Its optimizer was"):
        fit(tmp_path, optimizer=second, max_iter=5)
    assert saved(tmp_path) == ["4", "5"][: 1 + fits]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", ["mask", "bias"])
def test_an_infinity_that_comes_later_stops_no_save(tmp_path, name):
    model = nn.Sequential(small_model())
    model.register_buffer("mask", torch.ones(2))
    model.bias = nn.Parameter(torch.ones(2))
    cache = FunctionCallback(on_after_backward=lambda: getattr(model, name).data.fill_(-math.inf))
    fit(tmp_path, cache, EMACallback(0.5), model=model, save_iter=2)
    assert saved(tmp_path) == ["2", "4"]


@pytest.mark.filterwarnings("ignore:Lazy modules")
@pytest.mark.parametrize("save_frozen", [False, True])
def test_lazy_layers_are_saved_and_resume_exactly(tmp_path, save_frozen):
    def run(name, steps):
        torch.manual_seed(0)
        model = nn.Sequential(nn.LazyLinear(3), nn.LazyBatchNorm1d(), nn.LazyLinear(1))
        settings = {"max_iter": steps, "save_frozen": save_frozen}
        fit(tmp_path / name, model=model, optimizer=torch.optim.AdamW, **settings)
        return dict(model.state_dict())

    run("resumed", 2)
    assert_same(run("resumed", 5), run("unbroken", 5))


def test_a_nan_that_is_only_in_the_average_counts(tmp_path):
    def poison(iteration):
        if iteration == 3:
            averaging.ema.state_dict()["averages"]["0"]["0.weight"].fill_(torch.nan)

    stack = (averaging := EMACallback(0.5)), FunctionCallback(on_training_step_end=poison)
    with pytest.raises(FloatingPointError, match=r"averages/0/0\.weight"):
        trainer = Trainer(stack, max_iter=4, checkpoint_dir=tmp_path, save_iter=1, keep_last=1)
        trainer.fit(small_model(), sgd, batches(), step=mse)
    assert saved(tmp_path) == ["2"]


def test_checkpoints_that_are_only_pinned_do_not_use_up_keep_last_after_a_resume(tmp_path):
    def run(folder, steps):
        falling = FunctionCallback(
            on_training_step_end=lambda run, iteration: run.record("my_loss", -iteration)
        )
        best = BestCheckpointCallback("my_loss", keep=6)
        fit(folder, falling, best, max_iter=steps, logging_iter=1, save_iter=10, keep_last=3)
        return saved(folder)

    run(tmp_path, 29)  # A run's last step counts among those that last.
    assert run(tmp_path, 30) == ["20", "25", "26", "27", "28", "29", "30"]


@pytest.mark.parametrize("bad", [math.nan, math.inf])
@pytest.mark.parametrize("at", [0, 2])
@pytest.mark.parametrize("skipper", ["callback", "optimizer", "scaler"])
def test_a_skipped_batch_leaves_batch_norms_statistics_as_they_were(skipper, at, bad):
    def train(data):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 1))
        callbacks = [EMACallback(0.5), GradClipCallback(1) if skipper == "callback" else None]
        optimizer = FusedAdamW(model.parameters(), skip_nonfinite=skipper == "optimizer")
        scaler = torch.amp.GradScaler("cpu", enabled=skipper == "scaler")
        Trainer(callbacks, max_iter=len(data)).fit(
            model, optimizer, data, step=mse, grad_scaler=scaler
        )
        return model[1].running_mean, model[1].running_var

    good = batches(4)
    spoiled = torch.full((4, 4), bad), good[0][1]
    assert_same(train([*good[:at], spoiled, *good[at:]]), train(good))
