"""An EMA and FusedAdamW where no kernel can run."""

import copy
import math
from contextlib import nullcontext

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from corehooks import EMA, FusedAdamW
from corehooks.ops import _bundles, _plain
from tests.helpers import allocations, assert_same, no_waiting, perturb
from tests.weights.test_ema import CHANGES

pytestmark = pytest.mark.usefixtures("without_kernels")
FORMATS = {
    "fp32": (torch.float32, {}),
    "bf16": (torch.bfloat16, {}),
    "fp16": (torch.float16, {}),
    "bf16 moments": (torch.bfloat16, {"moment_dtype": torch.bfloat16}),
    "no masters": (torch.bfloat16, {"moment_dtype": torch.bfloat16, "master_weights": False}),
}


class Calls(TorchDispatchMode):
    def __init__(self):
        self.functions = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.functions.append(function)
        return function(*args, **kwargs or {})


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("buffers", ["copy", "average"])
def test_the_calls_do_not_grow_with_the_tensors(dtype, buffers):
    counts = []
    for layers in (3, 200):
        ema = EMA(
            nn.Sequential(*(nn.BatchNorm1d(8) for _ in range(layers))).to(dtype), 0.9, buffers
        )
        ema.update()
        with Calls() as calls:
            ema.update()
        counts.append(len(calls.functions))
    assert 0 < counts[0] == counts[1]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
def test_it_agrees_with_float64_and_its_temporaries_are_bounded(dtype, monkeypatch):
    if torch.get_default_device().type == "cuda":  # A card's bundle would hold this model whole.
        monkeypatch.setattr(_bundles, "bundle_size", lambda device: 1 << 17)
        monkeypatch.setattr(_plain, "piece_size", lambda device: 1 << 17)  # For float64.
    model, decays = nn.Sequential(nn.Linear(3000, 1000), nn.Linear(3, 3)).to(dtype), [0, 0.9, 1]
    ema, before = (
        EMA(model, decays),
        [p.detach().to(torch.float64, copy=True) for p in model.parameters()],
    )
    perturb(model)
    with allocations() as sizes:
        ema.update()
    assert sum(sizes) <= 4 << 20
    for index, decay in enumerate(decays):
        averages = ema.model_state_dict(index).values()
        for average, old, new in zip(averages, before, model.parameters(), strict=True):
            exact = old.lerp(new.detach().double(), 1 - decay)
            torch.testing.assert_close(average.double(), exact, rtol=3e-7, atol=3e-8)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("masked", ["from the start", "later"])
@pytest.mark.parametrize("read", ["swap", "state"])
def test_masks_keep_their_infinities(dtype, masked, read):
    model = nn.Linear(2, 2).to(dtype)
    model.register_buffer("mask", torch.zeros(2, dtype=dtype))
    ema = EMA(model, 0.9, "average") if masked == "later" else None
    model.bias.data[0] = model.mask[0] = -math.inf
    ema = ema or EMA(model, 0.9, "average")
    for _ in range(3):
        ema.update()
    if read == "swap":
        with ema.swapped():
            assert model.bias[0] == model.mask[0] == -math.inf
    else:
        assert ema.model_state_dict()["bias"][0] == ema.model_state_dict()["mask"][0] == -math.inf
    model.bias.data[0] = model.mask[0] = 3
    ema.update()
    assert ema.model_state_dict()["bias"][0] == ema.model_state_dict()["mask"][0] == 3


@pytest.mark.parametrize("change", CHANGES)
def test_the_average_follows_the_live_weights(change):
    ema = EMA(model := nn.Sequential(nn.Conv2d(3, 3, 2)), 0)
    ema.update()
    CHANGES[change](model)
    perturb(model)
    ema.update()
    assert_same(dict(ema.model_state_dict()), {k: v.float() for k, v in model.state_dict().items()})


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.complex64])
@pytest.mark.parametrize("size", [8, 1 << 15, (1 << 20) + 8])
def test_a_nan_stays_out_of_the_average_at_any_size(dtype, size):
    model = nn.ParameterList([torch.zeros(size, dtype=dtype) for _ in range(2)])
    ema = EMA(model, 0.5)
    for parameter in model:
        parameter.data.fill_(4)
    ema.update()
    model[1].data[-1] = math.nan
    ema.update()
    averages = torch.cat(list(ema.model_state_dict().values()))
    assert (averages[:-1] == 3).all()
    assert averages[-1] == 2


