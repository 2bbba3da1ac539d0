"""Reads back what store.py wrote."""

from __future__ import annotations

import io
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from corehooks._checkpoint import subclasses
from corehooks._checkpoint.folders import CheckpointError, rank_file
from corehooks._checkpoint.store import checkpoint_api
from corehooks._tensors import is_dtensor, local, sharded_like
from corehooks._trees import map_leaves

_CPU = torch.device("cpu")


class Stored:
    """One rank's saved state. Its tensors are meta tensors until `read` fetches them."""

    def __init__(self, folder: Path, rank: int, same_ranks: bool = True) -> None:
        self._folder, self._same_ranks = folder, same_ranks
        outer = torch.load(folder / rank_file(rank), weights_only=True)
        inner = torch.load(io.BytesIO(outer["skeleton"]), weights_only=True)
        self._keys: dict[str, str] = outer["keys"]
        metas = {}
        for record in inner["tensors"]:
            meta = record["placeholder"]  # In format 1 it is one already.
            if "dtype" in record:
                meta = torch.empty(meta, dtype=record["dtype"], device="meta")
            metas[id(record["placeholder"])] = record["meta"] = meta
        self._records = {id(record["meta"]): record for record in inner["tensors"]}
        self.skeleton: dict[str, Any] = map_leaves(lambda v, _: metas.get(id(v), v), inner["state"])

    def key_of(self, meta: object) -> object:
        """Equal on two ranks if their values are, and seldom otherwise."""
        record = self._records.get(id(meta))
        return record and (self._keys[record.get("pack", record["name"])], record.get("offset"))

    def is_parameter(self, meta: object) -> bool:
        return bool(self._records.get(id(meta), {}).get("parameter"))

    def read(self, part: Any, model: Mapping[str, Any], device: torch.device | None = None) -> Any:
        """Fills a part of the skeleton, sharded as `model` is. This is no collective.

        Tensors come on the CPU, or on `device` if they were saved from its kind.
        """
        flat: dict[str, Tensor] = {}
        wanted: dict[int, dict[str, Any]] = {}
        map_leaves(lambda v, _: id(v) in self._records and wanted.setdefault(id(v), {}), part)
        targets = {}
        for identity in wanted:
            record = self._records[identity]
            targets[identity] = device if device and device.type == record["kind"] else _CPU
            key = self._keys[record.get("pack", record["name"])]
            if key not in flat and "bytes" in record:
                flat[key] = torch.empty(record["bytes"], dtype=torch.uint8, device=_CPU)
            elif key not in flat:
                flat[key] = _allocate(record, model, targets[identity])
        if flat:
            with checkpoint_api() as dcp:
                dcp.load(flat, checkpoint_id=self._folder, no_dist=True)
        values = {i: self._value(self._records[i], flat, model, on) for i, on in targets.items()}
        return map_leaves(lambda value, _: values.get(id(value), value), part)

    def _value(
        self, record: dict[str, Any], flat: dict[str, Tensor], model: Any, device: torch.device
    ) -> Any:
        value, meta = flat[self._keys[record.get("pack", record["name"])]], record["meta"]
        if "pack" in record:
            content = value[record["offset"] : record["offset"] + meta.nbytes].to(device, copy=True)
            value = content.view(meta.dtype).view(meta.shape)
        elif "bytes" in record:
            value = subclasses.from_bytes(value, device)
            if "like" in record:
                if not (self._same_ranks and is_dtensor(like := model.get(record["like"]))):
                    raise CheckpointError(
                        f"{record['name']} was saved as shards of a {type(value).__name__}, which "
                        "only a run with the same ranks and sharding can load."
                    )
                value = sharded_like(value, like)
        return value.numpy() if record["kind"] == "numpy" else value


def _allocate(record: dict[str, Any], model: Mapping[str, Any], device: torch.device) -> Tensor:
    shape, dtype = record["meta"].shape, record["meta"].dtype
    like = model.get(record.get("like", ""))
    if is_dtensor(like):
        return sharded_like(torch.empty(local(like).shape, dtype=dtype, device=device), like)
    meshed = model.get(record.get("mesh_of", ""))
    if is_dtensor(meshed) and meshed.device_mesh.ndim == len(record["dims"]):
        from torch.distributed.tensor import Replicate, Shard, empty

        placements = [Replicate() if dim is None else Shard(dim) for dim in record["dims"]]
        return empty(shape, dtype=dtype, device_mesh=meshed.device_mesh, placements=placements)
    return torch.empty(shape, dtype=dtype, device=device)
