"""Low-precision batches, and the copy from master weights."""

from __future__ import annotations

import contextlib
import dataclasses
import warnings
from collections.abc import Iterable, Mapping, MutableMapping
from typing import Any

import torch
from torch import Tensor, nn

from corehooks._torch.dtypes import dtype_named
from corehooks._torch.module_utils import unwrap
from corehooks._torch.optimizers import foreign_pairs, leaf_optimizers
from corehooks._torch.tensors import local
from corehooks.callbacks import _priorities
from corehooks.core import _checks
from corehooks.ops import master_copy_


def _as_dtype(value: object) -> torch.dtype | None:
    if isinstance(value, torch.dtype):
        return value if value.is_floating_point else None
    with contextlib.suppress(ValueError):
        return dtype_named("dtype", value, ("bfloat16", "float16", "float32"))
    return None


class LowPrecisionCallback:
    """Casts a batch's floating-point tensors in place, and copies masters into the parameters.

    The masters are those in an optimizer's `param_groups_master`; a `MasterWeightOptimizer` writes
    its own back. With fp32 this does nothing.

    Args:
        update_iter: Copy the masters after every so many optimizer steps.
        dtype: By default `model.precision`, or else the dtype of the parameters.
        exclude: Keys or indices of the batch to leave alone: bf16 makes a timestep of 999 1000.
    """

    needed_hooks = ("on_training_step_start", "on_before_zero_grad")
    _has_checked = False
    _keys: frozenset[object] = frozenset()  # Those of the first batch, at any depth.

    def __init__(
        self,
        update_iter: int = 1,
        dtype: torch.dtype | str | None = None,
        *,
        exclude: str | Iterable[str | int] = (),
    ) -> None:
        self._update_iter = _checks.count("update_iter", update_iter)
        self._given = _as_dtype(dtype)
        if dtype is not None and self._given is None:
            raise ValueError(f"dtype must be one like torch.bfloat16 or 'bf16', not {dtype!r}.")
        self._dtype = self._given
        self._exclude = {exclude} if isinstance(exclude, str) else set(exclude)
        self._behind: Any = None  # The optimizer whose masters are ahead of the parameters.
        self.priority: dict[str, float] = {
            "on_training_step_start": _priorities.BATCH_CAST,
            "on_validation_step_start": _priorities.BATCH_CAST,
            "on_before_zero_grad": _priorities.MASTER_COPY,
            "on_train_end": _priorities.MASTER_COPY,
        }

    def on_train_start(self, model: nn.Module, iteration: int = 0) -> None:
        self._dtype = self._given

    def on_training_step_start(self, model: nn.Module, data: Any, iteration: int = 0) -> None:
        if not self._is_low(model):
            return
        if self._cast(data, top=True) is not data:
            raise TypeError(
                f"The batch is a {type(data).__name__}, which cannot be cast in place. "
                "Have the loader give a dict or a list."
            )
        if not self._has_checked and (unknown := self._exclude - self._keys):
            hint = _checks.nearest(str(next(iter(unknown))), map(str, self._keys))
            warnings.warn(
                f"exclude has {sorted(unknown, key=str)}, which the batch lacks.{hint}",
                stacklevel=1,
            )
        self._has_checked = True

    def on_validation_step_start(self, model: nn.Module, data: Any, iteration: int = 0) -> None:
        self.on_training_step_start(model, data, iteration)

    def on_before_zero_grad(
        self, model: nn.Module, optimizer: Any, scheduler: Any, iteration: int = 0
    ) -> None:
        if self._is_low(model):
            self._behind = optimizer
            if (iteration + 1) % self._update_iter == 0:
                self._copy_masters()

    def on_train_end(self, model: nn.Module, iteration: int = 0) -> None:
        self._copy_masters()

    def _copy_masters(self) -> None:
        optimizer, self._behind = self._behind, None
        pairs = [pair for leaf in leaf_optimizers(optimizer) for pair in foreign_pairs(leaf)]
        if pairs:
            master_copy_([local(p) for p, _ in pairs], [local(master) for _, master in pairs])

    def _is_low(self, model: nn.Module) -> bool:
        if self._dtype is None:
            model = unwrap(model)
            dtypes = (each.dtype for each in model.parameters() if each.is_floating_point())
            self._dtype = _as_dtype(getattr(model, "precision", None)) or next(
                dtypes, torch.float32
            )
        return self._dtype.itemsize < 4

    def _cast(self, value: Any, top: bool = False) -> Any:
        """Casts the floating-point tensors in a value, in place where that is possible."""
        if isinstance(value, Tensor):
            return value.to(self._dtype) if value.is_floating_point() else value
        if isinstance(value, Mapping):
            parts = dict(value)
        elif isinstance(value, list | tuple):
            parts = dict(enumerate(value))
        elif dataclasses.is_dataclass(value):
            parts = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
        else:
            parts = dict(getattr(value, "__dict__", {})) if top else {}
        if not self._has_checked:
            self._keys = self._keys.union(parts)
        cast = {key: self._cast(part) for key, part in parts.items() if key not in self._exclude}
        changes = {key: part for key, part in cast.items() if part is not parts[key]}
        if not changes:
            return value
        if isinstance(value, MutableMapping | list):
            for key, part in changes.items():
                value[key] = part
        elif isinstance(value, tuple):
            return getattr(value, "_make", type(value))((parts | changes).values())
        elif isinstance(value, Mapping):
            return parts | changes
        elif dataclasses.is_dataclass(value) and value.__dataclass_params__.frozen:  # type: ignore[union-attr]
            return dataclasses.replace(value, **changes)  # type: ignore[type-var]
        else:
            for key, part in changes.items():
                setattr(value, key, part)
        return value
