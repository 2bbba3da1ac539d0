"""A loop of one's own must fire the hooks that the built-ins need."""

import pytest
import torch

from corehooks import CallbackGroup, callbacks
from tests.helpers import backward, sgd, small_model

NEEDS = {
    "clip": (lambda: callbacks.GradClipCallback(1), "on_before_optimizer_step", 0),
    "norms": (callbacks.NormMonitorCallback, "on_before_optimizer_step", 0),
    "ema": (callbacks.EMACallback, "on_before_zero_grad", 0),
    "cast": (callbacks.LowPrecisionCallback, "on_training_step_start", 0),
    "clock": (lambda: callbacks.ClockCallback(stop_after=1e6), "on_training_step_end", 1),
}


def loop(callback, without, steps):
    model = small_model()
    optimizer = sgd(model)
    with CallbackGroup([callback]) as group:
        group.on_train_start(model, 0)
        for step in range(3):
            steps.append(step)
            backward(model)
            for hook, arguments in {
                "on_training_step_start": ({}, step),
                "on_before_optimizer_step": (optimizer, None, None, step),
                "on_before_zero_grad": (optimizer, None, step),
                "on_training_step_end": ({}, {}, torch.zeros(()), step + 1),
            }.items():
                if hook != without:
                    getattr(group, hook)(model, *arguments)


@pytest.mark.parametrize("name", NEEDS)
def test_a_hook_that_is_passed_over_is_named_as_soon_as_that_shows(name):
    make, hook, step = NEEDS[name]
    loop(make(), None, steps := [])
    with pytest.raises(RuntimeError, match=f"does not fire {hook}, without which"):
        loop(make(), hook, steps := [])
    assert steps[-1] == step
