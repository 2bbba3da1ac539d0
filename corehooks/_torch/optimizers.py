"""Finds the optimizers in a container, and the fp32 master weights that they keep."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, TypeGuard

import torch
from torch import Tensor
from torch.optim import Optimizer

Pairs = Sequence[tuple[Tensor, Tensor]]
"""(parameter, master)"""


class OptimizerInterface(Optimizer):
    """What averages, loops and other optimizers may ask of a corehooks optimizer."""

    is_constructed = False
    """False for Lightning's wrapper, which subclasses the optimizer's class and only forwards."""

    def master_pairs(self) -> Pairs:
        """Each parameter that has a master weight, with that master weight."""
        raise NotImplementedError

    def algorithm(self) -> str:
        """The algorithm's name. Optimizers with the same name can load each other's state."""
        raise NotImplementedError

    def model_parameters(self) -> list[Tensor]:
        """The parameters that the optimizer trains: the model's own tensors, never the masters."""
        raise NotImplementedError

    def parts(self) -> Sequence[Optimizer]:
        """The optimizers in a `CombinedOptimizer`. Any other optimizer is its own only part."""
        return [self]

    def become_part(self, index: int) -> None:
        """Tells the optimizer its place in a `CombinedOptimizer`."""
        raise NotImplementedError

    def norm_options(self) -> dict[str, Any]:
        """The options that are set and need the gradients' norm, such as `max_grad_norm`."""
        return {}


def is_ours(optimizer: object) -> TypeGuard[OptimizerInterface]:
    """Whether the optimizer is a corehooks optimizer, and no wrapper around one."""
    return isinstance(optimizer, OptimizerInterface) and optimizer.is_constructed


def scale_of(scaler: Any) -> Tensor | None:
    """A GradScaler's scale, or None if it does not scale. `get_scale` would wait for the GPU."""
    if scaler is None or not scaler.is_enabled():
        return None
    scale: Tensor | None = scaler._get_scale_async()
    return scale


def is_unscaled(scaler: Any, optimizer: Any) -> bool:
    """Whether `unscale_` was called in this step. The scaler has no public way to ask."""
    state = scaler._per_optimizer_states.get(id(optimizer))
    return state is not None and state["stage"].name == "UNSCALED"


def leaf_optimizers(optimizer: Any) -> Iterator[Any]:
    """The optimizer itself, or the optimizers in a container or behind a trainer's wrapper."""
    if is_ours(optimizer):
        inner = []
    elif isinstance(optimizer, list | tuple):
        inner = list(optimizer)
    elif callable(getattr(optimizer, "items", None)):  # A dict, or Cosmos's PhaseOptimizer.
        inner = [each for _, each in optimizer.items()]
    else:
        # In this order, as Megatron's chain has an `optimizer` that asserts.
        names = ("chained_optimizers", "optimizers", "optimizer")
        found = (getattr(optimizer, name, None) for name in names)
        inner = list(itertools.islice((each for each in found if each is not None), 1))
    for each in inner:
        yield from leaf_optimizers(each)
    if not inner and optimizer is not None:
        yield optimizer


def fusing_optimizer(optimizer: Any) -> Any:
    """The corehooks optimizer behind any wrapper, if that is the only optimizer there.

    Otherwise None.
    """
    leaves = list(leaf_optimizers(optimizer))
    return leaves[0] if len(leaves) == 1 and is_ours(leaves[0]) else None


def inner_optimizers(optimizer: Any) -> Iterator[Any]:
    """The leaf optimizers, with the parts of a `CombinedOptimizer` in its place."""
    for leaf in leaf_optimizers(optimizer):
        yield from leaf.parts() if is_ours(leaf) else [leaf]


def parameters_of(optimizer: Any) -> list[Tensor]:
    """The tensors that an optimizer trains. For a corehooks optimizer, never the masters."""
    if is_ours(optimizer):
        return list(optimizer.model_parameters())
    groups = getattr(optimizer, "param_groups", ())
    return [parameter for group in groups for parameter in group.get("params", ())]


def foreign_pairs(optimizer: Any) -> list[tuple[Tensor, Tensor]]:
    """(parameter, master) from `param_groups_master`, as Cosmos's and apex's FusedAdam have it.

    It is None until the first step. Transformer Engine and Megatron have no such attribute, and
    write their parameters themselves.
    """
    groups = getattr(optimizer, "param_groups_master", None)
    if not groups or not getattr(optimizer, "master_weights", True):
        return []
    # apex steps bf16 parameters directly, and leaves their masters as they were at the start.
    apex = any(cls.__module__.partition(".")[0] == "apex" for cls in type(optimizer).__mro__)
    return [
        (parameter, master)
        for group, master_group in zip(optimizer.param_groups, groups, strict=False)
        for parameter, master in zip(group["params"], master_group["params"], strict=True)
        if master is not None
        and master is not parameter
        and master.dtype == torch.float32
        and (not apex or parameter.dtype == torch.float16)
    ]


