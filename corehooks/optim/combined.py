"""Several optimizers as one, with one norm, one clip and one skip."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, NoReturn, overload

import torch
from torch import Tensor
from torch.optim import Optimizer

from corehooks._step.skipping import reads_found_inf, request_skip
from corehooks._torch.layout import restore_layouts
from corehooks._torch.optimizers import (
    Pairs,
    has_train_and_eval,
    is_ours,
    kind_of,
    master_pairs,
    parameters_of,
)
from corehooks._torch.signals import deferred_signals
from corehooks.optim._clipping import RECENT_NORMS, ClippingOptimizer, with_gradients
from corehooks.optim._norm import scale_gradients
from corehooks.optim._optimizer import (
    PICKLE_VERSION,
    OurOptimizer,
    ParentStep,
    StateView,
    ViewsState,
    outside_of_tracing,
    refuse_to_step_an_average,
)

_GROUPS_ARE_THE_PARTS = (
    "A CombinedOptimizer's groups belong to its parts, so change those in .optimizers. DeepSpeed's "
    "ZeRO replaces groups: train with DDP or FSDP2, or give ZeRO a single optimizer."
)


class _Groups(list[dict[str, Any]]):
    """The parts' groups in one list, an edit of which would not reach the parts."""

    def _refuse(self, *arguments: Any, **keywords: Any) -> NoReturn:
        raise TypeError(_GROUPS_ARE_THE_PARTS)

    append = extend = insert = pop = remove = clear = sort = reverse = _refuse
    __setitem__ = __delitem__ = __iadd__ = __imul__ = _refuse

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (list(self),)


