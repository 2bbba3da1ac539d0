"""Plain mypy and pyright must report each line that ends in a comment, and no other."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from typing_extensions import assert_type, override

import corehooks
from corehooks import EMA, AnyCallback, Callback, CallbackGroup, PowerDecay, Run, Trainer
from corehooks.callbacks import EMACallback, ProgressBarCallback


class Net(nn.Module): ...


class Other(nn.Module): ...


class ForNet:
    def on_train_start(self, model: Net, iteration: int = 0) -> None: ...


class NoModel:
    def on_app_end(self) -> None: ...


class Wrong:
    def on_before_forward(self, iteration: str = "") -> None: ...


class Sub(Callback[Net]):
    def on_train_end(self, model: Net, iteration: int = 0) -> None: ...
    def on_train_start(self, model: Other, iteration: int = 0) -> None: ...  # wrong


class Unnoticed(NoModel):
    """Only the plugin finds these."""

    def on_before_forward(self, iteration: str = "") -> None: ...
    def on_trian_end(self) -> None: ...


class NoDefault:
    def on_before_forward(self, iteration: int) -> None: ...


def step(model: Net, batch: Any) -> Tensor:
    return torch.zeros(())


mixed: list[AnyCallback[Net]] = [ForNet(), NoModel(), Sub(), EMACallback()]
trainer = Trainer([EMACallback(), ProgressBarCallback(), ForNet(), NoModel()], max_iter=1)
trainer.fit(Net(), partial(torch.optim.AdamW, lr=1e-3), [], step=step)
CallbackGroup({"a": NoModel(), "b": ForNet()})
CallbackGroup([Unnoticed()])
CallbackGroup([NoDefault()])  # wrong
CallbackGroup(corehooks.build_callbacks({}))
with CallbackGroup[Net](mixed, run=Run(max_iter=1)) as group:
    group.on_train_start(Net(), iteration=0)
    group.on_train_start(Other())  # wrong
    group.on_before_forward("0")  # wrong
    group.on_nonsense()  # wrong
    group.add(Wrong())  # wrong
    group.run.record("a", 1.0, reduce="median")  # wrong
EMA(Net(), decay="0.9")  # wrong
assert_type(EMA(Net(), [0.9, PowerDecay(0.1)]).num_updates, int)
assert_type(corehooks.ops.backend("cpu"), str)
assert_type(EMACallback().ema, EMA)
assert_type(Run().find(EMACallback), EMACallback)
assert_type(EMA(Net()).module(into=Net()), Net)
print(corehooks.Trainr)  # wrong


Pair = tuple[Tensor, Tensor]


class Typed(Callback[Net, Pair, torch.optim.SGD]):
    @override
    def on_training_step_start(self, model: Net, data: Pair, iteration: int = 0) -> None: ...
    def on_validation_step_start(self, model: Net, data: str, iteration: int = 0) -> None: ...


class TypedWrongly(Callback[Net, Pair]):
    def on_training_step_start(self, model: Net, data: str, iteration: int = 0) -> None:  # wrong
        pass


def typed_calls(net: Net, x: Tensor, sgd: torch.optim.SGD, adam: torch.optim.Adam) -> None:
    typed = CallbackGroup[Net, Pair, torch.optim.SGD]([Typed(), EMACallback(), ForNet()])
    typed.on_training_step_start(net, (x, x))
    typed.on_training_step_start(net, {"x": x})  # wrong
    typed.on_before_optimizer_step(net, sgd, None, None)
    typed.on_before_zero_grad(net, sgd, None)
    typed.on_before_zero_grad(net, adam, None)  # wrong
    untyped = CallbackGroup([EMACallback(), ProgressBarCallback(), ForNet()])
    untyped.on_training_step_start(net, {"x": x})
    untyped.on_before_zero_grad(net, adam, None)
    inferred = CallbackGroup([Typed(), EMACallback()])
    inferred.on_training_step_start(net, (x, x))
    inferred.on_before_zero_grad(net, sgd, None)


def for_text(typed: Typed) -> Callback[Net, str]:
    return typed  # wrong


def averages(net: Net, any_average: EMA) -> list[EMA]:
    assert_type(EMA(net).module(), Net)
    assert_type(EMA(net).module(into=Other()), Other)
    assert_type(EMA(nn.parallel.DistributedDataParallel(net)).module(), Any)
    assert_type(EMA(torch.compile(net)).module(), Any)
    assert_type(any_average.module(), Any)
    return [EMA(net), EMA(Other())]
