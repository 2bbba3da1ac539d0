"""One op over lists of tensors: the kernels take the rows that they can, and torch the rest."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import chain
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import increment_version

from corehooks._torch.tensors import any_dtensor, is_dtensor, is_tracing, local_shards
from corehooks.ops import _foreach, _native, _plain, _python_engine, _scratch, _validate
from corehooks.ops._reference import AVERAGE, COPY, Op


class Pass:
    """Reads the addresses and layouts of the tensors. It may be run for as long as those hold.

    On a device without kernels, torch's fused and foreach ops take the same rows. `same_bits` has
    those round averages as the kernels do.

    Attributes:
        fallback_rows: The rows that no kernel could take, and that the reference will run.
        may_overlap: Whether some memory may be freed or shared, which `check` looks into.
    """

    def __init__(self, op: Op, columns: Sequence[list[Tensor]], *, same_bits: bool = False) -> None:
        _validate.check_lengths(op, columns)
        self._op, self._engine, self._is_checked = op, _engine(), False
        self._same_bits = same_bits
        self._forced_backend = _native.forced_backend()
        self._written_dtensors: list[Tensor] = []
        self._further_averages: Pass | None = None  # Those that are too many for one kernel.
        if self._engine and len(columns) > (most := len(op.columns) + op.most_averages):
            further = [columns[op.averaged or 0], *columns[most:]]
            self._further_averages = Pass(AVERAGE, further, same_bits=same_bits)
            columns = columns[:most]
        self._read(list(columns))
        if self.fallback_rows and any(map(any_dtensor, columns)):
            _validate.check_sharding(op, columns, self.fallback_rows)
            self._read(list(map(local_shards, columns)))
            self._written_dtensors += filter(is_dtensor, chain(*columns[op.first_written :]))

    @staticmethod
    def after(last: Pass | None, op: Op, columns: list[list[Tensor]]) -> Pass:
        """A pass over the columns. That is `last`, which must be of that op, if it still holds."""
        return last if last is not None and last.reread(columns) else Pass(op, columns)

    def reread(self, columns: list[list[Tensor]]) -> bool:
        """Takes columns in which only the first has moved, in less time than a new pass would.

        If this returns False, something else has changed, and the pass must not be run again.
        """
        self._columns = columns
        return (
            self._engine is not None
            and not (self.fallback_rows or self._written_dtensors or self._further_averages)
            and (self._engine, self._forced_backend) == (_engine(), _native.forced_backend())
            and self._engine.reread([batch for _, batch, _ in self._batches], columns)
        )

    def row_count(self) -> int:
        return len(self._columns[0])

    def release(self) -> None:
        """Lets go of the tensors, so that a pass that waits for `reread` keeps no memory alive."""
        self._columns = []

    def check(self) -> Pass:
        """Raises for bad arguments, before anything is written."""
        if not self._is_checked:
            _validate.check_rows(self._op, self._columns, self.fallback_rows)
            if self.may_overlap:
                _validate.check_memory(self._op, self._columns)
            if self._further_averages:
                self._further_averages.check()
            self._is_checked = True
        return self

    def run(self, skip: Tensor | None = None, *, warn: bool = True, **scalars: Any) -> list[Tensor]:
        """Runs the op, unless `skip` is not 0, which only the device finds out.

        A scalar is a number, or a float32 tensor where the op allows. Returns the parts of a sum.
        """
        self.check()
        plain_rows = [index for index in self.fallback_rows if self._columns[0][index].numel()]
        if plain_rows and warn:
            for reason in _validate.obstacles(map(self._row, plain_rows)):
                _native.warn_fallback(reason)
        for launcher, _, device in self._batches:
            if warn and not launcher:
                _native.warn_fallback(_native.backend_for(device).problem)
        if self._written_dtensors:  # Autograd watches a DTensor, not its shard.
            increment_version(self._written_dtensors)
        further_weights = None
        if self._further_averages:
            own = len(self._columns) - len(self._op.columns)
            scalars["weights"], further_weights = scalars["weights"][:own], scalars["weights"][own:]
        parts = self.run_kernels(skip, scalars)
        if plain_rows:
            parts += self._run_plain(plain_rows, skip, scalars)
        if self._further_averages:
            self._further_averages.run(skip, warn=warn, weights=further_weights)
        return parts

    def run_kernels(self, skip: Tensor | None, scalars: dict[str, Any]) -> list[Tensor]:
        """Runs all but the fallback rows, and checks nothing."""
        parts: list[Tensor] = []
        for launcher, batch, device in self._batches:
            assert self._engine is not None
            if not launcher:
                rows, same_bits = self._engine.rows(batch), self._same_bits
                parts += _foreach.run(self._op, self._columns, rows, skip, scalars, same_bits)
                continue
            keywords = _plain.beside(device, {**scalars, "skip": 0 if skip is None else skip})
            if count := self._engine.count_partials(launcher, batch):
                parts.append(torch.empty(count, dtype=torch.float32, device=device))
                keywords["partials"] = parts[-1]
            self._engine.launch(launcher, batch, keywords)
        return parts

    def _read(self, columns: list[list[Tensor]]) -> None:
        self._columns = columns
        self._batches: list[tuple[object, object, torch.device]] = []
        self.fallback_rows: list[int]
        self.may_overlap: bool
        if self._engine is None:
            self.fallback_rows, self.may_overlap = list(range(len(columns[0]))), True
            return
        batches, self.fallback_rows, self.may_overlap = self._engine.read(
            self._op.name, columns, self._op.first_written
        )
        for batch, row in batches:
            device = columns[0][row].device
            launcher = _native.backend_for(device).launcher
            if launcher or device.type in _foreach.DEVICES:
                self._batches.append((launcher, batch, device))
            else:
                self.fallback_rows += self._engine.rows(batch)

    def _run_plain(
        self, indices: list[int], skip: Tensor | None, scalars: dict[str, Any]
    ) -> list[Tensor]:
        listed = [name for name in self._op.row_scalars if isinstance(scalars[name], list)]
        alike: dict[tuple[float, ...], list[list[Tensor]]] = {}
        for index in indices:
            values = tuple(scalars[name][index] for name in listed)
            alike.setdefault(values, []).append(self._row(index))
        parts = []
        for values, rows in alike.items():
            own = scalars | dict(zip(listed, values, strict=True))
            on_one_device = [row for row in rows if not _validate.spans_devices(row)]
            parts += _plain.run(self._op, on_one_device, skip, own)
            for row in filter(_validate.spans_devices, rows):
                self._run_across_devices(row, skip, own)
        return parts

    def _row(self, index: int) -> list[Tensor]:
        return [column[index] for column in self._columns]

    @torch.no_grad()
    def _run_across_devices(
        self, row: list[Tensor], skip: Tensor | None, scalars: dict[str, Any]
    ) -> None:
        """Brings a source to its destinations' device, through memory that all rows share."""
        source, *targets = row
        if self._op is COPY and len(targets) == 1 and skip is None:
            targets[0].copy_(source)
        else:
            staged = _scratch.like("staged", targets[0], source.dtype).copy_(source)
            columns = [[staged], *([target] for target in targets)]
            Pass(self._op, columns, same_bits=self._same_bits).run(skip, **scalars)


def _engine() -> ModuleType | None:
    """What reads the tensors. None if the reference runs all rows, as it must for a tracer."""
    if engine := _native.engine():
        return engine
    return None if _native.forced_backend() == "reference" or is_tracing() else _python_engine
