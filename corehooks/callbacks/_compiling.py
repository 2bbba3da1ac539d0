"""What becomes of a module that a user's function returns."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import nn

from corehooks._torch.module_utils import unwrap

# Hosts call these in place of the model itself.
_STEP_METHODS = ("training_step", "validation_step", "test_step", "predict_step")


class Compiler:
    """Makes `torch.compile` work as a hook. The loop holds the model, so that is changed."""

    def __init__(self, *, steps_only: bool = False) -> None:
        self._steps_only = steps_only
        self._replaced: list[tuple[nn.Module, str, Any]] = []

    def take_result(self, hook: str, model: Any, result: object) -> None:
        if not (isinstance(result, nn.Module) and isinstance(model, nn.Module)) or result is model:
            return
        if not any(part is unwrap(model) for part in result.modules()):
            return  # Such as the part whose eval() a lambda has called.
        compile_function = getattr(result, "dynamo_ctx", None)
        if compile_function is None or unwrap(result) is not unwrap(model):
            raise TypeError(
                f"The function for {hook} returned a {type(result).__name__} around the model, "
                "which would not be trained. Wrap the model before training, or change it in place."
            )
        self.undo()
        for name in _STEP_METHODS:
            if callable(method := getattr(model, name, None)):
                self._replace(model, name, compile_function(method))
        # Module.compile() uses this slot too, but leaves torch's own classes uncompiled.
        if not self._steps_only:
            self._replace(model, "_compiled_call_impl", compile_function(_caller(model)))

    def undo(self) -> None:
        """Removes the compiled methods, which would keep the model from being pickled or copied."""
        while self._replaced:
            model, name, earlier = self._replaced.pop()
            delattr(model, name)
            if earlier is not None:
                setattr(model, name, earlier)

    def _replace(self, model: nn.Module, name: str, function: Callable[..., Any]) -> None:
        self._replaced.append((model, name, vars(model).get(name)))
        setattr(model, name, function)


def _caller(model: nn.Module) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        return model._call_impl(*args, **kwargs)  # type: ignore[no-untyped-call]

    return call
