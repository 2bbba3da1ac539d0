"""Whether an optimizer step is skipped: asking for that before it, and finding out after it."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.optim import Optimizer

from corehooks._optimizers import (
    is_deepspeeds,
    is_ours,
    leaf_optimizers,
    overflows_before_update,
    scale_of,
)

# A request is open from `request_skip` until its step is over. It then stays here for the watches
# of that step to read, until the next step's first watch or request drops it.
_requests: WeakKeyDictionary[Optimizer, _Request] = WeakKeyDictionary()
# For each optimizer that a scaler has stepped since it was last watched, the `found_inf` it got.
_scaled_steps: WeakKeyDictionary[Optimizer, Tensor | None] = WeakKeyDictionary()


def any_of(flags: Iterable[Tensor | None]) -> Tensor | None:
    """A float that is 1 if any flag is not 0, beside the first one on a GPU. None for no flags."""
    given = [flag.reshape(()) for flag in flags if flag is not None]
    if not given:
        return None
    device = next((flag.device for flag in given if not flag.is_cpu), given[0].device)
    result = None
    for flag in given:
        if flag.is_cpu and device.type != "cpu":  # A copy from the host would wait for the GPU.
            flag = torch.full((), bool(flag), device=device)
        raised = flag.to(device, torch.bool)
        result = raised if result is None else result | raised
    assert result is not None
    return result.float()


def request_skip(optimizer: Any, flag: Tensor, grad_scaler: Any = None) -> None:
    """Makes the coming step do nothing if `flag`, which all ranks must agree on, is not 0.

    Call it after the last backward pass. Our optimizers and torch's fused Adam read the flag on
    the device. For any other this waits for it.
    """
    check_can_skip(optimizer)
    for leaf in leaf_optimizers(optimizer):
        earlier = _open_request(leaf)
        forget_request(leaf)
        request = _requests[leaf] = _Request(any_of([flag, earlier.flag if earlier else None]))
        if not is_ours(leaf):
            # A scaler must still find gradients to check, and calls `step` without a closure.
            request.enforce(leaf, at_once=scale_of(grad_scaler) is None)


def check_can_skip(optimizer: Any) -> None:
    """Raises for an optimizer whose step cannot be skipped from outside."""
    if is_deepspeeds(optimizer):
        raise TypeError(
            "DeepSpeed keeps the gradients and the step to itself, so a callback cannot skip one. "
            "Remove on_check_step, or train with DDP or FSDP2."
        )
    for leaf in leaf_optimizers(optimizer):
        if not isinstance(leaf, Optimizer):
            raise TypeError(
                f"A {type(leaf).__name__} is no torch.optim.Optimizer, so its step cannot be "
                "skipped. Pass the optimizer that holds the parameters."
            )


def requested_skip(optimizer: Any) -> Tensor | None:
    """The flag that has been requested for the coming step, if any has."""
    leaves = (leaf for leaf in leaf_optimizers(optimizer) if isinstance(leaf, Optimizer))
    return any_of(request.flag for request in map(_open_request, leaves) if request is not None)


def take_request(optimizer: Optimizer) -> Tensor | None:
    """The flag that was requested for this step of one of our optimizers, which then obeys it."""
    request = _open_request(optimizer) if _requests else None
    if request is None:
        return None
    request.finish()
    return request.flag


def forget_request(optimizer: Optimizer) -> None:
    """Drops the request for a step, and the hooks that enforced it."""
    if (request := _requests.pop(optimizer, None)) is not None:
        request.finish()


def reads_found_inf(optimizer: object) -> bool:
    """Whether it leaves all state alone when `found_inf` is 1. torch's fused SGD does not."""
    return isinstance(optimizer, torch.optim.Adam) and all(
        group.get("fused") for group in optimizer.param_groups
    )


def watch_step(optimizer: Any, grad_scaler: Any = None) -> StepWatch:
    """Call it before the step, and ask the result after it."""
    return StepWatch(optimizer, grad_scaler)


