"""By default, updating inside the optimizer's pass changes no result."""

from functools import partial

import pytest
import torch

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


def own_loop(kind, fuse, write, steps=range(4)):
    torch.manual_seed(0)
    model, averaging = small_model(BF16), EMACallback(0.5, fuse=fuse)
    optimizer, group = kind(model.parameters(), lr=0.3), CallbackGroup([averaging])
    group.on_train_start(model)
    for step in range(4):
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
def test_a_loop_that_clamps_after_each_step_gets_the_plain_update(kind, write):
    assert_same(own_loop(kind, None, write), own_loop(kind, False, write))


def test_a_loop_that_starts_to_write_later_gets_a_warning():
    with pytest.warns(RuntimeWarning, match=r"fuse=False"):
        own_loop(FusedAdamW, None, clamp, steps=[2, 3])


@pytest.mark.parametrize(("fuse", "plain_updates"), [(None, 1), (True, 0), (False, 5)])
def test_built_ins_and_later_callbacks_do_not_prevent_it(launches, fuse, plain_updates):
    later = FunctionCallback(on_before_zero_grad=lambda: None)
    stack = [GradClipCallback(1), later, EMACallback(0.5, fuse=fuse)]
    Trainer(stack, max_iter=5).fit(small_model(), FusedAdamW, batches(), step=mse)
    assert [name for name, _ in launches].count("average") == plain_updates
