"""torch.distributed.checkpoint's own files, on any file system and with a checksum for each tensor.

torch's writer renames a file, and its reader makes several requests for each tensor. This module
is slow to import, so it is imported on first use.
"""

from __future__ import annotations

import io
import math
import pickle
import warnings
import zlib
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed.checkpoint.filesystem import _StorageInfo
from torch.distributed.checkpoint.planner import WriteItemType
from torch.distributed.checkpoint.storage import StorageReader, StorageWriter, WriteResult

from corehooks._checkpoint.manifest import METADATA, WrongChecksum
from corehooks._storage._files import Location

# A larger item has a checksum for each block, so that a part of it can be read and checked.
_BLOCK_BYTES = 1 << 16
_CRC_BYTES = 4
_REQUEST_BYTES = 1 << 24
_BYTES_IN_FLIGHT = 1 << 27
# Reading past so little is cheaper than another request.
_GAP_BYTES = 1 << 14


def save(
    tensors: dict[str, Tensor], folder: Location, group: dist.ProcessGroup | None
) -> dict[str, tuple[int, int]]:
    """A collective. Returns the size and checksum of each file that this rank wrote."""
    writer = _Writer(folder)
    with _plain_errors():
        dcp.save(tensors, storage_writer=writer, process_group=group, no_dist=group is None)  # type: ignore[attr-defined]
    return writer.written


def load(tensors: dict[str, Tensor], folder: Location, metadata: Any) -> None:
    """Fills the tensors, from only those parts of the files that they need. No collective."""
    with _plain_errors():
        dcp.load(tensors, storage_reader=_Reader(folder, metadata), no_dist=True)  # type: ignore[attr-defined]


@contextmanager
def _plain_errors() -> Iterator[None]:
    warnings.filterwarnings("ignore", "torch.distributed is .*assuming the intent is to")
    try:
        yield
    except dcp.CheckpointException as error:  # type: ignore[attr-defined]
        # It is a BaseException, which an `except Exception` would let through.
        cause, _ = next(iter(error.failures.values()))
        raise cause from None


class _ItemFile:
    """Passes on what torch.save writes, and keeps the checksums of the file and of each item."""

    def __init__(self, file: Any, name: str) -> None:
        self._file, self._name = file, name
        self.size = self.checksum = 0

    def append(self, tensor: Tensor) -> _StorageInfo:
        """Returns where it is, with attributes of ours that torch's own reader passes over."""
        self._start, self._blocks = self.size, [0]
        self._starts_by_length: dict[int, int] = {}
        self._error: BaseException | None = None
        torch.save(tensor, self)  # type: ignore[arg-type]
        if self._error is not None:
            raise self._error
        place = _StorageInfo(self._name, self._start, self.size - self._start)
        if len(self._blocks) == 1:
            vars(place)["crc32"] = self._blocks[0]
            return place
        vars(place)["block_crc32s"] = b"".join(map(_encoded, self._blocks))
        is_row_major = tensor.is_contiguous() and not (tensor.is_conj() or tensor.is_neg())
        if is_row_major and tensor.nbytes in self._starts_by_length:  # The write of its values.
            vars(place)["values"] = self._starts_by_length[tensor.nbytes], tuple(tensor.shape)
        return place

    def write(self, content: Any) -> int:
        rest = view = memoryview(content).cast("B")
        self._starts_by_length[len(view)] = self.size - self._start
        try:
            while rest and self._error is None:
                room = self._start + len(self._blocks) * _BLOCK_BYTES - self.size
                if not room:
                    self._blocks.append(0)
                    continue
                piece, rest = rest[:room], rest[room:]
                self._blocks[-1] = zlib.crc32(piece, self._blocks[-1])
                self.checksum = zlib.crc32(piece, self.checksum)
                self._file.write(piece)
                self.size += len(piece)
        except BaseException as error:
            self._error = error  # torch.save would report it in words of its own.
        return len(view)

    def flush(self) -> None:
        pass


def _encoded(checksum: int) -> bytes:
    return checksum.to_bytes(_CRC_BYTES, "little")


def _is_intact(content: bytes, place: Any) -> bool:
    """Other writers, and formats 1 and 2, give an item no checksum."""
    if hasattr(place, "block_crc32s"):
        view, starts = memoryview(content), range(0, len(content), _BLOCK_BYTES)
        blocks = (_encoded(zlib.crc32(view[start : start + _BLOCK_BYTES])) for start in starts)
        return bool(b"".join(blocks) == place.block_crc32s)
    return not hasattr(place, "crc32") or zlib.crc32(content) == place.crc32


class _Writer(StorageWriter):
    def __init__(self, folder: Location) -> None:
        self._folder = folder
        self.written: dict[str, tuple[int, int]] = {}

    def prepare_global_plan(self, plans: list[Any]) -> list[Any]:
        return [replace(plan, storage_data=f"__{n}_0.distcp") for n, plan in enumerate(plans)]

    def write_data(self, plan: Any, planner: Any) -> Any:
        name, results = plan.storage_data, []
        with (self._folder / name).creating() as raw:
            file = _ItemFile(raw, name)
            # Other ranks read what is not sharded, so that lies together, for one request.
            for item in sorted(plan.items, key=lambda item: item.type == WriteItemType.SHARD):
                tensor = planner.resolve_data(item).detach().cpu()
                if tensor.untyped_storage().nbytes() != tensor.nbytes:
                    tensor = tensor.clone()  # Or all of what it is a view of would be saved.
                place = file.append(tensor)
                results.append(WriteResult(item.index, place.length, place))
        self.written[name] = file.size, file.checksum
        return _finished(results)

    def finish(self, metadata: Any, results: list[list[WriteResult]]) -> None:
        metadata.version = "1.0.0"
        metadata.storage_data = {each.index: each.storage_data for own in results for each in own}
        content = pickle.dumps(metadata)
        (self._folder / METADATA).create(content)
        self.written[METADATA] = len(content), zlib.crc32(content)

    def reset(self, checkpoint_id: Any = None) -> None:
        pass

    def set_up_storage_writer(self, is_coordinator: bool, *args: Any, **kwargs: Any) -> None:
        pass

    def prepare_local_plan(self, plan: Any) -> Any:
        return plan

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: Any) -> bool:
        return False


