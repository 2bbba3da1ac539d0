"""Reads an average, and its step count, from what other libraries keep."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor, nn

from corehooks._step import stored_averages
from corehooks._torch import module_utils
from corehooks._torch.tensors import local, shard_for
from corehooks.core import _checks
from corehooks.ema._ema_state import Counts
from corehooks.ema._entries import Entry, is_excluded, refuse_mismatches, scan
from corehooks.ema.decay import Decay

State = Mapping[str, Any]


class Imported(NamedTuple):
    averages: list[State]
    """Each by the model's names."""
    steps: int | None


def find(source: Any, entries: Sequence[Entry]) -> Imported:
    """The averages in a module, in a state dict or in anything that has one."""
    if isinstance(source, str | os.PathLike):
        raise TypeError("Pass what the file holds, as from torch.load or corehooks.read_weights.")
    if isinstance(source, nn.Module):
        # Not by its state_dict, which may rename or copy the tensors.
        source = {name: e.tensor for e in scan(module_utils.unwrap(source)) for name in e.names}
    elif not isinstance(source, Mapping) and callable(getattr(source, "state_dict", None)):
        source = source.state_dict()
    if not isinstance(source, Mapping):
        raise TypeError(
            f"An average must be a module or a state dict, not a {type(source).__name__}."
        )
    if not _names(entries).isdisjoint(source.keys() - {"step", "version"}):
        return Imported([source], None)
    for keys, read in _FORMATS:
        if keys <= source.keys():
            return read(source, entries)
    return _read_wrapped_module(source, entries)


def match(tensors: State, entries: Sequence[Entry], needed: Sequence[Entry]) -> dict[Entry, Tensor]:
    """The tensor for each entry that has one. Raises with every mismatch."""
    found = {e: tensors[name] for e in entries for name in reversed(e.names) if name in tensors}
    names = _names(entries)
    problems = {
        "Not in the source": [entry.name for entry in needed if entry not in found],
        "Not in the model": [
            str(n) for n in tensors if n not in names and not str(n).endswith("_extra_state")
        ],
        "Of another shape": [
            f"{entry.name} (given {tuple(getattr(value, 'shape', ()))}, "
            f"here {tuple(entry.tensor.shape)})"
            for entry, value in found.items()
            if not isinstance(value, Tensor) or value.shape != entry.tensor.shape
        ],
        "Without values": [
            e.name for e, value in found.items() if getattr(value, "is_meta", False)
        ],
    }
    refuse_mismatches("That average does not fit this model; nothing was loaded.", problems)
    return found


def check_source(model: nn.Module, source: Any, exclude: Sequence[str]) -> None:
    """Raises what `EMA.load_average` would for a source that does not fit."""
    entries = scan(module_utils.unwrap(model))
    needed = [e for e in entries if e.tensor.requires_grad and not is_excluded(e, exclude)]
    for average in find(source, entries).averages:
        match(average, entries, needed)


def values_to_load(
    included: Sequence[Entry], loaded: Mapping[int, Mapping[Entry, Tensor]], averages: int
) -> dict[Entry, list[Tensor | None]]:
    """For each entry, what each average gets. A frozen parameter that is as loaded needs none."""
    values = {}
    for entry in included:
        given = [loaded.get(index, {}).get(entry) for index in range(averages)]
        if entry.values or any(v is not None and not _equal(v, entry.tensor) for v in given):
            values[entry] = given
    return values


def counts_after_loading(
    before: Counts,
    decays: Sequence[Decay],
    indices: Sequence[int],
    steps: int | None,
    run_steps: int,
) -> Counts:
    """The counts once the averages at `indices` hold a source that has seen `steps`."""
    t = max(before.steps, run_steps) if steps is None else steps
    others = [decay for i, decay in enumerate(decays) if i not in indices and callable(decay)]
    if others and before.steps and t != before.steps:
        raise ValueError(
            f"The averages share one step count, so the source's {t} would move {others[0]} away "
            f"from its step {before.steps}. Pass steps={before.steps}, or use an EMA for each."
        )
    forgetful = [d for i in indices if callable(d := decays[i]) and d(t + 1) < 0.5]
    if steps is None and forgetful:
        raise ValueError(
            f"The source has no step count, so {forgetful[0]} would start at step {t + 1}, and "
            "forget the loaded average at once. Pass the steps that it has seen: start_steps= in "
            "EMACallback, or steps= in load_average."
        )
    return Counts(max(before.updates if steps is None else steps, 1), t)


def _read_ema_callback(state: State, entries: Sequence[Entry]) -> Imported:
    if state.get("ema") is None:
        raise ValueError("That EMACallback had not started, so it has no average.")
    return _read_ema(state["ema"], entries)


