"""Fused multi-tensor ops, with the same bits on CUDA, on the CPU and in the reference.

The files of this folder, and `csrc/`, use four words:

- An *op* is one element-wise function, such as the update of an average or AdamW's step.
- A *column* is the list of tensors for one of its arguments, such as all the gradients.
- A *row* is one tensor of each column: a weight, its gradient, its moments and its averages.
- A *pass* is one run of an op over all rows, which reads and writes each element once.
"""

from __future__ import annotations

from collections.abc import Iterable

import torch
from torch import Tensor

from corehooks._torch.tensors import is_tracing
from corehooks.core import _checks
from corehooks.ops import _native
from corehooks.ops._native import FallbackWarning
from corehooks.ops._pass import Pass
from corehooks.ops._reference import AVERAGE, COPY

__all__ = ["FallbackWarning", "backend", "ema_update_", "master_copy_"]


def ema_update_(averages: Iterable[Tensor], sources: Iterable[Tensor], decay: float) -> None:
    """`average += (1 - decay) * (source - average)` for each pair, in one pass.

    A source that is NaN leaves its average as it is. Otherwise a decay of 0 copies, one of 1
    changes nothing, and an infinite average takes its source's value. Bad arguments raise before
    anything is written.
    """
    decay = _checks.fraction("decay", decay)
    averages, sources = _as_list("averages", averages), _as_list("sources", sources)
    if torch.compiler.is_compiling() or is_tracing():
        with torch.no_grad():
            torch.ops.corehooks.ema_update_(averages, sources, decay)
    else:
        _ema_update(averages, sources, decay)


def master_copy_(params: Iterable[Tensor], masters: Iterable[Tensor]) -> None:
    """Rounds each master into its parameter, as `param.copy_(master)` does."""
    params, masters = _as_list("params", params), _as_list("masters", masters)
    if torch.compiler.is_compiling() or is_tracing():
        with torch.no_grad():
            torch.ops.corehooks.master_copy_(params, masters)
    else:
        _master_copy(params, masters)


def backend(device: torch.device | str = "cpu") -> str:
    """What runs on `device`.

    That is "cuda", "cpu-avx512", "cpu-avx2", "cpu-portable", or "reference" for plain torch.
    """
    return _native.backend_for(torch.device(device)).name


def _as_list(name: str, tensors: Iterable[Tensor]) -> list[Tensor]:
    if isinstance(tensors, Tensor):
        raise TypeError(f"{name} must be a list of tensors. Put a single tensor in brackets.")
    return list(tensors)


def _ema_update(averages: list[Tensor], sources: list[Tensor], decay: float) -> None:
    # 1 - decay is formed in double: in fp32 it is 1.3% off at a decay of 0.999999.
    Pass(AVERAGE, [sources, averages], same_bits=True).run(weights=[1 - decay])


def _master_copy(params: list[Tensor], masters: list[Tensor]) -> None:
    Pass(COPY, [masters, params]).run()


# The kernels go around torch's dispatcher. These forms show a tracer what is read and written.
_library = torch.library.Library("corehooks", "FRAGMENT")  # type: ignore[no-untyped-call]
for _schema, _function in (
    ("ema_update_(Tensor(a!)[] averages, Tensor[] sources, float decay) -> ()", _ema_update),
    ("master_copy_(Tensor(a!)[] params, Tensor[] masters) -> ()", _master_copy),
):
    _name = _library.define(_schema)  # type: ignore[no-untyped-call]
    _library.impl(_name, _function, "CompositeExplicitAutograd")  # type: ignore[no-untyped-call]
    _library.impl(_name, lambda *arguments: None, "Meta")  # type: ignore[no-untyped-call]
