"""The base of built-ins that use their Run."""

from __future__ import annotations

from corehooks.run.run import Run


class Attached:
    def __init__(self) -> None:
        self._run = Run()  # Serves until a group hands over its own.

    def on_attach(self, run: Run) -> None:
        self._run = run
