"""Reads torch.distributed.checkpoint's files: only the parts that are needed, and each checked.

Values that we wrote go straight into their tensor. Any other item goes through `torch.load`.
"""

from __future__ import annotations

import io
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from corehooks._checkpoint.checksums import BLOCK_BYTES, CRC_BYTES, block_checksums, crc32
from corehooks._checkpoint.manifest import WrongChecksum
from corehooks._checkpoint.threads import in_parallel
from corehooks._storage.files import Location
from corehooks._torch.tensors import is_dtensor, local, raw_bytes

_REQUEST_BYTES = 1 << 23
_GAP_BYTES = 1 << 14  # Reading past so little is cheaper than another request.


class _Read(NamedTuple):
    """A range of a file, with where its bytes go."""

    file: str
    start: int
    end: int
    parts: Callable[[], list[memoryview]]
    """Makes the buffers, once their turn has come."""
    is_intact: Callable[[list[memoryview]], bool]
    use: Callable[[list[memoryview]], object] | None


class Files:
    """The files of one checkpoint. `metadata` is from `foreign.parse_metadata`."""

    def __init__(self, folder: Location, metadata: Any) -> None:
        self._folder, self._described = folder, metadata.state_dict_metadata
        self._places: dict[str, list[tuple[Any, Any]]] = defaultdict(list)
        for index, place in metadata.storage_data.items():
            self._places[index.fqn].append((getattr(index, "offset", None), place))

    def fill(self, tensors: Mapping[str, Tensor]) -> None:
        """Fills each tensor, or this rank's shard of it. This is no collective."""
        self._run([read for key, each in tensors.items() for read in self._reads_for(key, each)])

    def whole(self, prefix: str) -> dict[str, Any]:
        """The entries whose keys have this prefix, without it."""
        state, tensors, reads = {}, {}, []
        for key, described in self._described.items():
            if not key.startswith(prefix):
                continue
            if hasattr(described, "chunks"):
                dtype = described.properties.state[0]
                state[key] = tensors[key] = torch.empty(described.size, dtype=dtype, device="cpu")
            else:
                reads.append(_whole_item(self._places[key][0][1], partial(state.__setitem__, key)))
        self._run(reads)
        self.fill(tensors)
        return {key.removeprefix(prefix): value for key, value in state.items()}

    def _reads_for(self, key: str, tensor: Tensor) -> Iterator[_Read]:
        described, target = self._described[key], local(tensor)
        if described.size != tensor.shape:
            raise ValueError(f"{key} has the shape {described.size}, not {tensor.shape}")
        if not (missing := target.numel()):
            return
        origin = [0] * tensor.dim()
        if is_dtensor(tensor):
            origin = tensor.__create_chunk_list__()[0].offsets  # type: ignore[no-untyped-call]
        sizes_at = {chunk.offsets: chunk.sizes for chunk in described.chunks if chunk.sizes.numel()}
        dtype = described.properties.state[0]
        for offsets, place in self._places[key]:
            if offsets not in sizes_at:
                continue
            part, box = _overlap(target, origin, offsets, sizes_at[offsets])
            if part.numel():
                missing -= part.numel()
                yield from _reads_of_box(place, dtype, sizes_at[offsets], box, part)
        if missing:
            raise ValueError(f"a part of {key} is missing")

    def _run(self, reads: list[_Read]) -> None:
        def fetch(span: list[_Read]) -> list[tuple[_Read, list[memoryview]]]:
            filled, buffers, end = [(read, read.parts()) for read in span], [], span[0].start
            for read, parts in filled:
                buffers += [_scratch(read.start - end), *parts] if read.start > end else parts
                end = read.end
            (self._folder / span[0].file).read_into(span[0].start, buffers)
            if not all(read.is_intact(parts) for read, parts in filled):
                raise WrongChecksum(span[0].file)
            return filled

        for filled in in_parallel(fetch, _spans(reads)):
            for read, parts in filled:
                if read.use is not None:  # Here, on the caller's device and stream.
                    read.use(parts)


