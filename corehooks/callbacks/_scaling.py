"""What callbacks need to know of a GradScaler, without waiting for the GPU."""

from __future__ import annotations

from typing import Any

from torch import Tensor


def scale_of(scaler: Any) -> Tensor | None:
    """None if it does not scale. `get_scale` would wait."""
    if scaler is None or not scaler.is_enabled():
        return None
    scale: Tensor | None = scaler._get_scale_async()
    return scale


def is_unscaled(scaler: Any, optimizer: Any) -> bool:
    """The scaler has no public way to ask."""
    state = scaler._per_optimizer_states.get(id(optimizer))
    return state is not None and state["stage"].name == "UNSCALED"
