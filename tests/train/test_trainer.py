import collections
import dataclasses
from functools import partial

import pytest
import torch
from torch import nn
from torch.optim.lr_scheduler import ReduceLROnPlateau, StepLR
from torch.utils.data import DataLoader, IterableDataset

from corehooks import Trainer
from corehooks.run._batches import to_device
from corehooks.testing import Recorder
from tests.helpers import assert_same, batches, cloned, mse, sgd, small_model

MICRO = [
    "before_dataloading",
    "after_dataloading",
    "training_step_start",
    "training_step_batch_start",
    "before_forward",
    "after_forward",
    "before_backward",
    "after_backward",
]


class Unsized(IterableDataset):
    def __iter__(self):
        return iter(batches(3))


class WrongLength(Unsized):
    def __len__(self):
        return 2


def trace(recorder):
    calls = [call for call in recorder.calls if "metrics" not in call.hook]
    return [(call.hook[3:], call.arguments.get("iteration")) for call in calls]


def test_the_order_of_the_hooks():
    def at(iteration, *names):
        return [(name, iteration) for name in names]

    def micro(iteration, last):
        stepping = ["check_step", "before_optimizer_step", "before_zero_grad"] * last
        return at(iteration, *MICRO, *stepping, "training_step_batch_end")

    recorder = Recorder()
    trainer = Trainer([recorder], max_iter=2, grad_accum_iter=2, validation_iter=2, max_val_iter=1)
    trainer.fit(small_model(), sgd, batches(3), step=mse, val_loader=batches())
    assert trace(recorder) == [
        *at(None, "attach", "optimizer_init_start", "optimizer_init_end"),
        *at(0, "train_start", "epoch_start"),
        *micro(0, False),
        *micro(0, True),
        *at(1, "training_step_end"),
        *micro(1, False),
        *at(1, "epoch_end", "epoch_start"),
        *micro(1, True),
        *at(2, "training_step_end", "validation_start", "validation_step_start"),
        *at(2, "validation_step_end", "validation_end", "epoch_end", "train_end"),
        *at(None, "app_end"),
    ]


@pytest.mark.usefixtures("backend")
@pytest.mark.parametrize("loader", [batches(3), DataLoader(Unsized(), None), WrongLength()])
def test_it_equals_the_loop_written_out(loader):
    model, twin, recorder = small_model(), small_model(), Recorder()
    twin.load_state_dict(model.state_dict())
    optimizer, losses = sgd(twin), []
    scheduler = StepLR(optimizer, 2)
    for index, batch in enumerate(batches(3) * 3):
        losses.append(mse(twin, to_device(batch, twin[0].weight.device)))
        (losses[-1] / 2).backward()
        if index % 2:
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad()
    Trainer([recorder], max_iter=4, grad_accum_iter=2).fit(
        model,
        sgd,
        loader,
        step=lambda *arguments: ({"key": 1}, mse(*arguments).reshape(1)),
        scheduler=partial(StepLR, step_size=2),
    )
    assert_same(model.state_dict(), twin.state_dict())
    seen = [call["loss"].item() for call in recorder.arguments_of("on_before_backward")]
    assert seen == [loss.item() for loss in losses[:8]]
    assert [call["epoch"] for call in recorder.arguments_of("on_epoch_end")] == [0, 1, 2]
    assert recorder.hooks.count("on_before_dataloading") == 8


@pytest.mark.parametrize("dtype", [None, torch.bfloat16, torch.float16])
def test_autocast_the_scaler_and_the_stand_ins(dtype):
    model, recorder, seen = small_model(), Recorder(), set()

    def step(given, batch):
        seen.add((given is compiled, given(batch[0]).dtype))
        return mse(given, batch)

    compiled = torch.compile(model, backend="eager")
    Trainer([recorder], max_iter=1, autocast=dtype).fit(
        compiled, sgd, batches(), step=step, val_loader=batches(1)
    )
    (arguments,) = recorder.arguments_of("on_before_optimizer_step")
    assert seen == {(True, dtype or torch.float32)}
    assert arguments["model"] is model
    assert arguments["grad_scaler"].is_enabled() == (dtype == torch.float16)
    assert arguments["scheduler"].get_last_lr() == [0.1]


