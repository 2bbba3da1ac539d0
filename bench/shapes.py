"""The layouts of the models that are measured."""

from collections.abc import Iterator

import torch

from corehooks.cli._bench.models import Layout, cast, gpt2, parameter


def nested(shapes: list[tuple[int, ...]]) -> Layout:
    """A module for each tensor, in blocks of 12, which is the most work for our checks."""
    return {
        f"{index // 12}.{index % 12}.weight": parameter(shape, torch.float32)
        for index, shape in enumerate(shapes)
    }


def batch_norm(prefix: str, width: int) -> Layout:
    layout = {f"{prefix}.{name}": parameter([width], torch.float32) for name in ("weight", "bias")}
    for name in ("running_mean", "running_var"):
        layout[f"{prefix}.{name}"] = torch.empty(width, device="meta")
    layout[f"{prefix}.num_batches_tracked"] = torch.empty((), dtype=torch.int64, device="meta")
    return layout


def with_batch_norms(convolutions: list[tuple[int, ...]]) -> Layout:
    layout = nested(convolutions)
    for name, weight in list(layout.items()):
        layout |= batch_norm(name.replace(".weight", "_norm"), len(weight))
    return layout


def resnet50() -> Layout:
    convolutions, channels = [(64, 3, 7, 7)], 64
    for width, blocks in ((64, 3), (128, 4), (256, 6), (512, 3)):
        convolutions.append((4 * width, channels, 1, 1))
        for _ in range(blocks):
            convolutions += [
                (width, channels, 1, 1),
                (width, width, 3, 3),
                (4 * width, width, 1, 1),
            ]
            channels = 4 * width
    head = {"fc.weight": (1000, 2048), "fc.bias": (1000,)}
    return with_batch_norms(convolutions) | {
        name: parameter(shape, torch.float32) for name, shape in head.items()
    }


SMALL, LARGE, SMALL_WITH_BUFFERS = "600 x 256", "GPT-2", "200 BatchNorms"
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16}
LAYOUTS: dict[str, Layout] = {
    LARGE: gpt2(),
    "ResNet-50": resnet50(),
    "LoRA": nested([(16, 1024)] * 448),
    SMALL: nested([(256,)] * 600),
    SMALL_WITH_BUFFERS: with_batch_norms([(16, 16)] * 200),
    "50M": cast(gpt2(8, 512), torch.float32),
    "1.2B": gpt2(36, 1600),
}


def layouts(names: list[str], dtypes: str = "fp32 bf16") -> Iterator[tuple[Layout, str, str]]:
    """Each of those models in each of those dtypes, with both names."""
    for name in names:
        for label in dtypes.split():
            yield cast(LAYOUTS[name], DTYPES[label]), name, label
