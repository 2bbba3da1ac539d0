"""All that an EMA and an optimizer know of each other."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor


class FusableAverages(dict[int, Sequence[Tensor]]):
    """An EMA's averages, by the id of their parameter.

    It never changes, so an optimizer may keep what it derives from one for as long as that lives.
    """


@dataclass(eq=False)
class FusedUpdate:
    """Averages for an optimizer to move in its next step. The step fills in the rest."""

    fusable: FusableAverages
    lerp_weights: Sequence[float]
    """One minus the decay, for each average."""
    done: frozenset[int] | None = None
    """The ids of the parameters whose averages it has moved. None until there is a step."""
    skip: Tensor | None = None
    """Not 0 if the device skipped that step."""
