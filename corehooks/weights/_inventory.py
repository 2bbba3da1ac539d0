"""A model's tensors by name, and a cheap way to tell that they have changed."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any

from torch import Tensor, nn

from corehooks import _checks, _modules
from corehooks._tensors import Layouts


@dataclass(eq=False)
class Slot:
    """A parameter or persistent buffer, with every place that holds it."""

    names: list[str]
    places: list[tuple[dict[str, Any], str]]
    is_buffer: bool

    @property
    def tensor(self) -> Tensor:
        # Looked up each time, because a forward pass may rebind a buffer.
        holder, key = self.places[0]
        tensor: Tensor = holder[key]
        return tensor


class Inventory:
    def __init__(self, model: nn.Module) -> None:
        _modules.check_model(model)
        _modules.reshard(model)
        modules = list(_modules.named_modules(model))
        slots: dict[object, Slot] = {}
        unset_buffers: list[tuple[dict[str, Any], str]] = []
        for prefix, module in modules:
            holders: tuple[dict[str, Any], ...] = (module._parameters, module._buffers)
            for holder in holders:
                is_buffer = holder is module._buffers
                for key, tensor in holder.items():
                    if is_buffer and key in module._non_persistent_buffers_set:
                        continue
                    if tensor is None:
                        unset_buffers += [(holder, key)] * is_buffer
                        continue
                    if nn.parameter.is_lazy(tensor):
                        raise ValueError(
                            f"{prefix}{key} is not initialised yet. Run one forward pass first."
                        )
                    # One tensor may be the initial value of two buffers that part ways later.
                    identity = (id(holder), key) if is_buffer else id(tensor)
                    slot = slots.setdefault(identity, Slot([], [], is_buffer))
                    slot.names.append(prefix + key)
                    slot.places.append((holder, key))
        self.slots = list(slots.values())

        # All that follows lets `unchanged` run at C speed: it is called on every update.
        parts = [module for _, module in modules]
        dicts = [each for p in parts for each in (p._modules, p._parameters, p._buffers)]
        self._empty = [each for each in dicts if not each]
        self._children = [part._modules for part in parts if part._modules]
        self._known_children = [children.copy() for children in self._children]
        self._filled = [
            each for part in parts for each in (part._parameters, part._buffers) if each
        ]
        self._entries = sum(map(len, self._filled))
        # Each place with what must still be there: a parameter, or None for an unset buffer.
        places = [(p._parameters, key) for p in parts for key in p._parameters] + unset_buffers
        self._holders, self._keys = [holder for holder, _ in places], [key for _, key in places]
        self._known = list(map(dict.get, self._holders, self._keys))
        self._parameters = [slot.tensor for slot in self.slots if not slot.is_buffer]
        buffer_places = [slot.places[0] for slot in self.slots if slot.is_buffer]
        self._buffer_holders = [holder for holder, _ in buffer_places]
        self._buffer_keys = [key for _, key in buffer_places]
        self._layouts = Layouts(self._parameters + self._buffers())

    def unchanged(self) -> bool:
        """Whether all tensors are where and how they were, their values and addresses aside."""
        return (
            not any(self._empty)
            and self._children == self._known_children
            and sum(map(len, self._filled)) == self._entries
            and all(map(operator.is_, map(dict.get, self._holders, self._keys), self._known))
            and self._layouts.match(self._parameters + self._buffers())
        )

    def _buffers(self) -> list[Any]:
        return list(map(dict.get, self._buffer_holders, self._buffer_keys))


def matches(slot: Slot, patterns: Sequence[str]) -> bool:
    """A pattern is a tensor's name, a module's name, or either with shell wildcards."""
    return any(
        fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}.*")
        for pattern in patterns
        for name in slot.names
    )


def check_patterns(slots: Sequence[Slot], patterns: Sequence[str]) -> None:
    for pattern in patterns:
        if not any(matches(slot, [pattern]) for slot in slots):
            suggestion = _checks.nearest(pattern, (name for slot in slots for name in slot.names))
            raise ValueError(
                f"exclude has {pattern!r}, which names nothing in the model.{suggestion}"
            )
