"""The hooks. Each signature is written here and nowhere else.

The training loop calls them, through a `CallbackGroup`. `iteration` counts the optimizer steps
that are done. Bodies are a bare `return`, because mypy takes an empty one for abstract.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Protocol, TypeAlias

from typing_extensions import TypeVar

if TYPE_CHECKING:  # The mypy plugin imports this module, and must not import torch.
    from torch import Tensor
    from torch.amp.grad_scaler import GradScaler
    from torch.optim.lr_scheduler import LRScheduler

# The user's model type. With nn.Module as the default, mypy would reject good mixed lists.
M = TypeVar("M", contravariant=True, default=Any)
# The training batch and the optimizer. Validation batches often differ, so they stay Any.
B = TypeVar("B", contravariant=True, default=Any)
Opt = TypeVar("Opt", contravariant=True, default=Any)
# What the loop hands to on_attach, and to on_check_step.
R = TypeVar("R", contravariant=True, default=Any)
S = TypeVar("S", contravariant=True, default=Any)
F = TypeVar("F", bound=Callable[..., None])


def _updates_run(effect: Callable[..., None]) -> Callable[[F], F]:
    """Declares how a hook updates the Run. By default, its `iteration` becomes the Run's."""

    def declare(hook: F) -> F:
        vars(hook)["effect_on_run"] = effect
        return hook

    return declare


def _set_start(run: Any, model: object, iteration: int, path: str | None = None) -> None:
    run.iteration, run.last_checkpoint = iteration, path or run.last_checkpoint


def _never_go_back(run: Any, logged: object, iteration: int) -> None:
    run.iteration = max(run.iteration, iteration)


class OnOptimizerInitStart(Protocol):
    def on_optimizer_init_start(self) -> None:
        """Before the optimizer is built."""
        return


class OnOptimizerInitEnd(Protocol):
    def on_optimizer_init_end(self) -> None:
        """After the optimizer and scheduler are built."""
        return


class OnTrainStart(Protocol[M]):
    @_updates_run(_set_start)
    def on_train_start(self, model: M, iteration: int = 0) -> None:
        """Before the first step, and after any resume."""
        return


class OnTrainEnd(Protocol[M]):
    def on_train_end(self, model: M, iteration: int = 0) -> None:
        """After a run that succeeded."""
        return


class OnBeforeDataloading(Protocol):
    def on_before_dataloading(self, iteration: int = 0) -> None:
        """Before each fetch of a training batch."""
        return


class OnAfterDataloading(Protocol):
    def on_after_dataloading(self, iteration: int = 0) -> None:
        """After each fetch of a training batch."""
        return


class OnTrainingStepStart(Protocol[M, B]):
    def on_training_step_start(self, model: M, data: B, iteration: int = 0) -> None:
        """Before every micro-batch, not once a step."""
        return


class OnTrainingStepBatchStart(Protocol[M, B]):
    def on_training_step_batch_start(self, model: M, data: B, iteration: int = 0) -> None:
        """Before every micro-batch, after `on_training_step_start`."""
        return


class OnBeforeForward(Protocol):
    def on_before_forward(self, iteration: int = 0) -> None:
        """Before each training forward pass."""
        return


class OnAfterForward(Protocol):
    def on_after_forward(self, iteration: int = 0) -> None:
        """After each training forward pass."""
        return


class OnBeforeBackward(Protocol[M]):
    def on_before_backward(self, model: M, loss: Tensor, iteration: int = 0) -> None:
        """Before each backward pass. The loss is neither scaled nor divided."""
        return


class OnAfterBackward(Protocol[M]):
    def on_after_backward(self, model: M, iteration: int = 0) -> None:
        """After each backward pass."""
        return


class OnBeforeOptimizerStep(Protocol[M, Opt]):
    def on_before_optimizer_step(
        self,
        model: M,
        optimizer: Opt,
        scheduler: LRScheduler,
        grad_scaler: GradScaler,
        iteration: int = 0,
    ) -> None:
        """The gradients are complete, and still scaled."""
        return


class OnBeforeZeroGrad(Protocol[M, Opt]):
    def on_before_zero_grad(
        self, model: M, optimizer: Opt, scheduler: LRScheduler, iteration: int = 0
    ) -> None:
        """Right after the optimizer, the scaler and the scheduler stepped."""
        return


