"""Exponential moving averages of a model's weights."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, Literal

import torch
from torch import nn

from corehooks import _checks, _modules
from corehooks.weights import _ema_state
from corehooks.weights._averager import Averager, Counts
from corehooks.weights._inventory import check_patterns
from corehooks.weights._swap import Block
from corehooks.weights.decay import DEFAULT_DECAY, Decay, as_decays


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
        decays = as_decays(decay)
        patterns = [exclude] if isinstance(exclude, str) else list(exclude)
        check_patterns(model, patterns)
        self._averager = Averager(
            _modules.unwrap(model),
            decays,
            buffers == "average",
            patterns,
            # As a tensor reports it: "cuda" compares unequal to "cuda:0".
            None if device is None else torch.empty(0, device=device).device,
            skip_nonfinite,
            optimizer,
        )
        self._averager.follow_model()

    @property
    def num_updates(self) -> int:
        """The updates made so far, without those of skipped steps."""
        return self._averager.counts.updates

    def update(self, steps: int = 1) -> bool:
        """Moves the averages toward the weights. Returns False if `skip_nonfinite` prevented that.

        An update that stands for several optimizer `steps` uses the product of their decays.
        """
        update = self._averager.update
        if torch.compiler.is_compiling():
            # Traced, the schedule's ever-changing numbers would cause a recompilation each step.
            update = torch.compiler.disable(update)  # type: ignore[no-untyped-call]
        return update(steps)

    @contextmanager
    def fused_update(self, steps: int = 1) -> Iterator[None]:
        """Updates within the step of a `FusedAdamW` or `MasterWeightOptimizer`, in the same pass.

        If the block takes no step, or that step is skipped, there is no update.
        """
        ticket = self._averager.join(_checks.count("steps", steps))
        if ticket is None:
            raise ValueError(
                "fused_update() needs EMA(model, optimizer=...) with one MasterWeightOptimizer or "
                "FusedAdamW. With any other, call update() after the step."
            )
        try:
            yield
        finally:
            ticket.cancel()

    def swapped(self, index: int = 0, *, backup_device: torch.device | str | None = None) -> Block:
        """Inside the block the model has the average's values; after it, its own bit for bit.

        Parameters of the average's dtype trade places with it. Others, and buffers, are backed
        up on `backup_device`: by default, where the averages are.
        """
        backup = None if backup_device is None else torch.device(backup_device)
        return self._averager.swapped(index, backup, exchange=True)

    def model_state_dict(self, index: int = 0) -> dict[str, Any]:
        """The unwrapped model's state dict, with views of the average in place of the weights."""
        averager = self._averager
        averager.check_index(index)
        averager.refuse_while_swapped("model_state_dict")
        averager.settled()
        # Put in the weights' places for a moment, so that state-dict hooks work on the average.
        with ExitStack() as restore:
            for shadow in averager.shadows:
                for holder, key in shadow.slot.places:
                    restore.callback(holder.__setitem__, key, holder[key])
                    holder[key] = shadow.value(index)
            return averager.model.state_dict()

    def state_dict(self) -> dict[str, Any]:
        """Views of the averages, and the counts. It loads with `weights_only=True`."""
        averager = self._averager
        averager.refuse_while_swapped("state_dict")
        slots, counts = averager.settled().included, averager.counts
        return _ema_state.pack(
            slots, averager.shadows, len(averager.decays), counts.updates, counts.steps
        )

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Loads all of `state`, or raises and changes nothing."""
        averager = self._averager
        averager.refuse_while_swapped("load_state_dict")
        slots = averager.settled().included
        saved = _ema_state.unpack(state, slots, averager.shadows, len(averager.decays))
        counts = Counts(int(state["num_updates"]), int(state["steps"]))
        known = {shadow.slot: shadow for shadow in averager.shadows}
        # The state decides what has an average: freezing may be yet to happen in this run.
        shadows = [known.get(slot) or averager.new_shadow(slot, None) for slot in saved]
        with torch.inference_mode(False), torch.no_grad():
            for shadow in shadows:
                _ema_state.write(shadow, saved[shadow.slot])
        averager.adopt(shadows, counts)

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "_averager" not in state:  # The first release's.
            names = ("model", "decays", "average_buffers", "exclude", "device", "skip_nonfinite")
            averager = Averager(*(state[f"_{name}"] for name in (*names, "optimizer")))
            averager.adopt(state["_shadows"], Counts(state["_num_updates"], state["_steps"]))
            ours = {*names, "optimizer", "shadows", "num_updates", "steps", "attempts", "swaps"}
            state = {k: v for k, v in state.items() if k[1:] not in {*ours, "planned"}}
            state["_averager"] = averager
        vars(self).update(state)

    def __repr__(self) -> str:
        return f"EMA(decay={list(self._averager.decays)}, num_updates={self.num_updates})"


def averager_of(ema: EMA) -> Averager:
    """The interface that the rest of the package has to an EMA."""
    averager: Averager = vars(ema)["_averager"]
    return averager
