"""Calling an average, and writing it out."""

import copy
import pickle

import pytest
import torch
from torch import nn
from torch.optim.swa_utils import update_bn

from corehooks import EMA, FusedAdamW, MasterWeightOptimizer, UniformDecay
from corehooks._torch.optimizers import master_pairs
from tests import byol
from tests.helpers import allocations, assert_same, cloned, perturb, small_model

DTYPES = [torch.float32, torch.bfloat16]


def network(dtype=torch.float32):
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 4), nn.Linear(4, 4))
    model[3].weight = model[2].weight
    model[0].bias.requires_grad_(False)
    return model.to(dtype)


def trained(dtype=torch.float32, decay=0.5, **options):
    model = network(dtype)
    ema = EMA(model, decay, **options)
    step(model, ema)
    return model, ema


def step(model, ema):
    perturb(model)
    model(torch.randn(8, 4).to(model[0].weight))
    ema.update()


def rounded(ema, model, index=0):
    live = model.state_dict()
    return {n: t.to(live[n], copy=True) for n, t in ema.model_state_dict(index).items()}


@pytest.mark.usefixtures("backend")
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("given", [False, True])
def test_it_always_holds_the_average(dtype, given):
    model, ema = trained(dtype, [0.5, 0.9])
    into = network(dtype) if given else None
    teacher, earlier = ema.module(1, into=into), copy.deepcopy(ema.state_dict())
    assert teacher is ema.module(1, into=into)
    assert not any(m.training for m in teacher.modules())
    assert not any(p.requires_grad for p in teacher.parameters())
    assert teacher[3].weight is teacher[2].weight
    for change in (
        lambda: None,
        lambda: step(model, ema),
        lambda: ema.load_state_dict(earlier),
        lambda: ema.load_average(network()),
        lambda: step(model, ema),
    ):
        change()
        held = cloned(teacher.state_dict())  # Before anything asks the EMA.
        assert_same(held, rounded(ema, model, 1))
    for index in (0, 1):
        with ema.swapped(index):
            assert_same(dict(teacher.state_dict()), held)
    assert_same(dict(teacher.state_dict()), held)


@pytest.mark.parametrize("dtype", DTYPES)
def test_one_that_is_first_asked_for_inside_a_swap(dtype):
    model, ema = trained(dtype)
    raw, expected = cloned(model.state_dict()), rounded(ema, model)
    with ema.swapped():
        teacher = ema.module()
        assert_same([dict(teacher.state_dict()), dict(model.state_dict())], [expected] * 2)
    assert_same([dict(teacher.state_dict()), dict(model.state_dict())], [expected, raw])


def test_it_follows_a_model_that_is_cast():
    model, ema = trained()
    teacher = ema.module()
    for dtype in (torch.bfloat16, torch.float64, torch.float32):
        model.to(dtype)
        assert teacher(torch.ones(2, 4, dtype=dtype)).dtype == dtype
        assert_same(dict(teacher.state_dict()), rounded(ema, model))


def test_in_fp32_it_is_no_second_copy():
    ema = EMA(nn.Linear(256, 256))
    ema.update()
    with allocations() as sizes:
        ema.module()
    assert sum(sizes) < 1024


def test_it_runs_between_forward_and_backward_and_under_autocast():
    model, ema = trained()
    teacher, x = ema.module(), torch.randn(8, 4)
    with torch.autocast("cpu"):
        (model(x) - (before := teacher(x))).square().mean().backward()
        step(model, ema)
        assert not torch.equal(teacher(x), before)
    assert model[0].weight.grad is not None


def test_its_own_buffers_are_kept_saved_and_loaded_in_either_order():
    model, ema = trained()
    teacher = ema.module(own_buffers=True).train()
    teacher(torch.randn(8, 4))
    own = cloned(teacher[1].state_dict(keep_vars=True))
    step(model, ema)
    assert_same(teacher[1].running_mean, own["running_mean"])
    for made_first in (False, True):
        other = EMA(copy.deepcopy(model), 0.5)
        if made_first:
            other.module(own_buffers=True)
        other.load_state_dict(ema.state_dict())
        assert_same(dict(other.module(own_buffers=True).state_dict()), dict(teacher.state_dict()))


