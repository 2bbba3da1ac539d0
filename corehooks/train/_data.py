"""A loader as an endless stream of batches, whose position can be saved."""

from __future__ import annotations

import copy
import dataclasses
import itertools
from collections.abc import Iterable, Iterator, MutableMapping
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import RandomSampler, SubsetRandomSampler, WeightedRandomSampler

from corehooks._torch import _random
from corehooks.run._batches import length_of
from corehooks.train._workers import forget_workers, iterate

END = object()
_STATELESS = (RandomSampler, SubsetRandomSampler, WeightedRandomSampler)


def to_device(batch: Any, device: torch.device) -> Any:
    """The batch on `device`, in new lists and dicts: callbacks may change those in place."""
    if isinstance(batch, Tensor):
        # Toward the CPU, a non-blocking copy could be read before it has arrived.
        return batch if batch.device == device else batch.to(device, non_blocking=batch.is_cpu)
    if type(batch) in (list, tuple):
        return type(batch)([to_device(part, device) for part in batch])
    if type(batch) is dict:
        return {key: to_device(part, device) for key, part in batch.items()}
    if callable(getattr(batch, "to", None)):
        return batch.to(device)
    if isinstance(batch, tuple) and hasattr(batch, "_make"):
        return batch._make(to_device(part, device) for part in batch)
    if isinstance(batch, MutableMapping):
        moved = copy.copy(batch)
        moved.update({key: to_device(part, device) for key, part in batch.items()})
        return moved
    if dataclasses.is_dataclass(batch) and not isinstance(batch, type):
        moved_fields = copy.copy(batch)
        for field in dataclasses.fields(batch):
            object.__setattr__(
                moved_fields, field.name, to_device(getattr(batch, field.name), device)
            )
        return moved_fields
    return batch


class Stream:
    """Passes over a loader.

    A loader with its own `state_dict` is resumed through that. Any other is wound forward: the
    random state of the pass's start gives the same order, and the batches so far are dropped.
    """

    def __init__(self, loader: Iterable[Any], device: torch.device) -> None:
        if not (isinstance(loader, Iterable) or hasattr(loader, "__getitem__")):
            raise TypeError(f"train_loader must be iterable, not a {type(loader).__name__}.")
        self._loader: Any = loader
        self._device = device
        self._length = length_of(loader)
        self._stateful = self._resumes_itself()
        self.epoch = 0
        self._position = 0
        self._iterator: Iterator[Any] | None = None
        self._ahead: list[Any] = []
        self._pass_start: dict[str, Any] | None = None
        if self._length == 0:
            raise self._empty_error()

    def has_run_out(self) -> bool:
        """Whether the pass is known to be over without fetching. A length may be a guess."""
        if self._position == self._length and not self._ahead:
            self._ahead.append(self._fetch())
        return bool(self._ahead) and self._ahead[0] is END

    def next(self) -> Any:
        """The next batch, or END."""
        batch = self._ahead.pop() if self._ahead else self._fetch()
        if batch is not END:
            self._position += 1
        elif self._position == 0:
            raise self._empty_error()
        return batch

    def next_epoch(self) -> None:
        self.epoch += 1
        self._position, self._iterator, self._ahead, self._pass_start = 0, None, [], None

    def announce_epoch(self) -> None:
        for part in self._parts():
            if callable(getattr(part, "set_epoch", None)):
                part.set_epoch(self.epoch)

    def close(self) -> None:
        self._iterator = None  # Lets a DataLoader's workers go.

    def state_dict(self) -> dict[str, Any]:
        return {
            "epoch": self.epoch,
            "position": self._position,
            "pass_start": self._pass_start,
            "generators": self._generator_states(),
            "loader": self._loader.state_dict() if self._stateful else None,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.epoch, self._position = state["epoch"], state["position"]
        self._pass_start = state["pass_start"]
        if self._pass_start is None:
            return
        random_state = _random.get_state(self._device)
        self.announce_epoch()
        if self._stateful and state["loader"] is not None:
            self._loader.load_state_dict(state["loader"])
            self._begin_again(self._pass_start)  # Its sampler may have no state of its own.
        else:
            self._wind_forward(self._pass_start)
        _random.set_state(random_state, self._device)
        self._set_generators(state["generators"])  # Others may draw from them too.

    def restart_workers(self) -> None:
        """Goes on from the same place, after the loader's worker processes have died."""
        state = self.state_dict()
        self._iterator = None
        forget_workers(self._loader)
        self.load_state_dict(state)

    def _resumes_itself(self) -> bool:
        loader = self._loader
        if not all(hasattr(loader, name) for name in ("state_dict", "load_state_dict")):
            return False
        # Here torchdata draws such a sampler's order at another moment than the saved pass did.
        own_batches = getattr(loader, "batch_size", None) is None
        draws_anew = own_batches or getattr(loader, "persistent_workers", False)
        return not (draws_anew and any(type(part) in _STATELESS for part in self._parts()))

    def _begin_again(self, start: dict[str, Any]) -> Iterator[Any]:
        _random.set_state(start["random"], self._device)
        self._set_generators(start["generators"])
        iterator = iterate(self._loader)
        self._iterator = iterator
        return iterator

    def _wind_forward(self, start: dict[str, Any]) -> None:
        if self.epoch and getattr(self._loader, "persistent_workers", False):
            iterate(self._loader)  # Such a loader draws its workers' seed in its first pass alone.
        found = sum(1 for _ in itertools.islice(self._begin_again(start), self._position))
        if found < self._position:
            raise ValueError(
                f"The checkpoint is {self._position} batches into epoch {self.epoch}, but "
                f"train_loader now ends after {found}. Resume with the same data and batch size."
            )

    def _fetch(self) -> Any:
        if self._iterator is None:
            self._pass_start = {
                "random": _random.get_state(self._device),
                "generators": self._generator_states(),
            }
            self._iterator = iterate(self._loader)
        return next(self._iterator, END)

    def _parts(self) -> list[Any]:
        """The loader, its dataset, and its samplers however they are nested."""
        parts, waiting = {}, [getattr(self._loader, "dataset", None), self._loader]
        while waiting:
            if (part := waiting.pop()) is not None and id(part) not in parts:
                parts[id(part)] = part
                waiting += [getattr(part, name, None) for name in ("sampler", "batch_sampler")]
        return list(parts.values())

    def _generators(self) -> list[torch.Generator]:
        found = (getattr(part, "generator", None) for part in self._parts())
        return [generator for generator in found if isinstance(generator, torch.Generator)]

    def _generator_states(self) -> list[Tensor]:
        return [generator.get_state() for generator in self._generators()]

    def _set_generators(self, states: list[Tensor]) -> None:
        for generator, state in zip(self._generators(), states, strict=False):
            generator.set_state(state)

    def _empty_error(self) -> ValueError:
        if self.epoch:
            return ValueError(
                f"train_loader is exhausted after {self.epoch} passes. An iterator is read only "
                "once: pass a DataLoader or a list, or lower max_iter."
            )
        return ValueError(
            "train_loader is empty. With drop_last=True, check that the data fills one batch."
        )
