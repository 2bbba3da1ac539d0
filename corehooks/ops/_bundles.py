"""Cuts and gathers rows into bundles of a bounded size, for torch's fused and foreach ops."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from operator import attrgetter

import torch
from torch import Tensor

from corehooks.ops import _scratch
from corehooks.ops._reference import Op

_shape, _dtype = attrgetter("shape"), attrgetter("dtype")


def bundle_size(device: torch.device) -> int:
    """The most elements of one bundle.

    On a CPU that many elements stay in the cache. Elsewhere launches cost more.
    """
    return 1 << (19 if device.type == "cpu" else 23)


class Bundle:
    """Several small rows, or one flat piece of a large row. Its tensors are contiguous.

    Attributes:
        rows: The indices of its rows in the pass.
        start: The place in its row of a piece's first element.
    """

    def __init__(self, op: Op, columns: list[list[Tensor]], rows: list[int], start: int) -> None:
        self.columns, self.rows, self.start = columns, rows, start
        self.device = columns[0][0].device
        self._per_row, self._shapes = op.per_row, list(map(_shape, columns[0]))

    def scratch(self, column: int, dtype: torch.dtype) -> tuple[Tensor, list[Tensor]]:
        """Flat scratch memory for a column, and views of it in the shapes of its tensors."""
        shapes = self._shapes
        if column in self._per_row:
            shapes = list(map(_shape, self.columns[column]))
        return _scratch.cut(column, self.device, dtype, shapes)

    def gather(self, column: int, dtype: torch.dtype) -> tuple[Tensor, list[Tensor]]:
        """Copies a column into its `scratch`."""
        flat, views = self.scratch(column, dtype)
        torch._foreach_copy_(views, self.columns[column])
        return flat, views

    def flat(self, column: int, dtype: torch.dtype | None = None) -> Tensor:
        """A column as one tensor: its own memory if possible, and otherwise a copy."""
        first = self.columns[column][0]
        if len(self.rows) == 1 and dtype in (None, first.dtype):
            return first
        return self.gather(column, dtype or first.dtype)[0]

    def store(self, column: int, flat: Tensor) -> None:
        """Writes back what `flat` or `gather` gave for the column, if that was a copy."""
        if flat is not self.columns[column][0]:
            torch._foreach_copy_(self.columns[column], self.scratch(column, flat.dtype)[1])


def bundles(op: Op, columns: Sequence[list[Tensor]], rows: list[int]) -> Iterator[Bundle]:
    """Yields the rows in bundles. A row's tensors must be dense, alike and on one device."""
    firsts = list(map(columns[0].__getitem__, rows))
    if len(dtypes := dict.fromkeys(map(_dtype, firsts))) > 1:  # A kernel that copies takes any.
        for dtype in dtypes:
            yield from bundles(op, columns, [row for row in rows if columns[0][row].dtype == dtype])
        return
    limit, small, total = bundle_size(firsts[0].device), list[int](), 0
    for row, size in zip(rows, map(Tensor.numel, firsts), strict=True):
        if 4 * size > limit:  # To gather it would take longer than calls of its own do.
            yield from _pieces(op, columns, row, limit)
            continue
        if total + size > limit:
            yield from _gathered(op, columns, small, limit)
            small, total = [], 0
        small.append(row)
        total += size
    if small:
        yield from _gathered(op, columns, small, limit)


def _pieces(op: Op, columns: Sequence[list[Tensor]], row: int, limit: int) -> Iterator[Bundle]:
    cells = [_flattened(column[row]) for column in columns]
    for start in range(0, cells[0].numel(), limit):
        piece = [c if i in op.per_row else c[start : start + limit] for i, c in enumerate(cells)]
        yield Bundle(op, [[cell] for cell in piece], [row], start)


def _gathered(
    op: Op, columns: Sequence[list[Tensor]], rows: list[int], limit: int
) -> Iterator[Bundle]:
    if len(rows) == 1:
        yield from _pieces(op, columns, rows[0], limit)
        return
    chosen = [list(map(column.__getitem__, rows)) for column in columns]
    if not all(map(Tensor.is_contiguous, chosen[0])):
        chosen = [list(map(_flattened, column)) for column in chosen]
    yield Bundle(op, chosen, rows, 0)


def _flattened(dense: Tensor) -> Tensor:
    """A view of a dense tensor's elements, in the order in which they lie in memory."""
    return dense.as_strided([dense.numel()], [1])
