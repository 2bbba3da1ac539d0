"""Skipping a step whose gradient norm stands out from the recent ones."""

import copy
import math
import pickle
import random
import statistics

import pytest
import torch
from torch import nn
from torch.amp import GradScaler

from corehooks import EMA, CombinedOptimizer, FusedAdamW
from tests.helpers import assert_same, batches, mse, no_waiting, small_model


def around_adamw(parameters, **options):
    return CombinedOptimizer([torch.optim.AdamW(parameters)], **options)


both = pytest.mark.parametrize("kind", [FusedAdamW, around_adamw])


def usual_norms(count):
    generator = random.Random(0)
    return [generator.uniform(0.8, 1.2) for _ in range(count)]


def skips(optimizer, norms, scaler=None):
    """Whether the step was skipped, for gradients of each norm."""
    (parameter,), found = optimizer.param_groups[0]["params"], []
    for norm in norms:
        before, loss = optimizer.skipped_steps.item(), parameter.sum() * norm
        if scaler:
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
        else:
            loss.backward()
            optimizer.step()
        optimizer.zero_grad()
        found.append(optimizer.skipped_steps.item() > before)
    return found


def by_the_rule(norms, deviations):
    window, found = [], []
    for norm in norms:
        limit = math.inf
        if len(window) >= 63:
            limit = statistics.mean(window) + deviations * statistics.stdev(window)
        found.append(not math.isfinite(norm) or norm > limit)
        if math.isfinite(norm):
            window = [*window, norm][-128:]
    return found


@both
@pytest.mark.parametrize("scaled", [False, True])
def test_it_follows_the_rule_and_only_finite_norms_enter_the_window(kind, scaled):
    norms = usual_norms(340)
    for index, norm in {3: math.nan, 63: 3, 64: 9, 70: math.inf, 80: 5, 150: 20, 270: 3}.items():
        norms[index] = norm
    norms[310:] = [100 * norm for norm in norms[310:]]  # A lasting rise is not skipped for good.
    parameter, twin = nn.Parameter(torch.ones(1)), nn.Parameter(torch.ones(1).double())
    scaler = GradScaler("cpu", 4) if scaled else None
    found = skips(kind([parameter], skip_spikes=6), norms, scaler)
    assert found == by_the_rule(norms, 6)
    assert (found[63], found[64], found[310], found[-1]) == (False, True, True, False)
    exact = torch.optim.AdamW([twin])
    for norm, skipped in zip(norms, found, strict=True):
        if not skipped:
            twin.grad = torch.full_like(twin, norm)
            exact.step()
    assert parameter.item() == pytest.approx(
        twin.item(), abs=len(norms) * 2**-25
    )  # A rounding a step.


@both
@pytest.mark.parametrize("way", ["state", "pickle", "dcp", "without a window"])
@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_the_window_is_saved(tmp_path, kind, way):
    import torch.distributed.checkpoint as dcp

    saved, loaded = (kind([nn.Parameter(torch.ones(1))], skip_spikes=6) for _ in range(2))
    if way == "without a window":
        saved = kind([nn.Parameter(torch.ones(1))])
    skips(saved, usual_norms(70))
    if way == "pickle":
        loaded = pickle.loads(pickle.dumps(saved))
    elif way == "dcp":
        dcp.save({"optimizer": saved}, checkpoint_id=tmp_path)
        dcp.load({"optimizer": loaded}, checkpoint_id=tmp_path)
    else:
        torch.save(saved.state_dict(), tmp_path / "state.pt")
        loaded.load_state_dict(torch.load(tmp_path / "state.pt", weights_only=True))
    assert skips(loaded, [1, 9, math.nan]) == [False, way != "without a window", True]


def test_poisoned_batches_do_no_harm_with_it_and_much_without():
    def final_loss(poison, **options):
        torch.manual_seed(0)
        model, data = small_model(), batches(600, 16)
        data = [[x, x[:, :1].sin() * x[:, 1:2] + 0.1 * noise] for x, noise in data]
        optimizer = FusedAdamW(model.parameters(), 0.01, **options)
        for index, (x, y) in enumerate(data):
            mse(model, [x, y + poison * (index % 150 == 100)]).backward()
            optimizer.step()
            optimizer.zero_grad()
        return statistics.mean(mse(model, batch).item() for batch in data[:50])

    clean = final_loss(0)
    assert final_loss(1000, skip_spikes=6) < 1.1 * clean
    assert final_loss(1000) > 3 * clean


@pytest.mark.parametrize("value", [0, -1, math.nan, True, "6"])
def test_bad_arguments(value):
    with pytest.raises((TypeError, ValueError), match="skip_spikes"):
        FusedAdamW(small_model().parameters(), skip_spikes=value)


@pytest.mark.gpu
def test_on_a_card_a_spike_moves_nothing_and_nothing_waits():
    model = nn.Linear(1, 1, bias=False).cuda().bfloat16()
    optimizer = FusedAdamW(model.parameters(), max_grad_norm=1, skip_spikes=6)
    ema = EMA(model, 0.5, optimizer=optimizer)
    skips(optimizer, usual_norms(64))
    ema.update()

    def state():
        return [model.state_dict(), optimizer.state_dict()["state"], ema.state_dict()]

    before = copy.deepcopy(state())
    model.weight.grad = torch.full_like(model.weight, 9)
    with no_waiting(), ema.fused_update():
        optimizer.step()
    assert_same(state(), before)
    assert optimizer.skipped_steps.item() == 1
