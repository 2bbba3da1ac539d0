"""Refuses Hugging Face's TrainingArguments that one of our optimizers would not obey."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from typing import Any

from corehooks._torch.optimizers import (
    inner_optimizers,
    is_ours,
    leaf_optimizers,
    refuse_spikes_behind,
)
from corehooks.run._protocols import ClipsGradients


def leave_the_clip_to_ours(
    args: Any, optimizer: Any, callbacks: Iterable[object], until: ExitStack
) -> None:
    """Switches the Trainer's clip off if we clip too. It comes first, and would hide the norm."""
    leaves = filter(is_ours, leaf_optimizers(optimizer))
    limits = [leaf.norm_options().get("max_grad_norm") for leaf in leaves]
    limits += [each.clips_to() for each in callbacks if isinstance(each, ClipsGradients)]
    ours, theirs = next(filter(None, limits), None), args.max_grad_norm
    if not theirs:
        return
    if ours is None:
        refuse_spikes_behind("The Trainer", optimizer, "Pass TrainingArguments(max_grad_norm=0)")
    elif theirs in (ours, _defaults_of(args)["max_grad_norm"]):
        until.callback(setattr, args, "max_grad_norm", theirs)
        args.max_grad_norm = 0.0
    else:
        raise ValueError(
            f"The Trainer clips the gradients to {theirs:g} before the optimizer or "
            f"GradClipCallback clips them to {ours:g}. Leave one of the two out."
        )


def check(optimizer: Any, options: Mapping[str, Any] | None, args: Any) -> None:
    """Raises for a training argument that the optimizer would ignore or contradict.

    `options` are those from which the Trainer has built the optimizer, if it has.
    """
    kind = type(optimizer).__name__
    if options and options.get("weight_decay", args.weight_decay) != args.weight_decay:
        raise ValueError(
            f"The Trainer replaces {kind}'s weight_decay={options['weight_decay']:g} by "
            f"{args.weight_decay:g}. Set it in the TrainingArguments."
        )
    # An argument at its default was not set, unless the optimizer was given no rate either.
    defaults = _defaults_of(args)
    if options is not None and "lr" not in options:
        del defaults["learning_rate"]
    ignored = [
        f"{name}={wanted:g} (it has {max(values):g})"
        for name, values in _values_in(optimizer).items()
        if (wanted := getattr(args, name)) != defaults.get(name)
        # Groups may differ on purpose, so one that agrees is enough.
        and values
        and not any(math.isclose(value, wanted, rel_tol=1e-6) for value in values)
    ]
    if ignored:
        raise ValueError(
            f"{kind} would ignore the TrainingArguments' {', '.join(ignored)}. Give both the same "
            "values, as in lr=args.learning_rate."
        )


def _defaults_of(args: Any) -> dict[str, Any]:
    return {field.name: field.default for field in dataclasses.fields(args)}


def _values_in(optimizer: Any) -> dict[str, list[float]]:
    """The optimizer's values for each training argument, by the argument's name.

    The defaults count too, as a resume has replaced the values of the groups.
    """
    groups = [*optimizer.param_groups, *(each.defaults for each in inner_optimizers(optimizer))]
    of_adam = [group for group in groups if "betas" in group]
    found = {
        "learning_rate": [g.get("initial_lr", g["lr"]) for g in groups if "lr" in g],
        "weight_decay": [group["weight_decay"] for group in groups if "weight_decay" in group],
        "adam_beta1": [group["betas"][0] for group in of_adam],
        "adam_beta2": [group["betas"][1] for group in of_adam],
        "adam_epsilon": [group["eps"] for group in of_adam if "eps" in group],
    }
    return {name: list(map(float, values)) for name, values in found.items()}
