"""Rebuilds an average of any length from snapshots, after training."""

from __future__ import annotations

import os
import warnings
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass
from typing import overload

import torch
from torch import Tensor
from tqdm.auto import tqdm

from corehooks._storage.files import Location, location
from corehooks._storage.urls import Url
from corehooks.core import _checks
from corehooks.ema import _profiles, _snapshots
from corehooks.ema.decay import power_exponent

# Of the squared error: a profile that is a tenth off.
_LARGEST_GOOD_ERROR = 0.01
# Solving takes memory by the square of the averages, and more than these add no precision.
_MOST_PROFILES = 1024


@dataclass(frozen=True)
class _Snapshot:
    path: Location
    profiles: list[_profiles.Profile]
    frozen_path: Location | None
    frozen: set[str]
    """Parameters that thawed later. Until then, each average of theirs is their value."""


@overload
def reconstruct_ema(
    directory: str | os.PathLike[str], sigma_rel: float, iteration: int | None = None
) -> dict[str, Tensor]: ...
@overload
def reconstruct_ema(
    directory: str | os.PathLike[str], sigma_rel: Sequence[float], iteration: int | None = None
) -> list[dict[str, Tensor]]: ...
def reconstruct_ema(
    directory: str | os.PathLike[str],
    sigma_rel: float | Sequence[float],
    iteration: int | None = None,
) -> dict[str, Tensor] | list[dict[str, Tensor]]:
    """The model's parameters and buffers, on the CPU, with an average of length `sigma_rel`.

    A list of lengths gives a list of state dicts, from one pass over the snapshots. `iteration`
    is that of a snapshot; by default, the newest. `directory` may be an fsspec URL.
    """
    several = isinstance(sigma_rel, Sequence) and not isinstance(sigma_rel, str)
    lengths: list[float] = list(sigma_rel) if several else [sigma_rel]  # type: ignore[arg-type, list-item]
    exponents = [power_exponent(length) for length in lengths]
    if not exponents:
        raise ValueError("sigma_rel is an empty list. Give at least one length.")
    folder = location("directory", directory)
    entries, history_lengths = _history(folder, iteration)
    entries, history_lengths = _subsample(entries, history_lengths)
    wanted = [(entries[0].profiles[0][0], exponent) for exponent in exponents]
    weights, worst = {}, torch.zeros(len(wanted), dtype=torch.float64, device="cpu")
    for count in {*history_lengths.values()}:
        stored = [profile for entry in entries[:count] for profile in entry.profiles]
        weights[count], errors = _profiles.solve(stored, wanted)
        worst = torch.maximum(worst, errors)
    for length, error in zip(lengths, worst.tolist(), strict=True):
        if error > _LARGEST_GOOD_ERROR:
            late = [name for name, count in history_lengths.items() if count < len(entries)]
            warnings.warn(
                f"These snapshots give sigma_rel={length} only roughly: its profile is up to "
                f"{error**0.5:.0%} off. That takes more snapshots, or a length nearer to theirs."
                + (f" The early ones lack {_checks.some_of(late)}." if late else ""),
                stacklevel=2,
            )

    results: list[dict[str, Tensor]] = [{} for _ in lengths]
    row = 0
    for age, entry in enumerate(tqdm(entries, desc="Snapshots", leave=False)):
        rows = slice(row, row + len(entry.profiles))
        row = rows.stop
        names = [name for name, count in history_lengths.items() if age < count]
        with _snapshots.reading(entry.path) as reader:
            for section in range(len(entry.profiles)):  # In the file's order, for a store's sake.
                for name in (name for name in names if name not in entry.frozen):
                    shares = weights[history_lengths[name]][rows][section]
                    _accumulate(results, name, reader.tensor(str(section), name), shares)
        if entry.frozen_path and entry.frozen:
            with _snapshots.reading(entry.frozen_path) as reader:
                for name in (name for name in reader.shapes("frozen") if name in entry.frozen):
                    shares = weights[history_lengths[name]][rows].sum(0)
                    _accumulate(results, name, reader.tensor("frozen", name), shares)
    _add_unaveraged_tensors(results, entries[0].path)
    return results if several else results[0]


