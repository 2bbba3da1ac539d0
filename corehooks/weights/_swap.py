"""Puts an average into its model for a while, and the model's own values back.

Pointers stay as they are, so optimizers, DDP, FSDP2 and CUDA graphs see the average.
"""

from __future__ import annotations

import io
import operator
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import ContextDecorator, contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import increment_version

from corehooks._signals import deferred_signals
from corehooks._tensors import address, any_dtensor, has_memory, local, local_shards
from corehooks.ops._copy import copy_
from corehooks.ops._pass import Pass
from corehooks.ops._reference import EXCHANGE
from corehooks.weights._entries import Entry
from corehooks.weights._watch import layout

if TYPE_CHECKING:
    from corehooks.weights.ema import EMA

_version = operator.attrgetter("_version")
_open: list[Swap] = []  # Oldest first. Two EMAs may swap into one model.


def holds_an_average(parameters: Iterable[Tensor]) -> bool:
    """Whether some open swap concerns any of these parameters."""
    ids = set(map(id, parameters)) if _open else set()
    return any(not swap.parameter_ids.isdisjoint(ids) for swap in _open)


def has_open_swap(ema: EMA) -> bool:
    return any(swap.ema is ema for swap in _open)


def model_is_swapped(ema: EMA) -> bool:
    """Whether its model holds an average: its own, or another EMA's."""
    return any(swap.ema is ema or swap.shares_parameters_with(ema) for swap in _open)


@contextmanager
def temporarily_unswapped(ema: EMA) -> Iterator[None]:
    """Takes an EMA's averages out of the model for a moment, inside its `swapped()` blocks."""
    own = [swap for swap in _open if swap.ema is ema and swap.is_wanted]
    with deferred_signals():
        try:
            for swap in reversed(own):
                swap.want(False)
            yield
        finally:
            for swap in own:
                swap.want(True)


class _Trade(NamedTuple):
    entries: list[Entry]
    weights: list[Tensor]
    averages: list[Tensor]
    """This rank's shards."""
    exchange: Pass | None


