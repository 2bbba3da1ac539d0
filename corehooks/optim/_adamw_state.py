"""A FusedAdamW's state: for one parameter, and what follows from that of all."""

from __future__ import annotations

import operator
from collections.abc import Mapping, Sequence
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch import Tensor

from corehooks._step.fused import FusedUpdate
from corehooks._torch.layout import LOW_PRECISION, laid_out_like
from corehooks._torch.optimizers import Pairs
from corehooks._torch.tensors import is_dtensor, local
from corehooks.ops._reference import (
    ADAMW,
    ADAMW_WITH_MASTERS,
    STOCHASTIC_ADAMW,
    STOCHASTIC_ADAMW_WITH_MASTERS,
)
from corehooks.ops._watch import identities
from corehooks.optim._optimizer import MASTER
from corehooks.optim._step_plan import Row, StepPlan

MOMENTS = ("exp_avg", "exp_avg_sq")
# By whether the op rounds stochastically, and whether it has masters.
_OPS = {
    (False, False): ADAMW,
    (False, True): ADAMW_WITH_MASTERS,
    (True, False): STOCHASTIC_ADAMW,
    (True, True): STOCHASTIC_ADAMW_WITH_MASTERS,
}
_SEEDS = 1 << 24  # A kernel gets its seed as a float32, which holds whole numbers up to this.
_SEED_STRIDE = 10_368_889  # That over the golden ratio, which keeps its multiples far apart.
_MOST_PARTS = 16  # Of a CombinedOptimizer. Any further ones share seeds with other shards.
_parameters_of = operator.itemgetter("params")
_dtype_of = operator.attrgetter("dtype")


class StateFormat(NamedTuple):
    """How the state is stored."""

    moment_dtype: torch.dtype = torch.float32
    master_weights: bool = True

    def check(self, parameter: Tensor) -> None:
        if parameter.dtype == torch.float16 and not self.master_weights:
            raise ValueError(
                "master_weights=False is for bf16 parameters. fp16 has too little range to be "
                "stepped without a master. Keep the masters, or train in bf16."
            )

    def dtypes_for(self, parameter: Tensor) -> dict[str, torch.dtype | None]:
        """The dtype of each tensor of a parameter's state. None is fp32, or wider if it is."""
        self.check(parameter)
        is_low = parameter.dtype in LOW_PRECISION
        moments = self.moment_dtype if is_low or parameter.dtype == torch.float32 else None
        masters = {MASTER: None} if is_low and self.master_weights else {}
        return {**dict.fromkeys(MOMENTS, moments), **masters}

    def fits(self, parameter: Tensor, entry: Mapping[str, Any]) -> bool:
        """Whether the entry is a complete state of this format."""
        if not is_complete(entry):
            return False
        dtypes = self.dtypes_for(parameter)
        return (MASTER in entry) == (MASTER in dtypes) and all(
            dtypes[name] in (None, entry[name].dtype) for name in MOMENTS
        )


@torch.inference_mode(False)
@torch.no_grad()
def state_for(
    parameter: Tensor, old: Mapping[str, Any], form: StateFormat, *, reuse: bool = True
) -> dict[str, Any]:
    """A parameter's complete state, from `old`, laid out as the parameter is now.

    With `reuse`, tensors that fit are kept.
    """
    state = {name: value for name, value in old.items() if name != MASTER}
    step, device = old.get("step", 0.0), local(parameter).device
    if isinstance(step, Tensor):
        state["step"] = step.to(device, torch.float32, copy=not reuse)
    else:  # A copy from the host would wait for the GPU.
        state["step"] = torch.full((), step, dtype=torch.float32, device=device)
    for name, dtype in form.dtypes_for(parameter).items():
        if name in old and old[name].shape != parameter.shape:
            raise RuntimeError(
                f"A parameter was resized from {tuple(old[name].shape)} to "
                f"{tuple(parameter.shape)}. Delete its entry in optimizer.state to start it afresh."
            )
        start, may_reuse = old.get(name, parameter), reuse and name in old
        (state[name],) = laid_out_like([start], parameter, None, reuse=may_reuse, dtype=dtype)
        if name not in old and name != MASTER:
            local(state[name]).zero_()
    return state


