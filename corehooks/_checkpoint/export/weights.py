"""The scored weights, the raw ones, their masters or an average, as a plain state dict."""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from corehooks._checkpoint import folders
from corehooks._checkpoint.collector import collector_paused
from corehooks._checkpoint.export.sources import Source, sources_at
from corehooks._checkpoint.folders import CheckpointError
from corehooks._checkpoint.reader import again_if_deleted
from corehooks._step import stored_averages
from corehooks._storage.files import Location, location
from corehooks._storage.local import LocalPath
from corehooks._storage.urls import StoreError
from corehooks._torch.dtypes import dtype_named
from corehooks.core import _checks

DTYPES = ("float32", "bfloat16", "float16", "float64")


def read_weights(
    path: str | os.PathLike[str],
    ema: int | None = None,
    *,
    raw: bool = False,
    masters: bool = False,
    dtype: torch.dtype | str | None = None,
) -> dict[str, Any]:
    """A state dict on the CPU, read without the model's code or its ranks.

    By default it has the weights that validation scored, or the raw ones if the checkpoint does not
    say. That may be `Trainer`'s, Lightning's, Hugging Face's, OLMo-core's, Cosmos's or timm's.

    Args:
        path: One checkpoint, or a folder of numbered ones for its newest. It may be an fsspec URL.
        ema: The number of an average, counted through all callbacks and then the trainer's own.
        raw: The weights that training goes on from.
        masters: The fp32 master weights, in place of the raw weights that are rounded from them.
        dtype: What to cast the floating-point tensors to. By default, as they were saved.
    """
    return export(path, ema, raw=raw, masters=masters, dtype=dtype)[0]


@collector_paused()
def export(
    path: str | os.PathLike[str],
    ema: int | None,
    *,
    raw: bool,
    masters: bool,
    dtype: torch.dtype | str | None,
) -> tuple[dict[str, Any], str]:
    """What `read_weights` gives, and which weights those are, in words."""
    index = _checks.optional_count("ema", ema, 0)
    if _checks.flag("raw", raw) and index is not None:
        raise ValueError("Ask for an average or for the raw weights, not both.")
    target = None if dtype is None else dtype_named("dtype", dtype, DTYPES)
    if _checks.flag("masters", masters) and index is not None:
        raise ValueError("An average is in fp32 already. Ask for it or for the masters, not both.")
    checkpoint = location("path", path)
    if isinstance(checkpoint, Path) and checkpoint == Path(path).absolute():
        checkpoint = LocalPath(path)  # Messages then name it as it was given.
    try:
        weights, which = again_if_deleted(lambda: _read(checkpoint, index, raw, masters))
    except StoreError as error:
        raise folders.unreachable(checkpoint, error) from error
    if target is None:
        return weights, which
    cast = {id(t): t.to(target) for t in weights.values() if _is_float(t)}  # Ties stay ties.
    return {name: cast.get(id(value), value) for name, value in weights.items()}, which


def _read(
    checkpoint: Location, index: int | None, raw: bool, masters: bool
) -> tuple[dict[str, Any], str]:
    weights: dict[str, Any] = {}
    is_chosen = raw or masters or index is not None
    sources = sources_at(checkpoint, needs_our_state=is_chosen)
    if is_chosen and any("lacks_raw" in group for group in sources[0].groups):
        raise CheckpointError(
            "this checkpoint was saved with the weights alone, and those are the average that "
            "validation scores. Ask for no particular weights, or name a whole checkpoint."
        )
    choose: Callable[[Source], dict[str, Any]]
    if index is not None:
        choose, which = partial(_average, index=index), f"average {index}"
    elif not is_chosen and any(map(_has_an_average_as_result, sources)):
        choose, which = _result, "the average that validation scores"
    else:
        # A file with no state of ours may have been saved after an average was applied.
        is_known = sources[0].groups or sources[0].other_averages
        kind = "master" if masters else "raw" if is_known else "saved"
        choose, which = partial(_raw, masters=masters), f"the {kind} weights"
    for source, names in zip(sources, _new_names_by_source(sources), strict=True):
        if names or source is sources[0]:
            chosen = choose(source)
            weights |= source.fetch(
                chosen if source is sources[0] else {name: chosen[name] for name in names}
            )
    return weights, which