class _Reader(StorageReader):
    def __init__(self, folder: Location, metadata: Any) -> None:
        self._folder, self._metadata = folder, metadata

    def read_metadata(self, *args: Any, **kwargs: Any) -> Any:
        return self._metadata

    def read_data(self, plan: Any, planner: Any) -> Any:
        places = {number: self._place_for(request) for number, request in enumerate(plan.items)}
        for number, content in read_items(self._folder, places):
            request, place = plan.items[number], places[number]
            starts = list(request.storage_offsets)
            if hasattr(place, "rows"):
                skipped, shape, dtype = place.rows
                size = math.prod(shape) * dtype.itemsize
                values = bytearray(memoryview(content)[skipped : skipped + size])
                stored, starts[0] = torch.frombuffer(values, dtype=dtype).view(shape), 0
            else:
                stored = torch.load(io.BytesIO(content), "cpu", weights_only=True)
            spans = zip(starts, request.lengths, strict=True)
            part = stored[tuple(slice(start, start + length) for start, length in spans)]
            planner.commit_tensor(request, planner.resolve_tensor(request).detach().copy_(part))
        return _finished(None)

    def _place_for(self, request: Any) -> Any:
        """That of the item, or on more ranks than saved it, of the blocks with the wanted rows."""
        place = self._metadata.storage_data[request.storage_index]
        values_at, shape = getattr(place, "values", (0, ()))
        if not shape or not 0 < request.lengths[0] < shape[0]:
            return place
        dtype = self._metadata.state_dict_metadata[request.storage_index.fqn].properties.dtype
        row_bytes = math.prod(shape[1:]) * dtype.itemsize
        start = values_at + request.storage_offsets[0] * row_bytes
        first = start // _BLOCK_BYTES
        after = math.ceil((start + request.lengths[0] * row_bytes) / _BLOCK_BYTES)
        return SimpleNamespace(
            relative_path=place.relative_path,
            offset=place.offset + first * _BLOCK_BYTES,
            length=min(after * _BLOCK_BYTES, place.length) - first * _BLOCK_BYTES,
            block_crc32s=place.block_crc32s[first * _CRC_BYTES : after * _CRC_BYTES],
            rows=(start - first * _BLOCK_BYTES, (request.lengths[0], *shape[1:]), dtype),
        )

    def reset(self, checkpoint_id: Any = None) -> None:
        pass

    def set_up_storage_reader(self, *args: Any, **kwargs: Any) -> None:
        pass

    def prepare_local_plan(self, plan: Any) -> Any:
        return plan

    def prepare_global_plan(self, plans: list[Any]) -> list[Any]:
        return plans

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: Any) -> bool:
        return False


def read_items(folder: Location, places: dict[Any, Any]) -> Iterator[tuple[Any, bytes]]:
    """Each key with the bytes at its place, checked if the place has a checksum.

    Neighbours share a request, and only a bounded amount is in memory at a time.
    """
    by_file = defaultdict(list)
    for key, place in sorted(places.items(), key=lambda each: each[1].offset):
        by_file[place.relative_path].append((key, place))
    for name, items in by_file.items():
        for batch in _batches(_joined(items)):
            ranges = [
                (span[0][1].offset, max(_end_of(place) for _, place in span)) for span in batch
            ]
            contents = (folder / name).read_ranges(ranges)
            for span, (start, _), content in zip(batch, ranges, contents, strict=True):
                for key, place in span:
                    item = content[place.offset - start : _end_of(place) - start]
                    if not _is_intact(item, place):
                        raise WrongChecksum(name)
                    yield key, item


def _end_of(place: Any) -> int:
    return int(place.offset + place.length)


def _joined(items: list[tuple[Any, Any]]) -> list[list[tuple[Any, Any]]]:
    """Groups items, which are in the file's order, into spans that one request each can fetch."""
    spans: list[list[tuple[Any, Any]]] = []
    for key, place in items:
        if (
            not spans
            or place.offset - _end_of(spans[-1][-1][1]) > _GAP_BYTES
            or _end_of(place) - spans[-1][0][1].offset > _REQUEST_BYTES
        ):
            spans.append([])
        spans[-1].append((key, place))
    return spans


def _batches(spans: list[list[tuple[Any, Any]]]) -> Iterator[list[list[tuple[Any, Any]]]]:
    batch: list[list[tuple[Any, Any]]] = []
    total = 0
    for span in spans:
        size = _end_of(span[-1][1]) - span[0][1].offset
        if batch and total + size > _BYTES_IN_FLIGHT:
            yield batch
            batch, total = [], 0
        batch.append(span)
        total += size
    yield batch


def _finished(result: Any) -> Any:
    future: Any = torch.futures.Future()
    future.set_result(result)
    return future
