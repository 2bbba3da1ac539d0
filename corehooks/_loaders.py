"""What the loop and the progress bar both ask of a data loader."""

from __future__ import annotations

from typing import Any


def length_of(loader: Any) -> int | None:
    """Its number of batches, if it has one. A DataLoader has `__len__` either way."""
    try:
        return len(loader)
    except (TypeError, NotImplementedError):
        return None