def test_a_pickled_ema_takes_its_network_along_and_a_copy_of_the_network_is_free():
    model, ema = trained()
    frozen = copy.deepcopy(ema.module())
    before = cloned(frozen.state_dict())
    model, ema, teacher = pickle.loads(pickle.dumps((model, ema, ema.module())))
    step(model, ema)
    assert_same(dict(teacher.state_dict()), rounded(ema, model))
    assert_same(dict(frozen.state_dict()), before)


def test_a_network_that_does_not_fit_is_refused_untouched():
    model, ema = trained()
    other = nn.Sequential(nn.Linear(4, 5), nn.BatchNorm1d(4))
    before = cloned(other.state_dict())
    for use in (ema.copy_to, lambda given: ema.module(into=given)):
        with pytest.raises(ValueError, match=r"(?s)Not in the network: 2.w.*shape: 0.weight"):
            use(other)
    assert_same(dict(other.state_dict()), before)
    with pytest.raises(ValueError, match="shares trained parameters"):
        ema.module(into=model)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("buffers", ["copy", "average"])
def test_keep_buffers_keeps_what_update_bn_computed(dtype, buffers):
    model, ema = trained(dtype, buffers=buffers)
    raw = cloned(model.state_dict())
    with ema.swapped(keep_buffers=True):
        update_bn([torch.randn(8, 4, dtype=dtype)], model)
        computed = cloned(model.state_dict())
    assert_same([rounded(ema, model), dict(model.state_dict())], [computed, raw])
    assert not torch.equal(computed["1.running_mean"], raw["1.running_mean"])


@pytest.mark.parametrize("kind", [FusedAdamW, MasterWeightOptimizer])
def test_copy_to_writes_the_model_its_masters_or_another(kind):
    model = network(torch.bfloat16)
    optimizer = kind(model.parameters(), *[torch.optim.AdamW] * (kind is not FusedAdamW))
    ema = EMA(model, 0.5, optimizer=optimizer)
    for _ in range(3):
        model(torch.randn(8, 4).bfloat16()).square().mean().backward()
        with ema.fused_update():
            optimizer.step()
    average = cloned(ema.model_state_dict())
    ema.copy_to(other := network())
    torch.testing.assert_close(dict(other.state_dict()), average, rtol=0, atol=0, check_dtype=False)
    ema.copy_to()
    assert_same(dict(model.state_dict()), rounded(ema, model))
    masters = {id(parameter): master for parameter, master in master_pairs(optimizer)}
    assert_same(masters[id(model[0].weight)], average["0.weight"])


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_byol_run_equals_a_hand_written_teacher_through_a_resume(tmp_path, dtype):
    byol.check(tmp_path, dtype)


class Scaled(nn.Linear):
    def __init__(self):
        super().__init__(4, 4)
        self.register_buffer("table", torch.ones(4, 4), persistent=False)

    def forward(self, x):
        return super().forward(x @ self.table)


@pytest.mark.parametrize("make", [Scaled, lambda: nn.Linear(4, 4)])
def test_a_compiled_method_does_not_lead_back_to_the_model(make):
    model, x = nn.Sequential(make()), torch.ones(4)
    before = model(x).detach()
    model[0].forward = torch.compile(model[0].forward, backend="eager")
    teacher = EMA(model).module()
    perturb(model)
    assert_same(teacher(x), before)


