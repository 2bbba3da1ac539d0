"""Tells the steps of the optimizers that train an average's weights from any others."""

from __future__ import annotations

import warnings
from typing import Any

from torch import nn

from corehooks._optimizers import leaf_optimizers, parameters_of
from corehooks.weights._tracked import TrackedTensors


class OwnSteps:
    """The optimizers that have stepped an average's weights since the last `on_before_zero_grad`.

    In a GAN, a generator's average must not count the critic's steps.
    """

    def __init__(self) -> None:
        self.has_seen_several = False
        self._stepping: dict[int, Any] = {}
        self._was_announced = False
        self._has_seen_holder = self._has_counted = self._has_ignored = False
        self._latest: dict[int, Any] = {}  # The optimizers of the last step that counted.
        self._sat_out: dict[int, Any] = {}
        self._has_warned = False

    def announce(self) -> None:
        """Notes that the loop names this step's optimizers in `on_before_optimizer_step`."""
        self._was_announced = True

    def trains(self, optimizer: Any, tracked: TrackedTensors) -> bool:
        """Whether this optimizer's step moves any averaged weight. If that cannot be told, yes."""
        held = [p for leaf in leaf_optimizers(optimizer) for p in parameters_of(leaf)]
        if not tracked.parameter_ids.isdisjoint(map(id, held)):
            self._has_seen_holder = True
            return True
        if not (held and tracked.parameters and all(isinstance(p, nn.Parameter) for p in held)):
            return True  # DeepSpeed and Megatron step flat copies of their own.
        in_model = {id(entry.parameter) for entry in tracked.all}
        if self._has_seen_holder or not in_model.isdisjoint(map(id, held)):
            return False
        # Either another network's, or fp32 copies that the loop writes back into this one.
        return any(parameter.grad is not None for parameter in tracked.parameters)

    def add(self, optimizer: Any) -> None:
        self._stepping[id(optimizer)] = optimizer
        self.has_seen_several |= len(self._stepping) > 1

    def take(self, optimizer: Any, tracked: TrackedTensors | None) -> Any:
        """Ends the step. Gives its optimizer, a list if there were several, or None for none.

        `optimizer` is that of `on_before_zero_grad`, for a loop that fires no other hook.
        """
        if not (self._was_announced or self._stepping) and (
            tracked is None or self.trains(optimizer, tracked)
        ):
            self.add(() if optimizer is None else optimizer)
        stepping = self._stepping
        self.forget_step()
        if not stepping:
            self._has_ignored = True
            return None
        self._has_counted = True
        if tracked is not None:
            self._warn_if_they_alternate(stepping)
        return list(stepping.values()) if len(stepping) > 1 else next(iter(stepping.values()))

    def forget_step(self) -> None:
        self._stepping, self._was_announced = {}, False

    def warn_if_none(self) -> None:
        if self._has_ignored and not self._has_counted:
            warnings.warn(
                "EMACallback never updated, because no optimizer that stepped holds any of the "
                "weights that it averages. Check its exclude, and the model that it was given.",
                stacklevel=3,
            )

    def _warn_if_they_alternate(self, stepping: dict[int, Any]) -> None:
        """An EMA has one count of steps, which cannot be that of two rates."""
        leaves = {id(leaf): leaf for leaf in leaf_optimizers(list(stepping.values()))}
        if not self._has_warned and not self._sat_out.keys().isdisjoint(leaves):
            self._has_warned = True
            warnings.warn(
                "EMACallback averages the weights of optimizers that do not step together, and "
                "counts the steps of all, so the average of one that sits out is too short. Give "
                "each optimizer's weights an EMACallback of their own, with exclude= for the rest.",
                RuntimeWarning,
                stacklevel=3,
            )
        if absent := {key: leaf for key, leaf in self._latest.items() if key not in leaves}:
            self._sat_out = absent  # Only the last, or each replaced optimizer would be kept alive.
        self._latest = leaves
