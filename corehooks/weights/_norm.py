"""The norm of gradients over all groups, devices and meshes. It repeats bit for bit."""

from __future__ import annotations

from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from corehooks._tensors import any_dtensor, is_dtensor, local_shards, placement
from corehooks.ops._pass import Pass
from corehooks.ops._reference import SQUARES


def global_norm(
    gradients: list[Tensor], parameters: Sequence[Tensor], factor: Tensor | float
) -> Tensor:
    """That of the gradients times `factor`. This waits for no GPU.

    A plain tensor counts as the same on every rank. The parameters give the collectives, so that
    ranks with other gradients make the same ones.
    """
    device = parameters[0].device
    if not any_dtensor(parameters):
        return _sum_of_squares(gradients, factor, device).sqrt().float()
    sharded = [each for each in parameters if is_dtensor(each)]
    alike: dict[object, list[Tensor]] = {placement(each): [] for each in sharded}
    for gradient in gradients:
        alike.setdefault(placement(gradient), []).append(gradient)
    total = _sum_of_squares(alike.pop(None, []), factor, device)
    for example in {placement(each): each for each in sharded}.values():
        mesh, shards = example.device_mesh, local_shards(alike[placement(example)])
        part = _sum_of_squares(shards, factor, torch.device(mesh.device_type))
        for dimension, how in enumerate(example.placements):
            if not how.is_replicate():
                dist.all_reduce(part, group=mesh.get_group(dimension))
        total = total + part.to(device)
    return total.sqrt().float()


def _sum_of_squares(tensors: list[Tensor], factor: Tensor | float, device: torch.device) -> Tensor:
    dtype = torch.float32 if device.type == "mps" else torch.float64
    parts = Pass(SQUARES, [tensors]).run(factor=factor)
    sums = [part.sum(dtype=dtype).to(device) for part in parts]
    if len(sums) == 1:
        return sums[0]
    return torch.stack(sums).sum() if sums else torch.zeros((), dtype=dtype, device=device)
