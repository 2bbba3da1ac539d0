"""Which weights a validation scores, and what it leaves of the average."""

import pytest
import torch

from corehooks import (
    FunctionCallback,
    Trainer,
)
from corehooks.callbacks import EMACallback
from tests.helpers import (
    assert_same,
    batches,
    cloned,
    mse,
    sgd,
    small_model,
)


def averages_after_validations(write, from_iteration):
    """The average after each of three steps, each of which is followed by a validation."""
    torch.manual_seed(0)
    averaging, seen = EMACallback(0.5), []

    def meddle(model, iteration):
        if iteration >= from_iteration:
            write(model[0].weight)

    def look():
        seen.append(averaging.ema.model_state_dict()["0.weight"].clone())

    meddling = FunctionCallback(on_validation_step_start=meddle, on_training_step_end=look)
    trainer = Trainer([averaging, meddling], max_iter=3, validation_iter=1)
    trainer.fit(small_model(), sgd, batches(), step=mse, val_loader=batches(1))
    look()
    return seen


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("write", [lambda w: w.clamp_(-0.1, 0.1), lambda w: w.data.zero_()])
@pytest.mark.parametrize("start", [0, 2])
def test_a_model_that_writes_its_weights_in_validation_leaves_the_average_alone(write, start):
    assert_same(averages_after_validations(write, start), averages_after_validations(write, 99))


@pytest.mark.parametrize("decays", [(0.5, 0.9), (0.9, 0.5)])
def test_of_two_averages_the_last_in_the_list_is_validated(decays):
    averages, scored = [EMACallback(decay) for decay in decays], []

    def val_step(model, batch):
        scored.append(cloned(model.state_dict()))
        return mse(model, batch)

    Trainer(averages, max_iter=3).fit(
        small_model(), sgd, batches(), step=mse, val_loader=batches(1), val_step=val_step
    )
    assert_same(scored, [dict(averages[-1].ema.model_state_dict())])
