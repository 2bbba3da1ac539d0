"""An EMA where no kernel can run."""

import math

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from corehooks import EMA
from tests.helpers import allocations, assert_same, perturb
from tests.weights.test_ema import CHANGES


@pytest.fixture(autouse=True)
def _foreach(monkeypatch):
    monkeypatch.setenv("COREHOOKS_BACKEND", "foreach")


class Calls(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.count += 1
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
        counts.append(calls.count)
    assert 0 < counts[0] == counts[1]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
def test_it_agrees_with_float64_and_its_temporaries_are_bounded(dtype):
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
