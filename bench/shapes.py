"""The parameter shapes of the models that are measured."""

import torch
from torch import nn

Shapes = list[tuple[int, ...]]


def gpt2(layers: int, width: int) -> Shapes:
    shapes: Shapes = [(50257, width), (1024, width)]
    for inputs, outputs in [(1, 3), (1, 1), (1, 4), (4, 1)] * layers:
        shapes += [(inputs * width, outputs * width), (outputs * width,)]
    return shapes + [(width,)] * (4 * layers + 2)


def resnet50() -> Shapes:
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
    with_norms = [shape for each in convolutions for shape in (each, each[:1], each[:1])]
    return [*with_norms, (1000, 2048), (1000,)]


DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16}
SHAPES: dict[str, Shapes] = {
    "GPT-2": gpt2(12, 768),
    "ResNet-50": resnet50(),
    "LoRA": [(16, 1024)] * 448,
    "600 x 256": [(256,)] * 600,
    "1.2B": gpt2(36, 1600),
}


class Layer(nn.Module):
    def __init__(self, weight: torch.Tensor) -> None:
        super().__init__()
        self.weight = nn.Parameter(weight)


def model_of(shapes: Shapes, dtype: torch.dtype, device: torch.device) -> nn.Module:
    """A module for each tensor, which is the most work for EMA.update()'s checks."""
    tensors = (torch.empty(shape, dtype=dtype, device=device).uniform_(1, 2) for shape in shapes)
    return nn.ModuleList(map(Layer, tensors))
