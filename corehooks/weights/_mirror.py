"""Another network that holds an average: once, or from then on."""

from __future__ import annotations

import copy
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
        self._sharded: list[nn.Module] = []
        self._hook: Any = None

    def link(self, values: Mapping[str, tuple[Slot, Tensor]], check: Callable[[], None]) -> None:
        """`check` runs before each of its forward passes."""
        inventory = Inventory(_modules.unwrap(self.network))
        self._copied, self._sharded = [], inventory.sharded_modules
        if self._hook is None:
            self._hook = self.network.register_forward_pre_hook(_Check(check), prepend=True)
        for slot in inventory.slots:
            if found := next((values[name] for name in slot.names if name in values), None):
                self._link(slot, *found)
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
        sources = [live.tensor if value is None else value for _, live, value in self._copied]
        write([slot.tensor for slot, _, _ in self._copied], sources)

    @property
    def has_copies(self) -> bool:
        return bool(self._copied or self._sharded)

    def buffers(self) -> dict[str, Tensor]:
        slots = Inventory(_modules.unwrap(self.network)).slots
        return {slot.names[0]: slot.tensor.detach() for slot in slots if slot.is_buffer}

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_copied": [], "_sharded": [], "_hook": None}

    def _link(self, slot: Slot, live: Slot, value: Tensor) -> None:
        tensor, model = slot.tensor, live.tensor
        if tensor is model:
            return
        like = model if self.is_ours else tensor
        kind = like.dtype, like.device
        plain = all(has_memory(each) for each in (tensor, value))
        if plain and not slot.is_buffer and kind == (value.dtype, value.device):
            tensor.data = value.detach()
            return
        if plain and (
            kind != (tensor.dtype, tensor.device)
            or tensor.shape != value.shape
            or not slot.is_buffer
        ):
            # New memory, as it may have been a view until now.
            start = tensor if slot.is_buffer and tensor.shape == value.shape else value
            with torch.inference_mode(False):
                tensor.data = start.detach().to(like.device, like.dtype, copy=True)
        if not (slot.is_buffer and self.own_buffers):
            self._copied.append((slot, live, None if value is model else value))


class _Check:
    """A copy of the network belongs to no EMA, and must not take one along."""

    def __init__(self, check: Callable[[], None] | None = None) -> None:
        self._check = check

    def __call__(self, module: nn.Module, arguments: object) -> None:
        if self._check is not None and not torch.compiler.is_compiling():
            self._check()

    def __reduce__(self) -> tuple[Any, ...]:
        return _Check, ()


def copy_without_weights(model: nn.Module) -> nn.Module:
    """Each parameter is a view of the model's, until a Mirror links it."""
    if _modules.fsdp_modules(model) or any(map(is_dtensor, model.parameters())):
        raise TypeError(
            "A sharded model cannot be copied. Build and shard a second one, and pass it as into=."
        )
    memo = {id(each): nn.Parameter(each.detach(), False) for each in model.parameters()}
    try:
        return copy.deepcopy(model, memo)
    except (TypeError, RuntimeError, AttributeError) as error:
        raise TypeError(
            f"The model cannot be copied ({error}). Build a second one, and pass it as into=."
        ) from error
