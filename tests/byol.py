"""A run with a teacher, once on our average and once by hand."""

import copy
import math

import torch
from torch import nn

from corehooks import CosineDecay, FunctionCallback, Trainer
from corehooks._torch.module_utils import reshard
from corehooks.callbacks import EMACallback
from tests.helpers import assert_same
from tests.train.programs.job import whole

STEPS = 10


def network(seed, dtype, shard):
    torch.manual_seed(seed)
    return shard(nn.Sequential(nn.Linear(4, 5), nn.BatchNorm1d(5), nn.Linear(5, 3)).to(dtype))


def fit(student, teacher, callbacks, dtype, **settings):
    """`teacher` is a function, as ours exists only once training starts."""

    def step(model, views):
        with torch.no_grad():
            target = teacher().train()(views[1])  # With statistics of its own.
        return (model(views[0]) - target).float().square().mean()

    data = torch.randn(4, 2, 8, 4, generator=torch.Generator().manual_seed(1)).to(dtype)
    optimizer = torch.optim.SGD(student.parameters(), 0.1, 0.9)
    Trainer(callbacks, **settings).fit(student, optimizer, data, step=step)
    reshard(teacher())
    return whole([dict(student.state_dict()), dict(teacher().state_dict())])


def by_hand(dtype, shard):
    student, teacher = (network(0, dtype, shard) for _ in range(2))
    truth = [parameter.detach().double() for parameter in student.parameters()]

    @torch.no_grad()
    def update(iteration):
        decay = 1 - 0.1 * (1 + math.cos(math.pi * iteration / STEPS)) / 2
        reshard(teacher)
        for own, average, live in zip(
            teacher.parameters(), truth, student.parameters(), strict=True
        ):
            own.copy_(average.lerp_(live.double(), 1 - decay))

    updating = FunctionCallback(on_before_zero_grad=update)
    return fit(student, lambda: teacher, [updating], dtype, max_iter=STEPS)


def ours(folder, max_iter, seed, dtype, shard):
    averaging = EMACallback(CosineDecay(0.9, STEPS), apply_at_end=False)
    into = None if shard is copy.copy else network(7, dtype, shard)

    def teacher():
        return averaging.ema.module(into=into, own_buffers=True)

    student = network(seed, dtype, shard)
    return fit(student, teacher, [averaging], dtype, max_iter=max_iter, checkpoint_dir=folder)


def check(folder, dtype, shard=copy.copy):
    unbroken = ours(None, STEPS, 0, dtype, shard)
    ours(folder, 5, 0, dtype, shard)
    assert_same(ours(folder, STEPS, 1, dtype, shard), unbroken)
    torch.testing.assert_close(unbroken, by_hand(dtype, shard), rtol=0, atol=1e-6)
    assert not torch.equal(*(each["1.running_mean"] for each in unbroken))
