"""The set of pinned checkpoints, which knows who pinned each."""

from __future__ import annotations

from collections.abc import Iterable
from collections.abc import Set as AbstractSet
from typing import Any

from typing_extensions import Self


class PinnedCheckpoints(set[int]):
    """`Run.pinned`. An iteration stays in it until all who pinned it have let it go.

    Built-in callbacks pin in their own name, with `pin_for`. The set's own methods act for the
    user's code: `discard` lifts the user's pin if there is one, and otherwise everybody's.
    """

    def __init__(self, iterations: Iterable[int] = ()) -> None:
        super().__init__(iterations)
        self.owners: dict[int, list[object]] = {}
        """The callbacks that hold each pin. A pin without an entry is the user's alone."""
        self.shared: set[int] = set()
        """The pins that the user holds as well as their owners."""

    def pin_for(self, owner: object, iteration: int) -> None:
        if iteration in self and iteration not in self.owners:
            self.shared.add(iteration)
        self.owners[iteration] = [*self._other_owners(owner, iteration), owner]
        super().add(iteration)

    def take_back(self, owner: object, iteration: int) -> None:
        """Makes `owner` the holder of a pin that a checkpoint restored without its owners."""
        if not any(each is owner for each in self.owners.get(iteration, ())):
            self.pin_for(owner, iteration)
            self.shared.discard(iteration)

    def unpin_for(self, owner: object, iteration: int) -> None:
        if others := self._other_owners(owner, iteration):
            self.owners[iteration] = others
        elif self.owners.pop(iteration, None):
            if iteration not in self.shared:
                super().discard(iteration)
            self.shared.discard(iteration)

    def _other_owners(self, owner: object, iteration: int) -> list[object]:
        return [each for each in self.owners.get(iteration, ()) if each is not owner]

    def add(self, iteration: int) -> None:
        if iteration in self.owners:
            self.shared.add(iteration)
        super().add(iteration)

    def discard(self, iteration: Any) -> None:
        if iteration in self.shared:
            self.shared.discard(iteration)
        else:
            self.owners.pop(iteration, None)
            super().discard(iteration)

    def clear(self) -> None:
        self.owners.clear()
        self.shared.clear()
        super().clear()

    # The built-in set does not go through add and discard, so these are written again.

    def remove(self, iteration: int) -> None:
        if iteration not in self:
            raise KeyError(iteration)
        self.discard(iteration)

    def update(self, *others: Iterable[int]) -> None:
        for iteration in set().union(*others):
            self.add(iteration)

    def difference_update(self, *others: Iterable[Any]) -> None:
        for iteration in set().union(*others):
            self.discard(iteration)

    def __ior__(self, other: AbstractSet[int]) -> Self:  # type: ignore[override,misc]
        self.update(other)
        return self

    def __isub__(self, other: AbstractSet[object]) -> Self:
        self.difference_update(other)
        return self

    def __repr__(self) -> str:
        return repr(set(self))

    def __reduce__(self) -> tuple[Any, ...]:
        """Copies and pickles as a plain set, so that a callback's saved state may hold it."""
        return set, (list(self),)
