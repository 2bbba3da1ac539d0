"""The networks that an EMA has handed out."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from corehooks import _checks
from corehooks.weights._copying import copy_without_weights, refuse_calls_into
from corehooks.weights._inventory import Slot
from corehooks.weights._mirror import (
    Mirror,
    check_alike,
    values_by_name,
    write,
)
from corehooks.weights._shadow import Shadow

Buffers = Mapping[str, Mapping[str, Tensor]]
"""By the index of the average, as text, and then by name."""


class Mirrors:
    def __init__(self) -> None:
        self.all: list[Mirror] = []
        self._waiting: dict[str, Mapping[str, Tensor]] = {}  # Loaded before their network was made.

    def find(self, index: int, into: nn.Module | None, own_buffers: bool) -> Mirror | None:
        for mirror in self.all:
            same = (mirror.index, mirror.own_buffers) == (index, own_buffers)
            if same and (mirror.is_ours if into is None else mirror.network is into):
                return mirror
            if mirror.network is into or (same and own_buffers):
                raise ValueError(
                    "A network can hold one average, and an average can have one network with "
                    "own_buffers. Repeat the earlier call to get that one."
                )
        return None

    def make(
        self,
        model: nn.Module,
        values: Mapping[str, tuple[Slot, Tensor]],
        index: int,
        into: nn.Module | None,
        own_buffers: bool,
        check: Callable[[], None],
    ) -> Mirror:
        if into is not None:
            check_alike(into, values)
        network = copy_without_weights(model) if into is None else into
        refuse_calls_into(model, network)
        mirror = Mirror(network, index, own_buffers=own_buffers, is_ours=into is None)
        if own_buffers:
            start = self._waiting.get(str(index)) or {n: value for n, (_, value) in values.items()}
            _write_buffers(mirror, start)
            self._waiting.pop(str(index), None)
        mirror.link(model, values, check)
        network.eval().requires_grad_(False)
        self.all.append(mirror)
        return mirror

    def link(
        self,
        model: nn.Module,
        slots: Sequence[Slot],
        shadows: Sequence[Shadow],
        check: Callable[[], None],
    ) -> None:
        for mirror in self.all:
            mirror.link(model, values_by_name(slots, shadows, mirror.index), check)

    def refresh(self, wait: Callable[[], None]) -> None:
        for mirror in self.all:
            wait()
            mirror.refresh()
            torch.clear_autocast_cache()

    def own_buffers(self) -> dict[str, Any]:
        return self._waiting | {str(m.index): m.buffers() for m in self.all if m.own_buffers}

    def check_buffers(self, saved: Buffers) -> None:
        for key, ours in self.own_buffers().items():
            wrong = [
                n
                for n, t in ours.items()
                if key in saved and getattr(saved[key].get(n), "shape", None) != t.shape
            ]
            problems = {"Missing, or of another shape": wrong}
            _checks.refuse_mismatches("The saved buffers do not fit ema.module().", problems)

    def load_buffers(self, saved: Buffers) -> None:
        self._waiting = {
            key: {n: t.clone() for n, t in each.items()} for key, each in saved.items()
        }
        for mirror in self.all:
            if mirror.own_buffers and str(mirror.index) in saved:
                _write_buffers(mirror, self._waiting.pop(str(mirror.index)))

    def replace_buffers(self, index: int, values: Mapping[str, Tensor]) -> None:
        """For an average that came from elsewhere, with whichever buffers it has."""
        self._waiting.pop(str(index), None)
        for mirror in self.all:
            if mirror.own_buffers and mirror.index == index:
                _write_buffers(mirror, {**mirror.buffers(), **values})


def _write_buffers(mirror: Mirror, values: Mapping[str, Tensor]) -> None:
    buffers = mirror.buffers()
    write(list(buffers.values()), [values[name] for name in buffers])
