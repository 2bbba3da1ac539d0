import collections
import dataclasses
import itertools
import types

import pytest
import torch

from corehooks import FunctionCallback, Trainer
from corehooks.callbacks import EMACallback, LowPrecisionCallback
from tests.helpers import MastersOnlySGD, assert_same, batches, mse, small_model

BF16 = torch.bfloat16


def test_nested_batches_are_cast_in_place():
    x, pair = torch.tensor(999.0), collections.namedtuple("Pair", "x label")
    frozen = dataclasses.make_dataclass("Frozen", ["x"], frozen=True)
    batch = {"a": [x, (x, {"t": x})], "b": pair(x, "text"), "c": frozen(x), "n": x.long(), "t": x}
    LowPrecisionCallback(exclude=["t"]).on_validation_step_start(small_model(BF16), batch)
    assert {t.dtype for t in (batch["a"][0], batch["a"][1][0], batch["b"].x, batch["c"].x)} == {
        BF16
    }
    assert [t.item() for t in (batch["t"], batch["a"][1][1]["t"], batch["n"], batch["b"].x)] == [
        *[999] * 3,
        1000,
    ]


@pytest.mark.parametrize(
    "make", [lambda x: x, lambda x: (x, 1), lambda x: types.MappingProxyType({0: x})]
)
def test_a_batch_that_cannot_be_changed_is_an_error(make):
    callback = LowPrecisionCallback(dtype="bf16")
    callback.on_training_step_start(small_model(), make(torch.ones(1, dtype=BF16)))
    with pytest.raises(TypeError, match="cannot be cast in place"):
        callback.on_training_step_start(small_model(), make(torch.ones(1)))


@pytest.mark.parametrize(
    ("given", "precision", "weights", "expected"),
    [
        (torch.float16, BF16, BF16, torch.float16),
        (None, torch.float16, BF16, torch.float16),
        (None, None, BF16, BF16),
        (None, None, torch.float32, torch.float64),
    ],
)
def test_where_the_dtype_comes_from(given, precision, weights, expected):
    model, batch = small_model(weights), types.SimpleNamespace(x=torch.ones(1).double())
    model.precision = precision
    LowPrecisionCallback(dtype=given).on_training_step_start(torch.compile(model), batch)
    assert batch.x.dtype == expected
    with pytest.raises(ValueError, match="dtype must be"):
        LowPrecisionCallback(dtype=torch.int8)


@pytest.mark.usefixtures("backend")
@pytest.mark.parametrize("order", list(itertools.permutations(range(3)))[::2])
def test_masters_are_copied_when_due_and_the_ema_follows_them_in_any_order(order):
    model, current = small_model(BF16), []
    optimizer = MastersOnlySGD(model.parameters())

    def master():
        return optimizer.param_groups_master[0]["params"][0]

    def is_current():
        current.append(torch.equal(model[0].weight, master().to(BF16)))

    callbacks = [
        EMACallback(0.0),
        LowPrecisionCallback(2),
        FunctionCallback(on_before_zero_grad=is_current),
    ]
    Trainer([callbacks[index] for index in order], max_iter=5).fit(
        model, optimizer, batches(), step=mse
    )
    is_current()
    assert current == [False, True, False, True, False, True]
    assert_same(callbacks[0].ema.model_state_dict()["0.weight"], master())


def test_containers_are_searched_and_only_current_masters_are_copied(launches):
    apex = type("FusedAdam", (MastersOnlySGD,), {"__module__": "apex.optimizers.fused_adam"})
    kinds = [MastersOnlySGD, apex, apex, MastersOnlySGD, MastersOnlySGD, MastersOnlySGD]
    dtypes = [BF16, torch.float16, *[BF16] * 4]
    params = [torch.nn.Parameter(torch.zeros(3, dtype=dtype)) for dtype in dtypes]
    optimizers = [kind([param]) for kind, param in zip(kinds, params, strict=True)]
    for optimizer, param in zip(optimizers[:-1], params, strict=False):  # The last has not stepped.
        param.grad = torch.ones_like(param)
        optimizer.step()
    optimizers[3].master_weights = False
    del optimizers[4].param_groups_master  # As in Transformer Engine.
    container = types.SimpleNamespace(optimizers=optimizers)
    LowPrecisionCallback(dtype=torch.float32).on_before_zero_grad(None, container, None)
    assert not launches
    LowPrecisionCallback(dtype=BF16).on_before_zero_grad(None, container, None)
    assert [bool(param.any()) for param in params] == [True, True, False, False, False, False]
    assert len(launches) == 2


def test_an_exclusion_that_names_nothing_gets_a_warning():
    callback = LowPrecisionCallback(dtype="bf16", exclude="timesteps")
    with pytest.warns(UserWarning, match="Did you mean 'timestep'"):
        callback.on_training_step_start(torch.nn.Linear(1, 1), {"timestep": torch.ones(1)})
