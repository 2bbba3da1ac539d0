"""Skipping, sampling and stopping on two ranks under torchrun, with DDP and with FSDP2."""

import math
import sys
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard

from corehooks import FunctionCallback, FusedAdamW, Run, Trainer, callbacks
from corehooks._torch import collectives
from corehooks._torch.tensors import local
from corehooks.callbacks import clock
from corehooks.testing import Recorder
from tests.helpers import assert_same, batches, mse, small_model

WRAPPERS = nn.parallel.DistributedDataParallel, fully_shard


def train(wrap, optimizer, data, *others, **settings):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Dropout(settings.pop("dropout", 0)), small_model())
    averaging = callbacks.EMACallback(0.5, apply_at_end=False)
    trainer = Trainer([averaging, *others], max_iter=len(data), **settings)
    trainer.fit(wrap(model), optimizer, data, step=mse)
    states = model.state_dict(), averaging.ema.model_state_dict()
    return trainer, [{name: local(value) for name, value in each.items()} for each in states]


def own_batches():
    return batches(8)[dist.get_rank() :: 2]


def one_ranks_word_holds_for_all():
    def check(step, iteration):
        if dist.get_rank():
            step.skip(step.loss.isnan())
        elif iteration == 2:
            step.skip()

    data = own_batches()
    data[1][1] = data[1][1] * (math.nan if dist.get_rank() else 1)
    for wrap in WRAPPERS:
        for optimizer in (FusedAdamW,):
            clean, guarded = Recorder("on_log_metrics"), Recorder("on_log_metrics")
            _, expected = train(wrap, optimizer, [data[0], data[3]], clean)
            _, found = train(wrap, optimizer, data, guarded, FunctionCallback(on_check_step=check))
            assert_same(found, expected)
            row, clean_row = (each.calls[0].arguments["metrics"] for each in (guarded, clean))
            assert (row["optim/skipped_steps"], row["train/loss"]) == (2, clean_row["train/loss"])
    lonely = FunctionCallback(on_check_step=check) if dist.get_rank() else None
    with pytest.raises(RuntimeError, match="ranks differ in whether a callback has on_check_step"):
        train(WRAPPERS[0], FusedAdamW, data, lonely)


def all_ranks_sample_and_the_first_logs():
    def sample(model):
        images = model(torch.randn(4, 4)).sigmoid().view(1, 1, 2, 2)
        return None if dist.get_rank() else images

    logged = []
    for wrap in WRAPPERS:
        run = partial(train, wrap, partial(FusedAdamW, lr=0.1), own_batches(), dropout=0.5)
        recorder = Recorder("on_log_media")
        assert_same(run(callbacks.SamplingCallback(sample, 2), recorder)[1], run()[1])
        logged.append([call.arguments["media"] for call in recorder.calls])
    assert len(logged[0]) == (0 if dist.get_rank() else 2)
    torch.testing.assert_close(logged[1], logged[0])
    assert not any(torch.equal(each["samples/raw"], each["samples/ema"]) for each in logged[0])


def clocks_that_differ_save_and_stop_at_one_step():
    def tick():
        now[0] += 12 if dist.get_rank() else 10

    now = [0]
    clock.monotonic = lambda: now[0]
    recorder = Recorder("on_save_checkpoint_success")
    stack = callbacks.ClockCallback(22, 94), FunctionCallback(on_after_forward=tick), recorder
    folder = Path(sys.argv[1])
    trainer, _ = train(fully_shard, FusedAdamW, batches(20), *stack, checkpoint_dir=folder)
    assert [call.arguments["iteration"] for call in recorder.calls] == [3, 6, 7]
    assert trainer.stop_reason == "the clock: the time limit of 94 s is near"


def an_error_of_all_ranks_saves_and_one_of_a_single_rank_waits_for_nobody():
    def run(wrap, folder, failing=()):
        def fail(iteration):
            assert iteration != 3 or dist.get_rank() not in failing

        stack = FunctionCallback(on_after_backward=fail)
        return train(wrap, FusedAdamW, own_batches(), stack, checkpoint_dir=folder, dropout=0.5)[1]

    for index, wrap in enumerate(WRAPPERS):
        with pytest.raises(AssertionError):
            run(wrap, folder := Path(sys.argv[1], f"failing-{index}"), failing=(0, 1))
        assert [path.name for path in folder.glob("step-*")] == ["step-00000003"]
        assert_same(run(wrap, folder), run(wrap, None))
    # Whoever comes late must get the same answer, or it would save alone.
    if dist.get_rank():
        dist.barrier()
    assert not collectives.all_arrive(Run(), "here", seconds=0.1)
    if not dist.get_rank():
        dist.barrier()


if __name__ == "__main__":
    dist.init_process_group("gloo")
    for case in sys.argv[2:]:
        globals()[case]()
        dist.barrier()
        if dist.get_rank() == 0:
            print("passed", case, flush=True)
    dist.destroy_process_group()
