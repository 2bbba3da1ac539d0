"""A file or folder at an fsspec URL, with the methods of `LocalPath` that a store can serve."""

from __future__ import annotations

import errno
import glob
import io
import re
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from importlib import import_module
from pathlib import Path, PurePosixPath
from types import SimpleNamespace
from typing import Any

_PARTS = re.compile(r"(.*?://)(.*?)/*((?:\?|::(?![\w:]*\])).*)?", re.DOTALL)
# A user with a password, which may hold slashes; a token alone; and a query, such as a signature.
_SECRET = re.compile(r"(?<=:/)/?([^/]*:.*|[^/]*)@|\?(.+)", re.DOTALL)
_READ_AHEAD = 1 << 20


class StoreError(OSError):
    """A store failed or refused a request. That says nothing about what it holds."""


def without_secrets(address: str) -> str:
    """The URL as a message may show it. A local path is returned as it is."""
    if ":/" not in address[2:]:
        return address
    return _SECRET.sub(lambda found: "?***" if found[2] else "/***@", address)


@dataclass(frozen=True, repr=False)
class Url:
    """A file or folder in an object store. Its `str` hides secrets.

    Each method asks the store, and none trusts a cached listing. What is absent raises
    FileNotFoundError, and every other failure a StoreError.
    """

    scheme: str
    path: str
    tail: str
    """A query, or the further links of a chain such as `zip://run::s3://bucket/runs.zip`."""
    storage_options: Mapping[str, Any] = field(default_factory=dict, compare=False)

    @staticmethod
    def parse(name: str, address: str, storage_options: Mapping[str, Any]) -> Url:
        """Checks that fsspec knows the protocol and has its package. It sends no request."""
        shown, parts = without_secrets(address), _PARTS.fullmatch(address)
        if parts is None:
            raise ValueError(
                f"{name} is {shown}, which lacks the // of a URL. Pass a URL as a str, not a Path."
            )
        protocol = parts[1].removesuffix("://").rpartition("::")[2]
        try:
            import_module("fsspec").get_filesystem_class(protocol)
        except ImportError as error:
            cure = "Run: pip install s3fs" if protocol in ("s3", "s3a") else error
            raise ImportError(f"{name} is {shown}, which needs a package. {cure}") from error
        except ValueError:
            raise ValueError(f"{name} is {shown}, but fsspec has no protocol {protocol}.") from None
        return Url(parts[1], parts[2], parts[3] or "", storage_options)

    @property
    def address(self) -> str:
        """The whole URL, with any secret."""
        return self.scheme + self.path + self.tail

    def __str__(self) -> str:
        return without_secrets(self.address)

    def __repr__(self) -> str:
        return f"Url({str(self)!r})"

    def __truediv__(self, name: str) -> Url:
        return replace(self, path=f"{self.path}/{name}" if self.path else name)

    @property
    def parent(self) -> Url:
        """The folder above. A bucket or host is its own parent, as a root folder is."""
        return replace(self, path=self.path.rpartition("/")[0] or self.path)

    @property
    def top(self) -> Url:
        """The URL of its bucket or host."""
        return replace(self, path=self.path.partition("/")[0])

    @property
    def name(self) -> str:
        return self.path.rpartition("/")[2]

    @property
    def suffix(self) -> str:
        return PurePosixPath(self.name).suffix

    def with_name(self, name: str) -> Url:
        return self.parent / name

    def check_query(self) -> None:
        """Raises if the store would take the query for a part of each file's name."""
        with self._request() as (_, path):
            is_in_the_name = self.tail.startswith("?") and "?" in path
        if is_in_the_name and not self.scheme.startswith("http"):
            raise StoreError("its ? begins a URL's query, which this store does not take")

    def exists(self) -> bool:
        return self._kind() is not None

    def is_file(self) -> bool:
        return self._kind() == "file"

    def is_dir(self) -> bool:
        return self._kind() == "directory"

    def sizes(self) -> dict[str, int | None]:
        try:
            with self._request() as (system, path):
                entries = system.ls(path, detail=True)
        except FileNotFoundError:
            return {}
        # Some stores list a folder's own placeholder, and a file lists itself.
        return {
            entry["name"].rstrip("/").rpartition("/")[2]: (
                None if entry["type"] == "directory" else entry["size"]
            )
            for entry in entries
            if entry["name"].strip("/") != path.strip("/")
        }

    def read_bytes(self) -> bytes:
        with self._request() as (system, path):
            return bytes(system.cat_file(path))

    def read_text(self, encoding: str) -> str:
        return self.read_bytes().decode(encoding)

    def read_into(self, start: int, buffers: Sequence[memoryview]) -> None:
        size = sum(map(len, buffers))
        with self._request() as (system, path):
            content = io.BytesIO(system.cat_file(path, start=start, end=start + size))
        if sum(map(content.readinto, buffers)) < size:
            raise EOFError(f"{self.name} is too short")

    @contextmanager
    def open(self, mode: str) -> Iterator[Any]:
        """Opens the file for reading at any position."""
        with self._request() as (system, path):
            file = system.open(path, mode, block_size=_READ_AHEAD)
        with file:
            read = self._request()(file.read)  # So that its failures are the store's too.
            yield SimpleNamespace(read=read, seek=file.seek, tell=file.tell, seekable=file.seekable)

    @contextmanager
    def local_copy(self) -> Iterator[Path]:
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
            with self._request() as (system, path):
                system.get_file(path, str(copy := Path(scratch, self.name)))
            yield copy

    def write(self, parts: Sequence[bytes | memoryview] = ()) -> None:
        self._write(b"".join(parts), "overwrite")

    def create(self, content: bytes) -> None:
        """Writes a new file. A store without conditional writes overwrites, or refuses."""
        self._write(content, "create")

    def _write(self, content: bytes, mode: str) -> None:
        with self._request() as (system, path):
            _in_its_folder(system, path, lambda: system.pipe_file(path, content, mode=mode))

    @contextmanager
    def replacing(self) -> Iterator[Path]:
        with tempfile.TemporaryDirectory() as folder:
            yield (partial := Path(folder, self.name))
            with self._request() as (system, path):
                _in_its_folder(system, path, lambda: system.put_file(str(partial), path))

    def move_to(self, folder: str) -> None:
        """Moves the file into a folder beside it. An object store copies and then deletes."""
        with self._request() as (system, path):
            new_path = f"{path.rpartition('/')[0]}/{folder}/{self.name}"
            if glob.has_magic(path):  # `mv` would take it for a pattern.
                system.cp_file(path, new_path)
                system.rm_file(path)
            else:
                _in_its_folder(system, new_path, lambda: system.mv(path, new_path))

    def copy_to(self, target: Url) -> None:
        """Has the store copy this file or folder within itself."""
        if self.is_dir():
            for name in self.sizes():
                (self / name).copy_to(target / name)
            return
        with self._request() as (system, path):
            new_path = import_module("fsspec").url_to_fs(target.address, **self.storage_options)[1]
            _in_its_folder(system, new_path, lambda: system.cp_file(path, new_path))

    def unlink(self, missing_ok: bool = False) -> None:
        try:
            with self._request() as (system, path):
                system.rm_file(path)
        except FileNotFoundError:
            if not missing_ok:
                raise

    def unlink_all(self, names: Sequence[str]) -> None:
        """Deletes files of this folder, in one request where the store can."""
        with self._request() as (system, path):
            paths = [f"{path}/{name}" for name in names]
            if any(map(glob.has_magic, paths)):  # `rm` would take them for patterns.
                for each in paths:
                    system.rm_file(each)
            elif paths:
                system.rm(paths)

    def rmdir(self) -> None:
        if self.is_dir():  # In an object store, a folder goes with its last file.
            with self._request() as (system, path):
                system.rmdir(path)

    def sync(self) -> None:
        pass

    def _kind(self) -> str | None:
        # fsspec's own `exists` would take a failed request for an absent file.
        try:
            with self._request() as (system, path):
                return str(system.info(path)["type"])
        except FileNotFoundError:
            return None

    @contextmanager
    def _request(self) -> Iterator[tuple[Any, str]]:
        try:
            system, path = import_module("fsspec").url_to_fs(self.address, **self.storage_options)
            system.invalidate_cache(path)
            yield system, path
        except Exception as error:  # Each client has classes of its own.
            cause = f"{type(error).__name__}: {error}"
            secrets = [found[1] or found[2] or "" for found in _SECRET.finditer(self.address)]
            pieces = {piece for each in secrets for piece in re.split(r"[:/&=]", each)}
            for secret in sorted({*secrets, *pieces}, key=len, reverse=True):
                cause = cause.replace(secret, "***") if len(secret) > 2 else cause
            failure: OSError = StoreError(f"{self}: {cause}")
            if isinstance(error, FileNotFoundError):
                failure = FileNotFoundError(errno.ENOENT, cause.partition(": ")[2], str(self))
            if not secrets:
                raise failure from error
            raise failure from None  # A traceback would show the client's own message.


def _in_its_folder(system: Any, path: str, write: Callable[[], Any]) -> Any:
    """Runs `write`, after making the folders if the system needs them. It makes no bucket."""
    try:
        return write()
    except FileNotFoundError as error:
        # A store's client gives no errno for a missing bucket, which `makedirs` would create.
        if error.errno is None and not system.exists(path[: path.find("/", 1)] or "/"):
            raise
    system.makedirs(path.rpartition("/")[0], exist_ok=True)
    return write()
