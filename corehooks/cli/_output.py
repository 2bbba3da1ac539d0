"""Writes a state dict as the file that the user named."""

from __future__ import annotations

from collections.abc import Mapping
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from corehooks._files import replacing
from corehooks.cli._errors import UsageError


def check_output(path: Path, source: Path) -> None:
    """Fails before the long part, not after it."""
    if path.suffix not in (".pt", ".pth", ".safetensors") or path.is_dir():
        raise UsageError(f"{path} must be a file whose name ends in .pt or .safetensors.")
    if path.suffix == ".safetensors" and not all(map(find_spec, ("safetensors", "numpy"))):
        raise UsageError("writing .safetensors needs packages. Run: pip install safetensors numpy")
    if (
        path.exists()
        and path.resolve().is_relative_to(source.resolve())
        and path.name.startswith("rank-")
    ):
        raise UsageError(f"{path} is a part of {source}. Choose another name.")


def write_state_dict(state: Mapping[str, Any], path: Path) -> None:
    import torch

    others = [name for name, value in state.items() if not isinstance(value, torch.Tensor)]
    if others and path.suffix == ".safetensors":
        raise UsageError(f"safetensors holds only tensors, and {others[0]} is none. Write a .pt.")
    try:
        with replacing(path) as partial:
            if path.suffix == ".safetensors":
                import_module("safetensors.torch").save_file(
                    _untied(state), partial, {"format": "pt"}
                )
            else:
                torch.save(dict(state), partial)
    except (OSError, RuntimeError) as error:
        raise UsageError(f"cannot write {path}: {error}") from error
    print(f"Wrote {len(state)} entries to {path}")


def _untied(state: Mapping[str, Any]) -> dict[str, Any]:
    first_names = {id(tensor): name for name, tensor in reversed(list(state.items()))}
    return {
        name: (tensor if first_names[id(tensor)] == name else tensor.clone()).contiguous()
        for name, tensor in state.items()
    }
