"""Another network that holds an average: once, or from then on."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from corehooks import _checks, _modules
from corehooks._tensors import has_memory, is_dtensor, local, placement, shard_for
from corehooks.ops._pass import Pass
from corehooks.ops._reference import COPY
from corehooks.weights._inventory import Inventory, Slot
from corehooks.weights._shadow import Shadow


def values_by_name(
    slots: Sequence[Slot], shadows: Sequence[Shadow], index: int
) -> dict[str, tuple[Slot, Tensor]]:
    """The model's own tensor stands in where there is no average."""
    averages = {shadow.slot: shadow.value(index) for shadow in shadows}
    return {name: (slot, averages.get(slot, slot.tensor)) for slot in slots for name in slot.names}


def check_alike(network: nn.Module, values: Mapping[str, tuple[Slot, Tensor]]) -> list[Slot]:
    slots = Inventory(_modules.unwrap(network)).slots
    theirs = {name: slot.tensor for slot in slots for name in slot.names}
    if any(
        not s.is_buffer and s.tensor is values[s.names[0]][0].tensor
        for s in slots
        if s.names[0] in values and s.tensor.requires_grad
    ):
        raise ValueError("That network shares trained parameters with the model. Give it its own.")
    problems = {
        "Not in the network": [name for name in values if name not in theirs],
        "Not in the model": [name for name in theirs if name not in values],
        "Tied only in the network": [
            s.names[0] for s in slots if len({values[n][0] for n in s.names if n in values}) > 1
        ],
        "Of another shape": [
            name
            for name in theirs
            if name in values and theirs[name].shape != values[name][1].shape
        ],
    }
    _checks.refuse_mismatches("That network is not like the model; nothing was written.", problems)
    return slots


@torch.no_grad()
def write(targets: list[Tensor], sources: list[Tensor]) -> None:
    shards = [
        local(s) if placement(s) == placement(t) else shard_for(s, t)
        for s, t in zip(sources, targets, strict=True)
    ]
    lives = list(map(local, targets))
    reading = Pass(COPY, [shards, lives])
    others = range(len(lives)) if reading.doubtful else reading.others
    for _ in () if reading.doubtful else reading.launches([], skip=0):
        pass
    for row in others:
        lives[row].copy_(shards[row])
    torch.autograd.graph.increment_version(list(filter(is_dtensor, targets)))
    # Autocast keeps its casts of the weights, whatever their version counters say.
    torch.clear_autocast_cache()


class Mirror:
    """Its parameters are views of the average if they can be, or else written at each update."""

    def __init__(self, network: nn.Module, index: int, *, own_buffers: bool, is_ours: bool) -> None:
        self.network, self.index = network, index
        self.own_buffers, self.is_ours = own_buffers, is_ours
        self._copied: list[tuple[Slot, Slot, Tensor | None]] = []
        self._views: list[tuple[Slot, Slot, Tensor]] = []
        self._kinds: list[tuple[Slot, tuple[torch.dtype, torch.device]]] = []
        self._follows_casts = is_ours  # Those of the model, until the user casts this one.
        self._sharded: list[nn.Module] = []
        self._hook: Any = None

    def link(
        self, model: nn.Module, values: Mapping[str, tuple[Slot, Tensor]], check: Callable[[], None]
    ) -> None:
        """`check` runs before each of its forward passes."""
        inventory = Inventory(_modules.unwrap(self.network))
        self._note_casts()
        self._copied, self._views, self._sharded = [], [], inventory.sharded_modules
        if self._follows_casts:
            _convert_transient_buffers(self.network, model)
        if self._hook is None:
            self._hook = self.network.register_forward_pre_hook(_Check(check), prepend=True)
        for slot in inventory.slots:
            if found := next((values[name] for name in slot.names if name in values), None):
                self._link(slot, *found)
        self._kinds = [(s, _kind(s.tensor)) for s in inventory.slots if not s.is_buffer]
        known = {name for slot in inventory.slots for name in slot.names}
        if new := [
            name
            for name, (slot, _) in values.items()
            if name not in known and slot.tensor.requires_grad
        ]:
            warnings.warn(
                f"The network of ema.module() lacks {_checks.some_of(new)}, which the model has "
                "gained since. Make another with into=.",
                RuntimeWarning,
                stacklevel=2,
            )
        self.refresh()

    def refresh(self) -> None:
        for module in self._sharded:
            module.reshard()  # type: ignore[operator]
        # A cast or a move of this network has given its parameters memory of their own.
        if any(slot.tensor.data_ptr() != value.data_ptr() for slot, _, value in self._views):
            self._note_casts()
            views, self._views = self._views, []
            for view in views:
                self._link(*view)
        if self._copied:
            sources = [live.tensor if value is None else value for _, live, value in self._copied]
            write([slot.tensor for slot, _, _ in self._copied], sources)

    def buffers(self) -> dict[str, Tensor]:
        slots = Inventory(_modules.unwrap(self.network)).slots
        return {slot.names[0]: slot.tensor.detach() for slot in slots if slot.is_buffer}

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_copied": [], "_views": [], "_sharded": [], "_hook": None}

    def _note_casts(self) -> None:
        self._follows_casts &= all(_kind(slot.tensor) == kind for slot, kind in self._kinds)

    def _link(self, slot: Slot, live: Slot, value: Tensor) -> None:
        tensor, model = slot.tensor, live.tensor
        if tensor is model:
            return
        like = model if self._follows_casts else tensor
        kind = _kind(like)
        plain = all(has_memory(each) for each in (tensor, value))
        if plain and not slot.is_buffer and kind == _kind(value):
            tensor.data = value.detach()
            self._views.append((slot, live, value))
            return
        if plain and (kind != _kind(tensor) or tensor.shape != value.shape or not slot.is_buffer):
            # New memory, as it may have been a view until now.
            start = tensor if slot.is_buffer and tensor.shape == value.shape else value
            with torch.inference_mode(False):
                tensor.data = start.detach().to(like.device, like.dtype, copy=True)
        if not (slot.is_buffer and self.own_buffers):
            self._copied.append((slot, live, None if value is model else value))


def _kind(tensor: Tensor) -> tuple[torch.dtype, torch.device]:
    return tensor.dtype, tensor.device


def _convert_transient_buffers(network: nn.Module, model: nn.Module) -> None:
    """Non-persistent ones, such as rotary tables, which are in no inventory."""
    theirs = dict(_modules.named_modules(model))
    for prefix, module in _modules.named_modules(network):
        for name in module._non_persistent_buffers_set:
            ours, live = getattr(module, name, None), getattr(theirs.get(prefix), name, None)
            if isinstance(ours, Tensor) and isinstance(live, Tensor) and _kind(ours) != _kind(live):
                with torch.inference_mode(False):
                    setattr(module, name, live.detach().clone())


class _Check:
    """A copy of the network belongs to no EMA, and must not take one along."""

    def __init__(self, check: Callable[[], None] | None = None) -> None:
        self._check = check

    def __call__(self, module: nn.Module, arguments: object) -> None:
        if self._check is not None and not torch.compiler.is_compiling():
            self._check()

    def __reduce__(self) -> tuple[Any, ...]:
        return _Check, ()