class Training:
    """Tensors of many sizes and two layouts, in two groups, with two averages."""

    def __init__(self, dtype, options, shapes=((3, 40), (7,), (), (2, 3, 2, 2), (0,), (50,), (9,))):
        torch.manual_seed(0)
        self.model = nn.ParameterList(torch.randn(shape).to(dtype) for shape in shapes)
        self.model.to(memory_format=torch.channels_last)
        groups = [{"params": self.model[::2]}, {"params": self.model[1::2], "lr": 0.02}]
        self.optimizer = FusedAdamW(groups, 0.01, weight_decay=0.3, max_grad_norm=1, **options)
        self.ema = EMA(self.model, [0.9, 0.3], optimizer=self.optimizer)

    def give_gradients(self):
        for parameter in self.model:
            parameter.grad = torch.randn_like(parameter)

    def step(self):
        with self.ema.fused_update():
            self.optimizer.step()

    def state(self):
        averages = self.ema.state_dict()["averages"]
        return copy.deepcopy([[*self.model], self.optimizer.state_dict()["state"], averages])


@pytest.mark.parametrize("size", [64, 1 << 19], ids=["cut", "gathered"])
@pytest.mark.parametrize("form", FORMATS)
def test_steps_agree_with_the_reference_but_for_rounding(monkeypatch, form, size):
    def train():
        training = Training(*FORMATS[form])
        for index in range(4):
            training.give_gradients()
            if index == 2:
                training.model[0].data[0] = 3  # Its master is now stale.
                training.model[5].data[0] = -math.inf
            gradients = [parameter.grad.clone() for parameter in training.model]
            training.step()
            assert_same([parameter.grad for parameter in training.model], gradients)
        return training.state()

    with monkeypatch.context() as patch:
        patch.setenv("COREHOOKS_BACKEND", "reference")
        expected = train()
    monkeypatch.setattr(_bundles, "bundle_size", lambda device: size)
    monkeypatch.delattr(_plain, "run")
    # Far less than a place of bf16, so the random bits are the kernels' too.
    torch.testing.assert_close(train(), expected, rtol=1e-5, atol=1e-7)


@pytest.mark.parametrize("form", FORMATS)
def test_a_skipped_step_moves_nothing_and_waits_for_nothing(form):
    training = Training(*FORMATS[form])
    for _ in range(2):
        training.give_gradients()
        training.step()
    before = training.state()
    training.model[1].grad[0] = math.nan
    with no_waiting() if training.model[0].is_cuda else nullcontext():
        training.step()
    assert_same(training.state(), before)
    assert training.optimizer.skipped_steps == 1


@pytest.mark.parametrize("form", FORMATS)
def test_a_step_calls_torchs_fused_adamw_once_for_each_group(form):
    training = Training(*FORMATS[form], shapes=[(8,)] * 200)
    training.give_gradients()
    training.step()
    with Calls() as calls:
        training.step()
    assert calls.functions.count(torch.ops.aten._fused_adamw_.default) == 2


def test_the_temporaries_of_a_step_do_not_grow_with_the_tensors(monkeypatch):
    monkeypatch.setattr(_bundles, "bundle_size", lambda device: 1 << 12)
    training = Training(*FORMATS["no masters"], shapes=[(1 << 17,)] * 2)
    training.give_gradients()
    training.optimizer.state_dict()  # Makes the state.
    with allocations() as sizes:
        training.step()
    assert max(sizes, default=0) <= 4 << 12


def test_a_step_refuses_memory_that_was_freed_since_the_last():
    training = Training(*FORMATS["bf16"])
    for _ in range(3):
        training.give_gradients()
        training.step()
    training.optimizer.state[training.model[0]]["exp_avg"].untyped_storage().resize_(0)
    with pytest.raises(ValueError, match="has been freed"):
        training.step()
