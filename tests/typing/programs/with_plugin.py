"""The plugin must report each line that ends in a comment, with its words, and no other."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, ClassVar, Generic, Protocol, TypeVar

import torch
from torch import nn
from torch.optim import Optimizer

from corehooks import (
    AnyCallback,
    Callback,
    CallbackGroup,
    CosmosHooks,
    FunctionCallback,
    FusedAdamW,
    Run,
    Trainer,
    callback,
)
from corehooks.bridges.cosmos import CosmosBridge
from corehooks.bridges.hf import HFBridge
from corehooks.callbacks import EMACallback
from corehooks.run.step import StepCheck

T = TypeVar("T")


class Net(nn.Module): ...


class BigNet(Net): ...


class Other(nn.Module): ...


class ForNet:
    def on_train_start(self, model: Net, iteration: int = 0) -> None: ...


class ForBigNet:
    def on_train_start(self, model: BigNet, iteration: int = 0) -> None: ...


class ForOther:
    def on_train_start(self, model: Other, iteration: int = 0) -> None: ...


class Mistyped(ForNet):
    def on_app_end(self) -> None: ...
    def on_before_forward(self, iteration: str = "") -> None: ...  # takes 'iteration' as "str"


class Typo(ForNet):
    def on_ap_end(self) -> None: ...  # Did you mean 'on_app_end'?


class Sub(Callback[Net]):
    def on_trian_end(self) -> None: ...  # Did you mean 'on_train_end'?


class SubSub(Sub):
    def on_ap_end(self) -> None: ...  # Did you mean 'on_app_end'?


@callback
class Marked:
    async def on_app_end(self) -> None: ...  # is async
    def on_error(self, error: ValueError, iteration: int) -> None: ...  # but gets "BaseException"
    def on_train_end(self, model: int, iteration: int) -> None: ...  # is for the model "int"


class Sampling(Protocol):
    def on_sample(self, images: list[int]) -> None:
        return


@callback(hooks=Sampling)
class Saver:
    def on_sample(self, images: list[int]) -> None: ...


@callback(hooks=Sampling)
class BadSaver:
    def on_sample(self) -> None: ...  # does not take 'images'


class Inheriting(Callback[Net], Sampling):
    def on_sample(self, images: list[int]) -> None: ...


@callback
class Skips:
    seen = 0

    def on_check_step(self, model: Net, step: StepCheck, iteration: int = 0) -> None:
        step.skip(step.loss > 10)
        self.seen += Run().batch_size(step.loss)

    def on_log_media(self, media: dict[str, float], iteration: int) -> None: ...  # takes 'media' as
    def on_train_end(self, model: Net, step: int) -> None: ...


@callback
class SkipsWrongly:
    def on_check_step(self, model: Net, step: int, iteration: int) -> None: ...  # gets "StepCheck"


@callback
class TeamBase(Generic[T]):
    def helper(self) -> None: ...


class Upload(TeamBase[int]):
    def on_upload(self) -> None: ...  # on_upload is not a hook


class Mixin:
    def on_ap_end(self) -> None: ...


class Mixed(Mixin, TeamBase[int]): ...  # Mixed.on_ap_end is not a hook


class MixedAgain(Mixed, ForNet): ...


class OwnHooksAreInherited(Saver):
    def on_sample(self, images: list[int]) -> None: ...


class WithItsOwnHook(ForNet):
    priority: ClassVar[dict[str, int]] = {"on_sample": 1}

    def on_sample(self, images: list[int]) -> None: ...


@callback
@dataclass
class Handlers:
    on_failure: Callable[[], None]
    on_trian_end: Callable[[object, int], None]  # Did you mean 'on_train_end'?


class Narrow(Callback[Net]):
    def on_before_zero_grad(
        self, model: Net, optimizer: FusedAdamW, scheduler: Any, iteration: int = 0
    ) -> None: ...


@callback
class NoOptimizer:
    def on_before_zero_grad(self, m: Net, o: int, s: Any, i: int) -> None: ...  # gets "Optimizer"


class OtherNames:
    def on_train_end(self, net: Net, done: int = 0) -> None: ...
    def on_ap_end(self) -> None: ...


class Socket:
    def on_error(self, error: OSError) -> bool:
        return True


def expected(verbose: bool) -> list[AnyCallback[Net]]:
    chosen: list[AnyCallback[Net]] = [EMACallback()]
    chosen.append(OtherNames())  # on_ap_end
    chosen.append(OtherNames() if verbose else ForNet())  # on_ap_end
    Trainer([OtherNames() if verbose else ForNet()], max_iter=1)  # on_ap_end
    return [*chosen, OtherNames()]  # on_ap_end


def places(
    optimizer: Optimizer, step: Any, unknown: CallbackGroup, some: list[AnyCallback]
) -> None:
    CallbackGroup([Mistyped()])  # iteration: str = ...) -> None
    CallbackGroup((EMACallback(), Typo()))  # on_ap_end
    CallbackGroup({"a": EMACallback(), "b": Typo()})  # on_ap_end
    CallbackGroup([*some, Typo()])  # on_ap_end
    CallbackGroup(Typo() for _ in range(2))  # on_ap_end
    Trainer(callbacks=[ForNet(), Typo()], max_iter=1)  # on_ap_end
    HFBridge([ForNet(), Typo()])  # on_ap_end
    CosmosBridge({"a": Typo()})  # on_ap_end
    CosmosBridge({"a": {"_target_": "mine.Callback"}, "b": None})
    listed = [EMACallback(), Typo()]  # on_ap_end
    Trainer(listed, max_iter=1)
    fine = [EMACallback(), ForNet()]
    group = CallbackGroup(fine)
    group.add(Typo())  # on_ap_end
    group.add(Inheriting())  # on_sample is not a hook
    group.add(Saver())
    Trainer([Inheriting(), Saver()], max_iter=1)
    Trainer([BadSaver()], max_iter=1)  # does not take 'images'
    group.on_train_start(Other())  # expected "Net"
    unknown.add(Typo())  # on_ap_end
    unknown.add(Saver())
    sampling = CallbackGroup([Saver()], hooks=Sampling)
    sampling.add(Inheriting())
    sampling.view(Sampling).on_sample("text")  # expected "list[int]"
    CallbackGroup([Saver()], require=Sampling)
    CallbackGroup([ForNet()], require=Sampling)  # on_sample is required
    CallbackGroup([Inheriting()], require=CosmosHooks, hooks=Sampling)

    CallbackGroup[Net]([ForOther()])  # is for the model "Other", but the model here is "Net"
    CallbackGroup[Net]([ForBigNet()])  # is for the model "BigNet"
    CallbackGroup([ForNet(), ForOther()])  # is for the model "Other"
    annotated: CallbackGroup[BigNet] = CallbackGroup([ForNet(), ForBigNet()])
    annotated.add(ForOther())  # is for the model "Other"
    trainer = Trainer([ForNet(), EMACallback()], max_iter=1)
    trainer.fit(BigNet(), optimizer, [], step=step)
    trainer.fit(nn.DataParallel(Net()), optimizer, [], step=step)
    trainer.fit(torch.compile(Net()), optimizer, [], step=step)
    trainer.fit(Other(), optimizer, [], step=step)  # for the model "Net", not "Other"


class WrappedInSomeHooks:
    def on_train_start(self, model: Net, iteration: int = 0) -> None: ...
    def on_after_backward(
        self, model_ddp: nn.parallel.DistributedDataParallel, iteration: int = 0
    ) -> None: ...


CallbackGroup[Net]([WrappedInSomeHooks()])


def drained(function: Callable[[T], Iterator[int]]) -> Callable[[T], None]:
    return lambda self: print(*function(self))


@callback
class Drained:
    @drained
    def on_app_end(self) -> Iterator[int]:
        yield 1

    def train_end(self, model: nn.Module, iteration: int = 0) -> None: ...

    on_validation_end = train_end


@dataclass
class StoresTheirs(Callback):
    on_train_begin: Callable[[], None]  # on_train_start
    on_save: Callable[[], None]


def functions(more: dict[str, Any]) -> None:
    FunctionCallback(on_train_start=print, on_app_end=None, priority=1, **more)
    FunctionCallback(on_app_end=print, on_trian_end=print)  # Did you mean 'on_train_end'?
    CallbackGroup([FunctionCallback(on_train_begin=print)])  # Did you mean 'on_train_start'?


def replaced_under_a_condition(given: list[Any], verbose: bool) -> None:
    if verbose:
        given = [Typo()]
        return
    CallbackGroup(given)
