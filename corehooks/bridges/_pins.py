"""Keeps pinned checkpoints out of reach of a trainer's own rotation."""

from __future__ import annotations

import os
import shutil
from pathlib import Path

from corehooks.core.run import Run


class Pins:
    """A pinned checkpoint goes into a folder `pinned` too: a folder by hard links, where it can."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self._seen: set[int] = set()
        self._last: tuple[int, Path] | None = None
        self._fresh: Path | None = None  # Kept since the last step.

    @staticmethod
    def place_for(folder: Path, iteration: int, suffix: str = "") -> Path:
        return folder / "pinned" / f"step-{iteration}{suffix}"

    def saved(self, iteration: int, path: str) -> str:
        """Returns the name under which that checkpoint will last."""
        self._last = (iteration, Path(path)) if "://" not in path else None
        return self.keep() or path

    def note(self) -> None:
        """After each step. Only what has been pinned in this run is ever deleted."""
        self._seen, self._fresh = self._seen | self._run.pinned, None

    def keep(self) -> str | None:
        """Also for a checkpoint that was saved just before it was pinned."""
        self._seen |= self._run.pinned
        if self._last is None or self._last[0] not in self._run.pinned:
            return None
        (iteration, path), self._last = self._last, None
        folder = path.parent.parent if path.parent.name == "pinned" else path.parent
        kept = self.place_for(folder, iteration, path.suffix)
        if self._run.rank == 0:
            if kept not in (path, self._fresh):
                _replace(kept, path)
            self._fresh = kept
            # Only now that a better one is safe.
            for beaten in self._seen - self._run.pinned:
                _remove(self.place_for(folder, beaten, path.suffix))
        return str(kept)


def _replace(target: Path, source: Path) -> None:
    partial = target.with_name(f".{target.name}.partial")
    target.parent.mkdir(exist_ok=True)
    _remove(partial)
    if source.is_dir():
        shutil.copytree(source, partial, copy_function=_link)
    else:  # No link: a later save may write into the same file, as into Lightning's last.ckpt.
        shutil.copy2(source, partial)
    _remove(target)
    partial.rename(target)


def _link(source: str | Path, target: str | Path) -> None:
    try:
        os.link(source, target)
    except OSError:  # This file system has no hard links.
        shutil.copy2(source, target)


def _remove(path: Path) -> None:
    shutil.rmtree(path) if path.is_dir() else path.unlink(missing_ok=True)
