"""Loads the kernel libraries, and decides what runs on each device."""

from __future__ import annotations

import functools
import importlib
import json
import os
import sys
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType

import torch
from torch import Tensor

from corehooks import _checks
from corehooks.ops._reference import Reference

# These numbers and the table's columns are mirrored in csrc/job.h.
MAX_AVERAGES = 4
DTYPE_CODES = {None: 0, torch.float32: 1, torch.bfloat16: 2, torch.float16: 3}

LIBRARIES = {"cpu": "CPU", "cuda": "CUDA", "fingerprint": "fingerprint"}

_FINGERPRINT = "corehooks.ops._fingerprint"
_FOLDER = Path(__file__).parent
_REBUILD = {
    "cpu": "Install a C++ compiler, then corehooks with 'pip install --no-build-isolation'.",
    "cuda": "Reinstall corehooks with 'COREHOOKS_CUDA=1 pip install --no-build-isolation', with "
    "nvcc on the PATH and TORCH_CUDA_ARCH_LIST unset or naming this card.",
}
_warned: set[str] = set()


class FallbackWarning(UserWarning):
    """Plain torch operations run in place of a fused kernel: as right, but slower."""


def warn_fallback(reason: str, slower: str = "plain-torch reference") -> None:
    if reason not in _warned:
        warnings.warn(
            f"corehooks is using its slower {slower}: {reason}", FallbackWarning, stacklevel=2
        )
        _warned.add(reason)


@dataclass(frozen=True)
class Kernels:
    """The native kernels for one device."""

    name: str
    anchor: Tensor  # An empty tensor that tells the dispatcher the device.

    def sweep(
        self, table: Tensor, source: int, copy: int, weights: Sequence[float], refresh: bool
    ) -> None:
        portable = self.name == "cpu-portable"
        torch.ops.corehooks.sweep.default(
            self.anchor, table, source, copy, weights, refresh, portable
        )


def has_kernel(source: torch.dtype, copy: torch.dtype | None, averages: int) -> bool:
    if source == torch.float32:
        return copy in DTYPE_CODES
    return source in DTYPE_CODES and (copy is None or (copy == torch.float32 and not averages))


def forced_backend() -> str:
    return os.environ.get("COREHOOKS_BACKEND", "")


def build_record() -> dict[str, object]:
    path = _FOLDER / "_build.json"
    return json.loads(path.read_text(encoding="utf-8")) if path.exists() else {}


def library_path(library: str) -> Path | None:
    names = (f"_{library}.abi3.so", f"_{library}.pyd")
    return next((_FOLDER / name for name in names if (_FOLDER / name).exists()), None)


@functools.cache
def load_library(library: str) -> str | None:
    """Loads one of `LIBRARIES`. Returns why that failed, or None."""
    if library == "cuda" and (problem := load_library("cpu")):
        return f"it needs the CPU library, and {problem}"  # That one defines the op.
    path = library_path(library)
    if path is None:
        reasons = build_record().get("not_built")
        reason = reasons.get(library) if isinstance(reasons, dict) else None
        if reason is None and (_FOLDER.parents[1] / "csrc").is_dir():
            reason = (
                f"Python imported the sources in {_FOLDER.parents[1]}. To use an installed "
                "corehooks, run from another folder"
            )
        return f"the {LIBRARIES[library]} library was not built: {reason or 'no build has run'}."
    try:
        if library == "fingerprint":
            importlib.import_module(_FINGERPRINT)
        else:
            torch.ops.load_library(str(path))  # type: ignore[no-untyped-call]
    except (OSError, ImportError) as error:
        return f"the {LIBRARIES[library]} library did not load: {error.__cause__ or error}."
    return None


def fingerprints() -> ModuleType | None:
    """The module of csrc/fingerprint.cpp, if it is there and wanted."""
    if forced_backend() == "reference" or load_library("fingerprint"):
        return None
    return sys.modules[_FINGERPRINT]


def warn_without_fingerprints() -> None:
    if problem := load_library("fingerprint"):
        cure = "Install Python's headers (python3-dev), and then corehooks again."
        warn_fallback(f"{problem} {cure}", "Python checks of tensors")


def kernels_for(device: torch.device) -> Kernels | str | None:
    """The kernels; or why there are none, and the cure; or None if the user asked for none."""
    forced = forced_backend()
    if forced:
        _checks.choice("COREHOOKS_BACKEND", forced, ("reference", "cpu-portable"))
    if forced == "reference":
        return None
    if device.type not in _REBUILD:
        return (
            f"there is no kernel for {device.type} tensors. "
            "Set COREHOOKS_BACKEND=reference to accept that."
        )
    if problem := load_library(device.type):
        return f"{problem} {_REBUILD[device.type]}"
    if device.type == "cpu":
        avx2 = not forced and torch.ops.corehooks.has_avx2()
        return _checked_kernels("cpu-avx2" if avx2 else "cpu-portable", torch.device("cpu"))
    if not torch.cuda.is_available():
        return "torch sees no GPU. Check the driver and CUDA_VISIBLE_DEVICES."
    if device.index is None:
        device = torch.device("cuda", torch.cuda.current_device())
    if torch.cuda.is_current_stream_capturing() and ("cuda", device) not in _self_checked:
        # The self-check reads a result back, which a capture forbids.
        return Kernels("cuda", torch.empty(0, device=device))
    return _checked_kernels("cuda", device)


_self_checked: dict[tuple[str, torch.device], Kernels | str] = {}


def _checked_kernels(name: str, device: torch.device) -> Kernels | str:
    if (name, device) not in _self_checked:
        kernels = Kernels(name, torch.empty(0, device=device))
        try:
            problem = None if _agrees_with_reference(kernels) else "its results are wrong"
        except RuntimeError as error:  # Such as a binary with no code for this card.
            problem = str(error).strip()
        _self_checked[name, device] = (
            f"the {name} kernel failed its self-check on {device}: {problem}. "
            f"{_REBUILD[device.type]}"
            if problem
            else kernels
        )
    return _self_checked[name, device]


def _agrees_with_reference(kernels: Kernels) -> bool:
    # More than one chunk, with a ragged tail.
    source = torch.linspace(-3, 3, 8192 + 13, dtype=torch.float32, device=kernels.anchor.device)
    copy, average = torch.zeros_like(source, dtype=torch.bfloat16), source.flip(0)
    expected_copy, expected_average = copy.clone(), average.clone()
    row = [source.numel(), source.data_ptr(), copy.data_ptr(), average.data_ptr()]
    codes = DTYPE_CODES[source.dtype], DTYPE_CODES[copy.dtype]
    kernels.sweep(torch.tensor([row], device="cpu"), *codes, [0.3], refresh=False)
    Reference().sweep(source, expected_copy, [expected_average], [0.3])
    return torch.equal(copy, expected_copy) and torch.equal(average, expected_average)
