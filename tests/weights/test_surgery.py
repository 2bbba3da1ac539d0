"""Changes to a model that could hand a tensor the wrong average, or none."""

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, parametrize

from corehooks import EMA
from tests.helpers import assert_same, cloned, perturb, small_model

pytestmark = pytest.mark.usefixtures("backend")


def norm(value):
    layer = nn.BatchNorm1d(2)
    for tensor in layer.state_dict().values():
        tensor.fill_(value)
    return layer


@pytest.mark.parametrize("buffers", ["copy", "average"])
def test_averages_go_with_layers_that_shift(buffers):
    model = nn.Sequential(norm(1), norm(2))
    ema = EMA(model, 0.5, buffers)
    model.insert(1, norm(3))
    assert_same(ema.model_state_dict(), model.state_dict())
    del model[0]
    with pytest.warns(RuntimeWarning, match=r"lost.* 0\.weight"):
        ema.update()
    assert_same(ema.model_state_dict(), model.state_dict())


@pytest.mark.parametrize(
    "read",
    [EMA.model_state_dict, EMA.state_dict, EMA.copy_to, EMA.module, lambda e: e.swapped()(str)()],
)
@pytest.mark.parametrize("change", ["remove", "reparametrize"])
def test_an_average_is_not_read_once_its_layer_is_gone(read, change):
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    ema = EMA(model, 0.5)
    ema.update()
    if change == "remove":
        del model[1]
    else:
        nn.utils.parametrizations.weight_norm(model[1])
    for _ in range(2):  # A refusal forgets nothing.
        with pytest.raises(RuntimeError, match=r"1\.weight, so the average no longer fits"):
            read(ema)


def test_a_layer_that_is_inserted_between_tied_ones_starts_as_a_copy():
    tied = norm(1)
    ema = EMA(model := nn.Sequential(tied, tied), 0.5)
    model.insert(1, norm(3))
    assert_same(ema.model_state_dict(), model.state_dict())


def test_adding_or_removing_a_parametrization_starts_the_average_again():
    ema = EMA(model := nn.Linear(4, 4, bias=False), 0.5)
    for change in (parametrizations.orthogonal, parametrize.remove_parametrizations):
        change(model, "weight")
        with pytest.warns(RuntimeWarning, match="reparametrized .*weight"):
            ema.update()
        assert_same(ema.model_state_dict(), model.state_dict())


def assign(model, state):
    model.load_state_dict(state, assign=True)


def set_data(model, state):
    for name, parameter in model.named_parameters():
        parameter.data = state[name]


@pytest.mark.parametrize("share", [assign, set_data])
def test_weights_that_became_views_of_the_average_get_their_own_again(share):
    ema = EMA(model := small_model(), [0.9, 0.5])
    ema.update()
    share(model, ema.model_state_dict(1))
    ema.update()
    average = cloned(ema.model_state_dict(1))
    perturb(model)
    weights = cloned(model.state_dict())
    with ema.swapped(1):
        assert_same(dict(model.state_dict()), average)
    assert_same(dict(model.state_dict()), weights)


@pytest.mark.parametrize("use", ["update", "swap", "start"])
@pytest.mark.parametrize("bytes_left", [0, 4 * 300 * 300])
def test_freed_weights_are_an_error_and_not_a_crash(use, bytes_left):
    model = nn.Linear(300, 300, bias=False)
    model.weight.data = torch.ones(2, 300, 300)[1]
    ema = EMA(model, skip_nonfinite=True)
    model.weight.untyped_storage().resize_(bytes_left)
    uses = {"update": ema.update, "swap": ema.swapped().__enter__, "start": lambda: EMA(model)}
    with pytest.raises(ValueError, match="memory of weight has been freed"):
        uses[use]()
    assert (ema.state_dict()["averages"]["0"]["weight"] == 1).all()
