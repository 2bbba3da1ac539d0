"""An average counts the steps of its own weights."""

import math
from functools import partial

import pytest
import torch
from torch import nn

from corehooks import EMA, CallbackGroup, FusedAdamW, MasterWeightOptimizer
from corehooks.callbacks import EMACallback
from tests.helpers import assert_same, backward, small_model


def train_a_gan(kind, stack, zero_grad_hook_for_each):
    """Five steps of the critic to one of the generator. Returns the weights after their steps."""
    model = nn.ModuleDict({"G": nn.Linear(2, 2), "D": nn.Linear(2, 1)})
    optimizers = {name: kind(net.parameters(), lr=0.1) for name, net in model.items()}
    history = {name: [net.weight.detach().double()] for name, net in model.items()}
    group = CallbackGroup(stack)
    group.on_train_start(model)
    for batch in range(20):
        for name in "DG" if batch % 5 == 4 else "D":
            model.zero_grad()
            model["D"](model["G"](torch.randn(4, 2))).tanh().mean().backward()
            group.on_before_optimizer_step(model, optimizers[name], None, None, batch)
            optimizers[name].step()
            history[name].append(model[name].weight.detach().double())
            if zero_grad_hook_for_each:
                group.on_before_zero_grad(model, optimizers[name], None, batch)
        if not zero_grad_hook_for_each:
            group.on_before_zero_grad(model, optimizers["D"], None, batch)
    return history


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("kind", [torch.optim.SGD, FusedAdamW])
@pytest.mark.parametrize("hook_for_each", [False, True])
def test_each_network_of_a_gan_has_the_average_of_its_own_steps(kind, hook_for_each):
    averages = {"G": EMACallback(0.9, exclude="D"), "D": EMACallback(0.9, exclude="G")}
    history = train_a_gan(kind, averages, hook_for_each)
    assert [each.ema.num_updates for each in averages.values()] == [4, 20]
    for name, (expected, *weights) in history.items():
        for weight in weights:
            expected = expected.lerp(weight, 0.1)
        found = averages[name].ema.model_state_dict()[f"{name}.weight"]
        torch.testing.assert_close(found.double(), expected, rtol=0, atol=5e-7)


@pytest.mark.parametrize("hook_for_each", [False, True])
def test_one_average_over_both_networks_is_refused(hook_for_each):
    with pytest.raises(RuntimeError, match=r"take turns.*exclude="):
        train_a_gan(torch.optim.SGD, [EMACallback(0.9)], hook_for_each)


@pytest.mark.parametrize("first_is_fused", [False, True])
def test_a_fused_block_sees_every_optimizer_that_steps_in_it(first_is_fused):
    model = small_model(torch.bfloat16)
    ours = FusedAdamW(model[0].parameters(), lr=0.1)
    other = MasterWeightOptimizer(model[2].parameters(), torch.optim.SGD, lr=0.1)
    ema = EMA(model, 0.0, optimizer=ours)
    for step in range(2):
        backward(model, step)
        with ema.fused_update():
            for optimizer in (ours, other) if first_is_fused else (other, ours):
                optimizer.step()
        found = {name: each.bfloat16() for name, each in ema.model_state_dict().items()}
        assert_same(found, dict(model.state_dict()))


@pytest.mark.usefixtures("backend")
@pytest.mark.parametrize("order", ["GD", "DG"])
@pytest.mark.parametrize("hook_before_update", [False, True])
@pytest.mark.parametrize(
    "kind", [torch.optim.Adam, partial(torch.optim.Adam, fused=True), FusedAdamW]
)
def test_with_one_scaler_only_the_network_that_overflowed_skips(kind, hook_before_update, order):
    model = nn.ModuleDict({"G": nn.Linear(2, 2), "D": nn.Linear(2, 1)})
    optimizers = {name: kind(model[name].parameters()) for name in order}
    averages = {"G": EMACallback(0.9, exclude="D"), "D": EMACallback(0.9, exclude="G")}
    scaler, group = torch.amp.GradScaler(model["G"].weight.device.type), CallbackGroup(averages)
    group.on_train_start(model)
    for step in range(4):
        model.zero_grad()
        scaler.scale(model["D"](model["G"](torch.ones(2))).sum()).backward()
        model["D"].bias.grad *= math.inf if step == 1 else 1
        for optimizer in optimizers.values():
            group.on_before_optimizer_step(model, optimizer, None, scaler, step)
            scaler.step(optimizer)
            if hook_before_update:
                group.on_before_zero_grad(model, optimizer, None, step)
        scaler.update()
        if not hook_before_update:
            group.on_before_zero_grad(model, optimizer, None, step)
    assert [each.ema.num_updates for each in averages.values()] == [4, 3]


def test_a_critic_outside_of_the_model_does_not_count_even_if_it_steps_first():
    generator, critic, averaging = nn.Linear(2, 2), nn.Linear(2, 1), EMACallback()
    optimizers = [torch.optim.SGD(each.parameters()) for each in (critic, generator)]
    with CallbackGroup([averaging]) as group:
        group.on_train_start(generator)
        for optimizer in ([optimizers[0]] * 5 + [optimizers[1]]) * 4:
            critic(generator(torch.ones(2))).sum().backward()
            optimizer.step()
            group.on_before_zero_grad(generator, optimizer, None)
    assert averaging.ema.num_updates == 4
