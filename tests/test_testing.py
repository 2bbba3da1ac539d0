import time
from collections import defaultdict

import pytest
import torch

from corehooks import CallbackGroup
from corehooks.callbacks import EMACallback
from corehooks.testing import Recorder, exercise


class Forgetful:
    def __init__(self):
        self.steps, self.total, self.losses = 0, torch.zeros(()), []

    def on_training_step_end(self, model, data_batch, output_batch, loss, iteration):
        self.steps += 1
        self.total += loss
        self.losses.append(loss.item())


class Careful(Forgetful):
    def state_dict(self):
        return {"steps": self.steps, "total": self.total, "losses": self.losses}

    def load_state_dict(self, state):
        vars(self).update(state)


class Timed(Careful):
    def on_train_start(self, model, iteration):
        self.started = time.perf_counter()


class Unsavable(Careful):
    def state_dict(self):
        return {"counts": defaultdict(int)}


class BadAtTheEnd:
    def on_error(self, error, iteration):
        raise OSError("closed")


class BadInValidation:
    def on_validation_step_end(self, model, data_batch, output_batch, loss, iteration):
        output_batch["logits"]


class Typo:
    def on_trian_end(self): ...


@pytest.mark.parametrize("make", [Careful, EMACallback, lambda: EMACallback(0.9, 2, 1)])
def test_a_sound_callback_passes(make):
    assert exercise(make) is None


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (Forgetful, "(?s)steps is 3, not 6.*total has other values.*losses has 3 entries, not 6"),
        (Timed, "attribute started is"),
        (Unsavable, "Unsavable/counts is a defaultdict"),
        (BadAtTheEnd, "ends in an error.*closed.*'BadAtTheEnd' in on_error"),
        (BadInValidation, "unbroken run. KeyError: 'logits'.*in on_validation_step_end"),
        (Typo, "Did you mean 'on_train_end'"),
    ],
)
def test_it_says_what_broke_or_was_lost(make, message):
    with pytest.raises(AssertionError, match=message):
        exercise(make)


def test_what_may_differ_can_be_ignored():
    assert exercise(Timed, ignore=["started"]) is None


def test_a_recorder_of_some_hooks():
    group = CallbackGroup([recorder := Recorder("on_train_end")])
    group.on_train_start("model")
    group.on_train_end("model", iteration=3)
    assert recorder.calls == [("on_train_end", {"model": "model", "iteration": 3})]


def test_a_callback_is_exercised_beside_its_siblings_on_the_users_own_model():
    class Sampler:
        def on_attach(self, run):
            self.run = run

        def on_validation_end(self, model, iteration):
            self.sample = self.run.find(EMACallback).ema.module()(torch.arange(3))

    own = {
        "make_model": lambda: torch.nn.Embedding(3, 2),
        "batches": [torch.tensor([0, 2]), torch.tensor([1, 1])],
        "step": lambda model, batch: model(batch).square().mean(),
    }
    exercise(Sampler, make_others=lambda: [EMACallback(0.5)], **own)
    with pytest.raises(AssertionError, match="no EMACallback"):
        exercise(Sampler, **own)


def test_ignoring_what_does_not_exist_gets_a_warning():
    with pytest.warns(UserWarning, match="'stated'"):
        exercise(Careful, ignore="stated")