def _has_an_average_as_result(source: Source) -> bool:
    is_recorded = any("result" in group for group in source.groups)
    is_applied = any("raw" in state for state in _callback_states(source))
    is_named = any(group.get("result") or "lacks_raw" in group for group in source.groups)
    return (is_recorded and is_applied) or is_named


def _result(source: Source) -> dict[str, Any]:
    """The source's weights with its recorded averages, in the model's names and dtypes."""
    weights, own = source.weights, source.model_names.keys()
    averages, dtypes = dict[str, Tensor](), dict[str, Any]()
    for group in source.groups:
        recorded = stored_averages.result_in(group)
        # Beside "raw", the file has the averages already, but Hugging Face may have renamed them.
        is_renamed = not own <= weights.keys() and own <= recorded.keys() | weights.keys()
        if "raw" not in group or is_renamed:
            averages |= recorded
            dtypes |= group.get("raw", {})
    if not averages:
        return weights
    return _in_the_dtypes_of(source.fetch(_replace_tensors(source, averages)), dtypes | weights)


def _is_float(value: object) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point()


def _new_names_by_source(sources: list[Source]) -> list[list[str]]:
    """For each rank, the names that no earlier rank has, as pipeline stages differ.

    It raises if one name means different parameters.
    """
    first: dict[str, Source] = {}
    for source in sources:
        doubtful: dict[int, list[str]] = defaultdict(list)
        for name, value in source.weights.items():
            earlier = first.setdefault(name, source)
            if earlier is source or not (source.stored and earlier.stored):
                continue
            if source.stored.is_parameter(value) and (
                source.stored.key_of(value) != earlier.stored.key_of(earlier.weights[name])
            ):
                doubtful[id(earlier)].append(name)
        for names in doubtful.values():
            _check_equal(names, first[names[0]], source)
    return [[name for name in each.weights if first[name] is each] for each in sources]


def _check_equal(names: list[str], first: Source, second: Source) -> None:
    """Raises unless two ranks saved equal tensors under these names.

    It reads them together, since small tensors lie in a pack that is read whole.
    """
    values = (each.fetch([each.weights[name] for name in names]) for each in (first, second))
    for name, one, other in zip(names, *values, strict=True):
        if not _same(one, other):
            raise CheckpointError(
                f"The ranks saved different values as {name}, so there is no one model. Name "
                "each stage's layers as they are in the whole model."
            )


def _same(first: Tensor, second: Tensor) -> bool:
    return first.shape == second.shape and bool(first.isclose(second, 0, 0, equal_nan=True).all())


def _callback_states(source: Source) -> list[dict[str, Any]]:
    """The states of the EMACallbacks, and then the states of the snapshot callbacks."""
    states = (each for group in source.groups for each in group["callbacks"]["callbacks"].values())
    ours = [each for each in states if stored_averages.is_of_ema_callback(each)]
    return sorted(ours, key=stored_averages.is_for_snapshots)


def _average(source: Source, index: int) -> dict[str, Any]:
    ours: list[tuple[Any, int]] = []
    for state in _callback_states(source):
        if ema := state.get("ema"):
            _checks.state_version("an EMA's state", ema, stored_averages.VERSION)
        indices = map(int, ema["averages"]) if ema else range(state.get("unstarted", 1))
        ours += [(ema, each) for each in indices]
    count = len(ours) + len(source.other_averages)
    if not (source.other_averages or any(ema for ema, _ in ours)):
        raise CheckpointError(
            "this checkpoint has no average: it had no EMACallback, or none had started."
        )
    if index >= count:
        raise CheckpointError(f"there is no average {index}: choose from 0 to {count - 1}.")
    if index >= len(ours):
        return source.other_averages[index - len(ours)]()
    if not ours[index][0]:
        raise CheckpointError(f"average {index} had not started yet. Choose another.")
    if not ours[index][0]["num_updates"]:
        raise CheckpointError(
            f"average {index} was never updated, and holds the weights as they were at its start. "
            "Export the raw weights, or a later checkpoint."
        )
    return _replace_tensors(
        source, _stored_raw_weights(source) | stored_averages.tensors_of(*ours[index])
    )


