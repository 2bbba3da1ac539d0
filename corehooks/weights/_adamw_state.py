"""A FusedAdamW's state: for one parameter, and as the columns of the ops that step it."""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from corehooks._optimizers import Pairs
from corehooks._tensors import any_dtensor, local, local_shards
from corehooks.ops._pass import Pass
from corehooks.ops._reference import ADAMW, ADAMW_WITH_MASTERS, COUNT, REFRESH, Op
from corehooks.weights._optimizer import (
    LOW_PRECISION,
    MASTER,
    RowsWithAverages,
    averaged_ids,
    group_by_averages,
)
from corehooks.weights._tracked import laid_out_like
from corehooks.weights._update import Update
from corehooks.weights._watch import DictWatch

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
        (state[name],) = laid_out_like([start], parameter, None, reuse=reuse and name in old)
        if name not in old and name != MASTER:
            local(state[name]).zero_()
    return state


def is_complete(entry: Mapping[str, Any]) -> bool:
    return isinstance(entry.get("step"), Tensor) and all(name in entry for name in MOMENTS)


class KnownState:
    """What follows from the state and the groups, for as long as those hold the same tensors.

    Attributes:
        lacking: The ids of the parameters that have no complete state.
    """

    def __init__(self, state: dict[Tensor, Any], groups: list[dict[str, Any]]) -> None:
        self._state, self._watch = state, DictWatch([state, *state.values()])
        self._groups = [list(group["params"]) for group in groups]
        self.parameters = [parameter for group in self._groups for parameter in group]
        entries = [(parameter, state.get(parameter, {})) for parameter in self.parameters]
        self.lacking = {id(parameter) for parameter, entry in entries if not is_complete(entry)}
        self.master_pairs: Pairs = [(p, entry[MASTER]) for p, entry in entries if MASTER in entry]
        self._plan: StepPlan | None = None

    def holds(self, state: dict[Tensor, Any], groups: list[dict[str, Any]]) -> bool:
        return (
            state is self._state
            and len(groups) == len(self._groups)
            and all(
                _are_same(g["params"], own) for g, own in zip(groups, self._groups, strict=True)
            )
            and self._watch.is_unchanged()
        )

    def plan_for(self, stepped: list[Tensor], updates: Sequence[Update]) -> StepPlan:
        """The plan for stepping these parameters, whose state must be complete."""
        if self._plan is None or not self._plan.is_for(stepped, updates):
            group_of = {id(p): index for index, group in enumerate(self._groups) for p in group}
            self._plan = StepPlan(stepped, self._state, group_of, self.master_pairs, updates)
        return self._plan


class Part(NamedTuple):
    """The rows of one group that one op takes, with the same averages."""

    op: Op
    group: int
    rows: RowsWithAverages
    columns: list[list[Tensor]]
    """All but the gradients, which are new in each step."""


class StepPlan:
    """The columns of a step. Only their addresses are read anew each time.

    Attributes:
        done: For each update, the ids of the parameters whose averages the step moves.
        idle_masters: The parameters without a gradient that have a master, each with that.
    """

    def __init__(
        self,
        stepped: list[Tensor],
        state: Mapping[Tensor, Any],
        group_of: Mapping[int, int],
        masters: Pairs,
        updates: Sequence[Update],
    ) -> None:
        self._stepped, self._fusable = stepped, [update.fusable for update in updates]
        self.done = averaged_ids(stepped, updates)
        stepped_ids = set(map(id, stepped))
        self.idle_masters = [pair for pair in masters if id(pair[0]) not in stepped_ids]
        entries = [state[parameter] for parameter in stepped]
        self._counts = [entry["step"] for entry in entries]
        kinds: dict[tuple[int, bool], list[int]] = {}
        for row, (parameter, entry) in enumerate(zip(stepped, entries, strict=True)):
            kinds.setdefault((group_of[id(parameter)], MASTER in entry), []).append(row)
        self.parts = [
            _part(group, rows, [stepped[r] for r in rows.rows], [entries[r] for r in rows.rows])
            for (group, _), kind in kinds.items()
            for rows in group_by_averages(stepped, kind, updates)
        ]

    def is_for(self, stepped: list[Tensor], updates: Sequence[Update]) -> bool:
        fusable = [update.fusable for update in updates]
        return _are_same(stepped, self._stepped) and _are_same(fusable, self._fusable)

    def read(self, gradients: list[Tensor]) -> list[Pass]:
        """A pass for each part."""
        shards: Callable[[list[Tensor]], list[Tensor]] = list
        if any_dtensor(self._stepped):
            shards = local_shards
        passes = []
        for part in self.parts:
            own = gradients if len(self.parts) == 1 else [gradients[r] for r in part.rows.rows]
            columns = [*map(shards, [own, *part.columns]), *part.rows.averages]
            passes.append(Pass(part.op, columns))
        return passes

    def read_bookkeeping(self) -> list[Pass]:
        """The passes that raise the counts, and that let idle masters take over loaded weights."""
        passes = [Pass(COUNT, [self._counts])]
        if self.idle_masters:
            columns = zip(*self.idle_masters, strict=True)
            passes.append(Pass(REFRESH, [local_shards(list(column)) for column in columns]))
        return passes


def _part(group: int, rows: RowsWithAverages, parameters: list[Tensor], entries: list[Any]) -> Part:
    steps, *moments = ([entry[name] for entry in entries] for name in ("step", *MOMENTS))
    if MASTER not in entries[0]:
        return Part(ADAMW, group, rows, [steps, parameters, *moments])
    masters = [entry[MASTER] for entry in entries]
    return Part(ADAMW_WITH_MASTERS, group, rows, [steps, masters, *moments, parameters])


def _are_same(first: Sequence[object], second: Sequence[object]) -> bool:
    return first is second or (len(first) == len(second) and all(map(operator.is_, first, second)))
