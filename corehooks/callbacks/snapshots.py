"""Snapshots from which an average of any length can be rebuilt after training."""

from __future__ import annotations

import itertools
import math
import os
import warnings
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor, nn

from corehooks._checkpoint.lock import on_all_ranks
from corehooks._storage.files import Location, check_writable, location
from corehooks._torch import collectives, module_utils
from corehooks._torch.dtypes import dtype_named
from corehooks._torch.tensors import local, raw_bytes
from corehooks.callbacks._stages import check_stages, whole_model
from corehooks.callbacks.ema import EMACallback
from corehooks.core import _checks
from corehooks.ema import _snapshots
from corehooks.ema.decay import PowerDecay


class EMASnapshotCallback(EMACallback):
    """Keeps power-function averages, and writes them every so many steps and at the end.

    `reconstruct_ema` reads the snapshots. When training starts, those of steps that will be run
    again move to `directory/abandoned-N`. Validation is left to the raw weights.

    Args:
        directory: A folder, or an fsspec URL.
        dtype: float16 halves the files, and costs precision.
        device: Where to keep the averages. By default, beside the weights.
    """

    needed_hooks = ("on_before_zero_grad", "on_training_step_end")

    def __init__(
        self,
        directory: str | os.PathLike[str],
        every: int,
        sigma_rels: Sequence[float] = (0.05, 0.10),
        *,
        dtype: torch.dtype | str = torch.float32,
        device: torch.device | str | None = None,
    ) -> None:
        if not isinstance(sigma_rels, Sequence) or len(set(sigma_rels)) < max(1, len(sigma_rels)):
            raise ValueError(f"sigma_rels must be a list of different lengths, not {sigma_rels!r}.")
        decays = [PowerDecay(sigma_rel) for sigma_rel in sigma_rels]
        super().__init__(decays, device=device, validate_with=None)
        self._dtype = dtype_named("dtype", dtype, ("float32", "float16"))
        self._exponents = [decay.gamma for decay in decays]
        self._directory = location("directory", directory)
        self._every = _checks.count("every", every)
        self._previous: int | None = None  # The last snapshot's iteration,
        self._previous_steps = 0  # and the average's own step in it.
        self._frozen: tuple[int | None, str | None] = None, None  # A fingerprint and a file.

    def on_train_start(self, model: nn.Module, iteration: int = 0) -> None:
        super().on_train_start(model, iteration)
        check_stages(self._run, module_utils.plain_state(module_utils.unwrap(model)))
        if iteration < (self._previous or 0):  # A second fit, which moves the first one's files.
            self._previous, self._previous_steps, self._frozen = None, 0, (None, None)
        on_all_ranks(
            self._run, lambda: None if self._run.rank else self._prepare_directory(iteration)
        )

    def _prepare_directory(self, iteration: int) -> None:
        directory = self._directory
        check_writable("EMASnapshotCallback's directory", directory)
        names = directory.sizes()
        if self._previous and _snapshots.path_for(directory, self._previous).name not in names:
            warnings.warn(
                f"{directory} lacks this run's snapshot of iteration {self._previous}. New ones go "
                "there, but reconstruct_ema needs the earlier ones too. Copy them there, or resume "
                "with the directory that the run had.",
                stacklevel=1,
            )
        later = [name for name in names if _snapshots.iteration_of(directory / name) > iteration]
        free = (f"abandoned-{n}" for n in itertools.count(1) if f"abandoned-{n}" not in names)
        abandoned = next(free)
        for name in sorted(later, reverse=True):
            (directory / name).move_to(abandoned)

    def on_training_step_end(
        self, model: nn.Module, data_batch: Any, output_batch: Any, loss: Any, iteration: int = 0
    ) -> None:
        if iteration % self._every == 0:
            self._write_snapshot(iteration)

    def on_train_end(self, model: nn.Module, iteration: int = 0) -> None:
        super().on_train_end(model, iteration)
        self._write_snapshot(iteration)

    def state_dict(self) -> dict[str, Any]:
        """The state of an `EMACallback`, and which snapshot came last."""
        own = {"previous": self._previous, "steps": self._previous_steps, "frozen": self._frozen}
        return {**super().state_dict(), "snapshots": {**own, "exponents": self._exponents}}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Refuses the state of other `sigma_rels`."""
        own = state.get("snapshots", {})
        saved, ours = map(_sigma_rels_of, (own.get("exponents", ()), self._exponents))
        if saved != ours:
            raise ValueError(
                f"This state has other sigma_rels: {saved}, not {ours}. Resume with {saved}, from "
                "which reconstruct_ema gives any length."
            )
        super().load_state_dict(state)
        self._previous, self._previous_steps = own["previous"], own["steps"]
        self._frozen = own["frozen"][0], own["frozen"][1]

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._directory = location("directory", self._directory)

    def weights_loaded(self, model: nn.Module, state: Mapping[str, Any] | None) -> None:
        pass  # The snapshots are of the whole run, whichever weights the model ends with.

    def check_optimizers(self, model: nn.Module, optimizers: Sequence[Any]) -> None:
        pass  # It has no exclude=, so it serves optimizers that step together, as a GAN's may.

    def swaps(self, model: nn.Module) -> list[AbstractContextManager[None] | None]:
        return []

    def forget_run(self) -> None:
        super().forget_run()
        self._previous, self._previous_steps, self._frozen = None, 0, (None, None)

    def _write_snapshot(self, iteration: int) -> None:
        state = self.ema.state_dict()
        if state["steps"] == self._previous_steps:
            return  # Every step since was skipped.
        self._write_frozen({*state["averages"]["0"], *state["aliases"]}, iteration)
        fields = {
            "steps": state["steps"],
            "exponents": self._exponents,
            "previous": self._previous,
            "aliases": {
                k: v
                for each in collectives.gather(self._run, state["aliases"])
                for k, v in each.items()
            },
            "frozen": self._frozen[1],
        }
        self._write(_snapshots.path_for(self._directory, iteration), fields, self._tensors(state))
        self._previous, self._previous_steps = iteration, state["steps"]

    def _write_frozen(self, averaged: set[str], iteration: int) -> None:
        """Writes the frozen parameters if they have changed. They may be most of the model."""
        model = self.ema.tracked.model
        named = model.named_parameters(remove_duplicate=False)
        plain = {module_utils.plain_name(model, name): tensor.detach() for name, tensor in named}
        frozen = {name: tensor for name, tensor in plain.items() if name not in averaged}
        checksums = {name: zlib.crc32(raw_bytes(local(t))) for name, t in frozen.items()}
        all_checksums = collectives.gather(self._run, checksums)
        fingerprint = zlib.crc32(repr(all_checksums).encode())
        if not any(all_checksums):
            self._frozen = None, None
        elif fingerprint != self._frozen[0]:
            path = _snapshots.path_for(self._directory, iteration, "frozen")
            self._write(path, {}, (("frozen", n, t) for n, t in whole_model(self._run, frozen)))
            self._frozen = fingerprint, path.name

    def _tensors(self, state: dict[str, Any]) -> Iterator[tuple[str, str, Tensor]]:
        for section, averages in state["averages"].items():
            for name, average in whole_model(self._run, averages):
                narrow = self._dtype == torch.float16 and average.is_floating_point()
                yield section, name, average.half() if narrow else average
        for name, buffer in whole_model(self._run, state["buffers"]):
            yield "buffers", name, buffer

    def _write(
        self, path: Location, fields: dict[str, Any], tensors: Iterable[tuple[str, str, Tensor]]
    ) -> None:
        if self._run.rank == 0:
            _snapshots.write(path, fields, tensors)
        else:
            for _ in tensors:  # Gathering a tensor's shards takes every rank.
                pass


def _sigma_rels_of(exponents: Sequence[float]) -> list[float]:
    """The inverse of `power_exponent`."""
    return [round(math.sqrt((g + 1) / (g + 3)) / (g + 2), 9) for g in exponents]
