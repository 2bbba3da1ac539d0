"""Moves an average's values into a model, and the model's own back, whatever interrupts that.

Pointers stay as they are, so optimizers, DDP, FSDP2 and CUDA graphs see the average. A step that
must not be repeated is drawn from an iterator by C code, which no signal's handler can interrupt.
"""

from __future__ import annotations

import operator
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import chain, compress

import torch
from torch import Tensor, nn
from torch.autograd.graph import increment_version

from corehooks._tensors import address, any_dtensor, has_memory, local, local_shards
from corehooks.ops._pass import Pass
from corehooks.ops._reference import COPY, EXCHANGE
from corehooks.ops._validate import check_not_freed
from corehooks.weights._inventory import layout
from corehooks.weights._shadow import Shadow

_dtype = operator.attrgetter("dtype")
_INTEGER_OF_SIZE = {torch.float32: torch.int32, torch.float64: torch.int64}


class Placement:
    """Making it changes nothing. `take_out` may follow at any point, and may be called again."""

    def __init__(
        self,
        shadows: Sequence[Shadow],
        index: int,
        sharded_modules: Sequence[nn.Module],
        backup_device: torch.device | None,
        *,
        exchange: bool = True,
        keep_buffers: Callable[[], None] | None = None,
    ) -> None:
        """`keep_buffers` is called once the average has taken the block's buffers."""
        self._kept = [
            (s.slot, s.value(index)) for s in shadows if keep_buffers and s.slot.is_buffer
        ]
        self._after_keeping, self._versions = keep_buffers, list[int]()
        self.is_in = False
        self._sharded_modules = sharded_modules
        # Buffers get a backup, since a forward pass may change them and the average must not.
        wide = [s.parameter is not None and s.parameter.itemsize > 2 and exchange for s in shadows]
        self._exchange = _Exchange(list(compress(shadows, wide)), index)
        rest = self._exchange.left + list(compress(shadows, map(operator.not_, wide)))
        self._overwrite = _Overwrite(rest, index, backup_device)

    def put_in(self) -> None:
        self._exchange.forth()
        self._overwrite.forth()
        self.is_in = True

    def note_versions(self) -> None:
        self._versions = self._exchange.versions()

    def was_written(self) -> bool:
        return bool(self._versions) and self._versions != self._exchange.versions()

    def take_out(self) -> None:
        if self.is_in and self._after_keeping:
            _copy(
                [local(value) for _, value in self._kept], [local(s.tensor) for s, _ in self._kept]
            )
            self._after_keeping()
        self.is_in = False
        for module in self._sharded_modules:
            module.reshard()  # type: ignore[operator]
        self._overwrite.back()
        self._exchange.back()


class _Exchange:
    """Parameters of the average's dtype trade places with it, at no cost in memory."""

    def __init__(self, shadows: Sequence[Shadow], index: int) -> None:
        parameters = [shadow.parameter for shadow in shadows if shadow.parameter is not None]
        lives = local_shards(parameters)
        averages = local_shards([shadow.values[index] for shadow in shadows])
        reading = self._reading = Pass(EXCHANGE, [lives, averages])
        others = range(len(lives)) if reading.doubtful else reading.others
        self.left: list[Shadow] = []
        self._xors: list[tuple[Tensor, Tensor]] = []
        fused, by_xor = [True] * len(lives), []
        for row in others:
            live, average, fused[row] = lives[row], averages[row], False
            if live.dtype != average.dtype or not _can_xor(live, average):
                self.left.append(shadows[row])
                continue
            check_not_freed(live, shadows[row].name)
            ours, theirs = (t.detach().view(_INTEGER_OF_SIZE[t.dtype]) for t in (live, average))
            self._xors += [(ours, theirs), (theirs, ours), (ours, theirs)]
            by_xor.append(parameters[row])
        self._parameters = [*compress(parameters, fused), *by_xor]
        self._averages = list(compress(averages, fused))
        # A cast or a move inside the block gives a parameter new memory. The old has the average.
        lives = list(compress(lives, fused))
        self._storages = list(map(Tensor.untyped_storage, lives))
        self._offsets = list(map(Tensor.storage_offset, lives))
        self._by_xor = [local(parameter).detach() for parameter in by_xor]
        self._forth = chain(reading.launches([], skip=0) if lives else (), _xor_steps(self._xors))
        self._back: Iterator[object] | None = None
        self._moved: list[tuple[Tensor, Tensor]] = []

    def versions(self) -> list[int]:
        return list(map(operator.attrgetter("_version"), self._parameters))

    def forth(self) -> None:
        _draw(self._forth)
        _note_writes(self._parameters, len(self._averages))

    def back(self) -> None:
        if self._back is None:
            _draw(self._forth)
            lives, fused = local_shards(self._parameters), len(self._averages)
            memory = lives[:fused]
            reading = Pass(EXCHANGE, [memory, self._averages])
            if reading.others or list(map(Tensor.untyped_storage, memory)) != self._storages:
                memory = list(map(_view_of, self._storages, self._offsets, self._averages))
                reading = Pass(EXCHANGE, [memory, self._averages])
                self._moved = _apart(lives[:fused], memory)
            if reading.check().others:
                raise RuntimeError("The backend changed inside swapped(). Change it back.")
            self._moved += _apart(lives[fused:], self._by_xor)
            self._reading = reading  # Its launches only borrow their tensors.
            self._back = chain(_xor_steps(self._xors[::-1]), reading.launches([], skip=0))
        _draw(self._back)
        _copy([live for live, _ in self._moved], [memory for _, memory in self._moved])
        _note_writes(self._parameters, len(self._averages))


