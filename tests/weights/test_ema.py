"""The averages' values, and how they follow a model that changes."""

import copy
import math
import pickle
from contextlib import nullcontext

import pytest
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.nn.utils import prune

from corehooks import (
    EMA,
    PowerDecay,
)
from corehooks.ema._update import UpdatePlan as AveragePlan
from corehooks.ops import _validate
from tests.helpers import (
    allocations,
    assert_same,
    backward,
    cloned,
    falls_back,
    perturb,
    sgd,
    small_model,
)

pytestmark = pytest.mark.usefixtures("backend")


def filled(model, value):
    for parameter in model.parameters():
        parameter.data.fill_(value)
    return model


def values(ema, index=0):
    return {name: value.flatten()[0].item() for name, value in ema.model_state_dict(index).items()}


def test_a_bf16_weight_is_averaged_in_fp32():
    model = filled(nn.Linear(3, 3, bias=False).bfloat16(), 1)
    ema = EMA(model, 0.9999)
    filled(model, 2)
    for _ in range(2000):
        ema.update()
    assert values(ema)["weight"] == pytest.approx(1.1813, abs=1e-4)
    assert ema.num_updates == 2000


def test_fp64_weights_get_fp64_averages(backend):
    model = filled(nn.Linear(3, 3, bias=False).double(), 0)
    ema = EMA(model, 0.9)
    filled(model, 1)
    with falls_back(backend, "float64"):
        ema.update()
    assert values(ema)["weight"] == 1 - 0.9


def test_constant_weights_do_not_drift():
    model = nn.Linear(9, 9, bias=False)
    ema = EMA(model, 0.9999)
    for _ in range(2000):
        ema.update()
    assert_same(ema.model_state_dict(), model.state_dict())


def test_the_limit_of_fp32_and_its_cure():
    model = filled(nn.Linear(1, 1, bias=False), 1)
    every_step, seldom = EMA(model, 0.999999), EMA(model, 0.999999)
    filled(model, 1.05)
    for _ in range(100):
        every_step.update()
    seldom.update(steps=100)
    assert values(every_step)["weight"] == 1
    assert values(seldom)["weight"] == pytest.approx(1 + 0.05e-4, abs=2**-24)


def test_several_averages_match_a_float64_replay():
    model, decays = small_model(), [0.5, PowerDecay(0.1), lambda t: 1 / t, 0.9, 0.99]
    ema = EMA(model, decays)
    replays = [model[0].weight.detach().double() for _ in decays]
    for t in range(1, 20):
        perturb(model, 0.1)
        ema.update()
        for replay, decay in zip(replays, decays, strict=True):
            replay.lerp_(
                model[0].weight.detach().double(), 1 - (decay(t) if callable(decay) else decay)
            )
    for index, replay in enumerate(replays):
        torch.testing.assert_close(ema.model_state_dict(index)["0.weight"], replay.float())
    with pytest.raises(IndexError, match="keeps 5"):
        ema.model_state_dict(5)


def test_a_schedule_that_goes_wrong_changes_nothing():
    model = filled(nn.Linear(1, 1), 0)
    ema = EMA(model, [0.5, lambda t: 1.5])
    filled(model, 1)
    with pytest.raises(ValueError, match="decay for step 1 must lie in"):
        ema.update()
    assert (ema.num_updates, ema.state_dict()["averages"]["0"]["weight"].item()) == (0, 0)


def test_a_tied_weight_is_updated_and_stored_once_and_exported_twice():
    model = nn.Sequential(nn.Linear(2, 2, bias=False), nn.Linear(2, 2, bias=False))
    model[1].weight = model[0].weight
    ema = EMA(filled(model, 0), 0.9)
    filled(model, 1)
    ema.update()
    assert values(ema) == pytest.approx({"0.weight": 0.1, "1.weight": 0.1})
    assert list(ema.state_dict()["averages"]["0"]) == ["0.weight"]
    model[1].weight = nn.Parameter(torch.full((2, 2), 2.0))
    ema.update()
    assert values(ema) == pytest.approx({"0.weight": 0.19, "1.weight": 0.29})


