"""Plain mypy and pyright must report each line that ends in a comment, and no other."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from typing_extensions import assert_type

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