class StepWatch:
    """Finds out whether one step was skipped, whoever skipped it, without waiting for the GPU."""

    def __init__(self, optimizer: Any, grad_scaler: Any) -> None:
        self._optimizer, self._leaves = optimizer, list(leaf_optimizers(optimizer))
        for leaf in self._leaves if _requests else ():
            if isinstance(leaf, Optimizer) and _open_request(leaf) is None:
                forget_request(leaf)  # An earlier step's.
        # Ours report an overflow themselves, if the scaler leaves the skipping to them.
        told = bool(self._leaves) and all(
            is_ours(leaf) and getattr(type(leaf), "_step_supports_amp_scaling", False)
            for leaf in self._leaves
        )
        scale = None if told else scale_of(grad_scaler)
        self._scaler, self._scale = grad_scaler, None if scale is None else scale.clone()
        for leaf in self._leaves if scale is not None else ():
            if (hooks := getattr(leaf, "_optimizer_step_pre_hooks", None)) is not None:
                _scaled_steps.pop(leaf, None)
                if _note_scaled_step not in hooks.values():
                    leaf.register_step_pre_hook(_note_scaled_step)

    def skipped(self) -> Tensor | None:
        """A float that is 1 if the step was skipped, or None if nothing could have skipped it."""
        if is_deepspeeds(self._optimizer) and getattr(self._optimizer, "overflow", False):
            return torch.ones((), device="cpu")
        flags: list[Tensor | None] = []
        for leaf in self._leaves:
            if isinstance(leaf, Optimizer) and (request := _requests.get(leaf)) is not None:
                request.finish()
                flags.append(request.flag)
            if is_ours(leaf):
                flags.append(leaf._last_skipped)
            elif isinstance(flag := getattr(leaf, "step_skipped", None), Tensor):  # OLMo-core's.
                flags.append(flag)
        if self._scale is not None and (scale := scale_of(self._scaler)) is not None:
            flags += self._own_overflows(scale) or [scale < self._scale]
        return any_of(flags)

    def _own_overflows(self, scale: Tensor) -> list[Tensor]:
        """What the scaler found in this optimizer's gradients. Empty if only the scale tells.

        The scale also drops for the overflow of another optimizer, as of a GAN's critic.
        """
        if found := overflows_before_update(self._scaler, [self._optimizer, *self._leaves]):
            return found
        for leaf in self._leaves:
            if not isinstance(leaf, Optimizer) or leaf not in _scaled_steps:
                return []
            if (found_inf := _scaled_steps[leaf]) is not None:
                found.append(found_inf)
            elif getattr(leaf, "_step_supports_amp_scaling", False):
                return []  # It got the scaler itself, and may have skipped.
            else:
                found.append(torch.zeros_like(scale))
        return found


def _note_scaled_step(optimizer: Optimizer, *arguments: Any) -> None:
    found_inf = getattr(optimizer, "found_inf", None)
    _scaled_steps[optimizer] = found_inf if isinstance(found_inf, Tensor) else None


class AsyncFlag:
    """A flag that the device has set, on its way to the host.

    Read a step later, it has arrived, and reading it waits for none of the newer work.
    """

    def __init__(self, flag: Tensor) -> None:
        self._flag, self._arrival = flag, None
        if flag.is_cuda:
            self._flag = torch.empty_like(flag, device="cpu", pin_memory=True)
            self._flag.copy_(flag, non_blocking=True)
            self._arrival = torch.cuda.current_stream(flag.device).record_event()

    def is_set(self) -> bool:
        if self._arrival is not None:
            self._arrival.synchronize()
        return bool(self._flag)


def _open_request(optimizer: Optimizer) -> _Request | None:
    request = _requests.get(optimizer)
    return None if request is None or request.is_over else request


class _Request:
    """A request to skip one step of one optimizer."""

    def __init__(self, flag: Tensor | None) -> None:
        assert flag is not None
        self.flag, self.is_over = flag, False
        self._hooks: list[Any] = []
        self._has_set_found_inf = False
        self._settings: list[dict[str, Any]] = []

    def enforce(self, optimizer: Optimizer, *, at_once: bool) -> None:
        """Has an optimizer that knows nothing of requests obey this one."""
        self._hooks.append(optimizer.register_step_post_hook(self._after_step))
        if at_once:
            self._before_step(optimizer)
        if not at_once or reads_found_inf(optimizer):  # Any scaler overwrites `found_inf`.
            self._hooks.append(optimizer.register_step_pre_hook(self._before_step))

    def finish(self) -> None:
        """Not from one of the hooks, as torch is then going through them."""
        self.is_over = True
        while self._hooks:
            self._hooks.pop().remove()

    def _before_step(self, optimizer: Any, *arguments: Any) -> None:
        if self.is_over:
            return
        if reads_found_inf(optimizer):
            scalers = getattr(optimizer, "found_inf", None)
            optimizer.found_inf = any_of([self.flag, scalers if torch.is_tensor(scalers) else None])
            self._has_set_found_inf = True
        elif self.flag:
            # A parameter without a gradient is not stepped. Some optimizers count in their groups.
            for group in optimizer.param_groups:
                for parameter in group["params"]:
                    parameter.grad = None
                settings = {name: value for name, value in group.items() if name != "params"}
                if isinstance(settings.get("step"), Tensor):
                    settings["step"] = settings["step"].clone()
                self._settings.append(settings)

    def _after_step(self, optimizer: Any, *arguments: Any) -> None:
        if self.is_over:
            return
        self.is_over = True
        if self._has_set_found_inf:
            optimizer.found_inf = None  # Not deleted, as a scaler does that next.
        for group, settings in zip(optimizer.param_groups, self._settings, strict=False):
            group.update(settings)
