"""Counts the optimizer steps that were really taken, and updates an average when that is due."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from corehooks._optimizers import followers_of, is_deepspeeds, leaf_optimizers, scale_of
from corehooks.weights._averager import Averager
from corehooks.weights._followers import Ticket
from corehooks.weights._verdict import Verdict


class Cadence:
    """Whether a step was skipped stays on the device, and is read in the step after it."""

    def __init__(self, every: int, pending: int = 0) -> None:
        self._every, self._pending = every, pending
        self._unsure: tuple[Verdict, int] | None = None  # What is pending unless it was skipped.
        self._stepping: dict[int, Any] = {}  # The optimizers of this step.
        self._steps_several = False
        self._scale: tuple[Any, Tensor] | None = None
        self._ticket: Ticket | None = None

    @property
    def pending(self) -> int:
        """The steps since the last update."""
        if self._unsure is not None:
            verdict, pending = self._unsure
            self._pending, self._unsure = self._pending if verdict.skipped() else pending, None
        return self._pending

    def reset(self, pending: int = 0) -> None:
        self.abandon_step()
        self._pending, self._unsure = pending, None

    def before_step(self, averager: Averager | None, optimizer: Any, scaler: Any) -> None:
        # Fused optimizers step even when the scaler says skip, so only the scale's drop tells.
        scale = scale_of(scaler)
        self._scale = None if scale is None else (scaler, scale.clone())
        # With several, as in a GAN, the one update must wait for the last of them.
        self._steps_several |= bool(self._stepping)
        self._stepping[id(optimizer)] = optimizer
        if averager is not None:
            averager.before_step()
            if not self._steps_several:
                averager.optimizer = optimizer
                due = self.pending + 1 >= self._every
                self._ticket = averager.join(self.pending + 1) if due else None

    def after_step(self, averager: Averager | None, optimizer: Any) -> Any:
        """Returns the optimizer, or all of them if several stepped."""
        stepped = list(self._stepping.values()) if len(self._stepping) > 1 else optimizer
        skip = self._skip(stepped)
        updated = self.abandon_step()
        if averager is not None:
            averager.begin_averaging(weights_are_unstepped=False)
            averager.optimizer, steps = stepped, self.pending + 1
            if steps >= self._every and not updated:
                averager.update(steps, skip)
            pending = 0 if steps >= self._every else steps
            if skip is None or pending == self._pending:
                self._pending = pending
            else:
                self._unsure = Verdict(skip), pending
        return stepped

    def abandon_step(self) -> bool:
        """Returns whether the optimizer's pass has made the update."""
        ticket, self._ticket, self._stepping, self._scale = self._ticket, None, {}, None
        return ticket is not None and ticket.cancel()

    def _skip(self, optimizer: Any) -> Tensor | None:
        ours = filter(None, map(followers_of, leaf_optimizers(optimizer)))
        flags = [each.skipped.reshape(()) for each in ours if each.skipped is not None]
        if is_deepspeeds(optimizer) and getattr(optimizer, "overflow", False):
            return torch.ones((), device="cpu")
        if self._scale is not None:
            scaler, before = self._scale
            flags.append((scale_of(scaler) < before).float().reshape(()))  # type: ignore[operator]
        if len(flags) > 1:
            return torch.stack([flag.to(flags[0].device) for flag in flags]).sum()
        return flags[0] if flags else None
