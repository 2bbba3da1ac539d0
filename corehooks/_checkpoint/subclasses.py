"""State that is stored as its pickle: the skeleton, and subclasses such as quantized weights."""

from __future__ import annotations

import io
import pickle
import zipfile
from collections import Counter, OrderedDict
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn

from corehooks._checkpoint.folders import CheckpointError
from corehooks._torch.signals import deferred_signals
from corehooks._torch.tensors import has_memory, raw_bytes

_UNLOADABLE = (pickle.PickleError, TypeError, AttributeError, RuntimeError)
# All that a skeleton of plain values names.
_PLAIN_GLOBALS = {
    "torch.Size": torch.Size,
    "collections.OrderedDict": OrderedDict,
    "collections.Counter": lambda counts: Counter(counts),  # A pickle could alter the class itself.
    "__builtin__.bytes": lambda: b"",
    "_codecs.encode": lambda text, encoding: str.encode(text, "latin1"),
    **{str(each): each for each in vars(torch).values() if isinstance(each, torch.dtype)},
}


class _NotPlain(Exception):
    pass


class _PlainUnpickler(pickle.Unpickler):
    """Loads plain values, and runs no code. torch's own is slow, and cannot load `b""`."""

    def find_class(self, module: str, name: str) -> Any:
        if f"{module}.{name}" not in _PLAIN_GLOBALS:
            raise _NotPlain
        return _PLAIN_GLOBALS[f"{module}.{name}"]

    def persistent_load(self, identity: Any) -> Any:
        raise _NotPlain


def serialised(value: object) -> bytes:
    buffer = io.BytesIO()
    with deferred_signals():  # torch would report Ctrl-C as an error of its own.
        torch.save(value, buffer)
    return buffer.getvalue()


def loaded(content: bytes) -> Any:
    """Loads bytes as `torch.load` does with `weights_only=True`, but ten times as fast."""
    with suppress(_NotPlain, zipfile.BadZipFile), zipfile.ZipFile(io.BytesIO(content)) as archive:
        name = next(name for name in archive.namelist() if name.endswith("/data.pkl"))
        return _PlainUnpickler(io.BytesIO(archive.read(name))).load()
    return torch.load(io.BytesIO(content), weights_only=True)


def serialised_if_loadable(value: object) -> bytes | None:
    """The value's bytes, or None if a resume could not load those bytes back."""
    with suppress(*_UNLOADABLE):
        loaded(content := serialised(value))
        return content
    return None


def check_loadable(value: object, path: str) -> None:
    try:
        back = torch.load(io.BytesIO(serialised(value)), weights_only=True)
        if isinstance(value, Tensor) and type(back) is not type(value):
            raise TypeError(f"it comes back as a {type(back).__name__}")
    except _UNLOADABLE as error:
        raise CheckpointError(
            f"The state {path} is a {type(value).__name__}, which cannot be loaded without running "
            "code. Use tensors, numbers, text, lists and dicts, or allow the type with "
            "torch.serialization.add_safe_globals."
        ) from error


def is_more_than_values(tensor: Tensor, path: str) -> bool:
    """Whether a tensor must be pickled whole. A model's tensor keeps its class on a load."""
    if not has_memory(tensor) or tensor.is_quantized:
        return True
    return type(tensor) not in (Tensor, nn.Parameter) and not path.startswith("model/")


def as_bytes(tensor: Tensor) -> Tensor:
    return torch.frombuffer(bytearray(serialised(tensor)), dtype=torch.uint8)


def from_bytes(content: Tensor, device: torch.device) -> Any:
    try:
        return torch.load(io.BytesIO(raw_bytes(content)), device, weights_only=True)
    except pickle.UnpicklingError as error:
        raise CheckpointError(
            "The checkpoint holds a tensor subclass. Import its package first, and allow it as the "
            f"run did that saved it. {error}"
        ) from error
