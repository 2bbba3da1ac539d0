"""Snapshot files: zip archives of raw tensors and a JSON manifest. docs/formats.md has the format.

Unlike a pickle, one runs no code when it is read; and it is written and read a tensor at a time.
"""

from __future__ import annotations

import json
import re
import struct
import zipfile
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from corehooks._storage.files import Location
from corehooks._storage.urls import StoreError
from corehooks._torch.tensors import raw_bytes
from corehooks.core import _checks

VERSION = 1
_MANIFEST = "manifest.json"
_NAME = re.compile(r"(?:snapshot|frozen)-(\d{8,})\.zip")
_PIECE = 1 << 24


def path_for(directory: Location, iteration: int, kind: str = "snapshot") -> Location:
    return directory / f"{kind}-{iteration:08d}.zip"


def iteration_of(path: Location) -> int:
    """The iteration in a snapshot's name, or 0 for a file that is no snapshot."""
    match = _NAME.fullmatch(path.name)
    return int(match[1]) if match else 0


def iterations_in(directory: Location) -> list[int]:
    paths = (directory / name for name in directory.sizes() if name.startswith("snapshot-"))
    return sorted(filter(None, map(iteration_of, paths)))


def write(
    path: Location, fields: dict[str, Any], tensors: Iterable[tuple[str, str, Tensor]]
) -> None:
    """Writes a snapshot file. `tensors` yields each tensor with its section and its name."""
    sections: dict[str, dict[str, Any]] = {}
    with path.replacing() as partial, zipfile.ZipFile(partial, "w") as archive:
        for number, (section, name, tensor) in enumerate(tensors):
            with archive.open(str(number), "w", force_zip64=True) as member:
                member.write(raw_bytes(tensor))
            dtype = str(tensor.dtype).removeprefix("torch.")
            entry = {"member": str(number), "dtype": dtype, "shape": list(tensor.shape)}
            sections.setdefault(section, {})[name] = entry
        archive.writestr(_MANIFEST, json.dumps({"version": VERSION, **fields, "tensors": sections}))


class Reader:
    def __init__(self, archive: zipfile.ZipFile, manifest: dict[str, Any]) -> None:
        self._archive = archive
        self.manifest = manifest

    def shapes(self, section: str) -> dict[str, tuple[int, ...]]:
        return {n: tuple(e["shape"]) for n, e in self.manifest["tensors"].get(section, {}).items()}

    def tensor(self, section: str, name: str) -> Tensor:
        entry = self.manifest["tensors"][section][name]
        dtype = vars(torch)[entry["dtype"]]
        described = torch.empty(entry["shape"], dtype=dtype, device="meta")
        if self._archive.getinfo(entry["member"]).file_size != described.nbytes:
            raise zipfile.BadZipFile(f"{name} has the wrong size")
        tensor = torch.empty_like(described, device="cpu")
        memory = raw_bytes(tensor)
        with self._archive.open(entry["member"]) as member:
            for start in range(0, len(memory), _PIECE):
                memory[start : start + _PIECE] = member.read(_PIECE)
        return tensor


@contextmanager
def reading(path: Location) -> Iterator[Reader]:
    if not path.is_file():
        raise FileNotFoundError(f"{path} is missing. Put it back, or ask for an earlier iteration.")
    # zipfile checks each member's CRC-32. A wrong bit in its own records can raise nearly anything.
    damage = (zipfile.BadZipFile, zlib.error, json.JSONDecodeError, KeyError, TypeError, EOFError)
    damage += (NotImplementedError, RuntimeError, UnicodeError, OSError, struct.error)  # type: ignore[assignment]
    try:
        with path.open("rb") as file, zipfile.ZipFile(file) as archive:
            manifest = json.loads(archive.read(_MANIFEST))
            _checks.state_version(f"a snapshot ({path})", manifest, VERSION)
            yield Reader(archive, manifest)
    except damage as error:
        for cause in (error, error.__context__):  # zipfile calls a file that it cannot read bad.
            if isinstance(cause, StoreError):
                raise cause from None
        raise ValueError(
            f"{path} is damaged: {error}. Restore it, or ask for an earlier iteration."
        ) from error
