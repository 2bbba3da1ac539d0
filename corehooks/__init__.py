"""Typed callbacks for PyTorch training, with fused weight averaging."""

from importlib import import_module
from typing import TYPE_CHECKING

from corehooks import _compat

__version__ = "0.1.0"

_compat.register_removed_modules()

if TYPE_CHECKING:
    from corehooks import callbacks as callbacks
    from corehooks import ops as ops
    from corehooks._checkpoint.folders import CheckpointError
    from corehooks._config import build_callbacks
    from corehooks._export.weights import read_weights
    from corehooks.callbacks.function import FunctionCallback
    from corehooks.core.check import CallbackError, callback, check_callback, missing_hooks
    from corehooks.core.group import CallbackGroup
    from corehooks.core.hooks import (
        AnyCallback,
        Callback,
        CosmosHooks,
        OnAfterBackward,
        OnAfterDataloading,
        OnAfterForward,
        OnAppEnd,
        OnAttach,
        OnBeforeBackward,
        OnBeforeDataloading,
        OnBeforeForward,
        OnBeforeLogMetrics,
        OnBeforeOptimizerStep,
        OnBeforeZeroGrad,
        OnCheckStep,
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
    from corehooks.core.run import Requests, Run
    from corehooks.core.step import StepCheck
    from corehooks.train.trainer import Trainer
    from corehooks.weights.adamw import FusedAdamW
    from corehooks.weights.combined import CombinedOptimizer
    from corehooks.weights.decay import (
        CosineDecay,
        HalfLifeDecay,
        InverseDecay,
        PowerDecay,
        UniformDecay,
        WarmupDecay,
    )
    from corehooks.weights.ema import EMA
    from corehooks.weights.masters import MasterWeightOptimizer
    from corehooks.weights.posthoc import reconstruct_ema
else:
    # Names load on first use, so that the mypy plugin imports no torch.
    _HOMES = {
        "CallbackError": "core.check",
        "check_callback": "core.check",
        "missing_hooks": "core.check",
        "callback": "core.check",
        "build_callbacks": "_config",
        "FunctionCallback": "callbacks.function",
        "CallbackGroup": "core.group",
        "Requests": "core.run",
        "Run": "core.run",
        "StepCheck": "core.step",
        "CombinedOptimizer": "weights.combined",
        "CheckpointError": "_checkpoint.folders",
        "Trainer": "train.trainer",
        "PowerDecay": "weights.decay",
        "read_weights": "_export.weights",
        "CosineDecay": "weights.decay",
        "HalfLifeDecay": "weights.decay",
        "InverseDecay": "weights.decay",
        "UniformDecay": "weights.decay",
        "WarmupDecay": "weights.decay",
        "EMA": "weights.ema",
        "FusedAdamW": "weights.adamw",
        "reconstruct_ema": "weights.posthoc",
        "MasterWeightOptimizer": "weights.masters",
    }

    def __getattr__(name: str) -> object:
        if name in ("callbacks", "ops"):
            return import_module(f"corehooks.{name}")
        if name not in __all__:
            raise AttributeError(f"module 'corehooks' has no attribute {name!r}")
        value = getattr(import_module(f"corehooks.{_HOMES.get(name, 'core.hooks')}"), name)
        globals()[name] = value
        return value

    def __dir__() -> list[str]:
        return [*__all__, "__version__", "callbacks", "ops"]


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
    "UniformDecay",
    "WarmupDecay",
    "build_callbacks",
    "callback",
    "check_callback",
    "missing_hooks",
    "read_weights",
    "reconstruct_ema",
]
