"""What a checkpoint holds, and how it goes back into a run."""

from __future__ import annotations

import warnings
from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor, nn

from corehooks._checkpoint import subclasses
from corehooks._checkpoint.folders import CheckpointError
from corehooks._checkpoint.lock import on_all_ranks
from corehooks._checkpoint.reader import Checkpoint
from corehooks._checkpoint.staging import StagedState
from corehooks._storage._files import Location
from corehooks._torch import _modules, _random
from corehooks._torch._optimizers import (
    WITH_MASTERS,
    inner_optimizers,
    is_ours,
    keep_settings_on_their_devices,
    kind_of,
    optimized_names,
    parameters_of,
    restore_dtypes,
)
from corehooks._torch._stored_averages import is_of_ema_callback
from corehooks._torch._tensors import local, shard_for, sharded_like
from corehooks.core import _checks
from corehooks.train._frozen import Base
from corehooks.train._loop import Loop
from corehooks.train._passes import Passes
from corehooks.train._settings import ScriptSettings

_KEYS_THAT_IDENTIFY_AN_OPTIMIZER = {"betas", "momentum", "alpha", "rho", "lr_decay"}


def stage(
    loop: Loop,
    settings: ScriptSettings,
    callbacks: dict[str, Any],
    extras: dict[str, Any],
    base: Base | None,
    *,
    copy: bool,
) -> StagedState:
    """All that a checkpoint holds of this rank. With `base`, frozen parameters are left out."""
    model = _modules.plain_state(loop.model)
    live = _modules.live_tensors(loop.model)
    tensors = live | model
    state: dict[str, Any] = {
        "model": model,
        "optimizer": loop.optimizer.state_dict(),
        "optimized": optimized_names(loop.optimizer, tensors),
        "optimizer_kind": kind_of(loop.optimizer),
        "optimizer_parts": _kinds_of_parts(loop.optimizer),
        "scheduler": {type(loop.scheduler).__name__: loop.scheduler.state_dict()},
        "scaler": loop.scaler.state_dict(),
        "settings": settings.state_dict(),
        "callbacks": callbacks,
        "extras": extras,
        "data": loop.stream.state_dict(loop.group.run),
        "owes_validation": loop.owes_validation,
        "random": _random.get_state(loop.device),
    }
    if base is not None:
        with_state = {name for name, _ in _state_by_name(state)}
        state["frozen"] = base.to_leave_out(model, with_state, loop.group.run)
        state["model"] = {name: v for name, v in model.items() if name not in state["frozen"]}
    # Buffers may hold anything, as masks and marks for "not set" do.
    parameters = [name for name, tensor in live.items() if isinstance(tensor, nn.Parameter)]
    weights = {
        f"{path}/{name}" for path in ("model", *_averages_in(callbacks)) for name in parameters
    }
    return StagedState(state, tensors, copy=copy, weights=weights)


def check_model_can_be_saved(model: nn.Module) -> None:
    """Raises now for a tensor subclass that a save would have to leave out of the model."""
    one_of_each = {
        type(local(value)): (name, value) for name, value in _modules.plain_state(model).items()
    }
    for name, value in one_of_each.values():
        if isinstance(value, Tensor) and not nn.parameter.is_lazy(value) and not value.is_meta:
            path, shard = f"model/{name}", local(value).detach()
            if subclasses.is_more_than_values(shard, path):
                subclasses.check_loadable(shard, path)


def _averages_in(group: Mapping[str, Any]) -> dict[str, Mapping[str, Any]]:
    """Those of each EMACallback, by their paths in the checkpoint."""
    return {
        f"callbacks/callbacks/{owner}/ema/averages/{index}": average
        for owner, state in group["callbacks"].items()
        if is_of_ema_callback(state) and state.get("ema")
        for index, average in state["ema"]["averages"].items()
    }


