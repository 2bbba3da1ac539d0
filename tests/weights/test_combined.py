"""CombinedOptimizer against its parts stepped by hand, and as an ordinary optimizer."""

import copy
import math
import pickle
from collections import defaultdict
from functools import partial

import pytest
import torch
from torch import nn
from torch.amp import GradScaler
from torch.optim import SGD, AdamW, Muon
from torch.optim.lr_scheduler import CosineAnnealingLR, LambdaLR

from corehooks import EMA, CombinedOptimizer, FusedAdamW, MasterWeightOptimizer, Trainer
from corehooks.callbacks import EMACallback
from corehooks.testing import Recorder
from tests.helpers import (
    assert_same,
    backward,
    batches,
    mse,
    no_waiting,
    small_model,
    train,
)

BF16 = torch.bfloat16
MOMENTUM = partial(SGD, momentum=0.9)
MASTERS = partial(MasterWeightOptimizer, optimizer_class=MOMENTUM)
# Each with what stands for it in float64.
PARTS = {
    "ours": (FusedAdamW, AdamW),
    "sgd": (MOMENTUM, MOMENTUM),
    "torch's fused": (partial(AdamW, fused=True), AdamW),
    "masters": (MASTERS, MOMENTUM),
}


def split(model, for_matrices, for_vectors):
    matrices, vectors = ([p for p in model.parameters() if p.dim() == n] for n in (2, 1))
    return [for_matrices(matrices, lr=0.02), for_vectors(vectors, lr=0.01)]


def muon_and_adamw(model, **options):
    muon = partial(MasterWeightOptimizer, optimizer_class=Muon)
    first = muon if model[0].weight.dtype == BF16 else Muon
    return CombinedOptimizer(split(model, first, FusedAdamW), **options)


@pytest.mark.usefixtures("backend")
@pytest.mark.filterwarnings("ignore:Detected call of `lr_scheduler")
@pytest.mark.parametrize("kind", PARTS)
@pytest.mark.parametrize("scaled", [False, True])
def test_it_equals_plain_torch_in_float64(kind, scaled):
    model = small_model()
    twin, scaler = copy.deepcopy(model).double(), GradScaler(model[0].weight.device.type, 64)
    parts = split(model, PARTS[kind][0], FusedAdamW)
    ours = CombinedOptimizer(parts, max_grad_norm=0.3, skip_nonfinite=True)
    theirs, ema = split(twin, PARTS[kind][1], AdamW), EMA(model, 0.5, optimizer=ours)
    schedules = [CosineAnnealingLR(each, 9) for each in (ours, *theirs)]
    average = copy.deepcopy(twin.state_dict())
    for step in range(6):
        backward(model, step, scaler if scaled else None)
        if step in (0, 3):  # In one part, and the other must sit out too.
            model[0].weight.grad[0, 0] = math.inf
        else:
            backward(twin, step)
            norm = nn.utils.clip_grad_norm_(twin.parameters(), 0.3)
            for each in theirs:
                each.step()
            average = {name: t.lerp(average[name], 0.5) for name, t in twin.state_dict().items()}
        with ema.fused_update():
            if scaled:
                scaler.step(ours)
                scaler.update()
            else:
                ours.step()
        for schedule in schedules:
            schedule.step()
        ours.zero_grad()
        twin.zero_grad()
    found = [model.state_dict(), ema.model_state_dict(), ours.grad_norm]
    expected = [twin.state_dict(), average, norm]
    torch.testing.assert_close(found, expected, rtol=1e-5, atol=1e-6, check_dtype=False)
    assert (ours.skipped_steps.item(), ema.num_updates) == (2, 4)
    assert ours.state[model[0].bias]["step"] == 4


def test_with_muon_it_has_the_bits_of_its_parts_stepped_in_turn():
    model = small_model()
    twin = copy.deepcopy(model)
    parts = split(twin, Muon, FusedAdamW)
    train(model, muon_and_adamw(model), 3)
    for step in range(3):
        backward(twin, step)
        for part in parts:
            part.step()
        twin.zero_grad()
    assert_same(model.state_dict(), twin.state_dict())


def test_each_average_is_updated_once_and_in_the_pass_of_a_part_of_ours(launches):
    model = small_model()
    optimizer = muon_and_adamw(model, max_grad_norm=1)
    ema = EMA(model, 0.5, optimizer=optimizer)
    backward(model)
    launches.clear()
    with ema.fused_update():
        optimizer.step()
    shapes = {name: [(len(row), row[0].dim()) for row in rows] for name, rows in launches}
    assert (shapes["adamw"], shapes["average"]) == ([(6, 1)] * 2, [(2, 2)] * 2)


def test_groups_and_state_are_the_parts_own_also_after_a_load():
    model = small_model()
    optimizer = muon_and_adamw(model)
    train(model, optimizer, 1)
    optimizer.load_state_dict(optimizer.state_dict())
    LambdaLR(optimizer, lambda step: 0)
    assert [part.param_groups[0]["lr"] for part in optimizer.optimizers] == [0, 0]
    assert optimizer.state[model[0].weight] is optimizer.optimizers[0].state[model[0].weight]
    assert len(optimizer.state) == 4
    optimizer.add_param_group({"params": [added := nn.Parameter(torch.ones(1))]})
    assert optimizer.optimizers[1].param_groups[1]["params"] == [added]


