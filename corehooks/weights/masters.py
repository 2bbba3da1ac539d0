"""Any torch optimizer on fp32 masters of bf16 or fp16 parameters."""

from __future__ import annotations

import functools
import inspect
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, overload

import torch
from torch import Tensor
from torch.optim import Optimizer

from corehooks import _step
from corehooks._optimizers import Pairs
from corehooks._tensors import address, local
from corehooks.ops._pass import Pass
from corehooks.ops._reference import COPY, REFRESH
from corehooks.weights import _gradients, _swap
from corehooks.weights._followers import Followers
from corehooks.weights._gradients import Pair
from corehooks.weights._optimizer_base import (
    FORMAT,
    FORMAT_KEY,
    LOW_PRECISION,
    MASTER,
    OptimizerWithMasters,
    check_saved_shapes,
    refuse_to_step_an_average,
)


class _QuietGroup(dict[str, Any]):
    """What a `_Group` becomes while the inner optimizer works, which looks into it often."""

    before_params: Callable[[], None]

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self.items()),)


class _Group(_QuietGroup):
    """A parameter group that upcasts the gradients for the masters when someone asks for those.

    GradScaler and clipping look in `param_groups` before `step`, and give no other warning.
    """

    def __getitem__(self, key: str) -> Any:
        if key == "params" and "before_params" in vars(self):
            self.before_params()
        return super().__getitem__(key)


class _State(defaultdict[Any, Any]):
    """The inner optimizer's state, in which a parameter finds its master's entry."""

    masters: dict[int, Tensor]

    def __missing__(self, key: Any) -> Any:
        master = self.masters.get(id(key))
        return super().__missing__(key) if master is None else self[master]

    def __contains__(self, key: object) -> bool:
        return super().__contains__(self.masters.get(id(key), key))

    def get(self, key: Any, default: Any = None) -> Any:
        return super().get(self.masters.get(id(key), key), default)

    def __reduce__(self) -> tuple[Any, ...]:
        return defaultdict, (dict,), None, None, iter(self.items())

    def copy(self) -> Any:
        return defaultdict(dict, self)

    __copy__ = copy


