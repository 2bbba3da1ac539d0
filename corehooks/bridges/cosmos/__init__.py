"""corehooks callbacks inside NVIDIA Cosmos, and Cosmos's callbacks in our group."""

from corehooks.bridges.cosmos._bridge import CosmosBridge
from corehooks.bridges.cosmos._ema import EMAModelCallback, FusedEMAUpdater
from corehooks.bridges.cosmos._group import CallBackGroup

__all__ = ["CallBackGroup", "CosmosBridge", "EMAModelCallback", "FusedEMAUpdater"]
