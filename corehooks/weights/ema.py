"""Exponential moving averages of a model's weights."""

from __future__ import annotations

import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, Literal

import torch
from torch import Tensor, nn

from corehooks import _checks, _modules
from corehooks._tensors import local
from corehooks.ops._plan import Sweep
from corehooks.ops._validate import check_not_freed
from corehooks.weights import _ema_state, _matching
from corehooks.weights._inventory import Inventory, Slot, check_patterns, matches
from corehooks.weights._optimizers import leaf_optimizers, master_pairs
from corehooks.weights._shadow import Shadow, conformed, is_fractional
from corehooks.weights._swap import Swap, is_swapped
from corehooks.weights._updater import Updater
from corehooks.weights.decay import DEFAULT_DECAY, Decay, as_decays, decay_over
from corehooks.weights.masters import MasterWeightOptimizer


class EMA:
    """One or more averages of a model's weights, in fp32, starting as a copy of them.

    Args:
        model: Plain, compiled, DDP or FSDP2. The averages follow its live tensors by name.
        decay: A number, a schedule, or a list of them for several averages.
        buffers: Whether floating-point buffers are copied at each update, or averaged.
        optimizer: If it keeps master weights, the averages follow those.
        exclude: Names of tensors or modules to leave out, with shell wildcards.
        device: Where to keep the averages. By default, beside the weights.
        skip_nonfinite: Skip an update if a weight is NaN or infinite. This waits for the GPU.
    """

    def __init__(
        self,
        model: nn.Module,
        decay: Decay | Sequence[Decay] = DEFAULT_DECAY,
        buffers: Literal["copy", "average"] = "copy",
        optimizer: object = None,
        *,
        exclude: str | Iterable[str] = (),
        device: torch.device | str | None = None,
        skip_nonfinite: bool = False,
    ) -> None:
        _checks.choice("buffers", buffers, ("copy", "average"))
        self._decays = as_decays(decay)
        self._average_buffers = buffers == "average"
        self._exclude = [exclude] if isinstance(exclude, str) else list(exclude)
        # As a tensor reports it: "cuda" compares unequal to "cuda:0".
        self._device = None if device is None else torch.empty(0, device=device).device
        self._skip_nonfinite = skip_nonfinite
        self._check_arguments(model, self._exclude)
        self._model = _modules.unwrap(model)
        self._optimizer = optimizer
        self._num_updates = 0
        self._steps = 0
        self._attempts = 0  # Updates made or skipped, which tells a caller that an armed one ran.
        self._swaps: list[Swap] = []
        self._shadows: list[Shadow] = []
        self._planned: tuple[Inventory, Updater] | None = None
        self._follow_model()

    @property
    def num_updates(self) -> int:
        return self._num_updates

    def update(self, steps: int = 1) -> bool:
        """Moves the averages toward the weights. Returns False if `skip_nonfinite` prevented that.

        An update that stands for several optimizer `steps` uses the product of their decays.
        """
        if torch.compiler.is_compiling():
            # Traced, the schedule's ever-changing numbers would cause a recompilation each step.
            updated: bool = torch.compiler.disable(self._update)(steps)  # type: ignore[no-untyped-call]
            return updated
        return self._update(steps)

    @contextmanager
    def fused_update(self, steps: int = 1) -> Iterator[None]:
        """Updates within the step of a `MasterWeightOptimizer`, in one pass with its write-back.

        If the block takes no step, as when GradScaler skips it, there is no update.
        """
        optimizer = self._fusable_optimizer()
        if optimizer is None:
            raise ValueError(
                "fused_update() needs EMA(model, optimizer=...) with one MasterWeightOptimizer. "
                "With any other, call update() after the step."
            )
        self._arm(optimizer, steps)
        try:
            yield
        finally:
            optimizer._write_back_once = None

    @contextmanager
    def swapped(
        self, index: int = 0, *, backup_device: torch.device | str | None = None
    ) -> Iterator[None]:
        """Inside the block the model has the average's values; after it, its own bit for bit.

        Parameters of the average's dtype trade places with it. Others, and buffers, are backed
        up on `backup_device`: by default, where the averages are.
        """
        self._check_index(index)
        backup = self._device if backup_device is None else torch.device(backup_device)
        with ExitStack() as stack:
            if self._swaps:  # The outer block's average may be lying in the model.
                self._swaps[-1].take_out()
                stack.callback(self._swaps[-1].put_in)
            else:
                self._follow_model()
            swap = Swap(self._model, self._shadows, index, backup)
            swap.put_in()
            stack.callback(swap.take_out)
            self._swaps.append(swap)
            stack.callback(self._swaps.pop)
            yield

    def model_state_dict(self, index: int = 0) -> dict[str, Any]:
        """The unwrapped model's state dict, with views of the average in place of the weights."""
        self._check_index(index)
        self._refuse_while_swapped("model_state_dict")
        self._follow_model()
        # Put in the weights' places for a moment, so that state-dict hooks work on the average.
        with ExitStack() as restore:
            for shadow in self._shadows:
                for holder, key in shadow.slot.places:
                    restore.callback(holder.__setitem__, key, holder[key])
                    holder[key] = shadow.value(index)
            return self._model.state_dict()

    def state_dict(self) -> dict[str, Any]:
        """Views of the averages, and the counts. It loads with `weights_only=True`."""
        self._refuse_while_swapped("state_dict")
        inventory, _ = self._follow_model()
        counts = len(self._decays), self._num_updates, self._steps
        return _ema_state.pack(self._included(inventory), self._shadows, *counts)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Loads all of `state`, or raises and changes nothing."""
        self._refuse_while_swapped("load_state_dict")
        inventory, _ = self._follow_model()
        saved = _ema_state.unpack(
            state, self._included(inventory), self._shadows, len(self._decays)
        )
        counts = int(state["num_updates"]), int(state["steps"])
        known = {shadow.slot: shadow for shadow in self._shadows}
        with torch.inference_mode(False), torch.no_grad():
            # The state decides what has an average: freezing may be yet to happen in this run.
            shadows = [known.get(slot) or self._new_shadow(slot, None) for slot in saved]
            for shadow in shadows:
                _ema_state.write(shadow, saved[shadow.slot])
        self._shadows, self._planned = shadows, None
        self._num_updates, self._steps = counts

    def __getstate__(self) -> dict[str, Any]:
        self._refuse_while_swapped("Copying or pickling an EMA")
        return {**vars(self), "_planned": None}

    def __repr__(self) -> str:
        return f"EMA(decay={list(self._decays)}, num_updates={self._num_updates})"

    @staticmethod
    def _check_arguments(model: nn.Module, exclude: Sequence[str]) -> None:
        check_patterns(Inventory(model).slots, exclude)

    def _update(self, steps: int, write_back: MasterWeightOptimizer | None = None) -> bool:
        self._refuse_while_swapped("update")
        last = self._steps + _checks.count("steps", steps)
        weights = [1 - decay_over(decay, self._steps + 1, last) for decay in self._decays]
        pairs = [] if self._optimizer is None else master_pairs(self._optimizer)
        planned = self._planned
        if not (planned and planned[0].unchanged() and planned[1].fits(pairs)):
            planned = self._follow_model()
        updater = planned[1]
        if updater.is_capturing():
            raise RuntimeError(
                "EMA.update() cannot be captured in a CUDA graph, which would freeze its schedule "
                "and its count. Call it after the replay, or capture ops.ema_update_."
            )
        self._attempts += 1
        if self._skip_nonfinite and not updater.all_finite():
            if write_back:
                write_back._write_back()
            warnings.warn(
                f"EMA update {self._num_updates + 1} was skipped: a weight is NaN or infinite.",
                RuntimeWarning,
                stacklevel=3,
            )
            return False
        if write_back:
            updater.run_with_write_back(weights)
        else:
            updater.run(weights)
        self._num_updates, self._steps = self._num_updates + 1, last
        return True

    def _fusable_optimizer(self) -> MasterWeightOptimizer | None:
        leaves = list(leaf_optimizers(self._optimizer))
        only = leaves[0] if len(leaves) == 1 else None
        return only if isinstance(only, MasterWeightOptimizer) else None

    def _arm(self, optimizer: MasterWeightOptimizer, steps: int) -> None:
        """Has the optimizer's next write-back, and only that one, update the averages too."""
        earlier = optimizer._write_back_once

        def write_back() -> None:
            if earlier or self._fusable_optimizer() is not optimizer:
                (earlier or optimizer._write_back)()  # Another EMA may have come first.
                self._update(steps)
                return
            try:
                self._update(steps, write_back=optimizer)
            except BaseException:
                optimizer._write_back()  # Or the next step would take the old weights for a load.
                raise

        optimizer._write_back_once = write_back

    def _follow_model(self) -> tuple[Inventory, Updater]:
        """Matches the averages to the model as it is now."""
        inventory, pairs = Inventory(self._model), master_pairs(self._optimizer)
        masters = {id(parameter): master for parameter, master in pairs}
        slots = self._included(inventory)
        matched = _matching.match(slots, self._shadows)
        shadows, kept = [], set()
        with torch.inference_mode(False), torch.no_grad():
            for slot in slots:
                if old := matched.get(slot):
                    shadows.append(self._new_shadow(slot, old, reuse=old not in kept))
                    kept.add(old)
                elif slot.is_buffer or slot.tensor.requires_grad:
                    shadows.append(self._new_shadow(slot, None, masters.get(id(slot.tensor))))
        lost = [
            shadow.name
            for shadow in self._shadows
            if shadow.averaged and shadow not in kept and not shadow.values[0].is_meta
        ]
        if lost:
            warnings.warn(
                f"The model has lost, resized or reparametrized {_checks.some_of(lost)}. The "
                "average of a removed tensor is dropped, and any other starts again as a copy.",
                RuntimeWarning,
                stacklevel=3,
            )
        self._shadows = shadows
        self._planned = inventory, Updater(shadows, pairs)
        return self._planned

    def _included(self, inventory: Inventory) -> list[Slot]:
        return [slot for slot in inventory.slots if not matches(slot, self._exclude)]

    def _new_shadow(
        self, slot: Slot, old: Shadow | None, master: Tensor | None = None, reuse: bool = False
    ) -> Shadow:
        live = slot.tensor
        if old is None:
            check_not_freed(local(live), slot.names[0])
        averaged = is_fractional(live) and (self._average_buffers or not slot.is_buffer)
        indices = range(len(self._decays) if averaged else 1)
        starts = [old.value(i) if old else live if master is None else master for i in indices]
        reuse = reuse and old is not None and old.averaged == averaged
        values = conformed(starts, live, self._device, reuse=reuse)
        if master is not None and live.dtype != master.dtype:
            for value in values:  # The weights may have been loaded since the master was made.
                Sweep("refresh")([[live], [value]])
        return Shadow(slot, averaged, values, None if slot.is_buffer else live)

    def _check_index(self, index: int) -> None:
        if _checks.count("index", index, -len(self._decays)) >= len(self._decays):
            raise IndexError(f"There is no average {index}: this EMA keeps {len(self._decays)}.")

    def _refuse_while_swapped(self, action: str) -> None:
        if self._swaps or is_swapped(self._shadows):
            raise RuntimeError(
                f"{action} is refused inside swapped(), where the average and the weights have "
                "traded places. Do it after the block."
            )
