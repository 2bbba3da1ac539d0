"""A FusedAdamW's step as passes: which rows share one, and the settings that each is run with."""

from __future__ import annotations

import weakref
from collections.abc import Container, Iterator, Sequence
from contextlib import contextmanager
from itertools import chain, compress
from typing import Any, NamedTuple, TypeVar

from torch import Tensor
from torch.autograd.graph import increment_version

from corehooks._step.fused import FusedUpdate
from corehooks._torch.optimizers import Pairs
from corehooks._torch.tensors import any_dtensor, local_shards
from corehooks.ops._pass import Pass
from corehooks.ops._reference import COUNT, REFRESH, Op
from corehooks.optim._optimizer import RowsWithAverages, averaged_ids, group_by_averages

T = TypeVar("T")
Choice = list[bool] | None
"""Which rows of a row group have a gradient. None if all have."""


class Row(NamedTuple):
    """A parameter whose state is complete."""

    parameter: Tensor
    group: int
    op: Op
    cells: list[Tensor]
    """In the order of the op's columns, without the gradient. The first is the count of steps."""


class GroupSettings:
    """The settings of the parameter groups in one step.

    Attributes:
        launches: For each group, the first one that it can share a launch with. That is any which
            differs only in its weight decay, and in a rate that the host knows.
    """

    def __init__(self, groups: list[dict[str, Any]]) -> None:
        self._groups, self._rates = groups, list[float]()
        self._decays = [float(group["weight_decay"]) for group in groups]
        self.launches: list[int] = []
        first: dict[object, int] = {}
        for index, group in enumerate(groups):
            rate, (beta1, beta2) = group["lr"], group["betas"]
            is_remote = _is_on_a_device(rate)
            self._rates.append(1.0 if is_remote else float(rate))
            shared = float(beta1), float(beta2), float(group["eps"]), group["maximize"]
            self.launches.append(first.setdefault((shared, is_remote and id(rate)), index))

    def scalars(self, groups: list[int], factor: Tensor | float) -> dict[str, Any]:
        """The op's scalars for the rows of these groups, which share a launch.

        One group stands for all rows.
        """
        first = self._groups[groups[0]]
        rates, decays = (
            list(map(each.__getitem__, groups)) for each in (self._rates, self._decays)
        )
        return {
            "lr": rates if len(groups) > 1 else rates[0],
            "weight_decay": decays if len(groups) > 1 else decays[0],
            "lr_factor": first["lr"].float() if _is_on_a_device(first["lr"]) else 1.0,
            "gradient_factor": -factor if first["maximize"] else factor,
            "beta1": float(first["betas"][0]),
            "beta2": float(first["betas"][1]),
            "eps": float(first["eps"]),
        }


class RowGroup:
    """The rows that one op takes in one launch, with the same averages."""

    def __init__(self, rows: list[Row], averaged: RowsWithAverages) -> None:
        self.op, self.averaged = rows[0].op, averaged
        self.ids = [id(row.parameter) for row in rows]
        self.columns = list(map(list, zip(*(row.cells for row in rows), strict=True)))
        self._groups = [row.group for row in rows]
        self._has_one_group = len(set(self._groups)) == 1

    def groups(self, choice: Choice) -> list[int]:
        """The parameter group of each chosen row, or the only one."""
        return self._groups[:1] if self._has_one_group else _chosen(self._groups, choice)


class Step(NamedTuple):
    """The passes of one step, which have read their tensors."""

    row_groups: list[tuple[RowGroup, Choice]]
    passes: list[Pass]
    """One pass for each row group."""
    bookkeeping: list[Pass]
    """The passes that raise the step counts, and that refresh the masters of idle parameters."""
    idle: list[Tensor]
    """The parameters that have a master, but no gradient."""
    fused_ids: list[frozenset[int]]
    """For each update, the ids of the parameters whose averages it moves."""
    sharded: list[Tensor]

    def run(
        self,
        settings: GroupSettings,
        factor: Tensor | float,
        skip: Tensor | None,
        updates: Sequence[FusedUpdate],
    ) -> None:
        if self.sharded:  # Autograd watches a DTensor, not its shard.
            increment_version(self.sharded)
        for (rows, choice), each in zip(self.row_groups, self.passes, strict=True):
            scalars = settings.scalars(rows.groups(choice), factor)
            each.run(skip, weights=rows.averaged.lerp_weights(updates), **scalars)
        for each in self.bookkeeping:
            each.run(skip)


