"""corehooks callbacks inside the Hugging Face Trainer."""

from corehooks.bridges.hf._bridge import HFBridge

__all__ = ["HFBridge"]
