import copy
import math
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from torch.amp import GradScaler

from corehooks import (
    CallbackGroup,
    CheckpointError,
    FunctionCallback,
    FusedAdamW,
    MasterWeightOptimizer,
    PowerDecay,
    Run,
    Trainer,
    read_weights,
)
from corehooks._step.skipping import AsyncFlag
from corehooks._torch.optimizers import leaf_optimizers
from corehooks.callbacks import EMACallback
from corehooks.testing import Recorder
from tests.helpers import (
    MastersOnlySGD,
    assert_same,
    batches,
    cloned,
    mse,
    sgd,
    small_model,
)

POWER = PowerDecay(0.2)
OPTIMIZERS = {
    "plain": (torch.float32, sgd),
    "fused": (torch.float32, partial(torch.optim.AdamW, lr=0.05, fused=True)),
    "ours": (torch.float32, partial(FusedAdamW, lr=0.05, max_grad_norm=1)),
    "masters": (
        torch.bfloat16,
        partial(MasterWeightOptimizer, optimizer_class=torch.optim.SGD, lr=0.1),
    ),
}


class History:
    """The first tensor that the optimizer steps, after each iteration."""

    def __init__(self):
        self.after = {}

    def on_before_optimizer_step(self, model, optimizer, scheduler, grad_scaler, iteration):
        self.after.setdefault(0, optimizer.param_groups[0]["params"][0].detach().double())

    def on_before_zero_grad(self, model, optimizer, scheduler, iteration):
        self.after[iteration + 1] = optimizer.param_groups[0]["params"][0].detach().double()


def fit(callbacks, kind="plain", skipped=(), max_iter=15):
    dtype, optimizer = OPTIMIZERS[kind]
    model = small_model(dtype)
    trainer = Trainer(callbacks, max_iter=max_iter, grad_accum_iter=2)

    def step(model, batch):
        return mse(model, batch) * (math.inf if trainer.run.iteration + 1 in skipped else 1)

    scaler = GradScaler(model[0].weight.device.type, init_scale=4)
    trainer.fit(model, optimizer, batches(dtype=dtype), step=step, grad_scaler=scaler)
    return model


@pytest.mark.usefixtures("backend")
@pytest.mark.parametrize("kind", OPTIMIZERS)
@pytest.mark.parametrize(
    ("options", "skipped", "updates"),
    [
        ({}, (), range(1, 16)),
        ({"update_iter": 10}, (), [10]),
        ({}, (1, 7), [n for n in range(2, 16) if n != 7]),
        ({"update_iter": 3, "start_iter": 5}, (8,), [9, 12, 15]),
    ],
)
def test_the_average_equals_a_float64_replay(kind, options, skipped, updates):
    history, callback = History(), EMACallback([0.8, POWER], **options)
    fit([callback, history], kind, skipped)
    every = options.get("update_iter", 1)
    assert callback.ema.num_updates == len(updates)
    for index, schedule in enumerate([lambda t: 0.8, POWER]):
        replay = history.after[options.get("start_iter", 0)].clone()
        for number, iteration in enumerate(updates):
            decay = math.prod(schedule(number * every + t + 1) for t in range(every))
            replay.lerp_(history.after[iteration], 1 - decay)
        actual = callback.ema.model_state_dict(index)["0.weight"]
        torch.testing.assert_close(actual.double(), replay, rtol=0, atol=5e-7)


def test_a_due_update_shares_the_write_back_and_gives_the_bits_of_two_passes(launches):
    options = {"decay": 0.8, "update_iter": 3, "start_iter": 5}
    fused, plain = (
        EMACallback(**options, fuse=True, apply_at_end=False),
        EMACallback(**options, fuse=False, apply_at_end=False),
    )
    results = []
    for callback in (plain, fused):
        torch.manual_seed(0)
        launches.clear()
        results.append([fit([callback], "masters", (8,)).state_dict(), callback.state_dict()])
    assert_same(*results)
    # The bytes of each column, in the passes that write the model's own weights.
    rows = [rows[0] for _, rows in launches if isinstance(rows[0][1], torch.nn.Parameter)]
    passes = [tuple(cell.itemsize for cell in row) for row in rows]
    assert (passes.count((4, 2, 4)), passes.count((4, 2)), len(passes)) == (3, 11, 14)


