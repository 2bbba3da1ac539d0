"""Writes any nested state exactly, with its tensors in torch.distributed.checkpoint.

That format changes keys and dtypes, drops empty dicts, and keeps one rank's copy of whatever is
not sharded. So it gets a flat dict of tensors alone. Each rank saves the rest as a skeleton: its
state, with placeholders for the tensors.
"""

from __future__ import annotations

import copy
import sys
import threading
import time
import warnings
import zlib
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from itertools import chain
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn

from corehooks._checkpoint import folders, subclasses
from corehooks._checkpoint._trees import map_leaves
from corehooks._checkpoint.folders import CheckpointError
from corehooks._checkpoint.lock import Claim, Superseded
from corehooks._checkpoint.manifest import FORMAT, MANIFEST, Manifest
from corehooks._storage import _files
from corehooks._torch import _ranks
from corehooks._torch._tensors import (
    is_dtensor,
    is_finite,
    local,
    placement,
    raw_bytes,
    sharded_like,
)
from corehooks.core import _checks

T = TypeVar("T")
# torch spends 0.4 ms on each tensor, however small. So many small ones are packed.
_SMALL_BYTES, _MANY = 1 << 16, 4096


class StagedState:
    """One rank's state, ready to write. With `copy`, it is safe from further training.

    Args:
        finite: The paths, or their beginnings, at which NaN or infinity means a run gone wrong.
    """

    def __init__(
        self,
        state: dict[str, Any],
        model: Mapping[str, Any],
        *,
        copy: bool,
        finite: Collection[str] = (),
    ) -> None:
        self._copy, self._finite = copy, finite
        self._sharded = {name: tensor for name, tensor in model.items() if is_dtensor(tensor)}
        self._like = {(placement(t), t.shape): name for name, t in self._sharded.items()}
        self._tensors: dict[str, Tensor] = {}
        self._records: dict[str, dict[str, Any]] = {}
        self._placeholders: dict[int, tuple[object, torch.Size]] = {}
        self._loadable: set[type] = set()
        self._skeleton = {key: map_leaves(self._take, part, key) for key, part in state.items()}

    def contents(self, ranks: int) -> tuple[bytes, dict[str, Tensor]]:
        """This rank's own file, and the tensors by their keys."""
        tensors = self._packed()
        keys = {
            # Ranks whose values agree get the same key, and so the tensor is stored once.
            name: name if ranks == 1 or is_dtensor(tensor) else f"{name}#{_checksum(tensor):08x}"
            for name, tensor in tensors.items()
        }
        inner = {"state": self._skeleton, "tensors": list(self._records.values())}
        outer = {"keys": keys, "skeleton": subclasses.serialised(inner)}
        return subclasses.serialised(outer), {keys[name]: t for name, t in tensors.items()}

    def nonfinite(self) -> list[str]:
        return [
            name
            for name, tensor in self._tensors.items()
            if (name in self._finite or name.partition("/")[0] in self._finite)
            and not is_finite(local(tensor))
        ]

    def _packed(self) -> dict[str, Tensor]:
        small = {
            name: tensor
            for name, tensor in self._tensors.items()
            if not is_dtensor(tensor)
            and 0 < tensor.nbytes <= _SMALL_BYTES
            and "bytes" not in self._records[name]
        }
        if len(small) < _MANY:
            return self._tensors
        packs: dict[str, bytearray] = {}
        for name, tensor in small.items():
            pack = f"{name.partition('/')[0]}#small"
            self._records[name] |= {
                "pack": pack,
                "offset": len(packs.setdefault(pack, bytearray())),
            }
            packs[pack] += raw_bytes(tensor)
        for name in small:
            self._records[name]["bytes"] = len(packs[self._records[name]["pack"]])
        large = {name: tensor for name, tensor in self._tensors.items() if name not in small}
        return large | {name: torch.frombuffer(p, dtype=torch.uint8) for name, p in packs.items()}

    def _take(self, value: Any, path: str) -> Any:
        if id(value) in self._placeholders:  # Tied weights are stored once.
            return self._placeholders[id(value)][1]
        numpy = sys.modules.get("numpy")
        if numpy and isinstance(value, numpy.number | numpy.bool_ | numpy.str_):
            return value.item()  # Schedules that use numpy put these among the learning rates.
        is_array = numpy and type(value) is numpy.ndarray and value.dtype.kind in "biufc"
        tensor = torch.from_numpy(value.copy()) if is_array else value
        if not isinstance(tensor, Tensor) or tensor.layout != torch.strided or tensor.is_meta:
            subclasses.check_loadable(value, path)
            return copy.deepcopy(value) if self._copy else value
        tensor = tensor.detach()
        if is_dtensor(tensor) and any(each.is_partial() for each in tensor.placements):
            tensor = tensor.full_tensor()
        while path in self._tensors:  # The keys 0 and "0", say.
            path += "'"
        placeholder = torch.Size(list(tensor.shape))  # Known again by its identity.
        record = self._records[path] = {
            "name": path,
            "placeholder": placeholder,
            "dtype": tensor.dtype,
            "kind": "numpy" if is_array else local(tensor).device.type,
            **({"parameter": True} if isinstance(value, nn.Parameter) else {}),
            **self._sharding(tensor),
        }
        if subclasses.is_more_than_values(local(tensor), path):
            tensor = self._pickled(local(tensor), record)
        elif self._copy:
            tensor = sharded_like(local(tensor).to("cpu", copy=True), tensor)
        self._tensors[path] = tensor
        self._placeholders[id(value)] = value, placeholder
        return placeholder

    def _pickled(self, tensor: Tensor, record: dict[str, Any]) -> Tensor:
        if "mesh_of" in record:
            raise CheckpointError(
                f"The state {record['name']} has shards of a {type(tensor).__name__}, and is "
                "sharded like no tensor of the model, so it could not be loaded. Store it plain."
            )
        if type(tensor) not in self._loadable:
            subclasses.check_loadable(tensor, record["name"])
            self._loadable.add(type(tensor))
        content = subclasses.as_bytes(tensor)
        record["bytes"] = len(content)
        return content

    def _sharding(self, tensor: Tensor) -> dict[str, Any]:
        """Said in terms of the model's tensors, as the next run may have another mesh."""
        if not is_dtensor(tensor):
            return {}
        if like := self._like.get((placement(tensor), tensor.shape)):
            return {"like": like}
        meshed = (name for name, t in self._sharded.items() if t.device_mesh == tensor.device_mesh)
        dims = [getattr(each, "dim", None) for each in tensor.placements]
        return {"mesh_of": next(meshed, None), "dims": dims}


