"""Metrics in a file, with no service."""

from __future__ import annotations

import json
import math
import os
import warnings
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from corehooks._storage.files import check_writable, local_path
from corehooks._storage.local import LocalPath
from corehooks.callbacks._attached import Attached


class JSONLLoggerCallback(Attached):
    """Appends one JSON object a line to `path`, on rank 0.

    JSON has no NaN or infinity, so those are written as "NaN", "Infinity" and "-Infinity". When
    training starts, rows of steps that will be run again move to `<path>.abandoned`.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        super().__init__()
        self._path = local_path("path", path)
        if self._path.is_dir():
            raise ValueError(f"{self._path} is a folder. Name a file in it, such as metrics.jsonl.")

    def on_train_start(self, model: Any, iteration: int = 0) -> None:
        if self._run.rank != 0:
            return
        check_writable("JSONLLoggerCallback's path", LocalPath(self._path.parent))
        self._append(self._path, b"")

        def stays(line: bytes) -> bool:
            return bool(iteration) and _iteration_of(line) <= iteration

        # A line at a time, as a long run's log may not fit in memory.
        with self._path.open("rb") as file:
            if all(line.endswith(b"\n") and stays(line) for line in file):
                return
        abandoned = self._path.with_name(f"{self._path.name}.abandoned")
        with LocalPath(self._path.resolve()).replacing() as partial, ExitStack() as files:
            kept, moved = files.enter_context(partial.open("wb")), None
            for line in filter(bytes.strip, files.enter_context(self._path.open("rb"))):
                if not (keep := stays(line)) and moved is None:
                    moved = files.enter_context(abandoned.open("ab"))
                (kept if keep or moved is None else moved).write(line.rstrip(b"\r\n") + b"\n")

    def on_log_metrics(self, metrics: dict[str, float], iteration: int = 0) -> None:
        if self._run.rank != 0:
            return
        row = {"iteration": iteration} | {
            k: _storable(v) for k, v in metrics.items() if k != "iteration"
        }
        try:
            self._append(self._path, json.dumps(row, allow_nan=False).encode() + b"\n")
        except OSError as error:
            warnings.warn(
                f"Metrics could not be written, and training goes on: {error}", stacklevel=1
            )

    @staticmethod
    def _append(path: Path, content: bytes) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("ab", buffering=0) as file:
            size = file.tell()
            if file.write(content) != len(content):
                file.truncate(size)  # Half a row would spoil the next one too.
                raise OSError(f"the disk of {path} is full")


def _iteration_of(line: bytes) -> float:
    try:
        return float(json.loads(line)["iteration"])
    except (ValueError, KeyError, TypeError):  # Torn by a kill, or not ours.
        return math.inf


def _storable(value: Any) -> object:
    if isinstance(value, str | int | None):
        return value
    try:
        number = float(value)
    except (TypeError, ValueError, RuntimeError):
        return str(value)
    return number if math.isfinite(number) else json.dumps(number)