@pytest.mark.usefixtures("backend")
@pytest.mark.parametrize("position", [0, 1])
def test_validation_uses_live_weights_until_the_average_has_started(position):
    seen, raw = {}, {}

    class Watch:
        def on_training_step_end(self, model, data_batch, output_batch, loss, iteration):
            raw[iteration] = model[0].weight.detach().clone()

        def on_validation_start(self, model, dataloader_val, iteration):
            seen[iteration] = model[0].weight.detach().clone()

        def on_validation_end(self, model, iteration):
            assert_same(model[0].weight, seen[iteration])

    callback, model = (
        EMACallback(0.9, update_iter=3, start_iter=3, apply_at_end=False),
        small_model(),
    )
    with pytest.raises(RuntimeError, match="no average until training has reached iteration 3"):
        _ = callback.ema
    callbacks = [Watch()]
    callbacks.insert(position, callback)
    trainer = Trainer(callbacks, max_iter=6, validation_iter=2)
    trainer.fit(model, sgd, batches(), step=mse, val_loader=batches(1))
    average = callback.ema.model_state_dict()["0.weight"]
    assert_same([*seen.values(), model[0].weight], [raw[2], raw[4], average, raw[6]])


def test_an_error_in_validation_gives_the_raw_weights_back_before_on_error():
    seen = {}

    class Rescue:
        def on_training_step_end(self, model, *rest):
            seen["raw"] = cloned(model.state_dict())

        def on_error(self, error, iteration):
            seen["rescued"] = cloned(model.state_dict())

    model = small_model()
    with pytest.raises(ZeroDivisionError):
        Trainer([Rescue(), EMACallback(0.9)], max_iter=2).fit(
            model, sgd, batches(), step=mse, val_loader=batches(), val_step=lambda *_: 1 / 0
        )
    assert_same(seen["rescued"], seen["raw"])


@pytest.mark.usefixtures("backend")
def test_state_that_comes_before_the_model_is_kept_whole():
    first, second = (EMACallback(update_iter=4, apply_at_end=False) for _ in "ab")
    fit([first], max_iter=6)
    state = copy.deepcopy(first.state_dict())
    second.load_state_dict(state)
    assert_same(second.state_dict(), state)
    model = small_model(torch.bfloat16)
    for _ in range(2):
        second.on_train_start(model, iteration=6)
    assert_same(second.state_dict(), first.state_dict())
    assert state["pending_steps"] == 2


def test_mistakes_are_reported_early():
    with pytest.raises(ValueError, match="names nothing"):
        EMACallback(start_iter=10**6, exclude="head").on_train_start(small_model())
    with pytest.raises(ValueError, match="update_iter must be at least 1"):
        EMACallback(update_iter=0)
    with pytest.raises(ValueError, match="validate_with is 1"):
        EMACallback(validate_with=1)
    group, model = CallbackGroup([EMACallback()]), small_model()
    group.on_train_start(model)
    model[0].weight.data.add_(1)
    with pytest.raises(RuntimeError, match="does not fire on_before_zero_grad"):
        group.on_train_end(model, iteration=5)
    with pytest.raises(RuntimeError, match="another model"):
        group.on_train_start(small_model(), iteration=5)


def test_two_optimizers_with_masters_make_one_update_a_step():
    model, averaging = small_model(torch.bfloat16), EMACallback(0)
    optimizers = [OPTIMIZERS["masters"][1](layer.parameters()) for layer in model[::2]]
    with CallbackGroup([averaging]) as group:
        group.on_train_start(model)
        for iteration, batch in enumerate(batches(3, dtype=torch.bfloat16)):
            mse(model, batch).backward()
            for optimizer in optimizers:
                group.on_before_optimizer_step(model, optimizer, None, None, iteration)
                optimizer.step()
            group.on_before_zero_grad(model, optimizer, None, iteration)
    masters = [master for each in optimizers for master in each.param_groups[0]["params"]]
    assert averaging.ema.num_updates == 3
    assert_same(list(averaging.ema.model_state_dict().values()), masters)


