"""Runs an op's reference on checked rows, in pieces of a bounded size."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from corehooks._torch.tensors import has_memory
from corehooks.ops import _scratch
from corehooks.ops._reference import Cells, Op


def piece_size(device: torch.device) -> int:
    """The most elements of one piece of a tensor.

    On a CPU that many elements stay in the cache. Elsewhere launches cost more.
    """
    return 1 << (17 if device.type == "cpu" else 22)


def pieces(cells: Cells, limit: int) -> Iterator[Cells]:
    """Cuts tensors of one shape alike. A tensor of one element goes with every piece."""
    first = cells[0]
    if first.numel() <= limit:
        yield cells
        return
    outermost = max((d for d in range(first.dim()) if first.size(d) > 1), key=first.stride)
    length = first.size(outermost)
    step = max(1, limit // (first.numel() // length))
    for start in range(0, length, step):
        cut = outermost, start, min(step, length - start)
        yield from pieces([c if c.numel() == 1 else c.narrow(*cut) for c in cells], limit)


def numbered(op: Op, row: Cells, limit: int) -> Iterator[Cells]:
    """Pieces of a row, each with one more cell at its end: the indices that a kernel would use.

    They count the elements as they lie in the memory of the first written tensor.
    """
    leader = row[op.first_written]
    order = sorted(range(leader.dim()), key=leader.stride, reverse=True)
    cells = [c.reshape(()) if i in op.per_row else c.permute(order) for i, c in enumerate(row)]
    start = 0
    for first, *piece in pieces([cells[op.first_written], *cells], limit):
        indices = torch.arange(start, start + first.numel(), device=first.device)
        yield [*piece, indices.int().view(first.shape)]
        start += first.numel()


def bundles(rows: Iterable[Cells], limit: int) -> Iterator[list[Cells]]:
    """Pieces of the rows, in bundles of one device and dtype that hold up to `limit` elements."""
    filling: dict[object, tuple[list[Cells], int]] = {}
    for row in rows:
        kind = row[0].device, *(cell.dtype for cell in row)
        for piece in pieces(row, limit):
            bundle, size = filling.get(kind, ([], 0))
            if size + piece[0].numel() > limit:
                yield bundle
                bundle, size = [], 0
            bundle.append(piece)
            filling[kind] = bundle, size + piece[0].numel()
    yield from (bundle for bundle, _ in filling.values())


@torch.no_grad()
def run(
    op: Op, rows: Sequence[Cells], skip: Tensor | None, scalars: dict[str, Any]
) -> list[Tensor]:
    """Runs the reference on the rows, with small rows gathered. Returns the parts of a sum."""
    if skip is not None and skip.is_cpu:
        rows, skip = [] if skip else rows, None
    results, limit = [], max((piece_size(row[0].device) for row in rows), default=0)
    cut = (piece for row in rows for piece in numbered(op, row, limit)) if op.stochastic else rows
    for bundle in bundles(cut, limit):
        device, columns = bundle[0][0].device, list(map(list, zip(*bundle, strict=True)))
        if len(bundle) == 1 or not all(has_memory(cell) for row in bundle for cell in row):
            results += [_apply(op, row, skip, scalars) for row in bundle]
            continue
        shapes = [cell.shape for cell in columns[0]]
        gathered = [_scratch.cut(i, device, c[0].dtype, shapes) for i, c in enumerate(columns)]
        for (_, views), column in zip(gathered, columns, strict=True):
            torch._foreach_copy_(views, column)
        results.append(_apply(op, [flat for flat, _ in gathered], skip, scalars))
        for index in range(op.first_written, len(columns) - op.stochastic):
            torch._foreach_copy_(columns[index], gathered[index][1])
    return [result for result in results if result is not None]


def _apply(op: Op, cells: Cells, skip: Tensor | None, scalars: dict[str, Any]) -> Tensor | None:
    written = [] if skip is None else cells[op.first_written :]
    before = [cell.clone() for cell in written]
    result = op.reference(cells, **beside(cells[0].device, scalars))
    for cell, old in zip(written, before, strict=True):
        assert skip is not None
        torch.where(skip.to(cell.device) != 0, old, cell, out=cell)
    return result


def beside(device: torch.device, scalars: dict[str, Any]) -> dict[str, Any]:
    """The scalars, with each tensor among them moved to `device`."""
    return {k: v.to(device) if isinstance(v, Tensor) else v for k, v in scalars.items()}
