"""What callbacks get from a loop that has no scheduler or scaler."""

import pickle
from typing import Protocol

import pytest
import torch

from corehooks import CallbackGroup
from corehooks.testing import Recorder

HOOKS = ("on_before_optimizer_step", "on_before_zero_grad")


@pytest.fixture
def optimizer():
    return torch.optim.SGD(torch.nn.Linear(1, 1).parameters(), lr=0.25)


@pytest.mark.parametrize("pickled", [False, True])
def test_none_becomes_a_constant_schedule_and_a_disabled_scaler(optimizer, pickled):
    group = CallbackGroup([Recorder(*HOOKS)])
    group = pickle.loads(pickle.dumps(group)) if pickled else group
    group.on_before_optimizer_step(None, optimizer, None, None)
    group.on_before_zero_grad(None, optimizer, scheduler=None)
    (before,), (after,) = map(group["Recorder"].arguments_of, HOOKS)
    assert (before["grad_scaler"].is_enabled(), before["grad_scaler"].get_scale()) == (False, 1)
    for scheduler in (before["scheduler"], after["scheduler"]):
        assert isinstance(scheduler, torch.optim.lr_scheduler.LRScheduler)
        assert scheduler.get_last_lr() == [0.25]


def test_the_loops_own_are_passed_on(optimizer):
    scheduler, scaler = torch.optim.lr_scheduler.StepLR(optimizer, 1), torch.GradScaler("cpu")
    group = CallbackGroup([recorder := Recorder(*HOOKS)])
    group.on_before_optimizer_step(None, optimizer, scheduler, scaler)
    (given,) = recorder.arguments_of("on_before_optimizer_step")
    assert given["scheduler"] is scheduler
    assert given["grad_scaler"] is scaler


def test_a_hook_of_your_own_keeps_its_none():
    class Restarts(Protocol):
        def on_restart(self, scheduler): ...

    class Listens:
        def on_restart(self, scheduler):
            seen.append(scheduler)

    seen = []
    CallbackGroup([Listens()], hooks=Restarts).on_restart(None)
    assert seen == [None]


def test_an_error_still_names_the_callback_that_raised(optimizer):
    class Raises:
        def on_before_optimizer_step(self, *arguments):
            raise ValueError

    group = CallbackGroup({"a": Recorder(*HOOKS), "b": Raises(), "c": Recorder(*HOOKS)})
    with pytest.raises(ValueError) as caught:
        group.on_before_optimizer_step(None, optimizer, None, None)
    assert caught.value.__notes__ == ["Raised by callback 'b' in on_before_optimizer_step."]
