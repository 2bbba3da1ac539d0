"""torch.distributed.checkpoint's own files, on any file system and with a checksum for each tensor.

torch's writer renames a file, and its reader makes several requests for each tensor. This module
is slow to import, so it is imported on first use.
"""

from __future__ import annotations

import io
import pickle
import warnings
import zlib
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed.checkpoint.filesystem import _StorageInfo
from torch.distributed.checkpoint.planner import WriteItemType
from torch.distributed.checkpoint.storage import StorageReader, StorageWriter, WriteResult

from corehooks import _files
from corehooks._checkpoint.manifest import METADATA, WrongChecksum
from corehooks._files import Location

_WRITE_BYTES = 1 << 22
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


class _CountingFile:
    """Passes on what torch.save writes, and keeps the checksums of the file and its last item."""

    def __init__(self, file: Any) -> None:
        self._file = file
        self.size = self.checksum = self.item_checksum = 0
        self.error: BaseException | None = None
        """Kept for the caller, since torch.save would report it in words of its own."""

    def write(self, content: Any) -> int:
        view = memoryview(content).cast("B")
        try:
            for start in range(0, len(view) if self.error is None else 0, _WRITE_BYTES):
                piece = view[start : start + _WRITE_BYTES]
                self.item_checksum = zlib.crc32(piece, self.item_checksum)
                self.checksum = zlib.crc32(piece, self.checksum)
                self._file.write(piece)
        except BaseException as error:
            self.error = error
        self.size += len(view)
        return len(view)

    def flush(self) -> None:
        pass


class _Writer(StorageWriter):
    def __init__(self, folder: Location) -> None:
        self._folder = folder
        self.written: dict[str, tuple[int, int]] = {}

    def prepare_global_plan(self, plans: list[Any]) -> list[Any]:
        return [replace(plan, storage_data=f"__{n}_0.distcp") for n, plan in enumerate(plans)]

    def write_data(self, plan: Any, planner: Any) -> Any:
        name, results = plan.storage_data, []
        with _files.creating(self._folder / name) as raw:
            file = _CountingFile(raw)
            # Other ranks read what is not sharded, so that lies together, for one request.
            for item in sorted(plan.items, key=lambda item: item.type == WriteItemType.SHARD):
                tensor = planner.resolve_data(item).detach().cpu()
                if tensor.untyped_storage().nbytes() != tensor.nbytes:
                    tensor = tensor.clone()  # Or all of what it is a view of would be saved.
                start, file.item_checksum = file.size, 0
                torch.save(tensor, file)  # type: ignore[arg-type]
                if file.error is not None:
                    raise file.error
                place = _StorageInfo(name, start, file.size - start)
                vars(place)["crc32"] = file.item_checksum  # torch's own reader passes over it.
                results.append(WriteResult(item.index, place.length, place))
        self.written[name] = file.size, file.checksum
        return _finished(results)

    def finish(self, metadata: Any, results: list[list[WriteResult]]) -> None:
        metadata.version = "1.0.0"
        metadata.storage_data = {each.index: each.storage_data for own in results for each in own}
        content = pickle.dumps(metadata)
        _files.create_file(self._folder / METADATA, content)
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
        requests = defaultdict(list)
        for request in plan.items:
            requests[request.storage_index].append(request)
        places = {index: self._metadata.storage_data[index] for index in requests}
        for index, content in read_items(self._folder, places):
            stored = torch.load(io.BytesIO(content), "cpu", weights_only=True)
            for request in requests[index]:
                spans = zip(request.storage_offsets, request.lengths, strict=True)
                part = stored[tuple(slice(start, start + length) for start, length in spans)]
                target = planner.resolve_tensor(request).detach()
                planner.commit_tensor(request, target.copy_(part))
        return _finished(None)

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
            ranges = [(span[0][1].offset, _end_of(span[-1][1])) for span in batch]
            contents = _files.read_ranges(folder / name, ranges)
            for span, (start, _), content in zip(batch, ranges, contents, strict=True):
                for key, place in span:
                    item = content[place.offset - start : _end_of(place) - start]
                    if hasattr(place, "crc32") and zlib.crc32(item) != place.crc32:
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