def _replace_tensors(source: Source, others: Mapping[str, Tensor]) -> dict[str, Any]:
    """The source's weights with `others`, which go by the model's names, in their places."""
    weights, own = source.weights, source.model_names
    keys = {name: name if name in weights else source.stored_name(name) for name in others}
    renamed = {
        key: others[name]
        for name, key in keys.items()
        if key in weights and (key == name or weights[key].shape == others[name].shape)
    }
    # Some files hold a tied weight under only one of its names.
    placed = set(map(id, renamed.values()))
    strays = [name for name, key in keys.items() if key and id(others[name]) not in placed]
    if others and not (renamed or strays):
        raise CheckpointError(
            f"these weights have none of the tensors that trained, such as {next(iter(others))}. "
            "If the checkpoint has several adapters, name the folder of the one that trained."
        )
    # Hugging Face renames or splits some models' tensors in its files. Use the model's own names.
    if strays and others.keys() <= own.keys() <= others.keys() | weights.keys():
        return {name: others[name] if name in others else weights[name] for name in own}
    if strays:
        raise CheckpointError(
            f"the model stores {_checks.some_of(strays)} in another form, which takes its code to "
            "make. Resume the run, and save ema.model_state_dict()."
        )
    return {name: renamed.get(name, raw) for name, raw in weights.items()}


def _stored_raw_weights(source: Source) -> dict[str, Any]:
    """The raw weights that were stored beside an applied average, under all their names."""
    states = _callback_states(source)
    holders = [each for each in (*source.groups, *states) if "raw" in each]
    raw = {name: value for each in holders for name, value in each["raw"].items()}
    aliases = [pair for each in states for pair in (each["ema"] or {}).get("aliases", {}).items()]
    return raw | {alias: raw[name] for alias, name in aliases if name in raw}


def _raw(source: Source, masters: bool) -> dict[str, Any]:
    raw = source.fetch(_stored_raw_weights(source))
    # After `apply_at_end`, that has the masters of what was averaged.
    has_masters = any("raw" in each for each in _callback_states(source))
    if raw and not has_masters:
        source = replace(source, weights=source.fetch(_replace_tensors(source, raw)))
    if not has_masters:
        found = _masters_in(source) if masters else {}
        if masters and not found:
            raise CheckpointError(
                "this checkpoint has no master weights that can be named. Those of a FusedAdamW or "
                "MasterWeightOptimizer can, under the Trainer, Lightning or Hugging Face."
            )
        return _with_masters(source, found)
    weights = source.fetch(_replace_tensors(source, raw))
    if not masters:
        return _in_the_dtypes_of(weights, source.weights)
    # The masters of the rest are still in the optimizer.
    others = {name: master for name, master in _masters_in(source).items() if name not in raw}
    return _with_masters(replace(source, weights=weights), others)


def _in_the_dtypes_of(weights: dict[str, Any], like: Mapping[str, Any]) -> dict[str, Any]:
    cast = {id(t): t.to(like.get(n, t).dtype) for n, t in weights.items() if _is_float(t)}
    return {name: cast.get(id(value), value) for name, value in weights.items()}


def _masters_in(source: Source) -> dict[str, Any]:
    """The optimizers' masters, by the names of their parameters."""
    names: list[Any] = next(filter(None, (group.get("optimized") for group in source.groups)), [])
    found, first = {}, source.model_names
    for optimizer, named in zip(source.optimizers(), names, strict=False):
        for group, group_names in zip(optimizer["param_groups"], named, strict=True):
            for key, name in zip(group["params"], group_names, strict=True):
                known = name in source.weights or name in first
                if known and "master_weight" in optimizer["state"].get(key, {}):
                    found[name] = optimizer["state"][key]["master_weight"]
    return found


def _with_masters(source: Source, found: dict[str, Any]) -> dict[str, Any]:
    if not found:
        return source.weights
    first = source.model_names
    weights, found = source.fetch([source.weights, found])
    tied = {first.get(name, name): master for name, master in found.items()}
    found |= {name: tied[each] for name, each in first.items() if each in tied}
    chosen, masters = (
        _replace_tensors(replace(source, weights=weights), found),
        {*map(id, found.values())},
    )
    fresh: dict[int, Tensor] = {}
    for name, master in chosen.items():
        if id(master) in masters and name in weights and weights[name].shape == master.shape:
            # One that no longer rounds to its weight is out of date, as the next step would find.
            weight = weights[name]
            current = master.where(master.to(weight.dtype) == weight, weight.float())
            fresh[id(weight)] = fresh.setdefault(id(master), current)
    return {name: fresh.get(id(value), value) for name, value in chosen.items()}
