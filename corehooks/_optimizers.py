"""Finds the optimizers in a container, and the fp32 master weights that they keep."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

Pairs = Sequence[tuple[Tensor, Tensor]]
"""(parameter, master)"""


def followers_of(optimizer: object) -> Any:
    """The `Followers` of weights/_followers.py, if it is one of our own optimizers."""
    return getattr(optimizer, "__dict__", {}).get("__corehooks_followers__")


def leaf_optimizers(optimizer: Any) -> Iterator[Any]:
    """The optimizer itself, or those in a container or behind a host's wrapper."""
    if isinstance(optimizer, Mapping):
        inner = list(optimizer.values())
    elif isinstance(optimizer, list | tuple):
        inner = list(optimizer)
    elif followers_of(optimizer):
        inner = []
    elif hasattr(optimizer, "optimizers"):
        inner = [optimizer.optimizers]
    else:
        inner = [optimizer.optimizer] if hasattr(optimizer, "optimizer") else []
    for each in inner:
        yield from leaf_optimizers(each)
    if not inner and optimizer is not None:
        yield optimizer


def foreign_pairs(optimizer: Any) -> list[tuple[Tensor, Tensor]]:
    """(parameter, master) from `param_groups_master`, as Cosmos's and apex's FusedAdam have it.

    It is None until the first step. Transformer Engine and Megatron have no such attribute, and
    write their parameters themselves.
    """
    groups = getattr(optimizer, "param_groups_master", None)
    if not groups or not getattr(optimizer, "master_weights", True):
        return []
    # apex steps bf16 parameters directly, and leaves their masters as they were at the start.
    apex = any(cls.__module__.partition(".")[0] == "apex" for cls in type(optimizer).__mro__)
    return [
        (parameter, master)
        for group, master_group in zip(optimizer.param_groups, groups, strict=False)
        for parameter, master in zip(group["params"], master_group["params"], strict=True)
        if master is not None
        and master is not parameter
        and master.dtype == torch.float32
        and (not apex or parameter.dtype == torch.float16)
    ]


def master_pairs(optimizer: Any) -> Pairs:
    """Every (parameter, master) whose master is current after a step."""
    found = [
        ours.master_pairs() if (ours := followers_of(leaf)) else foreign_pairs(leaf)
        for leaf in leaf_optimizers(optimizer)
    ]
    return found[0] if len(found) == 1 else [pair for pairs in found for pair in pairs]
