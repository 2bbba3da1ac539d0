"""Norms over tensors on any devices and meshes, and clipping by one. They repeat bit for bit."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from corehooks._torch import collectives
from corehooks._torch.tensors import any_dtensor, is_dtensor, local, local_shards, placement
from corehooks.ops._pass import Pass
from corehooks.ops._reference import SQUARES


def total_norm(
    gradients: list[Tensor],
    parameters: Sequence[Tensor],
    factor: Tensor | float = 1.0,
    order: float = 2.0,
) -> Tensor:
    """The norm of all gradients times `factor`. See `norms_of`."""
    if order == 2 and not any_dtensor(parameters):  # The usual case, in the fewest launches.
        return _sum_of_powers(gradients, factor, order, parameters[0].device).sqrt().float()
    return norms_of([gradients], parameters, factor, order)[0]


def norms_of(
    lists: Sequence[list[Tensor]],
    parameters: Sequence[Tensor],
    factor: Tensor | float = 1.0,
    order: float = 2.0,
) -> Tensor:
    """One norm for each list of tensors times `factor`, beside the first parameter.

    This waits for no GPU. A plain tensor counts as the same on every rank. The parameters decide
    the collectives, so that ranks with other gradients make the same ones.
    """
    device = parameters[0].device

    sharded = list(filter(is_dtensor, parameters)) if any_dtensor(parameters) else []

    def powers(sharded_as: object, on: torch.device) -> Tensor:
        alike = lists
        if sharded:
            alike = [local_shards([t for t in ts if placement(t) == sharded_as]) for ts in lists]
        return torch.stack([_sum_of_powers(tensors, factor, order, on) for tensors in alike])

    totals = powers(None, device)
    for example in {placement(each): each for each in sharded}.values():
        mesh = example.device_mesh
        # On the mesh's device, as NCCL refuses the shards that FSDP2 has offloaded to the CPU.
        part = powers(placement(example), torch.device(mesh.device_type))
        for dimension, how in enumerate(example.placements):
            if not how.is_replicate():
                reduction = dist.ReduceOp.MAX if order == math.inf else dist.ReduceOp.SUM
                dist.all_reduce(part, reduction, mesh.get_group(dimension))
        part = part.to(device)
        totals = torch.maximum(totals, part) if order == math.inf else totals + part
    return (totals if order == math.inf else totals ** (1 / order)).float()


def is_sharded_by_fsdp1(parameters: Sequence[Tensor]) -> bool:
    """Whether the parameters are FSDP1's shards, which look whole, so that no norm can be right."""
    if not (collectives.initialized() and dist.get_world_size() > 1):
        return False
    marks = {"_is_flat_param", "_fsdp_flattened"}
    return not all(map(marks.isdisjoint, map(vars, parameters)))


def refuse_fsdp1(parameters: Sequence[Tensor], who: str) -> None:
    if is_sharded_by_fsdp1(parameters):
        raise TypeError(
            f"Under FullyShardedDataParallel (FSDP1), {who} would see only this rank's part of the "
            "gradients. Remove it and use the model's own clip_grad_norm_, or shard with FSDP2."
        )


def clip_factor(norm: Tensor, max_norm: float) -> Tensor:
    """What gradients are multiplied by, as in torch's `clip_grad_norm_`."""
    return (max_norm / (norm + 1e-6)).clamp(max=1.0)


@torch.no_grad()
def scale_gradients(parameters: Iterable[Tensor], factor: Tensor) -> None:
    """Multiplies the gradients in place, with one foreach op for each device and dtype."""
    alike: dict[tuple[torch.device, torch.dtype, torch.layout], list[Tensor]] = {}
    for gradient in (local(each.grad) for each in parameters if each.grad is not None):
        alike.setdefault((gradient.device, gradient.dtype, gradient.layout), []).append(gradient)
    for (device, dtype, layout), gradients in alike.items():
        if (device.type, dtype, layout) == ("cuda", torch.float16, torch.strided):
            # fp16 has no room for a small factor. The scaler's op takes one in fp32.
            wide = factor.to(device, torch.float32)
            torch._amp_foreach_non_finite_check_and_unscale_(gradients, wide.new_zeros(()), wide)
        else:
            # A GPU rounds the factor either way, but launches once only if the dtypes agree.
            own = factor.to(device) if device.type == "cpu" else factor.to(device, dtype)
            torch._foreach_mul_(gradients, own)


def _sum_of_powers(
    tensors: list[Tensor], factor: Tensor | float, order: float, device: torch.device
) -> Tensor:
    """The sum of the magnitudes' powers or, for an infinite order, the largest magnitude."""
    dtype = torch.float32 if device.type == "mps" else torch.float64
    if order == 2:
        squares = Pass(SQUARES, [tensors])
        if any(tensors[row].is_sparse for row in squares.fallback_rows):
            squares = Pass(SQUARES, [_stored_values(tensors)])
        parts = squares.run(warn=False, factor=factor)
        sums = [part.sum(dtype=dtype).to(device) for part in parts]
    else:
        tensors = _stored_values(tensors)
        factor = factor.to(device).reshape(()) if isinstance(factor, Tensor) else factor
        sums = [_norm(each, order).to(device, dtype) * factor for each in tensors if each.numel()]
        sums = sums if order == math.inf else [each**order for each in sums]
    if not sums:
        return torch.zeros((), dtype=dtype, device=device)
    if len(sums) == 1:
        return sums[0]
    return torch.stack(sums).max() if order == math.inf else torch.stack(sums).sum()


def _stored_values(tensors: list[Tensor]) -> list[Tensor]:
    return [each.coalesce().values() if each.is_sparse else each for each in tensors]


def _norm(tensor: Tensor, order: float) -> Tensor:
    wide = torch.promote_types(tensor.dtype, torch.float32)  # In fp16 it could overflow.
    norm: Tensor = torch.linalg.vector_norm(tensor, order, dtype=wide)
    return norm
