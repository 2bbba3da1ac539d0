"""One parameter's state in a FusedAdamW."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from corehooks._tensors import local
from corehooks.weights._optimizer_base import LOW_PRECISION, MASTER
from corehooks.weights._shadow import conformed

MOMENTS = ("exp_avg", "exp_avg_sq")


@torch.inference_mode(False)
@torch.no_grad()
def state_for(parameter: Tensor, old: Mapping[str, Any], *, reuse: bool = True) -> dict[str, Any]:
    """`old`, completed and laid out as the parameter is now. With `reuse`, what fits is kept."""
    names = (*MOMENTS, MASTER) if parameter.dtype in LOW_PRECISION else MOMENTS
    state = {name: value for name, value in old.items() if name != MASTER}
    step = torch.as_tensor(old.get("step", 0.0), device=local(parameter).device)
    state["step"] = step.to(torch.float32, copy=not reuse)
    for name in names:
        if name in old and old[name].shape != parameter.shape:
            raise RuntimeError(
                f"A parameter was resized from {tuple(old[name].shape)} to "
                f"{tuple(parameter.shape)}. Delete its entry in optimizer.state to start it afresh."
            )
        start = old.get(name, parameter)
        (state[name],) = conformed([start], parameter, None, reuse=reuse and name in old)
        if name not in old and name != MASTER:
            local(state[name]).zero_()
    return state
