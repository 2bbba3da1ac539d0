"""Good and bad callbacks, for both the run-time checker and the mypy plugin.

Each line of `handed_over` holds one. Both must refuse it with the words after the `#`, or accept it
if there are none. The plugin must also find no fault with the class of one that it accepts.
"""

import asyncio
import contextlib
import functools
from collections.abc import AsyncIterator, Callable, Coroutine, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Generic, ParamSpec, TypeVar

import torch
from torch import Tensor, nn
from torch.optim.lr_scheduler import StepLR

from corehooks import Callback, CallbackGroup, FunctionCallback, FusedAdamW, Run
from corehooks.callbacks import EMACallback, ProgressBarCallback
from corehooks.testing import Recorder

P = ParamSpec("P")
T = TypeVar("T")


def passing_on(function: Callable[P, None]) -> Callable[P, None]:
    @functools.wraps(function)
    def wrapper(*args: P.args, **kwargs: P.kwargs) -> None:
        function(*args, **kwargs)

    return wrapper


def passing_on_plainly(function: Callable[P, T]) -> Callable[P, T]:
    def wrapper(*args: P.args, **kwargs: P.kwargs) -> T:
        return function(*args, **kwargs)

    return wrapper


def with_notes(method: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(method)
    def wrapper(self: object, *args: Any, **kwargs: Any) -> None:
        method(self, [], *args, **kwargs)

    return wrapper


def awaiting(function: Callable[P, Coroutine[Any, Any, None]]) -> Callable[P, None]:
    @functools.wraps(function)
    def wrapper(*args: P.args, **kwargs: P.kwargs) -> None:
        asyncio.run(function(*args, **kwargs))

    return wrapper


class OneHook:
    def on_train_start(self, model: nn.Module, iteration: int = 0) -> None: ...


class Subclass(Callback[nn.Module]):
    def on_before_backward(self, model: nn.Module, loss: Tensor, iteration: int = 0) -> None: ...


class NoDefault:
    def on_train_end(self, model: nn.Module, iteration: int) -> None: ...


class Renamed:
    def on_training_step_start(self, model_ddp: Any, data_batch: Any, step: int = 0) -> None: ...


class Stars:
    def on_train_end(self, *args: Any, **kwargs: Any) -> None: ...


class KeywordOnly:
    def on_train_end(self, model: nn.Module, *, iteration: int) -> None: ...


class Keywords:
    def on_epoch_end(self, model: nn.Module, **kwargs: int) -> None: ...


class PositionalOnly:
    def on_train_end(self, model: nn.Module, iteration: int, /) -> None: ...


class ExtraDefault:
    def on_app_end(self, verbose: bool = False) -> None: ...


class Wider:
    def on_log_metrics(self, metrics: Mapping[str, float], iteration: float = 0) -> object:
        return metrics


class Attributes(OneHook):
    on_gpu = True
    priority: ClassVar[dict[str, int]] = {"on_train_start": 1}

    @property
    def on_cpu(self) -> bool:
        raise AssertionError("The checker must not read properties.")

    def _on_private(self) -> None: ...
    def load_checkpoint(self) -> None: ...


@dataclass(frozen=True, slots=True)
class Slots:
    def on_attach(self, run: Run) -> None: ...


class OnInstance:
    def __init__(self) -> None:
        self.on_before_forward: Callable[[int], None] = print
        self.on_after_forward: Callable[[int], None] | None = None


class Decorated:
    @torch.no_grad()
    def on_train_end(self, model: nn.Module, iteration: int = 0) -> None: ...
    @passing_on
    def on_app_end(self) -> None: ...
    @staticmethod
    def on_before_forward(iteration: int = 0) -> None: ...
    @classmethod
    def on_after_forward(cls, iteration: int = 0) -> None: ...


class Parametrised(Generic[T]):
    def on_train_end(self, model: T, iteration: int = 0) -> None: ...


class Builder:
    def build(self, run: Run) -> OneHook:
        return OneHook()


class Typo:
    def on_trian_start(self, model: nn.Module, iteration: int = 0) -> None: ...


class TypoBesideRight(OneHook):
    def on_validaton_end(self, model: nn.Module, iteration: int = 0) -> None: ...


class TypoOnSubclass(Callback[nn.Module]):
    def on_trian_end(self, model: nn.Module) -> None: ...


class CamelCase(OneHook):
    def onAppEnd(self) -> None: ...


class AnotherLibrary(OneHook):
    def on_train_batch_end(self) -> None: ...


class TooFew(OneHook):
    def on_train_end(self, model: nn.Module) -> None: ...


class TooMany(OneHook):
    def on_train_end(self, model: nn.Module, iteration: int, extra: int) -> None: ...


class RequiredKeyword(OneHook):
    def on_app_end(self, *, verbose: bool) -> None: ...


class Swapped(OneHook):
    def on_train_end(self, iteration: Any, model: Any) -> None: ...


class FromLightning(OneHook):
    def on_train_end(self, trainer: Any, pl_module: Any) -> None: ...


class AnotherHooksName(OneHook):
    def on_before_forward(self, model: Any) -> None: ...


class Twice(OneHook):
    def on_train_end(self, first: Any, *, model: Any, iteration: int) -> None: ...


class Async(OneHook):
    async def on_app_end(self) -> None: ...


class AsyncGenerator(OneHook):
    async def on_app_end(self) -> AsyncIterator[None]:
        yield


class Generator(OneHook):
    def on_app_end(self) -> Iterator[None]:
        yield


class ContextManager(OneHook):
    @contextlib.contextmanager
    def on_app_end(self) -> Iterator[None]:
        yield


class DecoratedTooFew(OneHook):
    @passing_on
    def on_train_end(self) -> None: ...


class WrongOnInstance(OneHook):
    def __init__(self) -> None:
        self.on_before_forward: Callable[[], None] = lambda: None


class NotCallable(OneHook):
    on_app_end = 5


class HalfStateful(OneHook):
    def state_dict(self) -> dict[str, int]:
        return {}


class NoHooks:
    def helper(self) -> None: ...


class TypoInMixin(Typo, OneHook): ...


class BehindTheBase(Callback[nn.Module], Stars): ...


class WrongBehindTheBase(Callback[nn.Module], TooFew): ...  # type: ignore[misc]


class NarrowOptimizer:
    def on_before_zero_grad(
        self, model: nn.Module, optimizer: FusedAdamW, scheduler: StepLR, iteration: int = 0
    ) -> None: ...


class BareNoGrad:
    @torch.no_grad  # type: ignore[call-arg]
    def on_train_end(self, model: nn.Module, iteration: int = 0) -> None: ...


class Supplied:
    @with_notes
    def on_train_end(self, notes: list[int], model: nn.Module, iteration: int = 0) -> None: ...


class Dispatching:
    @functools.singledispatchmethod
    def on_train_end(self, model: object, iteration: int = 0) -> None: ...


class Awaited:
    @awaiting
    async def on_app_end(self) -> None: ...


class StoredHandler(OneHook):
    def __init__(self, on_failure: Callable[[], None] = print) -> None:
        self.on_failure = self.on_save = on_failure


@dataclass
class HandlerField(OneHook):
    on_failure: Callable[..., None] = print


class Helpers(OneHook):
    def on_after_forward(self, iteration: int) -> None:
        self.pre_step()

    def pre_step(self) -> None: ...
    def train_start(self) -> None: ...
    def save_checkpoint(self, model: nn.Module, iteration: int) -> None: ...
    def log_metrics(self, values: dict[str, float]) -> None: ...


class Stateful(nn.Module, OneHook): ...


class StoredTypo(OneHook):
    def __init__(self) -> None:
        self.on_trian_end: Callable[..., None] = print


@dataclass(slots=True)
class FieldTypo(OneHook):
    on_trian_end: Callable[..., None] = print


class ReturnsLoss(OneHook):
    def on_before_backward(self, model: nn.Module, loss: Tensor, iteration: int = 0) -> Tensor:
        return 2 * loss


class ReturnsVerdict(OneHook):
    @passing_on_plainly
    def on_validation_end(self, model: nn.Module, iteration: int = 0) -> "bool | None":
        return True


class Shifted(OneHook):
    def on_validation_end(self, model: nn.Module, loader: Any, iteration: int = 0) -> None: ...


class ShiftedUnderDecorators(OneHook):
    @passing_on_plainly
    @torch.no_grad()
    def on_validation_end(self, model: nn.Module, loader: Any, iteration: int = 0) -> None: ...


class LoadsNothing(OneHook):
    def state_dict(self) -> dict[str, int]:
        return {}

    def load_state_dict(self) -> None: ...


class SavesWithArgument(OneHook):
    def state_dict(self, prefix: str) -> dict[str, int]:
        return {}

    def load_state_dict(self, state: dict[str, int]) -> None: ...


class WithoutOn(OneHook):
    def train_end(self, model: nn.Module, iteration: int = 0) -> None: ...


class VerbWithoutOn(Callback[nn.Module]):
    def log_metrics(self, metrics: dict[str, float], iteration: int = 0) -> None: ...


class FromOlmo:
    def post_step(self) -> None: ...


class FromHuggingFace(OneHook):
    def on_step_end(self, args: Any, state: Any, control: Any) -> None: ...


class HuggingFaceParameters(OneHook):
    def on_epoch_end(self, args: Any, state: Any, control: Any) -> None: ...


class PriorityTypo(OneHook):
    priority: ClassVar[dict[str, int]] = {"on_trian_start": 1}


class PriorityTypoOnInstance(OneHook):
    def __init__(self) -> None:
        self.priority = {"on_train_strat": 1}


def handed_over() -> list[Callable[[], object]]:
    return [
        lambda: CallbackGroup([OneHook()]),
        lambda: CallbackGroup([Subclass()]),
        lambda: CallbackGroup([NoDefault()]),
        lambda: CallbackGroup([Renamed()]),
        lambda: CallbackGroup([Stars()]),
        lambda: CallbackGroup([KeywordOnly()]),
        lambda: CallbackGroup([Keywords()]),
        lambda: CallbackGroup([PositionalOnly()]),
        lambda: CallbackGroup([ExtraDefault()]),
        lambda: CallbackGroup([Wider()]),
        lambda: CallbackGroup([Attributes()]),
        lambda: CallbackGroup([Slots()]),
        lambda: CallbackGroup([OnInstance()]),
        lambda: CallbackGroup([Decorated()]),
        lambda: CallbackGroup([Parametrised[nn.Linear]()]),
        lambda: CallbackGroup([Builder()]),
        lambda: CallbackGroup([EMACallback(), ProgressBarCallback(), Recorder()]),
        lambda: CallbackGroup([FunctionCallback(on_train_start=torch.compile)]),
        lambda: CallbackGroup([BehindTheBase()]),
        lambda: CallbackGroup([NarrowOptimizer()]),
        lambda: CallbackGroup([BareNoGrad()]),
        lambda: CallbackGroup([Supplied()]),
        lambda: CallbackGroup([Dispatching()]),
        lambda: CallbackGroup([Awaited()]),
        lambda: CallbackGroup([StoredHandler()]),
        lambda: CallbackGroup([HandlerField()]),
        lambda: CallbackGroup([Helpers()]),
        lambda: CallbackGroup([Stateful()]),
        lambda: CallbackGroup([Typo()]),  # Did you mean 'on_train_start'?
        lambda: CallbackGroup([TypoBesideRight()]),  # Did you mean 'on_validation_end'?
        lambda: CallbackGroup([TypoOnSubclass()]),  # Did you mean 'on_train_end'?
        lambda: CallbackGroup([CamelCase()]),  # Did you mean 'on_app_end'?
        lambda: CallbackGroup([AnotherLibrary()]),  # Did you mean 'on_training_step_batch_end'?
        lambda: CallbackGroup([TooFew()]),  # does not take 'iteration'. Expected: def on_train_end(
        lambda: CallbackGroup([TooMany()]),  # requires 'extra'
        lambda: CallbackGroup([RequiredKeyword()]),  # requires 'verbose'
        lambda: CallbackGroup([Swapped()]),  # has 'iteration' in the place of 'model'
        lambda: CallbackGroup([AnotherHooksName()]),  # has 'model' in the place of 'iteration'
        lambda: CallbackGroup([FromLightning()]),  # of a Lightning hook
        lambda: CallbackGroup([Twice()]),  # takes 'model' twice
        lambda: CallbackGroup([Async()]),  # on_app_end is async
        lambda: CallbackGroup([AsyncGenerator()]),  # on_app_end is async
        lambda: CallbackGroup([Generator()]),  # is a generator
        lambda: CallbackGroup([ContextManager()]),  # is a generator
        lambda: CallbackGroup([DecoratedTooFew()]),  # does not take 'model'
        lambda: CallbackGroup([WrongOnInstance()]),  # does not take 'iteration'
        lambda: CallbackGroup([NotCallable()]),  # cannot be called
        lambda: CallbackGroup([HalfStateful()]),  # needs both state_dict and load_state_dict
        lambda: CallbackGroup([TypoInMixin()]),  # Did you mean 'on_train_start'?
        lambda: CallbackGroup([WrongBehindTheBase()]),  # does not take 'iteration'
        lambda: CallbackGroup([StoredTypo()]),  # Did you mean 'on_train_end'?
        lambda: CallbackGroup([FieldTypo()]),  # Did you mean 'on_train_end'?
        lambda: CallbackGroup([ReturnsLoss()]),  # returns a value
        lambda: CallbackGroup([ReturnsVerdict()]),  # returns a value
        lambda: CallbackGroup([Shifted()]),  # has 'loader' in the place of 'iteration'
        lambda: CallbackGroup([ShiftedUnderDecorators()]),  # has 'loader' in the place of
        lambda: CallbackGroup([LoadsNothing()]),  # load_state_dict does not take 'state'
        lambda: CallbackGroup([SavesWithArgument()]),  # state_dict requires 'prefix'
        lambda: CallbackGroup([WithoutOn()]),  # Did you mean 'on_train_end'?
        lambda: CallbackGroup([VerbWithoutOn()]),  # Did you mean 'on_log_metrics'?
        lambda: CallbackGroup([FromOlmo()]),  # Did you mean 'on_training_step_end'?
        lambda: CallbackGroup([FromHuggingFace()]),  # Did you mean 'on_training_step_end'?
        lambda: CallbackGroup([HuggingFaceParameters()]),  # of a Hugging Face hook
        lambda: CallbackGroup([PriorityTypo()]),  # priority names 'on_trian_start'
        lambda: CallbackGroup([PriorityTypoOnInstance()]),  # Did you mean 'on_train_start'?
        lambda: CallbackGroup([NoHooks()]),  # no hook at all
        lambda: CallbackGroup([print]),  # no hook at all
        lambda: CallbackGroup([OneHook]),  # is a class. Pass an instance
    ]
