"""Writes a state dict as the file that the user named."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from corehooks._storage.files import (
    Location,
    cause_of,
    check_writable,
    local_path,
    location,
)
from corehooks._storage.urls import without_secrets
from corehooks.cli._errors import UsageError, reporting


def check_destination(name: str, given: str | os.PathLike[str]) -> Path:
    """Checks that a file can be written. It fails before the long part, not after it."""
    with reporting(ValueError):
        path = local_path(name, given)
    _check_folder_of(path, name, given)
    return path


def _check_folder_of(path: Location, name: str, given: str | os.PathLike[str]) -> None:
    try:
        check_writable(name, path.parent)
    except OSError as error:
        raise UsageError(f"cannot write {without_secrets(os.fspath(given))}: {error}") from error


def check_output(given: str, source: str) -> Location:
    with reporting(ValueError, ImportError):
        path, read = location("the output", given), location("the input", source)
    with reporting(OSError):
        is_folder, is_input = path.is_dir(), path.exists() and _is_part_of(path, read)
    if path.suffix not in (".pt", ".pth", ".safetensors") or is_folder:
        raise UsageError(f"{path} must be a file whose name ends in .pt or .safetensors.")
    if path.suffix == ".safetensors" and not all(map(find_spec, ("safetensors", "numpy"))):
        raise UsageError("writing .safetensors needs packages. Run: pip install safetensors numpy")
    if is_input:
        given, source = without_secrets(given), without_secrets(source)
        raise UsageError(f"{given} is a part of {source}. Choose another name.")
    _check_folder_of(path, "the output", given)
    return path


def _is_part_of(path: Location, read: Location) -> bool:
    if isinstance(path, Path) and isinstance(read, Path):
        is_same = read.exists() and path.samefile(read)
        is_inside = path.resolve().is_relative_to(read.resolve())
    else:
        is_same, is_inside = path == read, str(path).startswith(str(read / ""))
    theirs = path.name.startswith(("rank", "model.", "model-", "optimizer.", "iter_", "adapter_"))
    in_checkpoint = re.match(r"step|checkpoint|iter_|train|data-", path.parent.name)
    return is_same or (is_inside and theirs and bool(in_checkpoint))


def write_state_dict(state: Mapping[str, Any], path: Location, which: str) -> None:
    import torch

    others = [name for name, value in state.items() if not isinstance(value, torch.Tensor)]
    if others and path.suffix == ".safetensors":
        raise UsageError(f"safetensors holds only tensors, and {others[0]} is none. Write a .pt.")
    try:
        with path.replacing() as partial:
            if path.suffix == ".safetensors":
                import_module("safetensors.torch").save_file(
                    _untied(state), partial, {"format": "pt"}
                )
            else:
                torch.save(dict(state), partial)
    except Exception as error:  # safetensors has a class of its own.
        raise UsageError(f"cannot write {path}: {cause_of(error)}") from error
    print(f"Wrote {len(state)} entries to {path}: {which}")


def _untied(state: Mapping[str, Any]) -> dict[str, Any]:
    first_names = {
        t.untyped_storage().data_ptr(): name for name, t in reversed(list(state.items()))
    }
    return {
        name: (
            tensor if first_names[tensor.untyped_storage().data_ptr()] == name else tensor.clone()
        ).contiguous()
        for name, tensor in state.items()
    }
