"""An EMA's state, and the updates of it. `EMA` is its public face."""

from __future__ import annotations

import warnings
from collections.abc import Sequence, Set
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from corehooks import _checks
from corehooks._optimizers import (
    Pairs,
    followers_of,
    leaf_optimizers,
    master_pairs,
    refresh_foreign_masters,
)
from corehooks._tensors import local
from corehooks.ops._pass import Pass
from corehooks.ops._reference import REFRESH
from corehooks.ops._validate import check_not_freed
from corehooks.weights import _matching, _offload, _swap
from corehooks.weights._followers import Followers, Share, Ticket
from corehooks.weights._inventory import Inventory, Slot, layout
from corehooks.weights._mirror import check_alike, values_by_name, write
from corehooks.weights._mirrors import Mirrors
from corehooks.weights._placement import Placement
from corehooks.weights._shadow import (
    Shadow,
    conformed,
    has_drifted,
    is_copy_of_its_weights,
    is_fractional,
    versions_of,
)
from corehooks.weights._swap import Block, Swap
from corehooks.weights._updater import Updater
from corehooks.weights._verdict import Verdict
from corehooks.weights.decay import Decay, decay_over


@dataclass(frozen=True)
class Counts:
    updates: int = 0
    steps: int = 0
    """The schedules' t."""
    last_steps: int = 0
    last_decays: tuple[float, ...] = ()