@pytest.mark.parametrize("dtype", [torch.float32, BF16])
@pytest.mark.parametrize("way", ["state", "pickle"])
def test_a_resumed_run_equals_an_unbroken_one(dtype, way):
    model, other_model = small_model(dtype), small_model(dtype)
    optimizer, other = (muon_and_adamw(each, max_grad_norm=0.3) for each in (model, other_model))
    train(model, optimizer, 3)
    if way == "state":
        other.load_state_dict(copy.deepcopy(optimizer.state_dict()))
        other_model.load_state_dict(model.state_dict())
    else:
        other_model, other = pickle.loads(pickle.dumps((model, optimizer)))
    train(model, optimizer, 2, 3)
    train(other_model, other, 2, 3)
    assert_same(other_model.state_dict(), model.state_dict())
    assert_same(other.state_dict(), optimizer.state_dict())


@pytest.mark.parametrize("dtype", [torch.float32, BF16])
def test_the_trainer_logs_its_norm_and_resumes_it_exactly(tmp_path, dtype):
    def run(folder, max_iter):
        torch.manual_seed(0)
        model, averaging, recorder = (
            small_model(dtype),
            EMACallback(0.5),
            Recorder("on_log_metrics"),
        )
        optimizer = muon_and_adamw(model, max_grad_norm=0.3, skip_spikes=6)
        trainer = Trainer([averaging, recorder], max_iter=max_iter, checkpoint_dir=folder)
        scheduler = CosineAnnealingLR(optimizer, 9)
        trainer.fit(model, optimizer, batches(dtype=dtype), step=mse, scheduler=scheduler)
        assert recorder.calls[-1].arguments["metrics"]["optim/grad_norm"] > 0
        return [dict(model.state_dict()), optimizer.state_dict(), averaging.state_dict()]

    run(tmp_path, 3)
    assert_same(run(tmp_path, 6), run(None, 6))


def test_a_state_that_a_later_part_refuses_leaves_the_earlier_ones_as_they_were():
    model = small_model()
    optimizer = muon_and_adamw(model)
    train(model, optimizer, 1)
    damaged = copy.deepcopy(optimizer.state_dict())
    damaged["state"][3]["exp_avg"] = torch.zeros(7)
    train(model, optimizer, 1)
    before = copy.deepcopy(optimizer.state_dict())
    with pytest.raises(ValueError, match="another model's"):
        optimizer.load_state_dict(damaged)
    assert_same(optimizer.state_dict(), before)


@pytest.mark.parametrize(
    ("parts", "message"),
    [
        (lambda m: [SGD(m.parameters()), FusedAdamW(m[0].parameters())], "stepped twice"),
        (lambda m: [MASTERS(m.parameters()), SGD(m[0].parameters())], "stepped twice"),
        (lambda m: [FusedAdamW(m.parameters(), max_grad_norm=1)], "clips or skips by itself"),
        (lambda m: [FusedAdamW(m.parameters(), skip_spikes=6)], "clips or skips by itself"),
        (lambda m: [torch.optim.LBFGS(m.parameters())], "stepped alone"),
        (lambda m: [SGD], "a built optimizer"),
        (lambda m: SGD(m.parameters()), "brackets"),
        (lambda m: [], "empty"),
    ],
)
def test_parts_that_cannot_be_combined_are_refused(parts, message):
    with pytest.raises((TypeError, ValueError), match=message):
        CombinedOptimizer(parts(small_model(BF16)))


@pytest.mark.gpu
def test_on_a_card_it_skips_without_waiting():
    model = small_model().cuda()
    parts = split(model, partial(AdamW, fused=True), FusedAdamW)
    optimizer = CombinedOptimizer(parts, max_grad_norm=1, skip_spikes=6)
    train(model, optimizer, 1)
    backward(model)
    model[0].bias.grad.fill_(math.nan)
    before = copy.deepcopy([model.state_dict(), optimizer.state_dict()])
    with no_waiting():
        optimizer.step()
    assert_same([model.state_dict(), optimizer.state_dict()], before)
    assert optimizer.skipped_steps.item() == 1


@pytest.mark.parametrize(
    "wrap",
    [lambda p: CombinedOptimizer([AdamW(p)]), lambda p: MasterWeightOptimizer(p, AdamW)],
    ids=["combined", "masters"],
)
def test_assigning_a_state_takes_effect(wrap):
    def trained(make):
        torch.manual_seed(0)
        optimizer = make((model := small_model()).parameters())
        train(model, optimizer, 3)
        optimizer.state = {}
        train(model, optimizer, 1)
        return dict(model.state_dict())

    class Plain(AdamW):
        def step(self):
            self.state = defaultdict(dict, self.state)
            super().step()

    assert_same(trained(wrap), trained(Plain))


@pytest.mark.parametrize(
    "edit",
    [
        lambda optimizer: optimizer.param_groups.pop(),
        lambda optimizer: optimizer.param_groups.append({"params": []}),
        lambda optimizer: optimizer.param_groups.__setitem__(0, {"params": []}),
        lambda optimizer: setattr(optimizer, "param_groups", optimizer.param_groups[:1]),
    ],
)
def test_an_edit_of_the_list_of_groups_is_refused(edit):
    optimizer = CombinedOptimizer([SGD(layer.parameters()) for layer in small_model()[::2]])
    with pytest.raises(TypeError, match=r"change those in \.optimizers"):
        edit(optimizer)
    assert len(optimizer.param_groups) == 2


def test_an_overlap_that_comes_later_is_refused_before_any_part_steps():
    model = small_model()
    optimizer = CombinedOptimizer([SGD(model[0].parameters()), FusedAdamW(model[2].parameters())])
    optimizer.optimizers[0].add_param_group({"params": [model[2].bias]})
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(ValueError, match="stepped twice"):
        train(model, optimizer, 1)
    assert_same(model.state_dict(), before)
