"""Loads the kernel libraries, and decides what runs on each device."""

from __future__ import annotations

import functools
import json
import os
import warnings
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import torch

from corehooks._torch.tensors import is_tracing
from corehooks.core import _checks
from corehooks.ops import _self_check

_FOLDER = Path(__file__).parent
# Without the last three, pip would keep this install, reuse its cached wheel, or replace torch.
_REINSTALL = "pip install --no-build-isolation --force-reinstall --no-cache-dir --no-deps ."
_REBUILD = {
    "cpu": "Install a C++ compiler, Python's headers (python3-dev), ninja and setuptools>=77. "
    f"Then run '{_REINSTALL}' in a clone of corehooks, or with its URL for the dot.",
    "cuda": f"Install ninja and setuptools>=77. Then run 'COREHOOKS_CUDA=1 {_REINSTALL}' in a "
    "clone of corehooks, or with its URL for the dot.",
}
_CHOICES = ("reference", "foreach", "cpu-portable", "cpu-avx2")
_INSTRUCTION_SETS = ("avx512", "avx2", "portable")  # The widest first.
_warned: set[str] = set()
_backends: dict[tuple[str, torch.device], Backend] = {}


class FallbackWarning(UserWarning):
    """Plain torch operations run in place of a fused kernel: as right, but slower."""


class Backend(NamedTuple):
    name: str = "reference"
    launcher: object = None
    problem: str | None = None
    """Why there is no launcher, and the fix. None if the user asked for none."""


def warn_fallback(reason: str | None) -> None:
    if reason and reason not in _warned:
        warnings.warn(f"corehooks is using slower plain torch: {reason}", FallbackWarning, 2)
        _warned.add(reason)


def forced_backend() -> str:
    if forced := os.environ.get("COREHOOKS_BACKEND", ""):
        _checks.choice("COREHOOKS_BACKEND", forced, _CHOICES)
    return forced


def build_record() -> dict[str, Any]:
    path = _FOLDER / "_build.json"
    return json.loads(path.read_text(encoding="utf-8")) if path.exists() else {}


@functools.cache
def library(kind: str) -> ModuleType | str:
    """The "cpu" or "cuda" library, or why it is not to be had."""
    if kind == "cuda" and isinstance(problem := library("cpu"), str):
        return f"it needs the CPU library, and {problem}"  # That one reads the tensors.
    if find_spec(name := f"corehooks.ops._{kind}") is None:
        reason = build_record().get("not_built", {}).get(kind)
        if reason is None and (_FOLDER.parents[1] / "csrc").is_dir():
            reason = (
                f"Python imported the sources in {_FOLDER.parents[1]}. To use an installed "
                "corehooks, run from another folder. To use these, run "
                "'python setup.py build_ext --inplace' there"
            )
        return f"the {kind.upper()} library was not built: {reason or 'no build has run'}."
    try:
        return import_module(name)
    except ImportError as error:
        return f"the {kind.upper()} library did not load: {error}."


def engine() -> ModuleType | None:
    """The module of csrc/engine, if it is there and wanted. A tracer would not see its work."""
    if forced_backend() == "reference" or is_tracing():
        return None
    found = library("cpu")
    return None if isinstance(found, str) else found


def backend_for(device: torch.device) -> Backend:
    """What runs on a device. The first call checks the kernels there."""
    forced = forced_backend()
    if is_tracing() or forced in ("reference", "foreach"):
        return Backend()
    if device.type == "cuda" and device.index is None and torch.cuda.is_available():
        device = torch.device("cuda", torch.cuda.current_device())
    if (forced, device) not in _backends:
        backend = _available_backend(
            device, widest=forced.removeprefix("cpu-") or _INSTRUCTION_SETS[0]
        )
        try:
            fault = backend.launcher and _self_check.fault(engine(), backend.launcher, device)
        except _self_check.NotNowError:  # That is no fault of the kernels. The next call checks.
            return backend
        if fault:
            backend = Backend(problem=f"the {backend.name} kernels failed on {device}: {fault}")
        _backends[forced, device] = backend
    return _backends[forced, device]


def _available_backend(device: torch.device, *, widest: str) -> Backend:
    kind = "ROCm" if device.type == "cuda" and torch.version.hip else device.type
    if kind not in _REBUILD:
        fix = "Set COREHOOKS_BACKEND=foreach to accept that."
        return Backend(problem=f"there is no kernel for {kind} tensors. {fix}")
    if isinstance(found := library(kind), str):
        return Backend(problem=f"{found} {_REBUILD[kind]}")
    if kind == "cpu":
        allowed = _INSTRUCTION_SETS[_INSTRUCTION_SETS.index(widest) :]
        name = next(name for name in allowed if getattr(found, name))
        return Backend(f"cpu-{name}", getattr(found, name))
    if not torch.cuda.is_available():
        return Backend(problem="torch sees no GPU. Check the driver and CUDA_VISIBLE_DEVICES.")
    return Backend("cuda", found.launcher)
