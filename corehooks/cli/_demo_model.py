"""The demo's text and its byte-level transformer."""

from __future__ import annotations

import sys
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional

from corehooks.cli._errors import UsageError

CONTEXT = 64
WIDTH = 64
_HEADS = 4
_TEMPERATURE = 0.5
_HELD_OUT_EVERY = 10
# Enough for a few held-out windows, and for every rank of a small job to get a batch.
_MINIMUM_BYTES = 4096
_MAXIMUM_CHARACTERS = 64_000_000


def read_text(path: Path | None) -> bytes:
    """The file's text as UTF-8, with Unix line ends."""
    if path is None:
        from pydoc_data.topics import topics

        return "\n".join(topics[name] for name in sorted(topics)).encode()
    try:
        with path.expanduser().open(encoding="utf-8-sig") as file:
            text = file.read(_MAXIMUM_CHARACTERS).encode()
            if file.read(1):
                print(
                    f"Using the first {_MAXIMUM_CHARACTERS:,} characters of {path}.",
                    file=sys.stderr,
                )
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}. Give a text file.") from error
    except UnicodeDecodeError as error:
        raise UsageError(f"{path} is not UTF-8 text ({error.reason}). Save it as UTF-8.") from error
    if len(text) < _MINIMUM_BYTES:
        raise UsageError(
            f"{path} has {len(text)} bytes of text, and training needs at least {_MINIMUM_BYTES}. "
            "Give a longer file, or none to use Python's documentation."
        )
    return text


def split_windows(text: bytes) -> tuple[Tensor, Tensor]:
    """Training and held-out windows, which share no byte. Every tenth is held out."""
    windows = torch.frombuffer(bytearray(text), dtype=torch.uint8).unfold(
        0, CONTEXT + 1, CONTEXT + 1
    )
    held_out = torch.arange(len(windows)) % _HELD_OUT_EVERY == _HELD_OUT_EVERY - 1
    return windows[~held_out], windows[held_out]


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.attention_norm = nn.LayerNorm(WIDTH)
        self.qkv = nn.Linear(WIDTH, 3 * WIDTH)
        self.projection = nn.Linear(WIDTH, WIDTH)
        self.mlp = nn.Sequential(
            nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH)
        )

    def forward(self, x: Tensor) -> Tensor:
        qkv = self.qkv(self.attention_norm(x)).unflatten(-1, (3, _HEADS, -1))
        query, key, value = qkv.permute(2, 0, 3, 1, 4)
        mixed = functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        x = x + self.projection(mixed.transpose(1, 2).flatten(2))
        output: Tensor = x + self.mlp(x)
        return output


class ByteTransformer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.bytes = nn.Embedding(256, WIDTH)
        self.positions = nn.Parameter(torch.randn(CONTEXT, WIDTH))
        self.blocks = nn.Sequential(Block(), Block())
        self.head = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 256))

    def forward(self, tokens: Tensor) -> Tensor:
        logits: Tensor = self.head(
            self.blocks(self.bytes(tokens) + self.positions[: tokens.size(1)])
        )
        return logits


@torch.no_grad()
def continue_text(model: nn.Module, prompt: str, length: int, device: torch.device) -> str:
    """Returns the prompt and the bytes that the model draws after it, on one printable line."""
    generator = torch.Generator().manual_seed(0)
    tokens = list(prompt.encode())
    for _ in range(length):
        logits = model(torch.tensor([tokens[-CONTEXT:]], device=device))[0, -1]
        probabilities = (logits.cpu() / _TEMPERATURE).softmax(-1)
        tokens.append(int(torch.multinomial(probabilities, 1, generator=generator)))
    text = bytes(tokens).decode(errors="ignore")
    return " ".join("".join(each if each.isprintable() else " " for each in text).split())


def next_byte_loss(model: nn.Module, windows: Tensor) -> Tensor:
    tokens = windows.long()
    return functional.cross_entropy(model(tokens[:, :-1]).flatten(0, 1), tokens[:, 1:].flatten())