def master_pairs(optimizer: Any) -> Pairs:
    """Every (parameter, master) whose master is current after a step."""
    if optimizer is None:
        return ()
    found = [
        leaf.master_pairs() if is_ours(leaf) else foreign_pairs(leaf)
        for leaf in leaf_optimizers(optimizer)
    ]
    return found[0] if len(found) == 1 else [pair for pairs in found for pair in pairs]


def own_master_pairs(optimizer: Any) -> Pairs:
    """The pairs of parameter and master weight of corehooks optimizers alone.

    Another's masters may be ahead of their parameters.
    """
    return master_pairs(list(filter(is_ours, inner_optimizers(optimizer))))


WITH_MASTERS = " with masters"


def kind_of(optimizer: Any) -> str:
    """The name of an optimizer's kind. Optimizers of one kind can load each other's state."""
    if is_ours(optimizer):
        return f"{optimizer.algorithm()}{WITH_MASTERS}"
    return type(optimizer).__name__


def optimized_names(optimizer: Any, model: Mapping[str, Any]) -> list[list[str]]:
    """The parameter names of each group, which are saved as the state goes by position."""
    names = {id(value): name for name, value in model.items()}
    # A MasterWeightOptimizer's groups hold masters in the places of the parameters.
    pairs = master_pairs(optimizer)
    names |= {id(master): names[id(param)] for param, master in pairs if id(param) in names}
    return [
        [names.get(id(t)) or f"a tensor of shape {tuple(t.shape)}" for t in group.get("params", ())]
        for group in optimizer.param_groups
    ]


def keep_settings_on_their_devices(saved: dict[str, Any], live: Mapping[str, Any]) -> None:
    """Moves the tensors of a saved group, such as `lr`, to where the live group has them.

    A checkpoint is read into CPU memory, and a rate that was left there would make each step wait.
    """
    for name, value in saved.items():
        if isinstance(value, Tensor) and isinstance(live.get(name), Tensor):
            saved[name] = value.to(live[name].device)


def has_train_and_eval(optimizer: Any) -> bool:
    """Whether the optimizer has `train()` and `eval()`, as a schedule-free optimizer does.

    Such an optimizer keeps other weights in the model for evaluation than for training.
    """
    return all(callable(getattr(optimizer, name, None)) for name in ("train", "eval"))


def set_optimizer_to_eval_mode(optimizer: Any) -> list[Any]:
    """Calls `eval()` on the schedule-free optimizers that are in train mode, and returns them."""
    with_modes = filter(has_train_and_eval, inner_optimizers(optimizer))
    training = [each for each in with_modes if each.param_groups[0].get("train_mode", True)]
    for each in training:
        each.eval()
    return training


@contextmanager
def optimizer_in_eval_mode(optimizer: Any) -> Iterator[None]:
    """A block in which schedule-free optimizers are in eval mode."""
    were_training = set_optimizer_to_eval_mode(optimizer)
    try:
        yield
    finally:
        for each in were_training:
            each.train()


def refuse_spikes_behind(clip: str, optimizer: Any, fix: str) -> None:
    """Raises if the optimizer looks for spikes in norms that someone else has clipped."""
    for leaf in filter(is_ours, leaf_optimizers(optimizer)):
        if "skip_spikes" in leaf.norm_options():
            raise ValueError(
                f"{clip} clips the gradients first, so skip_spikes would never see a spike. {fix}, "
                f"and clip with {type(leaf).__name__}(max_grad_norm=...)."
            )


def is_deepspeeds(optimizer: Any) -> bool:
    """Whether the optimizer is one of DeepSpeed's wrappers.

    Its wrappers hold the gradients and the masters in flat partitions of their own.
    """
    return type(optimizer).__module__.startswith("deepspeed.") and hasattr(optimizer, "optimizer")


def refresh_foreign_masters(optimizer: Any) -> None:
    """Copies the parameters into the master weights of another library's optimizer."""
    if is_deepspeeds(optimizer) and hasattr(optimizer, "refresh_fp32_params"):
        optimizer.refresh_fp32_params()


def restore_dtypes(live: dict[str, Any], saved: Mapping[str, Any]) -> None:
    """Undoes the cast of one parameter's state that torch's `load_state_dict` has made."""
    for name, value in saved.items():
        loaded = live.get(name)
        if isinstance(value, Tensor) and isinstance(loaded, Tensor) and loaded.dtype != value.dtype:
            live[name] = value.to(loaded.device)
