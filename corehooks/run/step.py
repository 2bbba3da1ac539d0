"""What `on_check_step` gets: a step that callbacks may still skip."""

from __future__ import annotations

import math
from typing import Any, ClassVar

import torch
import torch.distributed as dist
from torch import Tensor
from torch.amp.grad_scaler import GradScaler
from torch.optim import Optimizer

from corehooks._step import skipping
from corehooks._torch import collectives
from corehooks._torch.tensors import is_dtensor


class StepCheck:
    """An optimizer step whose gradients are complete, and that a callback may still skip.

    A loop makes one for each step, and passes it to `group.on_check_step` on every rank. It then
    fires `on_before_optimizer_step`, and steps as always. If a callback on any rank has skipped,
    the optimizer does nothing.

    Args:
        optimizer: The one that is about to step.
        loss: This rank's mean over the step's micro-batches, not scaled. It is kept as `loss`.
        grad_scaler: The one that will step the optimizer, if any.
    """

    def __init__(
        self, optimizer: Optimizer, loss: Tensor, grad_scaler: GradScaler | None = None
    ) -> None:
        if not isinstance(loss, Tensor) or loss.numel() != 1:
            raise TypeError(f"loss must be a tensor of one element, not {loss!r}.")
        skipping.check_can_skip(optimizer)
        self.loss: Tensor = _plain(loss)
        self._optimizer, self._grad_scaler, self._device = optimizer, grad_scaler, self.loss.device
        self._flags: list[Tensor] = []
        self._is_decided = False

    def skip(self, when: bool | Tensor = True) -> None:
        """Skips this step on all ranks if `when` holds. A tensor is read on its device."""
        if self._is_decided:
            raise RuntimeError("It is too late to skip this step. Call skip() in on_check_step.")
        if isinstance(when, Tensor):
            if when.numel() != 1:
                raise ValueError(
                    f"when must have one element, but has the shape {tuple(when.shape)}. "
                    "Reduce it with .any() or .all()."
                )
            self._flags.append(_plain(when) != 0)
        elif when not in (True, False):
            raise TypeError(f"when must be a bool or a tensor, not {when!r}.")
        elif when:
            self._flags.append(torch.ones((), device="cpu"))

    def decide(self, run: collectives.Ranks) -> None:
        """Skips the step if a callback on any rank has asked. Only the group calls it."""
        self._is_decided = True
        if run.world_size == 1:
            flag = skipping.any_of(self._flags)
        else:
            # Beside the loss on every rank, whatever was passed to `skip` there.
            flag = skipping.any_of([torch.zeros((), device=self._device), *self._flags])
            assert flag is not None
            flag, on_cpu = flag.to(self._device), self._device.type == "cpu"
            with collectives.explaining_failure():
                group = collectives.side_group(run.process_group) if on_cpu else run.process_group
                dist.all_reduce(flag, dist.ReduceOp.MAX, group=group)
        if flag is not None:
            skipping.request_skip(self._optimizer, flag, self._grad_scaler)


class SkipDecision:
    """Listens to a group's hooks, and acts on `step.skip` once every callback has had its turn."""

    priority: ClassVar[dict[str, float]] = {
        "on_check_step": -math.inf,
        "on_before_zero_grad": math.inf,
    }

    def __init__(self, run: collectives.Ranks) -> None:
        self._run, self._awaits_step = run, False

    def on_check_step(self, model: object, step: object, iteration: int) -> None:
        if isinstance(step, StepCheck):  # A test may pass a stand-in of its own.
            step.decide(self._run)
            self._awaits_step = True

    def on_before_optimizer_step(self, *arguments: object) -> None:
        self._awaits_step = False

    def on_before_zero_grad(self, *arguments: object) -> None:
        if self._awaits_step:
            self._awaits_step = False
            raise RuntimeError(
                "The loop fired on_check_step, but not on_before_optimizer_step, so averages and "
                "metrics would count skipped steps. Fire it just before the optimizer steps."
            )


def _plain(value: Any) -> Tensor:
    tensor: Tensor = value.full_tensor() if is_dtensor(value) else value
    return tensor.detach().reshape(())
