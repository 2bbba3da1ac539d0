"""A local path, with the methods that a `Url` has too. What they write is durable."""

from __future__ import annotations

import io
import os
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

# Before Python 3.12, Path itself cannot be subclassed.
if TYPE_CHECKING:
    _Path = Path
else:
    _Path = type(Path())

_BUFFER_BYTES = 1 << 17


class LocalPath(_Path):
    @property
    def address(self) -> str:
        """What `location` takes. It keeps a URL's secrets, so it is not for messages."""
        return str(self)

    def sizes(self) -> dict[str, int | None]:
        """The size of each file, and None for each folder. A folder that is not there is empty."""
        sizes: dict[str, int | None] = {}
        with suppress(FileNotFoundError, NotADirectoryError):
            for entry in list(os.scandir(self)):
                with suppress(FileNotFoundError):  # Another process has just deleted it.
                    sizes[entry.name] = None if entry.is_dir() else entry.stat().st_size
        return sizes

    def read_into(self, start: int, buffers: Sequence[memoryview]) -> None:
        """Fills the buffers with the bytes that follow each other from `start` on."""
        with io.BufferedReader(io.FileIO(self), _BUFFER_BYTES) as file:
            file.seek(start)
            if sum(map(file.readinto, buffers)) < sum(map(len, buffers)):
                raise EOFError(f"{self.name} is too short")

    @contextmanager
    def local_copy(self) -> Iterator[Path]:
        """Gives the file's local path, for a library that reads only local files."""
        yield self

    def write(self, parts: Sequence[bytes | memoryview] = ()) -> None:
        """Writes the file, and makes its folder. A failure may leave a part of it."""
        self._write(parts, "wb")

    def create(self, content: bytes) -> None:
        """Writes a new file, and fails if there is a file of that name."""
        self._write([content], "xb")

    def _write(self, parts: Sequence[bytes | memoryview], mode: str) -> None:
        self.parent.mkdir(parents=True, exist_ok=True)
        with self.open(mode, buffering=_BUFFER_BYTES) as file:
            file.writelines(parts)
            file.flush()
            if file.tell():
                os.fsync(file.fileno())

    @contextmanager
    def replacing(self) -> Iterator[Path]:
        """Gives a local path to write to, which takes this one's place if the block succeeds."""
        # A folder, as some writers put temporary files of their own beside the one they are given.
        scratch = self.with_name(f".{self.name}.partial")
        try:
            if scratch.is_file():
                scratch.unlink()
            scratch.mkdir(parents=True, exist_ok=True)
            yield (partial := scratch / self.name)
            with partial.open("rb+") as file:
                os.fsync(file.fileno())
            os.replace(partial, self)
            self.parent.sync()
        finally:
            shutil.rmtree(scratch, ignore_errors=True)

    def move_to(self, folder: str) -> None:
        """Moves the file into the folder of that name beside it."""
        (self.parent / folder).mkdir(exist_ok=True)
        self.rename(self.parent / folder / self.name)

    def unlink_all(self, names: Sequence[str]) -> None:
        """Deletes files of this folder."""
        for name in names:
            (self / name).unlink(missing_ok=True)

    def sync(self) -> None:
        """Makes this folder's list of files durable."""
        if os.name == "posix":
            descriptor = os.open(self, os.O_RDONLY)
            try:
                os.fsync(descriptor)
            finally:
                os.close(descriptor)

    def __reduce__(self) -> tuple[Any, ...]:
        return Path, (str(self),)  # A user's pickle names nothing private.
