"""By default, updating inside the optimizer's pass changes no result."""

from functools import partial

import pytest
import torch

from corehooks import CallbackGroup, FunctionCallback, FusedAdamW, MasterWeightOptimizer, Trainer
from corehooks._step import request_skip
from corehooks.callbacks import EMACallback, GradClipCallback
from tests.helpers import assert_same, backward, batches, mse, small_model

OURS = [FusedAdamW, partial(MasterWeightOptimizer, optimizer_class=torch.optim.AdamW)]
BF16 = torch.bfloat16


@torch.no_grad()
def clamp(model):
    model[0].weight.clamp_(-0.01, 0.01)


def clamp_unseen(model):
    model[0].weight.data.clamp_(-0.01, 0.01)  # No version counter sees that.


def own_loop(kind, fuse, write, steps=range(6), skipped=(), reads_count=False):
    torch.manual_seed(0)
    model, averaging = small_model(BF16), EMACallback(0.5, fuse=fuse)
    optimizer, group = kind(model.parameters(), lr=0.3), CallbackGroup([averaging])
    group.on_train_start(model)
    for step in range(6):
        backward(model, step)
        if step in skipped:
            request_skip(optimizer, torch.ones(()))
        group.on_before_optimizer_step(model, optimizer, None, None, step)
        optimizer.step()
        if reads_count:
            assert averaging.ema.num_updates <= step + 1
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


@pytest.mark.filterwarnings("error:Something wrote")
@pytest.mark.parametrize(("first", "skipped"), [(1, []), (3, [0, 1, 2])], ids=["warm-up", "skips"])
def test_so_does_one_whose_first_steps_left_nothing_to_clamp(first, skipped):
    loop = partial(own_loop, FusedAdamW, write=clamp_unseen, steps=range(first, 6), skipped=skipped)
    assert_same(loop(None), loop(False))


@pytest.mark.parametrize("write", [clamp, clamp_unseen])
def test_a_loop_that_starts_to_write_later_gets_a_warning(write):
    with pytest.warns(RuntimeWarning, match=r"fuse=False"):
        own_loop(FusedAdamW, None, write, steps=range(2, 6))


def test_so_does_one_that_writes_after_it_has_looked_at_the_average():
    with pytest.warns(RuntimeWarning, match=r"fuse=False") as caught:
        own_loop(FusedAdamW, None, clamp, reads_count=True)
    assert len(caught) == 1


@pytest.mark.parametrize(("fuse", "plain_updates"), [(None, 3), (True, 0), (False, 7)])
def test_built_ins_and_later_callbacks_do_not_prevent_it(launches, fuse, plain_updates):
    later = FunctionCallback(on_before_zero_grad=lambda: None)
    stack = [GradClipCallback(1), later, EMACallback(0.5, fuse=fuse)]
    Trainer(stack, max_iter=7).fit(small_model(), FusedAdamW, batches(), step=mse)
    assert [name for name, _ in launches].count("average") == plain_updates