class OnTrainingStepBatchEnd(Protocol[M, B]):
    def on_training_step_batch_end(
        self, model: M, data_batch: B, output_batch: Any, loss: Tensor, iteration: int = 0
    ) -> None:
        """After every micro-batch."""
        return


class OnTrainingStepEnd(Protocol[M, B]):
    def on_training_step_end(
        self, model: M, data_batch: B, output_batch: Any, loss: Tensor, iteration: int = 0
    ) -> None:
        """Once per optimizer step, with `iteration` already increased."""
        return


class OnValidationStart(Protocol[M]):
    def on_validation_start(self, model: M, dataloader_val: Any, iteration: int = 0) -> None:
        """Before a validation pass."""
        return


class OnValidationStepStart(Protocol[M]):
    def on_validation_step_start(self, model: M, data: Any, iteration: int = 0) -> None:
        """Before each validation batch."""
        return


class OnValidationStepEnd(Protocol[M]):
    def on_validation_step_end(
        self, model: M, data_batch: Any, output_batch: Any, loss: Tensor, iteration: int = 0
    ) -> None:
        """After each validation batch."""
        return


class OnValidationEnd(Protocol[M]):
    def on_validation_end(self, model: M, iteration: int = 0) -> None:
        """After a validation pass."""
        return


class OnLoadCheckpointStart(Protocol[M]):
    def on_load_checkpoint_start(self, model: M) -> None:
        """Before a checkpoint is read."""
        return


class OnLoadCheckpoint(Protocol[M]):
    def on_load_checkpoint(self, model: M, state_dict: dict[str, Any]) -> None:
        """Gets back what `on_save_checkpoint` added."""
        return


class OnLoadCheckpointEnd(Protocol[M]):
    @_updates_run(_set_start)
    def on_load_checkpoint_end(
        self, model: M, iteration: int = 0, checkpoint_path: str | None = None
    ) -> None:
        """After a checkpoint is loaded."""
        return


class OnSaveCheckpointStart(Protocol[M]):
    def on_save_checkpoint_start(self, model: M, iteration: int = 0) -> None:
        """Before any state is gathered for a checkpoint."""
        return


class OnSaveCheckpoint(Protocol[M]):
    def on_save_checkpoint(self, model: M, state_dict: dict[str, Any]) -> None:
        """May add entries to the checkpoint."""
        return


class OnSaveCheckpointEnd(Protocol[M]):
    def on_save_checkpoint_end(self, model: M, iteration: int = 0) -> None:
        """The blocking part of a save is over. Cosmos passes `model=None`."""
        return


class OnSaveCheckpointSuccess(Protocol):
    @_updates_run(lambda run, *arguments: None)  # It may come steps after the save that it names.
    def on_save_checkpoint_success(self, iteration: int = 0, elapsed_time: float = 0) -> None:
        """The checkpoint of `iteration` is whole on disk. Never after a failed save."""
        return


class OnAppEnd(Protocol):
    def on_app_end(self) -> None:
        """Last of all, also after an error."""
        return


class Attaches(Protocol[R]):
    def on_attach(self, run: R) -> None:
        """The callback joined a group."""
        return


class OnEpochStart(Protocol[M]):
    def on_epoch_start(self, model: M, epoch: int, iteration: int = 0) -> None:
        """Before each pass over the loader. Epochs count from 0."""
        return


class OnEpochEnd(Protocol[M]):
    def on_epoch_end(self, model: M, epoch: int, iteration: int = 0) -> None:
        """After each pass over the loader, also the one that the run's end cuts short."""
        return


class OnBeforeLogMetrics(Protocol):
    @_updates_run(_never_go_back)
    def on_before_log_metrics(self, metrics: dict[str, float], iteration: int = 0) -> None:
        """Gets the reduced metrics, and may add, change and remove entries."""
        return


class OnLogMetrics(Protocol):
    @_updates_run(_never_go_back)
    def on_log_metrics(self, metrics: dict[str, float], iteration: int = 0) -> None:
        """Gets the final metrics, on every rank."""
        return


class OnError(Protocol):
    def on_error(self, error: BaseException, iteration: int = 0) -> None:
        """The loop is ending on an exception of any kind."""
        return