def rounds_stochastically(parameter: Tensor, entry: Mapping[str, Any]) -> bool:
    stored = entry.get(MASTER, parameter), entry["exp_avg"]
    return any(each.dtype == torch.bfloat16 for each in stored)


def seed_of(parameter: Tensor, place: int, part: int) -> int:
    """The seed of a parameter's stochastic rounding. Shards differ, and replicas agree."""
    shard = 0
    if is_dtensor(parameter):
        mesh = parameter.device_mesh
        axes = zip(parameter.placements, mesh.shape, mesh.get_coordinate() or (), strict=False)
        for how, length, coordinate in axes:
            if not how.is_replicate():
                shard = shard * length + coordinate
    return (place + _SEED_STRIDE * (shard * _MOST_PARTS + part)) % _SEEDS


def is_complete(entry: Mapping[str, Any]) -> bool:
    return isinstance(entry.get("step"), Tensor) and all(name in entry for name in MOMENTS)


class KnownState:
    """A cache of the rows and step plans, valid while the state and groups keep their tensors.

    Attributes:
        lacking: The ids of the parameters whose state is missing, or in another format.
    """

    def __init__(
        self, state: dict[Tensor, Any], groups: list[dict[str, Any]], form: StateFormat, part: int
    ) -> None:
        self._state, self._dicts = state, [state, *state.values()]
        self._identities = identities(self._dicts)
        self._kept_alive = [list(each.items()) for each in self._dicts]
        self._lengths = [len(group["params"]) for group in groups]
        self.parameters = [parameter for group in groups for parameter in group["params"]]
        entries = [(parameter, state.get(parameter, {})) for parameter in self.parameters]
        self.lacking = {
            id(parameter) for parameter, entry in entries if not form.fits(parameter, entry)
        }
        self.master_pairs: Pairs = [(p, entry[MASTER]) for p, entry in entries if MASTER in entry]
        self._dtypes = list(map(_dtype_of, self.parameters))
        group_of = [index for index, group in enumerate(groups) for _ in group["params"]]
        self._rows = [
            _row(parameter, group_of[place], entry, place, part)
            for place, (parameter, entry) in enumerate(entries)
            if id(parameter) not in self.lacking
        ]
        self._plans: dict[tuple[int, ...], StepPlan] = {}

    def parameters_were_cast(self) -> bool:
        return list(map(_dtype_of, self.parameters)) != self._dtypes

    def holds(self, state: dict[Tensor, Any], groups: list[dict[str, Any]]) -> bool:
        lists = list(map(_parameters_of, groups))
        return (
            state is self._state
            and list(map(len, lists)) == self._lengths
            and all(map(operator.is_, chain.from_iterable(lists), self.parameters))
            and identities(self._dicts) == self._identities
        )

    def plan_for(self, launches: list[int], updates: Sequence[FusedUpdate]) -> StepPlan:
        """The plan for a step in which these updates join. See `GroupSettings.launches`."""
        self._plans = {key: plan for key, plan in self._plans.items() if plan.is_alive()}
        key = tuple([id(update.fusable) for update in updates])
        if key not in self._plans or self._plans[key].launches != launches:
            self._plans[key] = StepPlan(self._rows, self.master_pairs, launches, updates)
        return self._plans[key]


def _row(parameter: Tensor, group: int, entry: dict[str, Any], place: int, part: int) -> Row:
    is_stochastic, has_master = rounds_stochastically(parameter, entry), MASTER in entry
    cells = [entry["step"]]
    if is_stochastic:
        cells.append(torch.full_like(entry["step"], seed_of(parameter, place, part)))
    cells += [entry.get(MASTER, parameter), *(entry[name] for name in MOMENTS)]
    if has_master:
        cells.append(parameter)
    return Row(parameter, group, _OPS[is_stochastic, has_master], cells)
