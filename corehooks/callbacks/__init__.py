"""The built-in callbacks. Each loads on first use."""

from typing import TYPE_CHECKING

from corehooks.core._lazy import lazy_names

if TYPE_CHECKING:
    from corehooks.callbacks.best_checkpoint import BestCheckpointCallback
    from corehooks.callbacks.clock import ClockCallback
    from corehooks.callbacks.early_stopping import EarlyStoppingCallback
    from corehooks.callbacks.ema import EMACallback
    from corehooks.callbacks.function import FunctionCallback
    from corehooks.callbacks.garbage import GarbageCollectorCallback
    from corehooks.callbacks.grad_clip import GradClipCallback
    from corehooks.callbacks.iteration_logger import IterationLoggerCallback
    from corehooks.callbacks.jsonl import JSONLLoggerCallback
    from corehooks.callbacks.low_precision import LowPrecisionCallback
    from corehooks.callbacks.norms import NormMonitorCallback
    from corehooks.callbacks.nvtx import NVTXCallback
    from corehooks.callbacks.profiler import ProfilerStepCallback
    from corehooks.callbacks.progress import ProgressBarCallback
    from corehooks.callbacks.sampling import SamplingCallback
    from corehooks.callbacks.snapshots import EMASnapshotCallback
    from corehooks.callbacks.speed import SpeedMonitorCallback
    from corehooks.callbacks.tensorboard import TensorBoardCallback
    from corehooks.callbacks.wandb import WandBCallback
else:
    _HOMES = {
        "BestCheckpointCallback": "callbacks.best_checkpoint",
        "ClockCallback": "callbacks.clock",
        "EarlyStoppingCallback": "callbacks.early_stopping",
        "EMACallback": "callbacks.ema",
        "FunctionCallback": "callbacks.function",
        "GarbageCollectorCallback": "callbacks.garbage",
        "GradClipCallback": "callbacks.grad_clip",
        "IterationLoggerCallback": "callbacks.iteration_logger",
        "JSONLLoggerCallback": "callbacks.jsonl",
        "LowPrecisionCallback": "callbacks.low_precision",
        "NormMonitorCallback": "callbacks.norms",
        "NVTXCallback": "callbacks.nvtx",
        "ProfilerStepCallback": "callbacks.profiler",
        "ProgressBarCallback": "callbacks.progress",
        "SamplingCallback": "callbacks.sampling",
        "EMASnapshotCallback": "callbacks.snapshots",
        "SpeedMonitorCallback": "callbacks.speed",
        "TensorBoardCallback": "callbacks.tensorboard",
        "WandBCallback": "callbacks.wandb",
    }
    __getattr__ = lazy_names(globals(), _HOMES)

    def __dir__() -> list[str]:
        return __all__


__all__ = [
    "BestCheckpointCallback",
    "ClockCallback",
    "EMACallback",
    "EMASnapshotCallback",
    "EarlyStoppingCallback",
    "FunctionCallback",
    "GarbageCollectorCallback",
    "GradClipCallback",
    "IterationLoggerCallback",
    "JSONLLoggerCallback",
    "LowPrecisionCallback",
    "NVTXCallback",
    "NormMonitorCallback",
    "ProfilerStepCallback",
    "ProgressBarCallback",
    "SamplingCallback",
    "SpeedMonitorCallback",
    "TensorBoardCallback",
    "WandBCallback",
]
