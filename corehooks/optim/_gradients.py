"""Lends the gradients of 16-bit parameters to their masters, in fp32."""

from __future__ import annotations

from collections.abc import Iterable

import torch
from torch import Tensor

from corehooks.ops._pass import Pass
from corehooks.ops._reference import COPY

_FROZEN_MASTER = (
    "A master weight was frozen, as by Lightning's toggle_optimizer, but its parameter still gets "
    "gradients. Call requires_grad_(False) on the model's own parameters, or use FusedAdamW."
)


class Pair:
    """A 16-bit parameter, its master weight, and the gradients that are lent between them."""

    __slots__ = ("grad_dtype", "master", "own", "parameter", "shared", "spare")

    def __init__(self, parameter: Tensor, master: Tensor) -> None:
        self.parameter, self.master = parameter, master
        self.own: Tensor | None = None  # The parameter's gradient, while `shared` stands in for it.
        self.shared: Tensor | None = None
        self.grad_dtype: torch.dtype | None = None
        self.spare: Tensor | None = None


@torch.no_grad()
def upcast(pairs: Iterable[Pair], *, share: bool) -> None:
    """Gives each master weight its parameter's gradient in fp32.

    With `share`, the parameters get the fp32 gradients too, so that a clip reaches both.
    """
    gradients_16_bit, gradients_fp32, upcast_rows = [], [], []
    for pair in pairs:
        gradient, master = pair.parameter.grad, pair.master
        if gradient is None:
            master.grad = None
            continue
        if gradient is pair.shared:  # The master has it too, or someone has given it another.
            continue
        if not master.requires_grad and pair.parameter.requires_grad:
            raise RuntimeError(_FROZEN_MASTER)
        if gradient.dtype == torch.float32:
            master.grad = gradient
            continue
        if gradient.is_sparse:
            wide = gradient.float()
        else:
            wide = _new_gradient(pair) if pair.spare is None else pair.spare
            gradients_16_bit.append(gradient)
            gradients_fp32.append(wide)
        master.grad = wide
        upcast_rows.append((pair, gradient, wide))
    if gradients_16_bit:
        Pass(COPY, [gradients_16_bit, gradients_fp32]).run()
    for pair, gradient, wide in upcast_rows if share else ():
        if pair.own is None:
            pair.grad_dtype, pair.parameter.grad_dtype = pair.parameter.grad_dtype, None
        pair.own = gradient
        pair.shared = pair.parameter.grad = wide


def _new_gradient(pair: Pair) -> Tensor:
    gradient = torch.empty_like(pair.master, requires_grad=False)
    # On a GPU the memory is better lent to activations. On a CPU, new pages are slow.
    pair.spare = gradient if gradient.is_cpu else None
    return gradient


@torch.no_grad()
def restore_parameter_gradients(pairs: Iterable[Pair], *, with_values: bool) -> None:
    """Gives each parameter a gradient of its own dtype again, for the next backward pass."""
    gradients_16_bit, gradients_fp32 = [], []
    for pair in pairs:
        pair.master.grad = None
        if (own := pair.own) is None:
            continue
        parameter, wide = pair.parameter, pair.parameter.grad
        if wide is not None and wide.dtype != own.dtype:
            if with_values and (wide.is_sparse or own.is_sparse):
                own = wide.to(own.dtype)
            elif with_values:
                gradients_16_bit.append(own)
                gradients_fp32.append(wide)
            parameter.grad = own
        parameter.grad_dtype = pair.grad_dtype
        pair.own = pair.shared = None
    if gradients_16_bit:
        Pass(COPY, [gradients_fp32, gradients_16_bit]).run()