def _note_writes(tensors: list[Tensor], by_kernel: int) -> None:
    """A kernel tells autograd of the tensors that it is given, but not of a DTensor around one."""
    increment_version(tensors if any_dtensor(tensors) else tensors[by_kernel:])


def _view_of(storage: torch.UntypedStorage, offset: int | torch.SymInt, like: Tensor) -> Tensor:
    return like.new_empty(0).set_(storage, offset, like.shape, like.stride())


def _apart(lives: list[Tensor], memory: list[Tensor]) -> list[tuple[Tensor, Tensor]]:
    return [(a, b) for a, b in zip(lives, memory, strict=True) if address(a) != address(b)]


def _can_xor(live: Tensor, average: Tensor) -> bool:
    return (
        live.dtype in _INTEGER_OF_SIZE
        and layout(live) == layout(average)
        and has_memory(live)
        and not live.is_neg()
        and 0 not in live.stride()
    )


def _xor_steps(pairs: Sequence[tuple[Tensor, Tensor]]) -> Iterator[object]:
    """Three XORs exchange the bits with no memory to spare."""
    return map(Tensor.bitwise_xor_, *zip(*pairs, strict=True)) if pairs else iter(())


def _draw(steps: Iterator[object]) -> None:
    with torch._C.DisableTorchFunction():  # A mode would run Python code within a step.
        deque(steps, maxlen=0)


class _Overwrite:
    """Any other tensor is backed up, and then written."""

    def __init__(self, shadows: list[Shadow], index: int, device: torch.device | None) -> None:
        self._buffers = [(s.slot, s.slot.tensor) for s in shadows if s.parameter is None]
        self._tensors = [s.slot.tensor if s.parameter is None else s.parameter for s in shadows]
        lives = list(local_shards(self._tensors))
        averages = local_shards([s.values[index if s.averaged else 0] for s in shadows])
        self._reading = Pass(COPY, [averages, list(lives)])
        self._others = range(len(lives)) if self._reading.doubtful else self._reading.others
        for row in self._others:
            check_not_freed(lives[row], shadows[row].name)
            lives[row] = _writable(lives[row])
        self._rest = (
            [lives[row] for row in self._others],
            [_cut_like(averages[row], lives[row]) for row in self._others],
        )
        allocate = torch.empty_like if device is None else partial(torch.empty_like, device=device)
        self._backups = list(map(allocate, lives))
        _copy(self._backups, lives)

    def forth(self) -> None:
        if not self._reading.doubtful:
            _draw(self._reading.launches([], skip=0))
        _copy(*self._rest)
        _note_writes(self._tensors, len(self._tensors))

    def back(self) -> None:
        lives = list(local_shards(self._tensors))
        for row in self._others:
            lives[row] = _writable(lives[row])
        _copy(lives, self._backups)
        _note_writes(self._tensors, len(self._tensors))
        for slot, tensor in self._buffers:
            now = slot.places[0][0].get(slot.places[0][1])
            if now is not None and now is not tensor and _was_converted(now, tensor):
                _copy([_writable(local(now))], [_writable(local(tensor))])
            elif now is not tensor:
                for holder, key in slot.places:
                    holder[key] = tensor


def _was_converted(now: Tensor, before: Tensor) -> bool:
    """Casting or moving a model gives it new buffers, which must stay."""
    return now.shape == before.shape and layout(now) != layout(before)


def _writable(live: Tensor) -> Tensor:
    """With an expanded dimension cut down to the one element that it has."""
    if 0 in live.stride():
        return live.detach()[tuple(slice(1 if stride == 0 else None) for stride in live.stride())]
    return live


def _cut_like(average: Tensor, live: Tensor) -> Tensor:
    return average if average.shape == live.shape else average[tuple(map(slice, live.shape))]


def _copy(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    # foreach ops launch once for a list only if its dtypes agree.
    dtypes = list(map(_dtype, targets))
    chosen = [[each is dtype for each in dtypes] for dtype in set(dtypes)]
    # A buffer that was made during inference may only be written in that mode. torch's own
    # context manager is Python, and an interrupt could leave the mode on.
    with torch._C._InferenceMode(True):
        for rows in chosen:
            torch._foreach_copy_(list(compress(targets, rows)), list(compress(sources, rows)))
