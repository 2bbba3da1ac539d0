"""Adds up the gradients of a step's micro-batches: in fp32, and with few collectives."""

from __future__ import annotations

from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor, nn

from corehooks._torch import module_utils


class Accumulation:
    """Accumulates gradients over micro-batches, in fp32 for 16-bit parameters.

    A sum in 16 bits would lose the later terms: 512 equal terms give half their sum in bf16.
    """

    def __init__(self, wrapped: nn.Module, micro_batches: int) -> None:
        self._model, self._ddp = module_utils.unwrap(wrapped), module_utils.ddp_wrapper(wrapped)
        self._widens = micro_batches > 2  # A sum of two is rounded once either way.
        self._widened: list[tuple[Tensor, torch.dtype, torch.dtype | None]] = []
        self._fsdp = module_utils.fsdp_modules(self._model)
        # Those reduce each micro-batch, so that their sums are of shards, which we can widen.
        self._always_syncs = set(filter(_sums_in_16_bits, self._fsdp)) if self._widens else set()

    def micro_batch(self, *, is_last: bool) -> AbstractContextManager[object] | None:
        """Prepares one forward and backward pass, and returns the block that it needs, if any."""
        for module in self._fsdp:
            syncs = is_last or module in self._always_syncs
            module.set_requires_gradient_sync(syncs, recurse=False)  # type: ignore[operator]
        if self._ddp is None:
            return None
        if is_last:
            self.narrow()  # DDP's buckets have the parameters' dtype.
        return None if is_last else self._ddp.no_sync()

    def widen(self) -> None:
        """Casts 16-bit gradients to fp32, after any backward pass but the last.

        Later passes then add to an fp32 gradient.
        """
        for parameter in self._model.parameters() if self._widens else ():
            gradient = parameter.grad
            if gradient is not None and gradient.itemsize == 2:
                self._widened.append((parameter, gradient.dtype, parameter.grad_dtype))
                parameter.grad_dtype = None
                parameter.grad = gradient.float()

    def narrow(self) -> None:
        """Rounds the sums to the dtype that optimizers expect."""
        while self._widened:
            parameter, dtype, grad_dtype = self._widened.pop()
            if parameter.grad is not None:
                parameter.grad = parameter.grad.to(dtype)
            parameter.grad_dtype = grad_dtype


def _sums_in_16_bits(module: Any) -> bool:
    policy = module._get_fsdp_state()._mp_policy
    if dtype := policy.reduce_dtype or policy.param_dtype:
        return bool(dtype.itemsize == 2)
    return any(each.itemsize == 2 and each.requires_grad for each in module.parameters())