class StepPlan:
    """The columns of all parameters that have state. A step takes the rows that have a gradient."""

    def __init__(
        self, rows: list[Row], masters: Pairs, launches: list[int], updates: Sequence[FusedUpdate]
    ) -> None:
        self.launches, self._masters = launches, masters
        self._fusable = [weakref.ref(update.fusable) for update in updates]
        self._parameters = [row.parameter for row in rows]
        self._fused_ids = averaged_ids(self._parameters, updates)
        self._is_sharded = any_dtensor(self._parameters)
        self._always_idle = _without(masters, set(map(id, self._parameters)))
        self._last: Step | None = None
        kinds: dict[tuple[int, str], list[int]] = {}
        for index, row in enumerate(rows):
            kinds.setdefault((launches[row.group], row.op.name), []).append(index)
        self._row_groups = [
            RowGroup([rows[index] for index in averaged.rows], averaged)
            for of_one_kind in kinds.values()
            for averaged in group_by_averages(self._parameters, of_one_kind, updates)
        ]

    def is_alive(self) -> bool:
        """Whether the plan's averages still belong to some EMA."""
        return all(each() is not None for each in self._fusable)

    @contextmanager
    def read(self, stepped: list[Tensor], gradients: list[Tensor]) -> Iterator[Step]:
        """Yields the step of the parameters in `stepped`. Every tensor is read anew."""
        row_groups: list[tuple[RowGroup, Choice]]
        idle, fused_ids = self._always_idle, self._fused_ids
        if len(stepped) == len(self._parameters):
            row_groups = [(rows, None) for rows in self._row_groups]
            by_group = [gradients]
            if len(row_groups) != 1:
                pick = gradients.__getitem__
                by_group = [list(map(pick, rows.averaged.rows)) for rows in self._row_groups]
        else:
            gradient_of = dict(zip(map(id, stepped), gradients, strict=True))
            choices = (list(map(gradient_of.__contains__, rows.ids)) for rows in self._row_groups)
            row_groups = [
                pair for pair in zip(self._row_groups, choices, strict=True) if any(pair[1])
            ]
            look_up = gradient_of.__getitem__
            by_group = [
                list(map(look_up, _chosen(rows.ids, choice))) for rows, choice in row_groups
            ]
            idle = _without(self._masters, gradient_of)
            fused_ids = [ids.intersection(gradient_of) for ids in fused_ids]

        passes, count = self._passes(row_groups, by_group)
        bookkeeping = [count]
        if idle:
            columns = [local_shards(list(column)) for column in zip(*idle, strict=True)]
            bookkeeping.append(Pass(REFRESH, columns))
        sharded = stepped if self._is_sharded else []
        step = Step(row_groups, passes, bookkeeping, [p for p, _ in idle], fused_ids, sharded)
        yield step
        for each in passes:
            each.release()  # Or the gradients would outlive zero_grad().
        self._last = step

    def _passes(
        self, row_groups: list[tuple[RowGroup, Choice]], gradients: list[list[Tensor]]
    ) -> tuple[list[Pass], Pass]:
        """A pass for each row group, and the pass of the step counts.

        The last step's passes are used if they still hold.
        """
        columns = []
        for (rows, choice), own in zip(row_groups, gradients, strict=True):
            state = [own, *(_chosen(column, choice) for column in rows.columns)]
            if self._is_sharded:
                state = list(map(local_shards, state))
            columns.append(state + [_chosen(column, choice) for column in rows.averaged.averages])
        last, self._last = self._last, None
        # The counts are a column of each row group, so their pass holds whenever those do.
        if last and last.row_groups == row_groups and all(map(Pass.reread, last.passes, columns)):
            return last.passes, last.bookkeeping[0]
        passes = [Pass(rows.op, own) for (rows, _), own in zip(row_groups, columns, strict=True)]
        return passes, Pass(COUNT, [list(chain.from_iterable(own[1] for own in columns))])


def _chosen(column: list[T], choice: Choice) -> list[T]:
    return column if choice is None else list(compress(column, choice))


def _without(pairs: Pairs, ids: Container[int]) -> Pairs:
    return [pair for pair in pairs if id(pair[0]) not in ids]


def _is_on_a_device(rate: object) -> bool:
    return type(rate) is not float and isinstance(rate, Tensor) and not rate.is_cpu
