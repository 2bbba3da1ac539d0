"""One op over lists of tensors: the kernels take the rows that they can, and torch the rest."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import chain, starmap
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import increment_version

from corehooks._tensors import any_dtensor, is_dtensor, local_shards
from corehooks.ops import _native, _plain, _scratch, _validate
from corehooks.ops._reference import AVERAGE, COPY, Op


class Pass:
    """Reads the tensors as they are now, so it is made for one run. That writes nothing yet."""

    def __init__(self, op: Op, columns: Sequence[list[Tensor]]) -> None:
        _validate.check_lengths(op, columns)
        self._op, self._engine, self._checked = op, _native.engine(), False
        self._written_wholes: list[Tensor] = []
        self._rest: Pass | None = None
        if self._engine and len(columns) > (most := len(op.columns) + self._engine.MOST_AVERAGES):
            self._rest = Pass(AVERAGE, [columns[op.averaged or 0], *columns[most:]])
            columns = columns[:most]
        self._read(list(columns))
        if self.others and any(map(any_dtensor, columns)):
            _validate.check_sharding(op, columns, self.others)
            self._read(list(map(local_shards, columns)))
            self._written_wholes += filter(is_dtensor, chain(*columns[op.first_written :]))

    def _read(self, columns: list[list[Tensor]]) -> None:
        self._columns = columns
        self._batches: list[tuple[object, object, torch.device]] = []
        batches, others, doubtful, in_place = (
            self._engine.read(self._op.name, columns, self._op.first_written)
            if self._engine
            else ([], list(range(len(columns[0]))), True, False)
        )
        for batch, row in batches:
            device = columns[0][row].device
            if launcher := _native.backend_for(device).launcher:
                self._batches.append((launcher, batch, device))
            elif self._engine:
                others += self._engine.rows(batch)
        self.others: list[int] = others
        """The rows that no kernel takes."""
        self.doubtful: bool = doubtful or bool(self._rest and self._rest.doubtful)
        """Whether some memory may be freed or shared, which `check` looks into."""
        self.in_place: bool = in_place or bool(self._rest and self._rest.in_place)
        """Whether some tensor is its own source."""

    def check(self) -> Pass:
        """Raises for bad arguments."""
        if not self._checked:
            _validate.check_rows(self._op, self._columns, self.others)
            if self.doubtful:
                _validate.check_memory(self._op, self._columns)
            self._checked = not self._rest or bool(self._rest.check())
        return self

    def run(self, skip: Tensor | None = None, *, warn: bool = True, **scalars: Any) -> list[Tensor]:
        """Writes nothing if `skip` is not 0, which only the device finds out.

        A scalar is a number, or a float32 tensor where the op allows. Returns the parts of a sum.
        """
        self.check()
        rows = [row for index in self.others if (row := self._row(index))[0].numel()]
        for reason in _validate.obstacles(rows) if rows and warn else ():
            _native.warn_fallback(reason)
        if self._written_wholes:  # Autograd watches a DTensor, not its shard.
            increment_version(self._written_wholes)
        own = dict(scalars)
        if self._rest:
            own["weights"] = scalars["weights"][: len(self._columns) - len(self._op.columns)]
        parts: list[Tensor] = []
        for _ in self.launches(parts, skip=0 if skip is None else skip, **own):
            pass
        if rows:
            near = [row for row in rows if not _validate.spans_devices(row)]
            parts += _plain.run(self._op, near, skip, own)
            for row in filter(_validate.spans_devices, rows):
                self._run_staged(row, skip, own)
        if self._rest:
            self._rest.run(skip, weights=scalars["weights"][len(own["weights"]) :])
        return parts

    def launches(self, parts: list[Tensor], **scalars: Any) -> Iterator[None]:
        """The kernels' share alone. Each step launches one, with no Python code in between."""
        calls = []
        for launcher, batch, device in self._batches:
            keywords = _plain.beside(device, scalars)
            if self._engine and (count := self._engine.count_partials(launcher, batch)):
                parts.append(torch.empty(count, dtype=torch.float32, device=device))
                keywords["partials"] = parts[-1]
            calls.append((launcher, batch, keywords))
        return starmap(self._engine.launch, calls) if self._engine else iter(())

    def _row(self, index: int) -> list[Tensor]:
        return [column[index] for column in self._columns]

    @torch.no_grad()
    def _run_staged(self, row: list[Tensor], skip: Tensor | None, scalars: dict[str, Any]) -> None:
        """Brings a source to its destinations' device, through memory that all rows share."""
        source, *targets = row
        if self._op is COPY and len(targets) == 1 and skip is None:
            targets[0].copy_(source)
        else:
            staged = _scratch.like("staged", targets[0], source.dtype).copy_(source)
            Pass(self._op, [[staged], *([target] for target in targets)]).run(skip, **scalars)
