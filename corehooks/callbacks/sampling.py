"""Samples from the raw weights and from each average while training."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from torch import Tensor, nn

from corehooks._torch import collectives, module_utils
from corehooks._torch.evaluation import evaluating
from corehooks._torch.optimizers import optimizer_in_eval_mode
from corehooks.callbacks._attached import Attached
from corehooks.core import _checks
from corehooks.run import _media
from corehooks.run._protocols import OwnsWeights
from corehooks.run.run import NO_MEDIA_LISTENER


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

    needed_hooks = ("on_training_step_end",)
    optional_hooks = ("on_before_zero_grad",)
    _optimizer: Any = None  # Within a step.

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
        if self._seed >= 2**64:
            raise ValueError(f"seed must be below 2**64, not {seed}. Pass seed % 2**64.")

    def on_train_start(self, model: nn.Module, iteration: int = 0) -> None:
        run = self._run
        collectives.agree(run, "how often they sample", self._every, collectives.SAME_CALLBACKS)
        if run.rank != 0:
            return
        if not run.logs_media():
            warnings.warn(
                f"SamplingCallback's samples will be lost. {NO_MEDIA_LISTENER}", stacklevel=1
            )
        if run.max_iter and self._every > run.max_iter:
            warnings.warn(
                f"SamplingCallback will never sample: every is {self._every}, but the run has "
                f"{run.max_iter} steps.",
                stacklevel=1,
            )

    def on_before_zero_grad(
        self, model: nn.Module, optimizer: Any, scheduler: Any, iteration: int = 0
    ) -> None:
        self._optimizer = optimizer

    def on_training_step_end(
        self, model: nn.Module, data_batch: Any, output_batch: Any, loss: Any, iteration: int = 0
    ) -> None:
        optimizer, self._optimizer = self._optimizer, None
        if iteration % self._every == 0:
            with optimizer_in_eval_mode(optimizer):
                self._sample_all(model)

    def _sample_all(self, model: nn.Module) -> None:
        samples: dict[str, Tensor | str] = {}
        for label, weights in self._weights_to_sample(model).items():
            with evaluating(model, self._seed), weights:
                try:
                    result = self._sample(model)
                finally:
                    module_utils.reshard(model)  # Or FSDP2 would keep these weights gathered.
                if result is not None or self._run.rank == 0:
                    # Now, as a sample may be a view of the weights that are swapped in.
                    flat = _media.flatten(f"{self._name}/{label}", result)
                    samples |= {n.removeprefix(f"{self._name}/"): v for n, v in flat.items()}
        if self._run.rank == 0 and self._run.logs_media():
            self._run.record_media(self._name, samples)

    def _weights_to_sample(self, model: nn.Module) -> dict[str, AbstractContextManager[None]]:
        """By label, a block for the raw weights and for each average that has been updated."""
        ema_callbacks = (each for each in self._run.callbacks if isinstance(each, OwnsWeights))
        # An average keeps its number, whether or not earlier ones have started.
        swaps = enumerate(swap for each in ema_callbacks for swap in each.swaps(model))
        averages = {f"ema_{n}" if n else "ema": swap for n, swap in swaps if swap is not None}
        return {"raw": nullcontext(), **averages}