@pytest.mark.parametrize("given", [False, True])
@pytest.mark.parametrize(
    "tie",
    [
        lambda model: lambda x: x @ model.weight,
        lambda model: lambda x, weight=model.weight: x @ weight,
        lambda model: torch.autocast("cpu")(torch.compile(model.forward, backend="eager")),
    ],
)
def test_any_other_function_that_is_bound_to_the_model_is_refused(tie, given):
    model = nn.Linear(4, 4)
    model.forward = tie(model)
    with pytest.raises(TypeError, match="forward is a function that is bound to the live model"):
        EMA(model).module(into=copy.deepcopy(model) if given else None)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    "convert", [nn.Module.bfloat16, nn.Module.double, lambda teacher: teacher.half().float()]
)
def test_a_teacher_that_was_cast_keeps_its_dtype_and_follows_the_average(dtype, convert):
    model, ema = trained(dtype)
    teacher = convert(ema.module())
    wanted = teacher[2].weight.dtype
    for change in (lambda: step(model, ema), lambda: ema.load_average(network())):
        change()
        assert_same(teacher[2].weight.data, ema.model_state_dict()["2.weight"].to(wanted))


@pytest.mark.parametrize("update", [False, True])
def test_weights_and_non_persistent_buffers_follow_a_cast_of_the_model(update):
    model, x = Scaled(), torch.ones(4, dtype=torch.bfloat16)
    teacher = (ema := EMA(model)).module()
    expected = model.bfloat16()(x).detach()
    if update:
        ema.update()
    assert_same(teacher.forward(x) if update else teacher(x), expected)


def test_a_loaded_average_brings_its_buffers_to_its_own_teacher_alone():
    model, ema = trained(decay=[0.5, 0.9])
    first, second = (ema.module(index, own_buffers=True) for index in range(2))
    source = network()
    source[1].running_mean += 7
    ema.load_average(source, index=1)
    assert_same(second[1].running_mean, source[1].running_mean)
    assert_same(first[1].running_mean, model[1].running_mean)


def test_one_average_cannot_overwrite_what_it_shares_with_another():
    model, ema = trained(decay=[UniformDecay(), 0.9])
    with pytest.raises(ValueError, match="share one copy of the buffers"):
        ema.swapped(1, keep_buffers=True).__enter__()
    with pytest.raises(ValueError, match=r"share one step count.*steps=1,"):
        ema.load_average(network(), index=1, steps=50)
    ema.load_average(network(), index=1, steps=1)

    model, ema = trained(decay=[0.5, 0.9], buffers="average")
    before = cloned(ema.model_state_dict(0))
    with ema.swapped(1, keep_buffers=True):
        update_bn([torch.randn(8, 4)], model)
    assert_same(ema.model_state_dict(0)["1.running_mean"], before["1.running_mean"])


def test_a_network_that_ties_what_the_model_does_not_is_refused():
    model = network()
    model[3].weight = nn.Parameter(torch.ones(4, 4))
    with pytest.raises(ValueError, match=r"Tied only in the network: 2\.weight"):
        EMA(model).copy_to(network())


@pytest.mark.parametrize("model_first", [False, True])
def test_a_new_average_starts_from_the_loaded_weights_in_either_order_of_loading(model_first):
    saved = small_model()
    saved[2].requires_grad_(False)
    (saved_ema := EMA(saved, 0.5)).update()
    ema = EMA(model := small_model(), 0.5)
    teacher = ema.module()
    loads = [(ema, saved_ema), (model, saved)]
    for part, source in reversed(loads) if model_first else loads:
        part.load_state_dict(source.state_dict())
    assert_same(ema.model_state_dict()["2.weight"], saved[2].weight)
    assert_same(teacher[2].weight, saved[2].weight)


@pytest.mark.parametrize("updates", [False, True])
def test_it_follows_frozen_weights_that_are_replaced_or_cast(updates):
    model = nn.Sequential(nn.Linear(4, 4).requires_grad_(False), nn.Linear(4, 4))
    teacher = (ema := EMA(model)).module()
    ema.update()
    for dtype in (torch.float32, torch.bfloat16, torch.float64):
        model[0].weight.data = torch.randn(4, 4, dtype=dtype)
        ema.update() if updates else ema.module()
        assert_same(teacher[0].weight.data, model[0].weight.data)
