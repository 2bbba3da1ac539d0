"""What our optimizers share: their stored form, and the averages that ride along with a step."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from corehooks._step.fused import FusedUpdate
from corehooks._step.swaps import holds_an_average
from corehooks._torch.optimizers import OptimizerInterface, keep_settings_on_their_devices
from corehooks._torch.tensors import check_own_shard
from corehooks.core import _checks

MASTER = "master_weight"
# In each group, where it survives code that keeps only "state" and "param_groups".
FORMAT_KEY, FORMAT = "master_weight_format", 1
STOCHASTIC_FORMAT = 2  # With bf16 moments, or with bf16 parameters that have no master.
PICKLE_VERSION = 3


class ParentStep(NamedTuple):
    """What a `CombinedOptimizer` has decided for the step of all its parts."""

    factor: Tensor | float
    skip: Tensor | None
    updates: list[FusedUpdate]


class OurOptimizer(OptimizerInterface):
    """An optimizer in whose pass over the weights EMAs can update their averages."""

    _part_index = 0

    def become_part(self, index: int) -> None:
        self._part_index = index

    def _set_up_stepping(self) -> None:
        self.is_constructed = True
        self.pending_updates: list[FusedUpdate] = []
        """The updates of averages that the next step is to make in its own pass."""
        self.step_skipped: Tensor | None = None
        """Not 0 if the device skipped the last step. None if it could not have."""

    def load_state_dict(self, state_dict: dict[str, Any], *, assign: bool = False) -> None:
        """Also takes the state of a plain optimizer. No parameter is written, so the model may be
        loaded before or after. With `assign`, it may keep the given tensors in place of copies.
        """
        # torch's own would round all state to the parameters' dtype.
        state_dict = state_dict.copy()
        for hook in self._optimizer_load_state_dict_pre_hooks.values():
            if (changed := hook(self, state_dict)) is not None:
                state_dict = changed
        groups = [dict(group) for group in state_dict["param_groups"]]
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
        for key, entry in entries.items():
            for name, value in entry.items():
                check_own_shard(f"{name} of parameter {key}", value)
        self._load({**state_dict, "state": entries, "param_groups": groups}, assign)
        for post_hook in self._optimizer_load_state_dict_post_hooks.values():
            post_hook(self)

    def _load(self, state: dict[str, Any], assign: bool) -> None:
        """Loads a state that has an entry for each parameter, in the order of the groups."""
        raise NotImplementedError

    def _with_state_dict_hooks(self, make: Callable[[], dict[str, Any]]) -> dict[str, Any]:
        for hook in self._optimizer_state_dict_pre_hooks.values():
            hook(self)
        state = make()
        for post_hook in self._optimizer_state_dict_post_hooks.values():
            if (changed := post_hook(self, state)) is not None:
                state = changed
        return state

    def _take_format(self, groups: list[dict[str, Any]]) -> None:
        """Takes the format's version out of saved groups, and raises if it is too new."""
        for group in groups:
            version = {"version": group.pop(FORMAT_KEY, 1)}
            _checks.state_version(f"a {type(self).__name__}'s state", version, STOCHASTIC_FORMAT)

    def _check_pickle(self, state: dict[str, Any]) -> None:
        version = {"version": state.pop("pickle_version", 1)}
        _checks.state_version(f"a pickled {type(self).__name__}", version, PICKLE_VERSION)

    def _updates_of(self, parent: ParentStep | None) -> list[FusedUpdate]:
        return self.pending_updates + (parent.updates if parent else [])

    def _record_step(
        self, skip: Tensor | None, updates: Sequence[FusedUpdate], done: Sequence[frozenset[int]]
    ) -> None:
        """Tells each update whether the step was skipped, and which averages it has moved."""
        self.step_skipped = skip
        self.pending_updates.clear()
        for update, ids in zip(updates, done, strict=True):
            update.skip, update.done = skip, update.done | ids if update.done else ids


class RowsWithAverages(NamedTuple):
    """Rows of an op that the same updates have averages for."""

    rows: list[int]
    averages: list[list[Tensor]]
    """Further columns for the op."""
    updates: tuple[int, ...]

    def lerp_weights(self, updates: Sequence[FusedUpdate]) -> list[float]:
        return [weight for index in self.updates for weight in updates[index].lerp_weights]


