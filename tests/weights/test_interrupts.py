"""A swap gives the weights back whenever Python raises KeyboardInterrupt."""

import copy
import itertools
import os
import random
import signal
import sys

import pytest
import torch
from torch import nn

from corehooks import EMA
from tests.helpers import assert_same, cloned, perturb


def mixed_model():
    return nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3).bfloat16(), nn.BatchNorm1d(3))


def averaged(model):
    emas = [EMA(model, [0.5, 0.9]), EMA(model, 0.7)]
    perturb(model)
    for ema in emas:
        ema.update()
    return emas


def everything(model, emas):
    modes = torch.is_grad_enabled(), torch.is_inference_mode_enabled()
    return [cloned(model.state_dict()), copy.deepcopy([e.state_dict() for e in emas]), modes]


def interrupt_at(moment):
    """As a signal's handler may: on entering any function of ours, and after any call in one."""
    moments = itertools.count()

    def profile(frame, event, argument):
        ours = "corehooks/" in frame.f_code.co_filename.replace(os.sep, "/").rpartition("site-")[2]
        if ours and event in ("call", "c_return") and next(moments) == moment:
            sys.setprofile(None)
            raise KeyboardInterrupt

    # A generator that is being resumed is not being entered.
    resumed = "around_a_block"
    sys.setprofile(lambda f, e, a: (e, f.f_code.co_name) == ("call", resumed) or profile(f, e, a))


@pytest.mark.parametrize("nested", [False, True])
def test_at_every_call(backend, nested):
    model = mixed_model()
    emas = averaged(model)
    expected = everything(model, emas)
    for moment in itertools.count(0, 23 if nested else 1 if backend == "native" else 7):
        try:
            interrupt_at(moment)
            with emas[0].swapped():
                if nested:
                    with emas[1].swapped(), emas[0].swapped(1):
                        pass
        except KeyboardInterrupt:
            # Here the traceback still holds every frame, as it does in on_error.
            assert_same(everything(model, emas), expected)
        else:
            break
        finally:
            sys.setprofile(None)
    assert moment > 200


def test_a_real_signal_during_an_op_that_ends_the_block():
    model, x = nn.Sequential(*(nn.Linear(256, 256) for _ in range(4))), torch.ones(256, 256)
    emas = averaged(model)
    expected, moments = everything(model, emas), random.Random(0)
    earlier = signal.signal(signal.SIGALRM, signal.default_int_handler)
    try:
        for _ in range(100):
            try:
                signal.setitimer(signal.ITIMER_REAL, moments.uniform(0.0005, 0.003))
                while True:
                    with emas[0].swapped():
                        _ = x @ x  # Python looks for signals after a call, but not after this.
            except KeyboardInterrupt:
                assert_same(everything(model, emas), expected)
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, earlier)
