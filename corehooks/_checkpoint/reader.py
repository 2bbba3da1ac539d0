"""Reads back what writer.py wrote, and checks each byte that it reads."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cached_property
from typing import Any, TypeVar

import torch
from torch import Tensor

from corehooks._checkpoint import folders, subclasses
from corehooks._checkpoint.checksums import crc32
from corehooks._checkpoint.distcp_reader import Files
from corehooks._checkpoint.folders import CheckpointError
from corehooks._checkpoint.foreign import parse_metadata
from corehooks._checkpoint.lock import on_all_ranks
from corehooks._checkpoint.manifest import METADATA, WrongChecksum, checksum_of
from corehooks._checkpoint.trees import map_leaves
from corehooks._storage.files import Location
from corehooks._torch import collectives
from corehooks._torch.tensors import has_nan, is_dtensor, local, sharded_like

T = TypeVar("T")
_CPU = torch.device("cpu")
_MOST_TRIES = 10


def open_checkpoint(folder: Location, run: collectives.Ranks | None = None) -> Checkpoint:
    """Opens a checkpoint, and checks that all its files exist. With `run`, a collective."""
    opened = []

    def open_on(rank: int, ranks: int) -> None:
        with folders.reading(folder):
            opened.append(checkpoint := Checkpoint(folder))
            if rank == 0 and (missing := folders.missing_from(folder, checkpoint.manifest)):
                raise folders.damaged(folder, missing)
        if checkpoint.manifest.format < 3:  # Its checksums are of whole files only.
            checkpoint.verify(slice(rank, None, ranks))

    if run is None:
        open_on(0, 1)
    else:
        on_all_ranks(run, lambda: open_on(run.rank, run.world_size))
    return opened[0]


def newest_in(directory: Location) -> Location | None:
    """Our newest checkpoint there without NaN, while a job may be saving and deleting them."""
    names = directory.sizes()
    newest = newest_without_nan(folders.newest_first(directory, names))
    if newest is None and directory.sizes().keys() != names.keys():
        raise folders.Deleted(f"The checkpoints in {directory} changed while they were listed.")
    return newest


def again_if_deleted(read: Callable[[], T]) -> T:
    """Has `read` choose and read anew if a training job has deleted its checkpoint meanwhile."""
    for _ in range(_MOST_TRIES - 1):
        with suppress(folders.Deleted):
            return read()
    return read()


def newest_without_nan(
    newest_first: Iterable[Location],
    holds_nan: Callable[[Location], bool] = lambda folder: Checkpoint(folder).has_nan_weights(),
) -> Location | None:
    """Passes over checkpoints with NaN weights, which other trainers and earlier releases save."""
    broken = None
    for folder in newest_first:
        if not holds_nan(folder):
            if broken is not None:
                warnings.warn(f"{broken} holds NaN, so {folder} is used.", stacklevel=2)
            return folder
        broken = broken or folder
    if broken is not None:
        raise CheckpointError(
            f"{broken} holds NaN, and there is no finite checkpoint beside it. Start a new run in "
            "another folder. To export it as it is, name it."
        )
    return None


class Checkpoint:
    def __init__(self, folder: Location) -> None:
        self.folder, self.manifest = folder, folders.read_manifest(folder)
        self._data = folders.data_of(folder, self.manifest.data)

    def verify(self, share: slice) -> None:
        """Reads every byte of a share of the files."""
        with self._reading():
            for name, checksum in sorted(self.manifest.checksums.items())[share]:
                if checksum_of(self._data / name, self.manifest.files[name]) != checksum:
                    raise WrongChecksum(name)

    def has_nan_weights(self) -> bool:
        """Whether the saved weights hold NaN.

        It reads them only if the manifest says that something is not finite.
        """
        for rank in range(0 if self.manifest.finite else self.manifest.world_size):
            state = self.state_of(rank)
            for meta in filter(state.is_parameter, state.skeleton["model"].values()):
                if has_nan(state.read(meta, {})):
                    return True
        return False

    def state_of(self, rank: int, same_ranks: bool = True) -> RankState:
        with self._reading():
            return RankState(self, self._read(folders.rank_file(rank)), same_ranks)

    def state_for(self, run: collectives.Ranks) -> RankState:
        """What this rank resumes from. A collective, so that all ranks hear of any damage."""
        saved_ranks, states = self.manifest.world_size, []
        rank, same_ranks = run.rank % saved_ranks, saved_ranks == run.world_size
        on_all_ranks(run, lambda: states.append(self.state_of(rank, same_ranks)))
        return states[0]

    def fill(self, tensors: dict[str, Tensor]) -> None:
        with self._reading():
            self._files.fill(tensors)

    @cached_property
    def _files(self) -> Files:
        return Files(self._data, parse_metadata(self._read(METADATA)))

    def _read(self, name: str) -> bytes:
        content = (self._data / name).read_bytes()
        if name in self.manifest.checksums and crc32(content) != self.manifest.checksums[name]:
            raise WrongChecksum(name)
        return content

    @contextmanager
    def _reading(self) -> Iterator[None]:
        with folders.reading(self.folder):
            try:
                yield
            except WrongChecksum as name:
                raise folders.damaged(self.folder, f"the checksum of {name} is wrong") from None


class RankState:
    """One rank's saved state. Its tensors are meta tensors until `read` fetches them."""

    def __init__(self, checkpoint: Checkpoint, content: bytes, same_ranks: bool) -> None:
        self._checkpoint, self._same_ranks = checkpoint, same_ranks
        outer = subclasses.loaded(content)
        inner = subclasses.loaded(outer["skeleton"])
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
        """A tensor's storage key: equal on two ranks if the values are, and seldom otherwise."""
        record = self._records.get(id(meta))
        return record and (self._keys[record.get("pack", record["name"])], record.get("offset"))

    def key_of_shards(self, meta: object) -> str | None:
        """The key of a tensor that was saved in shards. None for anything else."""
        record = self._records.get(id(meta), {})
        return self._keys[record["name"]] if record.keys() & {"like", "mesh_of"} else None

    def is_parameter(self, meta: object) -> bool:
        return bool(self._records.get(id(meta), {}).get("parameter"))

    def shard_like(self, meta: object, name: str, model: Mapping[str, Any]) -> None:
        """Has a tensor that was saved whole be read in shards, if the model's `name` has such."""
        record, like = self._records.get(id(meta)), model.get(name)
        is_whole = record and not record.keys() & {"like", "mesh_of", "bytes"}
        if record and is_whole and is_dtensor(like) and like.shape == record["meta"].shape:
            record["like"] = name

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
            self._checkpoint.fill(flat)
        with folders.reading(self._checkpoint.folder):
            values = {i: self._value(self._records[i], flat, model, d) for i, d in targets.items()}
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
