"""Checkpoint folders: their names, and verifying, making and deleting them."""

from __future__ import annotations

import os
import pickle
import re
import shutil
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import torch

from corehooks import _ranks
from corehooks._checkpoint.manifest import (
    FORMAT,
    MANIFEST,
    Manifest,
    NewerFormat,
    checksum_of,
    parse,
)
from corehooks._files import sync_folder, write_durably

_COMPLETE = re.compile(r"step-(\d{8,})")
_SCRATCH = re.compile(r"\.corehooks-(partial|deleted)-step-\d{8,}")


class CheckpointError(RuntimeError):
    """A checkpoint could not be saved, is damaged, or does not fit the run."""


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
        return parse(folder / MANIFEST)
    except NewerFormat as newer:
        raise CheckpointError(
            f"The checkpoint {folder} has {newer}, but this corehooks reads up to format {FORMAT}. "
            f"Upgrade corehooks. If no newer one wrote it, its {MANIFEST} is damaged."
        ) from None
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise damaged(folder, f"its {MANIFEST} cannot be read ({error})") from error


def verify(folder: Path, run: _ranks.Ranks | None = None) -> Manifest:
    """Reads every byte. With `run` it is a collective, in which the ranks share the files."""
    manifest = read_manifest(folder)
    share = slice(None) if run is None else slice(run.rank, None, run.world_size)
    faults = [_fault_in(folder, name, manifest) for name in sorted(manifest.files)[share]]
    for found in [faults] if run is None else _ranks.gather(run, faults):
        if fault := next(filter(None, found), None):
            raise damaged(folder, fault)
    return manifest


def _fault_in(folder: Path, name: str, manifest: Manifest) -> str | None:
    try:
        if (found := (folder / name).stat().st_size) != manifest.files[name]:
            return f"{name} has {found} bytes, not {manifest.files[name]}"
        if name in manifest.checksums and checksum_of(folder / name) != manifest.checksums[name]:
            return f"the checksum of {name} is wrong"
    except OSError as error:
        return f"{name} is missing or cannot be read ({error.strerror})"
    return None


def publish(folder: Path, manifest: Manifest) -> None:
    """Turns the partial folder, which every rank has finished, into the checkpoint."""
    partial = partial_for(folder)
    if absent := [r for r in range(manifest.world_size) if rank_file(r) not in manifest.files]:
        raise CheckpointError(
            f"Rank 0 cannot see rank {absent[0]}'s file. Use a shared file system."
        )
    write_durably(partial / MANIFEST, manifest.encoded())
    sync_folder(partial)
    os.rename(partial, folder)
    sync_folder(folder.parent)


def writer_of(name: str) -> int:
    """The rank that checksums a file, which has it in its cache if it wrote it."""
    found = re.match(r"(?:rank-|__)(\d+)", name)
    return int(found[1]) if found else 0


def rank_file(rank: int) -> str:
    return f"rank-{rank}.pt"


def clear_scratch(directory: Path) -> None:
    """Removes what a killed save or deletion left."""
    for path in directory.iterdir():
        if _SCRATCH.fullmatch(path.name):
            shutil.rmtree(path, ignore_errors=True)


def manifests_in(directory: Path) -> dict[Path, Manifest]:
    """Oldest first, without those that cannot be read."""
    found = {}
    for folder in checkpoints_in(directory):
        with suppress(CheckpointError):
            found[folder] = read_manifest(folder)
    return found


def newest_finite(directory: Path) -> Path | None:
    return next((f for f, m in reversed(manifests_in(directory).items()) if m.finite), None)


def prune(directory: Path, keep_last: int | None, pinned: Collection[int]) -> None:
    """Deletes outdated checkpoints, but none that holds anything that we did not write."""
    ours = manifests_in(directory)
    lasting = [folder for folder, manifest in ours.items() if not manifest.ephemeral]
    kept = {*lasting[-(keep_last or 0) :], *list(ours)[-1:], newest_finite(directory)}
    for folder, manifest in ours.items():
        if folder in kept or manifest.iteration in pinned or folder.is_symlink():
            continue
        if {path.name for path in folder.iterdir()} <= {*manifest.files, MANIFEST}:
            # Renamed first, so that a kill leaves no half of a checkpoint.
            os.rename(folder, folder.with_name(f".corehooks-deleted-{folder.name}"))
    clear_scratch(directory)


@contextmanager
def reading(folder: Path) -> Iterator[None]:
    """Reports a file that cannot be parsed as damage to the checkpoint."""
    try:
        yield
    except (torch.OutOfMemoryError, CheckpointError):
        raise
    except (OSError, RuntimeError, ValueError, KeyError, EOFError, pickle.UnpicklingError) as error:
        raise damaged(folder, repr(error)) from error
