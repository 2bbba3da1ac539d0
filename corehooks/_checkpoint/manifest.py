"""A checkpoint's list of files, and the checksums that cover every byte of it."""

from __future__ import annotations

import json
import zlib
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import Any

FORMAT = 2
MANIFEST = "corehooks.json"


class NewerFormat(Exception):
    pass


@dataclass(frozen=True)
class Manifest:
    format: int
    iteration: int
    world_size: int
    ephemeral: bool
    files: dict[str, int]
    """Their sizes."""
    # Format 1 has none of the rest.
    checksums: dict[str, int] = field(default_factory=dict)
    finite: bool = True
    pinned: list[int] = field(default_factory=list)
    """The iterations that were pinned when this one was saved."""

    def encoded(self) -> bytes:
        entries = asdict(self)
        return json.dumps({**entries, "checksum": _checksum(entries)}, indent=1).encode()


def parse(path: Path) -> Manifest:
    """Raises NewerFormat, or whatever says what is wrong with the file."""
    entries = json.loads(path.read_text(encoding="utf-8-sig"))
    unknown = sorted(entries.keys() - {"checksum", *(each.name for each in fields(Manifest))})
    if entries["format"] > FORMAT or (unknown and "checksum" in entries):
        raise NewerFormat(f"format {entries['format']}" + f" with {unknown}" * bool(unknown))
    is_sealed = entries.keys() & {"checksum", "checksums"} or entries["format"] != 1
    if is_sealed and entries.pop("checksum") != _checksum(entries):
        raise ValueError("its checksum is wrong")
    return Manifest(**entries)


def _checksum(entries: dict[str, Any]) -> int:
    # Of the values, so that an editor may change the layout and the line ends.
    return zlib.crc32(json.dumps(entries, sort_keys=True).encode())


def checksum_of(path: Path) -> int:
    checksum, piece = 0, bytearray(1 << 20)
    with path.open("rb", buffering=0) as file:
        while size := file.readinto(piece):
            checksum = zlib.crc32(memoryview(piece)[:size], checksum)
    return checksum
