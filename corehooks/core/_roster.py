"""Pickles from the second release name `Roster`. A group takes its contents over on loading."""

from __future__ import annotations

from typing import Any


class Roster:
    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if finish := vars(self).pop("finish_group", None):
            finish()