class MasterWeightOptimizer(OptimizerWithMasters):
    """Steps `optimizer_class(masters, **kwargs)`, and rounds the masters into the parameters.

    `param_groups` holds the masters, and other parameters as they are. From `unscale_` or a clip
    until `step`, a parameter and its master share one fp32 gradient, so clip through either.
    Other public attributes, such as a schedule-free optimizer's `eval`, are the inner one's.
    """

    _pairs: dict[int, Pair]  # By the id of the parameter.
    _parameters: list[Tensor]
    _masters: list[Tensor]
    _master_pairs: Pairs
    __corehooks_followers__: Followers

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
        self._start([], [])
        groups = entries if isinstance(entries[0], dict) else [{"params": entries}]
        self._inner = optimizer_class([self._on_masters(group) for group in groups], **kwargs)
        self._adopt_inner()

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Takes a group of the model's own parameters."""
        known = dict(self._pairs)
        try:
            self._quietly(self._inner.add_param_group, self._on_masters(param_group))
        except BaseException:
            self._pairs = known
            raise
        finally:
            self._adopt_inner()

    @overload
    def step(self, closure: None = None) -> None: ...
    @overload
    def step(self, closure: Callable[[], float]) -> float: ...
    def step(self, closure: Callable[[], float] | None = None) -> float | None:
        """Takes over any weights that were loaded or changed, steps, and writes back."""
        refuse_to_step_an_average(self._parameters)
        self._refresh()
        evaluations = 0
        skip: Tensor | None = None

        def evaluate() -> float:
            nonlocal evaluations
            assert closure is not None
            if evaluations:  # L-BFGS moves the masters between its evaluations.
                self._write_back()
            evaluations += 1
            _gradients.give_back(self._pairs.values(), with_values=True)
            self._make_groups(_Group)  # Lightning clips inside the closure.
            loss = closure()
            self._make_groups(_QuietGroup)
            self._upcast_all()
            pass_on_request()
            return loss

        def pass_on_request() -> None:
            nonlocal skip
            if (flag := _step.take_request(self)) is not None:
                skip = flag
                self._quietly(_step.request_skip, self._inner, flag)

        self._upcast_all()
        pass_on_request()
        self._has_stepped = True
        try:
            loss: float | None = self._quietly(
                self._inner.step, *[evaluate] * (closure is not None)
            )
        finally:
            _step.forget_request(self._inner)
            _gradients.give_back(self._pairs.values(), with_values=True)
        try:
            step = self.__corehooks_followers__.begin(skip)
            step.add(COPY, list(self._pairs), [self._masters, self._parameters])
            step.run()
        except BaseException:
            self._write_back()  # Or the next step would take the old weights for a load.
            raise
        step.finish()
        return loss

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Clears the gradients of the model's parameters."""
        _gradients.give_back(self._pairs.values(), with_values=False)
        for parameter in self._parameters:
            if set_to_none:
                parameter.grad = None
            elif parameter.grad is not None:
                parameter.grad.detach().zero_()
        self._quietly(self._inner.zero_grad, set_to_none)

    def state_dict(self) -> dict[str, Any]:
        """The inner optimizer's, with each master as "master_weight" in its parameter's state."""
        self._thaw()
        state: dict[str, Any] = self._quietly(super().state_dict)
        entries = state["state"] = dict(state["state"])
        masters = set(map(id, self._masters))
        keys = [key for group in state["param_groups"] for key in group["params"]]
        for key, tensor in zip(keys, self._stepped(), strict=False):
            if id(tensor) in masters:
                entries[key] = {**entries.get(key, {}), MASTER: tensor.detach()}
        for group in state["param_groups"]:
            group[FORMAT_KEY] = FORMAT
        return state

    if not TYPE_CHECKING:  # Or a type checker would accept any name.

        def __getattr__(self, name: str) -> Any:
            if name.startswith("_") or name in ("grad_scale", "found_inf"):
                raise AttributeError(f"MasterWeightOptimizer has no attribute {name!r}")
            member = getattr(self._inner, name)
            return functools.partial(self._call, member) if inspect.ismethod(member) else member

    def __getstate__(self) -> dict[str, Any]:
        return {"_parameters": self._parameters, "_masters": self._masters, "_inner": self._inner}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._start(state["_parameters"], state["_masters"])
        self._inner = state["_inner"]
        self._adopt_inner()

    def _start(self, parameters: list[Tensor], masters: list[Tensor]) -> None:
        self._pairs = {
            id(p): Pair(p, master) for p, master in zip(parameters, masters, strict=True)
        }
        self.__corehooks_followers__ = Followers(
            lambda: self._master_pairs, lambda: type(self._inner).__name__
        )
        self._has_stepped = False

    def _load(self, entries: dict[Any, dict[str, Any]], groups: list[dict[str, Any]]) -> None:
        for (key, entry), tensor in zip(entries.items(), self._stepped(), strict=True):
            check_saved_shapes(key, tensor, entry, MASTER)
        # The state may be from before a parameter was frozen.
        self._thaw({id(t) for t, e in zip(self._stepped(), entries.values(), strict=True) if e})
        masters = set(map(id, self._masters))
        loaded = [
            (tensor, saved)
            for tensor, entry in zip(self._stepped(), entries.values(), strict=True)
            if (saved := entry.pop(MASTER, None)) is not None and id(tensor) in masters
        ]
        state = {key: entry for key, entry in entries.items() if entry}
        if not state:
            self._warn_if_moments_were_left_out(loaded)
        self._quietly(self._inner.load_state_dict, {"state": state, "param_groups": groups})
        self._adopt_inner()
        with torch.no_grad():
            for master, saved in loaded:
                master.copy_(saved)

    def _warn_if_moments_were_left_out(self, loaded: list[tuple[Tensor, Tensor]]) -> None:
        """Masters that were loaded in place, and have bits that only a step could have given."""
        stateless = type(self._inner) is torch.optim.SGD and not any(
            group["momentum"] for group in self.param_groups
        )
        dtypes = {id(pair.master): pair.parameter.dtype for pair in self._pairs.values()}
        if not (self._has_stepped or stateless) and any(
            address(ours := local(master)) == address(local(saved))
            and not torch.equal(ours.to(dtypes[id(master)]).float(), ours)
            for master, saved in loaded
        ):
            warnings.warn(
                "The masters were loaded, but none of the inner optimizer's state, such as Adam's "
                "moments: torch.distributed.checkpoint fills only what an optimizer already has. "
                "Before loading, take one step with zero gradients. FusedAdamW needs none.",
                RuntimeWarning,
                stacklevel=4,
            )

    def _on_masters(self, group: dict[str, Any]) -> dict[str, Any]:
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
        """Shares the inner optimizer's groups and state, so that schedulers reach it."""
        pairs, groups = self._pairs.values(), self._inner.param_groups
        self._parameters = [pair.parameter for pair in pairs]
        self._masters = [pair.master for pair in pairs]
        self._master_pairs = list(zip(self._parameters, self._masters, strict=True))
        by_master = {id(pair.master): pair for pair in pairs}
        self._by_group: list[tuple[list[Pair], list[Tensor]]] = []  # With the frozen parameters.
        self._wide: list[Tensor] = []
        for position, group in enumerate(groups):
            groups[position] = ours = group if isinstance(group, _QuietGroup) else _Group(group)
            ours.before_params = functools.partial(self._upcast_group, position)
            tensors = ours.get("params", ())
            frozen = [tensor for tensor in tensors if tensor.dtype in LOW_PRECISION]
            self._by_group.append(
                ([by_master[id(t)] for t in tensors if id(t) in by_master], frozen)
            )
            self._wide += [t for t in tensors if t.itemsize > 2 and id(t) not in by_master]
        state = self._inner.state = _State(dict, self._inner.state)
        state.masters = {id(parameter): master for parameter, master in self._master_pairs}
        # The base class sets up its hooks here too, and does so without taking parameters.
        shared = {"defaults": self._inner.defaults, "state": state, "param_groups": groups}
        Optimizer.__setstate__(self, shared)

    def _stepped(self) -> list[Tensor]:
        return [tensor for group in self.param_groups for tensor in group.get("params", ())]

    def _thaw(self, wanted: Iterable[int] = ()) -> None:
        """Puts a master in the place of each frozen parameter that now needs one."""
        wanted = set(wanted)
        due = {
            id(p) for _, frozen in self._by_group for p in frozen if _thawed(p) or id(p) in wanted
        }
        for group in self.param_groups if due else ():
            tensors = group.get("params", [])
            for index, parameter in enumerate(tensors):
                if id(parameter) in due:
                    tensors[index] = master = self._new_master(parameter)
                    if entry := self.state.pop(parameter, None):  # Adagrad has some from the start.
                        self.state[master] = {k: _upcast(value) for k, value in entry.items()}
        if due:
            self._adopt_inner()

    def _refresh(self) -> None:
        # Only the values tell whether someone loaded or changed the weights: a write through
        # .data leaves the version counter alone, and an EMA swap bumps it.
        changed = any(tensor.itemsize == 2 for tensor in self._wide)
        try:
            reading = Pass(REFRESH, [self._parameters, self._masters])
            changed |= any(not _is_master_of(*self._master_pairs[row]) for row in reading.others)
        except ValueError:  # It was sharded.
            changed = True
        if changed:
            raise RuntimeError(
                "The model was cast, moved, resized or sharded after its MasterWeightOptimizer was "
                "built, so the masters do not match it. Build the optimizer after that change."
            )
        reading.run()

    def _call(self, method: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        """Any method of the inner optimizer may read and write the masters."""
        if _swap.holds_an_average(self._parameters):
            return self._quietly(method, *arguments, **keywords)
        self._refresh()
        self._upcast_all()
        try:
            return self._quietly(method, *arguments, **keywords)
        finally:
            _gradients.give_back(self._pairs.values(), with_values=True)
            self._write_back()

    def _quietly(self, function: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        """Calls something that looks at the masters, but not for their gradients."""
        before = type(self.param_groups[0])
        self._make_groups(_QuietGroup)
        try:
            return function(*arguments, **keywords)
        finally:
            self._make_groups(before)

    def _make_groups(self, kind: type) -> None:
        for group in self.param_groups:
            if isinstance(group, _QuietGroup):
                group.__class__ = kind

    def _write_back(self) -> None:
        Pass(COPY, [self._masters, self._parameters]).run()

    def _upcast_all(self) -> None:
        self._thaw()
        _gradients.upcast(self._pairs.values(), share=False)

    def _upcast_group(self, position: int) -> None:
        if any(map(_thawed, self._by_group[position][1])):
            self._thaw()
        _gradients.upcast(self._by_group[position][0], share=True)


def _thawed(parameter: Tensor) -> bool:
    return parameter.requires_grad or parameter.grad is not None


def _upcast(value: Any) -> Any:
    return value.float() if isinstance(value, Tensor) and value.dtype in LOW_PRECISION else value


def _is_master_of(parameter: Tensor, master: Tensor) -> bool:
    alike = (parameter.shape, parameter.device) == (master.shape, master.device)
    return alike and parameter.dtype in LOW_PRECISION
