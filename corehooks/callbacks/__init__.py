"""The built-in callbacks. Each loads on first use."""

from typing import TYPE_CHECKING

from corehooks.core._lazy import load_lazily

if TYPE_CHECKING:
    from corehooks.callbacks.best_checkpoint import BestCheckpointCallback as BestCheckpointCallback
    from corehooks.callbacks.clock import ClockCallback as ClockCallback
    from corehooks.callbacks.early_stopping import EarlyStoppingCallback as EarlyStoppingCallback
    from corehooks.callbacks.ema import EMACallback as EMACallback
    from corehooks.callbacks.function import FunctionCallback as FunctionCallback
    from corehooks.callbacks.garbage import GarbageCollectorCallback as GarbageCollectorCallback
    from corehooks.callbacks.grad_clip import GradClipCallback as GradClipCallback
    from corehooks.callbacks.iteration_logger import (
        IterationLoggerCallback as IterationLoggerCallback,
    )
    from corehooks.callbacks.jsonl import JSONLLoggerCallback as JSONLLoggerCallback
    from corehooks.callbacks.low_precision import LowPrecisionCallback as LowPrecisionCallback
    from corehooks.callbacks.norms import NormMonitorCallback as NormMonitorCallback
    from corehooks.callbacks.nvtx import NVTXCallback as NVTXCallback
    from corehooks.callbacks.profiler import ProfilerStepCallback as ProfilerStepCallback
    from corehooks.callbacks.progress import ProgressBarCallback as ProgressBarCallback
    from corehooks.callbacks.sampling import SamplingCallback as SamplingCallback
    from corehooks.callbacks.snapshots import EMASnapshotCallback as EMASnapshotCallback
    from corehooks.callbacks.speed import SpeedMonitorCallback as SpeedMonitorCallback
    from corehooks.callbacks.tensorboard import TensorBoardCallback as TensorBoardCallback
    from corehooks.callbacks.wandb import WandBCallback as WandBCallback
else:
    load_lazily(globals())
