"""Writes torch.distributed.checkpoint's own files, with checksums and without copying a tensor.

Each item is what `torch.save` would write: the tensor's bytes between a head and a tail, which
depend only on its dtype and shape. This module is slow to import, so it is imported on first use.
"""

from __future__ import annotations

import functools
import pickle
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed.checkpoint import metadata as described
from torch.distributed.checkpoint.filesystem import _StorageInfo

from corehooks._checkpoint.checksums import block_checksums
from corehooks._checkpoint.threads import in_parallel
from corehooks._storage.files import Location
from corehooks._torch.signals import deferred_signals
from corehooks._torch.tensors import is_dtensor, local, raw_bytes

# Larger tensors are cut into rows. A file is then one request to a store, with no upload in parts.
_FILE_BYTES = 1 << 25


class Chunk(NamedTuple):
    """A box of a tensor."""

    key: str
    offsets: tuple[int, ...]
    sizes: tuple[int, ...]
    nbytes: int


class Offer(NamedTuple):
    """The tensors and the chunks that one rank could write."""

    tensors: dict[str, tuple[torch.dtype, torch.Size]]
    chunks: list[Chunk]


class Written(NamedTuple):
    files: dict[str, int]
    """Their sizes."""
    places: list[tuple[Chunk, dict[str, Any]]]
    """With the attributes of a `_StorageInfo`, and ours that torch's reader passes over."""


class RankWriter:
    """Offers one rank's tensors, and writes the chunks that `assign_chunks` gives to that rank."""

    def __init__(self, tensors: Mapping[str, Tensor]) -> None:
        # Other ranks read what is not sharded, so that lies together, for few requests.
        ordered = sorted(tensors.items(), key=lambda each: is_dtensor(each[1]))
        self._chunks = [chunk for key, tensor in ordered for chunk in _chunks_of(key, tensor)]
        kinds = {key: (tensor.dtype, tensor.shape) for key, tensor in ordered}
        self.offer = Offer(kinds, [chunk for chunk, _ in self._chunks])

    def write(self, folder: Location, rank: int, share: Sequence[int]) -> Written:
        def write_file(job: tuple[int, list[tuple[Chunk, list[Any]]]]) -> Written:
            name, places, size = f"__{rank}_{job[0]}.distcp", [], 0
            for chunk, parts in job[1]:
                length = sum(map(len, parts))
                place = {"relative_path": name, "offset": size, "length": length}
                ours = {
                    "block_crc32s": block_checksums(parts),
                    "values": (len(parts[0]), chunk.sizes),
                }
                places.append((chunk, place | ours))
                size += length
            (folder / name).write([part for _, parts in job[1] for part in parts])
            return Written({name: size}, places)

        written = Written({}, [])
        for files, places in in_parallel(write_file, enumerate(self._files(share))):
            written.files.update(files)
            written.places.extend(places)
        return written

    def _files(self, share: Sequence[int]) -> Iterator[list[tuple[Chunk, list[Any]]]]:
        """The items of each file. They leave their device here, on the caller's stream."""
        items: list[tuple[Chunk, list[Any]]] = []
        size = 0
        for chunk, tensor in map(self._chunks.__getitem__, share):
            if items and size + chunk.nbytes > _FILE_BYTES:
                yield items
                items, size = [], 0
            head, tail = _header_and_footer(tensor.dtype, chunk.sizes)
            items.append((chunk, [head, raw_bytes(tensor), tail]))
            size += chunk.nbytes
        if items:
            yield items


def assign_chunks(offers: Sequence[Offer]) -> list[list[int]]:
    """The chunks that each rank writes. A chunk that several ranks have goes to the idlest rank."""
    holders: dict[Chunk, list[tuple[int, int]]] = {}
    for rank, offer in enumerate(offers):
        for index, chunk in enumerate(offer.chunks):
            holders.setdefault(chunk, []).append((rank, index))
    shares: list[list[int]] = [[] for _ in offers]
    loads = [0] * len(offers)
    for chunk, held in sorted(holders.items(), key=lambda each: len(each[1])):
        rank, index = held[0] if len(held) == 1 else min(held, key=lambda each: loads[each[0]])
        shares[rank].append(index)
        loads[rank] += chunk.nbytes
    return list(map(sorted, shares))


def metadata_of(offers: Sequence[Offer], written: Sequence[Written]) -> bytes:
    """The content of `.metadata`."""
    properties, size_of = functools.cache(described.TensorProperties), functools.cache(torch.Size)
    tensors: dict[str, Any] = {
        key: described.TensorStorageMetadata(properties(dtype), size_of(shape), [])
        for offer in offers
        for key, (dtype, shape) in offer.tensors.items()
    }
    places = {}
    for chunk, attributes in (pair for each in written for pair in each.places):
        offsets, chunks = size_of(chunk.offsets), tensors[chunk.key].chunks
        places[described.MetadataIndex(chunk.key, offsets, len(chunks))] = place = _empty_place()
        vars(place).update(attributes)
        chunks.append(described.ChunkStorageMetadata(offsets, size_of(chunk.sizes)))
    return pickle.dumps(described.Metadata(tensors, storage_data=places, version="1.0.0"))


_empty_place = functools.partial(object.__new__, _StorageInfo)


def _chunks_of(key: str, tensor: Tensor) -> Iterator[tuple[Chunk, Tensor]]:
    shard, offsets = local(tensor), (0,) * tensor.dim()
    if not shard.numel():
        return
    if is_dtensor(tensor):
        (own,) = tensor.__create_chunk_list__()  # type: ignore[no-untyped-call]
        offsets = tuple(own.offsets)
    if shard.nbytes <= _FILE_BYTES:
        yield Chunk(key, offsets, tuple(shard.shape), shard.nbytes), shard
        return
    rows = max(1, _FILE_BYTES // shard[0].nbytes)
    for number, piece in enumerate(torch.split(shard, rows)):
        start = (offsets[0] + number * rows, *offsets[1:])
        yield Chunk(key, start, tuple(piece.shape), piece.nbytes), piece


class _HeaderAndFooterFile:
    """A file for `torch.save`, which passes over the values by a seek."""

    def __init__(self) -> None:
        self.parts = [bytearray()]

    def write(self, content: Any) -> None:
        self.parts[-1] += content

    def seek(self, distance: int, whence: int) -> None:
        self.parts.append(bytearray())

    def flush(self) -> None:
        pass


@functools.lru_cache(4096)
def _header_and_footer(dtype: torch.dtype, sizes: tuple[int, ...]) -> tuple[bytes, bytes]:
    """What `torch.save` writes before and after the values of such a tensor."""
    file = _HeaderAndFooterFile()
    # It would report Ctrl-C as an error of its own.
    with deferred_signals(), torch.serialization.skip_data():
        torch.save(torch.empty(sizes, dtype=dtype, device="cpu"), file)  # type: ignore[arg-type]
    head, tail = file.parts
    return bytes(head), bytes(tail)