@pytest.mark.parametrize(("mode", "mean"), [("copy", 4), ("average", 2)])
def test_buffers(mode, mean):
    model = nn.Linear(1, 1)
    model.register_buffer("mean", torch.zeros(2))
    model.register_buffer("count", torch.tensor(0))
    model.register_buffer("flag", torch.tensor(False))
    model.register_buffer("mask", torch.tensor([-math.inf, 0, math.inf]))
    model.register_buffer("cache", torch.zeros(1), persistent=False)
    model.register_buffer("late", None)
    ema = EMA(model, 0.5, buffers=mode)
    model.mean = model.mean + 4  # Rebound, as a forward pass may.
    model.count += 2**53 + 1
    model.flag.fill_(True)
    model.cache += 1
    ema.update()
    state = ema.model_state_dict()
    assert (state["mean"].tolist(), state["count"].item()) == ([mean] * 2, 2**53 + 1)
    assert (state["flag"].item(), state["mask"].tolist()) == (True, [-math.inf, 0, math.inf])
    with ema.swapped():
        assert model.cache.item() == 1
    model.late = torch.ones(1)
    ema.update()
    model.late = torch.zeros(1)
    assert values(ema)["late"] == 1


def test_frozen_parameters_cost_nothing_until_they_thaw():
    model = filled(small_model(), 0)
    model[0].requires_grad_(False)
    ema = EMA(model, 0.5)
    assert list(ema.state_dict()["averages"]["0"]) == ["2.weight", "2.bias"]
    assert ema.model_state_dict()["0.weight"].data_ptr() == model[0].weight.data_ptr()
    model[0].requires_grad_(True)
    ema.update()
    filled(model, 1).requires_grad_(False)
    ema.update()
    assert set(values(ema).values()) == {0.5}


@pytest.mark.parametrize(
    ("exclude", "left"),
    [("0", ["2.weight", "2.bias"]), (["*.bias"], ["0.weight", "2.weight"])],
)
def test_exclude(exclude, left):
    model = filled(small_model(), 0)
    ema = EMA(model, 0.5, exclude=exclude)
    filled(model, 1)
    ema.update()
    assert [name for name, value in values(ema).items() if value == 0.5] == left
    with pytest.raises(ValueError, match=r"'0\.wieght'.*Did you mean '0\.weight'"):
        EMA(model, exclude=["0.wieght"])


def rebind_data(model):
    for parameter in model.parameters():
        parameter.data = parameter.data.clone()


def swap_tensors(model):
    torch.utils.swap_tensors(model[0].weight, nn.Parameter(model[0].weight.detach().half()))


CHANGES = {
    "cast": lambda model: model.bfloat16(),
    "data": rebind_data,
    "assign": lambda model: model.load_state_dict(cloned(model.state_dict()), assign=True),
    "channels_last": lambda model: model.to(memory_format=torch.channels_last),
    "shared_memory": lambda model: model.share_memory(),
    "swap_tensors": swap_tensors,
    "new_layer": lambda model: model.__setitem__(0, nn.Conv2d(3, 3, 2)),
    "transposed": lambda model: setattr(
        model[0].weight, "data", model[0].weight.data.transpose(0, 1)
    ),
}


@pytest.mark.parametrize("change", CHANGES)
def test_the_average_follows_the_live_weights(change):
    model = nn.Sequential(nn.Conv2d(3, 3, 2))
    ema = EMA(model, 0.5)
    ema.update()
    before = cloned(ema.model_state_dict())
    CHANGES[change](model)
    perturb(model)
    ema.update()
    expected = {k: before[k] - 0.5 * (before[k] - v.float()) for k, v in model.state_dict().items()}
    assert_same(dict(ema.model_state_dict()), expected)


def test_an_exported_average_may_move_to_shared_memory():
    model = filled(small_model(), 0)
    ema = EMA(model, 0.5)
    ema.update()
    view = ema.model_state_dict()["0.weight"].share_memory_()
    filled(model, 1)
    ema.update()
    assert (view == 0.5).all()


def test_layers_are_added_removed_and_resized_by_name():
    model = filled(nn.ModuleDict({name: nn.Linear(2, 2, bias=False) for name in "abc"}), 0)
    ema = EMA(model, 0.5)
    del model["a"]
    model["b"], model["d"] = nn.Linear(2, 3, bias=False), nn.Linear(2, 2, bias=False)
    filled(model, 1)
    with pytest.warns(
        RuntimeWarning, match=r"lost, resized or reparametrized a\.weight, b\.weight"
    ):
        ema.update()
    assert values(ema) == {"b.weight": 1, "c.weight": 0.5, "d.weight": 1}


def test_a_renamed_parameter_keeps_its_history():
    model = filled(nn.Linear(2, 2, bias=False), 0)
    ema = EMA(model, 0.5)
    prune.identity(filled(model, 1), "weight")
    ema.update()
    assert values(ema)["weight_orig"] == 0.5


