"""A second network like the model, which never calls into the model."""

from __future__ import annotations

import copy
import functools
import inspect
from collections.abc import Iterator
from contextlib import suppress
from types import FunctionType, MethodType
from typing import Any

from torch import nn

from corehooks._torch import module_utils
from corehooks._torch.tensors import is_dtensor


def copy_without_weights(model: nn.Module) -> nn.Module:
    """A deep copy whose parameters are views of the model's, until a Teacher links them."""
    if module_utils.fsdp_modules(model) or any(map(is_dtensor, model.parameters())):
        raise TypeError(
            "A sharded model cannot be copied. Build and shard a second one, and pass it as into=."
        )
    memo: dict[int, Any] = {id(p): nn.Parameter(p.detach(), False) for p in model.parameters()}
    try:
        network = copy.deepcopy(model, memo)
    except (TypeError, RuntimeError, AttributeError) as error:
        raise TypeError(
            f"The model cannot be copied ({error}). Build a second one, and pass it as into=."
        ) from error
    # deepcopy shares functions, so a compiled method would still be the model's.
    for _, module in module_utils.named_modules(network):
        for name, value in vars(module).items():
            method = value
            while _is_from_torch_compile(method):
                method = method.__wrapped__
            if inspect.ismethod(method) and id(method.__self__) in memo:
                vars(module)[name] = MethodType(method.__func__, memo[id(method.__self__)])
    return network


def refuse_calls_into(model: nn.Module, network: nn.Module) -> None:
    """Raises if an attribute of the network is a function that would run the model."""
    own = {*map(id, network.modules()), *map(id, network.parameters())}  # Or frozen, and shared.
    live = {*map(id, model.modules()), *map(id, model.parameters())} - own
    for prefix, module in module_utils.named_modules(network):
        for name, value in vars(module).items():
            if not live.isdisjoint(map(id, _reached_by(value, set()))):
                raise TypeError(
                    f"{prefix}{name} is a function that is bound to the live model, so a copy "
                    "would run the model's weights. Build a second network, and pass it as into=."
                )


def refuse_merging(network: nn.Module) -> None:
    """Keeps peft from merging adapters into base weights whose memory is the live model's."""
    for layer in network.modules():
        if "merged_adapters" in vars(layer) and hasattr(type(layer), "merge"):
            vars(layer)["merge"] = _RefusedMerge(layer)


class _RefusedMerge:
    def __init__(self, layer: nn.Module) -> None:
        self._layer = layer

    def __call__(self, *arguments: Any, **options: Any) -> None:
        raise RuntimeError(
            "ema.module() shares its frozen weights with the model, so merging an adapter would "
            "change that too. Merge a copy: copy.deepcopy(ema.module()).merge_and_unload()."
        )

    def __reduce__(self) -> tuple[Any, ...]:
        # A copy of the network has weights of its own, and gets the layer's method back.
        return functools.partial, (getattr(type(self._layer), "merge"), self._layer)  # noqa: B009


def _is_from_torch_compile(value: object) -> bool:
    """Whether torch.compile made the function.

    It goes by the module, since `functools.wraps` hands the marks on to other wrappers.
    """
    home = value.__globals__.get("__name__", "") if isinstance(value, FunctionType) else ""
    return home.startswith("torch._dynamo.") and hasattr(value, "__wrapped__")


def _reached_by(function: object, seen: set[int]) -> Iterator[object]:
    parts: list[object] = []
    if isinstance(function, MethodType):
        parts = [function.__self__, function.__func__]
    elif isinstance(function, functools.partial):
        parts = [function.func, *function.args, *function.keywords.values()]
    elif isinstance(function, FunctionType):
        parts = [*(function.__defaults__ or ())]
        for cell in function.__closure__ or ():
            with suppress(ValueError):  # It is empty.
                parts.append(cell.cell_contents)
    for part in parts:
        if id(part) not in seen:
            seen.add(id(part))
            yield part
            yield from _reached_by(part, seen)
