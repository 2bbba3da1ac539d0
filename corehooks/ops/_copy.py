"""Copies a list of tensors into another, whatever their dtypes, devices and layouts."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import chain

import torch
from torch import Tensor
from torch.autograd.graph import increment_version

from corehooks._torch.optimizers import Pairs
from corehooks._torch.tensors import any_dtensor, is_dtensor, local_shards, shard_for
from corehooks.ops._pass import Pass
from corehooks.ops._reference import COPY, REFRESH


def copy_(targets: list[Tensor], sources: list[Tensor]) -> None:
    """`target.copy_(source)` for each pair, outside of autograd.

    Unlike `master_copy_`, it refuses and warns of nothing: targets may overlap, be expanded, have
    been made in inference mode, or be sharded otherwise than their sources.
    """
    if any_dtensor(chain(targets, sources)):
        sources = [shard_for(s.detach(), t) for s, t in zip(sources, targets, strict=True)]
        increment_version(list(filter(is_dtensor, targets)))  # Autograd does not watch a shard.
        targets = local_shards(targets)
    # A foreach op launches once for a list only if its dtypes agree.
    alike: dict[object, list[int]] = {}
    for row in copy_with_kernels(Pass(COPY, [sources, targets])) if targets else ():
        alike.setdefault((targets[row].dtype, sources[row].dtype), []).append(row)
    for rows in alike.values():
        _copy_with_torch([targets[row] for row in rows], [sources[row] for row in rows])
    # Autocast keeps its casts of the weights, whatever their version counters say.
    torch.clear_autocast_cache()


def copy_with_kernels(copy: Pass, skip: Tensor | None = None) -> Sequence[int]:
    """Runs the rows of a COPY of plain tensors that a kernel takes, and returns the others."""
    if copy.may_overlap:
        return range(copy.row_count())
    copy.run_kernels(skip, {})
    return copy.fallback_rows


def refresh_masters(pairs: Pairs) -> None:
    """Has masters take over what was written to their parameters since they were rounded."""
    if pairs:
        Pass(REFRESH, [local_shards(list(column)) for column in zip(*pairs, strict=True)]).run()


def _copy_with_torch(targets: list[Tensor], sources: list[Tensor]) -> None:
    if not all(map(Tensor.is_contiguous, targets)):
        cuts = list(map(_without_repeats, targets))
        targets = [target.detach()[cut] for target, cut in zip(targets, cuts, strict=True)]
        sources = [source.detach()[cut] for source, cut in zip(sources, cuts, strict=True)]
    with torch.inference_mode():
        torch._foreach_copy_(targets, sources)


def _without_repeats(tensor: Tensor) -> tuple[slice, ...]:
    """An index that cuts each expanded dimension down to the one element that it has."""
    return tuple(slice(1 if stride == 0 else None) for stride in tensor.stride())
