"""A loader as an endless stream of batches, whose position can be saved."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import (
    IterableDataset,
    RandomSampler,
    SubsetRandomSampler,
    WeightedRandomSampler,
)

from corehooks._torch import collectives, rng
from corehooks.run._batches import first_dimension, length_of
from corehooks.train._order import MODULUS, SampleOrder, loads_by_indices, skips_whole_batches
from corehooks.train._workers import DEAD_WORKERS, forget_workers, iterate

END = object()
_OTHER_ORDER = "train_loader now draws its samples in another order"
_STATELESS = (RandomSampler, SubsetRandomSampler, WeightedRandomSampler)


class DataOrderError(Exception):
    """Says why a resume cannot continue an epoch at the saved position."""


class _FunctionLoader:
    """A function that draws a batch, as an endless loader. The random state is its position."""

    def __init__(self, draw: Callable[[], Any]) -> None:
        self._draw = draw

    def __iter__(self) -> Iterator[Any]:
        while True:
            yield self._draw()

    def state_dict(self) -> dict[str, Any]:
        """A token state, which keeps a resume from fast-forwarding the function."""
        return {"is_a_function": True}

    def load_state_dict(self, state: object) -> None:
        pass


def is_a_function(source: object) -> bool:
    return callable(source) and not (isinstance(source, Iterable) or hasattr(source, "__getitem__"))


def as_loader(source: Any) -> Any:
    return _FunctionLoader(source) if is_a_function(source) else source


class BatchStream:
    """Iterates over a loader epoch after epoch, and saves and restores its position.

    A loader with its own `state_dict` is resumed through that. Any other is wound forward: the
    random state of the pass's start gives the same order, and the samples so far are dropped.
    """

    def __init__(self, source: object, device: torch.device) -> None:
        loader = as_loader(source)
        if not (isinstance(loader, Iterable) or hasattr(loader, "__getitem__")):
            kind = type(loader).__name__
            raise TypeError(f"train_loader must be iterable, or a function, and not a {kind}.")
        self._loader: Any = loader
        self._device = device
        self._length = length_of(loader)
        self._stateful = self._has_usable_state_dict()
        self._sample_order = (
            SampleOrder(self._loader)
            if loads_by_indices(self._loader) and not self._stateful
            else None
        )
        self._has_begun = False
        self._signalled: Sequence[str] = ()  # While it resumes.
        self._rewound: tuple[dict[str, Any], bool] | None = None
        self.start_epoch(0)
        if self._length == 0:
            raise self._empty_error()

    @property
    def batch_size(self) -> int | None:
        """The loader's own setting, if it has one."""
        return size if isinstance(size := getattr(self._loader, "batch_size", None), int) else None

    def has_run_out(self) -> bool:
        """Whether the pass is known to be over without fetching. A length may be a guess."""
        if self._position == self._length and not self._ahead:
            self._ahead.append(self._fetch())
        return bool(self._ahead) and self._ahead[0] is END

    def next(self) -> Any:
        """The next batch, or END."""
        batch = self._ahead.pop() if self._ahead else self._fetch()
        if batch is not END:
            self._count(batch)
        elif not (self._position or self._skipped):
            raise self._empty_error()
        return batch

    def start_epoch(self, epoch: int) -> None:
        self.epoch = epoch
        self._iterator: Iterator[Any] | None = None
        self._ahead: list[Any] = []
        self._pass_start: dict[str, Any] | None = None
        self._skipped = 0  # The samples that this pass began after.
        self._position = 0  # The batches since.
        self._samples = self._fingerprint = 0  # Of both together.
        self._batch_size: int | None = None  # If all batches so far had the same.

    def announce_epoch(self) -> None:
        for part in self._parts():
            if callable(getattr(part, "set_epoch", None)):
                part.set_epoch(self.epoch)

    def close(self) -> None:
        self._iterator = None  # Lets a DataLoader's workers go.
        if self._sample_order is not None:
            self._sample_order.close()

    def state_dict(self, run: collectives.Ranks) -> dict[str, Any]:
        """The position in the data. It is a collective."""
        state, is_over = self._rewound or (self._own_state(), self._is_over())
        own = state["samples"], state["fingerprint"] or 0, is_over
        samples, fingerprints, are_over = zip(*collectives.gather(run, own), strict=True)
        state["all_ranks"] = sum(samples), sum(fingerprints) % MODULUS, all(are_over)
        return state

    def mark(self) -> tuple[dict[str, Any], bool] | None:
        """The current position, for `rewind`.

        None for a loader with a state, which may be slow to get.
        """
        return None if self._stateful else (self._own_state(), self._is_over())

    def rewind(self, mark: tuple[dict[str, Any], bool] | None) -> None:
        """Makes `state_dict` return a marked position. None restores the current position."""
        self._rewound = mark

    def resume(
        self,
        state: dict[str, Any],
        run: collectives.Ranks,
        saved_ranks: int,
        random_state: dict[str, Any],
        signalled: Sequence[str],
    ) -> None:
        """Goes on after the samples that were seen, or raises DataOrderError on all ranks.

        It gives up once `signalled` has an entry on any rank. The run must then take no step.
        """
        self.start_epoch(state["epoch"])
        has_other_ranks = saved_ranks != run.world_size
        has_changed = has_other_ranks or self._has_changed(state)
        has_changed = any(collectives.gather(run, has_changed))
        samples, total_fingerprint, is_over = state.get("all_ranks", (0, 0, False))
        if has_changed and is_over:
            self.start_epoch(state["epoch"] + 1)
            return
        problem, share, self._signalled = None, 0, signalled
        try:
            with self._preserving_random_state(state):
                if state["pass_start"] is None:  # Other ranks may be in the middle of an epoch.
                    self._start_persistent_workers(is_later=self.epoch > 0)
                elif has_other_ranks:
                    share = self._redistribute_samples(state, samples, run)
                else:
                    self._seek({**state, "random": random_state}, by_samples=has_changed)
        except DataOrderError as lost:
            problem = str(lost)
        except DEAD_WORKERS:  # They got the signal too.
            if not signalled:
                raise
        self._signalled = ()
        outcomes = collectives.gather(run, (problem, share, bool(signalled)))
        problems, shares, are_signalled = zip(*outcomes, strict=True)
        if any(are_signalled):
            return
        problem = next(filter(None, problems), None)
        if problem is None and has_other_ranks and sum(shares) % MODULUS != total_fingerprint:
            problem = _OTHER_ORDER
        if problem is not None:
            self.start_epoch(state["epoch"])
            raise DataOrderError(problem)

    def restart_workers(self) -> None:
        """Goes on from the same place, after the loader's worker processes have died."""
        state = self._own_state()
        self.start_epoch(self.epoch)
        forget_workers(self._loader)
        if state["pass_start"] is not None:
            # Only a save follows, and that must not fail for another order.
            with self._preserving_random_state(state), suppress(DataOrderError):
                self._seek(state, by_samples=False)

    def _own_state(self) -> dict[str, Any]:
        return {
            "epoch": self.epoch,
            "position": self._position,
            "pass_start": self._pass_start,
            "generators": self._generator_states(),
            "loader": self._loader.state_dict() if self._stateful else None,
            "skipped": self._skipped,
            "samples": self._samples,
            "batch_size": self._batch_size,
            "fingerprint": None if self._sample_order is None else self._fingerprint % MODULUS,
            "shape": self._batching(),
        }

    def _batching(self) -> list[int | None]:
        """The settings that decide which samples a batch has."""
        loader = self._loader
        is_streamed = isinstance(getattr(loader, "dataset", None), IterableDataset)
        workers = max(1, getattr(loader, "num_workers", 0)) if is_streamed else 1
        return [self.batch_size, self._length, workers]

    def _has_changed(self, state: dict[str, Any]) -> bool:
        return "shape" in state and state["shape"] != self._batching()

    def _is_over(self) -> bool:
        loader = self._loader
        if self._skipped and loader.batch_size and (length := length_of(loader.sampler)):
            return bool(length - self._samples < (loader.batch_size if loader.drop_last else 1))
        return self._position == self._length

    def _count(self, batch: Any) -> None:
        size, part = (
            (first_dimension(batch), 0) if self._sample_order is None else self._sample_order.take()
        )
        self._batch_size = size if not self._position or size == self._batch_size else None
        self._position, self._samples = self._position + 1, self._samples + size
        self._fingerprint += part

    @contextmanager
    def _preserving_random_state(self, state: dict[str, Any]) -> Iterator[None]:
        random_state = rng.get_state(self._device)
        self.announce_epoch()
        try:
            yield
        finally:
            rng.set_state(random_state, self._device)
            self._set_generators(state["generators"])  # Others may draw from them too.

    def _seek(self, state: dict[str, Any], *, by_samples: bool) -> None:
        """Moves to a saved position, on the same ranks as saved it.

        With the same batches, it draws all as they did.
        """
        samples = state.get("samples", 0)
        is_checked = self._sample_order is not None and state.get("fingerprint") is not None
        if (workers := state.get("shape", self._batching())[2]) != self._batching()[2]:
            raise DataOrderError(f"its {workers} workers took turns at an IterableDataset")
        has_state = self._stateful and state.get("loader") is not None
        if has_state and not (by_samples and skips_whole_batches(self._loader)):
            self._loader.load_state_dict(state["loader"])
            self._restart_pass(state["pass_start"])  # Its sampler may have no state of its own.
            self._position, self._samples = state["position"], samples
        elif self._sample_order is None:
            self._drop_batches(state, by_samples=by_samples)
        elif by_samples:
            self._restart_pass(state["pass_start"], skip=samples)
            if self._samples != samples:
                raise DataOrderError(f"no batch of train_loader begins after {samples} samples")
        else:
            self._drop_batches(state, by_samples=False)
        if is_checked and self._fingerprint % MODULUS != state["fingerprint"]:
            raise DataOrderError(_OTHER_ORDER)

    def _redistribute_samples(
        self, state: dict[str, Any], samples: int, run: collectives.Ranks
    ) -> int:
        """Splits the samples seen among a new number of ranks. Returns this rank's fingerprint.

        All pass over as many, to stay in step, so fewer than one sample a rank may come again.
        """
        if self._sample_order is None or state.get("fingerprint") is None:
            raise DataOrderError(
                "it is from another number of ranks, and its samples are not known"
            )
        each, rest = divmod(samples, run.world_size)
        self._restart_pass(state["pass_start"], skip=each)
        return self._fingerprint + self._sample_order.following * (run.rank < rest)

    def _drop_batches(self, state: dict[str, Any], *, by_samples: bool) -> None:
        """Fast-forwards the loader by fetching and dropping the batches that were seen."""
        samples, skip = state.get("samples", 0), state.get("skipped", 0)
        if skip and self._sample_order is None:
            raise DataOrderError("train_loader is of another kind")
        self._restart_pass(state["pass_start"], skip)
        after_first = None
        while self._samples < samples if by_samples else self._position < state["position"]:
            if self._signalled:
                return
            if (batch := self._ahead.pop() if self._ahead else self._fetch()) is END:
                raise DataOrderError(f"train_loader now ends after {self._position} batches")
            self._count(batch)
            if self._position == 1:
                after_first = rng.get_state(self._device)
                by_samples |= state.get("batch_size") not in (None, self._batch_size)
        if self._sample_order is None and after_first is not None and "random" in state:
            # Its draws were the saved run's only if nothing else drew between two batches.
            now = rng.get_state(self._device)
            if rng.differing(after_first, now) & rng.differing(now, state["random"]):
                raise DataOrderError(
                    "train_loader draws from a global generator, as training does too"
                )
        if by_samples and self._samples != samples:
            raise DataOrderError(f"no batch of train_loader begins after {samples} samples")
        if by_samples and self._batching()[2] != 1:
            raise DataOrderError("its workers took turns at an IterableDataset, in other batches")

    def _has_usable_state_dict(self) -> bool:
        loader = self._loader
        if not all(hasattr(loader, name) for name in ("state_dict", "load_state_dict")):
            return False
        # Here torchdata draws such a sampler's order at another moment than the saved pass did.
        own_batches = getattr(loader, "batch_size", None) is None
        draws_anew = own_batches or getattr(loader, "persistent_workers", False)
        return not (draws_anew and any(type(part) in _STATELESS for part in self._parts()))

    def _restart_pass(self, start: dict[str, Any], skip: int = 0) -> None:
        self._start_persistent_workers(is_later=not start.get("is_first", self.epoch == 0))
        rng.set_state(start["random"], self._device)
        self._set_generators(start["generators"])
        self._pass_start, self._skipped, self._iterator = start, skip, self._begin(skip)
        if skip and self._sample_order is not None:
            self._ahead.append(self._fetch())  # Only now does it pass over them.
            self._samples, self._fingerprint = self._sample_order.passed

    def _start_persistent_workers(self, *, is_later: bool) -> None:
        """Starts them before a later pass, as their loader draws their seed in its first alone."""
        if is_later and not self._stateful and getattr(self._loader, "persistent_workers", False):
            self._begin()

    def _begin(self, skip: int = 0) -> Iterator[Any]:
        self._has_begun = True
        return (
            iterate(self._loader) if self._sample_order is None else self._sample_order.begin(skip)
        )

    def _fetch(self) -> Any:
        if self._iterator is None:
            self._pass_start = {
                "random": rng.get_state(self._device),
                "generators": self._generator_states(),
                "is_first": not self._has_begun,
            }
            self._iterator = self._begin()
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
