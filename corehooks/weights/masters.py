"""Any torch optimizer on fp32 masters of bf16 or fp16 parameters."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterable
from typing import Any, overload

import torch
from torch import Tensor
from torch.optim import Optimizer

from corehooks import _checks
from corehooks.ops._plan import Sweep

_STATE_VERSION = 1
_LOW_PRECISION = (torch.bfloat16, torch.float16)
_FROZEN_MASTER = (
    "A master weight was frozen, as by Lightning's toggle_optimizer, but its parameter still gets "
    "gradients. Call requires_grad_(False) on the model's own parameters."
)


class _Group(dict[str, Any]):
    """A parameter group that raises the gradients to the masters when someone asks for those.

    GradScaler and clipping look in `param_groups` before `step`, and give no other warning.
    """

    before_params: Callable[[], None] | None = None

    def __getitem__(self, key: str) -> Any:
        if key == "params" and self.before_params:
            self.before_params()
        return super().__getitem__(key)

    def __reduce__(self) -> tuple[Any, ...]:
        return _Group, (dict(self.items()),)


class MasterWeightOptimizer(Optimizer):
    """Steps `optimizer_class(masters, **kwargs)`, and rounds the masters into the parameters.

    `param_groups` holds the masters, and other parameters as they are. From `unscale_` or a clip
    until `step`, a parameter and its master share one fp32 gradient, so clip through either.
    """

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
        self._parameters: list[Tensor] = []
        self._masters: list[Tensor] = []
        self._low_gradients: dict[int, Tensor] = {}  # Those that an fp32 gradient stands in for.
        self._shared: dict[int, Tensor | None] = {}  # Those fp32 gradients.
        self._busy = False
        self._write_back_once: Callable[[], None] | None = None
        self._refresh, self._raise, self._lower = Sweep("refresh"), Sweep("copy"), Sweep("copy")
        entries: list[Any] = list(params)
        groups = entries if entries and isinstance(entries[0], dict) else [{"params": entries}]
        if not entries:
            raise ValueError("params is empty. Was it an iterator that something has used up?")
        self._inner = optimizer_class([self._on_masters(group) for group in groups], **kwargs)
        self._adopt_inner()

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        known = len(self._masters)
        try:
            self._inner.add_param_group(self._on_masters(param_group))
        except BaseException:
            del self._parameters[known:], self._masters[known:]
            raise
        self._adopt_inner()

    @overload
    def step(self, closure: None = None) -> None: ...
    @overload
    def step(self, closure: Callable[[], float]) -> float: ...
    def step(self, closure: Callable[[], float] | None = None) -> float | None:
        self._check_model_is_as_it_was()
        # Only the values tell whether someone loaded or changed the weights: a write through
        # .data leaves the version counter alone, and an EMA swap bumps it.
        self._refresh([self._parameters, self._masters])
        evaluations = 0

        def evaluate() -> float:
            nonlocal evaluations
            assert closure is not None
            if evaluations:  # L-BFGS moves the masters between its evaluations.
                self._write_back()
            evaluations += 1
            self._lower_gradients(with_values=True)
            self._busy = False  # Lightning clips inside the closure.
            loss = closure()
            self._busy = True
            self._raise_gradients()
            return loss

        self._raise_gradients()
        self._busy = True
        try:
            loss = self._inner.step() if closure is None else self._inner.step(evaluate)
        finally:
            self._busy = False
            self._lower_gradients()
        write_back, self._write_back_once = self._write_back_once or self._write_back, None
        write_back()
        return loss

    def zero_grad(self, set_to_none: bool = True) -> None:
        self._lower_gradients()
        for parameter in self._parameters:
            if set_to_none:
                parameter.grad = None
            elif parameter.grad is not None:
                parameter.grad.detach().zero_()
        self._quietly(self._inner.zero_grad, set_to_none)

    def state_dict(self) -> dict[str, Any]:
        """The inner optimizer's, with each master as "master_weight" in its parameter's state."""
        state: dict[str, Any] = self._quietly(super().state_dict)
        state["state"] = dict(state["state"])
        for key, master in self._masters_by_key(state).items():
            state["state"][key] = {**state["state"].get(key, {}), "master_weight": master.detach()}
        for group in state["param_groups"]:
            # Here it survives code that keeps only "state" and "param_groups".
            group["master_weight_format"] = _STATE_VERSION
        return state

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Also takes the state of a plain optimizer, and then keeps the masters as they are.

        The parameters are not written, so the model may be loaded before or after.
        """
        groups = [dict(group) for group in state_dict["param_groups"]]
        for group in groups:
            version = {"version": group.pop("master_weight_format", _STATE_VERSION)}
            _checks.state_version("a MasterWeightOptimizer's state", version, _STATE_VERSION)
        state = {key: dict(entry) for key, entry in state_dict["state"].items()}
        loaded = []
        for key, master in self._masters_by_key(state_dict).items():
            if (saved := state.get(key, {}).pop("master_weight", None)) is not None:
                if saved.shape != master.shape:
                    raise ValueError(
                        f"Parameter {key} has shape {tuple(master.shape)}, but its saved master "
                        f"has {tuple(saved.shape)}. This state is another model's."
                    )
                loaded.append((master, saved))
        inner = {"state": {key: entry for key, entry in state.items() if entry}}
        self._quietly(self._inner.load_state_dict, {**inner, "param_groups": groups})
        self._adopt_inner()
        with torch.no_grad():
            for master, saved in loaded:
                master.copy_(saved)

    def __getstate__(self) -> dict[str, Any]:
        names = ("_parameters", "_masters", "_inner", "_refresh", "_raise", "_lower")
        return {name: getattr(self, name) for name in names}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _low_gradients={}, _shared={}, _busy=False, _write_back_once=None)
        self._adopt_inner()

    def _on_masters(self, group: dict[str, Any]) -> dict[str, Any]:
        entries = group["params"]
        if isinstance(entries, set):
            raise TypeError("params must be ordered, or saved state could not be matched to it.")
        known = set(map(id, self._parameters))

        def master_of(entry: Any) -> Any:
            if isinstance(entry, tuple):
                return entry[0], master_of(entry[1])
            if not isinstance(entry, Tensor) or entry.dtype not in _LOW_PRECISION:
                return entry
            if id(entry) in known:
                raise ValueError(f"A parameter of shape {tuple(entry.shape)} is listed twice.")
            known.add(id(entry))
            self._parameters.append(entry)
            self._masters.append(entry.detach().float().requires_grad_())
            return self._masters[-1]

        entries = [entries] if isinstance(entries, Tensor) else entries
        return {**group, "params": [master_of(entry) for entry in entries]}

    def _adopt_inner(self) -> None:
        """Shares the inner optimizer's groups and state, so that schedulers reach it."""
        groups = self._inner.param_groups
        for position, group in enumerate(groups):
            groups[position] = ours = group if isinstance(group, _Group) else _Group(group)
            ours.before_params = self._raise_unless_busy
        shared = {"defaults": self._inner.defaults, "state": self._inner.state}
        # The base class sets up its hooks here too, and does so without taking parameters.
        Optimizer.__setstate__(self, {**shared, "param_groups": groups})

    def _masters_by_key(self, state: dict[str, Any]) -> dict[Any, Tensor]:
        masters = set(map(id, self._masters))
        keys = [key for group in state["param_groups"] for key in group["params"]]
        tensors = [tensor for group in self.param_groups for tensor in group.get("params", ())]
        return {key: t for key, t in zip(keys, tensors, strict=False) if id(t) in masters}

    def _check_model_is_as_it_was(self) -> None:
        stepped = (tensor for group in self.param_groups for tensor in group.get("params", ()))
        pairs = zip(self._parameters, self._masters, strict=True)
        if any(tensor.dtype in _LOW_PRECISION for tensor in stepped) or any(
            parameter.device != master.device for parameter, master in pairs
        ):
            raise RuntimeError(
                "The model was cast or moved after its MasterWeightOptimizer was built, so the "
                "masters do not match it. Build the optimizer after model.to(...)."
            )

    def _quietly(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Calls something that looks at the masters, but not for their gradients."""
        busy, self._busy = self._busy, True
        try:
            return function(*arguments)
        finally:
            self._busy = busy

    def _write_back(self) -> None:
        self._lower([self._masters, self._parameters])

    def _raise_unless_busy(self) -> None:
        if not self._busy:
            self._raise_gradients()

    @torch.no_grad()
    def _raise_gradients(self) -> None:
        low, wide = [], []
        for index, (parameter, master) in enumerate(
            zip(self._parameters, self._masters, strict=True)
        ):
            gradient = parameter.grad
            if gradient is not None and parameter.requires_grad and not master.requires_grad:
                warnings.warn(_FROZEN_MASTER, stacklevel=1)
            # Where the parameter's is the one that was shared, someone has replaced the master's.
            if gradient is master.grad or (
                gradient is not None and gradient is self._shared.get(index)
            ):
                continue
            if gradient is None or gradient.dtype == torch.float32:
                master.grad = gradient
                continue
            if gradient.is_sparse:
                master.grad = gradient.float()
            else:
                master.grad = torch.empty_like(gradient, dtype=torch.float32)
                low.append(gradient)
                wide.append(master.grad)
            self._low_gradients[index] = gradient
        if low:
            self._raise([low, wide])
        for index in self._low_gradients:
            self._parameters[index].grad_dtype = None
            self._shared[index] = self._parameters[index].grad = self._masters[index].grad

    @torch.no_grad()
    def _lower_gradients(self, with_values: bool = False) -> None:
        """Gives the parameters their own gradients back, as the next backward expects."""
        for index, gradient in self._low_gradients.items():
            parameter = self._parameters[index]
            if parameter.grad is not None and parameter.grad.dtype != parameter.dtype:
                # Backward passes may have added to the fp32 one.
                parameter.grad = parameter.grad.to(parameter.dtype) if with_values else gradient
            parameter.grad_dtype = parameter.dtype
        self._low_gradients.clear()
        self._shared.clear()
        for master in self._masters:
            master.grad = None
