"""Checkpoint folders: their names, and listing, committing and deleting them.

Nothing is renamed, as a store cannot do that atomically. Each attempt at a save
writes to a subfolder of its own, and the checkpoint exists once the manifest names that subfolder.
While files are written or deleted, a marker beside the folder says so. That tells the leftovers of
a killed job, which are swept, from a checkpoint that has lost its manifest, which is reported.
"""

from __future__ import annotations

import pickle
import re
import secrets
import shutil
from collections.abc import Callable, Collection, Iterator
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
from corehooks._storage import files
from corehooks._storage.files import Location
from corehooks._storage.urls import StoreError

STEP = re.compile(r"step-(\d{8,})")
_ATTEMPT = re.compile(r"data-[0-9a-f]{12}")
_MARKER = re.compile(rf"\.corehooks-partial-(step-\d{{8,}})-({_ATTEMPT.pattern})?(?:all)?")
_OUR_FILE = re.compile(r"rank-\d+\.pt|__\d+_\d+\.distcp|\.metadata")
_FORMAT_2_SCRATCH = re.compile(r"\.corehooks-(partial|deleted)-step-\d{8,}")
_RECENT = 4


class CheckpointError(RuntimeError):
    """A checkpoint could not be saved, is damaged, or does not fit the run."""


class Deleted(CheckpointError):
    """A checkpoint was deleted while it was being read."""


def folder_for(directory: Location, iteration: int) -> Location:
    return directory / f"step-{iteration:08d}"


def rank_file(rank: int) -> str:
    return f"rank-{rank}.pt"


def data_of(folder: Location, attempt: str) -> Location:
    """The folder of an attempt's files.

    Formats 1 and 2 have no attempts, and keep their files in the checkpoint's folder.
    """
    return folder / attempt if attempt else folder


def _marker_for(folder: Location, attempt: str) -> Location:
    return folder.with_name(f".corehooks-partial-{folder.name}-{attempt or 'all'}")


def checkpoints_in(directory: Location, names: Collection[str] | None = None) -> list[Location]:
    """The checkpoints in a directory, oldest first.

    Damaged checkpoints count. Checkpoints that are being written or deleted do not.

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
    """Whether the folder is a checkpoint, whole or damaged."""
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
    if STEP.fullmatch(folder.name) and not is_checkpoint(folder):
        return Deleted(f"{folder} was deleted while it was read, as keep_last does. Try again.")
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
    """The folder's manifest, or None if it is absent or cut short.

    A failure to read it is raised, as it proves neither.
    """
    try:
        return parse((folder / MANIFEST).read_bytes())
    except NewerFormat as newer:
        return newer
    except (FileNotFoundError, NotADirectoryError, BadManifest):
        return None


def new_attempt() -> str:
    return f"data-{secrets.token_hex(6)}"


def mark(folder: Location, attempt: str) -> None:
    """Marks an attempt's files as leftovers, which they are unless the manifest names them."""
    _marker_for(folder, attempt).write()
    folder.parent.sync()


def unmark(folder: Location, attempt: str) -> None:
    _marker_for(folder, attempt).unlink(missing_ok=True)


def commit(folder: Location, manifest: Manifest, check_claim: Callable[[], object]) -> None:
    """Makes the attempt, which every rank has finished, the checkpoint.

    The first try replaces nothing, since it may land after a newer job's.
    """
    data_of(folder, manifest.data).sync()
    try:
        (folder / MANIFEST).create(manifest.encoded())
    except OSError:
        # Only the answer was lost, or another attempt is there, or the store has no conditions.
        if (other := _whole_manifest(folder)) != manifest:
            check_claim()
            if isinstance(other, Manifest):
                mark(folder, other.data)
            (folder / MANIFEST).write([manifest.encoded()])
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


def sweep(directory: Location, names: Collection[str], before: int | None = None) -> None:
    """Removes what killed saves and deletions left among `names`, a listing of the directory.

    Where another job may be at work, pass the iteration of a whole checkpoint as `before`. What is
    left of earlier steps can then never be needed, whatever requests are still on their way.
    """
    for name in names:
        if found := _MARKER.fullmatch(name):
            if before is None or _iteration_of(found[1]) < before:
                clear(directory / found[1], found[2] or "")
        elif before is None and name.startswith(files.PROBE):
            (directory / name).unlink(missing_ok=True)
        elif before is None and _FORMAT_2_SCRATCH.fullmatch(name) and isinstance(directory, Path):
            shutil.rmtree(directory / name, ignore_errors=True)


def _iteration_of(name: str) -> int:
    return int(name.removeprefix("step-"))


def clear(folder: Location, attempt: str) -> None:
    """Removes a marked attempt, or just its marker if it was committed."""

    def is_committed(manifest: object) -> bool:
        return isinstance(manifest, Manifest) and manifest.data == attempt

    manifest = _whole_manifest(folder)
    if isinstance(manifest, NewerFormat):
        return
    if not is_committed(manifest):
        delete_our_files(data_of(folder, attempt))
        manifest = _whole_manifest(folder)
        # It was cut short, or an older job has committed those files in the meantime.
        if (manifest is None and (folder / MANIFEST).exists()) or is_committed(manifest):
            (folder / MANIFEST).unlink(missing_ok=True)
        with suppress(OSError):
            folder.rmdir()
    unmark(folder, attempt)


def delete_our_files(data: Location) -> None:
    def listed() -> list[str]:
        return [name for name in data.sizes() if _OUR_FILE.fullmatch(name)]

    if names := listed():
        data.unlink_all(names)
        if names := listed():  # s3fs does not report the files that a bulk request was refused.
            raise StoreError(f"{data / names[0]} could not be deleted")
    with suppress(OSError):
        data.rmdir()


def delete(folder: Location, attempts: Collection[str]) -> None:
    """Deletes a checkpoint. The manifest goes first, so that a kill leaves no half of one."""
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
    checkpoints: list[Location],
    known: dict[Location, Manifest | None],
    keep_last: int | None,
    pinned: Collection[int],
) -> None:
    """Deletes the checkpoints that the last one makes outdated, unless they hold a user's files.

    `known` has the manifests that were read, and gains more. Only a recent checkpoint can be
    ephemeral, or one that such a one has pinned, so the others are read only to be deleted.
    """

    def read(folder: Location) -> Manifest | None:
        if folder not in known:
            known[folder] = None
            with suppress(PermissionError):
                found = _whole_manifest(folder)
                known[folder] = found if isinstance(found, Manifest) else None
        return known[folder]

    recent = filter(None, map(read, checkpoints[-_RECENT:]))
    were_pinned = {iteration for manifest in recent for iteration in manifest.pinned}
    for folder in checkpoints:
        iteration = _iteration_of(folder.name)
        # One that is still pinned stays, but must not use up keep_last if it is ephemeral.
        if iteration in were_pinned and (keep_last or iteration not in pinned):
            read(folder)
    passing = {folder for folder, manifest in known.items() if not manifest or manifest.ephemeral}
    lasting = [folder for folder in checkpoints if folder not in passing]
    kept = {*lasting[-(keep_last or 0) :], *checkpoints[-1:]}
    for folder in checkpoints:
        if folder in kept or _iteration_of(folder.name) in pinned:
            continue
        if not (isinstance(folder, Path) and folder.is_symlink()) and (manifest := read(folder)):
            attempts, is_all_ours = attempts_in(folder)
            if is_all_ours:
                delete(folder, attempts | {manifest.data})
                del known[folder]
