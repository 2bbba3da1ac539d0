"""Names that were meant for a hook, but are none. The checker and the mypy plugin share this."""

from __future__ import annotations

import difflib
from collections.abc import Callable, Collection, Sequence

from corehooks.core import _checks
from corehooks.core._contract import HOOKS

# Their classes have methods that are called like our hooks.
OTHER_TRAINERS = ("lightning", "pytorch_lightning", "transformers", "olmo_core", "composer")
# What OLMo-core, Lightning and Hugging Face call each hook.
_ELSEWHERE = {
    "on_attach": "post_attach on_init_end",
    "on_train_start": "pre_train on_fit_start on_train_begin",
    "on_train_end": "post_train on_fit_end",
    "on_epoch_start": "pre_epoch on_train_epoch_start on_epoch_begin",
    "on_epoch_end": "post_epoch on_train_epoch_end",
    "on_before_dataloading": "pre_load_batch",
    "on_training_step_start": "pre_step on_train_batch_start on_step_begin",
    "on_training_step_batch_end": "on_train_batch_end on_substep_end",
    "on_before_optimizer_step": "pre_optim_step on_pre_optimizer_step",
    "on_before_zero_grad": "on_optimizer_step",
    "on_training_step_end": "post_step post_train_batch on_step_end",
    "on_validation_start": "on_validation_epoch_start",
    "on_validation_step_start": "on_validation_batch_start",
    "on_validation_step_end": "on_validation_batch_end on_prediction_step",
    "on_validation_end": "on_validation_epoch_end on_evaluate",
    "on_load_checkpoint_end": "post_checkpoint_loaded",
    "on_save_checkpoint_success": "post_checkpoint_saved on_save",
    "on_before_log_metrics": "pre_log_metrics",
    "on_log_metrics": "on_log",
    "on_error": "on_exception",
}
_MEANT = {name: hook for hook, names in _ELSEWHERE.items() for name in names.split()}
_MEANT |= {hook.removeprefix("on_"): hook for hook in HOOKS}
_BY_LETTERS = {hook.replace("_", ""): hook for hook in HOOKS}
_NAMES_OF_HELPERS = {"attach", "error", "check_step", "log_metrics", "log_media"}
_NAMES_OF_HELPERS |= {"save_checkpoint", "load_checkpoint"}


def misspelled(name: str, hooks: Collection[str]) -> str | None:
    """The hook that the name is all but equal to."""
    if name.startswith("on_"):
        return next(iter(difflib.get_close_matches(name, list(hooks), 1, cutoff=0.85)), None)
    return None if name[0] == "_" else _BY_LETTERS.get(name.replace("_", "").lower())


def meant_hook(name: str, hooks: Collection[str]) -> str | None:
    """The hook that the name stands for: with its `on_`, in another trainer, or spelled right."""
    return _MEANT.get(name) or misspelled(name, hooks)


def meant_by_stored(name: str, hooks: Collection[str], has: Callable[[str], object]) -> bool:
    """Whether a stored function was meant for a hook. One such as `on_save` may be a handler."""
    is_theirs = name.startswith("on_") and name.count("_") > 1 and name in _MEANT
    return misspelled(name, hooks) is not None or (is_theirs and not has(_MEANT[name]))


def is_reserved(name: str) -> bool:
    """Whether any method of this name must be a hook."""
    return name.startswith("on_") or misspelled(name, HOOKS) is not None


def may_be_a_helper(name: str, parameters: Sequence[str]) -> bool:
    """Whether a method without `on_` may be a helper, and no hook.

    A name that is a plain verb is a hook only with the hook's parameters.
    """
    expected = HOOKS[_MEANT[name]].parameters
    as_in_olmo = name == "log_metrics" and list(parameters) == ["step", "metrics"]
    return name in _NAMES_OF_HELPERS and tuple(parameters) != expected and not as_in_olmo


def complaint(name: str, hooks: Collection[str]) -> str:
    suggestion = _checks.nearest(meant_hook(name, hooks) or name, hooks, cutoff=0)
    return f"{name} is not a hook, and would never be called.{suggestion}"


def priority_complaint(key: object, hooks: Collection[str]) -> str:
    return f"priority names {key!r}, which is no hook.{_checks.nearest(str(key), hooks)}"
