"""Unwrapping, naming and resharding of modules."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable, Mapping
from operator import itemgetter
from typing import Any, TypeAlias

from torch import Tensor, nn

# The children under which torch.compile and activation checkpointing keep what they wrap.
_WRAPPED_CHILDREN = ("_orig_mod", "_checkpoint_wrapped_module")
_PARALLEL = (nn.parallel.DistributedDataParallel, nn.DataParallel)
# torch.compile gives a module for a module, but its annotations call that a function.
Model: TypeAlias = nn.Module | Callable[..., Any]


def _wrapped_child(module: nn.Module) -> nn.Module | None:
    if isinstance(module, _PARALLEL):
        return module._modules["module"]
    for key in _WRAPPED_CHILDREN:
        if key in module._modules:
            return module._modules[key]
    return None


def unwrap(model: nn.Module) -> nn.Module:
    """The user's own module, without DDP, torch.compile or activation checkpointing around it."""
    while (child := _wrapped_child(model)) is not None:
        model = child
    return model


def ddp_wrapper(model: nn.Module) -> nn.parallel.DistributedDataParallel | None:
    """The DDP around the model, also where torch.compile is around that."""
    part: nn.Module | None = model
    while part is not None and not isinstance(part, nn.parallel.DistributedDataParallel):
        part = _wrapped_child(part)
    return part


def named_modules(model: nn.Module) -> list[tuple[str, nn.Module]]:
    """Every module with the prefix that its tensors would have if nothing were wrapped.

    A module that is used in two places comes twice.
    """
    found = [("", model)]
    _add_children(model, "", found)
    return found


def _add_children(module: nn.Module, prefix: str, found: list[tuple[str, nn.Module]]) -> None:
    wrapped = _wrapped_child(module)
    for name, child in module._modules.items():
        if child is not None:
            found.append((own := prefix if child is wrapped else f"{prefix}{name}.", child))
            if len(child._modules):
                _add_children(child, own, found)


def plain_name(model: nn.Module, key: str) -> str:
    """A key of the model's state dict, without the parts that wrappers of submodules add."""
    *path, last = key.split(".")
    kept, module = [], model
    for part in path:
        # Some wrappers take their part out of the key by themselves.
        while part not in module._modules and (inner := _wrapped_child(module)) is not None:
            module = inner
        child = module._modules.get(part)
        if child is None or child is not _wrapped_child(module):
            kept.append(part)
        module = module if child is None else child
    return ".".join([*kept, last])


def check_is_module(model: object) -> nn.Module:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not a {type(model).__name__}.")
    return model


def check_model(model: object) -> nn.Module:
    _refuse_fsdp1(named_modules(module := check_is_module(model)))
    return module


def fsdp_modules(model: nn.Module) -> list[nn.Module]:
    return _of_fsdps_class("FSDPModule", named_modules(model))


def reshard(model: nn.Module) -> None:
    """Makes the shards the registered parameters again. This is no collective.

    After a forward with no backward, FSDP2 leaves gathered copies in their place.
    """
    reshard_each(fsdp_modules(model))


def reshard_each(modules: list[nn.Module]) -> None:
    for module in modules:
        module.reshard()  # type: ignore[operator]


def resharded_modules(model: object) -> list[tuple[str, nn.Module]]:
    """`check_model`, `reshard` and `named_modules`, in one walk."""
    _refuse_fsdp1(modules := named_modules(check_is_module(model)))
    reshard_each(_of_fsdps_class("FSDPModule", modules))
    return modules


def _refuse_fsdp1(modules: list[tuple[str, nn.Module]]) -> None:
    if _of_fsdps_class("FullyShardedDataParallel", modules):
        raise TypeError(
            "FullyShardedDataParallel (FSDP1) is not supported, because it hides parameters in "
            "flat buffers. Shard the model with torch.distributed.fsdp.fully_shard (FSDP2)."
        )


def _of_fsdps_class(name: str, modules: list[tuple[str, nn.Module]]) -> list[nn.Module]:
    if not (fsdp := sys.modules.get("torch.distributed.fsdp")):
        return []
    kinds = set(map(type, map(itemgetter(1), modules)))
    kinds = {kind for kind in kinds if issubclass(kind, getattr(fsdp, name))}
    return [module for _, module in modules if type(module) in kinds] if kinds else []


def live_tensors(model: nn.Module) -> dict[str, Tensor]:
    """The parameters and buffers, sharded if they are, by their names without wrappers.

    It does not call `state_dict`, which a model may have rename, gather or copy its tensors.
    """
    reshard(model)
    return {
        prefix + name: tensor
        for prefix, module in named_modules(model)
        for name, tensor in (*module._parameters.items(), *module._buffers.items())
        if tensor is not None
    }


def own_state(model: nn.Module) -> dict[str, Any]:
    """The model's state dict, with the tensors themselves if its `state_dict` can give those."""
    try:
        inspect.signature(model.state_dict).bind(keep_vars=True)
    except TypeError:  # Such as cosmos-predict2's, which takes no argument.
        return model.state_dict()
    return model.state_dict(keep_vars=True)


def plain_state(model: nn.Module) -> dict[str, Any]:
    """What the model stores, under the names that it has without wrappers."""
    reshard(model)
    return {plain_name(model, key): value for key, value in own_state(model).items()}


def first_names(state: Mapping[str, Any]) -> dict[str, str]:
    """Each name of a `plain_state`, with the first name of the same tensor."""
    first: dict[int, str] = {}
    return {name: first.setdefault(id(value), name) for name, value in state.items()}


def without_wrappers(key: str) -> str:
    """Removes the wrappers' names from a key of a file whose model is not at hand."""
    return ".".join(part for part in key.split(".") if part not in _WRAPPED_CHILDREN)
