"""What a checkpoint holds, and how it goes back into a run."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from corehooks import _checks, _modules
from corehooks._optimizers import master_pairs
from corehooks._tensors import local, shard_for, sharded_like
from corehooks.train import _folders, _random
from corehooks.train._folders import CheckpointError
from corehooks.train._loop import Loop
from corehooks.train._store import Snapshot, Stored


def take_snapshot(loop: Loop, extras: dict[str, Any], *, copy: bool) -> Snapshot:
    model = _modules.plain_state(loop.model)
    state = {
        "model": model,
        "optimizer": loop.optimizer.state_dict(),
        "optimized": _optimized_names(loop, model),
        "scheduler": {type(loop.scheduler).__name__: loop.scheduler.state_dict()},
        "scaler": loop.scaler.state_dict(),
        "callbacks": loop.group.state_dict(),
        "extras": extras,
        "data": loop.stream.state_dict(),
        "random": _random.get_state(loop.device),
    }
    return Snapshot(state, model, copy=copy)


def restore(loop: Loop, folder: Path) -> tuple[dict[str, Any], dict[str, Any] | None]:
    """Returns what `on_save_checkpoint` added, and the random state if it applies."""
    run, manifest, model = loop.group.run, _folders.verify(folder), _modules.plain_state(loop.model)
    with _folders.reading(folder):
        stored = Stored(folder, run.rank % manifest.world_size)
    skeleton = dict(stored.skeleton)
    _check_fit(folder, skeleton, model, _optimized_names(loop, model))
    with _folders.reading(folder):
        # These two are copied into tensors that exist, so they need no room on the device.
        state = stored.read({key: skeleton.pop(key) for key in ("model", "optimizer")}, model)
        state |= stored.read(skeleton, model, loop.device)

    target = loop.model.state_dict(keep_vars=True)
    for key, live in target.items():
        target[key] = _laid_out_like(state["model"][_modules.plain_name(loop.model, key)], live)
    loop.model.load_state_dict(target)
    _load_optimizer(loop, state["optimizer"])
    ((kind, scheduler_state),) = state["scheduler"].items()
    if kind == type(loop.scheduler).__name__:
        loop.scheduler.load_state_dict(scheduler_state)
    else:
        warnings.warn(
            f"The checkpoint's scheduler was a {kind}. The new one starts afresh.", stacklevel=2
        )
    if state["scaler"]:
        loop.scaler.load_state_dict(state["scaler"])
    loop.group.load_state_dict(state["callbacks"])
    loop.iteration = manifest.iteration
    if manifest.world_size == run.world_size:
        loop.stream.load_state_dict(state["data"])
        return state["extras"], state["random"]
    loop.stream.epoch = state["data"]["epoch"]
    warnings.warn(
        f"The checkpoint is from {manifest.world_size} ranks, and this run has {run.world_size}. "
        f"Epoch {loop.stream.epoch} starts again, and the random state is not restored.",
        stacklevel=2,
    )
    return state["extras"], None


def _optimized_names(loop: Loop, model: Mapping[str, Any]) -> list[list[str]]:
    """An optimizer's state goes by position, so what stands at each position is saved with it."""
    names = {id(value): name for name, value in model.items()}
    # A MasterWeightOptimizer's groups hold masters in the places of the parameters.
    masters = master_pairs(loop.optimizer)
    names |= {id(master): names[id(param)] for param, master in masters if id(param) in names}
    return [
        [
            names.get(id(tensor), f"a tensor of shape {tuple(tensor.shape)}")
            for tensor in group["params"]
        ]
        for group in loop.optimizer.param_groups
    ]


def _check_fit(
    folder: Path, skeleton: Mapping[str, Any], model: Mapping[str, Any], optimized: list[list[str]]
) -> None:
    saved = skeleton["model"]
    problems = {
        "Not in the checkpoint": [name for name in model if name not in saved],
        "Not in the model": [name for name in saved if name not in model],
        "Of another shape": [
            f"{name} (saved {tuple(saved[name].shape)}, here {tuple(live.shape)})"
            for name, live in model.items()
            if isinstance(live, nn.Parameter) and name in saved and saved[name].shape != live.shape
        ],
    }
    lines = [f"{title}: {_checks.some_of(items)}" for title, items in problems.items() if items]
    if not lines and skeleton["optimized"] != optimized:
        lines = ["The optimizer has other parameters or groups, or has them in another order."]
    if lines:
        heading = f"The checkpoint {folder} does not fit this run. For a new run, use a new folder."
        raise CheckpointError("\n  ".join([heading, *lines]))


def _laid_out_like(value: Any, like: Any) -> Any:
    if not (isinstance(value, Tensor) and isinstance(like, Tensor)) or value.shape != like.shape:
        return value
    if local(like) is like:
        return shard_for(value, like)
    return sharded_like(shard_for(value, like).to(local(like).device), like)


def _load_optimizer(loop: Loop, state: dict[str, Any]) -> None:
    keys = [key for group in state["param_groups"] for key in group["params"]]
    tensors = [tensor for group in loop.optimizer.param_groups for tensor in group["params"]]
    for key, tensor in zip(keys, tensors, strict=True):
        entry = state["state"].get(key, {})
        entry.update(
            {n: _laid_out_like(value, tensor) for n, value in entry.items() if n != "step"}
        )
    loop.optimizer.load_state_dict(state)
