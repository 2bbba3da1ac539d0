"""Runs a model in eval mode without leaving a trace on training."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn

from corehooks import _random


@contextmanager
def evaluating(model: nn.Module, device: torch.device) -> Iterator[None]:
    """Eval mode and no gradients. Each module's mode and the random state then come back."""
    modes = [(module, module.training) for module in model.modules()]
    random_state = _random.get_state(device)
    try:
        model.eval()
        with torch.no_grad():
            yield
    finally:
        for module, training in modes:  # Parents come first. Some layers override train().
            if module.training != training:
                module.train(training)
        _random.set_state(random_state, device)
