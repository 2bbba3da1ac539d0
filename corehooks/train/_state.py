"""What a checkpoint holds, and how it goes back into a run."""

from __future__ import annotations

import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from corehooks._checkpoint import subclasses
from corehooks._checkpoint.collector import collector_paused
from corehooks._checkpoint.folders import CheckpointError
from corehooks._checkpoint.lock import on_all_ranks
from corehooks._checkpoint.reader import Checkpoint
from corehooks._checkpoint.staging import StagedState
from corehooks._step import stored_averages
from corehooks._storage.files import Location
from corehooks._torch import collectives, module_utils, rng
from corehooks._torch.layout import restore_layouts
from corehooks._torch.optimizers import (
    inner_optimizers,
    is_ours,
    keep_settings_on_their_devices,
    kind_of,
    master_pairs,
    optimized_names,
    parameters_of,
    restore_dtypes,
)
from corehooks._torch.tensors import local, shard_for, sharded_like
from corehooks.core import _checks
from corehooks.train import _matching
from corehooks.train._added_groups import missing_groups
from corehooks.train._frozen import FrozenWeights
from corehooks.train._model_runner import ModelRunner
from corehooks.train._settings import ScriptSettings
from corehooks.train._step_runner import StepRunner


def stage(
    runner: StepRunner,
    settings: ScriptSettings,
    callbacks: dict[str, Any],
    extras: dict[str, Any],
    frozen_weights: FrozenWeights | None,
    *,
    copy: bool,
) -> StagedState:
    """This rank's state for a checkpoint, without the frozen weights if those are given."""
    model = module_utils.plain_state(runner.model)
    live = module_utils.live_tensors(runner.model)
    tensors = live | model
    state: dict[str, Any] = {
        "model": model,
        "outside": _outside_of_the_model(runner.optimizer, tensors),
        **settings.freezing.state_dict(),
        "added_groups": settings.added_groups.state(),
        "optimizer": runner.optimizer.state_dict(),
        "optimized": optimized_names(runner.optimizer, tensors),
        "optimizer_kind": kind_of(runner.optimizer),
        "optimizer_parts": _matching.kinds_of_parts(runner.optimizer),
        "scheduler": {type(runner.scheduler).__name__: runner.scheduler.state_dict()},
        "scaler": runner.scaler.state_dict(),
        "settings": settings.state_dict(),
        "callbacks": callbacks,
        "result": runner.group.run.result.describe(runner.group.items()),
        "extras": extras,
        "data": runner.stream.state_dict(runner.group.run),
        "owes_validation": runner.owes_validation,
        "random": rng.get_state(runner.device),
    }
    if frozen_weights is not None:
        with_state = {name for name, _ in _state_by_name(state)}
        state["frozen"] = frozen_weights.to_leave_out(model, with_state, runner.group.run)
        state["model"] = {name: v for name, v in model.items() if name not in state["frozen"]}
    # Buffers may hold anything, as masks and marks for "not set" do.
    parameters = [name for name, tensor in live.items() if isinstance(tensor, nn.Parameter)]
    weights = {
        f"{path}/{name}"
        for path in ("model", *_matching.averages_in(callbacks))
        for name in parameters
    }
    weights |= {f"outside/{place}" for place in state["outside"]}
    with collector_paused():
        return StagedState(state, tensors, copy=copy, weights=weights)


def _outside_of_the_model(optimizer: Any, model: Mapping[str, Any]) -> dict[str, Tensor]:
    """The optimizer's parameters that the model lacks, by their group and position."""
    inside = set(map(id, model.values()))
    parameter_of = {id(master): parameter for parameter, master in master_pairs(optimizer)}
    return {
        f"{index}.{place}": parameter
        for index, group in enumerate(optimizer.param_groups)
        for place, tensor in enumerate(group.get("params", ()))
        if id(parameter := parameter_of.get(id(tensor), tensor)) not in inside
    }


def check_model_can_be_saved(model: nn.Module) -> None:
    """Raises now for a tensor subclass that a save would have to leave out of the model."""
    one_of_each = {
        type(local(value)): (name, value) for name, value in module_utils.plain_state(model).items()
    }
    for name, value in one_of_each.values():
        if isinstance(value, Tensor) and not nn.parameter.is_lazy(value) and not value.is_meta:
            path, shard = f"model/{name}", local(value).detach()
            if subclasses.is_more_than_values(shard, path):
                subclasses.check_loadable(shard, path)


