"""Hands images and text to TensorBoard's writer, and brings them into W&B's form."""

from __future__ import annotations

import hashlib
import html
import re
from collections.abc import Mapping
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

_LONGEST_KEY_BYTES = 160


def write_to_tensorboard(writer: Any, media: Mapping[str, Tensor | str], iteration: int) -> None:
    for name, value in media.items():
        if isinstance(value, str):
            writer.add_text(name, _as_code_block(value), iteration)
        else:  # The writer would round down.
            writer.add_images(name, (value * 255).round().to(torch.uint8), iteration)


def _as_code_block(text: str) -> str:
    """Puts text in a fenced block, outside of which TensorBoard would read it as Markdown."""
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}\n{text}\n{fence}"


def for_wandb(media: Mapping[str, Tensor | str]) -> dict[str, Any]:
    """Converts media into W&B's objects. A name that is no valid key becomes a caption."""
    converted = {}
    for name, value in media.items():
        key = _as_key(name)
        converted[key] = _as_wandb_media(value, None if key == name else name)
    return converted


def _as_key(name: str) -> str:
    """Makes a name safe as a W&B key, of which W&B makes a file's path."""
    key = re.sub(r"[\0\\]|^/|(?<![^/])\.\.?(?![^/])", "_", name)
    key = key.encode(errors="replace")[:_LONGEST_KEY_BYTES].decode(errors="ignore")
    if key == name:
        return name
    return f"{key}-{hashlib.sha256(name.encode(errors='replace')).hexdigest()[:8]}"


def _as_wandb_media(value: Tensor | str, caption: str | None) -> Any:
    wandb = import_module("wandb")
    if isinstance(value, str):
        heading = "" if caption is None else f"<p>{html.escape(caption)}</p>"
        start = f'<meta charset="utf-8">{heading}<pre style="white-space: pre-wrap">\n'
        return wandb.Html(f"{start}{html.escape(value)}</pre>", inject=False)
    # W&B would stretch each tensor to the full range, and so hide a sample that has faded.
    pixels = (value * 255).round().to(torch.uint8).permute(0, 2, 3, 1).squeeze(-1).numpy()
    as_picture = import_module("PIL.Image").fromarray
    return [wandb.Image(as_picture(image), caption=caption) for image in pixels]
