"""Print versions, what was built, what loaded, and why not."""

from __future__ import annotations

import argparse
import platform

from corehooks import __version__
from corehooks.cli._errors import reporting


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Adds nothing, as this command has no arguments."""


def run(arguments: argparse.Namespace) -> int:
    import torch

    from corehooks.ops import _native

    rows = {
        "corehooks": __version__,
        "Python": f"{platform.python_version()} on {platform.system()} {platform.machine()}",
        "torch": f"{torch.__version__} (CUDA {torch.version.cuda or 'none'})",
        "built with torch": _native.build_record().get("torch", "no build has run"),
    }
    for kind in ("cpu", "cuda"):
        found = _native.library(kind)
        rows[f"{kind.upper()} library"] = (
            found if isinstance(found, str) else f"loaded from {found.__file__}"
        )
    gpus = [torch.device("cuda", index) for index in range(torch.cuda.device_count())]
    for device in (torch.device("cpu"), *gpus):
        with reporting(ValueError):
            backend = _native.backend_for(device)
        label = f"{device} ({torch.cuda.get_device_name(device)})" if device in gpus else device
        reason = f", because {backend.problem or 'COREHOOKS_BACKEND says so'}"
        rows[f"backend on {label}"] = backend.name + ("" if backend.launcher else reason)
    if not gpus:
        rows["GPUs"] = "none that torch can see"
    for label, value in rows.items():
        print(f"{label + ':':<20} {value}")
    return 0
