"""Local paths and URLs alike: where we may write, and writing so that a kill leaves no half."""

from __future__ import annotations

import errno
import os
import re
import secrets
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TypeAlias

from corehooks._urls import StoreError, Url, without_secrets

Location: TypeAlias = Path | Url
"""Both have `/`, `name`, `parent`, `exists`, `iterdir`, `read_bytes`, `unlink` and a few more."""

PROBE = ".corehooks-probe-"
# pathlib turns "s3://bucket" into "s3:/bucket". One letter would be a Windows drive.
_URL = re.compile(r"(\w+::)*[A-Za-z][\w+.-]+:[/\\]")
_NEXT_TO_NOTHING = 1 << 20
_FULL = "the disk is full"


def location(name: str, given: str | os.PathLike[str] | Url, **storage_options: Any) -> Location:
    """A URL, or a path as from `local_path`. `name` is the argument's, for messages."""
    if isinstance(given, Url):
        return given
    address = os.fspath(given).removeprefix("file://")
    if _URL.match(address):
        return Url.parse(name, address, storage_options)
    return local_path(name, address)


def address_of(place: Location) -> str:
    """What `location` takes. Unlike `str`, it keeps a URL's secrets, so it is not for messages."""
    return place.address if isinstance(place, Url) else str(place)


def local_path(name: str, given: str | os.PathLike[str]) -> Path:
    """With `~` expanded, and safe from a change of the working folder."""
    if _URL.match(os.fspath(given)):
        raise ValueError(
            f"{name} must be on a file system, not the URL {without_secrets(os.fspath(given))}. "
            "Mount that store, or copy from a local folder."
        )
    return Path(given).expanduser().absolute()


def check_writable(name: str, folder: Location) -> None:
    """Makes the folder and tries it, so that a bad one is found before hours of work."""
    if isinstance(folder, Path):
        above = (folder, *folder.parents)
        if blocking := next((p for p in above if p.exists() and not p.is_dir()), None):
            raise NotADirectoryError(
                f"{name} needs the folder {folder}, but {blocking} is a file. Move it, or choose "
                "another place."
            )
    probe = folder / f"{PROBE}{secrets.token_hex(8)}"
    try:
        touch(probe)
        try:
            probe.read_bytes()
        finally:
            probe.unlink(missing_ok=True)
    except OSError as error:
        cure = "Choose another place."
        if isinstance(folder, Url):
            cure = "Its bucket must exist, and let you list, read, write and delete."
        raise type(error)(
            f"{name} cannot be written: {cause_of(error, folder)} in {folder}. {cure}"
        ) from error


def sizes_in(folder: Location) -> dict[str, int | None]:
    """The size of each file, and None for each folder. A folder that is not there is empty."""
    with suppress(FileNotFoundError, NotADirectoryError):
        if isinstance(folder, Url):
            return folder.sizes()
        sizes: dict[str, int | None] = {}
        for entry in list(os.scandir(folder)):
            with suppress(FileNotFoundError):  # Another process has just deleted it.
                sizes[entry.name] = None if entry.is_dir() else entry.stat().st_size
        return sizes
    return {}


def read_ranges(path: Location, ranges: Sequence[tuple[int, int]]) -> list[bytes]:
    """The bytes from each start to its end."""
    if isinstance(path, Url):
        return path.read_ranges(ranges)
    results = []
    with path.open("rb") as file:
        for start, end in ranges:
            file.seek(start)
            results.append(file.read(end - start))
    return results


@contextmanager
def local_copy(path: Location) -> Iterator[Path]:
    """For a library that reads only local files. A local one is not copied."""
    if isinstance(path, Path):
        yield path
        return
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        path.download(copy := Path(scratch, path.name))
        yield copy


def cause_of(error: BaseException, folder: Location) -> str:
    """torch and safetensors report a full disk in words of their own, such as "unexpected pos"."""
    full = os.strerror(errno.ENOSPC) in f"{error} {error.__context__}" or _FULL in str(error)
    with suppress(OSError):
        if isinstance(folder, Path):
            full = full or shutil.disk_usage(folder).free < _NEXT_TO_NOTHING
    if full:
        return _FULL
    if isinstance(error, StoreError):
        return str(error)
    return getattr(error, "strerror", None) or f"{type(error).__name__}: {error}"


def touch(path: Location) -> None:
    """Makes an empty file, and its folder."""
    if isinstance(path, Path):
        path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(b"")


@contextmanager
def creating(path: Location) -> Iterator[Any]:
    """Gives a new file to write from start to end, which is durable after the block."""
    if isinstance(path, Url):
        with path.writing() as file:
            yield file
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("xb") as file:
        yield file
        file.flush()
        if file.tell():
            os.fsync(file.fileno())


def create_file(path: Location, content: bytes) -> None:
    """Writes a new file durably. It fails if there is one of that name."""
    if isinstance(path, Url):
        path.write_bytes(content, exclusive=True)
        return
    with creating(path) as file:
        file.write(content)


def replace_file(path: Location, content: bytes) -> None:
    """Writes a small file whole or not at all, and makes its folder."""
    if isinstance(path, Url):
        path.write_bytes(content)
        return
    with replacing(path) as partial:
        partial.write_bytes(content)


def delete_files(folder: Location, names: Sequence[str]) -> None:
    if isinstance(folder, Url):
        folder.unlink_all(names)
        return
    for name in names:
        (folder / name).unlink(missing_ok=True)


def move_file(source: Location, target: Location) -> None:
    """Within one file system or store. It makes the target's folder."""
    if isinstance(source, Path) and isinstance(target, Path):
        target.parent.mkdir(parents=True, exist_ok=True)
        source.rename(target)
        return
    assert isinstance(source, Url) and isinstance(target, Url)
    source.move(target)


def sync_folder(folder: Location) -> None:
    if os.name == "posix" and isinstance(folder, Path):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


@contextmanager
def replacing(path: Location) -> Iterator[Path]:
    """Gives a local path to write to, which takes the place of `path` if the block succeeds."""
    if isinstance(path, Url):
        with tempfile.TemporaryDirectory() as folder:
            yield (partial := Path(folder, path.name))
            path.upload(partial)
        return
    # A folder, as some writers put temporary files of their own beside the one that they are given.
    scratch = path.with_name(f".{path.name}.partial")
    try:
        if scratch.is_file():
            scratch.unlink()
        scratch.mkdir(parents=True, exist_ok=True)
        yield (partial := scratch / path.name)
        with partial.open("rb+") as file:
            os.fsync(file.fileno())
        os.replace(partial, path)
        sync_folder(path.parent)
    except Exception as error:
        if (cause := cause_of(error, path.parent)) == _FULL:
            raise OSError(errno.ENOSPC, cause, str(path)) from error
        raise
    finally:
        shutil.rmtree(scratch, ignore_errors=True)