def _checksum(tensor: Tensor) -> int:
    return zlib.crc32(raw_bytes(tensor), zlib.crc32(f"{tensor.dtype}{tensor.shape}".encode()))


class Save:
    """Writes one checkpoint. Its collectives have their own group, so any thread may run it."""

    def __init__(
        self,
        run: _ranks.Ranks,
        claim: Claim,
        iteration: int,
        ephemeral: bool = False,
        pinned: Collection[int] = (),
    ) -> None:
        self.folder, self.iteration = folders.folder_for(claim.directory, iteration), iteration
        self._claim, self._ephemeral, self._pinned = claim, ephemeral, sorted(pinned)
        self._rank, self._world_size = run.rank, run.world_size
        alone = self._world_size == 1
        self._group = None if alone else _ranks.side_group(run.process_group, "checkpoint")
        self._attempt = folders.new_attempt()  # Rank 0's is used.
        self._started = time.perf_counter()
        self.elapsed = 0.0
        self.nonfinite: list[str] = []
        self.error: BaseException | None = None
        self.done = threading.Event()
        """Not Thread.join, which after an interrupt may claim that a running thread has ended."""

    def write(self, state: StagedState, keep_last: int | None) -> None:
        """Sets `error` if it fails, and `done` in any case."""
        try:
            self._write(state)
            self.elapsed = time.perf_counter() - self._started
        except BaseException as error:
            self.error = error
        try:
            if self._rank == 0 and self.error is None:
                self._delete_outdated(keep_last)
            elif self._rank == 0:
                self._discard()
        except Superseded:
            pass  # The next save stops this job, on all ranks together.
        except OSError as error:
            warnings.warn(f"An old checkpoint could not be deleted: {error}", stacklevel=1)
        finally:
            self.done.set()

    def _write(self, state: StagedState) -> None:
        from corehooks._checkpoint import distcp

        first = self._rank == 0
        self.nonfinite = list(dict.fromkeys(chain(*self._together(state.nonfinite))))
        if weights := [name for name in self.nonfinite if not name.startswith("optimizer/")]:
            raise FloatingPointError(
                f"At iteration {self.iteration}, {_checks.some_of(weights, 3)} hold NaN or "
                "infinity, so the run stops without saving. Older checkpoints are untouched. To "
                "skip bad batches, clip the gradients, as with FusedAdamW(max_grad_norm=1)."
            )
        self._attempt = self._together(lambda: self._begin() if first else "")[0]
        data = folders.data_of(self.folder, self._attempt)
        tensors: dict[str, Tensor] = {}
        written: dict[str, tuple[int, int]] = {}

        def write_skeleton() -> None:
            content, flat = state.contents(self._world_size)
            tensors.update(flat)
            (data / (name := folders.rank_file(self._rank))).create(content)
            written[name] = len(content), zlib.crc32(content)

        def write_tensors() -> tuple[dict[str, tuple[int, int]], list[int]]:
            return written | distcp.save(tensors, data, self._group), self._pinned

        self._together(write_skeleton)
        files, pinned = zip(*self._together(write_tensors), strict=True)
        self._pinned = sorted({iteration for each in pinned for iteration in each})
        everyones = sorted(entry for each in files for entry in each.items())
        manifest = Manifest(
            format=FORMAT,
            iteration=self.iteration,
            world_size=self._world_size,
            ephemeral=self._ephemeral,
            files={name: size for name, (size, _) in everyones},
            checksums={name: checksum for name, (_, checksum) in everyones},
            finite=not self.nonfinite,
            pinned=self._pinned,
            data=self._attempt,
        )
        self._together(lambda: self._commit(manifest) if first else None)

    def _begin(self) -> str:
        if self.folder.name in self._claim.listing():  # One with NaN, which the resume passed over.
            for manifest in folders.manifests_of([self.folder], {}).values():
                if not manifest.finite:
                    folders.delete(self.folder, {manifest.data})
        folders.mark(self.folder, self._attempt)
        return self._attempt

    def _commit(self, manifest: Manifest) -> None:
        missing = folders.missing_from(self.folder, manifest)
        self._claim.listing()
        if missing:
            raise OSError(f"on rank 0, {missing}. All ranks must share the file system or store")
        try:
            folders.commit(self.folder, manifest)
        except OSError:
            self._claim.listing()  # A newer job may have saved this step, which says more.
            raise
        try:
            with suppress(OSError):  # The checkpoint exists, whatever the store does next.
                self._claim.listing()
        except Superseded:  # Between the check and the commit, so its sweep may have come first.
            if folders.missing_from(self.folder, manifest):
                folders.mark(self.folder, self._attempt)
                (self.folder / MANIFEST).unlink(missing_ok=True)
            raise
        self._claim.manifests[self.folder] = manifest

    def _delete_outdated(self, keep_last: int | None) -> None:
        claim = self._claim
        folders.unmark(self.folder, self._attempt)
        names = claim.listing()
        folders.sweep(claim.directory, names)
        checkpoints = folders.checkpoints_in(claim.directory, names)
        checkpoints = checkpoints[: checkpoints.index(self.folder) + 1]  # Later ones hold NaN.
        claim.manifests = folders.manifests_of(checkpoints, claim.manifests)
        folders.prune(claim.manifests, keep_last, self._pinned)

    def _discard(self) -> None:
        with suppress(OSError):  # A newer job may have swept the first marker. A disk may be full.
            folders.mark(self.folder, self._attempt)
        with suppress(OSError):  # The next job sweeps it.
            folders.clear(self.folder, self._attempt)

    def _together(self, action: Callable[[], T]) -> list[T]:
        """Runs the action on each rank, and raises on all if it failed on any."""
        outcome: tuple[Any, str | None]
        failure = None
        try:
            outcome = action(), None
        except Superseded as error:
            outcome = None, str(error)
        except Exception as error:
            outcome, failure = (None, _files.cause_of(error)), error
        outcomes: list[Any] = [outcome] * self._world_size
        if self._group is not None:
            dist.all_gather_object(outcomes, outcome, group=self._group)
        if cause := next((cause for _, cause in outcomes if cause), None):
            raise CheckpointError(
                f"Saving {self.folder} failed, and older checkpoints are untouched: {cause}"
            ) from failure
        return [result for result, _ in outcomes]
