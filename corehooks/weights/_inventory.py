"""A model's tensors by name, and a cheap way to tell that they have changed."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any

from torch import Tensor, nn
from torch.nn.utils.parametrizations import _SpectralNorm
from torch.nn.utils.spectral_norm import SpectralNorm

from corehooks import _checks, _modules
from corehooks.weights._watch import Watch

_requires_grad = operator.attrgetter("requires_grad")
layout = operator.attrgetter("dtype", "device", "shape")


@dataclass(eq=False)
class Slot:
    """A parameter or persistent buffer, with every place that holds it."""

    names: list[str]
    places: list[tuple[dict[str, Any], str]]
    is_buffer: bool
    is_direction: bool = False
    """A unit vector of spectral norm. An average of those is shorter, and the weights explode."""

    @property
    def tensor(self) -> Tensor:
        # Looked up each time, because a forward pass may rebind a buffer.
        holder, key = self.places[0]
        tensor: Tensor = holder[key]
        return tensor


class Inventory:
    def __init__(self, model: nn.Module, exclude: Sequence[str] = ()) -> None:
        _modules.check_model(model)
        _modules.reshard(model)
        modules = list(_modules.named_modules(model))
        slots: dict[object, Slot] = {}
        for prefix, module in modules:
            holders: tuple[dict[str, Any], ...] = (module._parameters, module._buffers)
            for holder in holders:
                is_buffer = holder is module._buffers
                for key, tensor in holder.items():
                    if tensor is None or (is_buffer and key in module._non_persistent_buffers_set):
                        continue
                    if nn.parameter.is_lazy(tensor):
                        raise ValueError(
                            f"{prefix}{key} is not initialised yet. Run one forward pass first."
                        )
                    if hasattr(tensor, "ds_tensor"):
                        raise TypeError(
                            f"DeepSpeed ZeRO-3 has taken {prefix}{key} out of the model, so there "
                            "is nothing to average. Use ZeRO stage 1 or 2, or FSDP2."
                        )
                    # One tensor may be the initial value of two buffers that part ways later.
                    identity = (id(holder), key) if is_buffer else id(tensor)
                    slot = slots.setdefault(
                        identity, Slot([], [], is_buffer, _is_direction(module, key))
                    )
                    slot.names.append(prefix + key)
                    slot.places.append((holder, key))
        self.slots = list(slots.values())
        self.included = [slot for slot in self.slots if not matches(slot, exclude)]
        self.sharded_modules = _modules.fsdp_modules(model)

        parts = [module for _, module in modules]
        self._buffer_dicts = [part._buffers for part in parts if len(part._buffers)]
        self._watch = Watch(
            [each for part in parts for each in (part._modules, part._parameters)]
            + [part._buffers for part in parts if not len(part._buffers)]
        )
        self._transient = [part._non_persistent_buffers_set for part in parts if len(part._buffers)]
        self._buffers = self._describe_buffers()
        self._parameters = [slot.tensor for slot in self.included if not slot.is_buffer]
        self._frozen = [each for each in self._parameters if not each.requires_grad]
        self._layouts = list(map(layout, self._parameters)), list(map(set, self._transient))

    def unchanged(self) -> bool:
        """Whether the model has the same parameters and buffers' names, and none has thawed."""
        return (
            self._watch.unchanged()
            and self._describe_buffers() == self._buffers
            and not any(map(_requires_grad, self._frozen))
        )

    def laid_out_as_it_was(self, trust_parameters: bool) -> bool:
        """What an update need not know: it reads masters in the place of their parameters."""
        return self._transient == self._layouts[1] and (
            trust_parameters or list(map(layout, self._parameters)) == self._layouts[0]
        )

    def _describe_buffers(self) -> list[tuple[str, type]]:
        # A forward pass may rebind these.
        return [(key, type(value)) for each in self._buffer_dicts for key, value in each.items()]


def _is_direction(module: nn.Module, key: str) -> bool:
    if isinstance(module, _SpectralNorm):
        return key in ("_u", "_v")
    return key.endswith(("_u", "_v")) and any(
        isinstance(hook, SpectralNorm) and key[:-2] == hook.name
        for hook in module._forward_pre_hooks.values()
    )


def matches(slot: Slot, patterns: Sequence[str]) -> bool:
    """A pattern is a tensor's name, a module's name, or either with shell wildcards."""
    return any(
        fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}.*")
        for pattern in patterns
        for name in slot.names
    )


def check_patterns(model: nn.Module, patterns: Sequence[str]) -> None:
    slots = Inventory(model).slots
    for pattern in patterns:
        if not any(matches(slot, [pattern]) for slot in slots):
            suggestion = _checks.nearest(pattern, (name for slot in slots for name in slot.names))
            raise ValueError(
                f"exclude has {pattern!r}, which names nothing in the model.{suggestion}"
            )
