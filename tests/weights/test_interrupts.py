"""A swap gives the weights back, and a step stays whole, whenever Ctrl-C comes."""

import copy
import faulthandler
import gc
import inspect
import itertools
import os
import random
import signal
import sys

import pytest
import torch
from torch import nn

from corehooks import EMA, CombinedOptimizer, FusedAdamW
from corehooks._torch.signals import deferred_signals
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


def interrupt_at(moment, number=signal.SIGINT):
    """Sends Ctrl-C on entering a function of ours, or after a call in one."""
    moments = itertools.count()

    def profile(frame, event, argument):
        ours = "corehooks/" in frame.f_code.co_filename.replace(os.sep, "/").rpartition("site-")[2]
        # Python looks for signals when it enters a function, but not when it closes a generator.
        closes = event == "call" and frame.f_code.co_flags & inspect.CO_GENERATOR
        if ours and event in ("call", "c_return") and not closes and next(moments) == moment:
            sys.setprofile(None)
            signal.raise_signal(number)

    sys.setprofile(profile)


@pytest.fixture(autouse=True)
def _ctrl_c_raises():
    earlier = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    assert signal.signal(signal.SIGINT, earlier) is signal.default_int_handler


@pytest.mark.parametrize("nested", [False, True])
def test_at_every_call(backend, nested):
    model = mixed_model()
    emas = averaged(model)
    expected = everything(model, emas)
    for moment in itertools.count(0, 97 if nested else 3 if backend == "native" else 29):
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
    assert moment > 0


OPTIMIZERS = {
    "FusedAdamW": lambda model: FusedAdamW(model.parameters(), 0.1, max_grad_norm=1),
    "combined": lambda model: CombinedOptimizer(
        [FusedAdamW(model[1].parameters(), 0.1), torch.optim.AdamW(model[0].parameters(), 0.1)]
    ),
}


@pytest.mark.parametrize("kind", OPTIMIZERS)
def test_a_step_is_taken_whole_or_not_at_all(kind):
    def step(model, optimizer, ema):
        for parameter in model.parameters():
            parameter.grad = torch.ones_like(parameter)
        with ema.fused_update():
            optimizer.step()

    def state_of(model, optimizer, ema):
        states = [model.state_dict(), optimizer.state_dict()["state"], ema.state_dict()]
        return copy.deepcopy(states)

    model = mixed_model()
    optimizer = OPTIMIZERS[kind](model)
    step(*(start := (model, optimizer, EMA(model, 0.5, optimizer=optimizer))))
    step(*(stepped := copy.deepcopy(start)))
    outcomes, seen = [state_of(*start), state_of(*stepped)], set()
    for moment in itertools.count(0, 23):
        objects = copy.deepcopy(start)
        objects[2].state_dict()
        try:
            interrupt_at(moment)
            step(*objects)
        except KeyboardInterrupt:
            torch.set_grad_enabled(True)  # torch's own no_grad can be interrupted.
            seen.add(taken := objects[2].num_updates - 1)
            assert_same(state_of(*objects), outcomes[taken])
        else:
            break
        finally:
            sys.setprofile(None)
    assert seen == {0, 1}


def test_a_real_signal_during_an_op_that_ends_the_block():
    model, x = nn.Sequential(*(nn.Linear(256, 256) for _ in range(4))), torch.ones(256, 256)
    emas = averaged(model)
    expected, moments = everything(model, emas), random.Random(0)
    earlier = signal.signal(signal.SIGALRM, signal.default_int_handler)
    gc.disable()  # Python drops what is raised in a collector's callback, and Hypothesis has one.
    try:
        for _ in range(100):
            try:
                signal.setitimer(signal.ITIMER_REAL, moments.uniform(0.0005, 0.003))
                for _ in range(10_000):
                    with emas[0].swapped():
                        _ = x @ x  # Python looks for signals after a call, but not after this.
                pytest.fail("The signal was lost.")
            except KeyboardInterrupt:
                assert_same(everything(model, emas), expected)
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        gc.enable()
        signal.signal(signal.SIGALRM, earlier)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGUSR1])
def test_every_handler_is_put_back_whichever_raises_and_whenever(number):
    earlier = signal.signal(signal.SIGUSR1, signal.default_int_handler)
    try:
        for moment in itertools.count():
            try:
                interrupt_at(moment, number)
                with deferred_signals():
                    pass
            except KeyboardInterrupt:
                handlers = {signal.getsignal(each) for each in (signal.SIGINT, signal.SIGUSR1)}
                assert handlers == {signal.default_int_handler}
            else:
                break
            finally:
                sys.setprofile(None)
    finally:
        signal.signal(signal.SIGUSR1, earlier)
    assert moment > 0


def test_an_update_leaves_faulthandler_in_front_of_a_python_handler(tmp_path):
    received = []
    before = signal.signal(signal.SIGUSR1, lambda number, frame: received.append(number))
    with open(tmp_path / "dump", "w") as dump:
        faulthandler.register(signal.SIGUSR1, dump, chain=True)
        try:
            EMA(mixed_model()).update()
            signal.raise_signal(signal.SIGUSR1)
        finally:
            faulthandler.unregister(signal.SIGUSR1)
            signal.signal(signal.SIGUSR1, before)
    assert received == [signal.SIGUSR1]
    assert "test_an_update_leaves_faulthandler" in (tmp_path / "dump").read_text()
