"""AdamW with clipping, master weights and averages, in one pass."""

from __future__ import annotations

import copy
import os
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any, overload

import torch
from torch import Tensor

from corehooks._step.fused import FusedUpdate
from corehooks._torch.optimizers import Pairs
from corehooks._torch.signals import deferred_signals
from corehooks._torch.tensors import address, any_dtensor
from corehooks.core import _checks
from corehooks.optim._adamw_state import (
    MOMENTS,
    KnownState,
    StateFormat,
    is_complete,
    rounds_stochastically,
    state_for,
)
from corehooks.optim._clipping import (
    NORM_OPTIONS,
    RECENT_NORMS,
    ClippingOptimizer,
    Decision,
    with_gradients,
)
from corehooks.optim._optimizer import (
    FORMAT,
    FORMAT_KEY,
    MASTER,
    PICKLE_VERSION,
    STOCHASTIC_FORMAT,
    ParentStep,
    check_saved_shapes,
    outside_of_tracing,
    refuse_to_step_an_average,
)
from corehooks.optim._step_plan import GroupSettings

# How torch's AdamW chooses its implementation. They mean nothing here.
_TORCHS_OWN = ("foreach", "fused", "capturable", "differentiable")


class FusedAdamW(ClippingOptimizer):
    """torch's AdamW, which also unscales, clips, and keeps fp32 masters of 16-bit parameters.

    `EMACallback` and `EMA.fused_update()` update their averages in the same pass. The gradients
    are only read, so they stay scaled and unclipped.

    Args:
        max_grad_norm: Clips the norm of all groups' gradients. With `math.inf`, only measures it.
        skip_nonfinite: Measures it too. Once it is measured, a step whose norm is NaN or infinite
            is skipped, without waiting for the GPU. 100 in a row raise `FloatingPointError`.
        skip_spikes: Also skips one whose norm is that many standard deviations above the mean of
            the last 128. It starts with the 64th step. OLMo-core uses 6.
        moment_dtype: With `torch.bfloat16`, the moments are stored so, rounded stochastically.
        master_weights: If False, bf16 parameters have no masters, and are rounded stochastically.
        amsgrad, foreach, fused: Taken so that torch's configs work. `amsgrad` must be False.

    Attributes:
        grad_norm: The last step's norm before clipping, if it clips or skips by the norm.
        skipped_steps: How many steps were skipped since it was built, by it or by a scaler.
    """

    _known: KnownState | None = None
    _format = StateFormat()

    def __init__(
        self,
        params: Iterable[Tensor] | Iterable[dict[str, Any]] | Iterable[tuple[str, Tensor]],
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        *,
        maximize: bool = False,
        max_grad_norm: float | None = None,
        skip_nonfinite: bool = False,
        skip_spikes: float | None = None,
        moment_dtype: torch.dtype = torch.float32,
        master_weights: bool = True,
        amsgrad: bool = False,
        foreach: bool | None = None,
        fused: bool | None = None,
    ) -> None:
        self._set_up_clipping(max_grad_norm, skip_nonfinite, skip_spikes)
        if moment_dtype not in (torch.float32, torch.bfloat16):
            raise ValueError(
                f"moment_dtype must be torch.float32 or torch.bfloat16, not {moment_dtype!r}."
            )
        self._format = StateFormat(moment_dtype, _checks.flag("master_weights", master_weights))
        settings = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        settings["maximize"] = maximize
        _check_group({**settings, "amsgrad": amsgrad})
        super().__init__(params, settings)
        self._reserve_window_key()

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Takes the options of torch's AdamW, but for `amsgrad`."""
        _check_group({**self.defaults, **param_group})
        # ZeroRedundancyOptimizer copies all of its arguments into each group.
        options = {name: getattr(self, name) for name in NORM_OPTIONS} | self._format._asdict()
        for name, value in options.items():
            if param_group.get(name, value) != value:
                raise ValueError(f"{name} applies to all groups together. Pass it to FusedAdamW.")
        super().add_param_group(param_group)
        group = self.param_groups.pop()  # Until it has passed our checks too.
        if len(set(map(id, group["params"]))) < len(group["params"]):
            raise ValueError("A parameter is listed twice. List a tied weight once.")
        for parameter in group["params"]:
            if parameter.requires_grad:
                self._format.check(parameter)
        self.param_groups.append(group)

    @overload
    def step(self, closure: None = None, *, parent: ParentStep | None = None) -> None: ...
    @overload
    def step(self, closure: Callable[[], float]) -> float: ...
    def step(
        self, closure: Callable[[], float] | None = None, *, parent: ParentStep | None = None
    ) -> float | None:
        """Steps the parameters that have a gradient. Bad ones raise before anything is written.

        A `CombinedOptimizer` passes its decision as `parent`.
        """
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        outside_of_tracing(self._step)(parent)
        return loss

    def state_dict(self) -> dict[str, Any]:
        """The state of torch's AdamW, with "master_weight" for each parameter that has a master."""
        parameters = self.model_parameters()
        # A distributed checkpoint fills only what is there. But accelerate asks before it shards.
        unsharded = os.environ.get("ACCELERATE_USE_FSDP", "").lower() == "true"
        early = unsharded and not any_dtensor(parameters)
        self._fit_state(
            p for p in parameters if (p.requires_grad and not early) or self.state.get(p)
        )
        # The state of a parameter that has left the groups stays here, as it may come back.
        everything = self.state
        self.state = defaultdict(dict, {p: everything[p] for p in parameters if p in everything})
        try:
            state = super().state_dict()
        finally:
            self.state = everything
        if (version := self._state_version(parameters)) is not None:
            for group in state["param_groups"]:
                group[FORMAT_KEY] = version
        self._save_window(state["param_groups"])
        return state

    def __getstate__(self) -> dict[str, Any]:
        own = {"pickle_version": PICKLE_VERSION, **self._clipping_for_pickle()}
        own |= self._format._asdict()
        return {**super().__getstate__(), **own}

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = dict(state)
        if "max_grad_norm" in state:  # Others call this too, with torch's keys alone.
            self._check_pickle(state)
            self._clipping_from_pickle(state)
            options = {name: state.pop(name) for name in StateFormat._fields if name in state}
            self._format = StateFormat(**options)
        super().__setstate__(state)

    @torch.no_grad()
    def _step(self, parent: ParentStep | None) -> None:
        if self._known is not None and self._known.parameters_were_cast():
            self._known = None  # Which state fits a parameter depends on its dtype.
        parameters = self._known_state().parameters
        refuse_to_step_an_average(parameters)
        stepped, gradients = with_gradients(parameters)
        if self._is_probe():
            self._fit_state(stepped)
            return
        if parent is None:
            decision = self._decide(gradients, parameters)
        else:
            decision = Decision(parent.factor, parent.skip)
        self._apply(stepped, gradients, decision, self._updates_of(parent))

    def _apply(
        self,
        stepped: list[Tensor],
        gradients: list[Tensor],
        decision: Decision,
        updates: list[FusedUpdate],
    ) -> None:
        """Checks everything, and then moves the weights, moments, averages and counts together."""
        known = self._known or self._known_state()
        if known.lacking and not known.lacking.isdisjoint(map(id, stepped)):
            self._fit_state(parameter for parameter in stepped if id(parameter) in known.lacking)
            known = self._known_state()
        settings = GroupSettings(self.param_groups)
        with known.plan_for(settings.launches, updates).read(stepped, gradients) as step:
            if any(each.fallback_rows for each in step.passes + step.bookkeeping):
                self._fit_state([*stepped, *step.idle])  # The model may have been cast or moved.
                if self._known_state() is not known:
                    return self._apply(stepped, gradients, decision, updates)
            for each in step.passes + step.bookkeeping:
                each.check()
            with deferred_signals():
                step.run(settings, decision.factor, decision.skip, updates)
                self._commit(decision)
                self._record_step(decision.skip, updates, step.fused_ids)
        return None

    def _fit_state(self, parameters: Iterable[Tensor]) -> None:
        """Creates these parameters' state, or lays it out as the parameters are now."""
        for parameter in parameters:
            entry = self.state[parameter]
            fitting = state_for(parameter, entry, self._format)
            if MASTER not in fitting:
                entry.pop(MASTER, None)
            entry.update(fitting)

    def _known_state(self) -> KnownState:
        if self._known is None or not self._known.holds(self.state, self.param_groups):
            self._known = KnownState(self.state, self.param_groups, self._format, self._part_index)
        return self._known

    def become_part(self, index: int) -> None:
        super().become_part(index)
        self._known = None  # The seeds depend on it.

    def _state_version(self, parameters: list[Tensor]) -> int | None:
        """The state's version, or None for torch's own format, so that its checkpoints load."""
        entries = ((parameter, self.state.get(parameter, {})) for parameter in parameters)
        if any(is_complete(entry) and rounds_stochastically(p, entry) for p, entry in entries):
            return STOCHASTIC_FORMAT
        return FORMAT if self.master_pairs() else None

    def _load(self, state: dict[str, Any], assign: bool) -> None:
        groups = state["param_groups"]
        self._take_format(groups)
        norms = groups[0].pop(RECENT_NORMS, ())
        loaded = list(zip(state["state"].items(), self.model_parameters(), strict=True))
        for (key, entry), parameter in loaded:
            check_saved_shapes(key, parameter, entry, *MOMENTS, MASTER)
            if entry:
                self._format.check(parameter)
            if entry.keys() - {MASTER} and not entry.keys() >= {"step", *MOMENTS}:
                raise ValueError(f"Parameter {key} has the state {sorted(entry)}, not AdamW's.")
        settings = [
            {**self.defaults, **{k: v for k, v in group.items() if k not in _TORCHS_OWN}}
            for group in copy.deepcopy(groups)
        ]
        for group in settings:
            _check_group(group)
        self._known = None  # It would keep the old state alive beside the new.
        for (_, entry), parameter in loaded:
            own = self.state.pop(parameter, {}).get("step")
            if entry:
                # Anything but our own is copied, or two optimizers would step the same moments.
                ours = own is not None and address(entry.get("step", 0)) == address(own)
                self.state[parameter] = state_for(
                    parameter, entry, self._format, reuse=ours or assign
                )
        for group, saved_group in zip(self.param_groups, settings, strict=True):
            group.update(saved_group, params=group["params"])
        self._load_window(norms)

    def model_parameters(self) -> list[Tensor]:
        return [parameter for group in self.param_groups for parameter in group["params"]]

    def master_pairs(self) -> Pairs:
        return self._known_state().master_pairs

    def algorithm(self) -> str:
        return "AdamW"


def _check_group(group: dict[str, Any]) -> None:
    rate = group["lr"]
    numbers = {name: group[name] for name in ("eps", "weight_decay")}
    numbers["lr"] = float(rate) if isinstance(rate, Tensor) else rate
    for name, value in numbers.items():
        if not _checks.number(name, value) >= 0:
            raise ValueError(f"{name} must not be negative, but is {value}.")
    betas = [float(b) if isinstance(b, Tensor) else b for b in group["betas"]]
    if len(betas) != 2 or not all(0 <= _checks.number("betas", beta) < 1 for beta in betas):
        raise ValueError(f"betas must be two numbers in [0, 1), not {group['betas']}.")
    _checks.flag("maximize", group["maximize"])
    if group.get("amsgrad") or (
        group["weight_decay"] and not group.get("decoupled_weight_decay", 1)
    ):
        raise ValueError(
            "FusedAdamW has neither amsgrad nor Adam's coupled weight decay. For those, use "
            "MasterWeightOptimizer around torch's optimizer."
        )
