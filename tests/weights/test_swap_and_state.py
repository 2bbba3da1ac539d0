import copy
import io

import pytest
import torch
from torch import nn

from corehooks import EMA
from tests.helpers import allocations, assert_same, cloned, perturb, small_model

pytestmark = pytest.mark.usefixtures("backend")


def trained(dtype=torch.float32, decay=(0.5, 0.9)):
    model = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8)).to(dtype)
    ema = EMA(model, decay)
    for _ in range(2):
        perturb(model)
        model(torch.randn(3, 4, dtype=dtype))
        ema.update()
    return model, ema


def rounded(state, like):
    return {name: state[name].to(value.dtype, copy=True) for name, value in like.items()}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_nested_swaps_and_an_exception_lose_nothing(dtype):
    model, ema = trained(dtype)
    raw, state = cloned(model.state_dict()), copy.deepcopy(ema.state_dict())
    first, second = (rounded(ema.model_state_dict(index), raw) for index in (0, 1))
    addresses = [parameter.data_ptr() for parameter in model.parameters()]
    with pytest.raises(KeyboardInterrupt), ema.swapped():
        with ema.swapped(1):
            with ema.swapped(1):
                assert_same(model.state_dict(), second)
            assert_same(model.state_dict(), second)
        assert_same(model.state_dict(), first)
        assert addresses == [parameter.data_ptr() for parameter in model.parameters()]
        model(torch.randn(3, 4, dtype=dtype))
        model[1].running_var = model[1].running_var + 1
        raise KeyboardInterrupt
    assert_same(model.state_dict(), raw)
    assert_same(ema.state_dict(), state)


def test_updates_and_saves_inside_a_swap_are_refused():
    _, ema = trained()
    state = copy.deepcopy(ema.state_dict())
    actions = [ema.update, ema.state_dict, lambda: ema.load_state_dict(state)]
    with ema.swapped():
        for action in (*actions, lambda: copy.deepcopy(ema)):
            with pytest.raises(RuntimeError, match=r"refused inside swapped\(\)"):
                action()
    assert_same(ema.state_dict(), state)


def test_a_swap_inside_autocast_is_seen():
    model, ema = trained()
    x, layer = torch.randn(2, 4), model[0]
    with torch.autocast(x.device.type, torch.bfloat16):
        raw = layer(x)
        with ema.swapped():
            averaged = layer(x)
        assert_same(layer(x), raw)
    assert not torch.equal(raw, averaged)


def test_a_swap_inside_inference_mode_leaves_training_possible():
    model, ema = trained()
    with torch.inference_mode():
        model.register_buffer("made_here", torch.ones(2))
        model.register_buffer("expanded", torch.ones(1).expand(3))
        with ema.swapped():
            model(torch.randn(3, 4))
    model(torch.randn(3, 4)).sum().backward()
    assert ema.update()


def test_a_swap_between_forward_and_backward_is_noticed():
    model, ema = trained()
    loss = model[0].weight.square().sum()
    with ema.swapped(), pytest.raises(RuntimeError, match="inplace"):
        loss.backward()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_swap_takes_the_memory_of_one_backup(backend, dtype):
    model = nn.Linear(1000, 1000).to(dtype)
    ema = EMA(model)
    ema.update()
    with ema.swapped():  # Without a kernel, this sets scratch memory of a fixed size aside.
        pass
    with allocations() as sizes, ema.swapped(backup_device="cpu"):
        pass
    assert sum(sizes) == sum(parameter.nbytes for parameter in model.parameters())


def test_fp32_state_beside_a_bf16_model_is_kept_whole():
    file = io.BytesIO()
    torch.save(trained()[1].state_dict(), file)
    file.seek(0)
    state = torch.load(file, weights_only=True)
    _, ema = trained(torch.bfloat16)
    ema.update()
    ema.load_state_dict(state)
    assert_same(ema.state_dict(), state)
    ema.update()
    assert not torch.equal(ema.model_state_dict()["0.bias"], state["averages"]["0"]["0.bias"])


def test_state_for_a_parameter_that_is_frozen_for_now_is_kept():
    state = EMA(small_model(), 0.5).state_dict()
    ema = EMA(small_model().requires_grad_(False), 0.5)
    ema.load_state_dict({key: value for key, value in state.items() if value != {}})
    assert_same(ema.state_dict(), state)


def test_state_that_does_not_fit_is_listed_and_none_of_it_loads():
    _, ema = trained()
    before, state = copy.deepcopy(ema.state_dict()), trained()[1].state_dict()
    second = state["averages"]["1"]
    second["0.gain"], second["1.bias"] = second.pop("0.bias"), torch.zeros(1)
    with pytest.raises(ValueError, match=r"(?s)state: 0.bias.*0.gain.*1.bias \(saved \(1,\)"):
        ema.load_state_dict(state)
    others = {
        "holds 1 averages": trained(decay=0.5)[1].state_dict(),
        "Upgrade corehooks": {**before, "version": 2},
        "no 'version'": ema.model_state_dict(),
    }
    for message, other in others.items():
        with pytest.raises(ValueError, match=message):
            ema.load_state_dict(other)
    assert_same(ema.state_dict(), before)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_swap_ends_the_later_swaps_of_its_weights(dtype):
    model, first = trained(dtype)
    second = EMA(model)
    perturb(model)
    raw, states = (
        cloned(model.state_dict()),
        copy.deepcopy([first.state_dict(), second.state_dict()]),
    )
    outer, inner = first.swapped(), second.swapped()
    outer.__enter__()
    with pytest.raises(RuntimeError, match="refused inside"):
        second.update()
    inner.__enter__()
    outer.__exit__(None, None, None)
    assert_same(model.state_dict(), raw)
    inner.__exit__(None, None, None)
    assert_same([model.state_dict(), first.state_dict(), second.state_dict()], [raw, *states])


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_an_average_that_a_distributed_load_leaves_out_is_an_error(tmp_path):
    import torch.distributed.checkpoint as dcp

    dcp.save({"ema": EMA(model := small_model())}, checkpoint_id=tmp_path)
    model[0].bias.requires_grad_(False)
    with pytest.raises(ValueError, match=r"no average of 0\.bias"):
        dcp.load({"ema": EMA(model)}, checkpoint_id=tmp_path)


@pytest.mark.parametrize("cast", [torch.bfloat16, torch.float64])
def test_a_cast_inside_the_block_does_not_round_the_average(cast):
    model, ema = trained()
    raw, state = cloned(model.state_dict()), copy.deepcopy(ema.state_dict()["averages"])
    with ema.swapped():
        model.to(cast)
    assert_same(dict(model.state_dict()), rounded(raw, model.state_dict()))
    assert model[1].running_mean.dtype == cast
    assert_same(ema.model_state_dict()["0.weight"].float(), state["0"]["0.weight"])


def test_a_swap_serves_as_a_decorator():
    model, ema = trained()
    read = ema.swapped()(lambda: model[0].weight.detach().clone())
    assert_same([read(), read()], [ema.model_state_dict()["0.weight"]] * 2)
