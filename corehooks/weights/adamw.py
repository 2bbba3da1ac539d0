"""AdamW with clipping, master weights and averages, in one pass."""

from __future__ import annotations

import copy
import operator
import os
from collections.abc import Callable, Iterable
from itertools import chain, compress
from typing import Any, overload

import torch
from torch import Tensor

from corehooks import _checks, _step
from corehooks._optimizers import Pairs
from corehooks._tensors import (
    address,
    any_dtensor,
    placed_like,
)
from corehooks.ops._pass import Pass
from corehooks.ops._reference import COUNT, REFRESH
from corehooks.weights._adamw_state import MOMENTS, Columns, state_for
from corehooks.weights._followers import Followers, Step
from corehooks.weights._norm import clip_factor, total_norm
from corehooks.weights._optimizer_base import (
    FORMAT,
    FORMAT_KEY,
    LOW_PRECISION,
    MASTER,
    OptimizerWithMasters,
    check_saved_shapes,
    refuse_to_step_an_average,
)

# How torch's AdamW chooses its implementation. They mean nothing here.
_TORCHS_OWN = ("foreach", "fused", "capturable", "differentiable")
_gradient = operator.attrgetter("grad")


class FusedAdamW(OptimizerWithMasters):
    """torch's AdamW, which also unscales, clips, and keeps fp32 masters of 16-bit parameters.

    `EMACallback` and `EMA.fused_update()` update their averages in the same pass. The gradients
    are only read, so they stay scaled and unclipped.

    Args:
        max_grad_norm: Clips the norm of all groups' gradients. With `math.inf`, only measures it.
        skip_nonfinite: Skips a step whose norm is NaN or infinite, without waiting for the GPU.

    Attributes:
        grad_norm: The last step's norm before clipping, if either of those is set.
    """

    _step_supports_amp_scaling = True  # GradScaler leaves `grad_scale` and `found_inf` to us.
    _known: Columns | None = None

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
    ) -> None:
        if max_grad_norm is not None and not _checks.number("max_grad_norm", max_grad_norm) > 0:
            raise ValueError(f"max_grad_norm must be above 0 or None, not {max_grad_norm}.")
        self.max_grad_norm: float | None = max_grad_norm
        self.skip_nonfinite: bool = _checks.flag("skip_nonfinite", skip_nonfinite)
        self.grad_norm: Tensor | None = None
        self.__corehooks_followers__ = Followers(self._master_pairs, lambda: "AdamW")
        settings = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        super().__init__(params, {**settings, "maximize": maximize})

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Takes the options of torch's AdamW, but for `amsgrad`."""
        _check_group({**self.defaults, **param_group})
        super().add_param_group(param_group)
        if len(set(map(id, added := self.param_groups[-1]["params"]))) < len(added):
            del self.param_groups[-1]
            raise ValueError("A parameter is listed twice. List a tied weight once.")

    @overload
    def step(self, closure: None = None) -> None: ...
    @overload
    def step(self, closure: Callable[[], float]) -> float: ...
    def step(self, closure: Callable[[], float] | None = None) -> float | None:
        """Steps the parameters that have a gradient. Bad ones raise before anything is written."""
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        step = self._step
        if torch.compiler.is_compiling():
            step = torch.compiler.disable(step)  # type: ignore[no-untyped-call]
        step()
        return loss

    def state_dict(self) -> dict[str, Any]:
        """That of torch's AdamW, with "master_weight" in the state of each 16-bit parameter."""
        parameters = self._parameters()
        # A distributed checkpoint fills only what is there. But accelerate asks before it shards.
        unsharded = os.environ.get("ACCELERATE_USE_FSDP", "").lower() == "true"
        early = unsharded and not any_dtensor(parameters)
        self._conform(p for p in parameters if (p.requires_grad and not early) or self.state.get(p))
        state = super().state_dict()
        for group in state["param_groups"]:
            group[FORMAT_KEY] = FORMAT
        return state

    def __getstate__(self) -> dict[str, Any]:
        own = ("max_grad_norm", "skip_nonfinite", "grad_norm")
        return {**super().__getstate__(), **{name: getattr(self, name) for name in own}}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self.__corehooks_followers__ = Followers(self._master_pairs, lambda: "AdamW")

    def _load(self, entries: dict[Any, dict[str, Any]], groups: list[dict[str, Any]]) -> None:
        loaded = list(zip(entries.items(), self._parameters(), strict=True))
        for (key, entry), parameter in loaded:
            check_saved_shapes(key, parameter, entry, *MOMENTS, MASTER)
            if entry.keys() - {MASTER} and not entry.keys() >= {"step", *MOMENTS}:
                raise ValueError(f"Parameter {key} has the state {sorted(entry)}, not AdamW's.")
        settings = [
            {**self.defaults, **{k: v for k, v in group.items() if k not in _TORCHS_OWN}}
            for group in copy.deepcopy(groups)
        ]
        for group in settings:
            _check_group(group)
        for (_, entry), parameter in loaded:
            own = self.state.pop(parameter, {}).get("step")
            if entry:
                # Anything but our own is copied, or two optimizers would step the same moments.
                ours = own is not None and address(entry.get("step", 0)) == address(own)
                self.state[parameter] = state_for(parameter, entry, reuse=ours)
        for group, saved_group in zip(self.param_groups, settings, strict=True):
            group.update(saved_group, params=group["params"])

    def _parameters(self) -> list[Tensor]:
        return list(chain.from_iterable(group["params"] for group in self.param_groups))

    def _columns(self) -> Columns:
        if self._known is None or not self._known.describes(self.state):
            self._known = Columns(self.state)
        return self._known

    def _master_pairs(self) -> Pairs:
        return self._columns().master_pairs

    def _conform(self, parameters: Iterable[Tensor]) -> None:
        """Makes their state as they are now, and drops that of parameters that were replaced."""
        for parameter in parameters:
            state = self.state[parameter]
            fitting = state_for(parameter, state)
            state.pop(MASTER, None)
            state.update(fitting)
        self._known = None
        known = set(map(id, self._parameters()))
        for stray in [key for key in self.state if id(key) not in known]:
            del self.state[stray]

    @torch.no_grad()
    def _step(self) -> None:
        parameters = self._parameters()
        refuse_to_step_an_average(parameters)
        found = [_with_gradients(group["params"]) for group in self.param_groups]
        gradients = list(chain.from_iterable(each for _, each in found))
        # torch's get_state_dict makes state with a step of zero gradients, which must not count.
        rates = (group["lr"] for group in self.param_groups)
        probing = not self.state and all(getattr(r, "is_cpu", True) and not r for r in rates)
        probing = probing and any(map(Tensor.numel, gradients))
        scale, norm = getattr(self, "grad_scale", None), None
        unscale = 1.0 if scale is None else scale.float().reciprocal()
        if probing or self.skip_nonfinite or self.max_grad_norm is not None:
            norm = total_norm(gradients, parameters, unscale)
        factor, skip = self._factor_and_skip(unscale, norm, probing)

        if len(gradients) < len(self.state):
            self._refresh_idle_masters()
        try:
            step, counts = self._plan(found, factor, skip)
            fits = step.is_regular()
        except (KeyError, TypeError, ValueError):
            fits = False
        if not fits:  # State is yet to be made, or its parameter was cast, moved or sharded.
            self._conform(parameter for stepped, _ in found for parameter in stepped)
            step, counts = self._plan(found, factor, skip)
        step.run()
        Pass(COUNT, [counts]).run(skip)
        step.finish()

    def _factor_and_skip(
        self, factor: Tensor | float, norm: Tensor | None, probing: bool
    ) -> tuple[Tensor | float, Tensor | None]:
        """What the gradients are multiplied by, and whether to skip. Both stay on the device."""
        found_inf = getattr(self, "found_inf", None)  # A plain 0 if there was no gradient.
        skip = found_inf if isinstance(found_inf, Tensor) else None
        skip = _step.any_of([skip, _step.take_request(self)])
        if norm is not None:
            if self.max_grad_norm is not None and self.max_grad_norm < float("inf"):
                factor = factor.to(norm.device) if isinstance(factor, Tensor) else factor
                factor = clip_factor(norm, self.max_grad_norm) * factor
            if self.skip_nonfinite or self.max_grad_norm is not None:
                self.grad_norm = norm
            for bad in [~norm.isfinite()] * self.skip_nonfinite + [norm == 0] * probing:
                skip = bad if skip is None else skip.to(bad.device) + bad
        return factor, None if skip is None else skip.float()

    def _plan(
        self,
        found: list[tuple[list[Tensor], list[Tensor]]],
        factor: Tensor | float,
        skip: Tensor | None,
    ) -> tuple[Step, list[Tensor]]:
        """Also returns the counts of the parameters that will be stepped. It writes nothing."""
        step, counts = self.__corehooks_followers__.begin(skip), list[Tensor]()
        known = self._columns()
        for index, (group, (stepped, gradients)) in enumerate(
            zip(self.param_groups, found, strict=True)
        ):
            rate = group["lr"]
            scalars = {
                "lr": rate.float() if isinstance(rate, Tensor) and not rate.is_cpu else float(rate),
                "gradient_factor": -factor if group["maximize"] else factor,
                "beta1": float(group["betas"][0]),
                "beta2": float(group["betas"][1]),
                "eps": float(group["eps"]),
                "weight_decay": float(group["weight_decay"]),
            }
            for part in known.parts(index, stepped):
                columns = [list(compress(gradients, part.chosen)), *part.columns]
                step.add(part.op, part.keys, columns, **scalars)
                counts += part.columns[0]
        return step, counts

    def _refresh_idle_masters(self) -> None:
        """An average follows the master, also of a parameter that was loaded but not stepped."""
        idle = [parameter for parameter, _ in self._master_pairs() if parameter.grad is None]
        reading = Pass(REFRESH, [idle, [self.state[each][MASTER] for each in idle]])
        if reading.others:
            self._conform(idle)
            idle = [each for each in idle if each.dtype in LOW_PRECISION]
            reading = Pass(REFRESH, [idle, [self.state[each][MASTER] for each in idle]])
        reading.run()


def _with_gradients(parameters: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
    gradients = list(map(_gradient, parameters))
    if set(map(type, gradients)) != {Tensor}:
        present = [gradient is not None for gradient in gradients]
        parameters, gradients = (list(compress(each, present)) for each in (parameters, gradients))
        gradients = list(map(placed_like, gradients, parameters))
    return parameters, gradients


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
    if "max_grad_norm" in group:
        raise ValueError("max_grad_norm applies to all groups together. Pass it to FusedAdamW.")
