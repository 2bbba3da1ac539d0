"""Exponential moving averages of a model's weights."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, Literal, TypeVar, overload

import torch
from torch import nn

from corehooks import _checks, _modules
from corehooks.weights import _loading
from corehooks.weights._averager import Averager, Counts
from corehooks.weights._inventory import check_patterns
from corehooks.weights._swap import Block
from corehooks.weights.decay import DEFAULT_DECAY, Decay, as_decays

N = TypeVar("N", bound=nn.Module)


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
            _checks.flag("skip_nonfinite", skip_nonfinite),
            optimizer,
        )
        self._averager.follow_model()

    @property
    def num_updates(self) -> int:
        """The updates made so far, without those of skipped steps."""
        return self._averager.counts.updates

    @property
    def steps(self) -> int:
        """The optimizer steps that those updates stand for, which is the schedules' t."""
        return self._averager.counts.steps

    @property
    def last_decay(self) -> float | None:
        """The first average's decay in the last update, or None before there was one."""
        return next(iter(self._averager.counts.last_decays), None)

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

    def swapped(
        self,
        index: int = 0,
        *,
        backup_device: torch.device | str | None = None,
        keep_buffers: bool = False,
    ) -> Block:
        """Inside the block the model has the average's values; after it, its own bit for bit.

        Parameters of the average's dtype trade places with it. Others, and buffers, are backed
        up on `backup_device`: by default, where the averages are. With `keep_buffers`, the
        average takes the buffers as the block leaves them, as after `update_bn`.
        """
        backup = None if backup_device is None else torch.device(backup_device)
        return self._averager.swapped(
            index, backup, True, _checks.flag("keep_buffers", keep_buffers)
        )

    @overload
    def module(
        self, index: int = 0, *, into: None = None, own_buffers: bool = False
    ) -> nn.Module: ...
    @overload
    def module(self, index: int = 0, *, into: N, own_buffers: bool = False) -> N: ...
    def module(
        self, index: int = 0, *, into: nn.Module | None = None, own_buffers: bool = False
    ) -> nn.Module:
        """A network in eval mode, without gradients, that always holds the average.

        The same call gives the same network. Do not write to its parameters: in fp32 they are the
        average's own memory.

        Args:
            into: A network like the model, to use in place of a copy of it. FSDP2 needs this.
            own_buffers: Leave it its own buffers, such as BatchNorm's, and save them with the EMA.
        """
        return self._averager.module(index, into, _checks.flag("own_buffers", own_buffers))

    def copy_to(self, model: nn.Module | None = None, index: int = 0) -> None:
        """Writes the average into the model and its master weights, or into another like it."""
        if model is not None:
            _modules.check_model(model)
        if model is None or _modules.unwrap(model) is self._averager.model:
            self._averager.copy_to_own_model(index)
        else:
            self._averager.copy_to(model, index)

    def load_average(
        self, source: Any, index: int | None = None, *, steps: int | None = None
    ) -> None:
        """Starts from an existing average. It loads all of it, or raises and changes nothing.

        Args:
            source: A module or a state dict; an `EMA`, diffusers' `EMAModel`, timm's `ModelEmaV3`,
                ema-pytorch's `EMA` or torch's `AveragedModel`, or its state; or a checkpoint of
                Lightning's `WeightAveraging`.
            index: The average to load. By default, all.
            steps: The steps that it has seen. By default, its own count if it has one.
        """
        _loading.load_average(self._averager, source, index, steps)

    def model_state_dict(self, index: int = 0) -> dict[str, Any]:
        """The unwrapped model's state dict, with views of the average in place of the weights."""
        averager = self._averager
        averager.check_index(index)
        averager.refuse_while_swapped("model_state_dict")
        averager.to_be_used()
        # Put in the weights' places for a moment, so that state-dict hooks work on the average.
        with ExitStack() as restore:
            for shadow in averager.shadows:
                for holder, key in shadow.slot.places:
                    restore.callback(holder.__setitem__, key, holder[key])
                    holder[key] = shadow.value(index)
            return averager.model.state_dict()

    def state_dict(self) -> dict[str, Any]:
        """Views of the averages, and the counts. It loads with `weights_only=True`."""
        return _loading.state_of(self._averager)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Loads all of `state`, or raises and changes nothing."""
        _loading.load_state(self._averager, state)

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
    return ema._averager