def test_state_dict_hooks_work_on_the_average():
    def split(module, state, prefix, metadata):
        state["q"], state["k"] = state.pop("weight").chunk(2)

    model = filled(nn.Linear(2, 2, bias=False), 0)
    model.register_state_dict_post_hook(split)
    ema, weight = EMA(model, 0.5), model.weight
    filled(model, 1)
    ema.update()
    assert values(ema) == {"q": 0.5, "k": 0.5}
    assert model.weight is weight


def test_averages_stay_where_they_are_however_the_device_is_spelled(backend):
    ema = EMA(small_model(), device="cuda" if backend == "cuda" else "cpu:0")
    first, second = (ema.model_state_dict()["0.weight"] for _ in range(2))
    assert first.data_ptr() == second.data_ptr()


def test_a_model_that_is_built_on_the_meta_device():
    model = nn.Linear(2, 2, device="meta")
    ema = EMA(model, 0.5)
    filled(model.to_empty(device=torch.get_default_device()), 3)
    ema.update()
    assert values(ema) == {"weight": 3, "bias": 3}
    with pytest.raises(ValueError, match="weight is not initialised"):
        EMA(nn.LazyLinear(2))


def wrap(model):
    model[0] = checkpoint_wrapper(model[0])
    model[2] = torch.compile(model[2], backend="eager")
    return torch.compile(nn.DataParallel(model), backend="eager")


@pytest.mark.parametrize("when", ["before", "after"])
def test_wrappers_do_not_change_names(when):
    model = small_model()
    ema = EMA(wrap(model) if when == "before" else model, 0.5)
    if when == "after":
        wrap(model)
    perturb(model)
    ema.update()
    plain = EMA(small_model(), 0.5)
    plain.load_state_dict(ema.state_dict())
    assert_same(plain.state_dict(), ema.state_dict())
    model.load_state_dict(ema.model_state_dict(), strict=True)
    assert_same(list(model.parameters()), list(plain.model_state_dict().values()))


@pytest.mark.parametrize("poison", [math.nan, math.inf])
def test_a_nonfinite_update_is_skipped_whole_and_reported(poison):
    model = filled(small_model(), 0)
    model.register_buffer("mask", torch.tensor(-math.inf))
    ema = EMA(model, 0.5, skip_nonfinite=True)
    before = copy.deepcopy(ema.state_dict())
    filled(model, 3e38)[2].weight.data[0, 3] = poison
    with pytest.warns(RuntimeWarning, match="update 1 was skipped"):
        assert ema.update() is False
    assert_same(ema.state_dict(), before)
    filled(model, 3e38)
    assert ema.update() is True


@pytest.mark.parametrize("buffers", ["copy", "average"])
def test_an_update_allocates_and_plans_nothing_even_after_a_swap_and_a_save(monkeypatch, buffers):
    model = nn.Sequential(nn.Linear(600, 600), nn.BatchNorm1d(600)).bfloat16()
    ema = EMA(model, [0.9, PowerDecay(0.1)], buffers)
    ema.update()
    with allocations() as first, ema.swapped():
        pass
    ema.state_dict()
    monkeypatch.setattr(AveragePlan, "__init__", None)
    with allocations() as steady:
        ema.update()
    assert first
    assert steady == []


@pytest.mark.parametrize(
    "mode", [torch.no_grad, torch.inference_mode, lambda: torch.autocast("cpu")]
)
def test_no_mode_sends_a_steady_update_down_the_slow_path(monkeypatch, backend, mode):
    model = filled(nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2)), 0)
    ema = EMA(model, 0.5)
    ema.update()
    monkeypatch.setattr(AveragePlan, "__init__", None)
    average = ema.model_state_dict()["0.weight"]
    if backend != "reference":
        monkeypatch.delattr(_validate, "check_memory")
    filled(model, 1)
    with mode():
        ema.update()
    assert average.tolist() == [[0.5] * 2] * 2


def test_a_weight_that_becomes_a_lazily_negated_view(backend):
    model = filled(nn.Linear(1, 1, bias=False), 0)
    ema = EMA(model, 0.5)
    ema.update()
    model.weight.data = torch.ones(1, 1)._neg_view()
    with falls_back(backend, "lazy views"):
        ema.update()
    assert values(ema) == {"weight": -0.5}


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_a_scripted_model():
    model = torch.jit.script(filled(small_model(), 0))
    ema = EMA(model, 0.5)
    filled(model, 1)
    ema.update()
    ema.update()
    assert set(values(ema).values()) == {0.75}


