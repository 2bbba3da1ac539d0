"""FusedAdamW against torch's AdamW in float64, on every backend and in the emulator."""

import copy
import math
from contextlib import ExitStack

import pytest
import torch
from hypothesis import given, strategies as st
from torch import nn

from corehooks import EMA, FusedAdamW
from tests.helpers import assert_same, falls_back

pytestmark = pytest.mark.usefixtures("any_backend")
FP32, BF16, FP16 = torch.float32, torch.bfloat16, torch.float16
# A parameter's dtype, and its gradient's.
KINDS = [(FP32, FP32), (BF16, BF16), (FP16, FP16), (BF16, FP32), (FP16, FP32)]
specs = st.tuples(st.sampled_from([0, 1, 7, 64, 2049, 8197]), st.sampled_from([0, 0, 1]))
groups = st.fixed_dictionaries(
    {
        "params": st.lists(st.tuples(specs, st.sampled_from(KINDS)), min_size=1, max_size=3),
        "lr": st.sampled_from([0, 1e-3, 0.1]),
        "betas": st.sampled_from([(0.9, 0.999), (0.5, 0.95), (0.0, 0.0)]),
        "eps": st.sampled_from([1e-8, 1e-3]),
        "weight_decay": st.sampled_from([0, 0.1]),
        "maximize": st.booleans(),
    }
)


def parameter_of(spec, kind):
    size, offset = spec
    parameter = nn.Parameter(torch.randn(size + offset).to(kind[0])[offset:])
    parameter.grad_dtype = kind[1]
    return parameter


def give_gradients(parameters):
    for parameter in parameters:
        parameter.grad = torch.randn(parameter.shape).to(parameter.grad_dtype)


def weight_of(optimizer, parameter):
    return optimizer.state[parameter].get("master_weight", parameter.detach())


@given(st.lists(groups, min_size=1, max_size=2), st.sampled_from([None, 0.5, 1e9]), st.data())
def test_it_matches_torch_in_float64(groups, max_norm, data):
    torch.manual_seed(0)
    ours = [{**g, "params": [parameter_of(*each) for each in g["params"]]} for g in groups]
    theirs = [{**g, "params": [nn.Parameter(p.double()) for p in g["params"]]} for g in ours]
    pairs = [x for a, b in zip(ours, theirs, strict=True) for x in zip(a["params"], b["params"])]  # noqa: B905
    fused, exact = FusedAdamW(ours, max_grad_norm=max_norm), torch.optim.AdamW(theirs)
    for _ in range(3):
        give_gradients(parameter for parameter, _ in pairs)
        if data.draw(st.booleans()):
            pairs[0][0].grad = None
        for parameter, twin in pairs:
            twin.grad = None if parameter.grad is None else parameter.grad.double()
        fused.step()
        if max_norm:
            norm = nn.utils.clip_grad_norm_([twin for _, twin in pairs], max_norm)
            assert fused.grad_norm.item() == pytest.approx(norm.item(), rel=1e-6)
        exact.step()
    for parameter, twin in pairs:
        weight = weight_of(fused, parameter)
        torch.testing.assert_close(weight.double(), twin.detach(), rtol=1e-6, atol=1e-6)
        assert_same(parameter.detach(), weight.to(parameter.dtype))
        for name, value in exact.state[twin].items():
            found = fused.state[parameter][name].to(value)
            torch.testing.assert_close(found, value, rtol=2e-6, atol=3e-7)


@pytest.mark.parametrize("steps_done", [0, 999, 10**6])
def test_bias_correction_late_in_a_run(steps_done):
    parameter, twin = nn.Parameter(torch.zeros(9)), nn.Parameter(torch.zeros(9).double())
    optimizers = FusedAdamW([parameter], lr=torch.tensor(1.0)), torch.optim.AdamW([twin], lr=1)
    for optimizer, tensor in zip(optimizers, (parameter, twin), strict=True):
        moments = {"exp_avg": torch.ones_like(tensor), "exp_avg_sq": torch.ones_like(tensor)}
        optimizer.state[tensor] = {"step": torch.tensor(float(steps_done), device="cpu"), **moments}
        tensor.grad = torch.full_like(tensor, 2)
        optimizer.step()
    torch.testing.assert_close(parameter.double(), twin, rtol=1e-6, atol=0)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("counts", [[1], [2], [3], [4], [2, 4, 1]])
