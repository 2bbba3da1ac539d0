"""FusedAdamW with bf16 moments, or without masters."""

import copy
import itertools
import math
import pickle
from functools import partial

import pytest
import torch
from torch import nn
from torch.amp import GradScaler

from corehooks import EMA, CombinedOptimizer, FusedAdamW, Trainer
from corehooks.ops import FallbackWarning
from tests.helpers import (
    allocations,
    assert_same,
    backward,
    batches,
    mse,
    no_waiting,
    small_model,
    train,
)

FP32, BF16, FP16 = torch.float32, torch.bfloat16, torch.float16
MOMENTS, NO_MASTERS = {"moment_dtype": BF16}, {"master_weights": False}
SMALLEST = MOMENTS | NO_MASTERS
FORMATS = {
    "bf16 moments": (BF16, MOMENTS),
    "no masters": (BF16, NO_MASTERS),
    "both": (BF16, SMALLEST),
    "fp32 weights": (FP32, MOMENTS),
    "fp16 weights": (FP16, MOMENTS),
}
each_format = pytest.mark.parametrize(("dtype", "options"), FORMATS.values(), ids=FORMATS)


def ones(dtype=BF16, size=4096):
    parameter = nn.Parameter(torch.ones(size, dtype=dtype))
    parameter.grad = torch.full_like(parameter, 0.75)
    return parameter


@pytest.mark.usefixtures("backend")
@each_format
def test_steps_far_below_the_last_place_add_up_as_in_float64(dtype, options):
    parameter, twin = ones(dtype), ones(torch.float64, 1)
    ours = FusedAdamW([parameter], 2e-4, max_grad_norm=1, **options)
    exact, twin.grad = torch.optim.AdamW([twin], 2e-4), twin.grad / (0.75 * 64)
    for _ in range(50):
        ours.step()
        exact.step()
    state = ours.state[parameter]
    # Rounded to nearest, the weight would have stayed 1. The tolerance is five standard errors.
    assert state.get("master_weight", parameter).double().mean().item() == pytest.approx(
        twin.item(), abs=5e-4
    )
    for name in ("exp_avg", "exp_avg_sq"):
        assert state[name].dtype == options.get("moment_dtype", FP32)
        expected = exact.state[twin][name].item()
        assert state[name].double().mean().item() == pytest.approx(expected, rel=1e-3)
    assert ("master_weight" in state) == (dtype != FP32 and options.get("master_weights", True))


@pytest.mark.usefixtures("backend")
@each_format
@pytest.mark.parametrize("averages", [1, 3])
def test_a_fused_average_follows_the_weight_as_it_is_stored(dtype, options, averages):
    def run(fused):
        torch.manual_seed(0)
        model = small_model(dtype)
        optimizer = FusedAdamW(model.parameters(), 0.01, max_grad_norm=0.5, **options)
        ema = EMA(model, [0.0, 0.5, 0.9][:averages], optimizer=optimizer)
        for step in range(3):
            if fused:
                with ema.fused_update():
                    train(model, optimizer, 1, step)
            else:
                train(model, optimizer, 1, step)
                ema.update()
        stored = optimizer.state[model[0].weight].get("master_weight", model[0].weight)
        assert_same(ema.model_state_dict()["0.weight"], stored.float())
        return [model.state_dict(), optimizer.state_dict(), ema.state_dict()]

    assert_same(run(True), run(False))


@each_format
def test_a_step_that_the_scaler_skips_changes_no_later_bit(dtype, options):
    def run(steps):
        torch.manual_seed(0)
        model, scaler = small_model(dtype), GradScaler("cpu", 4)
        optimizer = FusedAdamW(model.parameters(), **options)
        for step in steps:
            backward(model, step or 0, scaler)
            if step is None:
                model[0].bias.grad[0] = math.inf
            scaler.step(optimizer)
            scaler.update(4.0)
            optimizer.zero_grad()
        return [model.state_dict(), optimizer.state_dict()]

    assert_same(run([0, None, 1]), run([0, 1]))


def test_replicas_get_the_same_bits_without_the_global_generator():
    results = []
    for seed in range(2):
        before = torch.manual_seed(seed).get_state()
        FusedAdamW([parameter := ones()], **SMALLEST).step()
        assert torch.equal(torch.get_rng_state(), before)
        results.append(parameter)
    assert_same(*results)


def test_each_place_in_any_group_or_part_gets_other_bits():
    first, second, third, fourth = parameters = [ones() for _ in range(4)]
    groups = [{"params": [first, second]}, {"params": [third]}]
    parts = [FusedAdamW(each, 2**-9, weight_decay=0, **SMALLEST) for each in (groups, [fourth])]
    CombinedOptimizer(parts, max_grad_norm=1).step()
    # Each weight has moved by half of its last place, so it is a toss of a coin.
    for one, other in itertools.combinations(parameters, 2):
        assert (one == other).double().mean().item() == pytest.approx(0.5, abs=0.04)


def test_a_parameters_bits_do_not_depend_on_which_others_have_a_gradient():
    results = []
    for is_idle in (False, True):
        first, second = ones(), ones()
        first.grad = None if is_idle else first.grad
        FusedAdamW([first, second], **SMALLEST).step()
        results.append(second)
    assert_same(*results)


