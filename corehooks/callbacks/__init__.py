"""The built-in callbacks."""

from corehooks.callbacks.ema import EMACallback
from corehooks.callbacks.progress import ProgressBarCallback

__all__ = ["EMACallback", "ProgressBarCallback"]