class Swap:
    """One average in the place of the weights, from `enter` until `exit`.

    Parameters of the average's dtype trade places with it, at no cost in memory. Any other tensor
    is backed up and then overwritten.

    Args:
        may_trade: If not, the parameters that could are backed up too, by default on the CPU.
        watch_writes: Sets `was_written` if something writes those parameters meanwhile.
    """

    def __init__(
        self,
        ema: EMA,
        index: int,
        backup_device: torch.device | None,
        *,
        keep_buffers: bool = False,
        may_trade: bool = True,
        watch_writes: bool = False,
    ) -> None:
        self.ema, self._index, self._backup_device = ema, index, backup_device
        self._keep_buffers, self._may_trade = keep_buffers, may_trade
        self._watch_writes, self.was_written = watch_writes, False
        self.could_trade = False
        """Whether there were any such parameters."""
        self.parameter_ids = ema._tracked.parameter_ids
        self.is_wanted = self._is_in_model = False
        self._forget_tensors()

    def enter(self) -> None:
        with deferred_signals():
            _open.append(self)
            try:
                self.want(True)
            except BaseException:
                self.exit()
                raise

    def exit(self) -> None:
        """Puts the model's own values back. A second call does nothing."""
        with deferred_signals():
            if self in _open:
                self.want(False)
                _open.remove(self)

    def shares_parameters_with(self, ema: EMA) -> bool:
        return not self.parameter_ids.isdisjoint(ema._tracked.parameter_ids)

    def want(self, is_wanted: bool) -> None:
        """Moves this average in or out. Blocks may end in any order, but swaps undo only in
        reverse, so the later ones that it concerns are taken out first and put in again.
        """
        self.is_wanted = is_wanted
        related = self._related_swaps()
        current = [swap for swap in related if swap._is_in_model]
        # Of one EMA's swaps only the innermost is in the model.
        innermost = {swap.ema: swap for swap in related if swap.is_wanted}
        wanted = [swap for swap in related if innermost.get(swap.ema) is swap]
        staying = 0
        while staying < min(len(current), len(wanted)) and current[staying] is wanted[staying]:
            staying += 1
        for position, swap in enumerate(current):
            swap._note_writes(covered_by=current[position + 1 :])
        for swap in reversed(current[staying:]):
            swap._move_out()
        for swap in wanted[staying:]:
            swap._move_in()
        for swap in wanted:  # Our own writes are not to be reported as the user's.
            if swap._watch_writes:
                swap._versions = list(map(_version, swap._traded))
        # Autocast keeps its casts of the weights, whatever their version counters say.
        torch.clear_autocast_cache()

    def _related_swaps(self) -> list[Swap]:
        """The open swaps that are linked to this one by an EMA or by parameters, oldest first."""
        related = [self]
        for known in related:
            related += [
                swap
                for swap in _open
                if swap not in related
                and (swap.ema is known.ema or swap.shares_parameters_with(known.ema))
            ]
        return sorted(related, key=_open.index)

    def _forget_tensors(self) -> None:
        self._traded: list[Tensor] = []
        self._traded_memory: list[Tensor] = []  # Still the old memory after a cast in the block.
        self._traded_averages: list[Tensor] = []
        self._versions: list[int] = []
        self._could_have_traded: list[Entry] = []
        self._overwritten: list[Tensor] = []
        self._backups: list[Tensor] = []
        self._buffers: list[tuple[Entry, Tensor]] = []

    def _move_in(self) -> None:
        """Checks and allocates first, so that an error leaves the model as it was."""
        self.ema._tracked.check_not_freed()
        entries = self.ema._tracked.entries
        trade = self._trade_of(entries)
        tradable = set(trade.entries)
        others = [entry for entry in entries if entry not in tradable]
        overwritten = [entry.tensor for entry in others]
        backups = _back_up(overwritten, self._backup_device or self.ema._tracked.device)
        if not self._may_trade:
            backups += _back_up(trade.weights, self._backup_device or torch.device("cpu"))
            overwritten += trade.weights
            self._could_have_traded = trade.entries
        else:
            self._traded, self._traded_averages = trade.weights, trade.averages
            self._traded_memory = list(map(Tensor.detach, local_shards(trade.weights)))

        self._overwritten, self._backups = overwritten, backups
        self._buffers = [(entry, entry.tensor) for entry in others if entry.parameter is None]
        self._is_in_model, self.could_trade = True, bool(tradable)
        if self._traded and trade.exchange is not None:
            trade.exchange.run(warn=False)
            _tell_autograd_of_dtensors(self._traded)
        copy_(overwritten, [entry.value(self._index) for entry in others + self._could_have_traded])

    def _move_out(self) -> None:
        if self._keep_buffers:
            buffers = [entry for entry, _ in self._buffers]
            copy_([entry.value(self._index) for entry in buffers], [e.tensor for e in buffers])
            self.ema._refresh_teachers()
        for module in self.ema._tracked.sharded_modules:
            module.reshard()  # type: ignore[operator]
        copy_(local_shards(self._overwritten), self._backups)
        _tell_autograd_of_dtensors(self._overwritten)
        self._put_buffers_back()
        if self._traded:
            Pass(EXCHANGE, [self._traded_memory, self._traded_averages]).run(warn=False)
            self._follow_casts()
            _tell_autograd_of_dtensors(self._traded)
        self._is_in_model = False
        self._forget_tensors()

    def _trade_of(self, entries: list[Entry]) -> _Trade:
        """The parameters that can trade places with their average."""
        if self.ema._teachers:  # A teacher's parameters may be views of the average.
            return _Trade([], [], [], None)
        # A buffer is always backed up, as a forward pass may change it.
        found = [e for e in entries if e.parameter is not None and e.parameter.itemsize > 2]
        while found:
            weights = [entry.tensor for entry in found]
            averages = local_shards([entry.values[self._index] for entry in found])
            exchange = Pass(EXCHANGE, [local_shards(weights), averages])
            if unfit := {found[i] for i in exchange.fallback_rows if not _can_trade(found[i])}:
                found = [entry for entry in found if entry not in unfit]
                continue
            try:
                return _Trade(found, weights, averages, exchange.check())
            except ValueError:  # Some share their memory, which a backup can cope with.
                break
        return _Trade([], [], [], None)

    def _put_buffers_back(self) -> None:
        """Undoes the block's rebinding of buffers, unless it came from a cast or a move."""
        for entry, before in self._buffers:
            holder, key = entry.places[0]
            now = holder.get(key)
            if now is before:
                continue
            if now is not None and now.shape == before.shape and layout(now) != layout(before):
                copy_([now], [before])
            else:
                for holder, key in entry.places:
                    holder[key] = before

    def _follow_casts(self) -> None:
        """Gives the weights to the parameters that got new memory inside the block."""
        shards = local_shards(self._traded)
        if list(map(Tensor.data_ptr, shards)) != list(map(Tensor.data_ptr, self._traded_memory)):
            pairs = zip(shards, self._traded_memory, strict=True)
            moved = [(new, old) for new, old in pairs if address(new) != address(old)]
            copy_([new for new, _ in moved], [old for _, old in moved])

    def _note_writes(self, covered_by: list[Swap]) -> None:
        """Sets `was_written`. What a later swap has covered was out of the writer's reach."""
        if not self._watch_writes or self.was_written:
            return
        covered = {each for swap in covered_by for each in swap.parameter_ids}
        for module in self.ema._tracked.sharded_modules:
            module.reshard()  # type: ignore[operator]
        self.was_written = any(
            _version(parameter) != version and id(parameter) not in covered
            for parameter, version in zip(self._traded, self._versions, strict=True)
        ) or any(
            # The values also show a write through .data, which no version counter does.
            id(entry.parameter) not in covered and _differs(entry.tensor, entry.values[self._index])
            for entry in self._could_have_traded
        )


