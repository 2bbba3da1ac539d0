"""Checks images and text, and brings them into the one form that `on_log_media` gets."""

from __future__ import annotations

import warnings
from collections.abc import Mapping

import torch
from torch import Tensor

from corehooks._torch.tensors import is_dtensor

_EXPECTED = (
    "Media are images (a float tensor of N x C x H x W, from 0 to 1, with 1 or 3 channels), "
    "text, or a mapping from names to those."
)


def flatten(name: str, value: object) -> dict[str, Tensor | str]:
    """Returns the media in `value` by name. A mapping's entries are called `name/key`."""
    if not isinstance(name, str) or not name:
        raise TypeError(f"The name of images or text must be text, not {name!r}.")
    if isinstance(value, str):
        return {name: value}
    if isinstance(value, Tensor):
        return {name: _as_images(name, value)}
    if not isinstance(value, Mapping):
        got = "None" if value is None else f"a {type(value).__name__}"
        raise TypeError(f"{name!r} is {got}. {_EXPECTED}")
    media: dict[str, Tensor | str] = {}
    for key, part in value.items():
        media |= flatten(f"{name}/{key}", part)
    return media


def _as_images(name: str, images: Tensor) -> Tensor:
    """Returns a float32 copy on the CPU."""
    if images.dim() != 4 or images.size(1) not in (1, 3) or not images.numel():
        raise ValueError(f"{name!r} has the shape {tuple(images.shape)}. {_EXPECTED}")
    if not images.is_floating_point():
        raise TypeError(f"{name!r} is a tensor of {images.dtype}. {_EXPECTED}")
    if is_dtensor(images):
        images = images.full_tensor()
    images = images.detach().to("cpu", torch.float32)
    # Only a warning: the values depend on the weights, and one bad sample must not end a run.
    if not ((images >= 0) & (images <= 1)).all():
        warnings.warn(
            f"{name!r} has values outside of 0 to 1, which are clipped, or NaN, which is shown as "
            "0. For images from -1 to 1, pass (images / 2 + 0.5).clamp(0, 1).",
            stacklevel=2,
        )
    return images.nan_to_num(0).clamp(0, 1)