@each_format
@pytest.mark.parametrize("way", ["state", "pickle", "trainer"])
def test_a_resume_is_exact(tmp_path, dtype, options, way):
    def build():
        torch.manual_seed(0)
        model = small_model(dtype)
        return model, FusedAdamW(model.parameters(), 0.01, **options)

    (model, optimizer), (other_model, other) = build(), build()
    train(model, optimizer, 3)
    if way == "trainer":
        for steps, each in ((3, build()), (6, (other_model, other))):
            trainer = Trainer(max_iter=steps, checkpoint_dir=tmp_path)
            trainer.fit(*each, batches(dtype=dtype), step=mse)
    else:
        other.load_state_dict(optimizer.state_dict())
        other_model.load_state_dict(model.state_dict())
        if way == "pickle":
            other_model, other = pickle.loads(pickle.dumps((model, optimizer)))
        train(other_model, other, 3, 3)
    train(model, optimizer, 3, 3)
    assert_same(other_model.state_dict(), model.state_dict())
    assert_same(other.state_dict(), optimizer.state_dict())


KINDS = [partial(FusedAdamW, **each) for each in ({}, MOMENTS, NO_MASTERS, SMALLEST)]


@pytest.mark.parametrize("source", [*KINDS, torch.optim.AdamW])
@pytest.mark.parametrize("target", KINDS)
def test_state_loads_between_all_formats_and_is_rounded_to_nearest(source, target):
    model = small_model(BF16)
    train(model, saved := source(model.parameters()), 3)
    loaded = target(model.parameters())
    loaded.load_state_dict(saved.state_dict())
    for parameter in model.parameters():
        ours, theirs = loaded.state[parameter], saved.state[parameter]
        for name in ("exp_avg", "exp_avg_sq"):
            assert_same(ours[name], theirs[name].to(target.keywords.get("moment_dtype", FP32)))
        master = theirs.get("master_weight", parameter).float()
        assert_same(
            ours.get("master_weight"), None if "master_weights" in target.keywords else master
        )
    train(model, loaded, 1)
    assert loaded.state[model[0].bias]["step"] == 4


@pytest.mark.parametrize(
    ("dtype", "options", "version"),
    [(FP32, {}, None), (FP32, NO_MASTERS, None), (BF16, {}, 1)]
    + [(*each, 2) for each in FORMATS.values()],
)
def test_only_the_new_formats_have_the_new_version(dtype, options, version):
    (group,) = FusedAdamW([ones(dtype)], **options).state_dict()["param_groups"]
    assert group.get("master_weight_format") == version


def test_it_takes_12_bytes_a_parameter_and_a_load_makes_no_fp32_copy():
    count, saved = 1 << 16, FusedAdamW([ones(size=1 << 16)]).state_dict()
    FusedAdamW([ones()], **SMALLEST).step()  # Gets the self-check out of the way.
    with allocations() as sizes:
        model = nn.ParameterList([ones(size=count)])
        optimizer = FusedAdamW(model.parameters(), max_grad_norm=1, **SMALLEST)
        with EMA(model, optimizer=optimizer).fused_update():
            optimizer.step()
    assert sum(sizes) / count == pytest.approx(12, abs=0.01)
    with allocations() as sizes:
        optimizer.load_state_dict(saved)
    assert sum(sizes) / count == pytest.approx(4, abs=0.01)


@pytest.mark.parametrize("options", [NO_MASTERS, SMALLEST])
@pytest.mark.parametrize("dtypes", [(FP32, BF16), (BF16, FP32)])
def test_a_model_that_is_cast_is_stepped_as_if_it_had_been_built_so(options, dtypes):
    model = small_model(dtypes[0])
    train(model, optimizer := FusedAdamW(model.parameters(), **options), 2)
    twin, state = copy.deepcopy(model.to(dtypes[1])), copy.deepcopy(dict(optimizer.state))
    other = FusedAdamW(twin.parameters(), **options)
    other.load_state_dict(other.state_dict() | {"state": dict(enumerate(state.values()))})
    train(model, optimizer, 2)
    train(twin, other, 2)
    assert_same(model.state_dict(), twin.state_dict())


def test_wider_parameters_keep_moments_of_their_own_dtype():
    optimizer = FusedAdamW([parameter := ones(torch.float64)], **SMALLEST)
    with pytest.warns(FallbackWarning):
        optimizer.step()
    assert optimizer.state[parameter]["exp_avg"].dtype == torch.float64


def test_fp16_without_masters_is_refused_also_after_a_cast():
    model = small_model(FP16)
    with pytest.raises(ValueError, match="is for bf16"):
        FusedAdamW(model.parameters(), **NO_MASTERS)
    optimizer = FusedAdamW(model.bfloat16().parameters(), **NO_MASTERS)
    train(model, optimizer, 1)
    with pytest.raises(ValueError, match="is for bf16"):
        train(model.half(), optimizer, 1)


@pytest.mark.parametrize(
    "options", [{"moment_dtype": FP16}, {"moment_dtype": "bf16"}, {"master_weights": "no"}]
)
def test_bad_arguments(options):
    with pytest.raises((TypeError, ValueError), match=next(iter(options))):
        FusedAdamW([ones()], **options)
    with pytest.raises(ValueError, match="all groups together"):
        FusedAdamW([{"params": [ones()], **options}])


@pytest.mark.gpu
@each_format
def test_on_a_card_nothing_waits(dtype, options):
    model = small_model(dtype).cuda()
    optimizer = FusedAdamW(model.parameters(), max_grad_norm=1, skip_nonfinite=True, **options)
    ema, before = EMA(model, 0.5, optimizer=optimizer), copy.deepcopy(model)
    backward(model)
    with no_waiting(), ema.fused_update():
        optimizer.step()
    assert not torch.equal(model[0].weight, before[0].weight)
