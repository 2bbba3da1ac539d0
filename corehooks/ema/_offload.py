"""Averages on the CPU of weights elsewhere: copied without waiting, and blended on a worker."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import nullcontext
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor

from corehooks._torch.tensors import has_memory, local, local_shards
from corehooks.ema._entries import Entry
from corehooks.ops._pass import Pass
from corehooks.ops._reference import AVERAGE
from corehooks.ops._validate import check_not_freed

_ALIGNMENT = 64
_on_side_streams: WeakSet[Offload] = WeakSet()


def wait_for_side_stream() -> None:
    """Makes later writes to weights wait for any EMA that is copying them on a side stream."""
    if _on_side_streams:  # Going through a WeakSet is slow, even through an empty one.
        for offload in _on_side_streams:
            offload.wait_for_side_stream()


def is_remote(source: Tensor, average: Tensor) -> bool:
    return local(average).is_cpu and not local(source).is_cpu and has_memory(local(source))


class Offload:
    """Updates the entries whose averages are on the CPU."""

    def __init__(self, entries: Sequence[Entry], source_of: Callable[[Entry], Tensor]) -> None:
        self.entries, self._source_of = set(entries), source_of
        # Parameters first, then averaged buffers, then what is copied.
        self._ordered = sorted(entries, key=lambda entry: (not entry.averaged, entry.is_buffer))
        self._staging: list[Tensor] = []
        self._worker = ThreadPoolExecutor(1, "corehooks-average")
        self._blend: Future[None] | None = None
        self._in_flight: list[tuple[torch.device, Any]] = []
        self.side_stream = False
        """Copy parameters beside the next step's work. Wait for that before writing to them."""

    def start(self, weights: Sequence[float], skip: Tensor | None) -> None:
        """Queues the copies to the CPU, and hands the blend to the worker."""
        if self._ordered:
            with torch.no_grad():
                self._start(weights, skip)

    def _start(self, weights: Sequence[float], skip: Tensor | None) -> None:
        self.wait()  # The last blend reads the same staging tensors.
        sources = list(map(self._source_of, self._ordered))
        for entry, source in zip(self._ordered, sources, strict=True):
            check_not_freed(source, entry.name)
        if not self._staging:
            self._staging = _staging_for(sources, [local(e.values[0]) for e in self._ordered])
        # A forward pass may write buffers, so only parameters can go on a side stream.
        aside = (
            sum(e.averaged and not e.is_buffer for e in self._ordered) if self.side_stream else 0
        )
        if aside:
            _on_side_streams.add(self)
        flag = [] if skip is None else [skip]
        staged_flag = _staging_for(flag, flag)
        self._in_flight = [
            *_copy_out(self._staging[:aside], sources[:aside], side_stream=True),
            *_copy_out(self._staging[aside:] + staged_flag, sources[aside:] + flag),
        ]
        self._blend = self._worker.submit(self._finish, weights, staged_flag)

    def wait_for_side_stream(self) -> None:
        """Has later work on the GPU wait for the copies. The host goes on."""
        for device, event in self._in_flight:
            torch.cuda.current_stream(device).wait_event(event)

    def wait(self) -> None:
        """Waits for the worker, and raises what it raised."""
        if self._blend is not None:
            error = self._blend.exception()  # If this is interrupted, the next call waits again.
            self._blend, self._in_flight = None, []
            if error is not None:
                raise error

    @torch.no_grad()
    def _finish(self, weights: Sequence[float], skip: list[Tensor]) -> None:
        for device, event in self._in_flight:
            torch.cuda.set_device(device)  # A new thread would open a context on card 0.
            event.synchronize()
        if not any(skip):
            averaged = [entry for entry in self._ordered if entry.averaged]
            count, values = len(averaged), zip(*(entry.values for entry in averaged), strict=True)
            if averaged:
                averages = [local_shards(list(column)) for column in values]
                Pass(AVERAGE, [self._staging[:count], *averages]).run(weights=weights)
            for entry, staged in zip(self._ordered[count:], self._staging[count:], strict=True):
                value = local(entry.values[0])
                value.copy_(staged.where(staged == staged, value))  # A NaN leaves it as it is.


@torch.inference_mode(False)
def _staging_for(sources: list[Tensor], likes: list[Tensor]) -> list[Tensor]:
    """CPU tensors with the sources' dtypes and the others' strides, pinned if that helps.

    torch rounds each pinned allocation up to a power of two, so they share blocks of such sizes.
    """
    sizes = [-(-source.nbytes // _ALIGNMENT) * _ALIGNMENT for source in sources]
    pinned, left = any(source.is_cuda for source in sources), sum(sizes)
    free: list[Tensor] = []  # The unused end of each block.
    staging = {}
    for row in sorted(range(len(sources)), key=sizes.__getitem__, reverse=True):
        size, source, like = sizes[row], sources[row], likes[row]
        block = next((index for index, end in enumerate(free) if len(end) >= size), len(free))
        if block == len(free):
            # The largest that the remaining tensors can fill, or else the smallest for this one.
            exponent = max(left.bit_length() - 1, (size - 1).bit_length())
            free.append(
                torch.empty(2**exponent, dtype=torch.uint8, device="cpu", pin_memory=pinned)
            )
        memory, free[block], left = free[block][:size], free[block][size:], left - size
        staging[row] = memory.view(source.dtype).as_strided(like.shape, like.stride())
    return [staging[row] for row in range(len(sources))]


@functools.cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    """The device's one side stream.

    torch hands its streams out in turn, so asking often meets NCCL's.
    """
    return torch.cuda.Stream(device)  # type: ignore[no-untyped-call]


def _copy_out(
    targets: list[Tensor], sources: list[Tensor], side_stream: bool = False
) -> list[tuple[torch.device, Any]]:
    """Queues the copies. Returns an event for each GPU, which marks their end."""
    events = []
    for device in {source.device for source in sources}:
        stream = torch.cuda.current_stream(device) if device.type == "cuda" else None
        if stream is not None and side_stream:
            current, stream = stream, _side_stream(device)
            stream.wait_stream(current)
        with nullcontext() if stream is None else torch.cuda.stream(stream):
            for target, source in zip(targets, sources, strict=True):
                if source.device == device:
                    target.copy_(source, non_blocking=stream is not None)
        if stream is not None:
            # Blocking, so that the worker sleeps rather than spins.
            event = torch.cuda.Event(blocking=True)  # type: ignore[no-untyped-call]
            events.append((device, stream.record_event(event)))
    return events
