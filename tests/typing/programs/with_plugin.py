"""The plugin must report each line that ends in a comment, with its words, and no other."""

from typing import Any, Protocol

from torch import nn
from torch.optim import Optimizer

from corehooks import AnyCallback, Callback, CallbackGroup, CosmosHooks, Run, Trainer, callback
from corehooks.bridges.cosmos import CosmosBridge
from corehooks.bridges.hf import HFBridge
from corehooks.callbacks import EMACallback
from corehooks.run.step import StepCheck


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
    def on_before_forward(self, iteration: str = "") -> None: ...


class Typo(ForNet):
    def on_ap_end(self) -> None: ...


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


def places(
    optimizer: Optimizer, step: Any, unknown: CallbackGroup, some: list[AnyCallback]
) -> None:
    CallbackGroup([Mistyped()])  # Found: def on_before_forward(iteration: str = ...) -> None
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
    trainer.fit(Other(), optimizer, [], step=step)  # for the model "Net", not "Other"
