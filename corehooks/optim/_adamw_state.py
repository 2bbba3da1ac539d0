"""A FusedAdamW's state: for one parameter, and as the columns of the ops that step it."""

from __future__ import annotations

import operator
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor

from corehooks._torch._fused import FusedUpdate
from corehooks._torch._layout import LOW_PRECISION, laid_out_like
from corehooks._torch._optimizers import Pairs
from corehooks._torch._tensors import any_dtensor, is_dtensor, local, local_shards
from corehooks.ops._pass import Pass
from corehooks.ops._reference import (
    ADAMW,
    ADAMW_WITH_MASTERS,
    COUNT,
    REFRESH,
    STOCHASTIC_ADAMW,
    STOCHASTIC_ADAMW_WITH_MASTERS,
    Op,
)
from corehooks.ops._watch import identities
from corehooks.optim._optimizer import (
    MASTER,
    RowsWithAverages,
    averaged_ids,
    group_by_averages,
)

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
        """The dtype of each tensor of its state. None is fp32, or the parameter's if wider."""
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
    """`old`, completed and laid out as the parameter is now. With `reuse`, what fits is kept."""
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
    """Tells a parameter's random bits from others', and a shard's. Replicas get the same."""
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
    """What follows from the state and the groups, for as long as those hold the same tensors.

    Attributes:
        lacking: The ids of the parameters whose state is missing, or in another format.
    """

    def __init__(
        self, state: dict[Tensor, Any], groups: list[dict[str, Any]], form: StateFormat, part: int
    ) -> None:
        self._state, self._dicts = state, [state, *state.values()]
        self._identities = identities(self._dicts)
        self._kept_alive = [list(each.items()) for each in self._dicts]
        self._groups = [list(group["params"]) for group in groups]
        self.parameters = [parameter for group in self._groups for parameter in group]
        entries = [(parameter, state.get(parameter, {})) for parameter in self.parameters]
        self.lacking = {
            id(parameter) for parameter, entry in entries if not form.fits(parameter, entry)
        }
        self.master_pairs: Pairs = [(p, entry[MASTER]) for p, entry in entries if MASTER in entry]
        self._dtypes = [parameter.dtype for parameter in self.parameters]
        self._seeds = {
            id(parameter): torch.full_like(entry["step"], seed_of(parameter, place, part))
            for place, (parameter, entry) in enumerate(entries)
            if id(parameter) not in self.lacking and rounds_stochastically(parameter, entry)
        }
        self._plan: StepPlan | None = None

    def parameters_were_cast(self) -> bool:
        return [parameter.dtype for parameter in self.parameters] != self._dtypes

    def holds(self, state: dict[Tensor, Any], groups: list[dict[str, Any]]) -> bool:
        return (
            state is self._state
            and len(groups) == len(self._groups)
            and all(
                _are_same(g["params"], own) for g, own in zip(groups, self._groups, strict=True)
            )
            and identities(self._dicts) == self._identities
        )

    def plan_for(self, stepped: list[Tensor], updates: Sequence[FusedUpdate]) -> StepPlan:
        """The plan for stepping these parameters, whose state must be complete."""
        if self._plan is None or not self._plan.is_for(stepped, updates):
            group_of = {id(p): index for index, group in enumerate(self._groups) for p in group}
            entries = [self._state[parameter] for parameter in stepped]
            self._plan = StepPlan(
                stepped, entries, group_of, self._seeds, self.master_pairs, updates
            )
        return self._plan


class RowGroup(NamedTuple):
    """The rows of one parameter group that one op takes, with the same averages."""

    op: Op
    group: int
    rows: RowsWithAverages
    columns: list[list[Tensor]]
    """All but the gradients, which are new in each step."""


