"""Whether an update inside the optimizer's step is known to give what one after it gives."""

from __future__ import annotations

from typing import Any

from torch.optim import optimizer as torchs_optimizers

from corehooks._torch.optimizers import inner_optimizers
from corehooks.run._protocols import SharedRun


def nothing_runs_in_between(
    callback: object, run: SharedRun, optimizer: Any, *steppers: Any
) -> bool:
    """Whether only torch's code and ours runs from the optimizer's pass to the callback's update.

    Anything else might write the weights. `steppers` are the scheduler and the scaler.
    """
    if not run.loop.leaves_weights_alone:
        return False
    optimizers = [optimizer, *inner_optimizers(optimizer)]
    functions = [getattr(each, "step", None) for each in (*optimizers, *steppers)]
    functions += [hook for each in optimizers for hook in each._optimizer_step_post_hooks.values()]
    functions += torchs_optimizers._global_optimizer_post_hooks.values()
    for group in run.groups():
        for listener in group.listeners("on_before_zero_grad"):
            functions.append(listener.method)
            if group[listener.owner] is callback:
                return all(map(_is_torchs_or_ours, functions))
    return False  # Someone else passes the hooks on to it.


def _is_torchs_or_ours(function: Any) -> bool:
    """Whether torch or corehooks defines the function, and all that the function wraps."""
    home = getattr(function, "__globals__", {}).get("__name__", "")
    inner = getattr(function, "__wrapped__", None)
    is_known = home.startswith(("torch.", "corehooks."))
    return is_known and (inner is None or _is_torchs_or_ours(inner))
