"""Keeps pinned checkpoints out of reach of a trainer's own rotation, and remembers the best."""

from __future__ import annotations

import json
import os
import secrets
import shutil
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Literal

from corehooks._storage.files import Location, location
from corehooks._storage.local import LocalPath
from corehooks._storage.urls import Url
from corehooks._torch import collectives
from corehooks.core import _checks
from corehooks.run._protocols import RanksCheckpoints
from corehooks.run.group import CallbackGroup

_FOLDER, _RECORD, _VERSION = "pinned", "best.json", 1

Keeping = Literal["copy", "link", "in place"]
"""How a pinned checkpoint outlasts the trainer's later saves.

It needs a copy if the trainer may write into its files again, and hard links if the trainer may
only delete them.
"""


class Pins:
    """Copies each pinned checkpoint into `pinned/<token>`, beside the trainer's checkpoints.

    Most trainers save before they validate, so a checkpoint may not know that it is the best.
    A record in that folder does.
    """

    def __init__(self, group: CallbackGroup, keeping: Keeping) -> None:
        self._run, self._group, self._keeping = group.run, group, keeping
        self.token: str | None = None
        """Tells runs apart that share a folder. It lasts through resumes."""
        self.spare: dict[int, Location] = {}
        """Checkpoints that were saved only to be pinned, and that no rotation knows of."""
        self._ever_pinned: set[int] = set()
        self._last_save: tuple[int, Location] | None = None
        self._kept_in_this_step: Location | None = None  # Kept since the last step.

    def start(self, iteration: int) -> None:
        """Prepares to keep the pinned checkpoints of a run that starts, which is a collective."""
        if iteration == 0:  # Another fit, whose predecessor's files are not its own.
            self.token, self.spare, self._ever_pinned, self._last_save = None, {}, set(), None
        self.token = collectives.gather(self._run, self.token or secrets.token_hex(4))[0]

    def restore(self, state: Mapping[str, Any], iteration: int, path: object) -> None:
        """Restores the pins on a resume, after the callbacks have loaded their state."""
        self.token, self._last_save = state.get("run"), None
        if (
            self.token is None
            or path is None
            or (checkpoint := self._location_of(str(path))) is None
        ):
            return
        record = self._pinned_folder(_trainers_folder(checkpoint)) / _RECORD
        known: dict[str, Any] = {"version": _VERSION, "iteration": -1, "callbacks": {}}
        if record.exists():
            known = json.loads(record.read_text(encoding="utf-8"))
        _checks.state_version(str(record), known, _VERSION)
        if self._keeping == "in place" and known["iteration"] > iteration:
            return  # It was written ahead of a save that may never have finished.
        for name, best in self._ranking_callbacks().items():
            # The job may have ended between a save and its record.
            if any(at > known["iteration"] for at in best.ranked_iterations()):
                self._last_save = iteration, checkpoint
            elif name in known["callbacks"]:
                best.load_state_dict(known["callbacks"][name])

    def place_for(self, folder: Location, iteration: int, suffix: str = "") -> Location:
        return self._pinned_folder(folder) / f"step-{iteration}{suffix}"

    def saved(self, iteration: int, path: str) -> str:
        """Takes note of a finished save. Returns the path at which the checkpoint will last."""
        if (checkpoint := self._location_of(path)) is not None:
            self._last_save = iteration, checkpoint
            return self.keep() or path
        self._last_save = None
        for best in self._ranking_callbacks().values():
            best.checkpoint_moved(iteration, path)
        return path

    def note_pinned(self) -> None:
        """Notes which iterations are pinned, after each step.

        Only what has been pinned in this run is ever deleted.
        """
        self._ever_pinned, self._kept_in_this_step = self._ever_pinned | self._run.kept, None

    def keep(self) -> str | None:
        """Keeps the pinned checkpoints, also one that was saved just before it was pinned."""
        self._ever_pinned |= self._run.kept
        if self._last_save is None or self._last_save[0] not in self._run.kept:
            return None
        (iteration, path), self._last_save = self._last_save, None
        folder = _trainers_folder(path)
        in_place = self._keeping == "in place"
        kept = path if in_place else self.place_for(folder, iteration, path.suffix)
        for best in self._ranking_callbacks().values():
            best.checkpoint_moved(iteration, kept.address)
        states = {name: best.saved_ranking() for name, best in self._ranking_callbacks().items()}
        if self._run.rank == 0:
            if kept not in (path, self._kept_in_this_step):
                _replace(kept, path, _link if self._keeping == "link" else shutil.copy2)
            self._kept_in_this_step = kept
            with (self._pinned_folder(folder) / _RECORD).replacing() as partial:
                record = {"version": _VERSION, "iteration": iteration, "callbacks": states}
                partial.write_text(json.dumps(record), encoding="utf-8")
            # Only now that a better one is safe.
            for beaten in self._ever_pinned - self._run.kept:
                _remove(self.place_for(folder, beaten, path.suffix))
                if beaten in self.spare:
                    _remove(self.spare.pop(beaten))
        return kept.address

    def _location_of(self, path: str) -> Location | None:
        """The checkpoint's location, or None in a store that only the trainer can reach."""
        if "://" not in path:
            return LocalPath(path)
        return location("The checkpoint", path) if self._run.loop.saves else None

    def _pinned_folder(self, folder: Location) -> Location:
        return folder / _FOLDER / str(self.token)

    def _ranking_callbacks(self) -> dict[str, RanksCheckpoints]:
        members = self._group.items()
        return {name: each for name, each in members if isinstance(each, RanksCheckpoints)}


def _trainers_folder(checkpoint: Location) -> Location:
    """The trainer's own folder of checkpoints."""
    above = checkpoint.parent.parent
    return above.parent if above.name == _FOLDER else checkpoint.parent


def _replace(target: Location, source: Any, copy_file: Callable[[Any, Any], object]) -> None:
    if isinstance(target, Url):  # A store replaces a file at once.
        source.copy_to(target)
        return
    target.parent.mkdir(parents=True, exist_ok=True)
    partial = target.with_name(f".{target.name}.partial")
    _remove(partial)
    if source.is_dir():
        shutil.copytree(source, partial, copy_function=copy_file)
    else:
        copy_file(source, partial)
    _remove(target)
    partial.rename(target)


def _link(source: str | Path, target: str | Path) -> None:
    try:
        os.link(source, target)
    except OSError:  # This file system has no hard links.
        shutil.copy2(source, target)


def _remove(path: Location) -> None:
    if not path.is_dir():
        path.unlink(missing_ok=True)
    elif isinstance(path, Path):
        shutil.rmtree(path)
    else:
        for name in path.sizes():
            _remove(path / name)
        path.rmdir()
