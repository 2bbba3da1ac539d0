"""What an EMACallback does, and its interface within the package."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from corehooks import _modules
from corehooks._optimizers import has_modes, leaf_optimizers
from corehooks.callbacks._cadence import Cadence
from corehooks.callbacks._raw_weights import RawWeights
from corehooks.weights import _loading
from corehooks.weights._averager import Averager
from corehooks.weights._swap import Block
from corehooks.weights.decay import Decay
from corehooks.weights.ema import EMA, averager_of


@dataclass(eq=False)
class Averaging:
    decays: tuple[Decay, ...]
    options: dict[str, Any]
    cadence: Cadence
    validate_with: int | None
    backup_device: torch.device | None
    side_stream: bool = False
    apply_at_end: bool = False
    start_from: tuple[Any, int | None] | None = None
    """An average to start from, and its steps."""
    ema: EMA | None = None
    loaded: Mapping[str, Any] | None = None
    """State that came before the model did."""
    raw: RawWeights | None = None
    """While the average stands in their place for good."""
    scored: bool = False
    previews: bool = False
    """Whether a validation before any training scores `start_from`."""
    restarts: bool = False
    """Whether new models keep coming, as in a search, and each starts from `start_from`."""
    _previewing: bool = False
    _swap: Block | None = None
    _exchange: bool = True
    _resting: list[Any] = field(default_factory=list)

    @property
    def averager(self) -> Averager | None:
        return None if self.ema is None else averager_of(self.ema)

    def start(self, model: nn.Module, optimizer: object = None, iteration: int = 0) -> None:
        ema = EMA(model, self.decays, optimizer=optimizer, **self.options)
        averager_of(ema).side_stream = self.side_stream
        if self.loaded is not None:
            ema.load_state_dict(self.loaded)
        elif self.start_from is not None:
            _loading.load_average(
                averager_of(ema), self.start_from[0], None, self.start_from[1], iteration
            )
        elif optimizer is None:  # Other callbacks may be yet to load or initialise the weights.
            averager_of(ema).keep_to_the_weights()
        self.ema, self.loaded = ema, None
        if not (self.restarts or self._previewing):
            self.start_from = None

    def start_if_loaded(self, model: nn.Module) -> None:
        if self.loaded is not None:
            self.start(model)

    def forget(self) -> None:
        """For weights that the average does not belong to."""
        self.swap_out()
        self.ema = self.loaded = self.raw = None
        self.previews = False
        self.cadence.reset()

    def swap_in(self, model: nn.Module) -> None:
        self.start_if_loaded(model)
        self.swap_out()
        if self.previews and self.ema is None and self.start_from is not None:
            self._previewing = True
            self.start(model)
        # Until its first update, the average is an old copy that the live weights have overtaken.
        if (
            (averager := self.averager)
            and averager.counts.updates
            and self.validate_with is not None
        ):
            # A schedule-free optimizer rewrites the weights in eval(), so that must come first.
            self._resting = [
                each
                for each in leaf_optimizers(averager.optimizer)
                if has_modes(each) and each.param_groups[0].get("train_mode")
            ]
            for optimizer in self._resting:
                optimizer.eval()
            self._swap = averager.swapped(self.validate_with, self.backup_device, self._exchange)
            self._swap.__enter__()
            self._swap.watch()
            self.scored = True

    def swap_out(self) -> None:
        if self._previewing:  # A resume may yet come, and win.
            self.ema, self._previewing = None, False
        if self._swap is None:
            return
        written = self._swap.was_written()
        self._swap.close()
        self._swap = None
        while self._resting:
            self._resting.pop().train()
        if written:
            self._exchange = False
            warnings.warn(
                "Something wrote to the weights during validation, and so to the average, which "
                "had traded places with them. From now on the weights are backed up instead.",
                RuntimeWarning,
                stacklevel=2,
            )

    def apply(self, model: nn.Module) -> None:
        """Writes the average into the model, and keeps the raw weights for a resume."""
        self.start_if_loaded(model)
        if (averager := self.averager) and averager.counts.updates:
            self.raw = self.raw or RawWeights.of(averager)
            self.raw.is_back = False
            averager.copy_to_own_model(self.validate_with or 0)

    def check_model(self, model: nn.Module) -> None:
        if (averager := self.averager) and averager.model is not _modules.unwrap(model):
            raise RuntimeError("This EMACallback averages another model. Make a new one for each.")