def restore(
    runner: StepRunner,
    settings: ScriptSettings,
    checkpoint: Checkpoint,
    frozen_weights: FrozenWeights | None,
) -> dict[str, Any]:
    """Loads a checkpoint. Returns what is left to use: "extras", "data", "random" and "edits"."""
    run, manifest = runner.group.run, checkpoint.manifest
    state = _read(runner, checkpoint, frozen_weights)
    if left_out := state.get("left_out"):
        warnings.warn(
            f"{checkpoint.folder} lacks {_checks.some_of(left_out)}, which could not be saved.",
            stacklevel=2,
        )
    runner.owes_validation = state.get("owes_validation", False)
    state["edits"] = settings.edits_since(state.get("settings"), manifest.iteration)
    if run.max_iter and manifest.iteration >= run.max_iter:
        refuse_other_settings(checkpoint.folder, state["edits"], run)
    if "requires_grad" not in state:  # An older checkpoint.
        state["requires_grad"] = dict.fromkeys(_trained_in_added_groups(runner, state), True)
    settings.freezing.load_state_dict(state)
    settings.apply_to(state, manifest.iteration)
    if frozen_weights is not None:
        frozen_weights.keep_saving(state["model"])

    # Each part is let go once it is loaded, so that few are in memory twice.
    same_dtypes = _load_model(runner.model, state.pop("model"))
    _load_outside(runner, state.pop("outside", {}), checkpoint)
    _load_optimizer(runner, state.pop("optimizer"), same_dtypes)
    if state["scheduler"] is not None:
        runner.scheduler.load_state_dict(state["scheduler"])
    if state["scaler"]:
        runner.scaler.load_state_dict(state["scaler"])
    run.pinned |= set(manifest.pinned)
    runner.group.load_state_dict(state.pop("callbacks"))
    runner.iteration = manifest.iteration
    return state


def refuse_other_settings(folder: Location, edits: list[str], run: collectives.Ranks) -> None:
    """Raises if a finished run is resumed with other settings.

    A sweep that keeps one folder would get the first run's model for every setting.
    """
    if edits := next(filter(None, collectives.gather(run, edits)), []):
        raise CheckpointError(
            f"{folder} ends a finished run with other settings ({'; '.join(edits)}), so "
            "nothing would be trained with yours. Give a new run its own checkpoint_dir. To go "
            "on from there, raise max_iter, or the patience of an early stop."
        )


def _trained_in_added_groups(runner: StepRunner, state: Mapping[str, Any]) -> set[str]:
    """The names in the groups that the saved run had added, if they have a moment or an average."""
    groups = (state["optimized"][each["index"]] for each in missing_groups(state, runner.optimizer))
    return {name for names in groups for name in names} & {n for n, _ in _state_by_name(state)}


@torch.no_grad()
def _load_outside(runner: StepRunner, saved: Mapping[str, Tensor], checkpoint: Checkpoint) -> None:
    tensors = module_utils.live_tensors(runner.model) | module_utils.plain_state(runner.model)
    live = _outside_of_the_model(runner.optimizer, tensors)
    for place in live.keys() & saved.keys():
        local(live[place]).copy_(shard_for(saved[place], live[place]))
    if live.keys() - saved.keys():
        warnings.warn(
            f"{checkpoint.folder} is from an earlier corehooks, and lacks the parameters that the "
            "optimizer trains outside of the model. They keep the values that they have.",
            stacklevel=2,
        )


def restore_for_scoring(runner: ModelRunner, checkpoint: Checkpoint) -> dict[str, Any]:
    """Loads the model and the callbacks' state. Returns the rest of the state."""
    state = _read(runner, checkpoint, None)
    # An EMACallback scores as it is set to. Without one, the saved run's choice holds.
    scored = {} if runner.group.averages() else stored_averages.result_in(state)
    _load_model(runner.model, state.pop("model") | scored)
    runner.group.load_for_scoring(state["callbacks"]["callbacks"])
    runner.iteration = checkpoint.manifest.iteration
    return state