def group_by_averages(
    parameters: Sequence[Tensor], rows: Iterable[int], updates: Sequence[FusedUpdate]
) -> list[RowsWithAverages]:
    """Groups some rows by the updates that average them, as EMAs may exclude different ones."""
    fusable = [update.fusable for update in updates]
    groups: dict[tuple[int, ...], list[int]] = {}
    for row in rows:
        key = id(parameters[row])
        groups.setdefault(tuple([i for i, each in enumerate(fusable) if key in each]), []).append(
            row
        )
    result = []
    for indices, own in groups.items():
        averages: list[list[Tensor]] = []
        for index in indices:
            by_row = (fusable[index][id(parameters[row])] for row in own)
            averages += map(list, zip(*by_row, strict=True))
        result.append(RowsWithAverages(own, averages, indices))
    return result


def averaged_ids(
    parameters: Sequence[Tensor], updates: Sequence[FusedUpdate]
) -> list[frozenset[int]]:
    """For each update, the ids of the parameters whose averages the optimizer's pass moves."""
    ids = frozenset(map(id, parameters))
    return [ids.intersection(update.fusable) for update in updates]


class StateView(MutableMapping[Tensor, Any]):
    """The live state of inner optimizers, as the `state` of the one around them.

    Args:
        locate: Gives the optimizer that keeps a tensor's state, and the key that it has there.
    """

    def __init__(
        self, inner: Sequence[Optimizer], locate: Callable[[Tensor], tuple[Optimizer, Tensor]]
    ) -> None:
        self._inner, self._locate = inner, locate

    def __getitem__(self, tensor: Tensor) -> Any:
        optimizer, key = self._locate(tensor)
        return optimizer.state[key]

    def __setitem__(self, tensor: Tensor, entry: Any) -> None:
        optimizer, key = self._locate(tensor)
        optimizer.state[key] = entry

    def __delitem__(self, tensor: Tensor) -> None:
        optimizer, key = self._locate(tensor)
        del optimizer.state[key]

    def __contains__(self, tensor: Any) -> bool:
        optimizer, key = self._locate(tensor)
        return key in optimizer.state

    def get(self, tensor: Tensor, default: Any = None) -> Any:
        """A tensor's state. Unlike indexing, this makes no entry."""
        optimizer, key = self._locate(tensor)
        return optimizer.state.get(key, default)

    def __iter__(self) -> Iterator[Tensor]:
        return (key for optimizer in self._inner for key in optimizer.state)

    def __len__(self) -> int:
        return sum(len(optimizer.state) for optimizer in self._inner)

    def copy(self) -> dict[Tensor, Any]:
        return dict(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (), None, None, iter(self.items())

    def __repr__(self) -> str:
        return repr(dict(self))


class ViewsState:
    """A mixin for an optimizer whose `state` is a `StateView`, which no assignment may replace."""

    @property
    def state(self) -> Any:
        """Each tensor's state, as a live view of the inner optimizers' own."""
        return vars(self)["state"]

    @state.setter
    def state(self, entries: Mapping[Tensor, Any]) -> None:
        entries = dict(entries)  # It may be this very view.
        self.state.clear()
        self.state.update(entries)


def outside_of_tracing(step: Callable[..., Any]) -> Callable[..., Any]:
    """Keeps a step out of torch.compile, which cannot trace the kernels' calls."""
    if torch.compiler.is_compiling():
        return torch.compiler.disable(step)  # type: ignore[no-untyped-call, no-any-return]
    return step


def check_saved_shapes(key: object, tensor: Tensor, entry: Mapping[str, Any], *names: str) -> None:
    for name in names:
        if name in entry and entry[name].shape != tensor.shape:
            raise ValueError(
                f"Parameter {key} has shape {tuple(tensor.shape)}, but its saved {name} has "
                f"{tuple(entry[name].shape)}. This state is another model's."
            )


def refuse_to_step_an_average(parameters: Iterable[Tensor]) -> None:
    if holds_an_average(parameters):
        raise RuntimeError(
            "step() is refused inside swapped(), where the model holds the average. Step after "
            "the block."
        )
