"""Seeded random sequences of public operations, against the same maths in float64."""

import copy
import io
import math
import random

import pytest
import torch
from torch import nn

from corehooks import EMA, FusedAdamW, MasterWeightOptimizer, PowerDecay
from tests.helpers import assert_same, cloned

DECAYS = [0.7, PowerDecay(0.2)]
OPTIMIZERS = {
    "FusedAdamW": lambda ps: FusedAdamW(ps, 0.05, weight_decay=0.1, skip_nonfinite=True),
    "masters": lambda ps: MasterWeightOptimizer(ps, torch.optim.AdamW, lr=0.05, weight_decay=0.1),
    "torch": lambda ps: torch.optim.AdamW(ps, 0.05, weight_decay=0.1),
}


def network(dtype):
    model = nn.ParameterDict({name: torch.randn(5, 3) for name in "abc"})
    model.register_buffer("seen", torch.zeros(3))
    model["c"].requires_grad_(False)
    return model.to(dtype)


class Oracle:
    """Weights, AdamW and averages in float64. It is told only of what the user does."""

    def __init__(self, model):
        self.weights = {name: p.detach().double() for name, p in model.named_parameters()}
        self.moments, self.averages, self.buffer = {}, {}, model.seen.double()
        self.steps = self.updates = 0
        self.start_averages(model)

    def start_averages(self, model):
        for name, parameter in model.named_parameters():
            if parameter.requires_grad:
                self.averages.setdefault(name, [self.weights[name]] * len(DECAYS))

    def step(self, gradients):
        for name, gradient in gradients.items():
            t, mean, square = self.moments.get(name, (0, 0, 0))
            t, mean, square = (
                t + 1,
                0.9 * mean + 0.1 * gradient,
                0.999 * square + 0.001 * gradient**2,
            )
            change = mean / (1 - 0.9**t) / ((square / (1 - 0.999**t)).sqrt() + 1e-8)
            self.weights[name] = self.weights[name] * (1 - 0.05 * 0.1) - 0.05 * change
            self.moments[name] = t, mean, square

    def update(self, model, steps):
        span = range(self.steps + 1, self.steps + steps + 1)
        decays = [0.7**steps, math.prod(map(DECAYS[1], span))]
        for name, averages in self.averages.items():
            pairs = zip(averages, decays, strict=True)
            self.averages[name] = [a.lerp(self.weights[name], 1 - d) for a, d in pairs]
        self.steps, self.updates = self.steps + steps, self.updates + 1
        self.buffer = model.seen.double()


