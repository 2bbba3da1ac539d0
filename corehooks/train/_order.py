"""Follows which samples a DataLoader draws, so that a resume can tell whether it repeats them."""

from __future__ import annotations

import operator
import zlib
from collections import deque
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from numbers import Integral
from typing import Any

from torch.utils.data import BatchSampler, DataLoader, IterableDataset

from corehooks.train._workers import forget_workers, iterate

MODULUS = 1 << 61


def loads_by_indices(loader: Any) -> bool:
    """Whether the loader is torch's own, and loads by indices."""
    return (
        isinstance(loader, DataLoader)
        and type(loader).__iter__ is DataLoader.__iter__
        and not isinstance(loader.dataset, IterableDataset)
    )


def skips_whole_batches(loader: Any) -> bool:
    """Whether a loader with a state goes on by its count of batches, as torchdata's may."""
    if not isinstance(loader, DataLoader):
        return False
    if isinstance(loader.dataset, IterableDataset):
        return not hasattr(loader.dataset, "state_dict")
    sampler = loader.sampler if loader.batch_sampler is None else loader.batch_sampler
    return loader.batch_size is None and not hasattr(sampler, "state_dict")


def fingerprint(indices: Iterable[Any]) -> int:
    """A checksum of sample indices, the same for any split into batches and ranks."""
    try:
        numbers = list(map(operator.index, indices))
    except TypeError:
        numbers = list(map(_as_number, indices))
    return sum(map(operator.mul, numbers, numbers)) + sum(numbers)


def _as_number(index: Any) -> int:
    """An index as a number. Only text and integers count, as others may hold a random seed."""
    if isinstance(index, str):
        return zlib.crc32(index.encode(errors="surrogatepass"))
    return int(index) if isinstance(index, Integral) else 0


class SampleOrder:
    """Wraps a DataLoader's sampler, to count the indices that it draws and to skip some.

    Attributes:
        passed: The size and the fingerprint of what the pass has passed over.
        following: The fingerprint of the one sample after that.
    """

    def __init__(self, loader: Any) -> None:
        self._loader = loader
        self._attribute = "sampler" if loader.batch_sampler is None else "batch_sampler"
        self._sampler = getattr(loader, self._attribute)
        self._skip = 0
        self._batches: deque[tuple[int, int]] = deque()
        self.passed, self.following = (0, 0), 0

    def begin(self, skip: int) -> Iterator[Any]:
        """A pass over the loader, without its first `skip` samples, which are not loaded."""
        self._skip, kept = skip, getattr(self._loader, "_iterator", None)
        if getattr(kept, "_index_sampler", self) is not self:
            forget_workers(self._loader)  # Someone else has started them, on the sampler itself.
        vars(self._loader)[self._attribute] = self
        try:
            return iterate(self._loader)
        finally:
            vars(self._loader)[self._attribute] = self._sampler

    def take(self) -> tuple[int, int]:
        """The size and the fingerprint of the batch that the loader has just given."""
        return self._batches.popleft()

    def close(self) -> None:
        forget_workers(self._loader)

    def __len__(self) -> int:
        return len(self._sampler)

    def __iter__(self) -> Iterator[Any]:
        self._batches.clear()
        self.passed, self.following = (0, 0), 0
        loader = self._loader
        if not self._skip:
            batches = iter(self._sampler)
        elif loader.batch_size is None:
            batches = self._after_whole_batches()
        else:
            batches = iter(BatchSampler(self._after_samples(), loader.batch_size, loader.drop_last))
        return map(self._note, batches)

    def _note(self, batch: Any) -> Any:
        if isinstance(batch, Iterator) and self._attribute == "batch_sampler":
            batch = list(batch)  # Reading it uses it up.
        indices = self._indices_in(batch)
        self._batches.append((len(indices), fingerprint(indices)))
        return batch

    def _indices_in(self, batch: Any) -> list[Any]:
        """The keys of a batch's samples. From a plain sampler, a tuple is one key."""
        if getattr(batch, "ndim", 0):
            return list(batch.tolist())
        is_many = self._attribute == "batch_sampler" or isinstance(batch, list | range)
        return list(batch) if is_many else [batch]

    def _count_skipped(self, indices: list[Any]) -> None:
        self.passed = self.passed[0] + len(indices), self.passed[1] + fingerprint(indices)

    # These are generators, as a sampler must draw its order when the first batch is asked for.

    def _after_samples(self) -> Iterator[Any]:
        indices = iter(self._loader.sampler)
        while piece := list(islice(indices, min(1 << 16, self._skip - self.passed[0]))):
            self._count_skipped(piece)
        self.following = fingerprint(following := list(islice(indices, 1)))
        yield from chain(following, indices)

    def _after_whole_batches(self) -> Iterator[Any]:
        for batch in self._sampler:
            if self.passed[0] < self._skip:
                self._count_skipped(self._indices_in(batch))
            else:
                yield batch
