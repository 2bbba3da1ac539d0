"""What a loop that fires the hooks by hand is told."""

import pytest
import torch

from corehooks import CallbackGroup, FunctionCallback
from corehooks._torch import collectives
from corehooks.callbacks import EMACallback
from tests.helpers import batches, mse, sgd, small_model

pytestmark = pytest.mark.filterwarnings("error")


def train(*callbacks, start=0, steps=3, optimizers=1, fires_backward=False, polls=False):
    optimizer = sgd(model := small_model())
    with CallbackGroup(callbacks) as group:
        group.on_train_start(model, start)
        for iteration, batch in enumerate(batches(steps), start):
            for turn in range(optimizers):
                (loss := mse(model, batch)).backward()
                if fires_backward and turn == optimizers - 1:
                    group.on_after_backward(model, iteration)
                group.on_before_optimizer_step(model, optimizer, None, None, iteration)
                optimizer.step()
                group.on_before_zero_grad(model, optimizer, None, iteration)
                optimizer.zero_grad()
            group.on_training_step_end(model, batch, {}, loss, iteration + 1)
            if polls:
                group.run.poll()
        group.on_train_end(model, start + steps)


class Masking:
    def on_after_backward(self, model, iteration=0): ...


@pytest.mark.parametrize("steps", [1, 4])
def test_a_hook_that_is_never_fired_is_named_once(steps):
    with pytest.warns(UserWarning, match="does not fire on_after_backward.*'Masking'") as caught:
        train(Masking(), steps=steps)
    assert len(caught) == 1


@pytest.mark.parametrize("optimizers", [1, 2])
def test_a_hook_that_is_fired_at_any_point_of_a_step_is_not(optimizers):
    calls = []
    counting = FunctionCallback(on_after_backward=lambda: calls.append(1))
    train(counting, optimizers=optimizers, fires_backward=True)
    assert len(calls) == 3


@pytest.mark.parametrize("at", [{2}, {1, 2, 3}])
def test_a_request_that_nobody_polls_is_reported_once(at):
    def ask(iteration, run):
        if iteration in at:
            run.request_checkpoint()

    with pytest.warns(UserWarning, match=r"never calls run\.poll") as caught:
        train(FunctionCallback(on_training_step_end=ask))
    assert len(caught) == 1
    train(FunctionCallback(on_training_step_end=ask), polls=True)


def test_an_average_that_starts_afresh_in_a_resumed_run_is_reported():
    with pytest.warns(UserWarning, match="starts afresh"):
        train(first := EMACallback(0.5), start=100)
    (loaded := EMACallback(0.5)).load_state_dict(first.state_dict())
    for each in (loaded, EMACallback(0.5, start_iter=100)):
        train(each, start=100)
    assert loaded.ema.steps == 6


def test_gloo_that_cannot_connect_is_told_of_its_interface():
    def fail(message):
        with collectives.explaining_failure(), collectives.explaining_failure():
            raise torch.distributed.DistNetworkError(message)

    with pytest.raises(torch.distributed.DistNetworkError, match="GLOO_SOCKET_IFNAME") as caught:
        fail("Gloo connectFullMesh failed")
    assert str(caught.value).count("all ranks fire this hook") == 1