def _back_up(tensors: list[Tensor], device: torch.device | None) -> list[Tensor]:
    shards = local_shards(tensors)
    empty_like = torch.empty_like if device is None else partial(torch.empty_like, device=device)
    backups = list(map(empty_like, shards))
    copy_(backups, shards)
    return backups


def _can_trade(entry: Entry) -> bool:
    weight, average = local(entry.tensor), local(entry.values[0])
    return (
        layout(weight) == layout(average)
        and has_memory(weight)
        and not weight.is_neg()
        and 0 not in weight.stride()
    )


def _differs(weight: Tensor, average: Tensor) -> bool:
    return layout(weight) != layout(average) or not torch.equal(local(weight), local(average))


def _tell_autograd_of_dtensors(tensors: list[Tensor]) -> None:
    """Autograd sees writes to the tensors that were given, but not to a DTensor around one."""
    if any_dtensor(tensors):
        increment_version(tensors)


class _ExitInC:
    """An `__exit__` that runs no Python code before it is safe from Ctrl-C.

    One written in Python could be interrupted before its first line, and would leave the average
    in the model. That of an IOBase is C, and calls `close`.
    """

    def __get__(self, block: SwapBlock | None, owner: type) -> Callable[..., Any]:
        if block is None:  # ExitStack looks it up on the class.
            return lambda block, *error: block._closer.__exit__(*error)
        return block._closer.__exit__


class _Closer(io.IOBase):
    """Its `close` is set for each block."""


class SwapBlock(ContextDecorator):
    """The `with` block, or the decorator, of `EMA.swapped`."""

    def __init__(self, make_swap: Callable[[], Swap]) -> None:
        self._make_swap, self._closer = make_swap, _Closer()

    def __enter__(self) -> None:
        steps = _enter_and_exit(self._make_swap())
        self._closer.close = steps.close  # type: ignore[method-assign]
        try:
            next(steps)
            return
        except BaseException:
            steps.close()
            raise

    if TYPE_CHECKING:

        def __exit__(self, *error: object) -> None: ...

    else:
        __exit__ = _ExitInC()

    def _recreate_cm(self) -> SwapBlock:
        return SwapBlock(self._make_swap)


def _enter_and_exit(swap: Swap) -> Generator[None]:
    try:
        try:
            swap.enter()
            yield
        finally:
            swap.exit()
    finally:
        swap.exit()  # In case the first was interrupted before it could hold signals back.