def restore(
    loop: Loop, settings: ScriptSettings, checkpoint: Checkpoint, base: Base | None
) -> dict[str, Any]:
    """Returns what is still to be used: "extras", "data" and "random"."""
    run, manifest = loop.group.run, checkpoint.manifest
    state = _read(loop, checkpoint, base)
    if left_out := state.get("left_out"):
        warnings.warn(
            f"{checkpoint.folder} lacks {_checks.some_of(left_out)}, which could not be saved.",
            stacklevel=2,
        )
    loop.owes_validation = state.get("owes_validation", False)
    settings.apply_to(state, manifest.iteration)
    if base is not None:
        base.keep_saving(state["model"])

    # Each part is let go once it is loaded, so that few are in memory twice.
    same_dtypes = _load_model(loop.model, state.pop("model"))
    _load_optimizer(loop, state.pop("optimizer"), same_dtypes)
    if state["scheduler"] is not None:
        loop.scheduler.load_state_dict(state["scheduler"])
    if state["scaler"]:
        loop.scaler.load_state_dict(state["scaler"])
    run.pinned |= set(manifest.pinned)
    loop.group.load_state_dict(state.pop("callbacks"))
    loop.iteration = manifest.iteration
    return state


def restore_for_scoring(passes: Passes, checkpoint: Checkpoint) -> dict[str, Any]:
    """Loads the model and the callbacks' state. Returns what `on_save_checkpoint` added."""
    state = _read(passes, checkpoint, None)
    _load_model(passes.model, state.pop("model"))
    passes.group.load_for_scoring(state["callbacks"]["callbacks"])
    passes.iteration = checkpoint.manifest.iteration
    extras: dict[str, Any] = state["extras"]
    return extras


def _read(passes: Passes, checkpoint: Checkpoint, base: Base | None) -> dict[str, Any]:
    """Checks and reads, on all ranks or none. Without an optimizer, only what scoring needs."""
    model, stored = _modules.plain_state(passes.model), checkpoint.state_for(passes.group.run)
    skeleton, tensors = dict(stored.skeleton), _modules.live_tensors(passes.model) | model
    frozen, state = skeleton.get("frozen", {}), {}
    other_base = (base or Base(model, frozen)).differing(frozen)

    def read() -> None:
        _check_fit(checkpoint.folder, skeleton, model, passes)
        if other_base:
            raise CheckpointError(
                f"The checkpoint {checkpoint.folder} leaves the frozen parameters out, and was "
                f"trained on other values of {_checks.some_of(other_base)}. Load the same base "
                "model first, in the same dtype."
            )
        for name, meta in (*skeleton["model"].items(), *_state_by_name(skeleton)):
            stored.shard_like(meta, name, tensors)
        if passes.optimizer is None:
            skeleton["optimizer"] = None
        # These two are copied into tensors that exist, so they need no room on the device.
        state.update(stored.read({k: skeleton.pop(k) for k in ("model", "optimizer")}, tensors))
        state.update(stored.read(skeleton, tensors, passes.device))

    if passes.optimizer is not None:
        passes.group.check_names(skeleton.get("callbacks", {}).get("callbacks", {}))
    on_all_ranks(passes.group.run, read)
    return state


