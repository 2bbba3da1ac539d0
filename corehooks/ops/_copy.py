"""Copies a list of tensors into another, whatever their dtypes, devices and layouts."""

from __future__ import annotations

import operator
from itertools import compress

import torch
from torch import Tensor
from torch.autograd.graph import increment_version

from corehooks._torch._optimizers import Pairs
from corehooks._torch._tensors import any_dtensor, is_dtensor, local_shards, shard_for
from corehooks.ops._pass import Pass
from corehooks.ops._reference import COPY, REFRESH

_dtype = operator.attrgetter("dtype")


def copy_(targets: list[Tensor], sources: list[Tensor]) -> None:
    """`target.copy_(source)` for each pair, outside of autograd.

    Unlike `master_copy_`, it refuses and warns of nothing: targets may overlap, be expanded, have
    been made in inference mode, or be sharded otherwise than their sources.
    """
    if any_dtensor(targets) or any_dtensor(sources):
        sources = [shard_for(s.detach(), t) for s, t in zip(sources, targets, strict=True)]
        increment_version(list(filter(is_dtensor, targets)))  # Autograd does not watch a shard.
        targets = local_shards(targets)
    # A foreach op launches once for a list only if its dtypes agree.
    if len(set(map(_dtype, targets))) == 1 == len(set(map(_dtype, sources))):
        _copy_one_kind(targets, sources)
    else:
        kinds = list(zip(map(_dtype, targets), map(_dtype, sources), strict=True))
        for kind in dict.fromkeys(kinds):
            chosen = [each == kind for each in kinds]
            _copy_one_kind(list(compress(targets, chosen)), list(compress(sources, chosen)))
    # Autocast keeps its casts of the weights, whatever their version counters say.
    torch.clear_autocast_cache()


def refresh_masters(pairs: Pairs) -> None:
    """Has masters take over what was written to their parameters since they were rounded."""
    if pairs:
        Pass(REFRESH, [local_shards(list(column)) for column in zip(*pairs, strict=True)]).run()


def _copy_one_kind(targets: list[Tensor], sources: list[Tensor]) -> None:
    if targets[0].dtype != sources[0].dtype:
        conversion = Pass(COPY, [sources, targets])
        if not (conversion.fallback_rows or conversion.may_overlap):
            conversion.run()
            return
    if not all(map(Tensor.is_contiguous, targets)):
        cuts = list(map(_without_repeats, targets))
        targets = [target.detach()[cut] for target, cut in zip(targets, cuts, strict=True)]
        sources = [source.detach()[cut] for source, cut in zip(sources, cuts, strict=True)]
    with torch.inference_mode():
        torch._foreach_copy_(targets, sources)


def _without_repeats(tensor: Tensor) -> tuple[slice, ...]:
    """An index that cuts each expanded dimension down to the one element that it has."""
    return tuple(slice(1 if stride == 0 else None) for stride in tensor.stride())