@pytest.mark.parametrize("update_iter", [1, 3])
def test_steps_that_the_optimizer_skips_by_itself_are_not_counted(launches, update_iter):
    callbacks = [EMACallback(0.5, update_iter, fuse=True) for _ in "ab"]
    model, recorder = small_model(torch.bfloat16), Recorder("on_log_metrics")
    trainer = Trainer([*callbacks, recorder], max_iter=8)

    def step(model, batch):
        return mse(model, batch) * (math.nan if trainer.run.iteration in (1, 3) else 1)

    optimizer = FusedAdamW(model.parameters(), skip_nonfinite=True)
    trainer.fit(model, optimizer, batches(dtype=torch.bfloat16), step=step)
    assert [each.ema.state_dict()["steps"] for each in callbacks] == [6, 6]
    assert callbacks[0].ema.num_updates == 6 // update_iter
    assert math.isfinite(recorder.calls[0].arguments["metrics"]["optim/grad_norm"])
    # Only the first step, which makes the masters, leaves the averages a pass of their own.
    assert [name for name, _ in launches].count("average") <= 2
    assert max(len(rows[0]) for _, rows in launches) == 8


@pytest.mark.parametrize("kind", ["fused", "ours"])
def test_a_step_is_not_asked_whether_it_was_skipped_until_the_next(monkeypatch, kind):
    asked, skipped = [], AsyncFlag.is_set

    class Mark:
        def on_before_dataloading(self, iteration):
            asked.append("next step")

        def on_before_zero_grad(self, *arguments):
            asked.append("stepped")

    monkeypatch.setattr(AsyncFlag, "is_set", lambda self: asked.append("asked") or skipped(self))
    monkeypatch.setattr(GradScaler, "get_scale", None)
    fit([EMACallback(fuse=True), Mark()], kind, skipped=(2,), max_iter=3)
    steps = " ".join(asked).replace("next step next step", "|").split("|")[1:]
    before_and_in_the_step = [step.partition("stepped")[0].split() for step in steps]
    assert before_and_in_the_step == [[], ["asked"], ["asked"]]
    assert [step.split()[-1] for step in steps[:2]] == ["stepped"] * 2  # The last one ends the run.


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["fused", "ours"])
@pytest.mark.parametrize("options", [{}, {"device": "cpu"}, {"device": "cpu", "side_stream": True}])
def test_nothing_waits_for_the_gpu_and_the_bits_are_the_same(kind, options):
    class NoWaits:
        def on_training_step_end(self, model, data_batch, output_batch, loss, iteration):
            torch.cuda.set_sync_debug_mode("error" if 2 <= iteration < 8 else "default")

    model = small_model().cuda()
    callbacks = [EMACallback(0.9), EMACallback(0.9, **options)]
    data = [[part.cuda() for part in batch] for batch in batches(9)]
    try:
        Trainer([*callbacks, NoWaits()], max_iter=8).fit(
            model, OPTIMIZERS[kind][1], data, step=mse, grad_scaler=GradScaler(init_scale=4)
        )
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert_same(*(callback.ema.state_dict() for callback in callbacks))


@pytest.mark.parametrize("priority", [-9999, 9999])
@pytest.mark.parametrize("hook", ["on_train_start", "on_epoch_start", "on_training_step_start"])
def test_the_average_starts_from_the_weights_that_the_first_step_begins_with(hook, priority):
    pretrained, model, averaging = (
        small_model().state_dict(),
        small_model(),
        EMACallback(0.9, apply_at_end=False),
    )

    def load(model):
        for name, parameter in model.named_parameters():
            parameter.data.copy_(pretrained[name])  # No version counter sees that.

    loading = FunctionCallback(**{hook: load})
    loading.priority = priority
    Trainer([averaging, loading], max_iter=1).fit(model, sgd, batches(), step=mse)
    expected = {name: t.lerp(pretrained[name], 0.9) for name, t in model.state_dict().items()}
    torch.testing.assert_close(dict(averaging.ema.model_state_dict()), expected)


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


def test_a_layer_that_thaws_in_the_first_step_after_a_resume_is_averaged_as_without_one(tmp_path):
    def fit(folder, max_iter):
        torch.manual_seed(0)
        model, averaging = small_model(), EMACallback(0.5)
        model[0].requires_grad_(False)

        def thaw(iteration):
            model[0].requires_grad_(iteration >= 2)

        stack = [averaging, FunctionCallback(on_training_step_start=thaw)]
        trainer = Trainer(stack, max_iter=max_iter, checkpoint_dir=tmp_path / folder)
        trainer.fit(model, torch.optim.AdamW, batches(), step=mse)
        return dict(averaging.ema.model_state_dict())

    fit("broken", 2)
    assert_same(fit("broken", 4), fit("unbroken", 4))