def _overlap(target: Tensor, origin: Any, offsets: Any, sizes: Any) -> tuple[Tensor, list[slice]]:
    """What a stored chunk and the target share: as a view of the target, and a box of the chunk."""
    if sizes == target.shape and list(origin) == list(offsets):
        return target, [slice(0, size) for size in sizes]
    own, box = [], []
    for at, length, offset, size in zip(origin, target.shape, offsets, sizes, strict=True):
        start = max(at, offset)
        end = max(start, min(at + length, offset + size))
        own.append(slice(start - at, end - at))
        box.append(slice(start - offset, end - offset))
    return target[tuple(own)], box


def _reads_of_box(
    place: Any, dtype: torch.dtype, sizes: Any, box: list[slice], target: Tensor
) -> Iterator[_Read]:
    if not (hasattr(place, "values") and hasattr(place, "block_crc32s")):
        yield _whole_item(place, lambda stored: target.copy_(stored[tuple(box)]))
        return
    row_bytes, rows = math.prod(sizes[1:]) * dtype.itemsize, box[0] if box else slice(0, 1)
    is_direct = target.is_cpu and target.is_contiguous() and target.dtype == dtype
    is_direct = is_direct and target.shape[1:] == sizes[1:]
    step = max(1, _REQUEST_BYTES // row_bytes)
    for first in range(rows.start, rows.stop, step):
        count, done = min(step, rows.stop - first), first - rows.start
        part = target if count == rows.stop - rows.start else target[done : done + count]
        start, size = place.values[0] + first * row_bytes, count * row_bytes
        is_last = first + count == (sizes[0] if box else 1)
        if is_direct:
            yield _blocks(place, start, size, is_last, partial(raw_bytes, part), None)
        else:
            use = partial(_copy_rows, part, dtype, (count, *sizes[1:]) if box else (), box[1:])
            yield _blocks(place, start, size, is_last, partial(_scratch, size), use)


def _copy_rows(
    target: Tensor, dtype: torch.dtype, shape: Any, box: list[slice], parts: list[memoryview]
) -> None:
    stored = torch.frombuffer(parts[1], dtype=dtype).view(shape)
    target.copy_(stored[(slice(None), *box)] if box else stored)


def _blocks(
    place: Any, start: int, size: int, is_last: bool, values: Callable[[], memoryview], use: Any
) -> _Read:
    """The blocks that hold some bytes of an item. With its last values goes the rest of it."""
    first, end = start // BLOCK_BYTES, place.length if is_last else start + size
    after = -(-end // BLOCK_BYTES)
    begin, end = first * BLOCK_BYTES, min(after * BLOCK_BYTES, place.length)
    expected = place.block_crc32s[first * CRC_BYTES : after * CRC_BYTES]
    return _Read(
        place.relative_path,
        place.offset + begin,
        place.offset + end,
        lambda: [_scratch(start - begin), values(), _scratch(end - start - size)],
        lambda parts: block_checksums(parts) == expected,
        use,
    )


def _whole_item(place: Any, use: Callable[[Any], object]) -> _Read:
    def is_intact(parts: list[memoryview]) -> bool:
        """Other writers, and formats 1 and 2, give an item no checksum."""
        if hasattr(place, "block_crc32s"):
            return bool(block_checksums(parts) == place.block_crc32s)
        return not hasattr(place, "crc32") or crc32(parts[0]) == place.crc32

    return _Read(
        place.relative_path,
        place.offset,
        place.offset + place.length,
        lambda: [_scratch(place.length)],
        is_intact,
        lambda parts: use(torch.load(io.BytesIO(parts[0]), "cpu", weights_only=True)),
    )


def _scratch(size: int) -> memoryview:
    return memoryview(bytearray(size))


def _spans(reads: list[_Read]) -> list[list[_Read]]:
    """Groups neighbours, so that one request fetches each group."""
    spans: list[list[_Read]] = []
    for read in sorted(reads, key=lambda each: each[:2]):
        span = spans[-1] if spans else []
        is_near = (
            span and span[0].file == read.file and 0 <= read.start - span[-1].end <= _GAP_BYTES
        )
        if not is_near or read.end - span[0].start > _REQUEST_BYTES:
            spans.append(span := [])
        span.append(read)
    return spans