@pytest.mark.parametrize("kind", ["built", "model", "params", "nothing"])
def test_an_optimizer_or_a_factory(kind):
    model = small_model()
    before = cloned(model.state_dict())
    optimizer = {
        "built": sgd(model),
        "model": sgd,
        "params": partial(torch.optim.SGD, lr=0.1),
        "nothing": lambda: sgd(model),
    }[kind]
    Trainer(max_iter=1).fit(model, optimizer, batches(), step=mse)
    assert not torch.equal(model[0].weight, before["0.weight"])


def test_validation_leaves_no_trace_on_training():
    results = []
    for validation in ({}, {"val_loader": DataLoader(batches(2), None, shuffle=True)}):
        torch.manual_seed(0)
        model = nn.Sequential(nn.BatchNorm1d(4).eval(), nn.Dropout(), small_model())

        def val_step(model, batch):
            assert not (model[1].training or torch.is_grad_enabled())
            return mse(model, batch)

        trainer = Trainer(max_iter=4, validation_iter=1 if validation else None)
        trainer.fit(model, sgd, batches(), step=mse, val_step=val_step, **validation)
        assert [layer.training for layer in model] == [False, True, True]
        results.append(model.state_dict())
    assert_same(*results)


@pytest.mark.parametrize(("hook", "steps"), [("on_before_forward", 1), ("on_train_start", 0)])
def test_a_stop_request_ends_the_run_after_the_step(hook, steps):
    stopper = type("Stop", (), {hook: lambda *arguments: trainer.run.request_stop()})()
    trainer = Trainer([stopper, recorder := Recorder()], max_iter=9, grad_accum_iter=2)
    trainer.fit(small_model(), sgd, batches(), step=mse)
    assert recorder.hooks.count("on_after_backward") == 2 * steps
    assert trace(recorder)[-2:] == [("train_end", steps), ("app_end", None)]


def test_an_interrupt_fires_error_and_end():
    def step(model, batch):
        if trainer.run.iteration == 2:
            raise KeyboardInterrupt
        return mse(model, batch)

    trainer = Trainer([recorder := Recorder()], max_iter=9)
    with pytest.raises(KeyboardInterrupt):
        trainer.fit(small_model(), sgd, batches(), step=step)
    assert trace(recorder)[-3:] == [("before_forward", 2), ("error", 2), ("app_end", None)]


@pytest.mark.parametrize(
    ("settings", "arguments", "message"),
    [
        ({}, {"train_loader": []}, "train_loader is empty"),
        ({}, {"train_loader": iter([])}, "train_loader is empty"),
        ({"grad_accum_iter": 3}, {"train_loader": iter(batches(2))}, "exhausted"),
        ({}, {"step": lambda model, batch: model(batch[0])}, r"came shape \(4, 1\)"),
        ({}, {"step": lambda *arguments: (mse(*arguments), {})}, "came dict"),
        ({}, {"optimizer": "adam"}, "must be a torch optimizer"),
        ({}, {"scheduler": ReduceLROnPlateau}, "needs a metric"),
        ({}, {"scheduler": StepLR(sgd(small_model()), 1)}, "another optimizer"),
        ({"validation_iter": 1}, {}, "no val_loader"),
        ({"max_iter": "1e3"}, {}, "max_iter must be an integer"),
        ({"grad_accum_iter": 0}, {}, "at least 1"),
        ({"autocast": "bf16"}, {}, "autocast must be"),
        ({"save_iter": 5}, {}, "no checkpoint_dir"),
    ],
)
def test_bad_input_is_named_and_changes_nothing(settings, arguments, message):
    model = small_model()
    before = cloned(model.state_dict())
    arguments = {"optimizer": sgd, "train_loader": batches(), "step": mse, **arguments}
    with pytest.raises((ValueError, TypeError), match=message):
        Trainer(**{"max_iter": 2, **settings}).fit(model, **arguments)
    assert_same(dict(model.state_dict()), before)


def test_a_batch_of_any_shape_is_moved_and_the_original_is_left():
    pair = collections.namedtuple("Pair", "x label")
    record = dataclasses.make_dataclass("Record", ["x"], frozen=True)
    x = torch.zeros(1)
    batch = {"a": [pair(x, "text"), (x, 3)], "b": collections.OrderedDict(x=x), "c": record(x)}
    moved = to_device(batch, torch.device("meta"))
    assert all(
        t.is_meta for t in (moved["a"][0].x, moved["a"][1][0], moved["b"]["x"], moved["c"].x)
    )
    assert (moved["a"][0].label, batch["b"]["x"] is x, batch["c"].x is x) == ("text", True, True)