def _history(folder: Location, iteration: int | None) -> tuple[list[_Snapshot], dict[str, int]]:
    """The snapshots of one run, newest first, and how many of them have each tensor.

    Each names the one before it, which shows up gaps and leaves out other runs.
    """
    present = _snapshots.iterations_in(folder)
    if not present and isinstance(folder, Url) and not folder.top.exists():
        raise FileNotFoundError(f"{folder} cannot be read: there is no {folder.top}.")
    if not present:
        raise FileNotFoundError(
            f"There are no snapshots in {folder}. EMASnapshotCallback writes them."
        )
    current = present[-1] if iteration is None else _checks.count("iteration", iteration)
    if current not in present:
        closest = min(present, key=lambda each: abs(each - current))
        raise FileNotFoundError(
            f"{folder} has no snapshot of iteration {current}. The nearest is {closest}."
        )
    entries: list[_Snapshot] = []
    while True:
        path = _snapshots.path_for(folder, current)
        with _snapshots.reading(path) as reader:
            manifest, shapes = reader.manifest, reader.shapes("0")
            if not entries:
                newest, history_lengths = shapes, dict.fromkeys(shapes, 0)
            unbroken = {name for name, count in history_lengths.items() if count == len(entries)}
            frozen_path = manifest["frozen"] and path.with_name(manifest["frozen"])
            frozen = _frozen_shapes(frozen_path, unbroken - shapes.keys())
            shapes = shapes | frozen
            # A parameter that was added or resized has a shorter history.
            going_on = {name for name in unbroken if shapes.get(name) == newest[name]}
            for name in going_on:
                history_lengths[name] += 1
            profiles = [(manifest["steps"], exponent) for exponent in manifest["exponents"]]
            entries.append(_Snapshot(path, profiles, frozen_path, going_on & frozen.keys()))
            if manifest["previous"] is None:
                return entries, history_lengths
            if not manifest["previous"] < current:
                raise ValueError(f"{path} has been renamed. Give it its own name back.")
            current = manifest["previous"]


def _subsample(
    entries: list[_Snapshot], history_lengths: dict[str, int]
) -> tuple[list[_Snapshot], dict[str, int]]:
    """Limits the number of snapshots: keeps the newest, and an even spread of the others."""
    most = max(8, _MOST_PROFILES // len(entries[0].profiles))
    if len(entries) <= most:
        return entries, history_lengths
    dense = most // 4
    spread = torch.linspace(dense, len(entries) - 1, most - dense, device="cpu").round().long()
    kept = sorted({*range(dense), *spread.tolist()})
    return [entries[age] for age in kept], {
        n: bisect_left(kept, c) for n, c in history_lengths.items()
    }


def _frozen_shapes(path: Location | None, names: set[str]) -> dict[str, tuple[int, ...]]:
    if not (path and names):
        return {}
    with _snapshots.reading(path) as reader:
        return {name: shape for name, shape in reader.shapes("frozen").items() if name in names}


def _accumulate(
    results: list[dict[str, Tensor]], name: str, value: Tensor, weights: Tensor
) -> None:
    for result, weight in zip(results, weights.tolist(), strict=True):
        if name not in result:
            result[name] = torch.zeros_like(
                value, dtype=torch.promote_types(value.dtype, torch.float32)
            )
        result[name].add_(value, alpha=weight)


def _add_unaveraged_tensors(results: list[dict[str, Tensor]], newest: Location) -> None:
    """Adds the newest snapshot's buffers, the frozen parameters and the tied names."""
    with _snapshots.reading(newest) as reader:
        rest = {name: reader.tensor("buffers", name) for name in reader.shapes("buffers")}
        aliases, frozen = reader.manifest["aliases"], reader.manifest["frozen"]
    if frozen:
        with _snapshots.reading(newest.with_name(frozen)) as reader:
            rest |= {name: reader.tensor("frozen", name) for name in reader.shapes("frozen")}
    for result in results:
        result.update(rest)
        result.update({alias: result[name] for alias, name in aliases.items()})