def _read_ema(state: State, entries: Sequence[Entry]) -> Imported:
    _checks.state_version("an EMA's state", state, stored_averages.VERSION)
    averages = range(len(state["averages"]))
    return Imported(
        [stored_averages.tensors_of(state, index) for index in averages], state["steps"]
    )


def _read_diffusers(state: State, entries: Sequence[Entry]) -> Imported:
    return Imported([_by_position(state["shadow_params"], entries)], state["optimization_step"])


def _read_torch_ema(state: State, entries: Sequence[Entry]) -> Imported:
    return Imported([_by_position(state["shadow_params"], entries)], state["num_updates"])


def _read_ema_pytorch(state: State, entries: Sequence[Entry]) -> Imported:
    return Imported([_under("ema_model.", state, entries)], int(state["step"]))


def _read_timm_checkpoint(state: State, entries: Sequence[Entry]) -> Imported:
    return _read_wrapped_module(state["state_dict_ema"], entries)


def _read_weight_averaging(state: State, entries: Sequence[Entry]) -> Imported:
    return Imported([state["state_dict"]], int(state["averaging_state"]["n_averaged"]))


def _read_wrapped_module(state: State, entries: Sequence[Entry]) -> Imported:
    """Reads the state of timm's ModelEmaV3, or of torch's AveragedModel."""
    is_wrapped = any(str(name).startswith("module.") for name in state.keys() - _names(entries))
    count = state.get("n_averaged")
    tensors = _under("module." if is_wrapped else "", state, entries)
    return Imported([tensors], None if count is None else int(count))


def _refuse_bridged_checkpoint(state: State, entries: Sequence[Entry]) -> NoReturn:
    raise ValueError(
        "That checkpoint holds the state of corehooks' callbacks. For their average, pass "
        "corehooks.read_weights(path, 0), and its steps."
    )


def _refuse_lightning_checkpoint(state: State, entries: Sequence[Entry]) -> NoReturn:
    raise ValueError(
        "That checkpoint has no average that is marked as one. If its weights are an average, as "
        "in NeMo's -EMA.ckpt, pass checkpoint['state_dict']. Otherwise pass the checkpoint that "
        "WeightAveraging took part in."
    )


def _refuse_weight_averaging_state(state: State, entries: Sequence[Entry]) -> NoReturn:
    raise ValueError("That has no average. Pass the checkpoint that WeightAveraging took part in.")


# The keys that tell a format, and its reader. The first row that fits is taken.
_FORMATS: list[tuple[set[str], Callable[[State, Sequence[Entry]], Imported]]] = [
    ({"pending_steps"}, _read_ema_callback),
    ({"version", "averages"}, _read_ema),
    ({"shadow_params", "optimization_step"}, _read_diffusers),
    ({"shadow_params", "num_updates"}, _read_torch_ema),
    ({"initted", "step"}, _read_ema_pytorch),
    ({"state_dict_ema"}, _read_timm_checkpoint),
    ({"averaging_state", "state_dict"}, _read_weight_averaging),
    ({"corehooks"}, _refuse_bridged_checkpoint),
    ({"pytorch-lightning_version"}, _refuse_lightning_checkpoint),
    ({"latest_update_step"}, _refuse_weight_averaging_state),
]


def _names(entries: Sequence[Entry]) -> set[str]:
    return {name for entry in entries for name in entry.names}


def _under(prefix: str, state: State, entries: Sequence[Entry]) -> dict[str, Any]:
    names = _names(entries)
    inside = {str(k)[len(prefix) :]: v for k, v in state.items() if str(k).startswith(prefix)}
    return {_unwrapped(key, names): value for key, value in inside.items()}


def _unwrapped(key: str, names: set[str]) -> str:
    """The model's name for a key. The other library may have had it compiled, or inside DDP."""
    plain = module_utils.without_wrappers(key)
    return next(
        (name for name in (key, plain, plain.removeprefix("module.")) if name in names), plain
    )


def _by_position(tensors: Sequence[Tensor], entries: Sequence[Entry]) -> dict[str, Tensor]:
    """Names a list that was made from `model.parameters()`, or from the trainable parameters."""
    parameters = [entry for entry in entries if not entry.is_buffer]
    trained = [entry for entry in parameters if entry.tensor.requires_grad]
    for order in (parameters, trained):
        if len(order) == len(tensors):
            return {entry.name: tensor for entry, tensor in zip(order, tensors, strict=True)}
    raise ValueError(
        f"The state has {len(tensors)} tensors without names, but the model has {len(parameters)} "
        f"parameters, of which {len(trained)} train. Pass a dict that has their names."
    )


def _equal(value: Tensor, live: Tensor) -> bool:
    return torch.equal(shard_for(value.detach(), live).to(local(live)), local(live))