def _state_by_name(skeleton: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    """The optimizer's state and the averages, each with its name in the model."""
    optimizer = skeleton["optimizer"]
    for group, names in zip(optimizer["param_groups"], skeleton["optimized"], strict=True):
        for key, name in zip(group.get("params", ()), names, strict=True):
            yield from ((name, value) for value in optimizer["state"].get(key, {}).values())
    for average in _averages_in(skeleton["callbacks"]).values():
        yield from average.items()


def _check_fit(
    folder: Location, skeleton: Mapping[str, Any], model: Mapping[str, Any], passes: Passes
) -> None:
    saved = skeleton["model"]
    problems = {
        "Not in the checkpoint": [
            n for n in model if n not in saved and n not in skeleton.get("frozen", ())
        ],
        "Not in the model": [name for name in saved if name not in model],
        "Of another shape": [
            f"{name} (saved {tuple(saved[name].shape)}, here {tuple(live.shape)})"
            for name, live in model.items()
            if isinstance(live, nn.Parameter) and not nn.parameter.is_lazy(live)
            if name in saved and saved[name].shape != live.shape
        ],
    }
    lines = [f"{title}: {_checks.some_of(items)}" for title, items in problems.items() if items]
    if not lines and (problem := _problem_of_optimizer(skeleton, model, passes)):
        lines = [problem]
    if lines:
        heading = f"The checkpoint {folder} does not fit this run. For a new run, use a new folder."
        raise CheckpointError("\n  ".join([heading, *lines]))


def _problem_of_optimizer(
    skeleton: Mapping[str, Any], model: Mapping[str, Any], passes: Passes
) -> str | None:
    if (optimizer := passes.optimizer) is None:
        is_between = skeleton["optimizer"]["param_groups"][0].get("train_mode")
        if is_between and not _averages_in(skeleton["callbacks"]):
            return (
                "Only its schedule-free optimizer can make the weights to score. Call fit() with "
                "max_iter=0 and a val_loader."
            )
        return None
    if other := _other_kind(skeleton, optimizer):
        own = " and ".join(_kinds_of_parts(optimizer))
        return f"Its optimizer was {other}, and this run's is {own}."
    # Format 2 gave no name to a parameter that the model's state dict has a copy of.
    tensors = _modules.live_tensors(passes.model) | dict(model)
    if skeleton["optimized"] not in (optimized_names(optimizer, each) for each in (tensors, model)):
        return "The optimizer has other parameters or groups, or has them in another order."
    return None


def _other_kind(skeleton: Mapping[str, Any], optimizer: Any) -> str | None:
    """The saved optimizer's name, if ours cannot go on from its state."""
    saved, ours = skeleton.get("optimizer_kind"), kind_of(optimizer)
    if saved is None:  # Format 1 does not say, but its settings tell the usual ones apart.
        groups = skeleton["optimizer"]["param_groups"][0], optimizer.param_groups[0]
        differing = _KEYS_THAT_IDENTIFY_AN_OPTIMIZER & (groups[0].keys() ^ groups[1].keys())
        return "of another class" if differing else None
    theirs, own = skeleton.get("optimizer_parts"), _kinds_of_parts(optimizer)
    if theirs is None:
        theirs, own = [saved], [ours]
    # Gaining masters loses nothing.
    pairs = zip(theirs, own, strict=False)
    fits = len(theirs) == len(own) and all(a in (b, b.removesuffix(WITH_MASTERS)) for a, b in pairs)
    return None if fits else " and ".join(theirs)


def _kinds_of_parts(optimizer: Any) -> list[str]:
    return list(map(kind_of, inner_optimizers(optimizer) if is_ours(optimizer) else [optimizer]))


def _laid_out_like(value: Any, like: Any) -> Any:
    if not (isinstance(value, Tensor) and isinstance(like, Tensor)) or value.shape != like.shape:
        return value
    if local(like) is like:
        return shard_for(value, like)
    return sharded_like(shard_for(value, like).to(local(like).device), like)


def _load_model(model: nn.Module, saved: Mapping[str, Any]) -> bool:
    """Returns whether the model has the dtypes that were saved."""
    target, same_dtypes = _modules.own_state(model), True
    for key, live in target.items():
        value = saved.get(_modules.plain_name(model, key), live)
        same_dtypes &= getattr(value, "dtype", None) == getattr(live, "dtype", None)
        is_lazy = nn.parameter.is_lazy(live)  # Loading gives it its shape.
        target[key] = value if is_lazy or value is live else _laid_out_like(value, live)
    model.load_state_dict(target)
    return same_dtypes


def _load_optimizer(loop: Loop, state: dict[str, Any], same_dtypes: bool) -> None:
    keys = [key for group in state["param_groups"] for key in group["params"]]
    tensors = [tensor for group in loop.optimizer.param_groups for tensor in group["params"]]
    for key, tensor in zip(keys, tensors, strict=True):
        entry = state["state"].get(key, {})
        entry.update(
            {n: _laid_out_like(value, tensor) for n, value in entry.items() if n != "step"}
        )
    for group, live_group in zip(state["param_groups"], loop.optimizer.param_groups, strict=True):
        keep_settings_on_their_devices(group, live_group)
    loop.optimizer.load_state_dict(state, **{"assign": True} if is_ours(loop.optimizer) else {})
    # torch casts all state to its parameter's dtype, which would round fp32 moments and integers.
    others = [loop.optimizer]
    if is_ours(loop.optimizer):
        others = [each for each in inner_optimizers(loop.optimizer) if not is_ours(each)]
    if same_dtypes:
        saved = {id(t): state["state"].get(key, {}) for key, t in zip(keys, tensors, strict=True)}
        for optimizer in others:
            for tensor in parameters_of(optimizer):
                restore_dtypes(optimizer.state.get(tensor, {}), saved.get(id(tensor), {}))
