"""Objects as users pickle them, with all that the second release (ce6fc47) added.

tests/formats/2-pickles holds what each `make` gave in that release, as `NAME.pt`, and what its
`go_on` then gave, as `NAME.expected.pt`. The pickles name `Holder`, so it must stay here.
"""

import math
from functools import partial

import torch
from torch import nn

import corehooks
from corehooks import EMA, CallbackGroup, FusedAdamW, MasterWeightOptimizer, Run, Trainer, callbacks
from corehooks.bridges.cosmos import CosmosBridge
from tests.helpers import batches, cloned, mse
from tests.pickled import model_of


class Holder(nn.Module):
    """A model that holds its own EMA, so neither is whole while the other is unpickled."""

    def __init__(self):
        super().__init__()
        self.body = model_of(torch.float32)
        self.ema = EMA(self, corehooks.HalfLifeDecay(2), "average")


def give_gradients(model, factor=1.0):
    for index, parameter in enumerate(model.parameters()):
        if parameter.requires_grad:
            parameter.grad = torch.full_like(parameter, factor * 2.0**-index)


def step(model, optimizer, ema, factor=1.0):
    give_gradients(model, factor)
    with ema.fused_update():
        optimizer.step()
    optimizer.zero_grad()


def make_teachers(last_factor):
    """Whether the last step was skipped has not been read yet."""
    model = model_of(torch.bfloat16)
    optimizer = FusedAdamW(model.parameters(), lr=2**-5, max_grad_norm=1, skip_nonfinite=True)
    decays = [corehooks.CosineDecay(0.5, 9), corehooks.InverseDecay(0.9)]
    ema = EMA(model, decays, optimizer=optimizer)
    teachers = [ema.module(own_buffers=True), ema.module(1, into=model_of(torch.float32))]
    teachers[0][1].running_mean += 3
    for factor in (1.0, 1.0, last_factor):
        step(model, optimizer, ema, factor)
    return model, optimizer, ema, teachers


def go_on_with_teachers(model, optimizer, ema, teachers):
    counts = [ema.num_updates, ema.steps]
    step(model, optimizer, ema)
    same = [ema.module(own_buffers=True), ema.module(1, into=teachers[1])] == teachers
    taught = [cloned(teacher.state_dict()) for teacher in teachers]
    return [counts, same, taught, ema.state_dict(), optimizer.state_dict()["state"]]


def make_masters():
    model = model_of(torch.bfloat16)
    optimizer = MasterWeightOptimizer(model.parameters(), torch.optim.AdamW, lr=2**-5)
    ema = EMA(model, corehooks.UniformDecay(), optimizer=optimizer, exclude="1.b*")
    for _ in range(2):
        step(model, optimizer, ema)
    return model, optimizer, ema


def go_on_with_masters(model, optimizer, ema):
    step(model, optimizer, ema)
    return [cloned(model.state_dict()), ema.state_dict(), optimizer.state_dict()["state"]]


def make_holder():
    holder = Holder()
    give_gradients(holder)
    torch.optim.SGD(holder.parameters(), lr=0.25).step()
    holder.ema.update()
    return (holder,)


def go_on_with_holder(holder):
    holder.ema.update()
    return holder.ema.state_dict()


def fit(model, optimizer, averaging, steps=3):
    """With gradients that are the same on any processor."""

    def loss(model, batch):
        return sum(p.float().sum() * 2.0**-index for index, p in enumerate(model.parameters()))

    Trainer([averaging], max_iter=steps).fit(model, optimizer, [0], step=loss)
    return [cloned(model.state_dict()), averaging.state_dict()]


def with_fused_adamw(averaging):
    model = model_of(torch.bfloat16)
    return model, FusedAdamW(model.parameters(), lr=2**-5, skip_nonfinite=True), averaging


def make_unstarted():
    start = cloned(model_of(torch.float32).state_dict())
    return with_fused_adamw(callbacks.EMACallback([0.5, 0.9], 2, start_from=start, start_steps=7))


