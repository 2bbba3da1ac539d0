"""Puts values into a model for a while, and the model's own back.

Pointers stay as they are, so optimizers, DDP, FSDP2 and CUDA graphs see the new values.
"""

from __future__ import annotations

import io
from collections.abc import Callable, Generator
from contextlib import ContextDecorator
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.autograd.graph import increment_version

from corehooks._step.swaps import open_swaps
from corehooks._torch import module_utils
from corehooks._torch.signals import deferred_signals
from corehooks._torch.tensors import any_dtensor, local_shards
from corehooks.ema._entries import values_of
from corehooks.ema._tracked import TrackedTensors
from corehooks.ops._copy import copy_, copy_with_kernels
from corehooks.ops._pass import Pass
from corehooks.ops._reference import COPY
from corehooks.ops._validate import check_not_freed


class Swap:
    """One average in the place of the weights, which are backed up from `enter` until `exit`."""

    def __init__(self, tracked: TrackedTensors) -> None:
        self._sharded_modules, self._entries = tracked.sharded_modules, tracked.entries
        self._tensors = tracked.live.get()
        self._backups: list[Tensor] = []

    @property
    def is_open(self) -> bool:
        return self in open_swaps

    def enter(self, index: int | None, backup_device: torch.device | None) -> None:
        """Backs the weights up, and copies that average in. With None, the weights stay.

        It checks and allocates first, so that an error leaves the model as it was.
        """
        shards = local_shards(self._tensors)
        # A keyword makes each call a third slower.
        options: dict[str, Any] = {} if backup_device is None else {"device": backup_device}
        backups = list(map(partial(torch.empty_like, **options), shards))
        uncopied = copy_with_kernels(Pass(COPY, [shards, backups]))
        for row in uncopied:
            check_not_freed(shards[row], self._entries[row].name)
        copy_([backups[row] for row in uncopied], [shards[row] for row in uncopied])
        with deferred_signals():
            self._backups = backups
            open_swaps[self] = frozenset(map(id, self._tensors))
            if index is not None:
                copy_(self._tensors, values_of(self._entries, index))

    def exit(self) -> None:
        """Ends the later swaps of these tensors, and then this one. A second call does nothing."""
        with deferred_signals():
            if not self.is_open:
                return
            for later, ids in reversed(list(open_swaps.items())):
                if later is self:
                    break
                if not ids.isdisjoint(open_swaps[self]):
                    later.exit()
            module_utils.reshard_each(self._sharded_modules)
            copy_(local_shards(self._tensors), self._backups)
            if any_dtensor(self._tensors):  # Autograd watches a DTensor, not its shard.
                increment_version(self._tensors)
            self._put_buffers_back()
            self._backups = []
            del open_swaps[self]

    def _put_buffers_back(self) -> None:
        """Undoes the block's rebinding of buffers, unless it came from a cast or a move."""
        for entry, before in zip(self._entries, self._tensors, strict=True):
            if entry.parameter is not None:
                continue
            holder, key = entry.places[0]
            now = holder[key] if key in holder else None  # noqa: SIM401  TorchScript's lacks get.
            if now is before:
                continue
            if now is not None and _is_cast_of(now, before):
                copy_([now], [before])
            else:
                holder[key] = before


def _is_cast_of(now: Tensor, before: Tensor) -> bool:
    return now.shape == before.shape and (now.dtype, now.device) != (before.dtype, before.device)


class _ExitInC:
    """An `__exit__` that runs no Python code before it is safe from Ctrl-C.

    An `__exit__` in Python, as `contextmanager` makes, could be interrupted before its first line,
    and would leave the average in the model. An IOBase's `__exit__` is C, and calls `close`.
    """

    def __get__(self, block: SwapBlock | None, owner: type) -> Callable[..., Any]:
        if block is None:  # ExitStack looks it up on the class.
            return lambda block, *error: block.closer.__exit__(*error)
        return block.closer.__exit__


class _Closer(io.IOBase):
    """Ends a swap. Its `close` is set for each block."""


class SwapBlock(ContextDecorator):
    """The `with` block, or the decorator, of `EMA.swapped`. Dropping it ends the swap too."""

    def __init__(self, enter_and_exit: Callable[[], Generator[None]]) -> None:
        self._enter_and_exit = enter_and_exit
        self.closer: io.IOBase = _Closer()

    def __enter__(self) -> None:
        steps = self._enter_and_exit()
        self.closer.close = steps.close  # type: ignore[method-assign]
        try:
            next(steps)
            return
        except BaseException:
            steps.close()
            raise

    if TYPE_CHECKING:

        def __exit__(self, *error: object) -> None: ...

    else:
        __exit__ = _ExitInC()

    def _recreate_cm(self) -> SwapBlock:
        return SwapBlock(self._enter_and_exit)
