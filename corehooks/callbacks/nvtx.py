"""NVTX ranges, for Nsight Systems."""

from __future__ import annotations

import functools
from collections.abc import Callable
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import torch

from corehooks.callbacks import _priorities
from corehooks.core import _checks


@functools.cache
def _push_and_pop() -> tuple[Callable[[str], object], Callable[[], object]]:
    if torch.version.cuda is not None:
        return torch.cuda.nvtx.range_push, torch.cuda.nvtx.range_pop
    if find_spec("nvtx") is not None:  # torch's own raises in a CPU build.
        nvtx = import_module("nvtx")
        return nvtx.push_range, nvtx.pop_range
    return lambda name: None, lambda: None


class NVTXCallback:
    """Marks `dataloading`, `forward`, `backward` and `optimizer_step`, without other callbacks.

    With `synchronize`, a range waits for the GPU at both ends, and so spans its work there. A CPU
    build of torch needs the `nvtx` package to emit anything.
    """

    optional_hooks = (
        *("on_before_dataloading", "on_before_forward", "on_before_backward", "on_error"),
        *("on_after_dataloading", "on_after_forward", "on_after_backward"),
    )

    def __init__(self, synchronize: bool = False) -> None:
        self._synchronize = _checks.flag("synchronize", synchronize)
        self._is_open = False
        opening = ("dataloading", "forward", "backward", "optimizer_step")
        closing = (
            "after_dataloading",
            "after_forward",
            "after_backward",
            "before_zero_grad",
            "error",
        )
        self.priority: dict[str, float] = {
            **{f"on_before_{name}": _priorities.LAST for name in opening},
            **{f"on_{name}": _priorities.FIRST for name in (*closing, "training_step_end")},
        }

    def on_before_dataloading(self, *arguments: Any, **keywords: Any) -> None:
        self._open("dataloading")

    def on_before_forward(self, *arguments: Any, **keywords: Any) -> None:
        self._open("forward")

    def on_before_backward(self, *arguments: Any, **keywords: Any) -> None:
        self._open("backward")

    def on_before_optimizer_step(self, *arguments: Any, **keywords: Any) -> None:
        self._open("optimizer_step")

    def _open(self, name: str) -> None:
        self._close()  # The loop may have skipped the hook that ends the last one.
        self._wait()
        _push_and_pop()[0](name)
        self._is_open = True

    def _close(self, *arguments: Any, **keywords: Any) -> None:
        if self._is_open:
            try:
                self._wait()
            finally:
                self._is_open = False
                _push_and_pop()[1]()

    on_after_dataloading = on_after_forward = on_after_backward = on_before_zero_grad = _close
    on_training_step_end = on_error = on_app_end = _close

    def _wait(self) -> None:
        if self._synchronize and torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
            torch.cuda.synchronize()
