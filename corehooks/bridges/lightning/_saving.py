"""Puts the averages into the `state_dict` of a Lightning checkpoint."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from typing import Any

from torch import Tensor, nn

from corehooks._torch import module_utils
from corehooks._torch.tensors import address, local, sharded_like
from corehooks.bridges._wrapping import wrap
from corehooks.run._protocols import Average


def swap_during_the_save(
    trainer: Any, model: nn.Module, averages: Sequence[Average], save: ExitStack
) -> None:
    """Has the model hold the averages from the moment Lightning reads it, until `save` closes.

    Hooks that rebuild the checkpoint's `state_dict`, as ModelPruning's does, then see them too.
    """
    strategy = trainer.strategy
    # Now, as an optimizer may read the weights or take an empty step to make its state.
    states = {id(each): strategy.optimizer_state(each) for each in trainer.optimizers}
    wrap(save, strategy, "optimizer_state", lambda _, optimizer: states[id(optimizer)])

    # Not at once, as a second bridge may still have to gather its own state.
    def swap_and_read(read: Callable[[], Any]) -> Any:
        once.close()
        for average in averages:
            save.enter_context(average.swapped(model))
        return read()

    wrap(
        once := save.enter_context(ExitStack()),
        strategy,
        "lightning_module_state_dict",
        swap_and_read,
    )


def replace_weights(
    saved: dict[str, Any], now: Mapping[str, Any], swapped: Mapping[str, Tensor], model: nn.Module
) -> None:
    """Has a checkpoint's state dict keep the values that the swapped tensors have now.

    This is for a save outside of `fit`, which no swap can be put around.
    """
    changing = set(map(_storage_of, swapped.values())) - {0}
    others = set(map(_storage_of, module_utils.live_tensors(model).values())) - changing
    copies: dict[object, Tensor] = {}  # Tied weights stay tied.
    for key in saved.keys() & now.keys():
        if (storage := _storage_of(value := now[key])) in changing:
            shard = local(value)
            view = address(shard), shard.shape, shard.stride(), shard.dtype
            if view not in copies:
                copies[view] = sharded_like(shard.to("cpu", copy=True), value)
            saved[key] = copies[view]
        elif not storage or storage not in others:  # A copy already, as a gathered tensor is.
            saved[key] = value


def _storage_of(value: Any) -> int:
    """The address of the memory that a tensor is a view of, or 0 if it has none."""
    has_memory = isinstance(value, Tensor) and address(local(value))
    return local(value).untyped_storage().data_ptr() if has_memory else 0
