"""Typed callbacks for PyTorch training, with fused weight averaging."""

from typing import TYPE_CHECKING

from corehooks import _compat
from corehooks.core._lazy import load_lazily

__version__ = "0.2.0"

_compat.register_removed_modules()

if TYPE_CHECKING:
    from corehooks import callbacks as callbacks, ops as ops
    from corehooks._checkpoint.export.weights import read_weights as read_weights
    from corehooks._checkpoint.folders import CheckpointError as CheckpointError
    from corehooks.callbacks.function import FunctionCallback as FunctionCallback
    from corehooks.core._config import build_callbacks as build_callbacks
    from corehooks.core.check import (
        CallbackError as CallbackError,
        callback as callback,
        check_callback as check_callback,
        missing_hooks as missing_hooks,
    )
    from corehooks.core.protocols import (
        CosmosHooks as CosmosHooks,
        OnAfterBackward as OnAfterBackward,
        OnAfterDataloading as OnAfterDataloading,
        OnAfterForward as OnAfterForward,
        OnAppEnd as OnAppEnd,
        OnBeforeBackward as OnBeforeBackward,
        OnBeforeDataloading as OnBeforeDataloading,
        OnBeforeForward as OnBeforeForward,
        OnBeforeLogMetrics as OnBeforeLogMetrics,
        OnBeforeOptimizerStep as OnBeforeOptimizerStep,
        OnBeforeZeroGrad as OnBeforeZeroGrad,
        OnEpochEnd as OnEpochEnd,
        OnEpochStart as OnEpochStart,
        OnError as OnError,
        OnLoadCheckpoint as OnLoadCheckpoint,
        OnLoadCheckpointEnd as OnLoadCheckpointEnd,
        OnLoadCheckpointStart as OnLoadCheckpointStart,
        OnLogMedia as OnLogMedia,
        OnLogMetrics as OnLogMetrics,
        OnOptimizerInitEnd as OnOptimizerInitEnd,
        OnOptimizerInitStart as OnOptimizerInitStart,
        OnSaveCheckpoint as OnSaveCheckpoint,
        OnSaveCheckpointEnd as OnSaveCheckpointEnd,
        OnSaveCheckpointStart as OnSaveCheckpointStart,
        OnSaveCheckpointSuccess as OnSaveCheckpointSuccess,
        OnTrainEnd as OnTrainEnd,
        OnTrainingStepBatchEnd as OnTrainingStepBatchEnd,
        OnTrainingStepBatchStart as OnTrainingStepBatchStart,
        OnTrainingStepEnd as OnTrainingStepEnd,
        OnTrainingStepStart as OnTrainingStepStart,
        OnTrainStart as OnTrainStart,
        OnValidationEnd as OnValidationEnd,
        OnValidationStart as OnValidationStart,
        OnValidationStepEnd as OnValidationStepEnd,
        OnValidationStepStart as OnValidationStepStart,
    )
    from corehooks.ema.average import EMA as EMA
    from corehooks.ema.decay import (
        CosineDecay as CosineDecay,
        HalfLifeDecay as HalfLifeDecay,
        InverseDecay as InverseDecay,
        PowerDecay as PowerDecay,
        UniformDecay as UniformDecay,
        WarmupDecay as WarmupDecay,
    )
    from corehooks.ema.posthoc import reconstruct_ema as reconstruct_ema
    from corehooks.optim.adamw import FusedAdamW as FusedAdamW
    from corehooks.optim.combined import CombinedOptimizer as CombinedOptimizer
    from corehooks.optim.masters import MasterWeightOptimizer as MasterWeightOptimizer
    from corehooks.run.group import CallbackGroup as CallbackGroup
    from corehooks.run.hooks import (
        AnyCallback as AnyCallback,
        Callback as Callback,
        OnAttach as OnAttach,
        OnCheckStep as OnCheckStep,
    )
    from corehooks.run.run import Requests as Requests, Run as Run
    from corehooks.run.step import StepCheck as StepCheck
    from corehooks.train.loop import TrainingLoop as TrainingLoop
    from corehooks.train.trainer import Trainer as Trainer
else:
    load_lazily(globals())
