"""The networks of `EMA.module()`, which always hold an average."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from corehooks._torch import module_utils
from corehooks._torch.tensors import has_memory
from corehooks.core import _checks
from corehooks.ema._entries import Entry, LiveTensors, by_name, scan, values_of
from corehooks.ema._model_copy import copy_without_weights, refuse_calls_into, refuse_merging
from corehooks.ema._pairing import pair_with_model
from corehooks.ema._tracked import TrackedTensors
from corehooks.ops._copy import copy_
from corehooks.ops._watch import layouts_and_addresses


class Teacher:
    """A network whose parameters are views of an average if they can be, or else copies of it."""

    def __init__(
        self, network: nn.Module, index: int, *, own_buffers: bool, is_our_copy: bool
    ) -> None:
        self.network, self.index = network, index
        self.own_buffers, self.is_our_copy = own_buffers, is_our_copy
        self.follows_casts = is_our_copy
        """Whether it takes the model's dtypes and devices. It does until the user casts it."""
        self._copies: list[tuple[Entry, Entry]] = []  # Its own entry, and the model's.
        self._views: list[tuple[Entry, Entry]] = []
        self._kinds: list[tuple[Entry, tuple[torch.dtype, torch.device]]] = []
        self._sharded_modules: list[nn.Module] = []
        self._has_hook = False

    def link(self, tracked: TrackedTensors, before_forward: Callable[[], None]) -> None:
        """Pairs the network's tensors with the averages by name, and fills those tensors."""
        own, sources = scan(module_utils.unwrap(self.network)), tracked.by_name
        self.note_casts()
        self._copies = []
        self._sharded_modules = module_utils.fsdp_modules(self.network)
        if self.follows_casts:
            _convert_transient_buffers(self.network, tracked.model)
        refuse_merging(self.network)
        if not self._has_hook:
            self.network.register_forward_pre_hook(_BeforeForward(before_forward), prepend=True)
            self._has_hook = True
        found = ((e, next((sources[n] for n in e.names if n in sources), None)) for e in own)
        self._link_all([(entry, source) for entry, source in found if source])
        self._kinds = [(entry, _kind(entry.tensor)) for entry in own if not entry.is_buffer]
        known = by_name(own)
        if new := [n for n, e in sources.items() if n not in known and e.tensor.requires_grad]:
            warnings.warn(
                f"The network of ema.module() lacks {_checks.some_of(new)}, which the model has "
                "gained since. Make another with into=.",
                RuntimeWarning,
                stacklevel=2,
            )
        self.refresh()

    def refresh(self) -> None:
        """Writes the average into the tensors that are no views of it."""
        module_utils.reshard_each(self._sharded_modules)
        if self.has_lost_views():
            self.note_casts()
            self._link_all(self._views)
            self._kinds = [(entry, _kind(entry.tensor)) for entry, _ in self._kinds]
        if self._copies:
            copy_(self._copied.get(), values_of(self._sources, self.index))

    def has_lost_views(self) -> bool:
        """Whether a cast or a move has given the network, or a frozen weight, other memory."""
        return bool(self._views) and self._read_addresses() != self._addresses

    def note_casts(self) -> None:
        self.follows_casts &= all(_kind(entry.tensor) == kind for entry, kind in self._kinds)

    def buffers(self) -> dict[str, Tensor]:
        entries = scan(module_utils.unwrap(self.network))
        return {entry.name: entry.tensor.detach() for entry in entries if entry.is_buffer}

    def load_buffers(self, values: Mapping[str, Tensor]) -> None:
        """Loads each of the network's buffers for which `values` has a value."""
        buffers = {name: buffer for name, buffer in self.buffers().items() if name in values}
        copy_(list(buffers.values()), [values[name] for name in buffers])

    def _link_all(self, pairs: list[tuple[Entry, Entry]]) -> None:
        self._views = []
        for entry, source in pairs:
            self._link(entry, source)
        frozen = [source for _, source in self._views if not source.values]
        self._viewing = LiveTensors([entry for entry, _ in self._views] + frozen)
        self._copied = LiveTensors([entry for entry, _ in self._copies])
        self._sources = [source for _, source in self._copies]
        self._addresses = self._read_addresses()

    def _read_addresses(self) -> object:
        return layouts_and_addresses(self._viewing.get())[1]

    def _link(self, entry: Entry, source: Entry) -> None:
        tensor, value = entry.tensor, source.value(self.index)
        if tensor is source.tensor:
            return
        like = source.tensor if self.follows_casts else tensor
        is_plain = has_memory(tensor) and has_memory(value)
        if is_plain and not entry.is_buffer and _kind(like) == _kind(value):
            tensor.data = value.detach()
            self._views.append((entry, source))
            return
        # A parameter may have been a view until now, so it always gets new memory.
        fits = entry.is_buffer and _kind(like) == _kind(tensor) and tensor.shape == value.shape
        if is_plain and not fits:
            start = tensor if entry.is_buffer and tensor.shape == value.shape else value
            with torch.inference_mode(False):
                tensor.data = start.detach().to(like.device, like.dtype, copy=True)
        if not (entry.is_buffer and self.own_buffers):
            self._copies.append((entry, source))