class CombinedOptimizer(ViewsState, ClippingOptimizer):
    """Steps optimizers that hold different parameters, such as Muon and AdamW, as one optimizer.

    `param_groups` and `state` are the parts' own, in their order, so one scheduler drives all.
    A `FusedAdamW` unscales, clips and skips in its own pass. For any other part the gradients are
    scaled in place, and a step that may be skipped waits for the GPU, unless it is torch's fused
    Adam.

    Args:
        optimizers: Built optimizers. None may clip or skip by itself.
        max_grad_norm: Clips the norm of all parts' gradients. With `math.inf`, only measures it.
        skip_nonfinite, skip_spikes: As in `FusedAdamW`.

    Attributes:
        optimizers: The parts.
        grad_norm: The last step's norm before clipping, if any of those is set.
        skipped_steps: How many steps were skipped since it was built.
    """

    def __init__(
        self,
        optimizers: Iterable[Optimizer],
        *,
        max_grad_norm: float | None = None,
        skip_nonfinite: bool = False,
        skip_spikes: float | None = None,
    ) -> None:
        if isinstance(optimizers, Optimizer):
            raise TypeError("optimizers must be a list. Put a single optimizer in brackets.")
        parts = tuple(optimizers)
        _check_parts(parts)
        self._set_up_clipping(max_grad_norm, skip_nonfinite, skip_spikes)
        self._adopt(parts, _common_defaults(parts))
        self._reserve_window_key()

    @property
    def param_groups(self) -> list[dict[str, Any]]:
        """The parts' groups. A part makes new ones when it loads, so they are not kept here."""
        return _Groups(group for part in self.optimizers for group in part.param_groups)

    @param_groups.setter
    def param_groups(self, groups: list[dict[str, Any]]) -> None:
        if list(map(id, groups)) != list(map(id, self.param_groups)):
            raise TypeError(_GROUPS_ARE_THE_PARTS)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Adds a group to the last part. For another part, call that part's `add_param_group`."""
        entries = param_group["params"]
        entries = [entries] if isinstance(entries, Tensor) else list(entries)
        known = set(map(id, self.model_parameters()))
        if any(id(entry[1] if isinstance(entry, tuple) else entry) in known for entry in entries):
            raise ValueError("A parameter of that group is in this optimizer already.")
        self.optimizers[-1].add_param_group({**param_group, "params": entries})

    @overload
    def step(self, closure: None = None) -> None: ...
    @overload
    def step(self, closure: Callable[[], float]) -> float: ...
    def step(self, closure: Callable[[], float] | None = None) -> float | None:
        """Steps every part, or none."""
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        outside_of_tracing(self._step)()
        return loss

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Clears every part's gradients."""
        for part in self.optimizers:
            part.zero_grad(set_to_none=set_to_none)

    def state_dict(self) -> dict[str, Any]:
        """The parts' states as one in torch's form, with the parameters numbered through."""
        return self._with_state_dict_hooks(self._joined_state)

    def __getstate__(self) -> dict[str, Any]:
        own = {"optimizers": self.optimizers, "defaults": self.defaults}
        return {"pickle_version": PICKLE_VERSION, **own, **self._clipping_for_pickle()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._check_pickle(state)
        self._clipping_from_pickle(state)
        self._adopt(state["optimizers"], state["defaults"])

    def _adopt(self, parts: tuple[Optimizer, ...], defaults: dict[str, Any]) -> None:
        self.optimizers: tuple[Optimizer, ...] = parts
        self._part_of: dict[int, Optimizer] = {}
        for index, part in enumerate(parts):
            if isinstance(part, OurOptimizer):
                part.become_part(index)
        # Trainers look for these two methods, for a schedule-free optimizer.
        if any(map(has_train_and_eval, parts)):
            vars(self).update({name: partial(_set_mode, parts, name) for name in ("train", "eval")})
        # The base class sets up its hooks here too, and does so without taking parameters.
        Optimizer.__setstate__(
            self, {"defaults": defaults, "state": StateView(parts, self._locate)}
        )

    @torch.no_grad()
    def _step(self) -> None:
        refuse_to_step_an_average(trained := self.model_parameters())
        if len(set(map(id, trained))) < len(trained):  # A part may have gained a group.
            _check_parts(self.optimizers)
        if self._is_probe():
            for part in self.optimizers:
                part.step()
            return
        # Asking a MasterWeightOptimizer for "params" gives its masters their gradients.
        held = [[p for g in part.param_groups for p in g["params"]] for part in self.optimizers]
        parameters = [parameter for each in held for parameter in each]
        self._refuse_to_unscale_fp16(held)
        decision = self._decide(with_gradients(parameters)[1], parameters)
        step = ParentStep(decision.factor, decision.skip, list(self.pending_updates))
        # FusedAdamW first, so that the GPU has work while another part waits for the decision.
        parts = sorted(
            zip(self.optimizers, held, strict=True), key=lambda x: not _applies_factor_itself(x[0])
        )
        with deferred_signals():
            for part, own in parts:
                if isinstance(step.factor, Tensor) and not _applies_factor_itself(part):
                    scale_gradients(own, step.factor.reshape(()))
                _step_part(part, step)
            self._commit(decision)
            # The parts have recorded the averages that they moved.
            self._record_step(step.skip, step.updates, [frozenset()] * len(step.updates))

    def _refuse_to_unscale_fp16(self, held: list[list[Tensor]]) -> None:
        for part, own in zip(self.optimizers, held, strict=True):
            if getattr(self, "grad_scale", None) is None or _applies_factor_itself(part):
                continue
            if any(p.grad is not None and p.grad.dtype == torch.float16 for p in own):
                raise ValueError(
                    f"Unscaled in place for {type(part).__name__}, fp16 gradients would underflow. "
                    "Build that part as a MasterWeightOptimizer."
                )

    def _joined_state(self) -> dict[str, Any]:
        joined: dict[str, Any] = {"state": {}, "param_groups": []}
        count = 0
        for index, part in enumerate(self.optimizers):
            state = part.state_dict()
            keys = [key for group in state["param_groups"] for key in group["params"]]
            number = {key: count + position for position, key in enumerate(keys)}
            count += len(keys)
            joined["state"] |= {number[k]: e for k, e in state["state"].items() if k in number}
            for group in state["param_groups"]:
                joined["param_groups"].append(
                    {**group, "params": [number[k] for k in group["params"]]}
                )
            others = {k: v for k, v in state.items() if k not in ("state", "param_groups")}
            unnumbered = {k: entry for k, entry in state["state"].items() if k not in number}
            if others or unnumbered:
                joined[f"part_{index}"] = {**others, "state": unnumbered}
        self._save_window(joined["param_groups"])
        return joined

    def _load(self, state: dict[str, Any], assign: bool) -> None:
        norms, groups = state["param_groups"][0].pop(RECENT_NORMS, ()), iter(state["param_groups"])
        loaded: list[tuple[Optimizer, dict[str, Any]]] = []
        try:
            for index, part in enumerate(self.optimizers):
                own = [next(groups) for _ in part.param_groups]
                entries = {key: state["state"][key] for group in own for key in group["params"]}
                others = state.get(f"part_{index}", {})
                entries = {k: entry for k, entry in entries.items() if entry} | others.get(
                    "state", {}
                )
                # Only a later part's refusal needs the earlier ones' states back.
                before = part.state_dict() if part is not self.optimizers[-1] else {}
                options = {"assign": assign} if is_ours(part) else {}
                part.load_state_dict({**others, "state": entries, "param_groups": own}, **options)
                loaded.append((part, before))
                if not is_ours(part):
                    restore_layouts(part)
        except Exception:
            for part, before in loaded:
                part.load_state_dict(before)
            raise
        self._load_window(norms)

    def _locate(self, tensor: Tensor) -> tuple[Optimizer, Tensor]:
        if id(tensor) not in self._part_of:
            for part in self.optimizers:
                held = [each for group in part.param_groups for each in group.get("params", ())]
                self._part_of |= dict.fromkeys(
                    map(id, [*held, *parameters_of(part), *part.state]), part
                )
        return self._part_of.get(id(tensor), self.optimizers[-1]), tensor

    def parts(self) -> tuple[Optimizer, ...]:
        return self.optimizers

    def master_pairs(self) -> Pairs:
        return master_pairs(self.optimizers)

    def algorithm(self) -> str:
        parts: tuple[Any, ...] = self.optimizers
        return " and ".join(p.algorithm() if is_ours(p) else type(p).__name__ for p in parts)

    def model_parameters(self) -> list[Tensor]:
        return [parameter for part in self.optimizers for parameter in parameters_of(part)]


def _applies_factor_itself(part: Optimizer) -> bool:
    """Whether the part multiplies the gradients by our factor in its own pass."""
    return isinstance(part, ClippingOptimizer)


def _set_mode(parts: tuple[Optimizer, ...], mode: str) -> None:
    for part in filter(has_train_and_eval, parts):
        getattr(part, mode)()


def _step_part(part: Optimizer, step: ParentStep) -> None:
    if isinstance(part, OurOptimizer):
        part.step(parent=step)  # type: ignore[call-overload]
    elif step.skip is not None and reads_found_inf(part):
        request_skip(part, step.skip)
        part.step()
    elif not step.skip:
        part.step()


def _check_parts(parts: tuple[Optimizer, ...]) -> None:
    if not parts:
        raise ValueError("optimizers is empty. Was it an iterator that something has used up?")
    owner: dict[int, int] = {}
    for index, part in enumerate(parts):
        if not isinstance(part, Optimizer):
            raise TypeError(f"optimizers[{index}] must be a built optimizer, not {part!r}.")
        name = f"optimizers[{index}], a {type(part).__name__},"
        if isinstance(part, CombinedOptimizer):
            raise TypeError(f"{name} cannot be a part. List its .optimizers in its place.")
        if isinstance(part, torch.optim.LBFGS) or kind_of(part).startswith("LBFGS"):
            raise TypeError(f"{name} evaluates the loss by itself, so it must be stepped alone.")
        if _clips_or_skips_by_itself(part):
            raise ValueError(
                f"{name} clips or skips by itself, by the norm of its own gradients alone. Build "
                "it without that, and pass max_grad_norm or skip_spikes to CombinedOptimizer."
            )
        for parameter in parameters_of(part):
            if (first := owner.setdefault(id(parameter), index)) != index:
                raise ValueError(
                    f"A parameter of shape {tuple(parameter.shape)} is in optimizers[{first}] and "
                    f"in optimizers[{index}], and would be stepped twice. Give it to one."
                )


def _clips_or_skips_by_itself(part: Optimizer) -> bool:
    if isinstance(part, ClippingOptimizer):
        return bool(part.norm_options())
    limits = [getattr(part, "max_grad_norm", None)]
    limits += [group.get("max_grad_norm") for group in part.param_groups]
    return any(limits) or hasattr(part, "get_step_factor")  # That is OLMo-core's skipping.


def _common_defaults(parts: tuple[Optimizer, ...]) -> dict[str, Any]:
    """The defaults that every part has.

    Schedulers look here for what they may set in every group.
    """
    shared = parts[0].defaults.items()
    return {name: value for name, value in shared if all(name in part.defaults for part in parts)}
