"""Checkpoint folders: their names, and listing, committing and deleting them.

Nothing is renamed or overwritten, as a store cannot do that atomically. Each attempt at a save
writes to a subfolder of its own, and the checkpoint exists once the manifest names that subfolder.
While files are written or deleted, a marker beside the folder says so. That tells the leftovers of
a killed job, which are swept, from a checkpoint that has lost its manifest, which is reported.
"""

from __future__ import annotations

import pickle
import re
import secrets
import shutil
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

import torch

from corehooks._checkpoint.manifest import (
    FORMAT,
    MANIFEST,
    BadManifest,
    Manifest,
    NewerFormat,
    parse,
)
from corehooks._storage import _files
from corehooks._storage._files import Location
from corehooks._storage._urls import StoreError

STEP = re.compile(r"step-(\d{8,})")
_ATTEMPT = re.compile(r"data-[0-9a-f]{12}")
_MARKER = re.compile(rf"\.corehooks-partial-(step-\d{{8,}})-({_ATTEMPT.pattern})?(?:all)?")
_OUR_FILE = re.compile(r"rank-\d+\.pt|__\d+_\d+\.distcp|\.metadata")
_FORMAT_2_SCRATCH = re.compile(r"\.corehooks-(partial|deleted)-step-\d{8,}")


class CheckpointError(RuntimeError):
    """A checkpoint could not be saved, is damaged, or does not fit the run."""


def folder_for(directory: Location, iteration: int) -> Location:
    return directory / f"step-{iteration:08d}"


def rank_file(rank: int) -> str:
    return f"rank-{rank}.pt"


def data_of(folder: Location, attempt: str) -> Location:
    """Where an attempt's files are. Formats 1 and 2 have none, and keep them in the folder."""
    return folder / attempt if attempt else folder


def _marker_for(folder: Location, attempt: str) -> Location:
    return folder.with_name(f".corehooks-partial-{folder.name}-{attempt or 'all'}")


def checkpoints_in(directory: Location, names: Collection[str] | None = None) -> list[Location]:
    """Oldest first, with damaged ones, but without those being written or deleted.

    `names` is a listing of the directory, if the caller has one.
    """
    names = directory.sizes() if names is None else names
    marked = {found[1] for name in names if (found := _MARKER.fullmatch(name))}
    steps = sorted((int(found[1]), name) for name in names if (found := STEP.fullmatch(name)))
    return [directory / n for _, n in steps if n not in marked or _whole_manifest(directory / n)]


def newest_first(directory: Location, names: Collection[str]) -> Iterator[Location]:
    # Some stores go on listing a folder after its last file has gone.
    return filter(_has_files, reversed(checkpoints_in(directory, names)))


def is_checkpoint(folder: Location) -> bool:
    """Whether it is one, or a damaged one."""
    if not STEP.fullmatch(folder.name):
        return (folder / MANIFEST).exists()
    if _whole_manifest(folder):
        return True
    return folder in checkpoints_in(folder.parent) and _has_files(folder)


def _has_files(folder: Location) -> bool:
    entries = folder.sizes()
    if any(size is not None for size in entries.values()):
        return True
    return any(_has_files(folder / name) for name in entries)


def damaged(folder: Location, cause: object) -> CheckpointError:
    older = [path.name for path in checkpoints_in(folder.parent) if path.name < folder.name]
    then = f"resume from {older[-1]}" if older else "start afresh"
    return CheckpointError(f"The checkpoint {folder} is damaged: {cause}. Move it away to {then}.")


def unreachable(folder: Location, error: StoreError) -> CheckpointError:
    return CheckpointError(
        f"Reading {folder} failed. Check the store and your rights, and try again: {error}"
    )


@contextmanager
def reading(folder: Location) -> Iterator[None]:
    """Reports a file that cannot be parsed as damage, and a store's failure as what it is."""
    unparsable = (OSError, RuntimeError, ValueError, KeyError, EOFError, pickle.UnpicklingError)
    try:
        try:
            yield
        except (torch.OutOfMemoryError, CheckpointError, StoreError):
            raise
        except unparsable as error:
            raise damaged(folder, repr(error)) from error
    except StoreError as error:
        raise unreachable(folder, error) from error


def read_manifest(folder: Location) -> Manifest:
    try:
        return parse((folder / MANIFEST).read_bytes())
    except NewerFormat as newer:
        raise CheckpointError(
            f"The checkpoint {folder} has {newer}, but this corehooks reads up to format {FORMAT}. "
            f"Upgrade corehooks. If no newer one wrote it, its {MANIFEST} is damaged."
        ) from None
    except StoreError:
        raise
    except (OSError, BadManifest) as error:
        raise damaged(folder, f"its {MANIFEST} cannot be read ({error})") from error


def _whole_manifest(folder: Location) -> Manifest | NewerFormat | None:
    """None if it is absent or cut short. A failure to read it is raised, as it proves neither."""
    try:
        return parse((folder / MANIFEST).read_bytes())
    except NewerFormat as newer:
        return newer
    except (FileNotFoundError, NotADirectoryError, BadManifest):
        return None


