"""Stores any nested state exactly, with its tensors in torch.distributed.checkpoint.

That format changes keys and dtypes, drops empty dicts, and keeps one rank's copy of whatever is
not sharded. So it gets a flat dict of tensors alone. Each rank saves the rest as a skeleton: its
state, with meta tensors in the places of the real ones.
"""

from __future__ import annotations

import io
import pickle
import sys
import warnings
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from corehooks._files import write_durably
from corehooks._tensors import is_dtensor, local, placement, raw_bytes, sharded_like
from corehooks._trees import map_leaves
from corehooks.train._folders import CheckpointError, rank_file


def _serialised(value: object) -> bytes:
    buffer = io.BytesIO()
    torch.save(value, buffer)
    return buffer.getvalue()


def _check_loadable(value: object, path: str) -> None:
    try:
        torch.load(io.BytesIO(_serialised(value)), weights_only=True)
    except (pickle.PickleError, TypeError, AttributeError) as error:
        raise CheckpointError(
            f"The state {path} is a {type(value).__name__}, which cannot be loaded without running "
            "code. Use tensors, numbers, text, lists and dicts, or allow the type with "
            "torch.serialization.add_safe_globals."
        ) from error


class Snapshot:
    """One rank's state, ready to write. With `copy`, it is safe from further training."""

    def __init__(self, state: dict[str, Any], model: Mapping[str, Any], *, copy: bool) -> None:
        self._copy = copy
        self._sharded = {name: tensor for name, tensor in model.items() if is_dtensor(tensor)}
        self._like = {(placement(t), t.shape): name for name, t in self._sharded.items()}
        self._tensors: dict[str, Tensor] = {}
        self._records: list[dict[str, Any]] = []
        self._placeholders: dict[int, tuple[object, Tensor]] = {}
        skeleton = {key: map_leaves(self._take, part, key) for key, part in state.items()}
        self._skeleton = _serialised({"state": skeleton, "tensors": self._records})

    def write(self, folder: Path, rank: int, group: dist.ProcessGroup | None) -> Callable[[], None]:
        """Writes this rank's own file. Returns the collective that writes the tensors."""
        keys = {
            # Ranks whose values agree get the same key, and so the tensor is stored once.
            name: name if group is None or is_dtensor(tensor) else f"{name}#{_checksum(tensor):08x}"
            for name, tensor in self._tensors.items()
        }
        write_durably(
            folder / rank_file(rank), _serialised({"keys": keys, "skeleton": self._skeleton})
        )
        flat = {keys[name]: tensor for name, tensor in self._tensors.items()}

        def write_tensors() -> None:
            with _checkpoint_api() as dcp:
                # Copying ahead would start CUDA on a new thread, and so on GPU 0 from every rank.
                options = {"per_thread_copy_ahead": 0} if self._copy else {}
                writer = dcp.FileSystemWriter(folder, **options)
                # It would pickle the folder's Path, which ties the file to one Python and system.
                writer.storage_meta = lambda: None
                dcp.save(flat, storage_writer=writer, process_group=group, no_dist=group is None)

        return write_tensors

    def _take(self, value: Any, path: str) -> Any:
        if id(value) in self._placeholders:  # Tied weights are stored once.
            return self._placeholders[id(value)][1]
        numpy = sys.modules.get("numpy")
        if numpy and isinstance(value, numpy.number | numpy.bool_ | numpy.str_):
            return value.item()  # Schedules that use numpy put these among the learning rates.
        is_array = numpy and type(value) is numpy.ndarray and value.dtype.kind in "biufc"
        tensor = torch.from_numpy(value.copy()) if is_array else value
        if not isinstance(tensor, Tensor) or tensor.layout != torch.strided or tensor.is_meta:
            _check_loadable(value, path)
            return value
        tensor = tensor.detach()
        if is_dtensor(tensor) and any(each.is_partial() for each in tensor.placements):
            tensor = tensor.full_tensor()
        while path in self._tensors:  # The keys 0 and "0", say.
            path += "'"
        placeholder = torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
        self._records.append(
            {
                "name": path,
                "placeholder": placeholder,
                "kind": "numpy" if is_array else local(tensor).device.type,
                **self._sharding(tensor),
            }
        )
        if self._copy:
            tensor = sharded_like(local(tensor).to("cpu", copy=True), tensor)
        self._tensors[path] = tensor
        self._placeholders[id(value)] = value, placeholder
        return placeholder

    def _sharding(self, tensor: Tensor) -> dict[str, Any]:
        """Said in terms of the model's tensors, as the next run may have another mesh."""
        if not is_dtensor(tensor):
            return {}
        if like := self._like.get((placement(tensor), tensor.shape)):
            return {"like": like}
        meshed = (name for name, t in self._sharded.items() if t.device_mesh == tensor.device_mesh)
        dims = [getattr(each, "dim", None) for each in tensor.placements]
        return {"mesh_of": next(meshed, None), "dims": dims}


