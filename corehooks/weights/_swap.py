"""The blocks in which an average stands in the place of a model's weights.

Python can raise KeyboardInterrupt between any two calls, so every step here may be repeated.
"""

from __future__ import annotations

import io
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import ContextDecorator, contextmanager

import torch
from torch import Tensor

from corehooks.weights._placement import Placement
from corehooks.weights._shadow import Shadow

# The swaps whose blocks are open, oldest first. Two EMAs may swap into one model.
_open: list[Swap] = []


def is_swapped(owner: object, shadows: Sequence[Shadow] = ()) -> bool:
    return any(swap.owner is owner or swap.touches(_parameters(shadows)) for swap in _open)


def holds_an_average(parameters: Iterable[Tensor]) -> bool:
    listed = list(parameters) if _open else []
    return any(swap.touches(listed) for swap in _open)


def _parameters(shadows: Sequence[Shadow]) -> list[Tensor]:
    return [shadow.parameter for shadow in shadows if shadow.parameter is not None]


@contextmanager
def lifted(owner: object) -> Iterator[None]:
    """Brings an EMA's averages home for a moment, inside its blocks."""
    ours = [swap for swap in _open if swap.owner is owner and swap.wanted]
    try:
        for swap in reversed(ours):
            swap.want(False)
        yield
    finally:
        for swap in ours:
            swap.want(True)


class Block(io.IOBase, ContextDecorator):
    """A `with` block around a swap.

    IOBase is here for its `__exit__`, which is C and calls `close`. One written in Python could be
    interrupted before its first line, and leave the average in the model.
    """

    def __init__(self, make: Callable[[], Swap]) -> None:
        self._make = make
        self._swap: Swap | None = None

    def __enter__(self) -> None:  # type: ignore[override]
        self._swap = self._make()
        steps = self._swap.around_a_block()
        self.close = steps.close  # type: ignore[method-assign]
        try:
            next(steps)
            return
        except BaseException:
            steps.close()
            raise

    def watch(self) -> None:
        if self._swap and self._swap.placement:
            self._swap.placement.note_versions()

    def was_written(self) -> bool:
        """Whether something has written to the weights that traded places with the average."""
        return bool(self._swap and self._swap.placement and self._swap.placement.was_written())

    def _recreate_cm(self) -> Block:
        return Block(self._make)


class Swap:
    def __init__(
        self, owner: object, shadows: Sequence[Shadow], prepare: Callable[[], Placement]
    ) -> None:
        self.owner, self.shadows, self._prepare = owner, shadows, prepare
        self.wanted = True
        self.placement: Placement | None = None

    def around_a_block(self) -> Generator[None]:
        try:
            try:
                _open.append(self)
                self._arrange()
                yield
            finally:
                self._close()
        finally:
            self._close()  # In case the first was interrupted.

    def touches(self, parameters: Iterable[Tensor]) -> bool:
        return not set(map(id, _parameters(self.shadows))).isdisjoint(map(id, parameters))

    def put_in(self) -> None:
        self.placement = self.placement or self._prepare()
        self.placement.put_in()

    def take_out(self) -> None:
        if self.placement is not None:
            self.placement.take_out()
            self.placement = None

    def want(self, wanted: bool) -> None:
        self.wanted = wanted
        self._arrange()

    def _close(self) -> None:
        self.wanted = False
        if self in _open:
            self._arrange()
            _open.remove(self)

    def _arrange(self) -> None:
        """Blocks may end in any order, but swaps only undo in reverse."""
        related = [self]
        for known in related:
            related += [
                swap
                for swap in _open
                if swap not in related
                and (swap.owner is known.owner or swap.touches(_parameters(known.shadows)))
            ]
        related.sort(key=_open.index)
        every = list(related)
        # Of one EMA's blocks the innermost counts, and the others' averages must be home for it.
        due = {id(swap.owner): swap for swap in related if swap.wanted}.values()
        while related and (
            related[0].placement and related[0].placement.is_in
            if related[0] in due
            else related[0].placement is None
        ):
            del related[0]
        for swap in reversed(related):
            swap.take_out()
        for swap in related:
            if swap in due:
                swap.put_in()
        for swap in every if len(every) > 1 else ():  # Their writes are no one else's.
            if swap.placement is not None:
                swap.placement.note_versions()
        # Autocast keeps its casts of the weights, whatever their version counters say.
        torch.clear_autocast_cache()