def test_averages_in_the_pass_have_the_bits_of_a_step_and_an_update(any_backend, kind, counts):
    results = []
    for fused in (False, True):
        torch.manual_seed(0)
        model = nn.ParameterList(parameter_of((size, 0), kind) for size in (2059, 5, 64, 9, 3))
        model[4].requires_grad_(False)
        model.register_buffer("seen", torch.zeros(2))
        optimizer = FusedAdamW([*model][1:] + [*model][:1], lr=0.1, max_grad_norm=1)
        emas = [
            EMA(model, [0.9 / (k + 1) for k in range(n)], "copy", optimizer, exclude=f"{i + 1}")
            for i, n in enumerate(counts)
        ]
        for step in range(4):
            model[4].requires_grad_(step >= 2)
            give_gradients(p for p in model if p.requires_grad)
            model[2].grad = None if step == 1 else model[2].grad
            model.seen += 1
            with ExitStack() as blocks:
                for ema in emas if fused else ():
                    blocks.enter_context(ema.fused_update())
                optimizer.step()
            assert fused or all(ema.update() for ema in emas)
        results.append([model.state_dict(), *(ema.state_dict() for ema in emas)])
    assert_same(*results)
    assert results[1][1]["num_updates"] == 4


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("cause", [math.nan, math.inf, "scaler"])
def test_a_skipped_step_moves_nothing(kind, cause):
    model = nn.ParameterList(parameter_of((size, 0), kind) for size in (2059, 5))
    model.register_buffer("seen", torch.tensor(0))
    optimizer = FusedAdamW(model.parameters(), skip_nonfinite=cause != "scaler")
    ema = EMA(model, optimizer=optimizer)

    def step():
        model.seen += 1
        with ema.fused_update():
            optimizer.step()
        return copy.deepcopy([[*model], optimizer.state_dict(), ema.state_dict()])

    give_gradients(model)
    before = step()
    if cause == "scaler":  # Its flag is a sum over devices.
        optimizer.grad_scale, optimizer.found_inf = torch.tensor(4.0), torch.tensor(2.0)
    else:
        model[1].grad[4] = cause
    assert_same(step(), before)
    give_gradients(model)
    optimizer.found_inf = torch.tensor(0.0)
    step()
    assert (optimizer.state[model[0]]["step"].item(), ema.num_updates) == (2, 2)


@pytest.mark.parametrize("dtype", [BF16, FP16])
def test_weights_that_were_changed_take_effect_and_others_keep_their_low_bits(dtype):
    parameters = [parameter_of((size, 0), (dtype, dtype)) for size in (4099, 5)]
    optimizer = FusedAdamW(parameters)
    give_gradients(parameters)
    optimizer.step()
    expected = [weight_of(optimizer, parameter).clone() for parameter in parameters]
    for parameter, master in zip(parameters, expected, strict=True):
        parameter.data[[0, -1]] = 7
        master[[0, -1]] = 7
    optimizer.param_groups[0]["lr"], parameters[1].grad = 0, None
    optimizer.step()
    assert_same([weight_of(optimizer, parameter) for parameter in parameters], expected)


@pytest.mark.parametrize("kind", [(FP32, FP32), (BF16, BF16)])
@pytest.mark.parametrize("huge", [3e19, -1e30, 3e38])
@pytest.mark.parametrize("max_norm", [None, 1])
def test_one_huge_gradient_leaves_the_weights_as_torch_does(kind, huge, max_norm):
    parameter = parameter_of((11, 0), kind)
    # On a card, torch's own addcmul multiplies in another order, and overflows.
    twin = nn.Parameter(parameter.detach().to("cpu", FP32, copy=True))
    ours = FusedAdamW([parameter], max_grad_norm=max_norm)
    theirs = torch.optim.AdamW([twin], foreach=False)
    for value in (1.0, huge, 1.0, 1.0):
        parameter.grad = torch.full_like(parameter, value)
        twin.grad = parameter.grad.to("cpu", FP32, copy=True)
        ours.step()
        with torch.device("cpu"):
            if not max_norm or nn.utils.clip_grad_norm_([twin], max_norm).isfinite():
                theirs.step()
    assert twin.isfinite().all()
    torch.testing.assert_close(weight_of(ours, parameter).cpu(), twin.detach())


def test_a_mask_keeps_its_infinities():
    parameter = nn.Parameter(torch.tensor([-math.inf, 0] * 9))
    parameter.grad = torch.zeros(18)
    FusedAdamW([parameter]).step()
    assert parameter.tolist() == [-math.inf, 0] * 9


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex64])
def test_other_dtypes_run_on_plain_torch(any_backend, dtype):
    parameters = [
        nn.Parameter(torch.randn(shape, dtype=dtype)) for shape in ((3, 2), (), (400, 400))
    ]
    twins = copy.deepcopy(parameters)
    for parameter, twin in zip(parameters, twins, strict=True):
        parameter.grad = torch.randn_like(parameter)
        twin.grad = parameter.grad.clone()
    with falls_back(any_backend, "no kernel takes"):
        FusedAdamW(parameters, max_grad_norm=1).step()
    nn.utils.clip_grad_norm_(twins, 1)
    torch.optim.AdamW(twins).step()
    torch.testing.assert_close(parameters, twins)
