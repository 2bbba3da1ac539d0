"""By default, updating inside the optimizer's pass changes no result."""

from contextlib import ExitStack
from functools import partial

import pytest
import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from corehooks import CallbackGroup, FunctionCallback, FusedAdamW, MasterWeightOptimizer, Trainer
from corehooks.callbacks import EMACallback, GradClipCallback
from tests.helpers import assert_same, backward, batches, mse, small_model

OURS = [FusedAdamW, partial(MasterWeightOptimizer, optimizer_class=torch.optim.AdamW)]
BF16 = torch.bfloat16


@torch.no_grad()
def clamp(model):
    model[0].weight.clamp_(-0.01, 0.01)


def clamp_unseen(model):
    model[0].weight.data.clamp_(-0.01, 0.01)  # No version counter sees that.


def own_loop(kind, fuse, write, steps):
    torch.manual_seed(0)
    model, averaging = small_model(BF16), EMACallback(0.5, fuse=fuse)
    optimizer, group = kind(model.parameters(), lr=0.3), CallbackGroup([averaging])
    group.on_train_start(model)
    for step in range(6):
        backward(model, step)
        group.on_before_optimizer_step(model, optimizer, None, None, step)
        optimizer.step()
        if step in steps:
            write(model)
        group.on_before_zero_grad(model, optimizer, None, step)
        optimizer.zero_grad()
    return dict(averaging.ema.model_state_dict())


@pytest.mark.parametrize("kind", OURS)
@pytest.mark.parametrize("writer", ["callback", "post-hook"])
def test_a_write_before_the_update_is_averaged_even_if_it_starts_late(kind, writer):
    def average(fuse):
        torch.manual_seed(0)
        model, averaging = small_model(BF16), EMACallback(0.5, fuse=fuse)
        optimizer, stack = kind(model.parameters(), lr=0.3), [averaging]

        def write():
            if trainer.run.iteration >= 2:
                clamp_unseen(model)

        if writer == "callback":
            stack.append(FunctionCallback(on_before_zero_grad=write))
            stack[-1].priority = 500
        else:
            optimizer.register_step_post_hook(lambda *_: write())
        trainer = Trainer(stack, max_iter=4)
        trainer.fit(model, optimizer, batches(dtype=BF16), step=mse)
        return averaging.ema.model_state_dict()["0.weight"]

    assert_same(average(None), average(False))
    assert (average(True) - average(False)).abs().max() > 0.05


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("kind", OURS)
@pytest.mark.parametrize("write", [clamp, clamp_unseen])
@pytest.mark.parametrize("steps", [range(6), [4]], ids=["always", "once"])
def test_a_loop_of_ones_own_gets_the_plain_update(kind, write, steps):
    assert_same(own_loop(kind, None, write, steps), own_loop(kind, False, write, steps))


@pytest.mark.parametrize("writer", ["optimizer", "scheduler", "global hook"])
def test_so_does_a_trainer_whose_step_runs_other_code(writer):
    class Clamping(FusedAdamW):
        def step(self, closure=None):
            super().step(closure)
            clamp_unseen(model)

    class ClampingSchedule(torch.optim.lr_scheduler.ConstantLR):
        def step(self):
            super().step()
            clamp_unseen(model)

    model, averaging = small_model(), EMACallback(0)
    optimizer = (Clamping if writer == "optimizer" else FusedAdamW)(model.parameters(), lr=0.3)
    scheduler = ClampingSchedule(optimizer) if writer == "scheduler" else None
    with ExitStack() as hooks:
        if writer == "global hook":
            hooks.enter_context(register_optimizer_step_post_hook(lambda *_: clamp_unseen(model)))
        trainer = Trainer([averaging], max_iter=3)
        trainer.fit(model, optimizer, batches(), step=mse, scheduler=scheduler)
    assert averaging.ema.model_state_dict()["0.weight"].abs().max() <= 0.01


@pytest.mark.parametrize(("fuse", "plain_updates"), [(None, 0), (True, 0), (False, 7)])
def test_built_ins_and_later_callbacks_do_not_prevent_it(launches, fuse, plain_updates):
    later = FunctionCallback(on_before_zero_grad=lambda: None)
    stack = [GradClipCallback(1), later, EMACallback(0.5, fuse=fuse)]
    Trainer(stack, max_iter=7).fit(small_model(), FusedAdamW, batches(), step=mse)
    assert [name for name, _ in launches].count("average") == plain_updates
