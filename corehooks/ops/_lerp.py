"""Averages with torch's foreach ops, where there is no kernel. The last bit may differ."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import chain

import torch
from torch import Tensor

from corehooks.ops import _plain, _scratch
from corehooks.ops._reference import AVERAGE, Cells


class Lerp:
    """Takes checked rows of a source and its averages, whose shapes must then stay as they are."""

    def __init__(self, rows: list[Cells]) -> None:
        self._rows = rows
        self.mend_masks()

    def mend_masks(self) -> None:
        """`lerp` turns two infinities into NaN, and looking for them would cost a pass.

        So this looks only when asked, which waits for the device. It puts back any that were lost
        since, and leaves their rows to the reference.
        """
        self._masks: list[Cells] = []
        lists: dict[object, list[Cells]] = {}
        for row in self._rows:
            lists.setdefault((row[0].device, row[0].dtype, row[1].dtype), []).append(row)
        self._direct: list[list[list[Tensor]]] = []
        widened: list[Cells] = []
        for rows in lists.values():
            sums = torch.stack(torch._foreach_norm([cell for row in rows for cell in row[1:]], 1))
            finite = sums.view(len(rows), -1).isfinite().all(1).tolist()
            self._masks += [row for row, plain in zip(rows, finite, strict=True) if not plain]
            rows = [row for row, plain in zip(rows, finite, strict=True) if plain]
            if rows and rows[0][0].dtype == rows[0][1].dtype:
                self._direct.append(list(map(list, zip(*rows, strict=True))))
            else:
                widened += rows
        limit = 8 * max((_plain.piece_size(row[0].device) for row in widened), default=0)
        # A piece is a view, which must be taken from the tensor as it then is.
        self._large = [row for row in widened if row[0].numel() > limit], limit
        small = _plain.bundles([row for row in widened if row[0].numel() <= limit], limit)
        self._small = list(map(_as_columns, small))
        for row in self._masks:
            for source, *averages in _plain.pieces(row, _plain.piece_size(row[0].device)):
                for average in averages:
                    average.copy_(
                        torch.where(average.isnan() & source.isinf(), source.detach(), average)
                    )

    @torch.no_grad()
    def run(self, weights: Sequence[float]) -> None:
        for sources, *averages in self._direct:
            _blend(averages, sources, weights)
        large = map(_as_columns, _plain.bundles(*self._large))
        for shapes, (sources, *averages) in chain(self._small, large):
            first = averages[0][0]
            _, wide = _scratch.cut("wide", first.device, first.dtype, shapes)
            torch._foreach_copy_(wide, sources)
            _blend(averages, wide, weights)
        if self._masks:
            _plain.run(AVERAGE, self._masks, None, {"weights": weights})


def _as_columns(bundle: list[Cells]) -> tuple[list[torch.Size], list[list[Tensor]]]:
    return [row[0].shape for row in bundle], list(map(list, zip(*bundle, strict=True)))


def _blend(columns: list[list[Tensor]], sources: list[Tensor], weights: Sequence[float]) -> None:
    for averages, weight in zip(columns, weights, strict=True):
        if weight == 1:
            torch._foreach_copy_(averages, sources)
        elif weight != 0:
            torch._foreach_lerp_(averages, sources, weight)