@pytest.mark.parametrize(
    "duplicate", [copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value))]
)
def test_a_copy_follows_the_copied_model(duplicate):
    model = filled(small_model(), 0)
    ema = EMA(model, 0.5)
    ema.update()
    other_model, other = duplicate((model, ema))
    filled(other_model, 1)
    other.update()
    assert (set(values(other).values()), set(values(ema).values())) == ({0.5}, {0})


def test_averages_on_the_cpu():
    model = filled(small_model(torch.bfloat16), 0)
    ema = EMA(model, 0.5, device="cpu")
    filled(model, 1)
    ema.update()
    assert all(value.is_cpu and (value == 0.5).all() for value in ema.model_state_dict().values())
    with ema.swapped():
        assert (model[0].weight == 0.5).all()
    assert (model[0].weight == 1).all()


@pytest.mark.gpu
def test_capture_is_refused(monkeypatch):
    ema = EMA(small_model().cuda())
    ema.update()
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
    with pytest.raises(RuntimeError, match="freeze its schedule"):
        ema.update()
    assert ema.num_updates == 1


@pytest.mark.parametrize("into_another", [False, True])
def test_copying_an_average_that_was_never_updated_is_refused(into_another):
    ema = EMA(model := small_model(), 0.5)
    ema.copy_to()  # Nothing has moved, so nothing is lost.
    perturb(model)
    target = small_model() if into_another else model
    before = cloned(target.state_dict())
    with pytest.raises(RuntimeError, match=r"never updated.*Call update\(\)"):
        ema.copy_to(target)
    assert_same(target.state_dict(), before)
    ema.load_average(other := small_model())
    ema.copy_to(target)
    assert_same(target.state_dict(), other.state_dict())


def test_an_average_that_was_never_updated_reads_as_the_models_own_weights():
    ema = EMA(model := small_model())
    perturb(model)
    own = copy.deepcopy(model.state_dict())
    assert_same(ema.model_state_dict(), own)
    with ema.swapped():
        assert_same(model.state_dict(), own)
        perturb(model)
    assert_same(model.state_dict(), own)
    for use in (EMA.module, EMA.copy_to):
        with pytest.raises(RuntimeError, match="never updated"):
            use(ema)


@pytest.mark.parametrize("norm", [nn.utils.spectral_norm, nn.utils.parametrizations.spectral_norm])
def test_spectral_norms_vectors_are_copied_and_stay_of_length_one(norm):
    model = nn.Sequential(norm(nn.Linear(4, 4)), nn.BatchNorm1d(4))
    ema = EMA(model, 0.5, buffers="average")
    for _ in range(5):
        perturb(model)
        model(torch.randn(8, 4))
        ema.update()
    average, live = ema.model_state_dict(), model.state_dict()
    same = [name[-2:] for name, t in live.items() if t.ndim and torch.equal(t, average[name])]
    assert same == ["_u", "_v"]


def test_a_frozen_parameter_may_change_and_is_left_alone():
    model = filled(small_model(), 0)
    model[0].requires_grad_(False)
    ema = EMA(model, 0.5)
    for step in range(1, 6):
        model[0].weight.fill_(step)
        ema.update()
    assert values(ema)["0.weight"] == 5
    with pytest.raises(RuntimeError, match="no parameter to average"):
        EMA(model, exclude="2").update()


@pytest.mark.parametrize("update_before_zero_grad", [False, True])
def test_weights_that_require_gradients_only_in_their_backward_pass(update_before_zero_grad):
    model = small_model().requires_grad_(False)
    optimizer, ema = sgd(model), EMA(model, 0.9)
    expected = None
    refusal = pytest.raises(RuntimeError, match=r"no parameter to average.*before zero_grad")
    with nullcontext() if update_before_zero_grad else refusal:
        for step in range(6):
            backward(model.requires_grad_(True), step)
            model.requires_grad_(False)
            optimizer.step()
            if not update_before_zero_grad:
                optimizer.zero_grad()
            ema.update()
            optimizer.zero_grad()
            weight = model[0].weight.clone()
            expected = weight if expected is None else expected.lerp(weight, 0.1)
    if update_before_zero_grad:
        torch.testing.assert_close(ema.model_state_dict()["0.weight"], expected)


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_a_scripted_model_with_buffers_gets_its_own_back():
    ema = EMA(model := torch.jit.script(nn.BatchNorm1d(4)))
    ema.update()
    model.running_mean.fill_(3)
    with ema.swapped():
        assert model.running_mean[0] == 0
    assert model.running_mean[0] == 3
