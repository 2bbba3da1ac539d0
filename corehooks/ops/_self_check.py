"""Runs every op once on a device, and compares it with its reference."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from corehooks.ops import _plain
from corehooks.ops._reference import OPS, Op

# The kernels get a short pattern many times over: more than one chunk, with a ragged tail. The
# reference gets it once, on the CPU, which keeps it to one thread. torch's first square root on
# several is sometimes off by 3e-4, and must not pass for a fault of ours.
_PATTERN, _REPEATS = 61, 135
_ON_ONE_THREAD = 2048


class NotNowError(Exception):
    """The check cannot run at the moment, which says nothing about the kernels."""


class _LaunchError(Exception):
    pass


def fault(engine: Any, launcher: object, device: torch.device) -> str | None:
    """What is wrong with the kernels, and what to do about it. None if they are right."""
    if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
        raise NotNowError  # A capture forbids reading results back.
    try:
        with _synchronizing_allowed(device):
            wrong = [op.name for op in OPS if not _agrees(op, engine, launcher, device)]
    except (_LaunchError, RuntimeError, MemoryError) as error:
        if isinstance(error, MemoryError) or _is_out_of_memory(error):
            raise NotNowError from error
        if not isinstance(error, _LaunchError):
            raise
        return (
            f"{error}. If they were built for other cards, reinstall corehooks with "
            "TORCH_CUDA_ARCH_LIST unset or naming this one."
        )
    if wrong:
        return (
            f"in their self-check, the results of {', '.join(wrong)} are wrong. That is a fault of "
            "corehooks, its compiler or this device. Report it, with what 'corehooks info' prints."
        )
    return None


def _is_out_of_memory(error: Exception) -> bool:
    """Whether the error is a lack of memory.

    Only torch's CUDA allocator has a class for that. The driver and the CPU's have words.
    """
    return any(words in str(error) for words in ("out of memory", "can't allocate memory"))


@contextmanager
def _synchronizing_allowed(device: torch.device) -> Iterator[None]:
    """Someone who hunts for waits in their steps does not mean this one."""
    mode = torch.cuda.get_sync_debug_mode() if device.type == "cuda" else 0
    if mode:
        torch.cuda.set_sync_debug_mode(0)
    try:
        yield
    finally:
        if mode:
            torch.cuda.set_sync_debug_mode(mode)


def _agrees(op: Op, engine: Any, launcher: object, device: torch.device) -> bool:
    dtypes, scalars = op.sample
    ramp = torch.linspace(0.5, 3, _PATTERN, dtype=torch.float32, device="cpu")
    expected = [ramp.roll(index * 7).to(dtype) for index, dtype in enumerate(dtypes)]
    for column in op.per_row:
        expected[column] = ramp[-1] + column
    found = [_repeated(tensor).to(device, copy=True) for tensor in expected]
    (batch, _), *_ = engine.read(op.name, [[tensor] for tensor in found], op.first_written)[0]
    partials = ramp.new_empty(engine.count_partials(launcher, batch), device=device)
    try:
        engine.launch(launcher, batch, {**scalars, "skip": 0, "partials": partials})
    except RuntimeError as error:
        raise _LaunchError(str(error).strip()) from error
    if op.stochastic:
        return _rounds_alike(op, found, list(map(_repeated, expected)))
    if (total := op.reference(expected, **scalars)) is not None:
        found, expected = [partials.cpu().double().sum().float()], [total * _REPEATS]
    for ours, theirs in zip(found, expected, strict=True):
        tolerance = 0 if op.exact else max(1e-5, torch.finfo(ours.dtype).eps)
        if not torch.allclose(ours.cpu(), _repeated(theirs), tolerance, 0):
            return False
    return True


def _rounds_alike(op: Op, found: list[Tensor], expected: list[Tensor]) -> bool:
    """Random bits do not repeat, so the reference gets every element, a few at a time."""
    for piece in _plain.numbered(op, expected, _ON_ONE_THREAD):
        op.reference(piece, **op.sample[1])
    for ours, theirs in zip(map(Tensor.cpu, found), expected, strict=True):
        # A last bit of fp32 may tip a rounding to bf16, but only now and then.
        tipped = ~torch.isclose(ours, theirs, 1e-5, 0)
        if tipped.sum() > tipped.numel() // 100 or not torch.allclose(ours, theirs, 2**-6, 0):
            return False
    return True


def _repeated(tensor: Tensor) -> Tensor:
    return tensor.repeat(_REPEATS) if tensor.dim() else tensor
