"""A FusedAdamW's state: for one parameter, and as the columns of its op."""

from __future__ import annotations

from collections.abc import Mapping
from itertools import compress
from typing import Any, NamedTuple

import torch
from torch import Tensor

from corehooks._tensors import local
from corehooks.ops._reference import ADAMW, ADAMW_WITH_MASTERS, Op
from corehooks.weights._optimizer_base import LOW_PRECISION, MASTER
from corehooks.weights._shadow import conformed
from corehooks.weights._watch import Watch

MOMENTS = ("exp_avg", "exp_avg_sq")


@torch.inference_mode(False)
@torch.no_grad()
def state_for(parameter: Tensor, old: Mapping[str, Any], *, reuse: bool = True) -> dict[str, Any]:
    """`old`, completed and laid out as the parameter is now. With `reuse`, what fits is kept."""
    names = (*MOMENTS, MASTER) if parameter.dtype in LOW_PRECISION else MOMENTS
    state = {name: value for name, value in old.items() if name != MASTER}
    step, device = old.get("step", 0.0), local(parameter).device
    if isinstance(step, Tensor):
        state["step"] = step.to(device, torch.float32, copy=not reuse)
    else:  # A copy from the host would wait for the GPU.
        state["step"] = torch.full((), step, dtype=torch.float32, device=device)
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


class Part(NamedTuple):
    """The rows of a group that one op takes."""

    op: Op
    chosen: list[bool]
    keys: list[int]
    columns: list[list[Tensor]]
    """All but the gradients, which are new on each step."""


class Columns:
    """The state as lists, which hold for as long as it has the same tensors."""

    def __init__(self, state: dict[Tensor, Any]) -> None:
        self._state, self._watch = state, Watch([state, *state.values()])
        self._parts: dict[int, tuple[list[int], list[Part]]] = {}
        self.master_pairs = [(p, entry[MASTER]) for p, entry in state.items() if MASTER in entry]

    def describes(self, state: dict[Tensor, Any]) -> bool:
        return state is self._state and self._watch.unchanged()

    def parts(self, group: int, stepped: list[Tensor]) -> list[Part]:
        """Raises KeyError if some state is missing."""
        keys = list(map(id, stepped))
        if group not in self._parts or self._parts[group][0] != keys:
            entries = [self._state.get(parameter, {}) for parameter in stepped]
            has_master = [MASTER in entry for entry in entries]
            self._parts[group] = (
                keys,
                [
                    _part(stepped, entries, [each == kind for each in has_master], kind)
                    for kind in sorted(set(has_master))
                ],
            )
        return self._parts[group][1]


def _part(stepped: list[Tensor], entries: list[Any], chosen: list[bool], has_master: bool) -> Part:
    parameters, entries = list(compress(stepped, chosen)), list(compress(entries, chosen))
    steps, *moments = ([entry[name] for entry in entries] for name in ("step", *MOMENTS))
    keys = list(map(id, parameters))
    if not has_master:
        return Part(ADAMW, chosen, keys, [steps, parameters, *moments])
    masters = [entry[MASTER] for entry in entries]
    return Part(ADAMW_WITH_MASTERS, chosen, keys, [steps, masters, *moments, parameters])