def manifests_of(
    checkpoints: list[Location], known: Mapping[Location, Manifest]
) -> dict[Location, Manifest]:
    """Reads those that are not `known`, and leaves out those that cannot be read."""
    found = {}
    for folder in checkpoints:
        with suppress(PermissionError):
            if isinstance(manifest := known.get(folder) or _whole_manifest(folder), Manifest):
                found[folder] = manifest
    return found


def new_attempt() -> str:
    return f"data-{secrets.token_hex(6)}"


def mark(folder: Location, attempt: str) -> None:
    """Says that the attempt's files are leftovers, unless the manifest names them."""
    _marker_for(folder, attempt).create_empty()
    folder.parent.sync()


def unmark(folder: Location, attempt: str) -> None:
    _marker_for(folder, attempt).unlink(missing_ok=True)


def commit(folder: Location, manifest: Manifest) -> None:
    """Makes the attempt, which every rank has finished, the checkpoint."""
    data_of(folder, manifest.data).sync()
    try:
        (folder / MANIFEST).create(manifest.encoded())
    except StoreError:
        if _whole_manifest(folder) != manifest:  # Or it was only the answer that got lost.
            raise
    folder.sync()
    folder.parent.sync()


def missing_from(folder: Location, manifest: Manifest) -> str | None:
    """Describes the first file that is absent or has the wrong size."""
    sizes = data_of(folder, manifest.data).sizes()
    for name, size in sorted(manifest.files.items()):
        if sizes.get(name) is None:
            return f"{name} is missing"
        if sizes[name] != size:
            return f"{name} has {sizes[name]} bytes, not {size}"
    return None


def sweep(directory: Location, names: Collection[str]) -> None:
    """Removes what killed saves and deletions left among `names`, a listing of the directory."""
    for name in names:
        if found := _MARKER.fullmatch(name):
            clear(directory / found[1], found[2] or "")
        elif name.startswith(_files.PROBE):
            (directory / name).unlink(missing_ok=True)
        elif _FORMAT_2_SCRATCH.fullmatch(name) and isinstance(directory, Path):
            shutil.rmtree(directory / name, ignore_errors=True)


def clear(folder: Location, attempt: str) -> None:
    """Removes a marked attempt, or just its marker if it was committed."""

    def is_committed(manifest: object) -> bool:
        return isinstance(manifest, Manifest) and manifest.data == attempt

    manifest = _whole_manifest(folder)
    if isinstance(manifest, NewerFormat):
        return
    if not is_committed(manifest):
        _delete_our_files(data_of(folder, attempt))
        manifest = _whole_manifest(folder)
        # It was cut short, or an older job has committed those files in the meantime.
        if (manifest is None and (folder / MANIFEST).exists()) or is_committed(manifest):
            (folder / MANIFEST).unlink(missing_ok=True)
        with suppress(OSError):
            folder.rmdir()
    unmark(folder, attempt)


def _delete_our_files(data: Location) -> None:
    def listed() -> list[str]:
        return [name for name in data.sizes() if _OUR_FILE.fullmatch(name)]

    if names := listed():
        data.unlink_all(names)
        if names := listed():  # s3fs does not report the files that a bulk request was refused.
            raise StoreError(f"{data / names[0]} could not be deleted")
    with suppress(OSError):
        data.rmdir()


def delete(folder: Location, attempts: Collection[str]) -> None:
    """The manifest goes first, so that a kill leaves no half of a checkpoint."""
    for attempt in attempts:
        mark(folder, attempt)
    (folder / MANIFEST).unlink(missing_ok=True)
    folder.sync()
    for attempt in attempts:
        clear(folder, attempt)


def attempts_in(folder: Location) -> tuple[set[str], bool]:
    """The attempts that have files in the folder, and whether it holds nothing else."""
    names = folder.sizes().keys() - {MANIFEST}
    attempts = {name for name in names if _ATTEMPT.fullmatch(name)}
    inside = [name for attempt in attempts for name in (folder / attempt).sizes()]
    is_all_ours = all(map(_OUR_FILE.fullmatch, [*inside, *names - attempts]))
    return attempts | ({""} if names - attempts else set()), is_all_ours


def prune(
    checkpoints: Mapping[Location, Manifest], keep_last: int | None, pinned: Collection[int]
) -> None:
    """Deletes outdated checkpoints, but none that holds anything that we did not write."""
    lasting = [folder for folder, manifest in checkpoints.items() if not manifest.ephemeral]
    finite = [folder for folder, manifest in checkpoints.items() if manifest.finite]
    kept = {*lasting[-(keep_last or 0) :], *list(checkpoints)[-1:], *finite[-1:]}
    for folder, manifest in checkpoints.items():
        is_link = isinstance(folder, Path) and folder.is_symlink()
        if folder not in kept and manifest.iteration not in pinned and not is_link:
            attempts, is_all_ours = attempts_in(folder)
            if is_all_ours:
                delete(folder, attempts | {manifest.data})
