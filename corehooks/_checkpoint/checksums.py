"""CRC-32, of whole buffers and of each block of an item."""

from __future__ import annotations

from collections.abc import Iterable

try:
    from zlib_ng.zlib_ng import crc32
except ImportError:  # It has wheels only for the common processors. zlib's result is the same.
    from zlib import crc32  # type: ignore[assignment, unused-ignore]

__all__ = ["BLOCK_BYTES", "CRC_BYTES", "block_checksums", "crc32"]

# An item has a checksum for each block, so that a part of it can be read and checked.
BLOCK_BYTES = 1 << 16
CRC_BYTES = 4


def block_checksums(parts: Iterable[bytes | memoryview]) -> bytes:
    """The CRC-32 of each block of the joined parts, in little-endian order."""
    checksums, running, room = [], 0, BLOCK_BYTES
    for part in parts:
        start, size = 0, len(part)
        while size - start >= room:
            checksums.append(crc32(part[start : start + room], running))
            start, running, room = start + room, 0, BLOCK_BYTES
        running, room = crc32(part[start:], running), room - (size - start)
    if room < BLOCK_BYTES:
        checksums.append(running)
    return b"".join([each.to_bytes(CRC_BYTES, "little") for each in checksums])