class StepPlan:
    """The columns of a step. Only their addresses are read anew each time.

    Attributes:
        fused_ids: For each update, the ids of the parameters whose averages the step moves.
        idle_masters: The parameters without a gradient that have a master, each with that.
    """

    def __init__(
        self,
        stepped: list[Tensor],
        entries: list[dict[str, Any]],
        group_of: Mapping[int, int],
        seeds: Mapping[int, Tensor],
        masters: Pairs,
        updates: Sequence[FusedUpdate],
    ) -> None:
        self._stepped, self._fusable = stepped, [update.fusable for update in updates]
        self.fused_ids = averaged_ids(stepped, updates)
        stepped_ids = set(map(id, stepped))
        self.idle_masters = [pair for pair in masters if id(pair[0]) not in stepped_ids]
        self.is_sharded = any_dtensor(stepped)
        self._passes: tuple[list[Pass], Pass] | None = None  # Those of the last step.
        self._counts = [entry["step"] for entry in entries]
        kinds: dict[tuple[int, bool, bool], list[int]] = {}
        for row, (parameter, entry) in enumerate(zip(stepped, entries, strict=True)):
            kind = group_of[id(parameter)], id(parameter) in seeds, MASTER in entry
            kinds.setdefault(kind, []).append(row)
        self.row_groups = []
        for (group, is_stochastic, has_masters), of_one_kind in kinds.items():
            for rows in group_by_averages(stepped, of_one_kind, updates):
                cells = [_cells(stepped[row], entries[row], seeds) for row in rows.rows]
                columns = list(map(list, zip(*cells, strict=True)))
                self.row_groups.append(
                    RowGroup(_OPS[is_stochastic, has_masters], group, rows, columns)
                )

    def is_for(self, stepped: list[Tensor], updates: Sequence[FusedUpdate]) -> bool:
        fusable = [update.fusable for update in updates]
        return _are_same(stepped, self._stepped) and _are_same(fusable, self._fusable)

    @contextmanager
    def read(self, gradients: list[Tensor]) -> Iterator[tuple[list[Pass], list[Pass]]]:
        """Gives a pass for each row group, and those that raise counts and refresh idle masters."""
        columns = [self._columns_of(row_group, gradients) for row_group in self.row_groups]
        earlier, self._passes = self._passes, None
        # The counts are a column of each row group, so their pass holds whenever those do.
        if earlier and all(map(Pass.reread, earlier[0], columns)):
            passes, count = earlier
        else:
            pairs = zip(self.row_groups, columns, strict=True)
            passes = [Pass(row_group.op, own) for row_group, own in pairs]
            count = Pass(COUNT, [self._counts])
        bookkeeping = [count]
        if self.idle_masters:  # They take over weights that were loaded.
            idle = zip(*self.idle_masters, strict=True)
            bookkeeping.append(Pass(REFRESH, [local_shards(list(column)) for column in idle]))
        yield passes, bookkeeping
        for each in passes:
            each.release()  # Or the gradients would outlive zero_grad().
        self._passes = passes, count

    def _columns_of(self, row_group: RowGroup, gradients: list[Tensor]) -> list[list[Tensor]]:
        if len(self.row_groups) > 1:
            gradients = [gradients[row] for row in row_group.rows.rows]
        columns = [gradients, *row_group.columns]
        if self.is_sharded:
            columns = list(map(local_shards, columns))
        return [*columns, *row_group.rows.averages]


def _cells(parameter: Tensor, entry: dict[str, Any], seeds: Mapping[int, Tensor]) -> list[Tensor]:
    """A parameter's row, in the order of the ops' columns, without its gradient."""
    cells = [entry["step"]]
    if id(parameter) in seeds:
        cells.append(seeds[id(parameter)])
    cells += [entry.get(MASTER, parameter), *(entry[name] for name in MOMENTS)]
    if MASTER in entry:
        cells.append(parameter)
    return cells


def _are_same(first: Sequence[object], second: Sequence[object]) -> bool:
    return first is second or (len(first) == len(second) and all(map(operator.is_, first, second)))
