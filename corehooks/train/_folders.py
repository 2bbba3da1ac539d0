"""Checkpoint folders: their names, their manifest, and making and deleting them atomically."""

from __future__ import annotations

import json
import os
import pickle
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path

import torch

from corehooks._files import sync_folder, write_durably

FORMAT = 1
MANIFEST = "corehooks.json"
_COMPLETE = re.compile(r"step-(\d{8,})")
_SCRATCH = re.compile(r"\.corehooks-(partial|deleted)-step-\d{8,}")


class CheckpointError(RuntimeError):
    """A checkpoint could not be saved, is damaged, or does not fit the run."""


@dataclass(frozen=True)
class Manifest:
    format: int
    iteration: int
    world_size: int
    ephemeral: bool
    files: dict[str, int]  # Their sizes.


def folder_for(directory: Path, iteration: int) -> Path:
    return directory / f"step-{iteration:08d}"


def partial_for(folder: Path) -> Path:
    return folder.with_name(f".corehooks-partial-{folder.name}")


def checkpoints_in(directory: Path) -> list[Path]:
    """Oldest first."""
    entries = directory.iterdir() if directory.is_dir() else ()
    found = [(int(match[1]), path) for path in entries if (match := _COMPLETE.fullmatch(path.name))]
    return [path for _, path in sorted(found)]


def damaged(folder: Path, cause: object) -> CheckpointError:
    older = [path.name for path in checkpoints_in(folder.parent) if path.name < folder.name]
    then = f"resume from {older[-1]}" if older else "start afresh"
    return CheckpointError(f"The checkpoint {folder} is damaged: {cause}. Move it away to {then}.")


def read_manifest(folder: Path) -> Manifest:
    try:
        fields = json.loads((folder / MANIFEST).read_text(encoding="utf-8-sig"))
        if fields["format"] > FORMAT:
            raise CheckpointError(
                f"The checkpoint {folder} has format {fields['format']}, but this corehooks reads "
                f"up to format {FORMAT}. Upgrade corehooks."
            )
        return Manifest(**fields)
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise damaged(folder, f"its {MANIFEST} cannot be read ({error})") from error


def verify(folder: Path) -> Manifest:
    manifest = read_manifest(folder)
    for name, size in manifest.files.items():
        if not (folder / name).is_file():
            raise damaged(folder, f"{name} is missing")
        if (found := (folder / name).stat().st_size) != size:
            raise damaged(folder, f"{name} has {found} bytes, not {size}")
    return manifest


def publish(folder: Path, iteration: int, world_size: int, ephemeral: bool) -> None:
    """Turns the partial folder, which every rank has finished, into the checkpoint."""
    partial = partial_for(folder)
    files = {path.name: path.stat().st_size for path in sorted(partial.iterdir())}
    if absent := [rank for rank in range(world_size) if rank_file(rank) not in files]:
        raise CheckpointError(
            f"Rank 0 cannot see rank {absent[0]}'s file. Use a shared file system."
        )
    manifest = Manifest(FORMAT, iteration, world_size, ephemeral, files)
    write_durably(partial / MANIFEST, json.dumps(asdict(manifest), indent=1).encode())
    sync_folder(partial)
    os.rename(partial, folder)
    sync_folder(folder.parent)


def rank_file(rank: int) -> str:
    return f"rank-{rank}.pt"


def clear_scratch(directory: Path) -> None:
    """Removes what a killed save or deletion left."""
    for path in directory.iterdir():
        if _SCRATCH.fullmatch(path.name):
            shutil.rmtree(path, ignore_errors=True)


def prune(directory: Path, keep_last: int | None) -> None:
    """Deletes outdated checkpoints, but none that holds anything that we did not write."""
    ours = []
    for folder in checkpoints_in(directory):
        try:
            manifest = read_manifest(folder)
        except CheckpointError:
            continue
        untouched = {path.name for path in folder.iterdir()} <= {*manifest.files, MANIFEST}
        ours.append((folder, manifest.ephemeral, untouched and not folder.is_symlink()))
    lasting = [entry for entry in ours if not entry[1]]
    outdated = [entry for entry in ours[:-1] if entry[1]] + (
        lasting[:-keep_last] if keep_last else []
    )
    for folder, _, deletable in outdated:
        if deletable:  # Renamed first, so that a kill leaves no half of a checkpoint.
            os.rename(folder, folder.with_name(f".corehooks-deleted-{folder.name}"))
    clear_scratch(directory)


@contextmanager
def reading(folder: Path) -> Iterator[None]:
    """Reports a file that cannot be parsed as damage to the checkpoint."""
    try:
        yield
    except torch.OutOfMemoryError:
        raise
    except (OSError, RuntimeError, ValueError, KeyError, EOFError, pickle.UnpicklingError) as error:
        raise damaged(folder, repr(error)) from error
