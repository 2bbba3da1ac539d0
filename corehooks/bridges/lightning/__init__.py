"""corehooks callbacks inside Lightning."""

from corehooks.bridges.lightning._bridge import LightningBridge
from corehooks.bridges.lightning._functions import ModelCallback

__all__ = ["LightningBridge", "ModelCallback"]
