"""What our two optimizers share: their stored form, their load hooks, and their followers."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from corehooks import _checks
from corehooks._optimizers import keep_settings_on_their_devices
from corehooks.weights import _swap

LOW_PRECISION = (torch.bfloat16, torch.float16)
MASTER = "master_weight"
# In each group, where it survives code that keeps only "state" and "param_groups".
FORMAT_KEY, FORMAT = "master_weight_format", 1


class OptimizerWithMasters(Optimizer):
    @property
    def _last_skipped(self) -> Tensor | None:
        return vars(self)["__corehooks_followers__"].skipped  # type: ignore[no-any-return]

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Also takes the state of a plain optimizer. No parameter is written, so the model may be
        loaded before or after.
        """
        # torch's own would round all state to the parameters' dtype.
        state_dict = state_dict.copy()
        for hook in self._optimizer_load_state_dict_pre_hooks.values():
            if (changed := hook(self, state_dict)) is not None:
                state_dict = changed
        groups = [dict(group) for group in state_dict["param_groups"]]
        for group in groups:
            version = {"version": group.pop(FORMAT_KEY, FORMAT)}
            _checks.state_version(f"a {type(self).__name__}'s state", version, FORMAT)
        saved, ours = ([len(g.get("params", ())) for g in x] for x in (groups, self.param_groups))
        if saved != ours:
            raise ValueError(
                f"The state has groups of {saved} parameters, but this optimizer has {ours}. "
                "Build it as the one that was saved."
            )
        for group, live in zip(groups, self.param_groups, strict=True):
            keep_settings_on_their_devices(group, live)
        keys = [key for group in groups for key in group["params"]]
        entries = {key: dict(state_dict["state"].get(key, {})) for key in keys}
        self._load(entries, groups)
        for post_hook in self._optimizer_load_state_dict_post_hooks.values():
            post_hook(self)

    def _load(self, entries: dict[Any, dict[str, Any]], groups: list[dict[str, Any]]) -> None:
        """`entries` has each parameter's state, in the order of the groups."""
        raise NotImplementedError


def check_saved_shapes(key: object, tensor: Tensor, entry: Mapping[str, Any], *names: str) -> None:
    for name in names:
        if name in entry and entry[name].shape != tensor.shape:
            raise ValueError(
                f"Parameter {key} has shape {tuple(tensor.shape)}, but its saved {name} has "
                f"{tuple(entry[name].shape)}. This state is another model's."
            )


def refuse_to_step_an_average(parameters: Iterable[Tensor]) -> None:
    if _swap.holds_an_average(parameters):
        raise RuntimeError(
            "step() is refused inside swapped(), where the model holds the average. Step after "
            "the block."
        )