@dataclass(eq=False)
class Averager:
    model: nn.Module
    decays: tuple[Decay, ...]
    average_buffers: bool
    exclude: list[str]
    device: torch.device | None
    skip_nonfinite: bool
    optimizer: object = None
    side_stream: bool = False
    shadows: list[Shadow] = field(default_factory=list)
    mirrors: Mirrors = field(default_factory=Mirrors)
    _provisional: dict[int, int] | None = None  # The averages' versions, while they are copies.
    _warned_of_idling: bool = False
    _seen: tuple[Tensor, object] | None = None  # A parameter, and its layout when it was mirrored.
    _counts: Counts = Counts()
    _unsure: tuple[Verdict, Counts] | None = None  # The last update, if the device may skip it.
    _planned: tuple[Inventory, Updater] | None = None

    @property
    def counts(self) -> Counts:
        if self._unsure is not None:
            verdict, counts = self._unsure
            self._counts, self._unsure = self._counts if verdict.skipped() else counts, None
        return self._counts

    def update(self, steps: int, skip: Tensor | None = None) -> bool:
        """`skip` is a float on the device. Unless it is 0, nothing moves and nothing is counted."""
        weights, counts = self._next(steps)
        updater, reading = self._read() or self._read_anew()
        self._refuse_capture(updater)
        if self.optimizer is not None:
            self.refresh_masters()
        if self.skip_nonfinite and not skip and not updater.all_finite():
            warnings.warn(
                f"EMA update {counts.updates} was skipped: a weight is NaN or infinite.",
                RuntimeWarning,
                stacklevel=3,
            )
            return False
        self._finish(updater, reading, weights, counts, skip, frozenset())
        return True

    def join(self, steps: int) -> Ticket | None:
        """Has the optimizer's next step make the update, if it is one of ours and the only one."""
        leaves = list(leaf_optimizers(self.optimizer))
        followers: Followers | None = followers_of(leaves[0]) if len(leaves) == 1 else None
        return followers.join(self, partial(self._begin, steps)) if followers else None

    def settled(self) -> Inventory:
        """Makes the shadows fit to be read and written."""
        _offload.fence()
        read = self._read()
        if read and self._planned and self._planned[0].laid_out_as_it_was(self.optimizer is None):
            read[0].settle()
        else:
            self.follow_model()
        self._catch_up()
        assert self._planned is not None
        return self._planned[0]

    def swapped(
        self,
        index: int,
        backup_device: torch.device | None,
        exchange: bool,
        keep_buffers: bool = False,
    ) -> Block:
        def place(sharded: list[nn.Module]) -> Placement:
            # A mirror's parameters may be views of the average, which must then stay where it is.
            trades = exchange and not self.mirrors.all
            kept = partial(self.mirrors.refresh, self.wait) if keep_buffers else None
            backup = backup_device or self.device
            return Placement(
                self.shadows, index, sharded, backup, exchange=trades, keep_buffers=kept
            )

        def make() -> Swap:
            self.check_index(index)
            shares = keep_buffers and len(self.decays) > 1 and not self.average_buffers
            if shares and [s for s in self.shadows if s.slot.is_buffer]:
                raise ValueError(
                    "These averages share one copy of the buffers, so keep_buffers would overwrite "
                    "the others'. Use EMA(buffers='average'), or module(own_buffers=True)."
                )
            # Inside a block the shadows must stay as they are.
            nested = _swap.is_swapped(self) and self._planned
            sharded = (nested[0] if nested else self.to_be_used()).sharded_modules
            return Swap(self, self.shadows, partial(place, sharded))

        return Block(make)

    def to_be_used(self) -> Inventory:
        """As `settled`, with a warning if the weights have moved and the average never did."""
        inventory = self.settled()
        if not (
            self.counts.updates or self._warned_of_idling or _swap.is_swapped(self, self.shadows)
        ):
            trained = [shadow for shadow in self.shadows if shadow.parameter is not None]
            if any(map(has_drifted, trained[:4] + trained[-4:])):
                self._warned_of_idling = True
                warnings.warn(
                    "This average was never updated, and holds the weights as they were at its "
                    "start. Call update() after each optimizer step.",
                    RuntimeWarning,
                    stacklevel=4,
                )
        return inventory

    def module(self, index: int, into: nn.Module | None, own_buffers: bool) -> nn.Module:
        self.check_index(index)
        index %= len(self.decays)
        mirror = self.mirrors.find(index, into, own_buffers)
        if mirror is None or not _swap.is_swapped(self):
            with _swap.lifted(self):
                values = values_by_name(self.settled().slots, self.shadows, index)
                arguments = self.model, values, index, into, own_buffers, self._before_a_mirror_runs
                mirror = mirror or self.mirrors.make(*arguments)
        return mirror.network

    def copy_to(self, network: nn.Module, index: int) -> None:
        self.check_index(index)
        with _swap.lifted(self):
            values = values_by_name(self.to_be_used().slots, self.shadows, index)
            slots = check_alike(network, values)
            write([slot.tensor for slot in slots], [values[slot.names[0]][1] for slot in slots])

    def copy_to_own_model(self, index: int) -> None:
        self.check_index(index)
        self.refuse_while_swapped("copy_to")
        self.to_be_used()
        write([s.slot.tensor for s in self.shadows], [s.value(index) for s in self.shadows])
        masters = {id(parameter): master for parameter, master in self._pairs()}
        led = [shadow for shadow in self.shadows if id(shadow.parameter) in masters]
        write([masters[id(s.parameter)] for s in led], [s.value(index) for s in led])
        refresh_foreign_masters(self.optimizer)

    def keep_to_the_weights(self) -> None:
        """Until `begin_averaging`, an average that nobody has written is a copy of the weights."""
        self._provisional = versions_of(self.shadows)

    def begin_averaging(self, *, weights_are_unstepped: bool) -> None:
        if self._provisional is not None and weights_are_unstepped:
            self.settled()
        self._provisional = None

    def check_index(self, index: int) -> None:
        if _checks.count("index", index, -len(self.decays)) >= len(self.decays):
            raise IndexError(f"There is no average {index}: this EMA keeps {len(self.decays)}.")

    def wait(self) -> None:
        """Waits for averages on the CPU."""
        if self._planned:
            self._planned[1].offload.wait()

    def before_step(self) -> None:
        _offload.fence()
        self.begin_averaging(weights_are_unstepped=True)
        # Or a thawed parameter's average would start whenever it is first read, as by a save.
        if self._planned and not self._planned[0].unchanged():
            self.follow_model()

    def refresh_masters(self) -> None:
        """Only our own: another optimizer's may be ahead of its parameters."""
        for followers in filter(None, map(followers_of, leaf_optimizers(self.optimizer))):
            _offload.fence()
            followers.refresh_masters()

    def adopt(self, shadows: list[Shadow], counts: Counts) -> None:
        self.shadows, self._counts, self._unsure, self._planned = shadows, counts, None, None
        self._provisional = None
        if self.mirrors.all:
            self.follow_model()

    def follow_model(self) -> Updater:
        """Matches the averages to the model as it is now."""
        self.wait()
        inventory, pairs = Inventory(self.model, self.exclude), self._pairs()
        masters = {id(parameter): master for parameter, master in pairs}
        matched = _matching.match(inventory.included, self.shadows)
        shadows, kept = [], set()
        for slot in inventory.included:
            if old := matched.get(slot):
                shadows.append(self.new_shadow(slot, old, reuse=old not in kept))
                kept.add(old)
            elif slot.is_buffer or slot.tensor.requires_grad:
                shadows.append(self.new_shadow(slot, None, masters.get(id(slot.tensor))))
        lost = [
            shadow.name
            for shadow in self.shadows
            if shadow.averaged and shadow not in kept and not shadow.values[0].is_meta
        ]
        if lost:
            warnings.warn(
                f"The model has lost, resized or reparametrized {_checks.some_of(lost)}. The "
                "average of a removed tensor is dropped, and any other starts again as a copy.",
                RuntimeWarning,
                stacklevel=5,
            )
        self.shadows, self._planned = shadows, None
        self._planned = inventory, Updater(shadows, pairs)
        self.mirrors.link(self.model, inventory.slots, shadows, self._before_a_mirror_runs)
        self._seen = next(((s.slot.tensor, layout(s.slot.tensor)) for s in shadows), None)
        return self._planned[1]

    def new_shadow(
        self, slot: Slot, old: Shadow | None, master: Tensor | None = None, reuse: bool = False
    ) -> Shadow:
        live = slot.tensor
        if old is None:
            check_not_freed(local(live), slot.names[0])
        averaged = is_fractional(live) and (self.average_buffers or not slot.is_buffer)
        averaged &= not slot.is_direction
        indices = range(len(self.decays) if averaged else 1)
        starts = [old.value(i) if old else live if master is None else master for i in indices]
        reuse = reuse and old is not None and old.averaged == averaged
        with torch.inference_mode(False), torch.no_grad():
            values = conformed(starts, live, self.device, reuse=reuse)
        if master is not None and live.dtype != master.dtype:
            for value in values:  # The weights may have been loaded since the master was made.
                Pass(REFRESH, [[live], [value]]).run()
        return Shadow(slot, averaged, values, None if slot.is_buffer else live)

    def refuse_while_swapped(self, action: str) -> None:
        if _swap.is_swapped(self, self.shadows):
            raise RuntimeError(
                f"{action} is refused inside swapped(), where the average and the weights have "
                "traded places. Do it after the block."
            )

    def __getstate__(self) -> dict[str, Any]:
        self.refuse_while_swapped("Copying or pickling an EMA")
        if self._planned:
            self._planned[1].settle() if self._read() else self.wait()
        provisional: dict[int, int] | None = None if self._provisional is None else {}
        return {**vars(self), "_planned": None, "_provisional": provisional}

    def _catch_up(self) -> None:
        if self._provisional is None or _swap.is_swapped(self, self.shadows):
            return
        versions = versions_of(self.shadows)
        if any(versions.get(key, old) != old for key, old in self._provisional.items()):
            self._provisional = None
        elif not all(map(is_copy_of_its_weights, self.shadows)):
            for shadow in self.shadows:
                write(shadow.values, [shadow.slot.tensor] * len(shadow.values))
            self.keep_to_the_weights()
            self.mirrors.refresh(self.wait)

    def _before_a_mirror_runs(self) -> None:
        if (self._provisional is not None or self._left_mirrors()) and not _swap.is_swapped(self):
            self.settled()

    def _left_mirrors(self) -> bool:
        """Whether the model was cast or moved, which the kernels alone would take in stride."""
        return bool(self.mirrors.all and self._seen and layout(self._seen[0]) != self._seen[1])

    def _pairs(self) -> Pairs:
        return () if self.optimizer is None else master_pairs(self.optimizer)

    def _next(self, steps: int) -> tuple[list[float], Counts]:
        self.refuse_while_swapped("update")
        counts = self.counts
        last = counts.steps + _checks.count("steps", steps)
        decays = tuple([decay_over(decay, counts.steps + 1, last) for decay in self.decays])
        self._provisional = None
        return [1 - decay for decay in decays], Counts(counts.updates + 1, last, steps, decays)

    def _read(self) -> tuple[Updater, Pass] | None:
        if self._planned is None or not self._planned[0].unchanged() or self._left_mirrors():
            return None
        reading = self._planned[1].read(self._pairs())
        return (self._planned[1], reading) if reading else None

    def _read_anew(self) -> tuple[Updater, Pass]:
        updater = self.follow_model()
        return updater, updater.read_or_raise()

    def _begin(self, steps: int) -> Share:
        weights, counts = self._next(steps)
        _offload.fence()
        if self._planned:
            self._refuse_capture(self._planned[1])
        # A new average starts from the weights after the step, and a check must see those too.
        if self.skip_nonfinite or (read := self._read()) is None:
            return Share({}, (), lambda skip, _: self.update(steps, skip))
        return Share(read[0].fusable, weights, partial(self._finish, *read, weights, counts))

    def _finish(
        self,
        updater: Updater,
        reading: Pass,
        weights: Sequence[float],
        counts: Counts,
        skip: Tensor | None,
        done: Set[int],
    ) -> None:
        updater.offload.side_stream = self.side_stream
        updater.run(reading, weights, skip, done)
        if skip is None:
            self._counts = counts
        else:
            self._unsure = Verdict(skip), counts
        if self.mirrors.all:
            self.mirrors.refresh(self.wait)

    @staticmethod
    def _refuse_capture(updater: Updater) -> None:
        if updater.is_capturing():
            raise RuntimeError(
                "EMA.update() cannot be captured in a CUDA graph, which would freeze its schedule "
                "and its count. Call it after the replay, or capture ops.ema_update_."
            )