def _checksum(tensor: Tensor) -> int:
    return zlib.crc32(raw_bytes(tensor), zlib.crc32(f"{tensor.dtype}{tensor.shape}".encode()))


class Stored:
    """One rank's saved state. Its tensors are meta tensors until `read` fetches them."""

    def __init__(self, folder: Path, rank: int) -> None:
        self._folder = folder
        outer = torch.load(folder / rank_file(rank), weights_only=True)
        inner = torch.load(io.BytesIO(outer["skeleton"]), weights_only=True)
        self._keys: dict[str, str] = outer["keys"]
        self._records = {id(record["placeholder"]): record for record in inner["tensors"]}
        self.skeleton: dict[str, Any] = inner["state"]

    def read(self, part: Any, model: Mapping[str, Any], device: torch.device | None = None) -> Any:
        """Fills a part of the skeleton, sharded as `model` is. This is no collective.

        Tensors come on the CPU, or on `device` if they were saved from its kind.
        """
        flat: dict[str, Tensor] = {}

        def allocate(value: Any, path: str) -> Any:
            record = self._records.get(id(value))
            if record is None:
                return value
            key = self._keys[record["name"]]
            if key not in flat:
                target = device if device and device.type == record["kind"] else torch.device("cpu")
                flat[key] = _allocate(record, model, target)
            return flat[key].numpy() if record["kind"] == "numpy" else flat[key]

        filled = map_leaves(allocate, part)
        if flat:
            with _checkpoint_api() as dcp:
                dcp.load(flat, checkpoint_id=self._folder, no_dist=True)
        return filled


def _allocate(record: dict[str, Any], model: Mapping[str, Any], device: torch.device) -> Tensor:
    shape, dtype = record["placeholder"].shape, record["placeholder"].dtype
    like = model.get(record.get("like", ""))
    if is_dtensor(like):
        return sharded_like(torch.empty(local(like).shape, dtype=dtype, device=device), like)
    meshed = model.get(record.get("mesh_of", ""))
    if is_dtensor(meshed) and meshed.device_mesh.ndim == len(record["dims"]):
        from torch.distributed.tensor import Replicate, Shard, empty

        placements = [Replicate() if dim is None else Shard(dim) for dim in record["dims"]]
        return empty(shape, dtype=dtype, device_mesh=meshed.device_mesh, placements=placements)
    return torch.empty(shape, dtype=dtype, device=device)


@contextmanager
def _checkpoint_api() -> Iterator[Any]:
    import torch.distributed.checkpoint as dcp  # Slow to import.

    warnings.filterwarnings("ignore", "torch.distributed is .*assuming the intent is to")
    try:
        yield dcp
    except dcp.CheckpointException as error:  # type: ignore[attr-defined]
        # It is a BaseException, which an `except Exception` would let through.
        causes = "; ".join(f"rank {rank}: {cause!r}" for rank, (cause, _) in error.failures.items())
        raise OSError(causes) from error
