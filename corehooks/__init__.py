"""Typed callbacks for PyTorch training, with fused weight averaging."""

from typing import TYPE_CHECKING

from corehooks import _compat
from corehooks.core._lazy import lazy_names

__version__ = "0.1.0"

_compat.register_removed_modules()

if TYPE_CHECKING:
    from corehooks import callbacks as callbacks
    from corehooks import ops as ops
    from corehooks._checkpoint.export.weights import read_weights
    from corehooks._checkpoint.folders import CheckpointError
    from corehooks.callbacks.function import FunctionCallback
    from corehooks.core._config import build_callbacks
    from corehooks.core.check import CallbackError, callback, check_callback, missing_hooks
    from corehooks.core.protocols import (
        CosmosHooks,
        OnAfterBackward,
        OnAfterDataloading,
        OnAfterForward,
        OnAppEnd,
        OnBeforeBackward,
        OnBeforeDataloading,
        OnBeforeForward,
        OnBeforeLogMetrics,
        OnBeforeOptimizerStep,
        OnBeforeZeroGrad,
        OnEpochEnd,
        OnEpochStart,
        OnError,
        OnLoadCheckpoint,
        OnLoadCheckpointEnd,
        OnLoadCheckpointStart,
        OnLogMedia,
        OnLogMetrics,
        OnOptimizerInitEnd,
        OnOptimizerInitStart,
        OnSaveCheckpoint,
        OnSaveCheckpointEnd,
        OnSaveCheckpointStart,
        OnSaveCheckpointSuccess,
        OnTrainEnd,
        OnTrainingStepBatchEnd,
        OnTrainingStepBatchStart,
        OnTrainingStepEnd,
        OnTrainingStepStart,
        OnTrainStart,
        OnValidationEnd,
        OnValidationStart,
        OnValidationStepEnd,
        OnValidationStepStart,
    )
    from corehooks.ema.average import EMA
    from corehooks.ema.decay import (
        CosineDecay,
        HalfLifeDecay,
        InverseDecay,
        PowerDecay,
        UniformDecay,
        WarmupDecay,
    )
    from corehooks.ema.posthoc import reconstruct_ema
    from corehooks.optim.adamw import FusedAdamW
    from corehooks.optim.combined import CombinedOptimizer
    from corehooks.optim.masters import MasterWeightOptimizer
    from corehooks.run.group import CallbackGroup
    from corehooks.run.hooks import AnyCallback, Callback, OnAttach, OnCheckStep
    from corehooks.run.run import Requests, Run
    from corehooks.run.step import StepCheck
    from corehooks.train.loop import TrainingLoop
    from corehooks.train.trainer import Trainer

__all__ = [
    "EMA",
    "AnyCallback",
    "Callback",
    "CallbackError",
    "CallbackGroup",
    "CheckpointError",
    "CombinedOptimizer",
    "CosineDecay",
    "CosmosHooks",
    "FunctionCallback",
    "FusedAdamW",
    "HalfLifeDecay",
    "InverseDecay",
    "MasterWeightOptimizer",
    "OnAfterBackward",
    "OnAfterDataloading",
    "OnAfterForward",
    "OnAppEnd",
    "OnAttach",
    "OnBeforeBackward",
    "OnBeforeDataloading",
    "OnBeforeForward",
    "OnBeforeLogMetrics",
    "OnBeforeOptimizerStep",
    "OnBeforeZeroGrad",
    "OnCheckStep",
    "OnEpochEnd",
    "OnEpochStart",
    "OnError",
    "OnLoadCheckpoint",
    "OnLoadCheckpointEnd",
    "OnLoadCheckpointStart",
    "OnLogMedia",
    "OnLogMetrics",
    "OnOptimizerInitEnd",
    "OnOptimizerInitStart",
    "OnSaveCheckpoint",
    "OnSaveCheckpointEnd",
    "OnSaveCheckpointStart",
    "OnSaveCheckpointSuccess",
    "OnTrainEnd",
    "OnTrainStart",
    "OnTrainingStepBatchEnd",
    "OnTrainingStepBatchStart",
    "OnTrainingStepEnd",
    "OnTrainingStepStart",
    "OnValidationEnd",
    "OnValidationStart",
    "OnValidationStepEnd",
    "OnValidationStepStart",
    "PowerDecay",
    "Requests",
    "Run",
    "StepCheck",
    "Trainer",
    "TrainingLoop",
    "UniformDecay",
    "WarmupDecay",
    "build_callbacks",
    "callback",
    "check_callback",
    "missing_hooks",
    "read_weights",
    "reconstruct_ema",
]

if not TYPE_CHECKING:  # Names load on first use, so that the mypy plugin imports no torch.
    _NAMES = {
        "_checkpoint.export.weights": "read_weights",
        "_checkpoint.folders": "CheckpointError",
        "callbacks": "callbacks",
        "callbacks.function": "FunctionCallback",
        "core._config": "build_callbacks",
        "core.check": "CallbackError callback check_callback missing_hooks",
        "ema.average": "EMA",
        "ema.decay": " ".join(name for name in __all__ if name.endswith("Decay")),
        "ema.posthoc": "reconstruct_ema",
        "ops": "ops",
        "optim.adamw": "FusedAdamW",
        "optim.combined": "CombinedOptimizer",
        "optim.masters": "MasterWeightOptimizer",
        "run.group": "CallbackGroup",
        "run.hooks": "AnyCallback Callback OnAttach OnCheckStep",
        "run.run": "Requests Run",
        "run.step": "StepCheck",
        "train.loop": "TrainingLoop",
        "train.trainer": "Trainer",
    }
    _HOMES = dict.fromkeys(__all__, "core.protocols")
    _HOMES |= {name: home for home, names in _NAMES.items() for name in names.split()}
    __getattr__ = lazy_names(globals(), _HOMES)

    def __dir__() -> list[str]:
        return [*_HOMES, "__version__"]
