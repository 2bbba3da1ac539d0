"""Whether a checkpoint fits the model and the optimizer that it is to be loaded into."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from torch import nn

from corehooks._checkpoint.checksums import crc32
from corehooks._checkpoint.folders import CheckpointError
from corehooks._step.stored_averages import is_of_ema_callback
from corehooks._storage.files import Location
from corehooks._torch import collectives, module_utils
from corehooks._torch.optimizers import (
    WITH_MASTERS,
    inner_optimizers,
    is_ours,
    kind_of,
    optimized_names,
)
from corehooks.core import _checks
from corehooks.train._added_groups import ADD_IT_BEFORE_FIT, missing_groups
from corehooks.train._model_runner import ModelRunner

_KEYS_THAT_IDENTIFY_AN_OPTIMIZER = {"betas", "momentum", "alpha", "rho", "lr_decay"}


def check(
    folder: Location, skeleton: Mapping[str, Any], model: Mapping[str, Any], runner: ModelRunner
) -> None:
    """Raises with every mismatch between the checkpoint and the model or the optimizer."""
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
    if not lines and (problem := _problem_of_optimizer(skeleton, model, runner)):
        lines = [problem]
    if lines:
        heading = f"The checkpoint {folder} does not fit this run. For a new run, use a new folder."
        raise CheckpointError("\n  ".join([heading, *lines]))


def _problem_of_optimizer(
    skeleton: Mapping[str, Any], model: Mapping[str, Any], runner: ModelRunner
) -> str | None:
    if (optimizer := runner.optimizer) is None:
        is_between = skeleton["optimizer"]["param_groups"][0].get("train_mode")
        if is_between and not averages_in(skeleton["callbacks"]):
            return (
                "Only its schedule-free optimizer can make the weights to score. Call fit() with "
                "max_iter=0 and a val_loader."
            )
        return None
    if other := _other_kind(skeleton, optimizer):
        own = " and ".join(kinds_of_parts(optimizer))
        return f"Its optimizer was {other}, and this run's is {own}."
    # Format 2 gave no name to a parameter that the model's state dict has a copy of.
    tensors = module_utils.live_tensors(runner.model) | dict(model)
    # A resume adds the groups that the saved run had added.
    groups = skeleton["optimized"]
    missing = {each["index"] for each in missing_groups(skeleton, optimizer)}
    others = [names for index, names in enumerate(groups) if index not in missing]
    if others not in (optimized_names(optimizer, each) for each in (tensors, model)):
        return "The optimizer has other parameters or groups, or has them in another order."
    if outside := [name for index in missing for name in groups[index] if name not in tensors]:
        return (
            f"Its run had added a parameter group with {_checks.some_of(outside)}, which is "
            f"outside of the model. {ADD_IT_BEFORE_FIT}"
        )
    return None


def _other_kind(skeleton: Mapping[str, Any], optimizer: Any) -> str | None:
    """The saved optimizer's name, if the live optimizer cannot go on from its state."""
    saved, ours = skeleton.get("optimizer_kind"), kind_of(optimizer)
    if saved is None:  # Format 1 does not say, but its settings tell the usual ones apart.
        groups = skeleton["optimizer"]["param_groups"][0], optimizer.param_groups[0]
        differing = _KEYS_THAT_IDENTIFY_AN_OPTIMIZER & (groups[0].keys() ^ groups[1].keys())
        return "of another class" if differing else None
    theirs, own = skeleton.get("optimizer_parts"), kinds_of_parts(optimizer)
    if theirs is None:
        theirs, own = [saved], [ours]
    # Gaining masters loses nothing.
    pairs = zip(theirs, own, strict=False)
    fits = len(theirs) == len(own) and all(a in (b, b.removesuffix(WITH_MASTERS)) for a, b in pairs)
    return None if fits else " and ".join(theirs)


def kinds_of_parts(optimizer: Any) -> list[str]:
    return list(map(kind_of, inner_optimizers(optimizer) if is_ours(optimizer) else [optimizer]))


def averages_in(group: Mapping[str, Any]) -> dict[str, Mapping[str, Any]]:
    """The averages of each EMACallback, by their paths in the checkpoint."""
    return {
        f"callbacks/callbacks/{owner}/ema/averages/{index}": average
        for owner, state in group["callbacks"].items()
        if is_of_ema_callback(state) and state.get("ema")
        for index, average in state["ema"]["averages"].items()
    }


def check_no_shards_were_dropped(
    folder: Location, owners: dict[str, str], run: collectives.Ranks
) -> None:
    """Raises if ranks stored the state of different parameters under one key. A collective.

    Releases up to 25ffbc7 did that for sharded pipeline stages, and kept only one stage's.

    Args:
        owners: For the key of each sharded tensor of the optimizer, the name of its parameter.
    """
    # One rank speaks for each stage, as there may be thousands.
    stages = collectives.gather(run, own := crc32(repr(owners).encode()))
    if len(set(stages)) == 1:
        return
    first: dict[str, str] = {}
    for of_stage in collectives.gather(run, owners if stages.index(own) == run.rank else {}):
        for key, name in of_stage.items():
            if first.setdefault(key, name) != name:
                raise CheckpointError(
                    f"The checkpoint {folder} has lost optimizer state: an earlier corehooks "
                    f"stored that of {first[key]} and of {name} under one key. Its weights are "
                    "whole, so start a new run from read_weights(path, raw=True)."
                )
