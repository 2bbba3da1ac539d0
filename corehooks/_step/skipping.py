"""Whether an optimizer step is skipped: asking for that before it, and finding out after it."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.optim import Optimizer

from corehooks._torch.optimizers import (
    is_deepspeeds,
    is_ours,
    leaf_optimizers,
    parameters_of,
    scale_of,
)

T = TypeVar("T")


@dataclass
class _Record:
    """What was asked of an optimizer's coming step, and what its last one did."""

    requested: Tensor | None = None
    skipped: Tensor | None = None
    calls: int = 0
    """Of `step`. A GradScaler skips by making none, unless the optimizer reads `found_inf`."""
    is_stepping: bool | None = None
    """Whether a `step` is under way, and so its closure running. None before the first is seen."""
    settings: list[dict[str, Any]] = field(default_factory=list)
    """The groups before a step without gradients, in which some optimizers count."""


_records: WeakKeyDictionary[Optimizer, _Record] = WeakKeyDictionary()


def any_of(flags: Iterable[Tensor | None]) -> Tensor | None:
    """A float tensor that is 1 if any flag is not 0, or None if there are no flags.

    It is on the device of the first flag that is on a GPU.
    """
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
        record = _record_of(leaf)
        record.requested = any_of([flag, record.requested])
        # A closure runs after the pre-hook. A scaler takes none, and must find gradients to check.
        if record.is_stepping is not False and scale_of(grad_scaler) is None:
            _obey_request(leaf, record)


def expect_requests(optimizer: Any) -> None:
    """Prepares an optimizer for requests to skip a step. Call it outside of a step.

    Even a skip of the first step then leaves the gradients until `step`, as a trainer may still
    clip them or read their norm.
    """
    for leaf in leaf_optimizers(optimizer):
        if isinstance(leaf, Optimizer):
            _record_of(leaf).is_stepping = False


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
    return any_of(_records[leaf].requested for leaf in leaves if leaf in _records)


def reads_found_inf(optimizer: object) -> bool:
    """Whether the optimizer leaves all state alone when `found_inf` is 1.

    torch's fused SGD does not.
    """
    return isinstance(optimizer, torch.optim.Adam) and all(
        group.get("fused") for group in optimizer.param_groups
    )


class SkipDetector:
    """Finds out whether one step was skipped, whoever skipped it, without waiting for the GPU.

    Make it before the step. Without a scaler, it may also be made after it.
    """

    def __init__(self, optimizer: Any, grad_scaler: Any = None) -> None:
        self.optimizer, self._scaler = optimizer, grad_scaler
        scale = scale_of(grad_scaler)
        self._scale = None if scale is None else scale.clone()
        self._calls = [
            (leaf, _record_of(leaf).calls if isinstance(leaf, Optimizer) else None)
            for leaf in leaf_optimizers(optimizer)
        ]

    def skipped(self) -> Tensor | None:
        """A float that is 1 if the step was skipped, or None if nothing could have skipped it."""
        if is_deepspeeds(self.optimizer) and getattr(self.optimizer, "overflow", False):
            return torch.ones((), device="cpu")
        return any_of(self._skipped(leaf, calls) for leaf, calls in self._calls)

    def _skipped(self, leaf: Any, calls: int | None) -> Tensor | None:
        record = _Record() if calls is None else _records[leaf]
        own = getattr(leaf, "step_skipped", None)  # Ours have this, and OLMo-core's.
        flags = [record.skipped, own if isinstance(own, Tensor) else None]
        if self._scale is None:
            return any_of(flags)
        if record.calls == calls:
            record.requested = None
            return torch.ones_like(self._scale)
        if calls is None or (
            record.skipped is None and hasattr(leaf, "_step_supports_amp_scaling")
        ):
            scale = scale_of(self._scaler)  # It got the scaler itself.
            flags.append(None if scale is None else scale < self._scale)
        return any_of([torch.zeros_like(self._scale), *flags])


def _record_of(optimizer: Optimizer) -> _Record:
    if optimizer not in _records:
        _records[optimizer] = _Record()
        optimizer.register_step_pre_hook(_before_step)
        optimizer.register_step_post_hook(_after_step)
    return _records[optimizer]


def _before_step(optimizer: Any, *arguments: Any) -> None:
    record = _records[optimizer]
    record.skipped, record.is_stepping = None, True
    _obey_request(optimizer, record)


def _obey_request(optimizer: Any, record: _Record) -> None:
    """Makes another library's optimizer skip its step, if a skip was requested."""
    if record.requested is None or is_ours(optimizer):
        return
    if reads_found_inf(optimizer):
        flag = any_of([record.requested, _found_inf(optimizer)])
        assert flag is not None
        # torch would copy it to the CPU without waiting, and read it before it has arrived.
        on_cpu = any(parameter.is_cpu for parameter in parameters_of(optimizer))
        optimizer.found_inf = flag.cpu() if on_cpu else flag
    elif record.requested and not record.settings:
        for group in optimizer.param_groups:
            for parameter in group["params"]:
                parameter.grad = None  # A parameter without a gradient is not stepped.
            settings = {name: value for name, value in group.items() if name != "params"}
            if isinstance(settings.get("step"), Tensor):
                settings["step"] = settings["step"].clone()
            record.settings.append(settings)


def _after_step(optimizer: Any, *arguments: Any) -> None:
    record = _records[optimizer]
    record.skipped = any_of([record.skipped, record.requested, _found_inf(optimizer)])
    if record.requested is not None and reads_found_inf(optimizer):
        optimizer.found_inf = None  # Not deleted, as a scaler does that next.
    for group, settings in zip(optimizer.param_groups, record.settings, strict=False):
        group.update(settings)
    record.requested, record.settings, record.calls = None, [], record.calls + 1
    record.is_stepping = False


def _found_inf(optimizer: Any) -> Tensor | None:
    """The optimizer's `found_inf` tensor. The scaler sets a plain 0 if no gradient exists."""
    return found if isinstance(found := getattr(optimizer, "found_inf", None), Tensor) else None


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


class ValueUnlessSkipped(Generic[T]):
    """A value that a step changes unless the device skips it, which the host reads a step later."""

    def __init__(self, value: T) -> None:
        self._value = value
        self._next: tuple[T, AsyncFlag] | None = None

    @property
    def value(self) -> T:
        if self._next is not None:
            value, skipped = self._next
            self._value, self._next = self._value if skipped.is_set() else value, None
        return self._value

    def set(self, value: T, unless: Tensor | None = None) -> None:
        if unless is None:
            self._value, self._next = value, None
        else:
            self._value, self._next = self.value, (value, AsyncFlag(unless))
