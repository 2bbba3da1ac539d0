"""Averages with torch's foreach ops, where there is no kernel. The last bit may differ."""

from __future__ import annotations

import cmath
import math
from collections.abc import Sequence
from itertools import chain

import torch
from torch import Tensor

from corehooks.ops import _plain, _scratch
from corehooks.ops._reference import AVERAGE, Cells

_WORTH_A_CALL = 1 << 14  # To sum a smaller tensor by itself takes longer than to copy it.


class Lerp:
    """Takes checked rows of a source and its averages, whose shapes must then stay as they are."""

    def __init__(self, rows: list[Cells]) -> None:
        self._rows = rows
        self.mend_masks()

    def mend_masks(self) -> None:
        """An infinite average turns into NaN once its source is another, and a look costs a pass.

        So this looks only when asked, which waits for the device. It gives any such average its
        source's value, and leaves the rows that are not finite to the reference.
        """
        lists: dict[object, list[Cells]] = {}
        for row in self._rows:
            lists.setdefault((row[0].device, row[1].dtype), []).append(row)
        self._masks: list[Cells] = []
        finite: list[Cells] = []
        for rows in lists.values():
            sums = torch.stack(torch._foreach_norm([cell for row in rows for cell in row[1:]], 1))
            flags = sums.view(len(rows), -1).isfinite().all(1).tolist()
            for row, is_finite in zip(rows, flags, strict=True):
                (finite if is_finite else self._masks).append(row)
        limit = 8 * max((_plain.piece_size(row[0].device) for row in finite), default=0)
        # A piece is a view, which must be taken from the tensor as it then is.
        self._large = [row for row in finite if row[0].numel() > limit], limit
        small = _plain.bundles([row for row in finite if row[0].numel() <= limit], limit)
        self._small = list(map(_as_columns, small))
        for row in self._masks:
            for source, *averages in _plain.pieces(row, _plain.piece_size(row[0].device)):
                for average in averages:
                    average.copy_(torch.where(average.isnan(), source.detach(), average))

    @torch.no_grad()
    def run(self, weights: Sequence[float]) -> None:
        if 0 in weights or 1 in weights:  # Those are exact.
            _plain.run(AVERAGE, self._rows, None, {"weights": weights})
            return
        large = map(_as_columns, _plain.bundles(*self._large))
        for shapes, (sources, *columns) in chain(self._small, large):
            first = columns[0][0]
            scratch = _scratch.cut("wide", first.device, first.dtype, shapes)
            # Only on a CPU is a look at the values free of waiting.
            finite = _widened_if_finite(sources, *scratch) if first.is_cpu else None
            for averages, weight in zip(columns, weights, strict=True):
                if finite is None:
                    _lerp_past_nan(averages, sources, weight, *scratch)
                else:
                    torch._foreach_lerp_(averages, finite, weight)
        if self._masks:
            _plain.run(AVERAGE, self._masks, None, {"weights": weights})


def _widened_if_finite(
    sources: list[Tensor], flat: Tensor, views: list[Tensor]
) -> list[Tensor] | None:
    """The sources in the dtype of `flat`, which `views` cut up. None unless their sum is finite."""
    if sources[0].dtype == flat.dtype and flat.numel() >= _WORTH_A_CALL * len(sources):
        parts = sources
    else:
        torch._foreach_copy_(views, sources)
        parts, sources = [flat], views
    return sources if all(cmath.isfinite(part.sum().item()) for part in parts) else None


def _lerp_past_nan(
    averages: list[Tensor], sources: list[Tensor], weight: float, flat: Tensor, views: list[Tensor]
) -> None:
    torch._foreach_copy_(views, sources)
    torch._foreach_sub_(views, averages)
    flat.nan_to_num_(0, math.inf, -math.inf)
    torch._foreach_add_(averages, views, alpha=weight)


def _as_columns(bundle: list[Cells]) -> tuple[list[torch.Size], list[list[Tensor]]]:
    return [row[0].shape for row in bundle], list(map(list, zip(*bundle, strict=True)))
