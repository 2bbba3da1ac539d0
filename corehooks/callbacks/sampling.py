"""Samples from the raw weights and from each average while training."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from torch import Tensor, nn

from corehooks import _checks, _modules, _ranks
from corehooks._evaluation import evaluating
from corehooks.callbacks._attached import Attached
from corehooks.callbacks.ema import EMACallback
from corehooks.core import _media

Weights = Callable[[], AbstractContextManager[object]]
"""Makes a block in which the model has certain weights."""


class SamplingCallback(Attached):
    """Calls `sample(model)` with the raw weights and with each average, and logs what it returns.

    Each call is in eval mode, without gradients, and starts from the same seed, so samples can be
    compared. Training goes on bit for bit as it would have. All ranks call it, and rank 0 logs
    `samples/raw`, `samples/ema`, `samples/ema_1` and so on.

    Args:
        sample: Returns what `Run.record_media` takes. Other ranks than 0 may return None.
        every: Sample after every so many optimizer steps.
        seed: For the global generators of torch, Python and NumPy, on every rank.
        name: What the logged names start with.
    """

    def __init__(
        self,
        sample: Callable[[Any], Tensor | str | Mapping[str, Any] | None],
        every: int,
        *,
        seed: int = 0,
        name: str = "samples",
    ) -> None:
        super().__init__()
        if not callable(sample):
            raise TypeError(f"sample must be a function of the model, not {sample!r}.")
        if not isinstance(name, str) or not name:
            raise TypeError(f"name must be text, not {name!r}.")
        self._sample, self._name = sample, name
        self._every = _checks.count("every", every)
        self._seed = _checks.count("seed", seed, 0)

    def on_train_start(self, model: nn.Module, iteration: int = 0) -> None:
        run = self._run
        _ranks.agree(run, "how often they sample", self._every, _ranks.SAME_CALLBACKS)
        if run.rank != 0:
            return
        if not run._logs_media():
            warnings.warn(
                f"SamplingCallback's samples will be lost. {_media.NO_LISTENER}", stacklevel=1
            )
        if run.max_iter and self._every > run.max_iter:
            warnings.warn(
                f"SamplingCallback will never sample: every is {self._every}, but the run has "
                f"{run.max_iter} steps.",
                stacklevel=1,
            )

    def on_training_step_end(
        self, model: nn.Module, data_batch: Any, output_batch: Any, loss: Any, iteration: int = 0
    ) -> None:
        if iteration % self._every:
            return
        media: dict[str, Tensor | str] = {}
        for label, weights in self._weights_to_sample(model):
            with evaluating(model, self._seed), weights():
                try:
                    result = self._sample(model)
                finally:
                    _modules.reshard(model)  # Or FSDP2 would keep these weights gathered.
                if result is not None or self._run.rank == 0:
                    media |= _media.flatten(f"{self._name}/{label}", result)
        if self._run.rank == 0:
            self._run._log_media(media)

    def _weights_to_sample(self, model: nn.Module) -> Iterator[tuple[str, Weights]]:
        """Yields the raw weights, and each average that has been updated, with their labels."""
        yield "raw", nullcontext
        first = 0  # An average keeps its number, whether or not earlier ones have started.
        for callback in self._run._callbacks():
            if isinstance(callback, EMACallback) and callback._goes_with_weights():
                for number, weights in enumerate(callback._averages_to_sample(model), first):
                    yield f"ema_{number}" if number else "ema", weights
                first += len(callback._decays)
