"""Reads other trainers' files without their code, and without running any."""

from __future__ import annotations

import io
import pickle
from collections import OrderedDict
from typing import Any

import torch

from corehooks._checkpoint.distcp_reader import Files
from corehooks._checkpoint.folders import CheckpointError
from corehooks._checkpoint.manifest import METADATA
from corehooks._storage.files import Location
from corehooks._storage.urls import StoreError

_DATACLASSES = ("TensorStorageMetadata", "ChunkStorageMetadata", "MetadataIndex", "_StorageInfo")


class _EmptyShell:
    """Stands in for any class that a file names, and only keeps what it is given."""

    def __new__(cls, *arguments: Any, **keywords: Any) -> _EmptyShell:
        return super().__new__(cls)

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        self.state = state
        for part in state if isinstance(state, tuple) else [state]:
            vars(self).update(part if isinstance(part, dict) else {})


def load_file(path: Location) -> Any:
    """Loads another trainer's file with `weights_only=True`.

    Objects such as a model's config come as empty shells.
    """
    try:
        with path.local_copy() as file:
            names = torch.serialization.get_unsafe_globals_in_checkpoint(file)
            shells = [(_shell_for(name), name) for name in names]
            with torch.serialization.safe_globals(shells):  # type: ignore[arg-type]
                return torch.load(file, "cpu", weights_only=True, mmap=True)
    except StoreError:
        raise
    except (OSError, RuntimeError, ValueError, EOFError, pickle.UnpicklingError) as error:
        raise CheckpointError(
            f"{path} is no checkpoint that can be read safely: {error}"
        ) from error


def _shell_for(name: str) -> Any:
    # torch fills only its own kinds of dict.
    return (
        (lambda *arguments: OrderedDict())
        if name == "collections.defaultdict"
        else type("Shell", (_EmptyShell,), {})
    )


class _Record:
    """Stands in for a dataclass, whose fields pickle sets without calling anything."""


class _Metadata(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        known = vars(torch).get(name) if module == "torch" else None
        if known is torch.Size or isinstance(known, torch.dtype):
            return known
        return type(name, (_Record if name in _DATACLASSES else _EmptyShell,), {})


def parse_metadata(content: bytes) -> Any:
    """A torch.distributed.checkpoint's `.metadata`, with inert objects in place of torch's."""
    return _Metadata(io.BytesIO(content)).load()


def load_distributed(folder: Location, prefix: str = "") -> dict[str, Any]:
    """The entries of a torch.distributed.checkpoint whose keys have this prefix, each whole."""
    try:
        return Files(folder, parse_metadata((folder / METADATA).read_bytes())).whole(prefix)
    except (
        OSError,
        RuntimeError,
        ValueError,
        AttributeError,
        EOFError,
        pickle.PickleError,
    ) as error:
        raise CheckpointError(f"The checkpoint {folder} cannot be read: {error!r}") from error
