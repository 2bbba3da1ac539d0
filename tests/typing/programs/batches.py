"""The plugin must report each line that ends in a comment, with its words, and no other."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from typing import Any, Generic, Protocol, TypedDict

from torch import Tensor, nn
from torch.optim import SGD, AdamW, Optimizer
from torch.utils.data import DataLoader
from typing_extensions import TypeVar, assert_type

from corehooks import AnyCallback, Callback, CallbackGroup, FusedAdamW, Trainer, callback
from corehooks.bridges.cosmos import CosmosBridge
from corehooks.bridges.hf import HFBridge
from corehooks.bridges.lightning import LightningBridge
from corehooks.bridges.olmo import OlmoBridge
from corehooks.callbacks import EMACallback, GradClipCallback, ProgressBarCallback

T = TypeVar("T", default=Any)
Pair = tuple[Tensor, Tensor]
Named = dict[str, Tensor]


class Net(nn.Module): ...


class Images(TypedDict):
    image: Tensor


class Labels(TypedDict):
    label: Tensor


class HasNorm(Protocol):
    @property
    def grad_norm(self) -> Tensor | None: ...


class Takes(Generic[T]):
    def on_training_step_start(self, model: Net, data: T, iteration: int = 0) -> None: ...


class Steps(Generic[T]):
    def on_before_zero_grad(
        self, model: Net, optimizer: T, scheduler: Any, iteration: int = 0
    ) -> None: ...


class Validates:
    def on_validation_step_start(self, model: Net, data: str, iteration: int = 0) -> None: ...


class Declared(Callback[Net, Pair, SGD]):
    def on_app_end(self) -> None: ...


@callback
class OfTwoMinds:
    def on_training_step_start(self, model: Net, data: Pair, iteration: int) -> None: ...
    def on_training_step_end(  # is for the batch
        self, model: Net, data_batch: Named, output_batch: Any, loss: Tensor, iteration: int
    ) -> None: ...


class OwnGroup(CallbackGroup[Net, T]): ...


def between_callbacks() -> None:
    builtins: list[AnyCallback] = [EMACallback(), GradClipCallback(1.0)]
    group = CallbackGroup([Takes[Pair](), Steps[SGD](), Validates(), *builtins])
    assert_type(group, CallbackGroup[Net, Pair, SGD])
    assert_type(CallbackGroup([Declared()]), CallbackGroup[Net, Pair, SGD])
    assert_type(CallbackGroup([EMACallback(), ProgressBarCallback()]), CallbackGroup)
    assert_type(CallbackGroup([Takes[object](), Steps[Optimizer]()]), CallbackGroup[Net])
    assert_type(CallbackGroup[Net, Any, Any]([Takes[Pair]()]), CallbackGroup[Net])
    assert_type(OwnGroup([Takes[Pair]()]), OwnGroup[Pair])
    narrowest = CallbackGroup([Takes[Mapping[str, Tensor]](), Takes[Named]()])
    assert_type(narrowest, CallbackGroup[Net, Named])
    CallbackGroup([Takes[Named | Pair](), Takes[Pair](), Takes[Any]()])
    CallbackGroup([Takes[Images](), Takes[dict[str, Any]]()])
    CallbackGroup([Steps[HasNorm](), Steps[SGD]()])
    CallbackGroup([Takes[Pair](), Takes[Named]()])  # is for the batch "dict[str, Tensor]"
    CallbackGroup([Declared(), Steps[AdamW]()])  # but the optimizer here is "SGD"
    CallbackGroup[Net, Named]([Takes[Pair]()])  # but the batch here is "dict[str, Tensor]"
    CallbackGroup[Net, Any, Optimizer]([Steps[SGD]()])  # is for the optimizer "SGD"
    group.add(Takes[Named]())  # is for the batch
    group.add(Steps[AdamW]())  # is for the optimizer
    CosmosBridge([Takes[Pair](), Takes[Named]()])  # is for the batch
    LightningBridge([Steps[SGD](), Steps[AdamW]()])  # is for the optimizer
    OlmoBridge[Net, Named]([Takes[Pair]()])  # is for the batch
    assert_type(HFBridge([Declared()]).callbacks, CallbackGroup[Net, Pair, SGD])


def at_the_calls(net: Net, x: Tensor, fused: FusedAdamW, plain: AdamW) -> None:
    group = CallbackGroup([Takes[Pair](), Steps[FusedAdamW](), Validates()])
    group.on_training_step_start(net, (x, x))
    group.on_training_step_start(net, {"x": x})  # expected "tuple[Tensor, Tensor]"
    group.on_training_step_end(net, x, None, x)  # expected "tuple[Tensor, Tensor]"
    group.on_validation_step_start(net, "free")
    group.on_before_optimizer_step(net, fused, None, None)
    group.on_before_optimizer_step(net, plain, None, None)  # expected "FusedAdamW"
    group.on_before_zero_grad(net, plain, None)  # expected "FusedAdamW"
    both = CallbackGroup([Takes[Images](), Takes[Labels]()])
    both.on_training_step_start(net, {"image": x, "label": x})
    both.on_training_step_start(net, {"image": x})  # "label"


def named_batches() -> Iterator[Named]:
    yield {}


def in_fit(net: Net, x: Tensor, step: Any, some: Optimizer, loader: DataLoader[Named]) -> None:
    trainer = Trainer([Takes[Pair](), Steps[SGD]()], max_iter=1)
    pairs: Iterable[Pair] = [(x, x)]
    trainer.fit(net, SGD(net.parameters()), pairs, step=step, val_loader=named_batches())
    trainer.fit(net, partial(SGD, lr=1.0), [], step=step)
    trainer.fit(net, lambda model: SGD(model.parameters()), [(x, x)], step=step)
    trainer.fit(net, some, loader, step=step)
    trainer.fit(net, some, named_batches(), step=step)  # not "dict[str, Tensor]"
    trainer.fit(net, some, [{"x": x}], step=step)  # for the batch "tuple[Tensor, Tensor]"
    trainer.fit(net, AdamW(net.parameters()), pairs, step=step)  # optimizer "SGD", not "AdamW"
    trainer.fit(net, partial(AdamW, lr=1.0), pairs, step=step)  # optimizer "SGD", not "AdamW"
    trainer.fit(net, lambda m: AdamW(m.parameters()), pairs, step=step)  # not "AdamW"
    trainer.fit(net, AdamW, pairs, step=step)  # optimizer "SGD", not "AdamW"


def in_a_loop(net: Net, pairs: list[Pair], sgd: SGD, adam: AdamW, named: Named) -> None:
    trainer = Trainer([Takes[Pair](), Steps[SGD]()], max_iter=1)
    with trainer.loop(net, sgd, pairs) as loop:
        assert_type(next(iter(loop)), Pair)
    trainer.loop(net, sgd, lambda: pairs[0])
    trainer.loop(net, sgd, lambda: named)  # not "dict[str, Tensor]"
    trainer.loop(net, sgd, named_batches())  # not "dict[str, Tensor]"
    trainer.loop(net, adam, pairs)  # optimizer "SGD", not "AdamW"


def from_either(net: Net, sgd: SGD, source: Iterable[Pair] | Callable[[], Pair]) -> None:
    Trainer([Takes[Pair]()], max_iter=1).loop(net, sgd, source)