def _read(
    runner: ModelRunner, checkpoint: Checkpoint, frozen_weights: FrozenWeights | None
) -> dict[str, Any]:
    """Checks and reads, on all ranks or none. Without an optimizer, only what scoring needs."""
    model, run = module_utils.plain_state(runner.model), runner.group.run
    with collector_paused():
        stored = checkpoint.state_for(run)
    skeleton, tensors = dict(stored.skeleton), module_utils.live_tensors(runner.model) | model
    frozen, state = skeleton.get("frozen", {}), {}
    other_base = (frozen_weights or FrozenWeights(model, frozen)).differing(frozen)

    @collector_paused()
    def read() -> None:
        _matching.check(checkpoint.folder, skeleton, model, runner)
        if other_base:
            raise CheckpointError(
                f"The checkpoint {checkpoint.folder} leaves the frozen parameters out, and was "
                f"trained on other values of {_checks.some_of(other_base)}. Load the same base "
                "model first, in the same dtype."
            )
        for name, meta in (*skeleton["model"].items(), *_state_by_name(skeleton)):
            stored.shard_like(meta, name, tensors)
        if runner.optimizer is None:
            skeleton["optimizer"] = None
        # These two are copied into tensors that exist, so they need no room on the device.
        state.update(stored.read({k: skeleton.pop(k) for k in ("model", "optimizer")}, tensors))
        state.update(stored.read(skeleton, tensors, runner.device))

    if runner.optimizer is not None:
        runner.group.check_names(skeleton.get("callbacks", {}).get("callbacks", {}))
        keys = ((stored.key_of_shards(meta), name) for name, meta in _moments_by_name(skeleton))
        owners = {key: name for key, name in keys if key is not None}
        _matching.check_no_shards_were_dropped(checkpoint.folder, owners, run)
    on_all_ranks(run, read)
    return state


def _state_by_name(skeleton: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    """The optimizer's state and the averages, each with its name in the model."""
    yield from _moments_by_name(skeleton)
    for average in _matching.averages_in(skeleton["callbacks"]).values():
        yield from average.items()


def _moments_by_name(skeleton: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    optimizer = skeleton["optimizer"]
    for group, names in zip(optimizer["param_groups"], skeleton["optimized"], strict=True):
        for key, name in zip(group.get("params", ()), names, strict=True):
            yield from ((name, value) for value in optimizer["state"].get(key, {}).values())


def _sharded_as(value: Any, like: Any) -> Any:
    if not (isinstance(value, Tensor) and isinstance(like, Tensor)) or value.shape != like.shape:
        return value
    if local(like) is like:
        return shard_for(value, like)
    return sharded_like(shard_for(value, like).to(local(like).device), like)


def _load_model(model: nn.Module, saved: Mapping[str, Any]) -> bool:
    """Loads the saved weights. Returns whether the model has the dtypes that were saved."""
    target, same_dtypes = module_utils.own_state(model), True
    for key, live in target.items():
        value = saved.get(module_utils.plain_name(model, key), live)
        same_dtypes &= getattr(value, "dtype", None) == getattr(live, "dtype", None)
        is_lazy = nn.parameter.is_lazy(live)  # Loading gives it its shape.
        target[key] = value if is_lazy or value is live else _sharded_as(value, live)
    model.load_state_dict(target)
    return same_dtypes


def _load_optimizer(runner: StepRunner, state: dict[str, Any], same_dtypes: bool) -> None:
    keys = [key for group in state["param_groups"] for key in group["params"]]
    tensors = [tensor for group in runner.optimizer.param_groups for tensor in group["params"]]
    for key, tensor in zip(keys, tensors, strict=True):
        entry = state["state"].get(key, {})
        entry.update({n: _sharded_as(value, tensor) for n, value in entry.items() if n != "step"})
    for group, live_group in zip(state["param_groups"], runner.optimizer.param_groups, strict=True):
        keep_settings_on_their_devices(group, live_group)
    runner.optimizer.load_state_dict(state, **{"assign": True} if is_ours(runner.optimizer) else {})
    # torch casts all state to its parameter's dtype, which would round fp32 moments and integers.
    others = [runner.optimizer]
    if is_ours(runner.optimizer):
        others = [each for each in inner_optimizers(runner.optimizer) if not is_ours(each)]
    if same_dtypes:
        saved = {id(t): state["state"].get(key, {}) for key, t in zip(keys, tensors, strict=True)}
        for optimizer in others:
            for tensor in parameters_of(optimizer):
                restore_dtypes(optimizer.state.get(tensor, {}), saved.get(id(tensor), {}))
    for optimizer in others:
        restore_layouts(optimizer)
