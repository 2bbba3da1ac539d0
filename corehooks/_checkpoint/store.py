"""Stores any nested state exactly, with its tensors in torch.distributed.checkpoint.

That format changes keys and dtypes, drops empty dicts, and keeps one rank's copy of whatever is
not sharded. So it gets a flat dict of tensors alone. Each rank saves the rest as a skeleton: its
state, with placeholders for the tensors.
"""

from __future__ import annotations

import copy
import sys
import warnings
import zlib
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from corehooks._checkpoint import subclasses
from corehooks._checkpoint.folders import CheckpointError, rank_file
from corehooks._files import write_durably
from corehooks._tensors import is_dtensor, is_finite, local, placement, raw_bytes, sharded_like
from corehooks._trees import map_leaves

# torch spends 0.4 ms on each tensor, however small. So many small ones are packed.
_SMALL_BYTES, _MANY = 1 << 16, 4096


class Snapshot:
    """One rank's state, ready to write. With `copy`, it is safe from further training.

    Args:
        finite: The paths, or their beginnings, at which NaN or infinity means a run gone wrong.
    """

    def __init__(
        self,
        state: dict[str, Any],
        model: Mapping[str, Any],
        *,
        copy: bool,
        finite: Collection[str] = (),
    ) -> None:
        self._copy, self._finite = copy, finite
        self._sharded = {name: tensor for name, tensor in model.items() if is_dtensor(tensor)}
        self._like = {(placement(t), t.shape): name for name, t in self._sharded.items()}
        self._tensors: dict[str, Tensor] = {}
        self._records: dict[str, dict[str, Any]] = {}
        self._placeholders: dict[int, tuple[object, torch.Size]] = {}
        self._loadable: set[type] = set()
        self._skeleton = {key: map_leaves(self._take, part, key) for key, part in state.items()}
        self._flat: dict[str, Tensor] = {}

    def write_skeleton(self, folder: Path, rank: int, ranks: int) -> None:
        tensors = self._packed()
        keys = {
            # Ranks whose values agree get the same key, and so the tensor is stored once.
            name: name if ranks == 1 or is_dtensor(tensor) else f"{name}#{_checksum(tensor):08x}"
            for name, tensor in tensors.items()
        }
        self._flat = {keys[name]: tensor for name, tensor in tensors.items()}
        inner = {"state": self._skeleton, "tensors": list(self._records.values())}
        outer = {"keys": keys, "skeleton": subclasses.serialised(inner)}
        write_durably(folder / rank_file(rank), subclasses.serialised(outer))

    def write_tensors(self, folder: Path, group: dist.ProcessGroup | None) -> None:
        """A collective."""
        with checkpoint_api() as dcp:
            # Copying ahead would start CUDA on a new thread, and so on GPU 0 from every rank.
            options = {"per_thread_copy_ahead": 0} if self._copy else {}
            writer = dcp.FileSystemWriter(folder, **options)
            # It would pickle the folder's Path, which ties the file to one Python and system.
            writer.storage_meta = lambda: None
            dcp.save(self._flat, storage_writer=writer, process_group=group, no_dist=group is None)

    def nonfinite(self) -> list[str]:
        return [
            name
            for name, tensor in self._tensors.items()
            if (name in self._finite or name.partition("/")[0] in self._finite)
            and not is_finite(local(tensor))
        ]

    def _packed(self) -> dict[str, Tensor]:
        small = {
            name: tensor
            for name, tensor in self._tensors.items()
            if not is_dtensor(tensor)
            and 0 < tensor.nbytes <= _SMALL_BYTES
            and "bytes" not in self._records[name]
        }
        if len(small) < _MANY:
            return self._tensors
        packs: dict[str, bytearray] = {}
        for name, tensor in small.items():
            pack = f"{name.partition('/')[0]}#small"
            self._records[name] |= {
                "pack": pack,
                "offset": len(packs.setdefault(pack, bytearray())),
            }
            packs[pack] += raw_bytes(tensor)
        for name in small:
            self._records[name]["bytes"] = len(packs[self._records[name]["pack"]])
        large = {name: tensor for name, tensor in self._tensors.items() if name not in small}
        return large | {name: torch.frombuffer(p, dtype=torch.uint8) for name, p in packs.items()}

    def _take(self, value: Any, path: str) -> Any:
        if id(value) in self._placeholders:  # Tied weights are stored once.
            return self._placeholders[id(value)][1]
        numpy = sys.modules.get("numpy")
        if numpy and isinstance(value, numpy.number | numpy.bool_ | numpy.str_):
            return value.item()  # Schedules that use numpy put these among the learning rates.
        is_array = numpy and type(value) is numpy.ndarray and value.dtype.kind in "biufc"
        tensor = torch.from_numpy(value.copy()) if is_array else value
        if not isinstance(tensor, Tensor) or tensor.layout != torch.strided or tensor.is_meta:
            subclasses.check_loadable(value, path)
            return copy.deepcopy(value) if self._copy else value
        tensor = tensor.detach()
        if is_dtensor(tensor) and any(each.is_partial() for each in tensor.placements):
            tensor = tensor.full_tensor()
        while path in self._tensors:  # The keys 0 and "0", say.
            path += "'"
        placeholder = torch.Size(list(tensor.shape))  # Known again by its identity.
        record = self._records[path] = {
            "name": path,
            "placeholder": placeholder,
            "dtype": tensor.dtype,
            "kind": "numpy" if is_array else local(tensor).device.type,
            **({"parameter": True} if isinstance(value, nn.Parameter) else {}),
            **self._sharding(tensor),
        }
        if subclasses.is_more_than_values(local(tensor), path):
            tensor = self._pickled(local(tensor), record)
        elif self._copy:
            tensor = sharded_like(local(tensor).to("cpu", copy=True), tensor)
        self._tensors[path] = tensor
        self._placeholders[id(value)] = value, placeholder
        return placeholder

    def _pickled(self, tensor: Tensor, record: dict[str, Any]) -> Tensor:
        if "mesh_of" in record:
            raise CheckpointError(
                f"The state {record['name']} has shards of a {type(tensor).__name__}, and is "
                "sharded like no tensor of the model, so it could not be loaded. Store it plain."
            )
        if type(tensor) not in self._loadable:
            subclasses.check_loadable(tensor, record["name"])
            self._loadable.add(type(tensor))
        content = subclasses.as_bytes(tensor)
        record["bytes"] = len(content)
        return content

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


@contextmanager
def checkpoint_api() -> Iterator[Any]:
    import torch.distributed.checkpoint as dcp  # Slow to import.

    warnings.filterwarnings("ignore", "torch.distributed is .*assuming the intent is to")
    try:
        yield dcp
    except dcp.CheckpointException as error:  # type: ignore[attr-defined]
        # It is a BaseException, which an `except Exception` would let through.
        causes = "; ".join(f"rank {rank}: {cause!r}" for rank, (cause, _) in error.failures.items())
        raise OSError(causes) from error