class Session:
    def __init__(self, kind, seed):
        self.kind, self.random = kind, random.Random(seed)
        self.dtype = torch.float32 if kind == "torch" or seed % 2 else torch.bfloat16
        self.build()
        self.oracle = Oracle(self.model)

    def build(self):
        self.model, self.teacher = network(self.dtype), None
        self.optimizer = OPTIMIZERS[self.kind](self.model.parameters())
        self.ema = EMA(self.model, DECAYS, optimizer=self.optimizer)

    def give_gradients(self):
        trained = [name for name, p in self.model.named_parameters() if p.requires_grad]
        gradients = {}
        for name in self.random.sample(trained, self.random.randint(1, len(trained))):
            self.model[name].grad = torch.randn_like(self.model[name])
            gradients[name] = self.model[name].grad.double()
        self.model.seen += 1
        return gradients

    def step(self):
        self.oracle.step(self.give_gradients())
        self.optimizer.step()
        self.optimizer.zero_grad()

    def update(self):
        self.ema.update(steps := self.random.choice([1, 3]))
        self.oracle.update(self.model, steps)

    def fused_step(self):
        if self.kind != "torch":
            with self.ema.fused_update(steps := self.random.choice([1, 3])):
                self.step()
            self.oracle.update(self.model, steps)

    def skipped_step(self):
        if self.kind == "FusedAdamW":
            self.model[next(iter(self.give_gradients()))].grad[0, 0] = math.nan
            with self.ema.fused_update():
                self.optimizer.step()
            self.optimizer.zero_grad()

    def write(self):
        """As a load or a reset does, behind every version counter's back."""
        parameter = self.model[name := self.random.choice("abc")]
        if self.random.random() < 0.5:
            parameter.data.normal_().add_(10)
        else:
            parameter.data = torch.randn_like(parameter) - 10
        parameter.data += (parameter.double() - self.oracle.weights[name]).abs() < 0.3
        self.oracle.weights[name] = parameter.detach().double()

    def freeze_or_thaw(self):
        parameter = self.model[self.random.choice("bc")]
        parameter.requires_grad_(not parameter.requires_grad)
        self.oracle.start_averages(self.model)
        self.ema.state_dict()

    def cast(self):
        if self.kind == "FusedAdamW" and self.dtype == torch.float32:
            self.model.double().float()

    def swap(self):
        raw = cloned(self.model.state_dict())
        with self.ema.swapped(outer := self.random.randrange(2)):
            with self.ema.swapped(1 - outer):
                self.check_holds(self.model, 1 - outer)
            self.check_holds(self.model, outer)
        assert_same(dict(self.model.state_dict()), dict(raw))

    def ask_for_a_teacher(self):
        self.teacher = self.ema.module(1)

    def resume(self):
        states = copy.deepcopy([each.state_dict() for each in self.parts()])
        trained = [p.requires_grad for p in self.model.parameters()]
        had_teacher = self.teacher is not None
        self.build()
        for parameter, flag in zip(self.model.parameters(), trained, strict=True):
            parameter.requires_grad_(flag)
        if had_teacher:
            self.ask_for_a_teacher()
        for part, state in self.random.sample(list(zip(self.parts(), states, strict=True)), 3):
            part.load_state_dict(state)
        if had_teacher:
            self.ask_for_a_teacher()

    def pickle(self):
        torch.save([*self.parts(), self.teacher], file := io.BytesIO())
        file.seek(0)
        self.model, self.optimizer, self.ema, self.teacher = torch.load(file, weights_only=False)

    def deep_copy(self):
        objects = copy.deepcopy([*self.parts(), self.teacher])
        self.model, self.optimizer, self.ema, self.teacher = objects

    def parts(self):
        return self.model, self.optimizer, self.ema

    def check_holds(self, model, index):
        tolerance = 2**-8 if self.dtype == torch.bfloat16 else 1e-5
        for name, averages in self.oracle.averages.items():
            torch.testing.assert_close(
                model[name].double(), averages[index], rtol=tolerance, atol=1e-5
            )
        torch.testing.assert_close(model.seen, self.oracle.buffer.to(self.dtype))

    def check(self):
        if self.teacher is not None:
            self.check_holds(self.teacher, 1)
        state = self.ema.state_dict()
        assert (state["num_updates"], state["steps"]) == (self.oracle.updates, self.oracle.steps)
        for index in range(2):
            actual = {name: t.double() for name, t in state["averages"][str(index)].items()}
            expected = {name: each[index] for name, each in self.oracle.averages.items()}
            torch.testing.assert_close(actual, expected, rtol=1e-5, atol=1e-5)


OPERATIONS = ["step", "update", "fused_step"] * 3
OPERATIONS += ["skipped_step", "write", "freeze_or_thaw", "cast", "swap", "ask_for_a_teacher"]
OPERATIONS += ["resume", "pickle", "deep_copy", "check"]


@pytest.mark.filterwarnings("ignore:This average was never updated", "ignore:.*are frozen, yet")
@pytest.mark.parametrize("kind", OPTIMIZERS)
def test_the_averages_are_those_of_float64(any_backend, kind):
    for seed in range(12 if any_backend == "native" else 3):
        session, done = Session(kind, seed), []
        try:
            for operation in session.random.choices(OPERATIONS, k=40):
                done.append(operation)
                getattr(session, operation)()
            session.check()
        except Exception as error:
            raise AssertionError(f"Seed {seed}, after {done}") from error
