"""Reads a model's layout from the files that it was saved in, and none of its values."""

from __future__ import annotations

import json
import zipfile
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import torch
from torch import Tensor

from corehooks._checkpoint import foreign
from corehooks._storage.files import location
from corehooks.cli._bench.models import Layout, parameter

SUFFIXES = (".safetensors", ".json", ".pt", ".pth", ".bin", ".ckpt")
# The first with a match counts. A folder often has the model twice, and an optimizer's state.
_WEIGHTS_IN_A_FOLDER = (
    "model.safetensors",
    "*.safetensors.index*.json",
    "*model*.safetensors",
    "*.safetensors",
    "*.bin.index*.json",
    "*model*.bin",
    "*model*.pt",
)
_STATE_DICT_KEYS = ("state_dict", "model_state_dict", "model", "module")
_LONGEST_HEADER = 100_000_000  # The format's own limit.
_TRAINED_DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
}
_BUFFER_DTYPES = {"I64": torch.int64, "I32": torch.int32, "BOOL": torch.bool}
_BATCH_NORM_BUFFERS = ("running_mean", "running_var")
_USUAL_CAUSES = "Is it an unfinished download, or a pointer of Git LFS?"


def layout_of(paths: Iterable[Path]) -> Layout:
    """Joins folders, shard indexes and files of weights into one model."""
    layout: Layout = {}
    for file in (file for path in paths for file in _files_at(path)):
        is_safetensors = file.suffix.lower() == ".safetensors"
        layout |= _read_safetensors(file) if is_safetensors else _read_state_dict(file)
    return layout


def _files_at(path: Path) -> list[Path]:
    if path.is_dir():
        for pattern in _WEIGHTS_IN_A_FOLDER:
            # macOS leaves a hidden file beside each one that it copies.
            if found := sorted(each for each in path.glob(pattern) if each.name[0] != "."):
                return [file for each in found for file in _files_at(each)]
        raise ValueError(f"{path} holds no weights. Name their file, or the folder that it is in.")
    if path.suffix.lower() != ".json":
        return [path]
    try:
        shards = json.loads(path.read_bytes())["weight_map"].values()
        return [path.parent / shard for shard in dict.fromkeys(shards)]
    except (ValueError, TypeError, KeyError, AttributeError) as error:
        raise ValueError(f"{path} is no shard index. Name the weights, or their folder.") from error


def _read_safetensors(path: Path) -> Layout:
    with path.open("rb") as file:
        length = int.from_bytes(file.read(8), "little")
        header = file.read(length) if length <= _LONGEST_HEADER else b""
    dtypes = _TRAINED_DTYPES | _BUFFER_DTYPES
    try:
        entries = json.loads(header)
        entries.pop("__metadata__", None)
        return {
            name: _stored(name, dtypes.get(entry["dtype"], torch.uint8), entry["shape"])
            for name, entry in entries.items()
        }
    except (ValueError, TypeError, KeyError, AttributeError, RuntimeError) as error:
        message = f"{path} does not begin as a safetensors file does. {_USUAL_CAUSES}"
        raise ValueError(message) from error


def _read_state_dict(path: Path) -> Layout:
    """Reads a state dict, or finds it in a checkpoint. No code in the file runs."""
    with path.open("rb") as file:
        try:
            if zipfile.is_zipfile(file):
                saved = foreign.load_file(location("MODEL", path))
            else:  # The format before torch 1.6, which many a pytorch_model.bin still has.
                saved = torch.load(path, "cpu", weights_only=True)
        except Exception as error:  # Unpickling other bytes can raise anything.
            message = f"{path} is no state dict that torch.load can read safely. {_USUAL_CAUSES}"
            raise ValueError(message) from error
    state = saved if isinstance(saved, Mapping) else {}
    state = next((state[k] for k in _STATE_DICT_KEYS if isinstance(state.get(k), Mapping)), state)
    layout: Layout = {}
    tied: dict[object, Tensor] = {}
    for name, value in state.items():
        if isinstance(value, Tensor) and value.layout == torch.strided:
            place = value.untyped_storage(), value.storage_offset(), value.shape
            layout[str(name)] = tied.setdefault(place, _stored(str(name), value.dtype, value.shape))
    if not layout:
        raise ValueError(f"{path} holds no weights. Save them with torch.save(model.state_dict()).")
    return layout


def _stored(name: str, dtype: torch.dtype, shape: Sequence[int]) -> Tensor:
    """Guesses whether it is a buffer, which no file says. Quantised tensors count as frozen."""
    if dtype in _BUFFER_DTYPES.values() or name.endswith(_BATCH_NORM_BUFFERS):
        return torch.empty(shape, dtype=dtype, device="meta")
    if dtype in _TRAINED_DTYPES.values():
        return parameter(shape, dtype)
    return parameter(shape, torch.uint8, trained=False)
