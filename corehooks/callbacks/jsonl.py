"""Metrics in a file, with no service."""

from __future__ import annotations

import json
import math
import os
import warnings
from pathlib import Path
from typing import Any

from corehooks._files import replacing
from corehooks.callbacks._attached import Attached


class JSONLLoggerCallback(Attached):
    """Appends one JSON object a line to `path`, on rank 0.

    JSON has no NaN or infinity, so those are written as "NaN", "Infinity" and "-Infinity". When
    training starts, rows of steps that will be run again move to `<path>.abandoned`.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        super().__init__()
        self._path = Path(path).expanduser().absolute()
        if self._path.is_dir():
            raise ValueError(f"{self._path} is a folder. Name a file in it, such as metrics.jsonl.")

    def on_train_start(self, model: Any, iteration: int = 0) -> None:
        if self._run.rank != 0:
            return
        self._append(self._path, b"")  # A path that cannot be written fails now.
        content = self._path.read_bytes()
        kept: list[bytes] = []
        abandoned: list[bytes] = []
        for line in filter(bytes.strip, content.splitlines()):
            (kept if iteration and _iteration_of(line) <= iteration else abandoned).append(
                line + b"\n"
            )
        if abandoned:
            self._append(self._path.with_name(f"{self._path.name}.abandoned"), b"".join(abandoned))
        if (rest := b"".join(kept)) != content:
            with replacing(self._path.resolve()) as partial:
                partial.write_bytes(rest)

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