class Teachers:
    """The teachers of one EMA, and the buffers that were loaded for teachers that are yet to come.

    Args:
        before_forward: Called before a teacher runs, to bring it up to date.
    """

    def __init__(self, tracked: TrackedTensors, before_forward: Callable[[], None]) -> None:
        self._tracked, self._before_forward = tracked, before_forward
        self._all: list[Teacher] = []
        self._waiting: dict[str, Mapping[str, Tensor]] = {}

    def __bool__(self) -> bool:
        return bool(self._all)

    def network(self, index: int, into: nn.Module | None, own_buffers: bool) -> nn.Module:
        """The network of an earlier call with these arguments, or a new network."""
        for teacher in self._all:
            same = (teacher.index, teacher.own_buffers) == (index, own_buffers)
            if same and (teacher.is_our_copy if into is None else teacher.network is into):
                if teacher.has_lost_views():
                    teacher.refresh()
                return teacher.network
            if teacher.network is into or (same and own_buffers):
                raise ValueError(
                    "A network can hold one average, and an average can have one network with "
                    "own_buffers. Repeat the earlier call to get that one."
                )
        return self._add(index, into, own_buffers)

    def link(self) -> None:
        for teacher in self._all:
            teacher.link(self._tracked, self._before_forward)

    def refresh(self) -> None:
        for teacher in self._all:
            teacher.refresh()

    def buffers(self) -> dict[str, Mapping[str, Tensor]]:
        """The buffers that networks own, by the index of their average as text."""
        own = {str(each.index): each.buffers() for each in self._all if each.own_buffers}
        return {**self._waiting, **own}

    def load_buffers(self, buffers: Mapping[str, Mapping[str, Tensor]]) -> None:
        """Loads the buffers that `buffers()` returned."""
        self._waiting = {
            key: {name: tensor.clone() for name, tensor in each.items()}
            for key, each in buffers.items()
        }
        for teacher in self._all:
            if teacher.own_buffers:
                teacher.load_buffers(self._waiting.pop(str(teacher.index), {}))

    def load_average(self, index: int, tensors: Mapping[Entry, Tensor]) -> None:
        """Takes the buffers of an average that was loaded from elsewhere."""
        self._waiting.pop(str(index), None)
        for teacher in self._all:
            if teacher.own_buffers and teacher.index == index:
                teacher.load_buffers({n: value for e, value in tensors.items() for n in e.names})

    def pickled(self) -> dict[str, Any]:
        for teacher in self._all:
            teacher.note_casts()
        teachers = [
            (each.network, each.index, each.own_buffers, each.is_our_copy, each.follows_casts)
            for each in self._all
        ]
        return {"teachers": teachers, "buffers_for_teachers": self._waiting}

    def unpickle(self, state: Mapping[str, Any]) -> None:
        for network, index, own_buffers, is_our_copy, follows_casts in state["teachers"]:
            teacher = Teacher(network, index, own_buffers=own_buffers, is_our_copy=is_our_copy)
            teacher.follows_casts = follows_casts
            self._all.append(teacher)
        self._waiting = state["buffers_for_teachers"]

    def _add(self, index: int, into: nn.Module | None, own_buffers: bool) -> nn.Module:
        tracked = self._tracked
        if into is not None:
            pair_with_model(into, tracked)
        network = copy_without_weights(tracked.model) if into is None else into
        refuse_calls_into(tracked.model, network)
        teacher = Teacher(network, index, own_buffers=own_buffers, is_our_copy=into is None)
        if own_buffers:
            averaged = {name: e.value(index) for e in tracked.all for name in e.names}
            teacher.load_buffers(self._waiting.get(str(index)) or averaged)
            self._waiting.pop(str(index), None)
        teacher.link(tracked, self._before_forward)
        self._all.append(teacher)
        network.eval().requires_grad_(False)
        return network


def _kind(tensor: Tensor) -> tuple[torch.dtype, torch.device]:
    return tensor.dtype, tensor.device


def _convert_transient_buffers(network: nn.Module, model: nn.Module) -> None:
    """Casts and moves the non-persistent buffers, such as rotary tables, which have no entry."""
    theirs = dict(module_utils.named_modules(model))
    for prefix, module in module_utils.named_modules(network):
        for name in module._non_persistent_buffers_set:
            ours, live = getattr(module, name, None), getattr(theirs.get(prefix), name, None)
            if isinstance(ours, Tensor) and isinstance(live, Tensor) and _kind(ours) != _kind(live):
                with torch.inference_mode(False):
                    setattr(module, name, live.detach().clone())


class _BeforeForward:
    """A teacher's forward pre-hook, which lets the EMA bring it up to date."""

    def __init__(self, callback: Callable[[], None]) -> None:
        self._callback = callback

    def __call__(self, module: nn.Module, arguments: object) -> None:
        if not torch.compiler.is_compiling():
            self._callback()

    def __reduce__(self) -> tuple[Any, ...]:
        # A copy of the network belongs to no EMA. It gets a hook that returns its arguments as they
        # are, and that a pickle can name without naming us.
        return functools.partial, ({}.get,)
