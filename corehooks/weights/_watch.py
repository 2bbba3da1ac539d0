"""Tells whether many dicts still hold the very same objects, with no Python code for each."""

from __future__ import annotations

import operator
from typing import Any

from corehooks.ops import _native


class Watch:
    def __init__(self, dicts: list[Any]) -> None:
        self._dicts, self._engine = dicts, _native.engine()
        entries = [(each, key, value) for each in dicts for key, value in each.items()]
        # Also kept so that no other object can take the identity of one.
        self._holders, self._keys, self._values = (
            zip(*entries, strict=True) if entries else [()] * 3
        )
        self._identities = self._engine and self._engine.identities(dicts)
        self._empty = [each for each in dicts if not len(each)]
        self._filled = [each for each in dicts if len(each)]

    def unchanged(self) -> bool:
        if self._engine and self._identities:
            return bool(self._engine.identities(self._dicts) == self._identities)
        if any(self._empty) or sum(map(len, self._filled)) != len(self._keys):
            return False
        try:
            values = map(operator.getitem, self._holders, self._keys)
            return all(map(operator.is_, values, self._values))
        except KeyError:
            return False
