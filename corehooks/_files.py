"""Where we may write, and writing so that a kill or a power cut leaves the old file or the new."""

from __future__ import annotations

import errno
import os
import re
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

# pathlib turns "s3://bucket" into "s3:/bucket". One letter would be a Windows drive.
_URL = re.compile(r"[A-Za-z][\w+.-]+:[/\\]")
_NEXT_TO_NOTHING = 1 << 20
_FULL = "the disk is full"


def local_path(name: str, given: str | os.PathLike[str]) -> Path:
    """With `~` expanded, and safe from a change of the working folder."""
    if _URL.match(os.fspath(given)):
        raise ValueError(
            f"{name} must be on a file system, not the URL {os.fspath(given)}. Mount that store, "
            "or copy from a local folder."
        )
    return Path(given).expanduser().absolute()


def check_writable(name: str, folder: Path) -> None:
    """Makes the folder and tries it, so that a bad one is found before hours of work."""
    blocking = next((p for p in (folder, *folder.parents) if p.exists() and not p.is_dir()), None)
    if blocking is not None:
        raise NotADirectoryError(
            f"{name} needs the folder {folder}, but {blocking} is a file. Move it, or choose "
            "another place."
        )
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise type(error)(
            f"{name} cannot be written: {cause_of(error, folder)} in {folder}. Choose "
            "another place."
        ) from error


def cause_of(error: BaseException, folder: Path) -> str:
    """torch and safetensors report a full disk in words of their own, such as "unexpected pos"."""
    full = os.strerror(errno.ENOSPC) in f"{error} {error.__context__}" or _FULL in str(error)
    with suppress(OSError):
        full = full or shutil.disk_usage(folder).free < _NEXT_TO_NOTHING
    if full:
        return _FULL
    return getattr(error, "strerror", None) or f"{type(error).__name__}: {error}"


def write_durably(path: Path, content: bytes) -> None:
    with path.open("wb") as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())


def sync_folder(folder: Path) -> None:
    if os.name == "posix":
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Gives a path to write to, which takes the place of `path` if the block succeeds."""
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
