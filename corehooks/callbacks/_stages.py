"""Brings the whole of a model to rank 0, whether its ranks have copies, shards or other layers."""

from __future__ import annotations

import zlib
from collections.abc import Iterator, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from corehooks._torch import collectives
from corehooks._torch.tensors import has_memory, is_dtensor, raw_bytes, whole
from corehooks.core import _checks


def check_stages(run: collectives.Ranks, state: Mapping[str, Any]) -> None:
    """Raises if two pipeline stages use one name for different parameters.

    One name must mean one parameter, or rank 0's would be taken for all.
    """
    if run.world_size == 1:
        return
    plain = {n: t for n, t in state.items() if isinstance(t, nn.Parameter) and not is_dtensor(t)}
    own = {name: zlib.crc32(raw_bytes(t)) for name, t in plain.items() if has_memory(t)}
    first: dict[str, int] = {}
    ranks = collectives.gather(run, own)
    differing = sorted(
        {n for each in ranks for n, value in each.items() if first.setdefault(n, value) != value}
    )
    if differing:
        raise ValueError(
            f"The ranks have different values under one name: {_checks.some_of(differing)}. "
            "Name each stage's layers as they are in the whole model, or give each model a "
            "Run(process_group=...) and a directory of its own."
        )


def whole_model(
    run: collectives.Ranks, tensors: Mapping[str, Tensor]
) -> Iterator[tuple[str, Tensor]]:
    """Gathers the model on rank 0, a tensor at a time.

    Rank 0 gets each name from the lowest rank with it.
    """
    own = {name: (tuple(tensor.shape), tensor.dtype) for name, tensor in tensors.items()}
    owners: dict[str, tuple[int, Any]] = {}
    for rank, described in enumerate(collectives.gather(run, own)):
        for name, description in described.items():
            owners.setdefault(name, (rank, description))
    for name, (rank, (shape, dtype)) in owners.items():
        tensor = whole(tensors[name]) if name in tensors else None
        if rank and run.rank in (0, rank):
            tensor = torch.empty(shape, dtype=dtype, device="cpu") if tensor is None else tensor
            if tensor.numel():
                content = torch.frombuffer(raw_bytes(tensor), dtype=torch.uint8)
                group = collectives.side_group(run.process_group)
                if run.rank:
                    dist.send(content, None, group, group_dst=0)
                else:
                    dist.recv(content, None, group, group_src=rank)
        if tensor is not None:
            yield name, tensor
