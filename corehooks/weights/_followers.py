"""How averages join an optimizer's pass over the weights."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence, Set
from typing import Any, NamedTuple

from torch import Tensor
from torch.autograd.graph import increment_version

from corehooks._optimizers import Pairs
from corehooks._tensors import local_shards
from corehooks.ops._pass import Pass
from corehooks.ops._reference import REFRESH, Op


class Share(NamedTuple):
    """One EMA's part in a step."""

    averages: Mapping[int, Sequence[Tensor]]
    """By the id of their parameter. The pass updates those whose weights it writes."""
    weights: Sequence[float]
    finish: Callable[[Tensor | None, Set[int]], object]
    """Gets the flag of a skipped step and the ids that the pass took, and does the rest."""


class Ticket:
    """A place in the optimizer's next step, and only that one."""

    def __init__(self, waiting: list[Ticket], owner: object, begin: Callable[[], Share]) -> None:
        self._waiting, self.owner, self.begin = waiting, owner, begin
        waiting.append(self)

    def cancel(self) -> bool:
        """Returns whether that was too late, as a step has used it."""
        used = self not in self._waiting
        if not used:
            self._waiting.remove(self)
        return used


class Followers:
    """What both of our optimizers offer an EMA, through `followers_of`."""

    def __init__(self, master_pairs: Callable[[], Pairs], algorithm: Callable[[], str]) -> None:
        self.master_pairs, self.algorithm = master_pairs, algorithm
        self._waiting: list[Ticket] = []
        self.skipped: Tensor | None = None
        """Not 0 if the device skipped the last step. None if it could not have."""

    def join(self, owner: object, begin: Callable[[], Share]) -> Ticket:
        """`begin` is called before the pass. An owner that joins twice still gets one update."""
        return Ticket(self._waiting, owner, begin)

    def refresh_masters(self) -> None:
        """Takes over what was written to the parameters since the step, as the next one would."""
        if not (pairs := self.master_pairs()):
            return
        reading = Pass(REFRESH, list(map(list, zip(*pairs, strict=True))))
        if reading.others:  # A model that was cast or moved is for the step to deal with.
            pairs = [(p, m) for p, m in pairs if (p.shape, p.device) == (m.shape, m.device)]
            reading = Pass(REFRESH, [[p for p, _ in pairs], [m for _, m in pairs]])
        reading.run()

    def begin(self, skip: Tensor | None = None) -> Step:
        """This commits to nothing. If the masters change before the step runs, begin again."""
        self.skipped = skip
        tickets = {id(ticket.owner): ticket for ticket in self._waiting}
        return Step([ticket.begin() for ticket in tickets.values()], skip, self._waiting.clear)


class Step:
    def __init__(
        self, shares: list[Share], skip: Tensor | None, commit: Callable[[], None]
    ) -> None:
        self._shares, self._skip, self._commit = shares, skip, commit
        self._passes: list[tuple[Pass, dict[str, Any]]] = []
        self._wholes: list[Tensor] = []
        self._taken: set[int] = set()

    def add(self, op: Op, keys: list[int], columns: list[list[Tensor]], **scalars: Any) -> None:
        """Reads an op's rows, and after each the averages of the parameter whose id is its key."""
        self._taken.update(keys)
        shards = list(map(local_shards, columns))
        written = op.columns.index("params" if "params" in op.columns else "weights")
        if shards[written] is not columns[written]:
            self._wholes += columns[written]
        self._add(op, keys, shards, [], self._shares, scalars)

    def is_regular(self) -> bool:
        """Whether the kernels take every row."""
        return not any(reading.others for reading, _ in self._passes)

    def run(self) -> None:
        for reading, _ in self._passes:
            reading.check()
        self._commit()
        increment_version(self._wholes)  # Autograd watches a DTensor, not its shard.
        for reading, scalars in self._passes:
            reading.run(self._skip, **scalars)

    def finish(self) -> None:
        for share in self._shares:
            share.finish(self._skip, self._taken)

    def _add(
        self,
        op: Op,
        keys: list[int],
        columns: list[list[Tensor]],
        weights: list[float],
        shares: list[Share],
        scalars: dict[str, Any],
    ) -> None:
        """Parts the rows by the EMAs that have them, as those may leave out different ones."""
        if not keys:
            return
        if not shares:
            self._passes.append((Pass(op, columns), {**scalars, "weights": weights}))
            return
        share, *later = shares
        found = list(map(share.averages.get, keys))
        if all(found):
            averages = list(map(list, zip(*found, strict=True)))
            self._add(op, keys, columns + averages, [*weights, *share.weights], later, scalars)
            return
        for wanted, remaining in ((True, shares), (False, later)):
            rows = [row for row, averages in enumerate(found) if bool(averages) == wanted]
            parts = [[column[row] for row in rows] for column in columns]
            self._add(op, [keys[row] for row in rows], parts, weights, remaining, scalars)