def make_loaded():
    """It has state, but has seen no model."""
    state = fit(*with_fused_adamw(callbacks.EMACallback(0.5, 2)))[1]
    (averaging := callbacks.EMACallback(0.5, 2)).load_state_dict(state)
    return with_fused_adamw(averaging)


def make_applied():
    fit(*(objects := with_fused_adamw(callbacks.EMACallback(0.5, 2, apply_at_end=True))))
    return objects


def make_group():
    """In the user's own loop, just after a skipped step, and with metrics not yet logged."""
    model, optimizer, averaging = with_fused_adamw(callbacks.EMACallback(0.5, 3))
    members = {"ema": averaging, "stop": callbacks.EarlyStoppingCallback("train/loss")}
    group = CallbackGroup(members, Run(logging_iter=4))
    group.on_train_start(model)
    for iteration, factor in enumerate((1.0, math.nan)):
        step_in_a_loop(model, optimizer, group, iteration, factor)
    return model, optimizer, group


def step_in_a_loop(model, optimizer, group, iteration, factor=1.0):
    give_gradients(model, factor)
    group.on_before_optimizer_step(model, optimizer, None, None, iteration)
    optimizer.step()
    group.on_before_zero_grad(model, optimizer, None, iteration)
    optimizer.zero_grad()
    group.on_training_step_end(model, None, {}, torch.tensor(float(iteration)), iteration + 1)


def go_on_with_group(model, optimizer, group):
    for iteration in range(2, 6):
        step_in_a_loop(model, optimizer, group, iteration)
    found = group.run.find(callbacks.EMACallback) is group["ema"]
    return [found, group["ema"].state_dict(), group["stop"].best]


def make_trainer():
    members = [
        callbacks.EMACallback(0.5, update_iter=2),
        callbacks.BestCheckpointCallback(keep=2),
        callbacks.EarlyStoppingCallback(patience=99),
        callbacks.GarbageCollectorCallback(),
        callbacks.GradClipCallback(1e9),
        callbacks.IterationLoggerCallback(),
        callbacks.LowPrecisionCallback(),
        callbacks.NormMonitorCallback(),
        callbacks.NVTXCallback(),
        callbacks.ProgressBarCallback(),
        callbacks.SpeedMonitorCallback(),
        corehooks.FunctionCallback(on_train_end=nn.Module.zero_grad),
    ]
    options = {"logging_iter": 1, "validation_iter": 2, "save_iter": 2, "keep_last": 1}
    trainer = Trainer(members, max_iter=4, checkpoint_dir="run", **options)
    go_on_with_trainer(model := model_of(torch.float32), trainer)
    return model, trainer


def go_on_with_trainer(model, trainer):
    """In a new working folder, so there is nothing to resume."""
    optimizer = partial(torch.optim.SGD, lr=0.01)
    trainer.fit(model, optimizer, batches(), step=mse, val_loader=batches(1))
    best = trainer.callbacks["BestCheckpointCallback"]
    averaging = trainer.callbacks["EMACallback"]
    return [averaging.state_dict(), best.best, best.iteration, trainer.interrupted]


def make_bridge():
    model, optimizer, averaging = with_fused_adamw(callbacks.EMACallback(0.5))
    go_on_with_bridge(model, optimizer, bridge := CosmosBridge({"ema": averaging}))
    return model, optimizer, bridge


def go_on_with_bridge(model, optimizer, bridge):
    bridge.on_train_start(model)
    for iteration in range(2):
        step_in_a_loop(model, optimizer, bridge, iteration)
    bridge.on_train_end(model, 2)
    bridge.on_app_end()
    return bridge.callbacks["ema"].state_dict()


CASES = {
    "skipped": (partial(make_teachers, math.nan), go_on_with_teachers),
    "stepped": (partial(make_teachers, 1.0), go_on_with_teachers),
    "masters": (make_masters, go_on_with_masters),
    "holder": (make_holder, go_on_with_holder),
    "unstarted": (make_unstarted, fit),
    "loaded": (make_loaded, fit),
    "applied": (make_applied, fit),
    "group": (make_group, go_on_with_group),
    "trainer": (make_trainer, go_on_with_trainer),
    "bridge": (make_bridge, go_on_with_bridge),
}