class ChecksSteps(Protocol[M, S]):
    def on_check_step(self, model: M, step: S, iteration: int = 0) -> None:
        """Once a step, after the last backward pass. `step.skip()` skips it on all ranks."""
        return


class OnLogMedia(Protocol):
    @_updates_run(_never_go_back)
    def on_log_media(self, media: dict[str, Tensor | str], iteration: int = 0) -> None:
        """Gets the images and text of `run.record_media`, on the rank that recorded them."""
        return


class CosmosHooks(
    OnOptimizerInitStart,
    OnOptimizerInitEnd,
    OnTrainStart[M],
    OnTrainEnd[M],
    OnBeforeDataloading,
    OnAfterDataloading,
    OnTrainingStepStart[M, B],
    OnTrainingStepBatchStart[M, B],
    OnBeforeForward,
    OnAfterForward,
    OnBeforeBackward[M],
    OnAfterBackward[M],
    OnBeforeOptimizerStep[M, Opt],
    OnBeforeZeroGrad[M, Opt],
    OnTrainingStepBatchEnd[M, B],
    OnTrainingStepEnd[M, B],
    OnValidationStart[M],
    OnValidationStepStart[M],
    OnValidationStepEnd[M],
    OnValidationEnd[M],
    OnLoadCheckpointStart[M],
    OnLoadCheckpoint[M],
    OnLoadCheckpointEnd[M],
    OnSaveCheckpointStart[M],
    OnSaveCheckpoint[M],
    OnSaveCheckpointEnd[M],
    OnSaveCheckpointSuccess,
    OnAppEnd,
    Protocol[M, B, Opt],
):
    """The 28 hooks of NVIDIA Cosmos. This set never changes."""


class AllHooks(
    CosmosHooks[M, B, Opt],
    Attaches[R],
    OnEpochStart[M],
    OnEpochEnd[M],
    OnBeforeLogMetrics,
    OnLogMetrics,
    OnError,
    ChecksSteps[M, S],
    OnLogMedia,
    Protocol[M, R, S, B, Opt],
):
    """Every hook, each a no-op."""


def _passing_on(protocol: Any, no_op: Callable[..., None]) -> Callable[..., None]:
    """In `class C(Callback, Mixin)`, a call must get past the no-op to the mixin's hook."""

    @functools.wraps(no_op)
    def hook(self: object, *args: Any, **kwargs: Any) -> None:
        if following := getattr(super(protocol, self), no_op.__name__, None):
            following(*args, **kwargs)

    return hook


for _protocol in AllHooks.__mro__:
    for _name in [each for each in vars(_protocol) if each.startswith("on_")]:
        setattr(_protocol, _name, _passing_on(_protocol, vars(_protocol)[_name]))


AnyHook: TypeAlias = (
    OnOptimizerInitStart
    | OnOptimizerInitEnd
    | OnTrainStart[M]
    | OnTrainEnd[M]
    | OnBeforeDataloading
    | OnAfterDataloading
    | OnTrainingStepStart[M, B]
    | OnTrainingStepBatchStart[M, B]
    | OnBeforeForward
    | OnAfterForward
    | OnBeforeBackward[M]
    | OnAfterBackward[M]
    | OnBeforeOptimizerStep[M, Opt]
    | OnBeforeZeroGrad[M, Opt]
    | OnTrainingStepBatchEnd[M, B]
    | OnTrainingStepEnd[M, B]
    | OnValidationStart[M]
    | OnValidationStepStart[M]
    | OnValidationStepEnd[M]
    | OnValidationEnd[M]
    | OnLoadCheckpointStart[M]
    | OnLoadCheckpoint[M]
    | OnLoadCheckpointEnd[M]
    | OnSaveCheckpointStart[M]
    | OnSaveCheckpoint[M]
    | OnSaveCheckpointEnd[M]
    | OnSaveCheckpointSuccess
    | OnAppEnd
    | OnEpochStart[M]
    | OnEpochEnd[M]
    | OnBeforeLogMetrics
    | OnLogMetrics
    | OnError
    | OnLogMedia
)
"""Anything with at least one hook, but for the two whose arguments are the loop's own."""
