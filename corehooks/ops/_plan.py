"""Works out once how to sweep some tensors, so that each later call is cheap."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import chain
from typing import Literal, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import increment_version

from corehooks._tensors import has_memory, is_dtensor, local_shards
from corehooks.ops import _changes, _native
from corehooks.ops._overlap import dense_and_alike, extent
from corehooks.ops._reference import Reference
from corehooks.ops._validate import Columns, check_columns, check_memory

Job = Literal["average", "copy", "refresh"]
"""What the columns after the sources are: averages; a copy and then any averages; or masters."""

_NAMES = {"average": ["sources"], "copy": ["masters", "params"], "refresh": ["params", "masters"]}
# Gradients and double buffers come back to the same few addresses.
_REMEMBERED = 4


class _Launch(NamedTuple):
    kernels: _native.Kernels
    source: int
    copy: int
    averages: slice
    sizes: list[int]
    cells: list[list[int]]  # For each row, its tensors' places in the columns laid end to end.


class Plan:
    """A sweep over tensors of fixed dtypes, devices, shapes and strides. It keeps none alive.

    The caller vouches for those, with a survey before each run.
    """

    def __init__(self, job: Job, columns: Columns) -> None:
        self._job = job
        self._first_average = 2 if job == "copy" else 1
        self._names = [*_NAMES[job], *["averages"] * len(columns)][: len(columns)]
        check_columns(columns, self._names, self._first_average)
        self._rows = len(columns[0])
        self._sharded = any(map(is_dtensor, chain(*columns)))
        tensors = local_shards(_end_to_end(columns))
        self._extents: dict[torch.device, list[tuple[int, int]]] = {}
        for index, tensor in enumerate(tensors):
            if has_memory(tensor) and tensor.numel():
                self._extents.setdefault(tensor.device, []).append((index, extent(tensor)))
        self._launches: list[_Launch] = []
        self._reference_rows: list[int] = []
        self._staged_rows: dict[int, Sweep] = {}
        self._sort_rows(tensors)
        self._reference = Reference()
        self._tables: list[tuple[object, list[Tensor]]] = []  # By addresses, newest first.

    def run(self, columns: Columns, addresses: object, weights: Sequence[float] = ()) -> None:
        """`addresses` is from a survey with all these tensors. A weight is 1 - decay."""
        tensors = _end_to_end(columns)
        written = tensors[self._rows :]
        if self._sharded:
            tensors = local_shards(tensors)
            written += tensors[self._rows :]
        tables = next((tables for known, tables in self._tables if known == addresses), None)
        if tables is None:
            tables = self._build_tables(tensors)
            # Replaced rather than changed, as another thread may be reading it.
            self._tables = [(addresses, tables), *self._tables][:_REMEMBERED]
        # Lets autograd notice a write between forward and backward.
        increment_version(written)
        refresh = self._job == "refresh"
        for launch, table in zip(self._launches, tables, strict=True):
            kernels, source, copy, averages, *_ = launch
            kernels.sweep(table, source, copy, weights[averages], refresh)
        for row in self._reference_rows:
            source_tensor, *targets = tensors[row :: self._rows]
            if refresh:
                self._reference.refresh(source_tensor, targets[0])
            else:
                copy_tensor = targets.pop(0) if self._job == "copy" else None
                self._reference.sweep(source_tensor, copy_tensor, targets, weights)
        for row, sweep in self._staged_rows.items():
            self._run_staged(sweep, tensors[row :: self._rows], weights)

    def _sort_rows(self, tensors: list[Tensor]) -> None:
        groups: dict[tuple[torch.device, torch.dtype, torch.dtype | None], list[int]] = {}
        backends = {}
        for row in range(self._rows):
            cells = tensors[row :: self._rows]
            source = cells[0]
            if source.numel() == 0:
                continue
            if _spans_devices(cells):
                self._staged_rows[row] = Sweep("refresh" if self._job == "refresh" else "average")
                continue
            if source.device not in backends:
                backends[source.device] = _native.kernels_for(source.device)
            kernels = backends[source.device]
            copy = cells[1].dtype if self._job == "copy" else None
            if isinstance(kernels, _native.Kernels):
                obstacle = self._obstacle(cells, copy)
                if obstacle is None:
                    groups.setdefault((source.device, source.dtype, copy), []).append(row)
                    continue
                _native.warn_fallback(obstacle)
            elif kernels is not None:
                _native.warn_fallback(kernels)
            self._reference_rows.append(row)

        if groups:
            _native.warn_without_fingerprints()
        first, columns = self._first_average, len(self._names)
        for (device, source_dtype, copy), rows in groups.items():
            kernels = backends[device]
            assert isinstance(kernels, _native.Kernels)
            sizes = [tensors[row].numel() for row in rows]
            # One pass takes only so many averages; the first pass also makes the copy.
            for start in range(first, max(columns, first + 1), _native.MAX_AVERAGES):
                stop = min(start + _native.MAX_AVERAGES, columns)
                used = [*(range(first) if start == first else [0]), *range(start, stop)]
                self._launches.append(
                    _Launch(
                        kernels,
                        _native.DTYPE_CODES[source_dtype],
                        _native.DTYPE_CODES[copy if start == first else None],
                        slice(start - first, stop - first),
                        sizes,
                        [[column * self._rows + row for column in used] for row in rows],
                    )
                )

    def _obstacle(self, cells: list[Tensor], copy: torch.dtype | None) -> str | None:
        """Why no kernel can take this row, and the cure."""
        source, averages = cells[0], cells[self._first_average :]
        if not all(has_memory(cell) and not cell.is_neg() for cell in cells):
            return "the kernels cannot read tensor subclasses or lazy views. Pass plain tensors."
        if (
            not _native.has_kernel(source.dtype, copy, len(averages))
            or any(average.dtype != torch.float32 for average in averages)
            or (self._job == "refresh" and source.dtype == torch.float32)
        ):
            targets = " and ".join(sorted({str(cell.dtype) for cell in cells[1:]}))
            return (
                f"no kernel takes {source.dtype} to {targets}. Use float32 averages and masters "
                "of float32, bfloat16 or float16 weights."
            )
        if not dense_and_alike(cells):
            return (
                "some paired tensors have gaps or differ in their strides. Make them contiguous, "
                "or allocate one from the other with torch.empty_like."
            )
        return None

    def _build_tables(self, tensors: list[Tensor]) -> list[Tensor]:
        def name_of(index: int) -> str:
            return f"{self._names[index // self._rows]}[{index % self._rows}]"

        addresses = {
            index: tensors[index].data_ptr() for index, _ in chain(*self._extents.values())
        }
        for extents in self._extents.values():
            spans = [(addresses[index], addresses[index] + size, index) for index, size in extents]
            check_memory(tensors, spans, self._rows, name_of)
        tables = []
        for launch in self._launches:
            rows = zip(launch.sizes, launch.cells, strict=True)
            table = [[size, *map(addresses.__getitem__, cells)] for size, cells in rows]
            tables.append(torch.tensor(table, dtype=torch.int64, device="cpu"))
        return tables

    def _run_staged(self, sweep: Sweep, cells: list[Tensor], weights: Sequence[float]) -> None:
        """Brings one source to its destinations' device, through memory that all rows share."""
        source, *targets = cells
        with torch.no_grad():
            if self._job == "copy":
                targets.pop(0).copy_(source)
            if targets:
                staged = self._reference.scratch_beside(targets[0], source.dtype).copy_(source)
                sweep([[staged], *([target] for target in targets)], weights)


def _spans_devices(cells: list[Tensor]) -> bool:
    return any(cell.device != cells[0].device for cell in cells)


def _end_to_end(columns: Columns) -> list[Tensor]:
    tensors: list[Tensor] = []
    for column in columns:
        tensors += column
    return tensors


class Sweep:
    """Runs a job on any tensors, planning again only for layouts that it has not seen lately."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self._plans: list[tuple[object, list[bool], Plan]] = []

    def __call__(self, columns: Columns, weights: Sequence[float] = ()) -> None:
        found = _changes.survey(_end_to_end(columns))
        self._plan_for(columns, found).run(columns, found.addresses, weights)

    def _plan_for(self, columns: Columns, found: _changes.Survey) -> Plan:
        layouts = list(map(len, columns)), _native.forced_backend(), found.layouts
        for planned_layouts, negations, plan in self._plans:
            if planned_layouts == layouts and negations == _changes.negations(found):
                return plan
        plan = Plan(self._job, columns)
        self._plans = [(layouts, _changes.negations(found), plan), *self._plans][:_REMEMBERED]
        return plan

    def __reduce__(self) -> tuple[object, ...]:
        return Sweep, (self._job,)
