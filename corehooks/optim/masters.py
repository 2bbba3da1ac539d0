"""Any torch optimizer on fp32 masters of bf16 or fp16 parameters."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, overload

import torch
from torch import Tensor
from torch.autograd.graph import increment_version
from torch.optim import Optimizer

from corehooks._step.fused import FusedUpdate
from corehooks._step.skipping import request_skip, requested_skip
from corehooks._step.swaps import holds_an_average
from corehooks._torch.layout import LOW_PRECISION, restore_layouts
from corehooks._torch.optimizers import Pairs, restore_dtypes
from corehooks._torch.signals import deferred_signals
from corehooks._torch.tensors import address, any_dtensor, local, local_shards, placement
from corehooks.ops._pass import Pass
from corehooks.ops._reference import COPY, REFRESH
from corehooks.optim import _gradients
from corehooks.optim._gradients import Pair
from corehooks.optim._optimizer import (
    FORMAT,
    FORMAT_KEY,
    MASTER,
    PICKLE_VERSION,
    OurOptimizer,
    ParentStep,
    RowsWithAverages,
    StateView,
    ViewsState,
    averaged_ids,
    check_saved_shapes,
    group_by_averages,
    outside_of_tracing,
    refuse_to_step_an_average,
)


class _Group(dict[str, Any]):
    """A parameter group that upcasts the gradients for the masters when its parameters are read.

    GradScaler and clipping look in `param_groups` before `step`, and give no other warning. The
    inner optimizer keeps its own dict, which it may share with parts of its own. Settings are
    copied to that one before each call of the inner optimizer, and back afterwards.
    """

    inner: dict[str, Any]
    before_params: Callable[[], None]

    def __getitem__(self, key: str) -> Any:
        if key == "params":
            self.before_params()
        return super().__getitem__(key)

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self.items()),)


class MasterWeightOptimizer(ViewsState, OurOptimizer):
    """Steps `optimizer_class(masters, **kwargs)`, and rounds the masters into the parameters.

    `param_groups` holds the masters, and other parameters as they are. From `unscale_` or a clip
    until `step`, a parameter and its master share one fp32 gradient, so clip through either.
    Other public attributes, such as a schedule-free optimizer's `eval`, are the inner one's.
    """

    _pairs: dict[int, Pair]  # By the id of the parameter.
    _parameters: list[Tensor]
    _masters: list[Tensor]
    _parameters_and_masters: Pairs
    _planned: tuple[list[Any], list[RowsWithAverages], list[frozenset[int]]] | None

    def __init__(
        self,
        params: Iterable[Tensor] | Iterable[dict[str, Any]] | Iterable[tuple[str, Tensor]],
        optimizer_class: Callable[..., Optimizer],
        **kwargs: Any,
    ) -> None:
        if isinstance(optimizer_class, Optimizer) or not callable(optimizer_class):
            raise TypeError("optimizer_class must be a class such as torch.optim.AdamW, not built.")
        if isinstance(params, Tensor):
            raise TypeError("params must be a list of tensors. Put a single tensor in brackets.")
        entries: list[Any] = list(params)
        if not entries:
            raise ValueError("params is empty. Was it an iterator that something has used up?")
        self._set_up_pairs([], [])
        groups = entries if isinstance(entries[0], dict) else [{"params": entries}]
        self._inner = optimizer_class([self._group_of_masters(group) for group in groups], **kwargs)
        self._adopt_inner()

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Takes a group of the model's own parameters."""
        known = dict(self._pairs)
        try:
            self._call_inner(self._inner.add_param_group, self._group_of_masters(param_group))
        except BaseException:
            self._pairs = known
            raise
        finally:
            self._adopt_inner()

    @overload
    def step(self, closure: None = None, *, parent: ParentStep | None = None) -> None: ...
    @overload
    def step(self, closure: Callable[[], float]) -> float: ...
    def step(
        self, closure: Callable[[], float] | None = None, *, parent: ParentStep | None = None
    ) -> float | None:
        """Takes over any weights that were loaded or changed, steps, and writes back.

        A `CombinedOptimizer` passes its decision as `parent`.
        """
        loss: float | None = outside_of_tracing(self._step)(closure, parent)
        return loss

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Clears the gradients of the model's parameters."""
        _gradients.restore_parameter_gradients(self._pairs.values(), with_values=False)
        for parameter in self._parameters:
            if set_to_none:
                parameter.grad = None
            elif parameter.grad is not None:
                parameter.grad.detach().zero_()
        self._call_inner(self._inner.zero_grad, set_to_none)

    def state_dict(self) -> dict[str, Any]:
        """The inner optimizer's state, with each master as its parameter's "master_weight"."""
        return self._with_state_dict_hooks(self._state_with_masters)

    if not TYPE_CHECKING:  # Or a type checker would accept any name.

        def __getattr__(self, name: str) -> Any:
            if name.startswith("_") or name in ("grad_scale", "found_inf"):
                raise AttributeError(f"MasterWeightOptimizer has no attribute {name!r}")
            self._push_settings()
            member = getattr(self._inner, name)
            return functools.partial(self._call, member) if inspect.ismethod(member) else member

    def __getstate__(self) -> dict[str, Any]:
        self._push_settings()
        own = {"_parameters": self._parameters, "_masters": self._masters, "_inner": self._inner}
        return {"pickle_version": PICKLE_VERSION, **own}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._check_pickle(state)
        self._set_up_pairs(state["_parameters"], state["_masters"])
        self._inner = state["_inner"]
        self._adopt_inner()

    def _set_up_pairs(self, parameters: list[Tensor], masters: list[Tensor]) -> None:
        self._set_up_stepping()
        self._pairs = {
            id(p): Pair(p, master) for p, master in zip(parameters, masters, strict=True)
        }
        self._has_stepped = False
        self.param_groups = []

    def _step(self, closure: Callable[[], float] | None, parent: ParentStep | None) -> float | None:
        refuse_to_step_an_average(self._parameters)
        self._refresh_masters()
        evaluations = 0
        skip: Tensor | None = None

        def prepare_inner_step() -> None:
            """Gives the masters their gradients, and passes on a request to skip."""
            nonlocal skip
            self._upcast_all()
            self._push_settings()
            flag = parent.skip if parent else requested_skip(self)
            if flag is not None:
                skip = flag
                request_skip(self._inner, flag)

        def evaluate() -> float:
            nonlocal evaluations
            assert closure is not None
            if evaluations:  # L-BFGS moves the masters between its evaluations.
                self._write_back()
            evaluations += 1
            _gradients.restore_parameter_gradients(self._pairs.values(), with_values=True)
            self._pull_settings()
            loss = closure()
            prepare_inner_step()
            return loss

        self._has_stepped = True
        try:
            if closure is None:
                prepare_inner_step()
                loss: float | None = self._call_inner(self._inner.step)
            else:
                self._upcast_all()
                loss = self._call_inner(self._inner.step, evaluate)
            self._write_back_and_average(skip, self._updates_of(parent))
        except BaseException:
            self._write_back()  # Or the next step would take the old weights for a load.
            raise
        finally:
            _gradients.restore_parameter_gradients(self._pairs.values(), with_values=True)
        return loss

    def _write_back_and_average(self, skip: Tensor | None, updates: list[FusedUpdate]) -> None:
        groups, done = self._rows_with_averages(updates)
        masters, parameters = local_shards(self._masters), local_shards(self._parameters)
        passes = []
        for rows in groups:
            columns = [masters, parameters]
            if len(groups) > 1:
                columns = [[column[row] for row in rows.rows] for column in columns]
            passes.append(Pass(COPY, [*columns, *rows.averages]).check())
        with deferred_signals():
            if any_dtensor(self._parameters):  # Autograd watches a DTensor, not its shard.
                increment_version(self._parameters)
            for rows, each in zip(groups, passes, strict=True):
                each.run(skip, weights=rows.lerp_weights(updates))
            self._record_step(skip, updates, done)

    def _rows_with_averages(
        self, updates: list[FusedUpdate]
    ) -> tuple[list[RowsWithAverages], list[frozenset[int]]]:
        """The rows of the write-back, and the ids that it averages. Kept while nothing changes."""
        fusable = [update.fusable for update in updates]
        if self._planned is None or list(map(id, fusable)) != list(map(id, self._planned[0])):
            groups = group_by_averages(self._parameters, range(len(self._parameters)), updates)
            self._planned = fusable, groups, averaged_ids(self._parameters, updates)
        return self._planned[1:]

    def _state_with_masters(self) -> dict[str, Any]:
        self._add_masters_for_unfrozen()
        state: dict[str, Any] = self._call_inner(self._inner.state_dict)
        entries = state["state"] = dict(state["state"])
        masters = set(map(id, self._masters))
        keys = [key for group in state["param_groups"] for key in group["params"]]
        for key, tensor in zip(keys, self._tensors_in_groups(), strict=False):
            if id(tensor) in masters:
                entries[key] = {**entries.get(key, {}), MASTER: tensor.detach()}
        state["param_groups"] = [{**group, FORMAT_KEY: FORMAT} for group in state["param_groups"]]
        return state

    def master_pairs(self) -> Pairs:
        return self._parameters_and_masters

    def algorithm(self) -> str:
        return type(self._inner).__name__

    def model_parameters(self) -> list[Tensor]:
        masters = set(map(id, self._masters))
        return self._parameters + [
            each for each in self._tensors_in_groups() if id(each) not in masters
        ]

    def _load(self, state: dict[str, Any], assign: bool) -> None:
        entries, is_of_masters = state["state"], state["param_groups"][0].get(FORMAT_KEY) == FORMAT
        self._take_format(state["param_groups"])
        for (key, entry), tensor in zip(entries.items(), self._tensors_in_groups(), strict=True):
            check_saved_shapes(key, tensor, entry, MASTER)
        # The state may be from before a parameter was frozen.
        self._add_masters_for_unfrozen(
            {id(t) for t, e in zip(self._tensors_in_groups(), entries.values(), strict=True) if e}
        )
        masters = set(map(id, self._masters))
        loaded = [
            (tensor, saved)
            for tensor, entry in zip(self._tensors_in_groups(), entries.values(), strict=True)
            if (saved := entry.pop(MASTER, None)) is not None and id(tensor) in masters
        ]
        by_position = list(entries.values())
        entries = {key: entry for key, entry in entries.items() if entry}
        if not entries:
            self._check_moments_were_not_left_out(loaded)
        self._call_inner(self._inner.load_state_dict, {**state, "state": entries})
        self._adopt_inner()
        for tensor, entry in zip(
            self._tensors_in_groups(), by_position if is_of_masters else (), strict=False
        ):
            restore_dtypes(self._inner.state.get(tensor, {}), entry)
        restore_layouts(self._inner)
        with torch.no_grad():
            for master, saved in loaded:
                master.copy_(saved)

    def _check_moments_were_not_left_out(self, loaded: list[tuple[Tensor, Tensor]]) -> None:
        """Raises if trained masters were loaded in place, without the inner optimizer's state."""
        stateless = type(self._inner) is torch.optim.SGD and not any(
            group["momentum"] for group in self.param_groups
        )
        dtypes = {id(pair.master): pair.parameter.dtype for pair in self._pairs.values()}
        if not (self._has_stepped or stateless) and any(
            address(ours := local(master)) == address(local(saved))
            and not torch.equal(ours.to(dtypes[id(master)]).float(), ours)
            for master, saved in loaded
        ):
            raise RuntimeError(
                "The masters were loaded, but none of the inner optimizer's state, such as Adam's "
                "moments: torch.distributed.checkpoint fills only what an optimizer already has. "
                "Before loading, take one step with zero gradients. FusedAdamW needs none."
            )

    def _group_of_masters(self, group: dict[str, Any]) -> dict[str, Any]:
        entries = group["params"]
        if isinstance(entries, set):
            raise TypeError("params must be ordered, or saved state could not be matched to it.")

        def master_of(entry: Any) -> Any:
            if isinstance(entry, tuple):
                return entry[0], master_of(entry[1])
            if id(entry) in self._pairs:
                raise ValueError(f"A parameter of shape {tuple(entry.shape)} is listed twice.")
            low = isinstance(entry, Tensor) and entry.dtype in LOW_PRECISION
            return self._new_master(entry) if low and entry.requires_grad else entry

        entries = [entries] if isinstance(entries, Tensor) else entries
        return {**group, "params": [master_of(entry) for entry in entries]}

    def _new_master(self, parameter: Tensor) -> Tensor:
        with torch.inference_mode(False):
            master = parameter.detach().float().requires_grad_()
        self._pairs[id(parameter)] = Pair(parameter, master)
        return master

    def _adopt_inner(self) -> None:
        """Shows the inner optimizer's groups and state as our own, and lists the masters."""
        pairs = self._pairs.values()
        self._parameters = [pair.parameter for pair in pairs]
        self._masters = [pair.master for pair in pairs]
        self._parameters_and_masters = list(zip(self._parameters, self._masters, strict=True))
        self._planned = None
        by_master = {id(pair.master): pair for pair in pairs}
        self._by_group: list[tuple[list[Pair], list[Tensor]]] = []  # With the frozen parameters.
        self._without_masters: list[Tensor] = []
        # Others may hold a group, so each stays the object that it was.
        groups = [group for group in self.param_groups if isinstance(group, _Group)]
        groups += [_Group() for _ in self._inner.param_groups[len(groups) :]]
        for position, (group, inner) in enumerate(
            zip(groups, self._inner.param_groups, strict=True)
        ):
            group.clear()
            group.update(inner)
            group.inner, group.before_params = (
                inner,
                functools.partial(self._upcast_group, position),
            )
            tensors = inner.get("params", ())
            frozen = [tensor for tensor in tensors if tensor.dtype in LOW_PRECISION]
            self._by_group.append(
                ([by_master[id(t)] for t in tensors if id(t) in by_master], frozen)
            )
            self._without_masters += [
                t for t in tensors if t.itemsize > 2 and id(t) not in by_master
            ]
        self.param_groups[:] = groups
        # The base class sets up its hooks here too, and does so without taking parameters.
        state = StateView([self._inner], self._locate)
        Optimizer.__setstate__(self, {"defaults": self._inner.defaults, "state": state})

    def _locate(self, tensor: Tensor) -> tuple[Optimizer, Tensor]:
        """The optimizer and the key of a tensor's state. A parameter's key is its master."""
        pair = self._pairs.get(id(tensor))
        return self._inner, tensor if pair is None else pair.master

    def _push_settings(self) -> None:
        inner = [group.inner if isinstance(group, _Group) else group for group in self.param_groups]
        for group, own in zip(self.param_groups, inner, strict=True):
            own.update(list(group.items()))
        if list(map(id, inner)) != list(map(id, self._inner.param_groups)):
            self._inner.param_groups[:] = inner  # Someone has changed the list itself.

    def _pull_settings(self) -> None:
        for group, inner in zip(self.param_groups, self._inner.param_groups, strict=False):
            if isinstance(group, _Group):
                group.update(inner)
                group.inner = inner

    def _call_inner(self, method: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        self._push_settings()
        try:
            return method(*arguments, **keywords)
        finally:
            self._pull_settings()

    def _tensors_in_groups(self) -> list[Tensor]:
        return [tensor for group in self.param_groups for tensor in group.get("params", ())]

    def _add_masters_for_unfrozen(self, wanted: Iterable[int] = ()) -> None:
        """Puts a master in the place of each frozen parameter that now needs one."""
        wanted = set(wanted)
        due = {
            id(p)
            for _, frozen in self._by_group
            for p in frozen
            if _is_unfrozen(p) or id(p) in wanted
        }
        for group in self.param_groups if due else ():
            tensors = group.get("params", [])
            for index, parameter in enumerate(tensors):
                if id(parameter) in due:
                    tensors[index] = master = self._new_master(parameter)
                    if entry := self._inner.state.pop(parameter, None):  # Adagrad starts with some.
                        self.state[master] = {k: _upcast(value) for k, value in entry.items()}
        if due:
            self._push_settings()
            self._adopt_inner()

    def _refresh_masters(self) -> None:
        """Takes over what was written to the parameters. Raises if they no longer fit."""
        # Only the values tell whether someone loaded or changed the weights: a write through
        # .data leaves the version counter alone, and an EMA swap bumps it.
        pairs = self._parameters_and_masters
        refresh = Pass(REFRESH, [local_shards(self._parameters), local_shards(self._masters)])
        if any(tensor.itemsize == 2 for tensor in self._without_masters) or not all(
            _is_master_of(*pairs[row]) for row in refresh.fallback_rows
        ):
            raise RuntimeError(
                "The model was cast, moved, resized or sharded after its MasterWeightOptimizer was "
                "built, so the masters do not match it. Build the optimizer after that change."
            )
        refresh.run()

    def _call(self, method: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        """Calls any method of the inner optimizer, which may read and write the masters."""
        if holds_an_average(self._parameters):
            return self._call_inner(method, *arguments, **keywords)
        self._refresh_masters()
        self._upcast_all()
        try:
            return self._call_inner(method, *arguments, **keywords)
        finally:
            _gradients.restore_parameter_gradients(self._pairs.values(), with_values=True)
            self._write_back()

    def _write_back(self) -> None:
        Pass(COPY, [self._masters, self._parameters]).run()

    def _upcast_all(self) -> None:
        self._add_masters_for_unfrozen()
        _gradients.upcast(self._pairs.values(), share=False)

    def _upcast_group(self, position: int) -> None:
        if any(map(_is_unfrozen, self._by_group[position][1])):
            self._add_masters_for_unfrozen()
        _gradients.upcast(self._by_group[position][0], share=True)


def _is_unfrozen(parameter: Tensor) -> bool:
    return parameter.requires_grad or parameter.grad is not None


def _upcast(value: Any) -> Any:
    return value.float() if isinstance(value, Tensor) and value.dtype in LOW_PRECISION else value


def _is_master_of(parameter: Tensor, master: Tensor) -> bool:
    alike = (parameter.shape, parameter.device) == (master.shape, master.device)
    return alike and placement(parameter) == placement(master) and parameter.dtype in LOW_PRECISION
