"""What may never reach an average."""

import copy
import math
from contextlib import nullcontext
from functools import partial

import pytest
import torch
from torch import nn

from corehooks import EMA, FusedAdamW, MasterWeightOptimizer
from tests.helpers import assert_same, backward, cloned, perturb, small_model


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("device", [None, "cpu"])
def test_a_weight_that_is_nan_leaves_its_average_as_it_is(any_backend, dtype, device):
    model = nn.Linear(40, 1, bias=False).to(dtype)
    nn.init.ones_(model.weight)
    ema = EMA(model, [0.5, 0.75], device=device)
    nn.init.constant_(model.weight, 5)
    model.weight.data[0, ::3] = math.nan
    ema.update()
    for index, moved in enumerate([3.0, 2.0]):
        expected = [moved if at % 3 else 1.0 for at in range(40)]
        assert ema.model_state_dict(index)["weight"][0].tolist() == expected


@pytest.mark.parametrize("is_fused", [False, True])
@pytest.mark.parametrize(
    "kind", [FusedAdamW, partial(MasterWeightOptimizer, optimizer_class=torch.optim.AdamW)]
)
def test_so_does_one_that_the_step_makes_nan(backend, kind, is_fused):
    optimizer = kind((model := small_model(torch.bfloat16)).parameters())
    ema = EMA(model, 0.5, optimizer=optimizer)
    before = cloned(ema.model_state_dict())
    backward(model)
    model[0].weight.grad.fill_(math.nan)
    with ema.fused_update() if is_fused else nullcontext():
        optimizer.step()
    is_fused or ema.update()
    after = ema.model_state_dict()
    assert_same(after["0.weight"], before["0.weight"])
    assert not torch.equal(after["2.weight"], before["2.weight"])


@pytest.mark.parametrize("backup_device", [None, "cpu"])
def test_a_forward_pass_that_writes_its_weights_cannot_reach_the_average(backend, backup_device):
    model = nn.Sequential(nn.Embedding(4, 8, max_norm=0.1), nn.BatchNorm1d(8))
    ema = EMA(model, 0.5)
    perturb(model)
    ema.update()
    before = copy.deepcopy([model.state_dict(), ema.state_dict()])
    with ema.swapped(backup_device=backup_device):
        model(torch.arange(4))
        assert model[0].weight.norm(dim=1).max() < 0.11
    assert_same([model.state_dict(), ema.state_dict()], before)


@pytest.mark.parametrize("flag", [0.0, 1.0])
def test_an_update_with_its_skip_flag_set_moves_and_counts_nothing(any_backend, flag):
    model = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2))
    ema, twin = EMA(model, 0.5), EMA(model, 0.5)
    perturb(model)
    model(torch.randn(4, 2))
    ema.update(3, skip=torch.full((), flag))
    flag or twin.update(3)
    assert_same(ema.state_dict(), twin.state_dict())
