import copy
import math
from functools import partial

import pytest
import torch
from torch.amp import GradScaler

from corehooks import CallbackGroup, MasterWeightOptimizer, PowerDecay, Trainer
from corehooks.callbacks import EMACallback
from tests.helpers import assert_same, batches, cloned, mse, sgd, small_model

POWER = PowerDecay(0.2)
OPTIMIZERS = {
    "plain": (torch.float32, sgd),
    "fused": (torch.float32, partial(torch.optim.AdamW, lr=0.05, fused=True)),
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
    fused, plain = EMACallback(**options), EMACallback(**options)
    plain.on_before_optimizer_step = lambda *arguments: setattr(
        plain, "_scale", (arguments[3], arguments[3].get_scale())
    )
    results = []
    for callback in (plain, fused):
        torch.manual_seed(0)
        launches.clear()
        results.append([fit([callback], "masters", (8,)).state_dict(), callback.state_dict()])
    assert_same(*results)
    # From fp32, to bf16, and with how many averages.
    passes = [
        (source, copy, len(weights)) for _, source, copy, weights, _ in launches if source == 1
    ]
    assert (passes.count((1, 2, 1)), passes.count((1, 2, 0)), len(passes)) == (3, 11, 14)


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

    callback, model = EMACallback(0.9, update_iter=3, start_iter=3), small_model()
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
    first, second = EMACallback(update_iter=4), EMACallback(update_iter=4)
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
    with pytest.warns(UserWarning, match="does not fire on_before_zero_grad"):
        group.on_train_end(model, iteration=5)
    with pytest.raises(RuntimeError, match="another model"):
        group.on_train_start(small_model())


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
