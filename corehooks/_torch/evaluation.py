"""Runs a model in eval mode without leaving a trace on training."""

from __future__ import annotations

import random
import sys
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn

from corehooks._torch import rng


@contextmanager
def evaluating(model: nn.Module, seed: int | None = None) -> Iterator[None]:
    """Eval mode and no gradients. Each module's mode and the random state then come back.

    With a `seed`, the global generators start from that inside the block.
    """
    modes = [(module, module.training) for module in model.modules()]
    devices = {rng.device_of(model)}
    if torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
        # The model may be spread over several GPUs, and seeding reaches all of them.
        devices |= {torch.device("cuda", index) for index in range(torch.cuda.device_count())}
    random_states = {device: rng.get_state(device) for device in devices}
    try:
        model.eval()
        if seed is not None:
            _seed(seed)
        with torch.no_grad():
            yield
    finally:
        for module, training in modes:  # Parents come first. Some layers override train().
            if module.training != training:
                module.train(training)
        for device, state in random_states.items():
            rng.set_state(state, device)


def _seed(seed: int) -> None:
    random.seed(seed)
    if numpy_random := sys.modules.get("numpy.random"):
        numpy_random.seed(seed % 2**32)
    torch.manual_seed(seed)
