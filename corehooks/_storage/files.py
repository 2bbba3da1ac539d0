"""Turns what users name into a local path or a URL, and tries whether we may write there."""

from __future__ import annotations

import errno
import os
import re
import secrets
from pathlib import Path
from typing import Any, TypeAlias

from corehooks._storage.local import LocalPath
from corehooks._storage.urls import StoreError, Url, without_secrets

Location: TypeAlias = LocalPath | Url
"""Both have the same methods, which `LocalPath` describes."""

PROBE = ".corehooks-probe-"
# pathlib turns "s3://bucket" into "s3:/bucket". One letter would be a Windows drive.
_URL = re.compile(r"(\w+::)*[A-Za-z][\w+.-]+:[/\\]")


def location(name: str, given: str | os.PathLike[str] | Url, **storage_options: Any) -> Location:
    """A URL, or a path as from `local_path`. `name` is the argument's, for messages."""
    if isinstance(given, Url):
        return given
    address = os.fspath(given).removeprefix("file://")
    if _URL.match(address):
        return Url.parse(name, address, storage_options)
    return local_path(name, address)


def local_path(name: str, given: str | os.PathLike[str]) -> LocalPath:
    """The absolute path with `~` expanded, which is safe from a change of the working folder."""
    if _URL.match(os.fspath(given)):
        raise ValueError(
            f"{name} must be on a file system, not the URL {without_secrets(os.fspath(given))}. "
            "Mount that store, or copy from a local folder."
        )
    return LocalPath(given).expanduser().absolute()


def check_writable(name: str, folder: Location) -> None:
    """Makes the folder and writes to it, so that a bad folder is found before any training."""
    if isinstance(folder, Path):
        above = (folder, *folder.parents)
        if blocking := next((p for p in above if p.exists() and not p.is_dir()), None):
            raise NotADirectoryError(
                f"{name} needs the folder {folder}, but {blocking} is a file. Move it, or choose "
                "another place."
            )
    else:
        try:
            folder.check_query()
        except StoreError as error:
            raise StoreError(f"{name} cannot be used: {error}. Rename {folder}.") from error
    probe = folder / f"{PROBE}{secrets.token_hex(8)}"
    try:
        probe.write()
        try:
            probe.read_bytes()
        finally:
            probe.unlink(missing_ok=True)
    except OSError as error:
        cure = "Choose another place."
        if isinstance(folder, Url):
            cure = "Its bucket must exist, and let you list, read, write and delete."
        raise type(error)(
            f"{name} cannot be written: {cause_of(error)} in {folder}. {cure}"
        ) from error


def cause_of(error: BaseException) -> str:
    """The system's own error, for a message.

    torch and safetensors wrap the system's error in one of their own.
    """
    if os.strerror(errno.ENOSPC) in f"{error} {error.__context__}":
        return "the disk is full"
    if isinstance(error, StoreError):
        return str(error)
    return getattr(error, "strerror", None) or f"{type(error).__name__}: {error}"
