"""A checkpoint's list of files, and the checksums that cover every byte of it."""

from __future__ import annotations

import json
from dataclasses import asdict, dataclass, field, fields
from typing import Any

from corehooks._checkpoint.checksums import crc32
from corehooks._storage.files import Location

_PIECE = 1 << 24
FORMAT = 3
MANIFEST = "corehooks.json"
METADATA = ".metadata"


class NewerFormat(Exception):
    pass


class BadManifest(Exception):
    pass


class WrongChecksum(Exception):
    """A file differs from its checksum. The argument is the file's name."""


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
    """Of whole files. Those of the tensors have their own in the metadata."""
    finite: bool = True
    pinned: list[int] = field(default_factory=list)
    """The iterations that were pinned when this one was saved."""
    data: str = ""
    """The subfolder with the files. Before format 3 they lie beside the manifest."""

    def encoded(self) -> bytes:
        entries = asdict(self)
        return json.dumps({**entries, "checksum": _checksum(entries)}, indent=1).encode()


def parse(content: bytes) -> Manifest:
    """Reads a manifest, or raises NewerFormat or BadManifest."""
    try:
        return _manifest_of(json.loads(content.decode("utf-8-sig")))
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise BadManifest(error) from error


def _manifest_of(entries: dict[str, Any]) -> Manifest:
    unknown = sorted(entries.keys() - {"checksum", *(each.name for each in fields(Manifest))})
    if entries["format"] > FORMAT or (unknown and "checksum" in entries):
        raise NewerFormat(f"format {entries['format']}" + f" with {unknown}" * bool(unknown))
    is_sealed = entries.keys() & {"checksum", "checksums"} or entries["format"] != 1
    if is_sealed and entries.pop("checksum") != _checksum(entries):
        raise ValueError("its checksum is wrong")
    return Manifest(**entries)


def _checksum(entries: dict[str, Any]) -> int:
    # Of the values, so that an editor may change the layout and the line ends.
    return crc32(json.dumps(entries, sort_keys=True).encode())


def checksum_of(path: Location, size: int) -> int:
    checksum = 0
    for start in range(0, size, _PIECE):
        path.read_into(start, [piece := memoryview(bytearray(min(_PIECE, size - start)))])
        checksum = crc32(piece, checksum)
    return checksum
